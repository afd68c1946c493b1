//! Regions that are not in this process's memory: on another device, such as a GPU, or on the RDMA device itself.

use std::any::Any;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use super::backing::Pages;
use super::builder::MrBuilder;
use super::device_memory::DeviceMemory;
use super::pd::Pd;
use super::region::{Access, Memory, Registration};
use super::remote::RemoteSlice;
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::{Object, debug_as};

/// A registration, and what must outlive it.
struct Inner {
    registration: Registration,
    behind: Option<Box<dyn Any + Send + Sync>>,
}

impl Inner {
    fn new(registration: Registration, behind: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self { registration, behind: Some(Box::new(behind)) })
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.registration.end() {
            std::mem::forget(self.behind.take());
        }
    }
}

/// Registered memory that Rust cannot touch; from [`Pd::register_dmabuf`] or [`Pd::register_device_memory`]. Clones
/// share it. Run on the mlx5 provider over a model, and not on a card.
///
/// To name it in requests, [`attach`](crate::QpControl::attach) it to the queue. Peers lose access when the last clone
/// is dropped.
///
/// Two uses are refused, because mlx5 would copy the bytes with the processor: sending a raw packet from it, and
/// receiving into it on a connection whose [`max_recv_sge`](crate::QpBuilder::max_recv_sge) is 1, unless the
/// environment has `MLX5_SCATTER_TO_CQE=0`.
#[derive(Clone)]
pub struct DeviceRegion(Arc<Inner>);

impl Pd {
    /// Registers `len` bytes of a dma-buf from `offset` on, such as GPU memory. The region keeps the dma-buf alive, so
    /// the descriptor can be closed. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// As with a file that is being written, the bytes change under every mapping of the dma-buf. Whoever maps it must
    /// hold no reference into the range while a request or a peer may write there.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot use dma-bufs;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for no bytes, a range past the end, or another kind of file.
    #[doc(alias("ibv_reg_dmabuf_mr", "GPUDirect"))]
    pub fn register_dmabuf(&self, dmabuf: impl AsFd, offset: u64, len: usize, access: Access) -> Result<DeviceRegion> {
        self.mr().register_dmabuf(dmabuf, offset, len, access)
    }

    /// Registers the whole of `memory`. Not run on a device.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for memory of another [`Context`](crate::Context);
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for atomics that the device lacks.
    #[doc(alias("ibv_reg_dm_mr", "IBV_ACCESS_ZERO_BASED"))]
    pub fn register_device_memory(&self, memory: &DeviceMemory, access: Access) -> Result<DeviceRegion> {
        let (context, len) = (self.context(), memory.len());
        let flags = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_ZERO_BASED | access.to_c();
        context.same_as(memory.context(), "the device memory")?;
        Registration::admit(self, len, flags)?;
        // SAFETY: the domain and the memory are alive, and the region keeps them so.
        let raw = Object::created(unsafe { sys::ibv_reg_dm_mr(self.as_raw(), memory.as_raw(), 0, len, flags) })
            .map_err(|errno| context.failed(errno, "ibv_reg_dm_mr", "register device memory"))?;
        // SAFETY: just registered with these values.
        Ok(DeviceRegion(Inner::new(unsafe { Registration::adopt(self, raw, 0, len, flags) }, memory.clone())))
    }

    /// Makes a region of `len` bytes that discards what is written to it. Run on the mlx5 provider over a model, and
    /// not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on most devices;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for no bytes.
    #[doc(alias = "ibv_alloc_null_mr")]
    pub fn alloc_null(&self, len: usize) -> Result<NullRegion> {
        // The device ignores the address, but a provider that copies by itself does not. Untouched pages cost nothing.
        let mut pages = Pages::map(len, false)?;
        let addr = pages.bytes().as_ptr().expose_provenance() as u64;
        // SAFETY: the domain is alive.
        let raw = Object::created(unsafe { sys::ibv_alloc_null_mr(self.as_raw()) })
            .map_err(|errno| self.context().failed(errno, "ibv_alloc_null_mr", "allocate a null region"))?;
        // SAFETY: a null region covers every address.
        let registration = unsafe { Registration::adopt(self, raw, addr, len, sys::IBV_ACCESS_LOCAL_WRITE) };
        Ok(NullRegion(Inner::new(registration, pages)))
    }
}

impl MrBuilder<'_> {
    /// See [`Pd::register_dmabuf`]. Of the settings only [`relaxed_ordering`](Self::relaxed_ordering) applies.
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "ibv_reg_dmabuf_mr")]
    pub fn register_dmabuf(&self, dmabuf: impl AsFd, offset: u64, len: usize, access: Access) -> Result<DeviceRegion> {
        let (pd, flags) = (self.pd, self.flags & !sys::IBV_ACCESS_ON_DEMAND | access.to_c());
        Registration::admit(pd, len, flags)?;
        // The region's addresses must start at the same place in a page as its offset.
        let skip = (offset % rustix::param::page_size() as u64) as usize;
        let span = len.checked_add(skip).filter(|_| offset.checked_add(len as u64).is_some());
        let span = span.ok_or_else(|| error!(InvalidInput, "no dma-buf has {len} bytes at offset {offset}"))?;
        let addresses = Addresses::reserve(span)?;
        let (addr, fd) = ((addresses.start + skip) as u64, dmabuf.as_fd().as_raw_fd());
        // SAFETY: the domain and the descriptor are alive, and no memory of Rust's is named.
        let raw = Object::created(unsafe { sys::ibv_reg_dmabuf_mr(pd.as_raw(), offset, len, addr, fd, flags as i32) });
        let raw = raw.map_err(|errno| {
            let action = &format!("register {len} bytes at offset {offset} of a dma-buf");
            pd.context().failed(errno, "ibv_reg_dmabuf_mr", action)
        })?;
        // SAFETY: just registered with these values.
        Ok(DeviceRegion(Inner::new(unsafe { Registration::adopt(pd, raw, addr, len, flags) }, addresses)))
    }
}

/// Addresses at which this process has nothing. A dma-buf goes by these, so that a provider which takes one for a
/// pointer, against the crate's checks, faults rather than overwrites something.
struct Addresses {
    start: usize,
    len: usize,
}

impl Addresses {
    fn reserve(len: usize) -> Result<Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) };
        let start = start.map_err(|errno| {
            let message = format!("cannot reserve {len} bytes of addresses: {errno}");
            Error::explained(ErrorKind::Exhausted, errno.raw_os_error(), message)
        })?;
        Ok(Self { start: start.expose_provenance(), len })
    }
}

impl Drop for Addresses {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing can be in it.
        let _ = unsafe { rustix::mm::munmap(std::ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}

impl DeviceRegion {
    /// What peers may do to it.
    pub fn access(&self) -> Access {
        self.0.registration.access()
    }

    /// What a peer needs to reach the region.
    pub fn remote(&self) -> RemoteSlice {
        self.0.registration.remote()
    }
}

/// A region that stores nothing, at no cost on the bus; from [`Pd::alloc_null`]. Clones share it. Run on the mlx5
/// provider over a model, and not on a card.
///
/// [Attached](crate::QpControl::attach) to a queue, it takes the parts of a message that are not wanted, and reads as
/// zeros. Peers cannot reach it.
#[derive(Clone)]
pub struct NullRegion(Arc<Inner>);

macro_rules! common {
    ($type:ident, $name:literal) => {
        impl $type {
            /// Its size in bytes; never zero.
            #[allow(clippy::len_without_is_empty)]
            pub fn len(&self) -> usize {
                self.0.registration.len
            }

            /// The domain that the region is in.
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
