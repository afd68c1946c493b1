//! Completion queues.

pub(crate) mod budget;
pub(crate) mod builder;
pub(crate) mod channel;
pub(crate) mod queue;
pub(crate) mod shared;

pub use builder::CqBuilder;
pub use channel::CompletionChannel;
pub use queue::Cq;
