//! A region that peers and the device may change at any moment.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::backing::Pages;
use super::pd::Pd;
use super::region::{Atomic, Region};
use super::registration::Registration;
use super::remote::{Access, RemoteSlice};
use crate::error::{Error, Result, error};
use crate::sys;
use crate::sys::barrier::{load_barrier, store_barrier};
use crate::util::debug_as;

const WORD: usize = size_of::<u64>();

/// A memory region that peers and the device may change at any moment; from [`Pd::alloc_shared`]. Clones share it.
///
/// Your code gets no slice of the bytes. It copies them with [`read_at`](Self::read_at) and
/// [`write_at`](Self::write_at), or uses atomic [`words`](Self::words). A copy that races with a peer's WRITE sees some
/// old bytes and some new. To use the region in your own work requests, [`attach`](crate::QpControl::attach) it to the
/// queue pair.
///
/// Peers lose access when the last clone is dropped. But a later region may get the same address and rkey, and on mlx5
/// the next one of the same size usually does. A peer that still has the old [`RemoteSlice`] then reaches the new
/// region. So drop a region only when its peers have finished with it or their queue pairs have ended, or give each
/// peer a [`Pd`] of its own.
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
pub struct Shared(Arc<Region<Atomic>>);

impl Shared {
    pub(super) fn new(pd: &Pd, pages: Pages, flags: u32) -> Result<Self> {
        Ok(Self(Arc::new(Region::atomic(pd, pages, flags)?)))
    }

    /// The region's size in bytes, which is never zero.
    #[inline]
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.as_ptr().len()
    }

    /// What peers may do to the region.
    pub fn access(&self) -> Access {
        self.registration().access()
    }

    /// The address and rkey that a peer needs to reach the region.
    pub fn remote(&self) -> RemoteSlice {
        self.registration().remote()
    }

    /// Changes the region's protection domain, its remote rights, or both, in the way of
    /// [`Mr::reregister`](crate::Mr::reregister). The rkey may change, so send peers the new [`remote`](Self::remote).
    ///
    /// # Errors
    /// - [`Busy`](crate::ErrorKind::Busy) while a clone exists, or a queue has the region attached.
    /// - Any error of [`Mr::reregister`](crate::Mr::reregister), after which peers may still have their old rights.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, pd: &Pd, access: Access) -> Result<()> {
        let region = Arc::get_mut(&mut self.0).ok_or_else(|| {
            error!(Busy, "cannot register the region again: a clone of it exists, or a queue still has it attached")
        })?;
        region.reregister(pd, access)
    }

    /// The region as 64-bit words in this machine's byte order. The last word may reach past [`len`](Self::len).
    ///
    /// Peers' atomics are atomic with respect to each other. On most devices they are not atomic with respect to this
    /// CPU's operations on the same word.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        self.0.words()
    }

    /// Copies the bytes at `offset` into `into`. Successive calls read in program order.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the copy would pass the end of the region.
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

    /// Copies `bytes` into the region at `offset`. Successive calls become visible in program order.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the copy would pass the end of the region.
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

    /// The words from `offset` on, the offset within the first, and how many of `len` bytes precede a word boundary.
    #[inline]
    fn locate(&self, offset: usize, len: usize) -> Result<(&[AtomicU64], usize, usize)> {
        if offset > self.len() || len > self.len() - offset {
            return Err(past_the_end(offset, len, self.len()));
        }
        Ok((&self.words()[offset / WORD..], offset % WORD, len.min(offset.wrapping_neg() % WORD)))
    }

    /// A pointer to the first byte, for using the memory in place. Your own protocol must keep peers away meanwhile.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.as_ptr().as_ptr().cast()
    }

    /// The protection domain that the region is in.
    pub fn pd(&self) -> &Pd {
        &self.registration().pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.registration().as_raw()
    }

    pub(super) fn bytes(&self) -> std::ptr::NonNull<[u8]> {
        self.0.as_ptr()
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        self.0.registration()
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
