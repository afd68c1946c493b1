//! The direct path: posting and polling by writing and reading the card's rings, without the provider.
//!
//! rdma-core still creates, connects and destroys the queues, and tells where their rings are. The checks and the
//! ledger are those of the provider's path. The ledger also keeps the rings from overflowing: it admits no more
//! requests than the queue's depth, and the provider sized each ring for that many of the largest entries.
//!
//! | File | Job |
//! |---|---|
//! | `mlx5/`, `efa/` | write a card's work queue entries, ring its doorbells, and read its completion entries |
//! | `queues.rs` | choose between the cards |
//! | `ids.rs` | find the `wr_id` of a completion, since a card does not carry one |
//!
//! `docs/direct.md` has the argument.

pub(super) mod efa;
mod ids;
pub(super) mod mlx5;
mod queues;

pub(super) use ids::Ids;
pub(super) use queues::{Direct, DirectCq, DirectRq, DirectSq, Layout, Rings};
