//! A registration, and the rule that its memory outlives it.

use std::sync::Arc;

use rustix::process::{Resource, getrlimit};

use super::handle::MrHandle;
use super::pd::Pd;
use super::remote::{Access, RemoteSlice};
use crate::device::Features;
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::debug_as;

/// An `ibv_mr`, and the address and length under which the device knows its memory.
pub struct Registration {
    /// `None` once deregistered. Only a domain's implicit registration is shared.
    pub(super) handle: Option<Arc<MrHandle>>,
    pub(crate) pd: Pd,
    pub(crate) addr: u64,
    pub(crate) len: usize,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    /// The `IBV_ACCESS_*` flags.
    pub(crate) flags: u32,
}

impl Registration {
    pub(super) fn wrap(pd: &Pd, handle: impl Into<Arc<MrHandle>>, addr: u64, len: usize, flags: u32) -> Self {
        let handle = handle.into();
        let (lkey, rkey) = handle.keys();
        Self { handle: Some(handle), pd: pd.clone(), addr, len, lkey, rkey, flags }
    }

    /// Checks that the device allows a region of this length with these flags.
    pub(super) fn validate(pd: &Pd, len: usize, flags: u32) -> Result<()> {
        let context = pd.context();
        let (name, most) = (context.name(), context.capabilities().max_mr_size);
        if len == 0 || len as u64 > most {
            return Err(error!(InvalidInput, "a region cannot have {len} bytes: {name} allows 1 to {most}"));
        }
        if flags & sys::IBV_ACCESS_REMOTE_ATOMIC != 0 {
            context.require(Features::ATOMICS, "atomics")?;
        }
        if flags & sys::IBV_ACCESS_ON_DEMAND != 0 {
            context.require(Features::ON_DEMAND_PAGING, "on-demand paging")?;
        }
        Ok(())
    }

    /// Deregisters, once. Returns whether the device has let go of the memory; if not, the registration stays.
    pub(super) fn deregister(&mut self) -> bool {
        self.handle = self.handle.take().and_then(Arc::into_inner).and_then(MrHandle::try_destroy).map(Arc::new);
        self.handle.is_none()
    }

    pub(crate) fn as_raw(&self) -> *mut sys::ibv_mr {
        self.handle.as_ref().map_or(std::ptr::null_mut(), |handle| handle.as_ptr())
    }

    pub(crate) fn access(&self) -> Access {
        Access::from_bits_truncate(self.flags)
    }

    pub(crate) fn remote(&self) -> RemoteSlice {
        RemoteSlice { addr: self.addr, len: self.len as u64, rkey: self.rkey }
    }
}

debug_as!([] Registration, "Registration", |this| len: this.len, access: this.access());

/// A registration together with its memory, which is freed after deregistering and leaked if that fails.
pub(super) struct Registered<M> {
    pub(super) registration: Registration,
    /// `None` once it has been leaked or given back.
    pub(super) memory: Option<M>,
}

impl<M> Registered<M> {
    pub(super) fn new(registration: Registration, memory: M) -> Self {
        Self { registration, memory: Some(memory) }
    }
}

impl<M> Drop for Registered<M> {
    fn drop(&mut self) {
        if !self.registration.deregister() {
            std::mem::forget(self.memory.take());
        }
    }
}

/// The error for an `ibv_reg_mr` of `len` bytes that has failed.
#[cold]
pub(super) fn cannot_register(pd: &Pd, errno: i32, len: usize) -> Error {
    // A limit of zero gives EPERM.
    match (errno, getrlimit(Resource::Memlock).current) {
        (libc::ENOMEM, Some(limit)) | (libc::EPERM, Some(limit @ 0)) => {
            crate::util::trace!(debug, device = pd.context().name(), len, limit, "locked-memory limit reached");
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
