//! A region that has one owner.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;

use super::buf::Buf;
use super::pd::Pd;
use super::region::{Backing, Memory, Region, Registration};
use crate::error::{Refused, Result, error};
use crate::sys;
use crate::util::{Object, Ownership, debug_as};

/// Registered memory that no peer can reach; from [`Pd::alloc`] or [`Pd::register`].
///
/// It is a slice of bytes. To post it, turn it into [`Buf`]s, or [`freeze`](Self::freeze) it.
#[doc(alias("ibv_mr", "ibv_dereg_mr", "rdma_dereg_mr"))]
#[must_use]
pub struct Mr(pub(super) Region);

impl Mr {
    /// Makes the whole region one buffer.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for 4 GiB or more, which no request can carry.
    pub fn into_buf(self) -> Result<Buf, Refused<Self>> {
        let len = self.len();
        // SAFETY: the region is given up, so the one buffer is alone in it.
        Ok(unsafe { Buf::new(self.share(len)?, 0, len as u32) })
    }

    /// Cuts the region into buffers of `size` bytes; the last may be shorter. It stays registered until all are gone.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `size` is from 1 byte to less than 4 GiB.
    pub fn into_bufs(self, size: usize) -> Result<Vec<Buf>, Refused<Self>> {
        let len = self.len();
        let region = self.share(size)?;
        // SAFETY: the region is given up, and the pieces lie within it and do not overlap.
        let piece = |at: usize| unsafe { Buf::new(region.clone(), at, size.min(len - at) as u32) };
        Ok((0..len).step_by(size).map(piece).collect())
    }

    fn share(self, size: usize) -> Result<Arc<Region>, Refused<Self>> {
        if size == 0 || u32::try_from(size).is_err() {
            let error = error!(InvalidInput, "a Buf cannot have {size} bytes: it holds 1 to {}", u32::MAX);
            return Err(Refused { error, value: self });
        }
        Ok(Arc::new(self.0))
    }

    /// Deregisters the region and returns what was given to [`Pd::register`].
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if that was not an `M`.
    pub fn into_memory<M: Memory>(mut self) -> Result<M, Refused<Self>> {
        self.0.take().map_err(|error| Refused { error, value: self })
    }

    /// Moves the region, with its bytes, to another domain. A device that cannot do that in place, as rxe and siw
    /// cannot, has it registered anew. The way in place has run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// As [`Pd::register`]. The bytes are safe, but requests on the region may fail until a later call succeeds.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, pd: &Pd) -> Result<()> {
        // SAFETY: an `Mr` cannot be posted, and its flags give peers no rights.
        unsafe { self.0.reregister(pd, self.0.registration.flags) }
    }

    /// Wraps a region that C code registered over `memory`.
    ///
    /// # Safety
    /// `raw` is a region of `pd` over exactly the bytes of `memory`, at their own addresses, with
    /// `IBV_ACCESS_LOCAL_WRITE` and no remote right, and no request or window uses it. It stays alive as [`Ownership`]
    /// says.
    pub unsafe fn from_raw(pd: &Pd, raw: NonNull<sys::ibv_mr>, memory: impl Memory, ownership: Ownership) -> Self {
        let backing = Backing::new(memory);
        let (addr, len) = (backing.bytes().as_ptr().expose_provenance() as u64, backing.bytes().len());
        let raw = Object::adopt(raw, ownership);
        // SAFETY: the caller's promise.
        let registration = unsafe { Registration::adopt(pd, raw, addr, len, sys::IBV_ACCESS_LOCAL_WRITE) };
        Self(Region::join(registration, backing))
    }

    /// The domain that the region is in.
    pub fn pd(&self) -> &Pd {
        &self.0.registration.pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.0.registration.as_raw()
    }
}

impl Deref for Mr {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: an `Mr` is its bytes' only owner: it cannot be posted, and peers have no rights.
        unsafe { self.0.bytes.as_ref() }
    }
}

impl DerefMut for Mr {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { self.0.bytes.as_mut() }
    }
}

debug_as!([] Mr, "Mr", |this| len: this.len());
