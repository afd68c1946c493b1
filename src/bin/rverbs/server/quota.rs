//! A limited amount that clients share.

use std::sync::atomic::{AtomicU64, Ordering};

pub struct Quota {
    left: AtomicU64,
}

/// Goes back when dropped.
pub struct Share<'a> {
    of: &'a Quota,
    amount: u64,
}

impl Quota {
    pub fn new(amount: u64) -> Self {
        Self { left: amount.into() }
    }

    /// The error is what is left.
    pub fn take(&self, amount: u64) -> Result<Share<'_>, u64> {
        self.left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(amount))?;
        Ok(Share { of: self, amount })
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.of.left.fetch_add(self.amount, Ordering::Relaxed);
    }
}
