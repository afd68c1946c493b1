//! The host memory behind a region: the user's own, or an anonymous mapping of the crate's.

use std::any::{Any, TypeId};
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rustix::io::Errno;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::error::{Error, ErrorKind, Result, error};

/// Memory that your code owns and [`Pd::register`](crate::Pd::register) accepts: `Vec<u8>`, `Box<[u8]>`, or a type of
/// your own.
///
/// # Safety
/// The bytes must be initialised and writable. Until the value is dropped or next used, they must stay where they are,
/// and nothing but the returned pointer may read or write them. For a file mapping that includes other processes.
///
/// On siw, a peer's READ of a [frozen](crate::Mr::freeze) region of your type can go on after the region is thawed or
/// dropped. End the connection before those pages hold anything that the peer must not see.
pub unsafe trait Memory: Any + Send + Sync {
    /// Returns the bytes. The crate calls this once for each registration, and does not move the value afterwards.
    fn bytes(&mut self) -> NonNull<[u8]>;
}

// SAFETY: the vector owns its elements, and nobody can reach it to resize it.
unsafe impl Memory for Vec<u8> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(self.as_mut_slice())
    }
}

// SAFETY: the box owns its bytes.
unsafe impl Memory for Box<[u8]> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut **self)
    }
}

/// The owner of read-only bytes.
struct Borrowed<T>(T);

// SAFETY: the owner is neither moved nor used again, so its shared borrow lasts until the drop. The bytes are not
// writable, which `Backing::read_only`, the only maker of this type, passes on to its callers.
unsafe impl<T: AsRef<[u8]> + Send + Sync + 'static> Memory for Borrowed<T> {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(self.0.as_ref())
    }
}

/// A [`Memory`] behind a raw pointer, so that moving this does not assert unique access to the bytes.
pub(super) struct Backing {
    owner: NonNull<dyn Memory>,
    /// Kept apart, since asking the owner would make a reference to it, and the bytes may be part of it.
    owner_type: fn() -> TypeId,
    bytes: NonNull<[u8]>,
}

// SAFETY: `Memory` is `Send` and `Sync`, and the types built on this one decide who may touch the bytes.
unsafe impl Send for Backing {}
// SAFETY: as for `Send`.
unsafe impl Sync for Backing {}

impl Backing {
    pub(super) fn new<M: Memory>(memory: M) -> Self {
        let mut backing = Self {
            owner: NonNull::from(Box::leak(Box::new(memory))),
            owner_type: TypeId::of::<M>,
            bytes: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
        };
        // SAFETY: the owner was just allocated, and nothing else points to it.
        backing.bytes = unsafe { backing.owner.as_mut() }.bytes();
        backing
    }

    /// Bytes that stay borrowed from `owner`. Whoever has the result must let nothing write them.
    pub(super) fn read_only(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self::new(Borrowed(owner))
    }

    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        self.bytes
    }

    /// The address of the bytes, from which a `Buf` may make a pointer again.
    pub(super) fn addr(&self) -> u64 {
        self.bytes.as_ptr().expose_provenance() as u64
    }

    pub(super) fn is<M: Memory>(&self) -> bool {
        (self.owner_type)() == TypeId::of::<M>()
    }

    /// Gives the memory back. Panics unless it [`is`](Self::is) an `M`.
    pub(super) fn into_owner<M: Memory>(self) -> M {
        assert!(self.is::<M>());
        // SAFETY: the pointer came from a `Box<M>`, and `Drop` does not run.
        *unsafe { Box::from_raw(ManuallyDrop::new(self).owner.as_ptr().cast::<M>()) }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is freed once.
        drop(unsafe { Box::from_raw(self.owner.as_ptr()) });
    }
}

/// A private anonymous mapping.
pub(super) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping is owned, and not tied to a thread.
unsafe impl Send for Mapping {}
// SAFETY: `&Mapping` gives no access to the bytes.
unsafe impl Sync for Mapping {}

impl Mapping {
    fn new(len: usize, protection: ProtFlags, flags: MapFlags) -> Result<Self, Errno> {
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), len, protection, flags | MapFlags::PRIVATE) }?;
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    /// Reserves `len` addresses at which every access faults.
    pub(super) fn inaccessible(len: usize) -> Result<Self> {
        Self::new(len, ProtFlags::empty(), MapFlags::empty()).map_err(|errno| {
            let message = format!("cannot reserve {len} bytes of addresses: {errno}");
            Error::explained(ErrorKind::Exhausted, errno.raw_os_error(), message)
        })
    }

    pub(super) fn addr(&self) -> u64 {
        self.start.as_ptr().expose_provenance() as u64
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever borrowed from it has ended.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}

/// Zeroed bytes at the start of whole pages that hold nothing else.
pub(super) struct Pages {
    mapping: Mapping,
    len: usize,
}

impl Pages {
    pub(super) fn map(len: usize, huge: bool) -> Result<Self> {
        let (page, flags) = if huge {
            (huge_page_size().ok_or_else(|| error!(Unsupported, "this kernel has no huge pages"))?, MapFlags::HUGETLB)
        } else {
            (rustix::param::page_size(), MapFlags::empty())
        };
        let mapped = len.checked_next_multiple_of(page).filter(|&mapped| mapped > 0 && isize::try_from(mapped).is_ok());
        let mapped = mapped.ok_or_else(|| error!(InvalidInput, "a region cannot have {len} bytes"))?;
        let mapping = Mapping::new(mapped, ProtFlags::READ | ProtFlags::WRITE, flags).map_err(|errno| {
            let advice = if huge { " in huge pages; reserve some with `sysctl vm.nr_hugepages=N`" } else { "" };
            let message = format!("cannot allocate {len} bytes{advice} (mmap: {errno})");
            Error::explained(ErrorKind::Exhausted, errno.raw_os_error(), message)
        })?;
        Ok(Self { mapping, len })
    }

    /// Has the pages, of which none has been touched yet, come from this NUMA node.
    pub(super) fn on_node(self, node: Option<u32>) -> Result<Self> {
        const MPOL_BIND: usize = 2;
        const BITS: usize = libc::c_ulong::BITS as usize;
        let Some(node) = node else { return Ok(self) };
        let mut mask = [0 as libc::c_ulong; 1024 / BITS];
        mask.get_mut(node as usize / BITS).into_iter().for_each(|word| *word = 1 << (node as usize % BITS));
        let Mapping { start, len } = self.mapping;
        // SAFETY: the mapping is ours, and a policy changes no byte. The kernel reads one bit fewer than it is told.
        if unsafe { libc::syscall(libc::SYS_mbind, start.as_ptr(), len, MPOL_BIND, mask.as_ptr(), 1025usize, 0usize) }
            == 0
        {
            return Ok(self);
        }
        let cause = Error::from(std::io::Error::last_os_error());
        let online =
            std::fs::read_to_string("/sys/devices/system/node/has_memory").unwrap_or_else(|_| "unknown".into());
        Err(cause.context(format_args!(
            "cannot allocate on NUMA node {node} (those with memory are {}): mbind",
            online.trim()
        )))
    }

    pub(super) fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut pages = Self::map(bytes.len(), false)?;
        // SAFETY: the mapping is new, so nothing else uses it.
        unsafe { pages.bytes().as_mut() }.copy_from_slice(bytes);
        Ok(pages)
    }

    pub(super) fn into_mapping(self) -> Mapping {
        self.mapping
    }
}

// SAFETY: the pages are zeroed, private, and stay until the drop.
unsafe impl Memory for Pages {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.mapping.start, self.len)
    }
}

/// The system's default size of a huge page.
fn huge_page_size() -> Option<usize> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("Hugepagesize:"))?;
    line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}
