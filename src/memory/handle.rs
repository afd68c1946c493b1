//! The owners of protection domains, memory regions, memory windows and device memory, and the C calls on them. Errors
//! are plain error numbers.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use crate::device::{Context, Owner};
use crate::sys;
use crate::util::check;

pub(crate) type PdHandle = Owner<sys::ibv_pd>;
pub(crate) type MrHandle = Owner<sys::ibv_mr, Arc<PdHandle>>;
pub(super) type MwHandle = Owner<sys::ibv_mw, Arc<PdHandle>>;

impl PdHandle {
    pub(super) fn alloc(context: &Context) -> Result<Self, i32> {
        // SAFETY: the context is open.
        unsafe { Self::new(sys::ibv_alloc_pd(context.as_raw()), sys::ibv_dealloc_pd, (), context) }
    }

    pub(super) fn alloc_mw(self: &Arc<Self>, kind: sys::ibv_mw_type) -> Result<MwHandle, i32> {
        // SAFETY: the domain is alive.
        unsafe { Owner::new(sys::ibv_alloc_mw(self.as_ptr(), kind), sys::ibv_dealloc_mw, self.clone(), self.context()) }
    }

    /// # Safety
    /// `raw` is what a C function that registers memory in this domain has just returned.
    unsafe fn registered(self: &Arc<Self>, raw: *mut sys::ibv_mr) -> Result<MrHandle, i32> {
        // SAFETY: the caller's promise, and a region needs only its domain.
        unsafe { Owner::new(raw, sys::ibv_dereg_mr, self.clone(), self.context()) }
    }

    /// Registers `bytes` at their own addresses.
    ///
    /// # Safety
    /// `bytes` stays allocated until the region has been destroyed, and Rust holds no reference that the remote rights
    /// in `flags` would break.
    pub(super) unsafe fn register(self: &Arc<Self>, bytes: NonNull<[u8]>, flags: u32) -> Result<MrHandle, i32> {
        let (start, len) = (bytes.as_ptr().cast::<std::ffi::c_void>(), bytes.len());
        // SAFETY: the domain is alive, and the rest is the caller's promise.
        unsafe { self.registered(sys::ibv_reg_mr_iova2(self.as_ptr(), start, len, start.addr() as u64, flags)) }
    }

    /// Registers the whole address space, with the flags [`IMPLICIT`].
    pub(super) fn register_implicit(self: &Arc<Self>) -> Result<MrHandle, i32> {
        // SAFETY: the domain is alive. Peers get no rights, so the device reaches only what a work request names.
        unsafe { self.registered(sys::ibv_reg_mr_iova2(self.as_ptr(), null_mut(), usize::MAX, 0, IMPLICIT)) }
    }

    /// Registers `len` bytes of a dma-buf from `offset` on, at the address `iova`.
    pub(super) fn register_dmabuf(
        self: &Arc<Self>,
        (dmabuf, offset): (BorrowedFd<'_>, u64),
        len: usize,
        iova: u64,
        flags: u32,
    ) -> Result<MrHandle, i32> {
        let (fd, flags) = (dmabuf.as_raw_fd(), flags as i32);
        // SAFETY: the domain and the descriptor are alive, and no memory of Rust's is named.
        unsafe { self.registered(sys::ibv_reg_dmabuf_mr(self.as_ptr(), offset, len, iova, fd, flags)) }
    }

    /// Registers all of `memory`. The kernel refuses to free device memory that still has a region.
    pub(super) fn register_dm(self: &Arc<Self>, memory: &DmHandle, flags: u32) -> Result<MrHandle, i32> {
        if memory.context().as_raw() != self.context().as_raw() {
            return Err(libc::EINVAL);
        }
        // SAFETY: the domain and the memory are alive, and of one context.
        unsafe { self.registered(sys::ibv_reg_dm_mr(self.as_ptr(), memory.as_ptr(), 0, memory.len, flags)) }
    }

    pub(super) fn alloc_null(self: &Arc<Self>) -> Result<MrHandle, i32> {
        // SAFETY: the domain is alive.
        unsafe { self.registered(sys::ibv_alloc_null_mr(self.as_ptr())) }
    }

    pub(super) fn advise(&self, advice: u32, flags: u32, mut range: sys::ibv_sge) -> Result<(), i32> {
        // SAFETY: the domain is alive, and advice changes no byte.
        check(unsafe { sys::ibv_advise_mr(self.as_ptr(), advice, flags, &mut range, 1) })
    }
}

/// The access flags of the registration of the whole address space.
pub(super) const IMPLICIT: u32 = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_ON_DEMAND;

impl MrHandle {
    /// The lkey and the rkey.
    pub(super) fn keys(&self) -> (u32, u32) {
        // SAFETY: the region is alive, and changes only through `&mut self`.
        let sys::ibv_mr { lkey, rkey, .. } = unsafe { *self.as_ptr() };
        (lkey, rkey)
    }

    /// Asks the device to change the domain and the flags in place, and returns whether it did. If it did not, the
    /// region may be fit only for destroying.
    ///
    /// # Safety
    /// Nothing uses the region, and Rust holds no reference that the remote rights in `flags` would break.
    pub(super) unsafe fn reregister(&mut self, pd: &Arc<PdHandle>, flags: u32) -> bool {
        if self.is_inherited() || pd.context().as_raw() != self.context().as_raw() {
            return false;
        }
        let (mut what, mut new_pd) = (sys::IBV_REREG_MR_CHANGE_ACCESS, null_mut());
        if pd.as_ptr() != self.parent().as_ptr() {
            (what, new_pd) = (what | sys::IBV_REREG_MR_CHANGE_PD, pd.as_ptr());
        }
        // SAFETY: the region and the domain are alive and of one context; the rest is the caller's promise.
        unsafe {
            let changed = sys::ibv_rereg_mr(self.as_ptr(), what as i32, new_pd, null_mut(), 0, flags as i32) == 0;
            if changed {
                self.set_parent(pd.clone());
            }
            changed
        }
    }
}

/// An `ibv_dm`. Providers copy whole 32-bit words to and from it, through pointers that they take to be aligned.
pub(super) struct DmHandle {
    handle: Owner<sys::ibv_dm>,
    len: usize,
}

impl std::ops::Deref for DmHandle {
    type Target = Owner<sys::ibv_dm>;

    fn deref(&self) -> &Self::Target {
        &self.handle
    }
}

impl DmHandle {
    pub(super) fn alloc(context: &Context, len: usize, log_alignment: u32) -> Result<Self, i32> {
        let mut attr = sys::ibv_alloc_dm_attr { length: len, log_align_req: log_alignment, comp_mask: 0 };
        // SAFETY: the context is open.
        let handle =
            unsafe { Owner::new(sys::ibv_alloc_dm(context.as_raw(), &mut attr), sys::ibv_free_dm, (), context) }?;
        Ok(Self { handle, len })
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// The size of `words` in bytes, if they fit at `offset`.
    fn fit(&self, offset: usize, words: &[u32]) -> Result<usize, i32> {
        let len = size_of_val(words);
        if offset <= self.len && len <= self.len - offset && offset.is_multiple_of(4) {
            Ok(len)
        } else {
            Err(libc::EFAULT)
        }
    }

    pub(super) fn read(&self, offset: usize, words: &mut [u32]) -> Result<(), i32> {
        let len = self.fit(offset, words)?;
        // SAFETY: the memory is alive, and both sides have `len` bytes.
        check(unsafe { sys::ibv_memcpy_from_dm(words.as_mut_ptr().cast(), self.as_ptr(), offset as u64, len) })
    }

    pub(super) fn write(&self, offset: usize, words: &[u32]) -> Result<(), i32> {
        let len = self.fit(offset, words)?;
        // SAFETY: the memory is alive, and both sides have `len` bytes.
        check(unsafe { sys::ibv_memcpy_to_dm(self.as_ptr(), offset as u64, words.as_ptr().cast(), len) })
    }

    #[cfg(rdma_core_has = "ibv_dm_export_dmabuf_fd")]
    pub(super) fn export_dmabuf(&self) -> Result<std::os::fd::OwnedFd, i32> {
        // SAFETY: the memory is alive. The descriptor is new, and the caller's to close.
        unsafe {
            match sys::ibv_dm_export_dmabuf_fd(self.as_ptr()) {
                fd @ 0.. => Ok(std::os::fd::FromRawFd::from_raw_fd(fd)),
                _ => Err(crate::util::errno()),
            }
        }
    }
}

pub(super) fn fork_status() -> sys::ibv_fork_status {
    // SAFETY: the call has no requirements.
    unsafe { sys::ibv_is_fork_initialized() }
}

/// Calls `ibv_fork_init`, or gives `None` if the process may have another thread.
pub(super) fn fork_init() -> Option<Result<(), i32>> {
    let is_alone = std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1);
    // SAFETY: the call sets up global state without a lock, and there is no other thread.
    is_alone.then(|| check(unsafe { sys::ibv_fork_init() }))
}
