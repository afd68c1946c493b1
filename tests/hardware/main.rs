//! What neither the soft devices nor the model have, and how other providers behave, against a stand-in provider.

// scripts/test: on=host

#[path = "../support/mod.rs"]
mod support;

mod card;
mod completions;
mod connections;
mod ending;
mod memory;
mod misbehaviour;
mod newer;
mod packets;
mod providers;

use rdma_verbs::{Error, ErrorKind};

/// Asserts that `result` is an error of this kind, whose text has all these parts.
#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind, parts: &[&str]) {
    let error: Error = result.map_err(Into::into).unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for part in parts {
        assert!(error.to_string().contains(part), "{part:?} is not in {error:?}");
    }
}
