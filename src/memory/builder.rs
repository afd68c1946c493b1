//! Making regions.

use super::backing::{Memory, Pages};
use super::mr::Mr;
use super::pd::Pd;
use super::region::Region;
use super::remote::Access;
use super::shared::Shared;
use crate::device::Features;
use crate::error::{Refused, Result};
use crate::sys;

/// A builder for memory regions with huge pages, on-demand paging or relaxed ordering; from [`Pd::mr`].
#[derive(Clone, Debug)]
#[must_use]
pub struct MrBuilder<'a> {
    pub(super) pd: &'a Pd,
    pub(super) huge_pages: bool,
    pub(super) numa_node: Option<u32>,
    implicit: bool,
    pub(super) flags: u32,
}

impl Pd {
    /// Allocates and registers `len` zeroed bytes that no peer can reach.
    ///
    /// # Errors
    /// - [`LockedMemory`](crate::ErrorKind::LockedMemory) if the region would exceed the process's locked-memory limit.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `len` is zero.
    #[doc(alias("ibv_reg_mr", "rdma_reg_msgs"))]
    pub fn alloc(&self, len: usize) -> Result<Mr> {
        self.mr().alloc(len)
    }

    /// Registers memory that you already have, such as a `Vec<u8>`. [`Mr::into_memory`] gives it back.
    ///
    /// # Errors
    /// The same as for [`alloc`](Self::alloc). The [`Refused`] holds the memory.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M: Memory>(&self, memory: M) -> Result<Mr, Refused<M>> {
        self.mr().register(memory)
    }

    /// Allocates and registers `len` zeroed bytes that peers can use as `access` allows.
    ///
    /// # Errors
    /// - Any error of [`alloc`](Self::alloc).
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for `Access::REMOTE_ATOMIC` on a device without atomics.
    #[doc(alias("ibv_reg_mr", "rdma_reg_write"))]
    pub fn alloc_shared(&self, len: usize, access: Access) -> Result<Shared> {
        self.mr().alloc_shared(len, access)
    }

    /// Allocates and registers a destination for READs that works on every device.
    ///
    /// Peers get no rights to the region, unless the device lacks [`Features::READ_INTO_BUF`], as iWARP devices do.
    /// Such a device needs the destination of a READ to have `Access::REMOTE_WRITE`.
    ///
    /// # Errors
    /// The same as for [`alloc`](Self::alloc).
    pub fn alloc_for_reads(&self, len: usize) -> Result<Shared> {
        let is_private = self.context().capabilities().has(Features::READ_INTO_BUF);
        self.alloc_shared(len, if is_private { Access::empty() } else { Access::REMOTE_WRITE })
    }

    /// Returns a builder for regions with huge pages, on-demand paging or relaxed ordering.
    pub fn mr(&self) -> MrBuilder<'_> {
        MrBuilder { pd: self, huge_pages: false, numa_node: None, implicit: false, flags: sys::IBV_ACCESS_LOCAL_WRITE }
    }
}

impl MrBuilder<'_> {
    /// Allocates from the system's reserved huge pages, so that the device has fewer addresses to translate.
    pub fn huge_pages(mut self) -> Self {
        self.huge_pages = true;
        self
    }

    /// Allocates on this NUMA node, such as the [device's own](crate::Device::numa_node). Allocating fails with
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there is no such node.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.numa_node = Some(node);
        self
    }

    /// Pins no memory, and has the device fault pages in as it needs them. Needs [`Features::ON_DEMAND_PAGING`].
    ///
    /// This has run on the mlx5 provider over a model, and not on a card.
    #[doc(alias = "IBV_ACCESS_ON_DEMAND")]
    pub fn on_demand(mut self) -> Self {
        self.flags |= sys::IBV_ACCESS_ON_DEMAND;
        self
    }

    /// Like [`on_demand`](Self::on_demand), but registering an [`Mr`] also takes no system call. All such regions of
    /// the domain share one registration of the whole address space. Needs [`Features::IMPLICIT_PAGING`].
    ///
    /// Peers get no rights to that registration, since they would reach all of the process's memory. So buffers from
    /// these regions cannot be lent. A [`Shared`] region, or a frozen one that peers can READ, still gets an on-demand
    /// registration of its own.
    ///
    /// This has run on the mlx5 provider over a model, and not on a card.
    #[doc(alias = "IBV_ODP_SUPPORT_IMPLICIT")]
    pub fn implicit(mut self) -> Self {
        self.implicit = true;
        self.on_demand()
    }

    /// Lets the device reorder its writes to the region. A completion still arrives after its data. A device without
    /// relaxed ordering ignores this.
    #[doc(alias("IBV_ACCESS_RELAXED_ORDERING", "ibv_reg_mr_iova2"))]
    pub fn relaxed_ordering(mut self) -> Self {
        self.flags |= sys::IBV_ACCESS_RELAXED_ORDERING;
        self
    }

    /// Like [`Pd::alloc`], with these settings.
    ///
    /// # Errors
    /// - Any error of [`Pd::alloc`].
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) without enough huge pages.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc(&self, len: usize) -> Result<Mr> {
        Ok(self.register(Pages::map(len, self.huge_pages)?.on_node(self.numa_node)?)?)
    }

    /// Like [`Pd::register`], with these settings.
    ///
    /// # Errors
    /// The same as for [`Pd::register`].
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M: Memory>(&self, memory: M) -> Result<Mr, Refused<M>> {
        let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
        let lendable = self.pd.context().capabilities().features.intersects(windows);
        let flags = self.flags | if lendable { sys::IBV_ACCESS_MW_BIND } else { 0 };
        if self.implicit { Region::implicit(self.pd, memory) } else { Region::private(self.pd, memory, flags) }.map(Mr)
    }

    /// Like [`Pd::alloc_shared`], with these settings.
    ///
    /// # Errors
    /// - Any error of [`Pd::alloc_shared`].
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) without enough huge pages.
    #[doc(alias = "ibv_reg_mr")]
    pub fn alloc_shared(&self, len: usize, access: Access) -> Result<Shared> {
        Shared::new(self.pd, Pages::map(len, self.huge_pages)?.on_node(self.numa_node)?, self.flags | access.to_c())
    }
}
