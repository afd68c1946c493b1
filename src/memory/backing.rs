//! The crate's own memory: anonymous mappings.

use std::ptr::NonNull;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use super::region::Memory;
use crate::error::{Error, ErrorKind, Result, error};

/// Whole zeroed pages that hold nothing else.
pub(super) struct Pages {
    bytes: NonNull<[u8]>,
    mapped: usize,
}

// SAFETY: the mapping is owned, and not tied to a thread.
unsafe impl Send for Pages {}
// SAFETY: `&Pages` gives no access.
unsafe impl Sync for Pages {}

/// The system's default size of a huge page.
fn huge_page_size() -> Option<usize> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let line = info.lines().find_map(|line| line.strip_prefix("Hugepagesize:"))?;
    line.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

impl Pages {
    pub(super) fn map(len: usize, huge: bool) -> Result<Self> {
        let (page, flags) = if huge {
            let size = huge_page_size().ok_or_else(|| error!(Unsupported, "this kernel has no huge pages"))?;
            (size, MapFlags::PRIVATE | MapFlags::HUGETLB)
        } else {
            (rustix::param::page_size(), MapFlags::PRIVATE)
        };
        let mapped = len.checked_next_multiple_of(page).filter(|&mapped| mapped > 0 && isize::try_from(mapped).is_ok());
        let mapped = mapped.ok_or_else(|| error!(InvalidInput, "a region cannot have {len} bytes"))?;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { mmap_anonymous(std::ptr::null_mut(), mapped, ProtFlags::READ | ProtFlags::WRITE, flags) };
        let start = start.map_err(|errno| {
            let advice = if huge { " in huge pages; reserve some with `sysctl vm.nr_hugepages=N`" } else { "" };
            let message = format!("cannot allocate {len} bytes{advice} (mmap: {errno})");
            Error::explained(ErrorKind::Exhausted, errno.raw_os_error(), message)
        })?;
        // SAFETY: the kernel maps nothing at address zero unless told to.
        let start = unsafe { NonNull::new_unchecked(start.cast()) };
        Ok(Self { bytes: NonNull::slice_from_raw_parts(start, len), mapped })
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whoever borrowed from it has ended.
        let _ = unsafe { munmap(self.bytes.as_ptr().cast(), self.mapped) };
    }
}

// SAFETY: the pages are zeroed, private, and stay until the drop.
unsafe impl Memory for Pages {
    fn bytes(&mut self) -> NonNull<[u8]> {
        self.bytes
    }
}
