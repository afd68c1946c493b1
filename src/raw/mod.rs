//! The doors to C: objects that C code made, and queues without a ledger.

mod ah;
mod cm;
pub(crate) mod queue;

pub use queue::{RawCq, RawQp};
