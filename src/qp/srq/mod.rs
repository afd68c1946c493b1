//! Shared receive queues.

pub(crate) mod builder;
pub(crate) mod queue;
pub(crate) mod shared;

pub use builder::SrqBuilder;
pub use queue::{Srq, SrqInfo};
