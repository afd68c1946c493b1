//! The transfer engine, and the memory under it.

// Some tests change the guest's links.
// scripts/test: threads=1

#[path = "../system/setup.rs"]
#[allow(dead_code, reason = "only a part is used here")]
mod setup;
#[path = "../support/mod.rs"]
mod support;

mod allocation;
mod cables;
mod callers;
mod common;
mod leases;
mod limits;
mod lists;
mod memory;
mod moving;
mod orders;
mod processes;
mod relayed;
mod strangers;
