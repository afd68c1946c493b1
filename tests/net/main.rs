//! `Connection`, `Listener` and `Stream`, blocking and async, on every device.

// Some tests count allocations, descriptors or processor time.
// scripts/test: direct=1
// scripts/test: threads=1
// scripts/test: timeout=600

#[path = "../support/mod.rs"]
mod support;

mod abort;
mod allowance;
mod cancelled;
mod common;
mod cost;
mod descriptors;
mod direct;
mod echo;
mod ending;
mod event_loop;
mod growth;
mod listener;
mod lists;
mod messages;
mod one_sided;
mod placement;
mod prepared;
#[cfg(feature = "tokio")]
mod property;
mod receives;
mod stranger;
mod stream;
#[cfg(feature = "tokio")]
mod tasks;
#[cfg(feature = "tracing")]
mod traced;
mod untrusted;
#[cfg(feature = "tokio")]
mod wake_ups;
