//! The examples that stand on `Connection` and `Stream`, run as a user runs them.

// Most of these tests wait for a program, and one does so for ten seconds.
// scripts/test: threads=3

#[path = "../support/mod.rs"]
mod support;

mod file_transfer;
#[cfg(feature = "tokio")]
mod http;
mod kv;
mod programs;
