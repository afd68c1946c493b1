//! The doors to C: objects that C code made, and queues without a ledger.

pub(crate) mod queue;

pub use queue::{RawCq, RawQp};
