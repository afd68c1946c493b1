//! Posting and polling.

pub(crate) mod intake;
pub(crate) mod poll_call;
pub(crate) mod provider;
pub(crate) mod retire;

pub use retire::Completions;
