//! Making regions.

use super::backing::Pages;
use super::mr::Mr;
use super::pd::Pd;
use super::region::{Access, Backing, Memory, Region};
use super::shared::Shared;
use crate::device::Features;
use crate::error::{Refused, Result};
use crate::sys;

/// Makes regions with settings other than the usual; from [`Pd::mr`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MrBuilder<'a> {
    pub(super) pd: &'a Pd,
    huge_pages: bool,
    implicit: bool,
    pub(super) flags: u32,
}

impl Pd {
    /// Allocates and registers `len` zeroed bytes that only this program can reach.
    ///
    /// # Errors
    /// [`LockedMemory`](crate::ErrorKind::LockedMemory) past the process's limit;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for no bytes.
    #[doc(alias("ibv_reg_mr", "rdma_reg_msgs"))]
    pub fn alloc(&self, len: usize) -> Result<Mr> {
        self.mr().alloc(len)
    }

    /// Registers memory that the program has already, such as a `Vec<u8>`. [`Mr::into_memory`] gives it back.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc), with the memory.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M: Memory>(&self, memory: M) -> Result<Mr, Refused<M>> {
        self.mr().register(memory)
    }

    /// Allocates and registers `len` zeroed bytes that peers can use as `access` says.
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc); [`Unsupported`](crate::ErrorKind::Unsupported) for atomics that the device lacks.
    #[doc(alias("ibv_reg_mr", "rdma_reg_write"))]
    pub fn alloc_shared(&self, len: usize, access: Access) -> Result<Shared> {
        self.mr().alloc_shared(len, access)
    }

    /// A region for READs to land in, on any device. Peers may write to it only where the transport demands that,
    /// which is without [`Features::READ_INTO_BUF`](crate::Features::READ_INTO_BUF).
    ///
    /// # Errors
    /// As [`alloc`](Self::alloc).
    pub fn alloc_for_reads(&self, len: usize) -> Result<Shared> {
        let is_private = self.context().capabilities().has(crate::Features::READ_INTO_BUF);
        self.alloc_shared(len, if is_private { Access::empty() } else { Access::REMOTE_WRITE })
    }

    /// Starts a region with huge pages, on-demand paging or relaxed ordering.
    pub fn mr(&self) -> MrBuilder<'_> {
        MrBuilder { pd: self, huge_pages: false, implicit: false, flags: sys::IBV_ACCESS_LOCAL_WRITE }
    }
}

impl MrBuilder<'_> {
    /// Allocates from the system's reserved huge pages, which spares the device's address cache.
    pub fn huge_pages(mut self) -> Self {
        self.huge_pages = true;
        self
    }

    /// Pins nothing: the device faults pages in. Needs [`Features::ON_DEMAND_PAGING`]. Run on the mlx5 provider over a
    /// model, and not on a card.
    #[doc(alias = "IBV_ACCESS_ON_DEMAND")]
    pub fn on_demand(mut self) -> Self {
        self.flags |= sys::IBV_ACCESS_ON_DEMAND;
        self
    }

    /// Like [`on_demand`](Self::on_demand), and an [`Mr`] costs no system call either: all in the domain share one
    /// registration of the whole address space. Needs [`Features::IMPLICIT_PAGING`]. Run on the mlx5 provider over a
    /// model, and not on a card.
    ///
    /// Peers get no rights to that registration, as they would reach all memory. So such buffers cannot be lent, and
    /// [`Shared`] and remotely readable frozen regions still get an on-demand registration of their own.
    #[doc(alias = "IBV_ODP_SUPPORT_IMPLICIT")]
    pub fn implicit(mut self) -> Self {
        self.implicit = true;
        self.on_demand()
    }

    /// Lets the device reorder its writes to the region; a completion still follows its data. A device that cannot
    /// ignores this.
    #[doc(alias("IBV_ACCESS_RELAXED_ORDERING", "ibv_reg_mr_iova2"))]
    pub fn relaxed_ordering(mut self) -> Self {
        self.flags |= sys::IBV_ACCESS_RELAXED_ORDERING;
        self
    }

    /// See [`Pd::alloc`].
    ///
    /// # Errors
    /// As there; [`Exhausted`](crate::ErrorKind::Exhausted) without enough huge pages.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc(&self, len: usize) -> Result<Mr> {
        Ok(self.register(Pages::map(len, self.huge_pages)?)?)
    }

    /// See [`Pd::register`].
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M: Memory>(&self, memory: M) -> Result<Mr, Refused<M>> {
        let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
        let lendable = self.pd.context().capabilities().features.intersects(windows);
        let flags = self.flags | if lendable { sys::IBV_ACCESS_MW_BIND } else { 0 };
        let region = if self.implicit {
            Region::implicit(self.pd, Backing::new(memory))
        } else {
            // SAFETY: the flags give peers no rights.
            unsafe { Region::new(self.pd, Backing::new(memory), flags) }
        };
        // SAFETY: the backing was made from an `M` just now.
        region.map(Mr).map_err(|(error, backing)| Refused { error, value: unsafe { backing.into_owner() } })
    }

    /// See [`Pd::alloc_shared`].
    ///
    /// # Errors
    /// As there; [`Exhausted`](crate::ErrorKind::Exhausted) without enough huge pages.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc_shared(&self, len: usize, access: Access) -> Result<Shared> {
        Shared::new(self.pd, Pages::map(len, self.huge_pages)?, self.flags | access.to_c())
    }
}
