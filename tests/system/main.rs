//! The verbs layer where it meets the system: links, addresses, limits, processes and resources.

// scripts/test: threads=1

#[path = "../support/mod.rs"]
mod support;

mod changes;
mod container;
mod fork;
mod large;
mod loopback;
mod network;
mod process;
mod setup;
mod teardown;
