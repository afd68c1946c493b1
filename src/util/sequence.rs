//! Ordering events across threads.

use std::sync::atomic::{AtomicU64, Ordering};

/// A reading of a counter that orders events across threads: later calls give larger numbers.
pub(crate) fn tick() -> u64 {
    static CLOCK: AtomicU64 = AtomicU64::new(1);
    CLOCK.fetch_add(1, Ordering::AcqRel)
}
