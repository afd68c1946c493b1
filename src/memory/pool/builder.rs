//! Making pools. This file decides which rights each kind of pool can have.

use std::os::fd::AsFd;
use std::sync::Arc;

use super::pages::{Kind, Pool};
use super::store::Domain;
use crate::device::Location;
use crate::error::{Error, Refused, Result, error};
use crate::memory::backing::{Backing, Memory, Pages};
use crate::memory::builder::MrBuilder;
use crate::memory::device_region::DeviceRegion;
use crate::memory::foreign::Foreign;
use crate::memory::frozen::Frozen;
use crate::memory::pd::Pd;
use crate::memory::registration::{Registered, Registration};
use crate::memory::remote::Access;
use crate::memory::shared::Shared;
use crate::sys;

/// The settings of a [`Pool`]. Each device pins the memory by itself, so a pool counts against the locked-memory limit
/// once for each domain.
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    pds: Vec<Pd>,
    page_size: usize,
    access: Access,
    trusts_peers: bool,
    huge_pages: bool,
    relaxed_ordering: bool,
    numa_node: Option<u32>,
    pci_address: Option<String>,
}

impl PoolBuilder {
    /// Starts a pool of pages of `page_size` bytes, to be registered once in each of these domains.
    pub fn new<'a>(domains: impl IntoIterator<Item = &'a Pd>, page_size: usize) -> Self {
        let mut pds = Vec::<Pd>::new();
        for pd in domains {
            pds.extend(pds.iter().all(|known| known.key() != pd.key()).then(|| pd.clone()));
        }
        let (trusts_peers, huge_pages, relaxed_ordering) = (false, false, false);
        let (access, numa_node, pci_address) = (Access::empty(), None, None);
        Self { pds, page_size, access, trusts_peers, huge_pages, relaxed_ordering, numa_node, pci_address }
    }

    /// What the peers of all these domains may do to the whole pool; nothing by default.
    pub fn access(mut self, access: Access) -> Self {
        self.access = access & Access::all();
        self
    }

    /// Lets a pool whose pages have mutable slices take `Access::REMOTE_WRITE`. Peers can then push to its pages, and
    /// an iWARP device can READ into them with no copy.
    ///
    /// # Safety
    /// No peer of these domains writes to a page unless that page is [in flight](super::InFlight). A peer that runs
    /// this crate's transfer engine keeps to that. A faulty or hostile one can change bytes behind a reference.
    pub unsafe fn trust_peers(mut self) -> Self {
        self.trusts_peers = true;
        self
    }

    /// Allocates from the system's reserved huge pages, as [`MrBuilder::huge_pages`] does.
    pub fn huge_pages(mut self) -> Self {
        self.huge_pages = true;
        self
    }

    /// Lets the devices reorder their writes, as [`MrBuilder::relaxed_ordering`] does.
    pub fn relaxed_ordering(mut self) -> Self {
        self.relaxed_ordering = true;
        self
    }

    /// Allocates on this NUMA node, or says that memory which exists already is there. Transfers then prefer that
    /// node's devices.
    pub fn numa_node(mut self, node: u32) -> Self {
        self.numa_node = Some(node);
        self
    }

    /// Says that the memory is on the PCI device with this address, such as the GPU at `0000:3b:00.0`. Transfers then
    /// prefer the devices that are nearest to it.
    pub fn pci_address(mut self, address: &str) -> Self {
        self.pci_address = Some(address.to_owned());
        self
    }

    /// Allocates `count` zeroed pages.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for no domain, no bytes, an unknown PCI address, or a right
    ///   to write without [`trust_peers`](Self::trust_peers).
    /// - Any error of [`MrBuilder::alloc`].
    pub fn alloc(&self, count: usize) -> Result<Pool> {
        Ok(self.register(Pages::map(self.bytes(count)?, self.huge_pages)?.on_node(self.numa_node)?)?)
    }

    /// Makes pages of memory that you already have, such as a `Vec<u8>`.
    ///
    /// On siw, a peer's READ can go on after the pool has been dropped. So end the connection before that memory is
    /// freed and used for anything that the peer must not see.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc). The [`Refused`] holds the memory, unless a device has refused to let go of it.
    pub fn register<M: Memory>(&self, memory: M) -> Result<Pool, Refused<Option<M>>> {
        let backing = Arc::new(Backing::new(memory));
        let allowed = if self.trusts_peers { Access::all() } else { Access::REMOTE_READ };
        let advice = "pages with slices cannot be writable by peers: use alloc_shared, or see PoolBuilder::trust_peers";
        // SAFETY: a `Memory` is the pool's alone, and peers may write only if they are trusted.
        let pool =
            self.allow(allowed, advice).and_then(|()| unsafe { self.host(&backing, sys::IBV_ACCESS_LOCAL_WRITE) });
        pool.map_err(|error| Refused { error, value: Arc::into_inner(backing).map(Backing::into_owner) })
    }

    /// Makes pages of bytes that are never written, as [`Pd::register_read_only`] does.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc).
    pub fn register_read_only(&self, bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Pool<Frozen>> {
        self.allow(Access::REMOTE_READ, "peers can only read a read-only pool")?;
        // SAFETY: the bytes stay borrowed, and neither the devices nor their peers get a right to write.
        unsafe { self.host(&Arc::new(Backing::read_only(bytes)), 0) }
    }

    /// Allocates `count` zeroed pages that peers may be allowed to write. Your code copies bytes in and out.
    ///
    /// # Errors
    /// As for [`alloc`](Self::alloc), except that any right is allowed.
    pub fn alloc_shared(&self, count: usize) -> Result<Pool<Shared>> {
        let (len, mut first) = (self.bytes(count)?, None::<Shared>);
        let domains = self.each(|mr| {
            let Some(region) = &first else {
                return Ok(Domain::Shared(first.insert(mr.alloc_shared(len, self.access)?).clone()));
            };
            // SAFETY: the clone keeps the bytes alive and in place, and Rust reaches them only through atomics.
            let registration = unsafe { Registration::new(mr.pd, region.bytes(), mr.flags | self.access.to_c()) }?;
            Ok(Domain::Host(Registered::new(registration, Arc::new(region.clone()))))
        })?;
        // SAFETY: the domains are of the same bytes.
        Ok(unsafe { Pool::new(domains, self.page_size) })
    }

    /// Makes pages of memory that something else owns, as [`Pd::register_foreign`] does.
    ///
    /// # Errors
    /// As for [`alloc_shared`](Self::alloc_shared) and [`Pd::register_foreign`].
    pub fn register_foreign(&self, memory: &Foreign) -> Result<Pool<DeviceRegion>> {
        let domains = self.each(|mr| mr.register_foreign(memory, self.access).map(Domain::Device))?;
        // SAFETY: the domains are of the same bytes.
        Ok(unsafe { Pool::new(domains, self.page_size) })
    }

    /// Makes pages of `len` bytes of a dma-buf from `offset` on, as [`Pd::register_dmabuf`] does.
    ///
    /// # Errors
    /// As for [`alloc_shared`](Self::alloc_shared) and [`Pd::register_dmabuf`].
    pub fn register_dmabuf(&self, dmabuf: impl AsFd, offset: u64, len: usize) -> Result<Pool<DeviceRegion>> {
        let dmabuf = dmabuf.as_fd();
        let domains = self.each(|mr| mr.register_dmabuf(dmabuf, offset, len, self.access).map(Domain::Device))?;
        // SAFETY: the domains are of the same bytes.
        Ok(unsafe { Pool::new(domains, self.page_size) })
    }

    fn bytes(&self, count: usize) -> Result<usize> {
        let size = self.page_size;
        count.checked_mul(size).ok_or_else(|| error!(InvalidInput, "a pool cannot have {count} pages of {size} bytes"))
    }

    fn allow(&self, allowed: Access, advice: &str) -> Result<()> {
        match allowed.contains(self.access) {
            true => Ok(()),
            false => Err(error!(InvalidInput, "cannot make a pool with {:?}: {advice}", self.access)),
        }
    }

    /// # Safety
    /// With these rights, the bytes are as [`Pool::new`] needs them for `K`.
    unsafe fn host<K: Kind>(&self, backing: &Arc<Backing>, local: u32) -> Result<Pool<K>> {
        let domains = self.each(|mr| {
            let flags = mr.flags & !sys::IBV_ACCESS_LOCAL_WRITE | local | self.access.to_c();
            // SAFETY: `Registered` keeps the bytes until the registration has ended, and the rights are the caller's.
            let registration = unsafe { Registration::new(mr.pd, backing.bytes(), flags) }?;
            Ok(Domain::Host(Registered::new(registration, backing.clone())))
        })?;
        // SAFETY: the caller's promise.
        Ok(unsafe { Pool::new(domains, self.page_size) })
    }

    /// Has `register` make the pool's region in each domain.
    fn each(&self, mut register: impl FnMut(MrBuilder<'_>) -> Result<Domain>) -> Result<Vec<(Domain, u8)>> {
        if self.pds.is_empty() || self.page_size == 0 {
            return Err(error!(InvalidInput, "a pool needs a protection domain, and pages of at least one byte"));
        }
        let location = match &self.pci_address {
            Some(address) => Some(Location::of_pci_address(address)?),
            None => self.numa_node.map(Location::of_node),
        };
        let one = |pd: &Pd| {
            let (mut mr, name) = (pd.mr(), pd.context().name());
            (mr.huge_pages, mr.numa_node) = (self.huge_pages, self.numa_node);
            let mr = if self.relaxed_ordering { mr.relaxed_ordering() } else { mr };
            let domain =
                register(mr).map_err(|error: Error| error.context(format_args!("cannot make a pool on {name}")))?;
            Ok((domain, location.as_ref().map_or(0, |location| location.distance(&Location::of_device(name)))))
        };
        self.pds.iter().map(one).collect()
    }
}
