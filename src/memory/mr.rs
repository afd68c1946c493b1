//! A region that has one owner.

use std::ops::{Deref, DerefMut};

use super::backing::Memory;
use super::pd::Pd;
use super::region::{Private, Region};
use super::remote::Access;
use crate::error::{Refused, Result};
use crate::sys;
use crate::util::debug_as;

/// A memory region that only your code can reach; from [`Pd::alloc`] or [`Pd::register`].
///
/// An `Mr` dereferences to its bytes, and cannot be posted as it is. Turn it into buffers with
/// [`into_buf`](Self::into_buf) or [`into_bufs`](Self::into_bufs), or make it read-only with [`freeze`](Self::freeze).
/// Dropping it deregisters and frees the memory.
#[doc(alias("ibv_mr", "ibv_dereg_mr", "rdma_dereg_mr"))]
#[must_use]
pub struct Mr(pub(crate) Region<Private>);

impl Mr {
    /// Deregisters the region, and returns the value that was given to [`Pd::register`].
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if that value was not an `M`.
    pub fn into_memory<M: Memory>(self) -> Result<M, Refused<Self>> {
        self.0.into_memory().map_err(|(error, region)| Refused { error, value: Self(region) })
    }

    /// Moves the region to another protection domain. Its bytes stay as they are.
    ///
    /// If the device cannot change a registration in place, as rxe and siw cannot, the crate registers the memory anew.
    /// The change in place has run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// The same as for [`Pd::register`]. After an error the bytes are intact, but work requests on the region may fail
    /// until a later call succeeds.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, pd: &Pd) -> Result<()> {
        self.0.reregister(pd, Access::empty())
    }

    /// The protection domain that the region is in.
    pub fn pd(&self) -> &Pd {
        &self.0.registration().pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.0.registration().as_raw()
    }
}

impl Deref for Mr {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl DerefMut for Mr {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.bytes_mut()
    }
}

debug_as!([] Mr, "Mr", |this| len: this.len());
