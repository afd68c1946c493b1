//! A region that nobody writes.

use std::ops::Deref;
use std::sync::Arc;

use super::mr::Mr;
use super::pd::Pd;
use super::region::{ReadOnly, Region};
use super::registration::Registration;
use super::remote::{Access, RemoteSlice};
use crate::error::{Refused, Result, error};
use crate::sys;
use crate::util::debug_as;

/// A read-only memory region; from [`Mr::freeze`] or [`Pd::register_read_only`]. Clones share it.
///
/// Because its bytes never change, any number of threads, outgoing work requests and reading peers can use them at
/// once. To send from the region, [`attach`](crate::QpControl::attach) it to the queue pair. To let a peer READ it,
/// send the peer its [`remote`](Self::remote) slice.
#[derive(Clone)]
#[doc(alias("ibv_mr", "ibv_dereg_mr"))]
pub struct Frozen(Arc<Region<ReadOnly>>);

impl Mr {
    /// Makes the region read-only. `access` is either empty, or `Access::REMOTE_READ` to let peers READ the region, for
    /// which the crate registers it anew.
    ///
    /// On siw, `Access::REMOTE_READ` costs one copy of the bytes, because siw goes on serving a READ after its region
    /// is deregistered. A `Vec` or a `Box` is copied now. Memory from [`Pd::alloc`] is copied by [`Frozen::thaw`], and
    /// has another address afterwards.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other right.
    /// - [`LockedMemory`](crate::ErrorKind::LockedMemory) unless the limit has room for the region twice, since the old
    ///   and the new registration overlap for a moment.
    #[doc(alias = "rdma_reg_read")]
    pub fn freeze(self, access: Access) -> Result<Frozen, Refused<Self>> {
        if !Access::REMOTE_READ.contains(access) {
            let error =
                error!(InvalidInput, "peers can only read a frozen region; for {access:?} use Pd::alloc_shared");
            return Err(Refused { error, value: self });
        }
        match self.0.freeze(!access.is_empty()) {
            Ok(region) => Ok(Frozen(Arc::new(region))),
            Err((error, region)) => Err(Refused { error, value: Self(region) }),
        }
    }
}

impl Pd {
    /// Registers bytes that are never written, in place: an `Arc<[u8]>`, a `&'static [u8]`, a `bytes::Bytes`, a mapped
    /// file, or a clone of another domain's [`Frozen`]. `access` is either empty, or `Access::REMOTE_READ`.
    ///
    /// The region keeps `bytes`, and cannot be thawed. On siw, a peer's READ can go on after the region has been
    /// dropped, so end the connection before that memory is freed and used for anything that the peer must not see.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other right.
    /// - Any error of [`alloc`](Self::alloc).
    #[doc(alias = "ibv_reg_mr")]
    pub fn register_read_only(
        &self,
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        access: Access,
    ) -> Result<Frozen> {
        if !Access::REMOTE_READ.contains(access) {
            return Err(error!(InvalidInput, "peers can only read a read-only region, and cannot have {access:?}"));
        }
        Region::read_only(self, bytes, access.to_c()).map(|region| Frozen(Arc::new(region)))
    }
}

impl Frozen {
    /// The address and rkey that a peer needs to READ the region. They work only if the region was frozen with
    /// `Access::REMOTE_READ`.
    pub fn remote(&self) -> RemoteSlice {
        self.registration().remote()
    }

    /// Makes the region writable again. Peers lose their access.
    ///
    /// # Errors
    /// - [`Busy`](crate::ErrorKind::Busy) while a clone exists, or a queue has the region attached.
    /// - [`LockedMemory`](crate::ErrorKind::LockedMemory), as for [`Mr::freeze`].
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for a region from [`Pd::register_read_only`].
    pub fn thaw(self) -> Result<Mr, Refused<Self>> {
        let region = Arc::try_unwrap(self.0).map_err(|region| Refused {
            error: error!(
                Busy,
                "cannot thaw the region: a clone of it exists, a queue still has it attached, or a connection is \
                 still sending it (wait for that with Connection::flush)"
            ),
            value: Self(region),
        })?;
        region.thaw().map(Mr).map_err(|(error, region)| Refused { error, value: Self(Arc::new(region)) })
    }

    /// The protection domain that the region is in.
    pub fn pd(&self) -> &Pd {
        &self.registration().pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.registration().as_raw()
    }

    #[inline]
    pub(crate) fn registration(&self) -> &Registration {
        self.0.registration()
    }
}

impl Deref for Frozen {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.bytes()
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

debug_as!([] Frozen, "Frozen", |this| len: this.len(), access: this.registration().access());
