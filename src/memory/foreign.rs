//! Memory that something else owns.

use std::panic::{AssertUnwindSafe, RefUnwindSafe};
use std::path::Path;
use std::ptr::NonNull;
use std::sync::Arc;

use super::pd::Pd;
use super::registration::Registration;
use crate::error::{ErrorKind, Result};
use crate::util::debug_as;

/// Memory that something else owns and may use at any time: a tensor, a shared-memory segment, or a GPU's memory with a
/// peer-memory driver. Clones share it.
///
/// Register it with [`Pd::register_foreign`], in as many domains as you like. The crate never reads or writes the bytes
/// with the CPU. For memory that your code owns alone and wants slices of, implement [`Memory`](crate::Memory) instead.
#[derive(Clone)]
pub struct Foreign {
    addr: usize,
    len: usize,
    /// It is only ever dropped, so a panic cannot show it broken.
    _owner: Arc<dyn Send + Sync + RefUnwindSafe>,
}

impl Foreign {
    /// Wraps `len` bytes at `start`. The crate keeps `owner` until no device can reach the bytes, and leaks it if a
    /// device refuses to let go.
    ///
    /// # Safety
    /// - The bytes are writable, and stay allocated at `start` until `owner` is dropped.
    /// - No Rust reference covers a byte while a work request or a peer may write it. A peer may write at any time if a
    ///   registration has `Access::REMOTE_WRITE` or `Access::REMOTE_ATOMIC`.
    pub unsafe fn new(start: NonNull<u8>, len: usize, owner: impl Send + Sync + 'static) -> Self {
        Self { addr: start.as_ptr().expose_provenance(), len, _owner: Arc::new(AssertUnwindSafe(owner)) }
    }

    /// The caller keeps a clone of `self` until the registration has ended.
    pub(super) fn register(&self, pd: &Pd, flags: u32) -> Result<Registration> {
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(self.addr)).unwrap_or(NonNull::dangling());
        // SAFETY: the promises made to `new`, and the owner is kept.
        let registered = unsafe { Registration::new(pd, NonNull::slice_from_raw_parts(start, self.len), flags) };
        registered.map_err(|error| match error.errno() {
            Some(libc::EFAULT) => error.retold(ErrorKind::InvalidInput, format!("{error}. {}", unpinnable())),
            _ => error,
        })
    }
}

/// Why the kernel may have been unable to pin memory.
fn unpinnable() -> String {
    let is_loaded = |module: &str| Path::new("/sys/module").join(module).exists();
    let gpu = if is_loaded("nvidia_peermem") || is_loaded("nv_peer_mem") {
        "NVIDIA's peer-memory module is loaded, but takes only memory from cudaMalloc, and no managed memory"
    } else if is_loaded("nvidia") {
        "the module nvidia_peermem is missing: load it with `modprobe nvidia-peermem`"
    } else {
        "a peer-memory module such as nvidia_peermem is needed, and none is loaded"
    };
    format!(
        "The kernel cannot pin these addresses. Host memory must be mapped and writable. For a GPU's memory, {gpu}. A \
         dma-buf needs no such module: see Pd::register_dmabuf"
    )
}

debug_as!([] Foreign, "Foreign", |this| len: this.len);
