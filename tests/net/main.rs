//! `Connection`, `Listener` and `Stream`, blocking and async, on every device.

// Some tests count allocations, descriptors or processor time.
// scripts/test: threads=1

#[path = "../support/mod.rs"]
mod support;

mod common;
mod messages;
