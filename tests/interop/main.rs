//! The crate next to C: the examples against rdma-core's programs, and C and Rust on the same objects. And
//! the crate next to its own release.

// Some tests add links, udaddy has a fixed port, and the programs that poll need a processor each.
// scripts/test: threads=1

#[path = "../support/mod.rs"]
mod support;

mod ask;
mod connected;
mod datagrams;
mod flags;
mod mixed;
mod pingpong;
mod programs;
mod released;
mod turns;
#[cfg(feature = "rdma-sys")]
mod with_rdma_sys;
