//! Registered host memory, typed by who may touch it. This file makes every Rust reference to a whole region.
//!
//! | Kind | Behind | Rights that peers can get | References |
//! |---|---|---|---|
//! | [`Private`] | `Mr`, `Buf` | none | `&[u8]`, `&mut [u8]` |
//! | [`ReadOnly`] | `Frozen` | READ | `&[u8]` |
//! | [`Atomic`] | `Shared` | any | `&[AtomicU64]` |
//!
//! Every registration that is made here passes its flags through [`Kind::permit`], so peers never get a right that
//! would break one of those references. A work request holds its region through an `Arc`, so `&mut Region` shows that
//! none uses it.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use super::backing::{Backing, Memory, Pages};
use super::handle::{IMPLICIT, MrHandle};
use super::pd::Pd;
use super::registration::{Registered, Registration, cannot_register};
use super::remote::Access;
use crate::error::{Error, Refused, Result, error};
use crate::sys;

/// Who may touch a region's bytes.
pub(crate) trait Kind {
    /// The most that peers may be allowed.
    const RIGHTS: Access;

    /// Removes every other remote right from `flags`.
    fn permit(flags: u32) -> u32 {
        flags & !Self::RIGHTS.complement().bits()
    }
}

/// The region's owner alone, who may hand parts of it to the device as `Buf`s.
pub(crate) struct Private;

/// Any number of readers. No work request takes the region as its destination.
pub(super) struct ReadOnly {
    /// The user's own memory, while peers read a copy of it.
    original: Option<Backing>,
}

/// Anybody, at any moment. The memory is always [`Pages`].
pub(super) struct Atomic;

impl Kind for Private {
    const RIGHTS: Access = Access::empty();
}

impl Kind for ReadOnly {
    const RIGHTS: Access = Access::REMOTE_READ;
}

impl Kind for Atomic {
    const RIGHTS: Access = Access::all();
}

/// Registered host memory of the kind `K`.
pub(crate) struct Region<K> {
    owner: Registered<Backing>,
    bytes: NonNull<[u8]>,
    kind: K,
}

// SAFETY: `bytes` is a copy of the pointer in `Backing`, which is `Send` and `Sync`.
unsafe impl<K: Send> Send for Region<K> {}
// SAFETY: as for `Send`.
unsafe impl<K: Sync> Sync for Region<K> {}

impl Registration {
    /// Registers memory that something else owns.
    ///
    /// # Safety
    /// `bytes` stays allocated until the registration has been destroyed, and Rust holds no reference that the remote
    /// rights in `flags` would break.
    pub(crate) unsafe fn new(pd: &Pd, bytes: NonNull<[u8]>, flags: u32) -> Result<Self> {
        let (addr, len) = (bytes.as_ptr().expose_provenance() as u64, bytes.len());
        Self::validate(pd, len, flags)?;
        // SAFETY: the caller's promise.
        let handle = unsafe { pd.handle().register(bytes, flags) }.map_err(|errno| cannot_register(pd, errno, len))?;
        Ok(Self::wrap(pd, handle, addr, len, flags))
    }
}

impl<K: Kind> Region<K> {
    fn join(registration: Registration, backing: Backing, kind: K) -> Self {
        Self { bytes: backing.bytes(), owner: Registered::new(registration, backing), kind }
    }

    fn register<M: Memory>(pd: &Pd, memory: M, flags: u32, kind: K) -> Result<Self, Refused<M>> {
        let backing = Backing::new(memory);
        // SAFETY: `Registered` keeps the memory until the registration has ended, and the rights are permitted.
        match unsafe { Registration::new(pd, backing.bytes(), K::permit(flags)) } {
            Ok(registration) => Ok(Self::join(registration, backing, kind)),
            Err(error) => Err(Refused { error, value: backing.into_owner() }),
        }
    }

    fn with_kind<L>(self, kind: L) -> Region<L> {
        Region { owner: self.owner, bytes: self.bytes, kind }
    }

    #[inline]
    pub(super) fn registration(&self) -> &Registration {
        &self.owner.registration
    }

    #[inline]
    pub(super) fn as_ptr(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// Gives the region another domain and other remote rights: in place if the device can, and otherwise anew.
    pub(super) fn reregister(&mut self, pd: &Pd, access: Access) -> Result<()> {
        let (flags, registration) = (K::permit(self.flags_with(access)), &mut self.owner.registration);
        Registration::validate(pd, registration.len, flags)?;
        if let Some(handle) = registration.handle.as_mut().and_then(Arc::get_mut)
            // SAFETY: no work request uses the region, and the rights are permitted.
            && unsafe { handle.reregister(pd.handle(), flags) }
        {
            (registration.lkey, registration.rkey) = handle.keys();
            (registration.pd, registration.flags) = (pd.clone(), flags);
            return Ok(());
        }
        self.register_anew(pd, access, &mut None)
    }

    fn flags_with(&self, access: Access) -> u32 {
        self.registration().flags & !Access::all().bits() | access.to_c()
    }

    /// Replaces the registration with a new one, which has other keys. If `other` is given, the region moves to that
    /// memory and `other` gets the old. After a failure the region has its old registration.
    fn register_anew(&mut self, pd: &Pd, access: Access, other: &mut Option<Backing>) -> Result<()> {
        let bytes = other.as_ref().map_or(self.bytes, Backing::bytes);
        // SAFETY: the bytes are the region's own or become so, or else are leaked unless `new` has ended. The rights
        // are permitted.
        let mut new = unsafe { Registration::new(pd, bytes, K::permit(self.flags_with(access))) }?;
        if !self.owner.registration.deregister() {
            if !new.deregister() {
                std::mem::forget(other.take().or_else(|| self.owner.memory.take()));
            }
            return Err(still_registered());
        }
        if other.is_some() {
            std::mem::swap(&mut self.owner.memory, other);
        }
        (self.owner.registration, self.bytes) = (new, bytes);
        Ok(())
    }

    fn is<M: Memory>(&self) -> bool {
        self.owner.memory.as_ref().is_some_and(Backing::is::<M>)
    }
}

impl Region<Private> {
    pub(super) fn private<M: Memory>(pd: &Pd, memory: M, flags: u32) -> Result<Self, Refused<M>> {
        Self::register(pd, memory, flags, Private)
    }

    /// A region under the domain's registration of the whole address space.
    pub(super) fn implicit<M: Memory>(pd: &Pd, memory: M) -> Result<Self, Refused<M>> {
        let backing = Backing::new(memory);
        let (addr, len) = (backing.addr(), backing.bytes().len());
        match Registration::validate(pd, len, IMPLICIT).and_then(|()| pd.implicit()) {
            Ok(handle) => Ok(Self::join(Registration::wrap(pd, handle, addr, len, IMPLICIT), backing, Private)),
            Err(error) => Err(Refused { error, value: backing.into_owner() }),
        }
    }

    /// # Safety
    /// `handle` is a region of `pd` over exactly `memory`, with local write access alone, and nothing uses it.
    pub(crate) unsafe fn adopt(pd: &Pd, handle: MrHandle, memory: impl Memory) -> Self {
        let backing = Backing::new(memory);
        let (addr, len) = (backing.addr(), backing.bytes().len());
        Self::join(Registration::wrap(pd, handle, addr, len, sys::IBV_ACCESS_LOCAL_WRITE), backing, Private)
    }

    /// `buf.rs` never calls this on a region that it has cut into buffers, and shows that region to no other file.
    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: peers have no rights, and only a `Buf` can be posted.
        unsafe { self.bytes.as_ref() }
    }

    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`.
        unsafe { self.bytes.as_mut() }
    }

    /// Deregisters the region and gives its memory back, if that is an `M`.
    pub(super) fn into_memory<M: Memory>(mut self) -> Result<M, (Error, Self)> {
        if !self.is::<M>() {
            return Err((error!(InvalidInput, "the region was not made from a {}", std::any::type_name::<M>()), self));
        }
        match self.owner.memory.take_if(|_| self.owner.registration.deregister()) {
            Some(backing) => Ok(backing.into_owner()),
            None => Err((still_registered(), self)),
        }
    }

    /// Makes the region read-only, and if `for_peers`, registers it anew so that they can READ it.
    ///
    /// Where a READ can outlast the registration, peers read only a mapping of the crate's, which is unmapped
    /// afterwards. So the pages that such a READ still holds are never written again. A `Memory` of the user's own type
    /// stays in place.
    pub(super) fn freeze(self, for_peers: bool) -> Result<Region<ReadOnly>, (Error, Self)> {
        let mut frozen = self.with_kind(ReadOnly { original: None });
        if for_peers {
            let must_move = frozen.is::<Vec<u8>>() || frozen.is::<Box<[u8]>>();
            if let Err(error) = frozen.set_access(Access::REMOTE_READ, must_move) {
                return Err((error, frozen.with_kind(Private)));
            }
        }
        Ok(frozen)
    }
}

impl Region<ReadOnly> {
    /// A region that the device itself cannot write either, so that the kernel pins its pages as they are.
    pub(super) fn read_only(pd: &Pd, owner: impl AsRef<[u8]> + Send + Sync + 'static, flags: u32) -> Result<Self> {
        let (backing, flags) = (Backing::read_only(owner), ReadOnly::permit(flags) & !sys::IBV_ACCESS_LOCAL_WRITE);
        // SAFETY: `Registered` keeps the memory until the registration has ended, and nobody gets a right to write.
        let registration = unsafe { Registration::new(pd, backing.bytes(), flags) }?;
        Ok(Self::join(registration, backing, ReadOnly { original: None }))
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: nothing writes the bytes: peers can at most read, and no work request has them as its destination.
        unsafe { self.bytes.as_ref() }
    }

    /// Takes the peers' access away, and makes the region writable again.
    #[allow(clippy::result_large_err)]
    pub(super) fn thaw(mut self) -> Result<Region<Private>, (Error, Self)> {
        if self.registration().flags & sys::IBV_ACCESS_LOCAL_WRITE == 0 {
            return Err((error!(InvalidInput, "cannot thaw a region that was registered as read-only"), self));
        }
        if !self.registration().access().is_empty()
            && let Err(error) = self.set_access(Access::empty(), self.is::<Pages>())
        {
            return Err((error, self));
        }
        Ok(self.with_kind(Private))
    }

    /// Registers the region anew. If `must_move` and READs outlast registrations, it also moves: back to the original
    /// if there is one, and otherwise to a copy.
    fn set_access(&mut self, access: Access, must_move: bool) -> Result<()> {
        let pd = self.registration().pd.clone();
        if !(must_move && pd.context().quirks().reads_after_deregistration) {
            return self.register_anew(&pd, access, &mut None);
        }
        let had_original = self.kind.original.is_some();
        let mut other = match self.kind.original.take() {
            None => Some(Backing::new(Pages::copy_of(self.bytes())?)),
            original => original,
        };
        let moved = self.register_anew(&pd, access, &mut other);
        // `other` is the user's memory after a freeze that has worked, or a thaw that has not.
        self.kind.original = other.filter(|_| if moved.is_ok() { !access.is_empty() } else { had_original });
        moved
    }
}

impl Region<Atomic> {
    pub(super) fn atomic(pd: &Pd, pages: Pages, flags: u32) -> Result<Self> {
        Ok(Self::register(pd, pages, flags, Atomic)?)
    }

    /// The last word may reach past the end of the region.
    #[inline]
    pub(super) fn words(&self) -> &[AtomicU64] {
        let count = self.bytes.len().div_ceil(size_of::<u64>());
        // SAFETY: the region starts a mapping of whole pages, so the words are aligned and mapped. Every access from
        // Rust goes through them, so none has another size or is not atomic.
        unsafe { std::slice::from_raw_parts(self.bytes.as_ptr().cast(), count) }
    }
}

fn still_registered() -> Error {
    error!(Busy, "cannot deregister the region: the device still uses it")
}
