//! Faults of the network, the peer and the process, for every layer on every device. `docs/testing.md` lists them.

// scripts/test: direct=1
// scripts/test: threads=1
// scripts/test: timeout=900

#[path = "../support/mod.rs"]
mod support;

mod death;
mod dropping;
mod exhaustion;
mod isolation;
mod layer;
mod locked_memory;
mod network;
mod panics;
mod peer;
mod script;
mod signals;
mod soak;
mod sockets;
mod verbs;
mod wire;
