//! Who owns a pool's bytes. This file makes every Rust reference to them.
//!
//! A page of a writable pool has one [`Slot`] at a time, which the store's bitmap ensures. A reference comes only from
//! a [`Page`], and a work request can name only a [`List`] that is behind an [`InFlight`]. A slot is never in both.

use std::any::TypeId;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use super::store::{Domain, Store};
use crate::error::{Refused, Result, error};
use crate::memory::buf::Buf;
use crate::memory::device_region::DeviceRegion;
use crate::memory::frozen::Frozen;
use crate::memory::pd::Pd;
use crate::memory::registration::Registration;
use crate::memory::remote::{Access, RemoteSlice};
use crate::memory::shared::Shared;
use crate::util::{debug_as, within};

mod sealed {
    pub trait Sealed {}
}

/// The kinds of pool: [`Buf`], [`Frozen`], [`Shared`] and [`DeviceRegion`]. The [module](super) has a table of them.
pub trait Kind: sealed::Sealed + 'static {}

macro_rules! kinds {
    ($($kind:ty),*) => {$(
        impl sealed::Sealed for $kind {}
        impl Kind for $kind {}
    )*};
}
kinds!(Buf, Frozen, Shared, DeviceRegion);

/// The store's memory is only ever dropped, and its bitmap is changed by no code that can panic.
type SharedStore = Arc<AssertUnwindSafe<Store>>;

/// Memory that is registered in several domains and cut into pages of one size, of which the last may be shorter; from
/// a [`PoolBuilder`](super::PoolBuilder). Clones share it.
///
/// A page returns to its pool when it is dropped, and keeps its bytes. The memory stays registered until the pool and
/// all its pages have been dropped. A read-only pool hands the same page to any number of owners.
pub struct Pool<K: Kind = Buf>(SharedStore, PhantomData<fn() -> K>);

impl<K: Kind> Pool<K> {
    /// # Safety
    /// The domains are registrations of the same bytes, and keep them alive. For `Buf`, those are host memory that
    /// nothing else reads or writes, and that no peer writes unless its page is in flight. For `Frozen`, they are host
    /// memory that nothing writes.
    pub(super) unsafe fn new(domains: Vec<(Domain, u8)>, page_size: usize) -> Self {
        let store = Store::new(domains, page_size, TypeId::of::<K>(), TypeId::of::<K>() == TypeId::of::<Frozen>());
        Self(Arc::new(AssertUnwindSafe(store)), PhantomData)
    }

    /// Takes the `count` free pages that have the lowest indices.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if fewer are free.
    pub fn take(&self, count: usize) -> Result<Pages<K>> {
        self.0.take_lowest(count).map(|indices| self.own(&indices))
    }

    /// Takes the pages with these indices, in this order. This is for code that has an allocator of its own.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) if one of them has an owner, or [`OutOfBounds`](crate::ErrorKind::OutOfBounds).
    /// No page is taken then.
    pub fn take_at(&self, indices: impl IntoIterator<Item = usize>) -> Result<Pages<K>> {
        // One more than the pool has is enough to be refused, so an endless iterator ends too.
        let most = if self.0.is_read_only() { usize::MAX } else { self.capacity() + 1 };
        // So is the first index that is too high.
        let (capacity, mut is_refused) = (self.capacity(), false);
        let indices = indices.into_iter().take(most);
        let indices = Vec::from_iter(indices.take_while(|&at| !std::mem::replace(&mut is_refused, at >= capacity)));
        self.0.take_these(&indices).map(|()| self.own(&indices))
    }

    /// The store has just marked these pages as owned.
    fn own(&self, indices: &[usize]) -> Pages<K> {
        let (size, len) = (self.0.page_size, self.0.len);
        let slot =
            |index: &usize| Slot { store: self.0.clone(), start: index * size, len: size.min(len - index * size) };
        Pages(List::new(indices.iter().map(slot).collect()), PhantomData)
    }

    /// The size of a page in bytes.
    pub fn page_size(&self) -> usize {
        self.0.page_size
    }

    /// How many pages the pool has.
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// How many of them can be taken now.
    pub fn available(&self) -> usize {
        self.0.available()
    }
}

impl<K: Kind> Clone for Pool<K> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

debug_as!([K: Kind] Pool<K>, "Pool", |this| page_size: this.page_size(), capacity: this.capacity(), available: this.available());

/// The ownership of one page, whatever its kind.
struct Slot {
    store: SharedStore,
    start: usize,
    len: usize,
}

impl Slot {
    /// Only for a pool of host memory.
    fn bytes(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(self.store.addr + self.start),
            self.len,
        )
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.store.give_back(self.start / self.store.page_size);
    }
}

/// One page of a [`Pool`], to which it returns when it is dropped. A page of host memory dereferences to its bytes.
#[repr(transparent)]
pub struct Page<K: Kind = Buf>(Slot, PhantomData<fn() -> K>);

impl<K: Kind> Page<K> {
    /// The page's number in its pool.
    pub fn index(&self) -> usize {
        self.0.start / self.0.store.page_size
    }

    /// Where the page lies in the pool's memory, in bytes.
    pub fn range(&self) -> Range<usize> {
        self.0.start..self.0.start + self.0.len
    }
}

impl Deref for Page<Buf> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are this slot's alone, and it is not in flight. Peers can at most read them.
        unsafe { &*self.0.bytes() }
    }
}

impl DerefMut for Page<Buf> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`. A peer's READ changes nothing in this process, so it cannot break the reference.
        unsafe { &mut *self.0.bytes() }
    }
}

impl Deref for Page<Frozen> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: nothing writes a read-only pool.
        unsafe { &*self.0.bytes() }
    }
}

impl Page<Shared> {
    /// Copies the bytes at `offset` of the page into `into`, as [`Shared::read_at`] does.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the copy would pass the end of the page.
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.locate(offset, into.len()).and_then(|(region, offset)| region.read_at(offset, into))
    }

    /// Copies `bytes` into the page at `offset`, as [`Shared::write_at`] does.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the copy would pass the end of the page.
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.locate(offset, bytes.len()).and_then(|(region, offset)| region.write_at(offset, bytes))
    }

    fn locate(&self, offset: usize, len: usize) -> Result<(&Shared, usize)> {
        let Domain::Shared(region) = &self.0.store.domains[0].0 else {
            unreachable!("a shared pool begins with its region")
        };
        within(offset..offset.saturating_add(len), self.0.len, "page").map(|range| (region, self.0.start + range.start))
    }
}

debug_as!([K: Kind] Page<K>, "Page", |this| index: this.index(), len: this.0.len);

/// Pages of one pool, and the runs of bytes that they make up.
#[derive(Default)]
pub(crate) struct List {
    slots: Vec<Slot>,
    runs: Vec<Range<usize>>,
    bytes: usize,
}

impl List {
    /// The slots are of one store.
    fn new(slots: Vec<Slot>) -> Self {
        let (mut runs, mut bytes) = (Vec::<Range<usize>>::with_capacity(slots.len()), 0usize);
        let Some(mut run) = slots.first().map(|first| first.start..first.start) else { return Self::default() };
        for slot in &slots {
            if slot.start != run.end {
                runs.push(std::mem::replace(&mut run, slot.start..slot.start));
            }
            (run.end, bytes) = (slot.start + slot.len, bytes.saturating_add(slot.len));
        }
        runs.push(run);
        Self { slots, runs, bytes }
    }

    fn store(&self) -> Option<&Store> {
        self.slots.first().map(|slot| &slot.store.0)
    }

    pub(crate) fn registration(&self, pd: &Pd) -> Option<&Registration> {
        Some(self.store()?.in_domain(pd)?.0)
    }

    pub(crate) fn runs(&self) -> &[Range<usize>] {
        &self.runs
    }

    /// Checks that the list owns `range` of its pool, as part of this run.
    #[inline(always)]
    pub(crate) fn check(&self, run: usize, range: &Range<usize>) -> Result<()> {
        match self.runs.get(run) {
            Some(run) if run.start <= range.start && range.start <= range.end && range.end <= run.end => Ok(()),
            _ => Err(self.outside(run, range.start, range.end).vouched()),
        }
    }

    #[cold]
    #[inline(never)]
    fn outside(&self, run: usize, start: usize, end: usize) -> crate::error::Error {
        match self.runs.get(run) {
            Some(its) => {
                error!(OutOfBounds, "bytes {start}..{end} of the pool are not within run {run}, which is {its:?}")
            }
            None => error!(OutOfBounds, "the pages have {} runs, so none has the index {run}", self.runs.len()),
        }
    }
}

/// An ordered list of pages of one pool. It dereferences to a slice of them.
///
/// Neighbours are merged into runs when the list is made. So a list that you use for many transfers is prepared once.
#[must_use]
pub struct Pages<K: Kind = Buf>(List, PhantomData<fn() -> K>);

impl<K: Kind> Pages<K> {
    /// Makes a list of single pages. Iterating over a list by value takes it apart again.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the pages are of one pool.
    pub fn new(pages: Vec<Page<K>>) -> Result<Self, Refused<Vec<Page<K>>>> {
        if let Some(other) = pages.iter().position(|page| !Arc::ptr_eq(&page.0.store, &pages[0].0.store)) {
            let error =
                error!(InvalidInput, "a list has pages of one pool, and page {other} is of another than the first");
            return Err(Refused { error, value: pages });
        }
        Ok(Self(List::new(pages.into_iter().map(|page| page.0).collect()), PhantomData))
    }

    /// The bytes in all of the pages.
    pub fn byte_len(&self) -> usize {
        self.0.bytes
    }

    /// Gives up your code's access to the pages, so that work requests can name them.
    pub fn into_flight(self) -> InFlight {
        InFlight(Arc::new(self.0))
    }
}

impl Pages<Buf> {
    /// Iterates over the bytes of each page, for writing.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut [u8]> + DoubleEndedIterator {
        // SAFETY: as in `Page::deref_mut`, and no two slots have the same page.
        self.0.slots.iter_mut().map(|slot| unsafe { &mut *slot.bytes() })
    }
}

impl<K: Kind> Default for Pages<K> {
    fn default() -> Self {
        Self(List::default(), PhantomData)
    }
}

impl<K: Kind> Deref for Pages<K> {
    type Target = [Page<K>];

    fn deref(&self) -> &[Page<K>] {
        // SAFETY: a `Page` is a transparent `Slot`, and these are of a pool of its kind.
        unsafe { std::slice::from_raw_parts(self.0.slots.as_ptr().cast(), self.0.slots.len()) }
    }
}

impl<K: Kind> IntoIterator for Pages<K> {
    type Item = Page<K>;
    type IntoIter = std::vec::IntoIter<Page<K>>;

    fn into_iter(self) -> Self::IntoIter {
        Vec::from_iter(self.0.slots.into_iter().map(|slot| Page(slot, PhantomData))).into_iter()
    }
}

debug_as!([K: Kind] Pages<K>, "Pages", |this| len: this.len(), runs: this.0.runs.len());

/// [`Pages`] that devices may use, and your code may not; from [`Pages::into_flight`].
///
/// [Attach](crate::QpControl::attach_pages) them to any queue pairs of the pool's domains. If you drop this, the pages
/// return to their pool once those queue pairs have let go of them.
#[must_use]
pub struct InFlight(Arc<List>);

impl InFlight {
    /// Takes the pages back.
    ///
    /// # Errors
    /// - [`Busy`](crate::ErrorKind::Busy) while a queue pair has them. Poll the completions of their work requests and
    ///   then drop the attachment, or drop both the attachment and the queue pair.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `K` is not their pool's kind.
    pub fn into_pages<K: Kind>(self) -> Result<Pages<K>, Refused<Self>> {
        if !self.is::<K>() {
            let error = error!(InvalidInput, "the pages are not of a Pool<{}>", std::any::type_name::<K>());
            return Err(Refused { error, value: self });
        }
        Arc::try_unwrap(self.0).map(|list| Pages(list, PhantomData)).map_err(|list| Refused {
            error: error!(Busy, "cannot take the pages back: a queue pair has them attached, or has requests on them"),
            value: Self(list),
        })
    }

    /// Whether the pages are of a `Pool<K>`. An empty list is of every kind.
    pub fn is<K: Kind>(&self) -> bool {
        self.0.store().is_none_or(|store| store.kind == TypeId::of::<K>())
    }

    /// The bytes of the pool that the pages cover, in the list's order and with neighbours merged.
    pub fn runs(&self) -> &[Range<usize>] {
        &self.0.runs
    }

    /// The bytes in all of the pages.
    pub fn byte_len(&self) -> usize {
        self.0.bytes
    }

    /// What peers may do to the pool.
    pub fn access(&self) -> Access {
        self.0.store().map_or(Access::empty(), |store| store.domains[0].0.registration().access())
    }

    /// The whole pool as peers name it in the domain `pd`, and that device's distance from the memory. It is `None`
    /// for no pages, or if the pool is not registered in `pd`.
    ///
    /// | Distance | The device and the memory share |
    /// |---|---|
    /// | 0 | a PCIe switch; or the pool has no [`numa_node`](super::PoolBuilder::numa_node) and no [`pci_address`](super::PoolBuilder::pci_address) |
    /// | 1 | a PCIe host bridge |
    /// | 2 | a NUMA node, as far as is known |
    /// | 3 | only the machine |
    pub fn pool_in(&self, pd: &Pd) -> Option<(RemoteSlice, u8)> {
        self.0.store()?.in_domain(pd).map(|(registration, distance)| (registration.remote(), distance))
    }

    /// Copies `bytes` to `offset` of the pool, within the run with the index `run`. This is for data that a device
    /// could not put there itself.
    ///
    /// # Errors
    /// - [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless the copy lies within that run.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the pages are of a `Pool<Buf>`.
    pub fn write_at(&mut self, run: usize, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.check(run, &(offset..offset.saturating_add(bytes.len())))?;
        let store = self.0.store().filter(|_| self.is::<Buf>());
        let store =
            store.ok_or_else(|| error!(InvalidInput, "only the pages of a Pool<Buf> can be written in flight"))?;
        let to = std::ptr::with_exposed_provenance_mut(store.addr + offset);
        // SAFETY: the list owns these bytes of host memory. No reference to them exists, so `bytes` lies elsewhere, and
        // `&mut self` keeps other threads out. A work request that writes them too only decides which value stays.
        unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), to, bytes.len()) };
        Ok(())
    }

    /// Whoever holds this keeps the pages from [`into_pages`](Self::into_pages).
    pub(crate) fn share(&self) -> Arc<List> {
        self.0.clone()
    }
}

debug_as!([] InFlight, "InFlight", |this| len: this.0.slots.len(), runs: this.0.runs.len());
