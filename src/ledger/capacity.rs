//! Keeps the queues that report to a completion queue from being deeper than it, together.

use std::sync::{Arc, Mutex};

use crate::error::{Result, error};
use crate::util::lock;

/// The entries of one completion queue, and how many are spoken for.
pub(crate) struct Capacity {
    overcommit: bool,
    counts: Mutex<Counts>,
}

struct Counts {
    depth: u32,
    reserved: u64,
}

/// Entries that stay spoken for until this is dropped.
pub(crate) struct Reservation {
    capacity: Arc<Capacity>,
    entries: u32,
}

impl Capacity {
    pub(crate) fn new(depth: u32, overcommit: bool) -> Arc<Self> {
        Arc::new(Self { overcommit, counts: Mutex::new(Counts { depth, reserved: 0 }) })
    }

    /// Whether the queues may be deeper than the completion queue, which can then overflow.
    pub(crate) fn is_overcommitted(&self) -> bool {
        self.overcommit
    }

    pub(crate) fn depth(&self) -> u32 {
        lock(&self.counts).depth
    }

    /// Whether the flushes of this many requests fit beside the other entries. An overcommitted queue keeps half for
    /// those.
    pub(crate) fn has_room_for_flushes(&self, requests: u32) -> bool {
        !self.overcommit || requests <= self.depth() / 2
    }

    /// Reserves `entries` in order to do `action`.
    pub(crate) fn reserve(self: &Arc<Self>, entries: u32, action: impl std::fmt::Display) -> Result<Reservation> {
        let mut counts = lock(&self.counts);
        let Counts { depth, reserved } = *counts;
        if reserved + u64::from(entries) > u64::from(depth) && !self.overcommit {
            return Err(error!(
                CqTooSmall,
                "cannot {action}: that needs {entries} entries in a completion queue of depth {depth}, of which \
                 {reserved} are taken by other queues or by requests not yet polled (make it deeper with Context::cq \
                 or Cq::resize, poll it, or allow this with CqBuilder::overcommit)"
            ));
        }
        counts.reserved += u64::from(entries);
        Ok(Reservation { capacity: self.clone(), entries })
    }

    /// Changes the depth if `resize` succeeds.
    pub(crate) fn resize(&self, depth: u32, resize: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut counts = lock(&self.counts);
        let reserved = counts.reserved;
        if reserved > u64::from(depth) && !self.overcommit {
            return Err(error!(CqTooSmall, "cannot resize a completion queue to {depth}: its queues need {reserved}"));
        }
        resize().map(|()| counts.depth = depth)
    }
}

impl Reservation {
    pub(crate) fn capacity(&self) -> &Arc<Capacity> {
        &self.capacity
    }

    /// Moves up to `entries` to a reservation of their own.
    pub(crate) fn split_off(&mut self, entries: u32) -> Self {
        let entries = entries.min(self.entries);
        self.entries -= entries;
        Self { capacity: self.capacity.clone(), entries }
    }

    /// Takes over `other`, which is of the same capacity.
    pub(crate) fn absorb(&mut self, mut other: Self) {
        self.entries += std::mem::take(&mut other.entries);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.capacity.counts).reserved -= u64::from(self.entries);
    }
}
