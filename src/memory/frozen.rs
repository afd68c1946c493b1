//! A region that nobody writes.

use std::ops::Deref;
use std::sync::Arc;

use super::mr::Mr;
use super::pd::Pd;
use super::region::{Access, Backing, Region, Registration};
use super::remote::RemoteSlice;
use crate::error::{Refused, Result, error};
use crate::sys;
use crate::util::debug_as;

/// Registered bytes that never change, so any number of threads, outgoing requests and reading peers can use them at
/// once; from [`Mr::freeze`]. Clones share it.
///
/// To send from it, [`attach`](crate::QpControl::attach) it to the queue pair.
#[derive(Clone)]
#[doc(alias("ibv_mr", "ibv_dereg_mr"))]
pub struct Frozen(Arc<Inner>);

struct Inner {
    region: Region,
    /// The program's own memory, while peers read a copy of it.
    original: Option<Backing>,
}

impl Mr {
    /// Makes the region read-only. With `Access::REMOTE_READ` peers can read it, and for that it is registered anew.
    ///
    /// siw goes on with a peer's READ after the region is gone. So there `Access::REMOTE_READ` costs a copy: now for a
    /// `Vec` or a `Box`, and in [`Frozen::thaw`] for memory from [`Pd::alloc`], which then has another address.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other right;
    /// [`LockedMemory`](crate::ErrorKind::LockedMemory) unless the limit has room for the region twice, for a moment.
    #[doc(alias = "rdma_reg_read")]
    pub fn freeze(mut self, access: Access) -> Result<Frozen, Refused<Self>> {
        let mut original = None;
        let changed = if access.is_empty() {
            Ok(())
        } else if access == Access::REMOTE_READ {
            // SAFETY: peers can only read, and a `Frozen` gives no `&mut`.
            unsafe { self.0.set_readable(true, &mut original) }
        } else {
            Err(error!(InvalidInput, "peers can only read a frozen region; for {access:?} use Pd::alloc_shared"))
        };
        match changed {
            Ok(()) => Ok(Frozen(Arc::new(Inner { region: self.0, original }))),
            Err(error) => Err(Refused { error, value: self }),
        }
    }
}

impl Frozen {
    /// What a peer needs to READ the region, if it was frozen with `Access::REMOTE_READ`.
    pub fn remote(&self) -> RemoteSlice {
        self.0.region.registration.remote()
    }

    /// Makes the region writable again. Peers lose their access.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) while a clone exists or a queue has it attached; otherwise as [`Mr::freeze`].
    pub fn thaw(self) -> Result<Mr, Refused<Self>> {
        let Inner { mut region, mut original } = Arc::try_unwrap(self.0).map_err(|inner| Refused {
            error: error!(
                Busy,
                "cannot thaw the region: a clone of it exists, a queue still has it attached, or a connection is \
                 still sending it (wait for that with Connection::flush)"
            ),
            value: Self(inner),
        })?;
        let Registration { flags, .. } = region.registration;
        if flags & sys::IBV_ACCESS_REMOTE_READ != 0 {
            // SAFETY: the new registration gives peers no rights, and the old one only let them read.
            if let Err(error) = unsafe { region.set_readable(false, &mut original) } {
                return Err(Refused { error, value: Self(Arc::new(Inner { region, original })) });
            }
        }
        Ok(Mr(region))
    }

    /// The domain that the region is in.
    pub fn pd(&self) -> &Pd {
        &self.0.region.registration.pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.0.region.registration.as_raw()
    }

    pub(crate) fn registration(&self) -> &Registration {
        &self.0.region.registration
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: nothing writes the bytes: peers can at most read, and no request takes them as its destination.
        unsafe { self.0.region.bytes.as_ref() }
    }
}

debug_as!([] Frozen, "Frozen", |this| len: this.len(), access: this.0.region.registration.access());
