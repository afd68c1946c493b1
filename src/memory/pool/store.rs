//! A pool's registrations, and which of its pages are free.

use std::any::TypeId;
use std::sync::{Arc, Mutex};

use crate::error::{Result, error};
use crate::memory::device_region::DeviceRegion;
use crate::memory::pd::Pd;
use crate::memory::registration::{Registered, Registration};
use crate::memory::shared::Shared;
use crate::util::lock;

/// The pool in one domain. Each keeps the memory alive by itself, and leaks it if it cannot be deregistered.
pub(super) enum Domain {
    Host(Registered<Arc<dyn Send + Sync>>),
    Shared(Shared),
    Device(DeviceRegion),
}

impl Domain {
    pub(super) fn registration(&self) -> &Registration {
        match self {
            Self::Host(host) => &host.registration,
            Self::Shared(region) => region.registration(),
            Self::Device(region) => region.registration(),
        }
    }
}

pub(super) struct Store {
    /// There is at least one, and each comes with its device's distance from the memory.
    pub(super) domains: Vec<(Domain, u8)>,
    /// The address of the bytes, if they are the host's.
    pub(super) addr: usize,
    pub(super) len: usize,
    pub(super) page_size: usize,
    pub(super) kind: TypeId,
    /// `None` for a read-only pool, whose pages can have any number of owners.
    free: Option<Mutex<Free>>,
}

/// One bit for each page, set while it has no owner.
struct Free {
    bits: Vec<u64>,
    count: usize,
}

impl Store {
    pub(super) fn new(domains: Vec<(Domain, u8)>, page_size: usize, kind: TypeId, is_read_only: bool) -> Self {
        let Registration { addr, len, .. } = *domains[0].0.registration();
        let count = len.div_ceil(page_size);
        let word = |first: usize| u64::MAX >> 64usize.saturating_sub(count - first);
        let free =
            (!is_read_only).then(|| Mutex::new(Free { bits: (0..count).step_by(64).map(word).collect(), count }));
        Self { domains, addr: addr as usize, len, page_size, kind, free }
    }

    pub(super) fn in_domain(&self, pd: &Pd) -> Option<(&Registration, u8)> {
        let mut all = self.domains.iter().map(|(domain, distance)| (domain.registration(), *distance));
        all.find(|(registration, _)| registration.pd.key() == pd.key())
    }

    pub(super) fn is_read_only(&self) -> bool {
        self.free.is_none()
    }

    pub(super) fn capacity(&self) -> usize {
        self.len.div_ceil(self.page_size)
    }

    pub(super) fn available(&self) -> usize {
        self.free.as_ref().map_or(self.capacity(), |free| lock(free).count)
    }

    /// Marks the `count` lowest free pages as owned, or none.
    pub(super) fn take_lowest(&self, count: usize) -> Result<Vec<usize>> {
        let mut free = self.free.as_ref().map(lock);
        let available = free.as_ref().map_or(self.capacity(), |free| free.count);
        if count > available {
            return Err(error!(
                Exhausted,
                "cannot take {count} pages: {available} of the pool's {} are free",
                self.capacity()
            ));
        }
        let Some(free) = &mut free else { return Ok((0..count).collect()) };
        let mut taken = Vec::with_capacity(count);
        for (at, word) in free.bits.iter_mut().enumerate() {
            while *word != 0 && taken.len() < count {
                taken.push(at * 64 + word.trailing_zeros() as usize);
                *word &= *word - 1;
            }
            if taken.len() == count {
                break;
            }
        }
        free.count -= count;
        Ok(taken)
    }

    /// Marks all of these pages as owned, or none.
    pub(super) fn take_these(&self, indices: &[usize]) -> Result<()> {
        let capacity = self.capacity();
        if let Some(index) = indices.iter().find(|&&index| index >= capacity) {
            return Err(error!(OutOfBounds, "cannot take page {index}: the pool has {capacity} pages"));
        }
        let Some(mut free) = self.free.as_ref().map(lock) else { return Ok(()) };
        for (done, &index) in indices.iter().enumerate() {
            if free.bits[index / 64] & 1 << (index % 64) == 0 {
                indices[..done].iter().for_each(|index| free.bits[index / 64] |= 1 << (index % 64));
                return Err(error!(Busy, "cannot take page {index}: it has an owner, or is named twice"));
            }
            free.bits[index / 64] &= !(1 << (index % 64));
        }
        free.count -= indices.len();
        Ok(())
    }

    pub(super) fn give_back(&self, index: usize) {
        if let Some(mut free) = self.free.as_ref().map(lock) {
            free.bits[index / 64] |= 1 << (index % 64);
            free.count += 1;
        }
    }
}
