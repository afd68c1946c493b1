//! The verbs layer on real devices.

// scripts/test: direct=1

#[path = "../support/mod.rs"]
mod support;

mod allocation;
mod atomic;
mod by_hand;
mod calls;
mod capacity;
mod cause;
mod cm;
mod completion;
mod datagram;
mod device;
mod direct;
mod encoding;
mod ending;
mod failure;
mod features;
mod memory;
mod raw;
mod refusal;
mod scatter;
mod signalling;
mod soundness;
mod srq;
mod threads;
mod transfer;
mod window;
