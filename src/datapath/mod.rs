//! The data path: the only place that posts work requests and polls completions.
//!
//! It joins three things. `request` checks a work request, `ledger` takes its buffers, and `verbs/` hands it to the
//! provider, or `direct/` to a card. What this folder offers to `cq` and `qp` is safe, and is in the crate's own
//! types.
//!
//! Posting and polling are inlined into the application, except with debug assertions. There a copy at each call would
//! only double the time that the application takes to compile.
//!
//! | File | Job |
//! |---|---|
//! | `send.rs`, `batch.rs`, `pages.rs`, `window.rs`, `recv.rs` | check a request, enter it in the ledger, and post it |
//! | `list.rs` | give a batch's requests to the provider or to the direct path |
//! | `poll.rs` | poll a completion queue, and hand the entries to the ledger |
//! | `cq_shared.rs`, `poll_call.rs`, `channel.rs` | let other threads drain a completion queue, and wake its poller |
//! | `verbs/` | the provider's functions for posting and polling |
//! | `direct/` | the same without the provider, on the rings of mlx5 and EFA |
//! | `handle/` | own the C queues: create, modify and destroy them |

mod batch;
mod channel;
mod cq_shared;
mod direct;
mod handle;
mod list;
mod pages;
mod poll;
mod poll_call;
mod recv;
mod send;
mod verbs;
mod window;

pub use batch::Batch;
pub use channel::CompletionChannel;

pub(crate) use cq_shared::CqShared;
pub(crate) use direct::efa::MOST_INLINE as DIRECT_SCALABLE_INLINE;
pub(crate) use handle::{
    CqHandle, Domain, Parents, QpHandle, QpSpec, RECV, SEND, SrqHandle, ThreadDomainHandle, XrcdHandle, ah_number,
    lock_numbers, not_served,
};
pub(crate) use poll::CqReader;
pub(crate) use recv::{Receiver, SharedReceiver, repost};
pub(crate) use send::Sender;
pub(crate) use verbs::{ProviderCq, ProviderQp, SCALABLE_SEGMENTS};
