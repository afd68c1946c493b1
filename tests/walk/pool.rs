//! The buffers that the program holds, and the bytes that go in them.

use std::collections::VecDeque;
use std::sync::LazyLock;

use rdma_verbs::{Buf, Pd, Shared};

/// The capacity of every buffer, and so the longest message. It is more than a page and more than an MTU.
pub const CAPACITY: usize = 8192;

/// Every message is a piece of this, and the region that peers reach holds it.
pub static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; 1 << 17];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
});

/// What memory is filled with as soon as it is back. A device that still reads it then sends the wrong bytes, and one
/// that still writes it leaves a mark.
static RESTING: [u8; CAPACITY] = [0xa5; CAPACITY];

/// Tells a buffer from the others.
pub fn address(buf: &Buf) -> usize {
    buf.as_ptr().addr()
}

pub struct Pool {
    pd: Pd,
    /// The one that has rested longest comes first.
    bufs: VecDeque<Buf>,
    sinks: VecDeque<Shared>,
}

impl Pool {
    pub fn new(pd: &Pd) -> Self {
        Self { pd: pd.clone(), bufs: VecDeque::new(), sinks: VecDeque::new() }
    }

    pub fn take(&mut self) -> Buf {
        if self.bufs.len() < 16 {
            self.pd
                .alloc(32 * CAPACITY)
                .unwrap()
                .into_bufs(CAPACITY)
                .unwrap()
                .into_iter()
                .for_each(|buf| self.put(buf));
        }
        let buf = self.bufs.pop_front().unwrap();
        check_buf(&buf);
        buf
    }

    pub fn put(&mut self, mut buf: Buf) {
        assert!(self.bufs.iter().all(|other| address(other) != address(&buf)), "a buffer came back twice");
        buf.set(&RESTING).unwrap();
        self.bufs.push_back(buf);
    }

    /// Watches the start of a region that a READ has finished with, for a while.
    pub fn put_sink(&mut self, sink: Shared) {
        sink.write_at(0, &RESTING[..sink.len().min(CAPACITY)]).unwrap();
        self.sinks.push_back(sink);
        if self.sinks.len() > 8 {
            check_sink(&self.sinks.pop_front().unwrap());
        }
    }

    pub fn check(&self) {
        self.bufs.iter().for_each(check_buf);
        self.sinks.iter().for_each(check_sink);
    }
}

fn check_buf(buf: &Buf) {
    assert!(**buf == RESTING, "a buffer changed after it had come back");
}

fn check_sink(sink: &Shared) {
    let len = sink.len().min(CAPACITY);
    assert!(contents(sink)[..len] == RESTING[..len], "a READ wrote to its destination after its completion");
}

pub fn contents(region: &Shared) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}
