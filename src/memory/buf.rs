//! Buffers: pieces of a region that pass between the user and the device.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::mr::Mr;
use super::pd::Pd;
use super::region::{Private, Region};
use super::registration::Registration;
use crate::error::{Error, Refused, Result, error};
use crate::sys;
use crate::util::debug_as;

/// The size of the routing header that precedes every received datagram.
pub(crate) const GRH_LEN: usize = 40;

/// What a [`Buf`] points to. The segments are kept in the form that the provider reads, so posting copies nothing.
#[repr(C)]
struct Descriptor {
    /// The first `len` bytes.
    used: sys::ibv_sge,
    /// All `capacity` bytes.
    whole: sys::ibv_sge,
    /// The domain's key, plus one if the capacity is so large that a post must check the length. So one comparison
    /// shows that a buffer may be posted.
    key: usize,
    /// The rest of a [`Bufs`]; empty in a `Buf` on its own.
    next: Bufs,
    region: Arc<Region<Private>>,
    /// The buffer's offset in the message, while it is one of a receive's segments.
    offset: u32,
    /// The routing header of the last datagram received.
    grh: [u8; GRH_LEN],
}

/// A registered buffer with one owner; from [`Mr::into_buf`] or [`Mr::into_bufs`].
///
/// Posting a work request moves the `Buf` into the queue, and the completion hands it back. So your code cannot touch
/// the bytes while the device does. Moving a `Buf` moves one pointer.
///
/// Like a `Vec<u8>`, a `Buf` has a length and a capacity, and dereferences to a slice of its length. A new `Buf` is as
/// long as its capacity. A SEND, WRITE or READ transfers `len` bytes. A receive may fill the whole capacity, and sets
/// the length to the number of bytes that arrived.
///
/// ```
/// # let pd = rdma_verbs::Device::list()?[0].open()?.alloc_pd()?;
/// let mut buf = pd.alloc(4096)?.into_buf()?;
/// assert_eq!(buf.len(), 4096);
/// buf.set(b"hello")?;
/// assert_eq!((&buf[..], buf.capacity()), (&b"hello"[..], 4096));
/// # Ok::<(), rdma_verbs::Error>(())
/// ```
#[must_use]
#[doc(alias = "ibv_sge")]
pub struct Buf(NonNull<Descriptor>);

// SAFETY: a `Buf` owns its descriptor and its bytes, as a `Box<[u8]>` would.
unsafe impl Send for Buf {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buf {}

impl Mr {
    /// Turns the whole region into one buffer.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for 4 GiB or more, which no work request can carry.
    pub fn into_buf(self) -> Result<Buf, Refused<Self>> {
        let len = self.len();
        Ok(self.cut(len)?.next().expect("`cut` refuses an empty region"))
    }

    /// Cuts the region into buffers of `size` bytes, of which the last may be shorter. The region stays registered
    /// until all of them have been dropped.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `size` is at least 1 byte and less than 4 GiB.
    pub fn into_bufs(self, size: usize) -> Result<Vec<Buf>, Refused<Self>> {
        Ok(self.cut(size)?.collect())
    }

    fn cut(self, size: usize) -> Result<impl Iterator<Item = Buf>, Refused<Self>> {
        if size == 0 || u32::try_from(size).is_err() {
            let error = error!(InvalidInput, "a Buf cannot have {size} bytes: it holds 1 to {}", u32::MAX);
            return Err(Refused { error, value: self });
        }
        let (len, region) = (self.len(), Arc::new(self.0));
        // SAFETY: the region is given up, and the pieces lie within it and do not overlap.
        Ok((0..len).step_by(size).map(move |at| unsafe { Buf::new(region.clone(), at, size.min(len - at) as u32) }))
    }
}

impl Buf {
    /// # Safety
    /// The range is within the region and not empty, nothing else uses it, and peers have no rights to it.
    pub(super) unsafe fn new(region: Arc<Region<Private>>, offset: usize, capacity: u32) -> Self {
        let Registration { pd, addr, lkey, .. } = region.registration();
        let whole = sys::ibv_sge { addr: addr + offset as u64, length: capacity, lkey: *lkey };
        let longest_unchecked = pd.context().capabilities().max_message.min(pd.context().quirks().max_unsignalled);
        let key = pd.key() + usize::from(capacity > longest_unchecked);
        let (next, grh) = (Bufs::default(), [0; GRH_LEN]);
        let descriptor = Descriptor { used: whole, whole, key, next, region, offset: 0, grh };
        Self(NonNull::from(Box::leak(Box::new(descriptor))))
    }

    #[inline(always)]
    fn get(&self) -> &Descriptor {
        // SAFETY: the descriptor is owned by `self`.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn get_mut(&mut self) -> &mut Descriptor {
        // SAFETY: the descriptor is owned by `self`.
        unsafe { self.0.as_mut() }
    }

    /// The most bytes that the buffer can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.get().whole.length as usize
    }

    /// Sets the length, and changes no byte. If the buffer grows, the added bytes hold whatever they last held.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the length would exceed the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        if len > self.capacity() {
            return Err(too_long(len, self.capacity()));
        }
        self.get_mut().used.length = len as u32;
        Ok(())
    }

    /// Copies `bytes` to the start of the buffer, and sets the length to theirs.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the length would exceed the capacity.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Splits the buffer into one with the first `at` bytes of the capacity, and one with the rest. The length is split
    /// at the same place. This allocates, so do it during set-up.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless both parts get at least a byte.
    pub fn split_at(self, at: usize) -> Result<(Self, Self), Refused<Self>> {
        let capacity = self.capacity();
        if at == 0 || at >= capacity {
            let error = error!(OutOfBounds, "cannot split a Buf of {capacity} bytes at {at}: a part would be empty");
            return Err(Refused { error, value: self });
        }
        let Descriptor { used, whole, region, .. } = self.get();
        let (offset, at) = ((whole.addr - region.registration().addr) as usize, at as u32);
        // SAFETY: the two ranges make up that of `self`, which is given up.
        let (mut head, mut tail) = unsafe {
            (Self::new(region.clone(), offset, at), Self::new(region.clone(), offset + at as usize, whole.length - at))
        };
        head.get_mut().used.length = used.length.min(at);
        tail.get_mut().used.length = used.length.saturating_sub(at);
        Ok((head, tail))
    }

    /// Turns the last remaining buffer of a region back into the whole region.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while other buffers of the region exist.
    pub fn into_mr(self) -> Result<Mr, Refused<Self>> {
        let others = Arc::strong_count(&self.get().region) - 1;
        if others > 0 {
            let error = error!(Busy, "cannot take the region back: {others} more of its buffers still exist");
            return Err(Refused { error, value: self });
        }
        let region = self.get().region.clone();
        drop(self);
        Ok(Mr(Arc::into_inner(region).expect("only a buffer of the region can make another")))
    }

    /// The protection domain that the buffer is in.
    pub fn pd(&self) -> &Pd {
        &self.registration().pd
    }

    /// The C object of the region that the buffer is part of, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.registration().as_raw()
    }

    pub(crate) fn registration(&self) -> &Registration {
        self.get().region.registration()
    }

    #[inline(always)]
    pub(crate) fn key(&self) -> &usize {
        &self.get().key
    }

    /// The segment for the whole capacity, or for the length.
    #[inline(always)]
    pub(crate) fn sge(&self, whole: bool) -> sys::ibv_sge {
        if whole { self.get().whole } else { self.get().used }
    }

    /// Where [`sge`](Self::sge) is kept. It stays there when the `Buf` moves.
    #[inline(always)]
    pub(crate) fn sge_ptr(&self, whole: bool) -> *mut sys::ibv_sge {
        self.0.as_ptr().cast::<sys::ibv_sge>().wrapping_add(whole.into())
    }

    /// Sets the length to `len` or the capacity, whichever is less, and returns it.
    #[inline(always)]
    pub(crate) fn set_received(&mut self, len: u32) -> u32 {
        let descriptor = self.get_mut();
        descriptor.used.length = len.min(descriptor.whole.length);
        descriptor.used.length
    }

    pub(crate) fn grh(&self) -> &[u8; GRH_LEN] {
        &self.get().grh
    }

    #[inline(always)]
    fn bytes(&self) -> *mut [u8] {
        let used = self.get().used;
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(used.addr as usize),
            used.length as usize,
        )
    }
}

#[cold]
fn too_long(len: usize, capacity: usize) -> Error {
    error!(OutOfBounds, "a Buf with a capacity of {capacity} cannot hold {len} bytes: use a larger one, or several")
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is this buffer's alone, and the device only has it while a queue or loan owns the `Buf`.
        unsafe { &*self.bytes() }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { &mut *self.bytes() }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buf {
    /// Passes the pointer by value. Were the address of `self` to escape, whatever holds a `Buf` could not live in
    /// registers, which costs a completion 30 instructions.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the descriptor is owned by `self`, which ends here.
        unsafe { free(self.0) }
    }
}

/// # Safety
/// The descriptor is the caller's, and is not used again.
#[cold]
#[inline(never)]
unsafe fn free(descriptor: NonNull<Descriptor>) {
    // SAFETY: the descriptor came from a box.
    let mut descriptor = unsafe { Box::from_raw(descriptor.as_ptr()) };
    // One by one, since recursion over a long list would overflow the stack.
    descriptor.next.by_ref().for_each(drop);
}

debug_as!([] Buf, "Buf", |this| len: this.len(), capacity: this.capacity());

/// A linked list of [`Buf`]s that needs no allocation.
///
/// A completion returns its buffers as a `Bufs`, in order, and the type also makes a good free list. It is an iterator,
/// so `next` takes the first buffer out. If you post a whole `Bufs`, its buffers become the segments of one work
/// request.
#[derive(Default)]
#[must_use]
pub struct Bufs(Option<Buf>);

impl Bufs {
    /// Iterates over the buffers without taking them out.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Buf> {
        std::iter::successors(self.0.as_ref(), |buf| buf.get().next.0.as_ref())
    }

    /// Whether the list has no buffer.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Adds a buffer or a list at the front. So a free list hands out the most recently used buffer first.
    #[inline(always)]
    pub fn put(&mut self, bufs: impl Into<Self>) {
        let Some(first) = bufs.into().0 else { return };
        let (descriptor, rest) = (first.0, ManuallyDrop::new(std::mem::replace(self, first.into())));
        // SAFETY: `self` owns the descriptors now. The end of a list is empty, so nothing is overwritten.
        unsafe {
            match &(*descriptor.as_ptr()).next.0 {
                None => (&raw mut (*descriptor.as_ptr()).next).write(ManuallyDrop::into_inner(rest)),
                Some(second) => link_at_end(second.0, ManuallyDrop::into_inner(rest)),
            }
        }
    }

    /// [`put`](Self::put), which need not look for the end of a list.
    #[inline(always)]
    pub(crate) fn put_one(&mut self, mut buf: Buf) {
        // Both of the replaced lists are empty.
        std::mem::forget(std::mem::replace(&mut buf.get_mut().next, std::mem::take(self)));
        std::mem::forget(self.0.replace(buf));
    }

    /// `self`, then `rest`.
    #[inline(always)]
    pub(crate) fn append(self, mut rest: Self) -> Self {
        rest.put(self);
        rest
    }

    /// The last buffer's empty link, which stays in place when the list moves. `lone` says that the list has just one
    /// buffer, and skips the search.
    #[inline(always)]
    pub(crate) fn end(&mut self, lone: bool) -> Option<*mut Self> {
        let mut last = self.0.as_ref()?.0.as_ptr();
        // SAFETY: the list owns every descriptor on the way.
        unsafe {
            while let Some(next) = (*last).next.0.as_ref().filter(|_| !lone) {
                last = next.0.as_ptr();
            }
            Some(&raw mut (*last).next)
        }
    }

    /// # Safety
    /// The list has exactly one buffer.
    #[inline(always)]
    pub(crate) unsafe fn only(&mut self) -> &mut Buf {
        // SAFETY: the caller's promise.
        unsafe {
            let buf = self.0.as_mut().unwrap_unchecked();
            std::hint::assert_unchecked(buf.get().next.is_empty());
            buf
        }
    }

    /// Records each buffer's offset in a receive made of `sges`, which include the buffers' own segments in order.
    #[inline]
    pub(crate) fn note_offsets(&mut self, sges: &[sys::ibv_sge]) {
        let (mut next, mut offset) = (self.0.as_mut(), 0);
        for sge in sges {
            let is_its = |buf: &mut &mut Buf| (buf.get().whole.addr, buf.get().whole.lkey) == (sge.addr, sge.lkey);
            if let Some(descriptor) = next.take_if(is_its).map(Buf::get_mut) {
                (descriptor.offset, next) = (offset, descriptor.next.0.as_mut());
            }
            offset += sge.length;
        }
    }

    /// Gives each buffer its [part](Self::note_offsets) of a message of `len` bytes, and notes the routing header in
    /// the first.
    pub(crate) fn set_received(&mut self, len: u32, grh: Option<[u8; GRH_LEN]>) {
        if let (Some(first), Some(grh)) = (&mut self.0, grh) {
            first.get_mut().grh = grh;
        }
        let mut rest = self;
        while let Some(buf) = &mut rest.0 {
            buf.set_received(len.saturating_sub(buf.get().offset));
            rest = &mut buf.get_mut().next;
        }
    }
}

/// Puts `rest` at the end of the list that `last` is in.
///
/// # Safety
/// The caller owns that list.
#[inline(never)]
unsafe fn link_at_end(mut last: NonNull<Descriptor>, rest: Bufs) {
    // SAFETY: the caller's promise. The end of a list is empty, so nothing is overwritten.
    unsafe {
        // Unrolling by two saves a copy of the pointer in each step. The fence stops the compiler merging the exits.
        while let Some(next) = &last.as_ref().next.0 {
            let Some(after) = &next.get().next.0 else {
                (&raw mut (*next.0.as_ptr()).next).write(rest);
                return std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::Release);
            };
            last = after.0;
        }
        (&raw mut (*last.as_ptr()).next).write(rest);
    }
}

impl Iterator for Bufs {
    type Item = Buf;

    #[inline(always)]
    fn next(&mut self) -> Option<Buf> {
        let rest = self.0.as_mut()?.get_mut().next.0.take();
        std::mem::replace(&mut self.0, rest)
    }
}

impl From<Buf> for Bufs {
    #[inline(always)]
    fn from(buf: Buf) -> Self {
        Self(Some(buf))
    }
}

impl FromIterator<Buf> for Bufs {
    fn from_iter<I: IntoIterator<Item = Buf>>(bufs: I) -> Self {
        let mut list = Self::default();
        let mut end = &mut list;
        for buf in bufs {
            end = &mut end.0.insert(buf).get_mut().next;
        }
        list
    }
}

impl std::fmt::Debug for Bufs {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
