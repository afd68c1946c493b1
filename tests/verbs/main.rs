//! The verbs layer on real devices.

#[path = "../support/mod.rs"]
mod support;

mod atomic;
mod by_hand;
mod cm;
mod completion;
mod datagram;
mod device;
mod encoding;
mod failure;
mod memory;
mod raw;
mod refusal;
mod srq;
mod threads;
mod transfer;
mod window;
