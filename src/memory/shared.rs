//! A region that peers and the device may change at any moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::backing::Pages;
use super::pd::Pd;
use super::region::{Access, Backing, Region, Registration};
use super::remote::RemoteSlice;
use crate::error::{Error, Result, error};
use crate::sys;
use crate::util::debug_as;

const WORD: usize = size_of::<u64>();

/// Registered memory that peers and the device may change at any moment; from [`Pd::alloc_shared`]. Clones share it.
///
/// Rust gets no reference to its bytes. It copies in and out, or uses atomic [`words`](Self::words). A copy that races
/// with a peer's WRITE sees some old bytes and some new. To name it in requests,
/// [`attach`](crate::QpControl::attach) it to the queue pair. Peers lose access when the last clone is dropped.
///
/// A later region may get the same address and key; on mlx5 the next one of that size usually does. A peer that still
/// has the old [`RemoteSlice`] then reaches the new region. So drop a region only when its peers have finished with it
/// or their queue pairs have ended, or give each peer a [`Pd`] of its own.
///
/// ```
/// # use rdma_verbs::*;
/// # let pd = Device::list()?[0].open()?.alloc_pd()?;
/// let region = pd.alloc_shared(4096, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
/// region.write_at(100, b"for peers")?;
/// let to_send = region.remote().slice(100..109)?.to_bytes();
/// assert_eq!(RemoteSlice::from_bytes(&to_send)?.len(), 9);
///
/// let mut now = [0; 5];
/// region.read_at(104, &mut now)?;
/// assert_eq!(&now, b"peers");
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
#[doc(alias("ibv_mr", "ibv_dereg_mr"))]
pub struct Shared(pub(super) Arc<Region>);

/// Keeps this thread's earlier loads before its later ones, as a device's writes are ordered.
#[inline]
fn load_barrier() {
    std::sync::atomic::fence(Ordering::Acquire);
    // An acquire fence only covers other processors there; devices are in the outer shareable domain.
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

/// Keeps this thread's earlier stores before its later ones, as a device sees them.
#[inline]
fn store_barrier() {
    std::sync::atomic::fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

impl Shared {
    pub(super) fn new(pd: &Pd, pages: Pages, flags: u32) -> Result<Self> {
        // SAFETY: the only references that this type makes are to atomics.
        let region = unsafe { Region::new(pd, Backing::new(pages), flags) }.map_err(|(error, _)| error)?;
        Ok(Self(Arc::new(region)))
    }

    /// Its size in bytes; never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.bytes.len()
    }

    /// What peers may do to it.
    pub fn access(&self) -> Access {
        self.0.registration.access()
    }

    /// What a peer needs to reach the region.
    pub fn remote(&self) -> RemoteSlice {
        self.0.registration.remote()
    }

    /// Changes the domain, what peers may do, or both, as [`Mr::reregister`](crate::Mr::reregister) does. The key may
    /// change, so peers need the new [`remote`](Self::remote).
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while a clone exists or a queue has it attached; otherwise as there, and peers
    /// may keep their rights.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, pd: &Pd, access: Access) -> Result<()> {
        let region = Arc::get_mut(&mut self.0).ok_or_else(|| {
            error!(Busy, "cannot register the region again: a clone of it exists, or a queue still has it attached")
        })?;
        // SAFETY: nothing else holds the region, and the only references that this type makes are to atomics.
        unsafe { region.reregister(pd, region.registration.flags & !Access::all().bits() | access.to_c()) }
    }

    /// The region as 64-bit words in this machine's byte order; the last may reach past [`len`](Self::len).
    ///
    /// A peer's atomics are atomic among themselves, but most devices do not make them so against this processor's.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the region starts a mapping of whole pages, so the words are aligned and mapped. Every access from
        // Rust goes through them, so none has another size or is not atomic.
        unsafe { std::slice::from_raw_parts(self.as_ptr().cast(), self.len().div_ceil(WORD)) }
    }

    /// Fills `into` from the bytes at `offset`. Successive calls read in the order made.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) past the end of the region.
    #[inline]
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let (mut words, skip, head) = self.locate(offset, into.len())?;
        let load = |word: &AtomicU64| word.load(Ordering::Relaxed).to_ne_bytes();
        let (first, rest) = into.split_at_mut(head);
        load_barrier();
        if head > 0 {
            first.copy_from_slice(&load(&words[0])[skip..skip + head]);
            words = &words[1..];
        }
        let (whole, last) = rest.as_chunks_mut::<WORD>();
        whole.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = load(word));
        if !last.is_empty() {
            last.copy_from_slice(&load(&words[whole.len()])[..last.len()]);
        }
        load_barrier();
        Ok(())
    }

    /// Copies `bytes` to `offset`. Successive calls become visible in the order made.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) past the end of the region.
    #[inline]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (mut words, skip, head) = self.locate(offset, bytes.len())?;
        let (first, rest) = bytes.split_at(head);
        store_barrier();
        if head > 0 {
            merge(&words[0], skip, first);
            words = &words[1..];
        }
        let (whole, last) = rest.as_chunks::<WORD>();
        whole.iter().zip(words).for_each(|(bytes, word)| word.store(u64::from_ne_bytes(*bytes), Ordering::Relaxed));
        if !last.is_empty() {
            merge(&words[whole.len()], 0, last);
        }
        store_barrier();
        Ok(())
    }

    /// The words from `offset` on, where it lies in the first, and how many of `len` bytes precede a word boundary.
    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<(&[AtomicU64], usize, usize)> {
        if offset > self.len() || len > self.len() - offset {
            return Err(past_the_end(offset, len, self.len()));
        }
        Ok((&self.words()[offset / WORD..], offset % WORD, len.min(offset.wrapping_neg() % WORD)))
    }

    /// The first byte, for programs whose own protocol keeps peers away while they use the memory in place.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.bytes.as_ptr().cast()
    }

    /// The domain that the region is in.
    pub fn pd(&self) -> &Pd {
        &self.0.registration.pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.0.registration.as_raw()
    }

    pub(crate) fn registration(&self) -> &Registration {
        &self.0.registration
    }
}

/// Stores part of a word, and keeps whatever others write to the rest of it.
fn merge(word: &AtomicU64, at: usize, bytes: &[u8]) {
    let _ = word.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |old| {
        let mut new = old.to_ne_bytes();
        new[at..at + bytes.len()].copy_from_slice(bytes);
        Some(u64::from_ne_bytes(new))
    });
}

#[cold]
fn past_the_end(offset: usize, len: usize, size: usize) -> Error {
    error!(OutOfBounds, "cannot copy {len} bytes at offset {offset}: the region has {size} bytes")
}

debug_as!([] Shared, "Shared", |this| len: this.len(), access: this.access());
