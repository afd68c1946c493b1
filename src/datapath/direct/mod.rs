//! The direct path: posting and polling on mlx5 by writing and reading the card's rings, without the provider.
//!
//! rdma-core still creates, connects and destroys the queues, and `mlx5dv_init_obj` tells where their rings are. The
//! checks and the ledger are those of the provider's path. The ledger also keeps the rings from overflowing: it admits
//! no more requests than the queue's depth, and the provider sized each ring for that many of the largest entries.
//!
//! | File | Job |
//! |---|---|
//! | `send.rs`, `recv.rs` | write work queue entries, and ring the doorbell |
//! | `cq.rs` | read completion entries, and arm the queue |
//! | `ids.rs` | find the `wr_id` of a completion, since the card does not carry one |
//!
//! Every number in a ring is big-endian. `docs/direct.md` has the argument.

mod ids;
pub(super) mod mlx5;

pub(super) use ids::Ids;
pub(super) use mlx5::{Cq as DirectCq, CqLayout, QpLayout, Rq as DirectRq, Sq as DirectSq};

/// A work queue's writer on the direct path, if it has one. Its own tag makes asking that one comparison.
#[repr(u8)]
pub(super) enum Direct<M> {
    No,
    Mlx5(M),
}
