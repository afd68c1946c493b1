//! Regions that are not in this process's memory: on another device, such as a GPU, or on the RDMA device itself.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::backing::{Mapping, Pages};
use super::builder::MrBuilder;
use super::device_memory::DeviceMemory;
use super::foreign::Foreign;
use super::pd::Pd;
use super::registration::{Registered, Registration};
use super::remote::{Access, RemoteSlice};
use crate::error::{ErrorKind, Result, error};
use crate::sys;
use crate::util::debug_as;

/// What must outlive the registration of a [`DeviceRegion`].
enum Source {
    /// The addresses that a dma-buf is registered at. The process can have nothing else at them, so a provider that
    /// takes one for a pointer, against the crate's checks, faults rather than overwrites something.
    Dmabuf {
        _addresses: Mapping,
    },
    Device {
        _memory: DeviceMemory,
    },
    Foreign {
        _memory: Foreign,
    },
}

/// A memory region that the CPU does not touch, such as a GPU's memory; from [`Pd::register_dmabuf`],
/// [`Pd::register_foreign`] or [`Pd::register_device_memory`]. Clones share it.
///
/// To use the region in work requests, [`attach`](crate::QpControl::attach) it to the queue. Peers lose access when the
/// last clone is dropped.
///
/// The crate refuses two uses, because mlx5 would copy the bytes with the CPU:
///
/// - sending a raw packet from the region;
/// - receiving into it on a connection whose [`max_recv_sge`](crate::QpBuilder::max_recv_sge) is 1, unless the
///   environment has `MLX5_SCATTER_TO_CQE=0`.
///
/// This has run on the mlx5 provider over a model, and not on a card.
#[derive(Clone)]
pub struct DeviceRegion(Arc<Registered<Source>>);

impl Pd {
    /// Registers `len` bytes of a dma-buf, such as a GPU's memory, from `offset` on. The region keeps the dma-buf
    /// alive, so you can close the descriptor.
    ///
    /// The device changes the bytes under every mapping of the dma-buf, as a write to a mapped file does. If you map
    /// the dma-buf, hold no reference into the range while a work request or a peer may write to it.
    ///
    /// This has run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot use dma-bufs.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for no bytes, a range past the end, or another kind of file.
    #[doc(alias("ibv_reg_dmabuf_mr", "GPUDirect"))]
    pub fn register_dmabuf(&self, dmabuf: impl AsFd, offset: u64, len: usize, access: Access) -> Result<DeviceRegion> {
        self.mr().register_dmabuf(dmabuf, offset, len, access)
    }

    /// Registers memory that something else owns, in place.
    ///
    /// This has run on host memory, and not on a GPU's.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the kernel cannot pin the memory. For a GPU's, the error
    ///   says which module is missing.
    /// - Any error of [`alloc_shared`](Self::alloc_shared).
    #[doc(alias("ibv_reg_mr", "nvidia_peermem"))]
    pub fn register_foreign(&self, memory: &Foreign, access: Access) -> Result<DeviceRegion> {
        self.mr().register_foreign(memory, access)
    }

    /// Registers the whole of `memory`. This has not run on a device.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for memory of another [`Context`](crate::Context).
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for `Access::REMOTE_ATOMIC` on a device without atomics.
    #[doc(alias("ibv_reg_dm_mr", "IBV_ACCESS_ZERO_BASED"))]
    pub fn register_device_memory(&self, memory: &DeviceMemory, access: Access) -> Result<DeviceRegion> {
        let (context, len) = (self.context(), memory.len());
        let flags = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_ZERO_BASED | access.to_c();
        context.same_as(memory.context(), "the device memory")?;
        Registration::validate(self, len, flags)?;
        let handle = (self.handle().register_dm(&memory.0, flags))
            .map_err(|errno| context.failed(errno, "ibv_reg_dm_mr", "register device memory"))?;
        let registration = Registration::wrap(self, handle, 0, len, flags);
        Ok(DeviceRegion(Arc::new(Registered::new(registration, Source::Device { _memory: memory.clone() }))))
    }

    /// Makes a region of `len` bytes that discards whatever is written to it.
    ///
    /// This has run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) on most devices.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `len` is zero.
    #[doc(alias = "ibv_alloc_null_mr")]
    pub fn alloc_null(&self, len: usize) -> Result<NullRegion> {
        // The device ignores the address, but a provider that copies by itself does not. Untouched pages cost nothing.
        let mapping = Pages::map(len, false)?.into_mapping();
        let handle = (self.handle().alloc_null())
            .map_err(|errno| self.context().failed(errno, "ibv_alloc_null_mr", "allocate a null region"))?;
        let registration = Registration::wrap(self, handle, mapping.addr(), len, sys::IBV_ACCESS_LOCAL_WRITE);
        Ok(NullRegion(Arc::new(Registered::new(registration, mapping))))
    }
}

impl MrBuilder<'_> {
    /// Like [`Pd::register_foreign`], with these settings.
    ///
    /// # Errors
    /// The same as for [`Pd::register_foreign`].
    pub fn register_foreign(&self, memory: &Foreign, access: Access) -> Result<DeviceRegion> {
        let registration = memory.register(self.pd, self.flags | access.to_c())?;
        Ok(DeviceRegion(Arc::new(Registered::new(registration, Source::Foreign { _memory: memory.clone() }))))
    }

    /// Like [`Pd::register_dmabuf`]. Of the builder's settings, only [`relaxed_ordering`](Self::relaxed_ordering)
    /// applies.
    ///
    /// # Errors
    /// The same as for [`Pd::register_dmabuf`].
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dmabuf(&self, dmabuf: impl AsFd, offset: u64, len: usize, access: Access) -> Result<DeviceRegion> {
        let (pd, flags) = (self.pd, self.flags & !sys::IBV_ACCESS_ON_DEMAND | access.to_c());
        Registration::validate(pd, len, flags)?;
        // The region's addresses must start at the same place in a page as its offset.
        let skip = (offset % rustix::param::page_size() as u64) as usize;
        let span = len.checked_add(skip).filter(|_| offset.checked_add(len as u64).is_some());
        let span = span.ok_or_else(|| error!(InvalidInput, "no dma-buf has {len} bytes at offset {offset}"))?;
        let addresses = Mapping::inaccessible(span)?;
        let addr = addresses.addr() + skip as u64;
        let handle = pd.handle().register_dmabuf((dmabuf.as_fd(), offset), len, addr, flags).map_err(|errno| {
            let action = &format!("register {len} bytes at offset {offset} of a dma-buf");
            let error = pd.context().failed(errno, "ibv_reg_dmabuf_mr", action);
            let needs = "dma-bufs need Linux 5.12 and a driver that takes them, such as mlx5, efa, irdma or bnxt_re; \
                         with a peer-memory module, use Pd::register_foreign";
            if error.kind() == ErrorKind::Unsupported {
                error.retold(error.kind(), format!("{error} ({needs})"))
            } else {
                error
            }
        })?;
        let registration = Registration::wrap(pd, handle, addr, len, flags);
        Ok(DeviceRegion(Arc::new(Registered::new(registration, Source::Dmabuf { _addresses: addresses }))))
    }
}

impl DeviceRegion {
    /// What peers may do to the region.
    pub fn access(&self) -> Access {
        self.0.registration.access()
    }

    /// The address and rkey that a peer needs to reach the region.
    pub fn remote(&self) -> RemoteSlice {
        self.0.registration.remote()
    }
}

/// A memory region that stores nothing, and causes no traffic on the PCIe bus; from [`Pd::alloc_null`]. Clones share
/// it.
///
/// [Attach](crate::QpControl::attach) it to a queue, and receive the unwanted parts of a message into it. As a source
/// it reads as zeros. Peers cannot reach it.
///
/// This has run on the mlx5 provider over a model, and not on a card.
#[derive(Clone)]
pub struct NullRegion(Arc<Registered<Mapping>>);

macro_rules! common {
    ($type:ident, $name:literal) => {
        impl $type {
            /// The region's size in bytes, which is never zero.
            #[allow(clippy::len_without_is_empty)]
            pub fn len(&self) -> usize {
                self.0.registration.len
            }

            /// The protection domain that the region is in.
            pub fn pd(&self) -> &Pd {
                &self.0.registration.pd
            }

            /// The C object, valid while `self` lives.
            pub fn as_raw(&self) -> *mut sys::ibv_mr {
                self.0.registration.as_raw()
            }

            pub(crate) fn registration(&self) -> &Registration {
                &self.0.registration
            }
        }

        debug_as!([] $type, $name, |this| len: this.len());
    };
}

common!(DeviceRegion, "DeviceRegion");
common!(NullRegion, "NullRegion");
