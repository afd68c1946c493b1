//! Memory together with its registration: what every kind of region is made of.

use std::any::Any;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rustix::process::{Resource, getrlimit};

use super::backing::Pages;
use super::pd::{IMPLICIT, Pd};
use super::remote::RemoteSlice;
use crate::device::Features;
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::Object;

bitflags::bitflags! {
    /// What peers may do to memory.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// READ from it.
        #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// WRITE to it.
        #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE;
        /// Compare-and-swap and fetch-and-add on it.
        #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC;
    }
}

impl Access {
    /// The C flags, without any bit that `from_bits_retain` smuggled in.
    pub(crate) fn to_c(self) -> u32 {
        self.intersection(Self::all()).bits()
    }
}

/// Memory of the program's own that can be registered: `Vec<u8>`, `Box<[u8]>`, or a type of yours.
///
/// # Safety
/// The bytes must be initialised and writable. Until the value is dropped or next used, they must stay where they are,
/// and nothing but the returned pointer may read or write them. For a file mapping that includes other processes.
///
/// On siw, a peer's READ of a [frozen](crate::Mr::freeze) region of your type can go on after the region is thawed or
/// dropped. End the connection before those pages hold anything that the peer must not see.
pub unsafe trait Memory: Any + Send + Sync {
    /// The bytes. Called once for each registration, after which the value is not moved.
    fn bytes(&mut self) -> NonNull<[u8]>;
}

// SAFETY: the vector owns its elements, and nobody can reach it to resize it.
unsafe impl Memory for Vec<u8> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(self.as_mut_slice())
    }
}

// SAFETY: the box owns its bytes.
unsafe impl Memory for Box<[u8]> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut **self)
    }
}

/// A [`Memory`] behind a raw pointer, so that moving this does not assert unique access to the bytes.
pub(super) struct Backing {
    owner: NonNull<dyn Memory>,
    bytes: NonNull<[u8]>,
}

// SAFETY: `Memory` is `Send` and `Sync`, and the types built on this one decide who may touch the bytes.
unsafe impl Send for Backing {}
// SAFETY: as for `Send`.
unsafe impl Sync for Backing {}

impl Backing {
    pub(super) fn new(memory: impl Memory) -> Self {
        let mut backing = Self {
            owner: NonNull::from(Box::leak(Box::new(memory))),
            bytes: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
        };
        // SAFETY: the owner was just allocated, and nothing else points to it.
        backing.bytes = unsafe { backing.owner.as_mut() }.bytes();
        backing
    }

    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    pub(super) fn is<M: Memory>(&self) -> bool {
        // SAFETY: the owner is alive, and the caller has no reference into the bytes, which may be part of it.
        (unsafe { self.owner.as_ref() } as &dyn Any).is::<M>()
    }

    /// # Safety
    /// The owner is an `M`.
    pub(super) unsafe fn into_owner<M: Memory>(self) -> M {
        // SAFETY: the pointer came from a `Box<M>`, and `Drop` does not run.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).owner.as_ptr().cast::<M>()) }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is freed once.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// An `ibv_mr`, and the address and length under which the device knows its memory.
#[derive(Debug)]
pub struct Registration {
    raw: Option<Object<sys::ibv_mr>>,
    pub(crate) pd: Pd,
    pub(crate) addr: u64,
    pub(crate) len: usize,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    /// The `IBV_ACCESS_*` flags.
    pub(crate) flags: u32,
}

impl Registration {
    /// # Safety
    /// `raw` is a live region of `pd`, which starts at `addr` and has the access `flags`.
    pub(super) unsafe fn adopt(pd: &Pd, raw: Object<sys::ibv_mr>, addr: u64, len: usize, flags: u32) -> Self {
        // SAFETY: the caller's promise.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { *raw.get() };
        Self { raw: Some(raw), pd: pd.clone(), addr, len, lkey, rkey, flags }
    }

    /// Checks that the device allows a region like this.
    pub(super) fn admit(pd: &Pd, len: usize, flags: u32) -> Result<()> {
        let context = pd.context();
        let most = context.capabilities().max_mr_size;
        if len == 0 || len as u64 > most {
            return Err(error!(
                InvalidInput,
                "a region cannot have {len} bytes: {} allows 1 to {most}",
                context.name()
            ));
        }
        if flags & sys::IBV_ACCESS_REMOTE_ATOMIC != 0 {
            context.require(Features::ATOMICS, "atomics")?;
        }
        if flags & sys::IBV_ACCESS_ON_DEMAND != 0 {
            context.require(Features::ON_DEMAND_PAGING, "on-demand paging")?;
        }
        Ok(())
    }

    /// # Safety
    /// `bytes` stays allocated until [`end`](Self::end) has returned true, and Rust holds no reference that the
    /// remote rights in `flags` would break.
    pub(crate) unsafe fn new(pd: &Pd, bytes: NonNull<[u8]>, flags: u32) -> Result<Self> {
        let (start, len) = (bytes.as_ptr().cast::<u8>(), bytes.len());
        Self::admit(pd, len, flags)?;
        let addr = start.expose_provenance() as u64;
        // SAFETY: the domain is alive, and the rest is the caller's promise.
        let raw = unsafe { sys::ibv_reg_mr_iova2(pd.as_raw(), start.cast(), len, addr, flags) };
        let raw = Object::created(raw).map_err(|errno| registration_error(pd, errno, len))?;
        // SAFETY: just registered with these values.
        Ok(unsafe { Self::adopt(pd, raw, addr, len, flags) })
    }

    /// Asks the device to change the domain and the flags in place. Returns whether it did; if not, the registration
    /// may be fit only for ending.
    ///
    /// # Safety
    /// Nothing uses the registration, and Rust holds no reference that the remote rights in `flags` would break.
    unsafe fn change(&mut self, pd: &Pd, flags: u32) -> bool {
        let Some(raw) = self.raw.as_ref().filter(|raw| !raw.is_inherited()).map(Object::get) else { return false };
        // SAFETY: the region is alive. One of another length is the implicit one, which others share.
        if unsafe { (*raw).length } != self.len || pd.context().as_raw() != self.pd.context().as_raw() {
            return false;
        }
        let (mut what, mut raw_pd) = (sys::IBV_REREG_MR_CHANGE_ACCESS, std::ptr::null_mut());
        if pd.as_raw() != self.pd.as_raw() {
            (what, raw_pd) = (what | sys::IBV_REREG_MR_CHANGE_PD, pd.as_raw());
        }
        // SAFETY: the region and the domain are alive and of one context; the rest is the caller's promise.
        unsafe {
            if sys::ibv_rereg_mr(raw, what as i32, raw_pd, std::ptr::null_mut(), 0, flags as i32) != 0 {
                return false;
            }
            (self.pd, self.flags, self.lkey, self.rkey) = (pd.clone(), flags, (*raw).lkey, (*raw).rkey);
        }
        true
    }

    /// Deregisters, once. Returns whether the device has let go of the memory; if not, the registration stays.
    pub(super) fn end(&mut self) -> bool {
        // SAFETY: whatever the device is working on holds the region, so there is nothing.
        self.raw.take_if(|raw| self.pd.context().destroy(raw, |raw| unsafe { sys::ibv_dereg_mr(raw) }));
        self.raw.is_none()
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ibv_mr {
        self.raw.as_ref().map_or(std::ptr::null_mut(), Object::get)
    }

    pub(super) fn access(&self) -> Access {
        Access::from_bits_truncate(self.flags)
    }

    pub(super) fn remote(&self) -> RemoteSlice {
        RemoteSlice { addr: self.addr, len: self.len as u64, rkey: self.rkey }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.end() {
            std::mem::forget(self.pd.clone());
        }
    }
}

#[cold]
fn registration_error(pd: &Pd, errno: i32, len: usize) -> Error {
    // A limit of zero gives EPERM.
    match (errno, getrlimit(Resource::Memlock).current) {
        (libc::ENOMEM, Some(limit)) | (libc::EPERM, Some(limit @ 0)) => {
            let message = format!(
                "cannot register {len} bytes ({} KiB) on {}: the locked-memory limit (RLIMIT_MEMLOCK) is {limit} \
                 bytes ({} KiB) for all regions together. Raise it with `ulimit -l unlimited`, with memlock in \
                 /etc/security/limits.conf, with LimitMEMLOCK= in a systemd unit, or with `--ulimit memlock=-1` for \
                 a container",
                len.div_ceil(1024),
                pd.context().name(),
                limit / 1024,
            );
            Error::explained(ErrorKind::LockedMemory, errno, message)
        }
        _ => pd.context().failed(errno, "ibv_reg_mr", format_args!("register {len} bytes")),
    }
}

/// Registered host memory. It is freed only after the device has let go of it, and leaked if that fails.
pub(super) struct Region {
    pub(super) registration: Registration,
    backing: Option<Backing>,
    pub(super) bytes: NonNull<[u8]>,
}

// SAFETY: `bytes` is a copy of the pointer in `Backing`, which is `Send` and `Sync`.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    /// The caller makes no reference into the bytes that the remote rights in `flags` would break.
    pub(super) unsafe fn new(pd: &Pd, backing: Backing, flags: u32) -> Result<Self, (Error, Backing)> {
        // SAFETY: `Drop` keeps the memory until the registration has ended; the rest is the caller's promise.
        match unsafe { Registration::new(pd, backing.bytes(), flags) } {
            Ok(registration) => Ok(Self::join(registration, backing)),
            Err(error) => Err((error, backing)),
        }
    }

    /// A region under the domain's registration of the whole address space.
    pub(super) fn implicit(pd: &Pd, backing: Backing) -> Result<Self, (Error, Backing)> {
        let (addr, len) = (backing.bytes().as_ptr().expose_provenance() as u64, backing.bytes().len());
        match Registration::admit(pd, len, IMPLICIT).and_then(|()| pd.implicit()) {
            // SAFETY: that registration covers every address, and lives as long as `pd`.
            Ok(raw) => Ok(Self::join(unsafe { Registration::adopt(pd, raw, addr, len, IMPLICIT) }, backing)),
            Err(error) => Err((error, backing)),
        }
    }

    pub(super) fn join(registration: Registration, backing: Backing) -> Self {
        Self { registration, bytes: backing.bytes(), backing: Some(backing) }
    }

    /// Lets peers read the region, or stops them, under a new registration and so with other keys.
    ///
    /// Where a READ outlasts the registration, peers read only a mapping of the crate's, which is unmapped afterwards.
    /// So what such a READ still holds is never written again. A `Memory` of the program's own type stays in place.
    /// While peers read a copy, `original` has the memory that it was made from.
    ///
    /// # Safety
    /// Nothing else uses the region, peers can at most read it, and nothing writes to it while they can.
    pub(super) unsafe fn set_readable(&mut self, readable: bool, original: &mut Option<Backing>) -> Result<()> {
        let (pd, right) = (self.registration.pd.clone(), sys::IBV_ACCESS_REMOTE_READ);
        let flags = self.registration.flags & !right | if readable { right } else { 0 };
        let moves = |at: &Backing| if readable { at.is::<Vec<u8>>() || at.is::<Box<[u8]>>() } else { at.is::<Pages>() };
        if !(pd.context().quirks().reads_after_deregistration && self.backing.as_ref().is_some_and(moves)) {
            // SAFETY: the caller's promise.
            return unsafe { self.replace(&pd, flags) };
        }
        let copy = if original.is_none() { Some(self.copy()?) } else { None };
        let bytes = copy.as_ref().or(original.as_ref()).map_or(self.bytes, Backing::bytes);
        // SAFETY: the caller's promise. The bytes become the region's own, or are leaked unless `other` has ended.
        let mut other = unsafe { Registration::new(&pd, bytes, flags) }?;
        if !self.registration.end() {
            if !other.end() {
                std::mem::forget(copy.or_else(|| original.take()));
            }
            return Err(still_registered());
        }
        let left = std::mem::replace(&mut self.backing, copy.or_else(|| original.take()));
        (self.registration, self.bytes, *original) = (other, bytes, left.filter(|_| readable));
        Ok(())
    }

    /// The same bytes in a new mapping. Nothing may be writing them.
    fn copy(&self) -> Result<Backing> {
        let copy = Backing::new(Pages::map(self.bytes.len(), false)?);
        // SAFETY: both have that length, and the mapping is new.
        unsafe { copy.bytes().cast::<u8>().copy_from_nonoverlapping(self.bytes.cast(), self.bytes.len()) };
        Ok(copy)
    }

    /// Gives the region another domain and other flags: in place if the device can, and otherwise anew.
    ///
    /// # Safety
    /// No request uses the region, and no reference into it is broken by the remote rights, old or new.
    pub(super) unsafe fn reregister(&mut self, pd: &Pd, flags: u32) -> Result<()> {
        Registration::admit(pd, self.bytes.len(), flags)?;
        // SAFETY: the caller's promise.
        unsafe { if self.registration.change(pd, flags) { Ok(()) } else { self.replace(pd, flags) } }
    }

    /// # Safety
    /// As for [`reregister`](Self::reregister).
    unsafe fn replace(&mut self, pd: &Pd, flags: u32) -> Result<()> {
        // SAFETY: as in `new`.
        let mut other = unsafe { Registration::new(pd, self.bytes, flags) }?;
        if self.registration.end() {
            self.registration = other;
            return Ok(());
        }
        if !other.end() {
            std::mem::forget(self.backing.take());
        }
        Err(still_registered())
    }

    /// Deregisters and takes the memory out, if it is an `M`. Only dropping is left to do after a success.
    pub(super) fn take<M: Memory>(&mut self) -> Result<M> {
        if !self.backing.as_ref().is_some_and(Backing::is::<M>) {
            return Err(error!(InvalidInput, "the region was not made from a {}", std::any::type_name::<M>()));
        }
        let backing = self.backing.take_if(|_| self.registration.end()).ok_or_else(still_registered)?;
        // SAFETY: the type was checked above.
        Ok(unsafe { backing.into_owner() })
    }
}

fn still_registered() -> Error {
    error!(Busy, "cannot deregister the region: the device still uses it")
}

impl Drop for Region {
    fn drop(&mut self) {
        if !self.registration.end() {
            std::mem::forget(self.backing.take());
        }
    }
}
