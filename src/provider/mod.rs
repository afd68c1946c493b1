//! What each provider can do, and what it gets wrong.
//!
//! A *provider* is rdma-core's user-space driver for one family of devices, taken together with its kernel driver. No
//! other folder tests for a vendor. Code asks `context.quirks()` for the behaviour that matters to it instead.
//!
//! - `query.rs` asks the device which [`Features`] it has, wherever verbs has a way to ask.
//! - `quirks.rs` lists what cannot be asked, each with the cautious answer that an unknown provider gets.
//! - `table.rs` has one entry for each known provider, which says only how it differs from that answer.
//! - `efa.rs` adds what EFA's provider reports through a call of its own.
//!
//! To add a quirk, add a field to `quirks.rs` and a line to the provider's entry in `table.rs`.

mod efa;
mod features;
mod query;
mod quirks;
mod table;
#[cfg(test)]
mod tests;

pub use features::Features;

pub(crate) use efa::{EfaAttr, efa_status};
pub(crate) use query::features;
pub(crate) use quirks::Quirks;
pub(crate) use table::{private_data_limits, rdma_module_for};
