//! Working with C code: objects that it made, and queues without a ledger.

mod adopt;
mod queue;

pub use queue::{RawCq, RawQp};
