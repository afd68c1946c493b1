//! A limit on the memory that all connections of the process together register in order to grow.
//!
//! Growing is optional, so it must leave most of `ulimit -l` to new connections and to the user's own regions.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};

/// Growth may take this fraction of the limit on locked memory.
const SHARE: u64 = 4;

static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// A part of that memory, which is given back on drop.
#[derive(Default)]
pub struct Reservation(usize);

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.0
    }

    /// Changes the reservation to `bytes` if the limit allows that and `register` succeeds.
    pub fn resize<T>(&mut self, bytes: usize, register: impl FnOnce() -> Option<T>) -> Option<T> {
        let limit = getrlimit(Resource::Memlock).current.map_or(u64::MAX, |limit| limit / SHARE);
        let more = bytes.saturating_sub(self.0);
        let fits = |all: usize| all.checked_add(more).filter(|&all| more == 0 || all as u64 <= limit);
        RESERVED.fetch_update(Relaxed, Relaxed, fits).ok()?;
        let (held, registered) = (self.0 + more, register());
        self.0 = if registered.is_some() { bytes } else { self.0 };
        RESERVED.fetch_sub(held - self.0, Relaxed);
        registered
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED.fetch_sub(self.0, Relaxed);
    }
}
