//! One program for every machine: without rdma-core, on another version of it, and what the build refuses.

// scripts/test: on=model

#[path = "../support/mod.rs"]
mod support;

mod build;
mod versions;
#[cfg(feature = "dlopen")]
mod without_libraries;

use rdma_verbs::{ErrorKind, Result};

#[track_caller]
fn assert_error<T>(result: Result<T>, kind: ErrorKind, words: &[&str]) -> rdma_verbs::Error {
    let error = result.err().expect("an error");
    assert!(error.kind() == kind && words.iter().all(|word| error.to_string().contains(word)), "{error:?}");
    error
}
