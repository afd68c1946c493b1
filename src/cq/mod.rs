//! Completion queues: where work requests end, and their buffers come back.
//!
//! Create one with [`Context::cq`](crate::Context::cq), and give it to the queue pairs that are to report to it. Then
//! choose how to get the completions:
//!
//! | To | Call |
//! |---|---|
//! | spin, for the lowest latency | [`Cq::poll`] in a loop |
//! | sleep until there are some | [`Cq::wait`] or [`Cq::wait_one`] |
//! | sleep on several queues at once | [`CompletionChannel::wait`] |
//! | use your own event loop | [`Cq::wait`] with a timeout of zero, and then sleep on [`Cq::fd`] |
//!
//! On mlx5 and EFA, [`CqBuilder::direct`] makes posting and polling much cheaper.
//!
//! A completion queue needs one entry for each work request that its queue pairs can hold. The crate checks that when a
//! queue pair is built, so the queue cannot overflow.

mod builder;
mod queue;

pub use builder::CqBuilder;
pub use queue::Cq;

pub use crate::datapath::CompletionChannel;
pub use crate::ledger::Completions;
