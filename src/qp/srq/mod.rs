//! Shared receive queues.

mod builder;
mod queue;
mod shared;

pub use builder::SrqBuilder;
pub use queue::{Srq, SrqInfo};

pub(super) use shared::{SrqLink, SrqShared};
