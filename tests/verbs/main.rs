//! The verbs layer on real devices.

#[path = "../support/mod.rs"]
mod support;

mod allocation;
mod atomic;
mod by_hand;
mod calls;
mod cm;
mod completion;
mod datagram;
mod device;
mod encoding;
mod failure;
mod features;
mod memory;
mod raw;
mod refusal;
mod signalling;
mod soundness;
mod srq;
mod threads;
mod transfer;
mod window;
