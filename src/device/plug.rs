//! Keeps siw's queues away from the one place where its provider cannot map them.
//!
//! The kernel gives each queue of a context the first free offset for `mmap`. The provider takes the offset 0x90000 for
//! "no mapping" and fails, and the next queue gets the same offset, so a context could hold only some 35 queue pairs.
//! That is so in every rdma-core up to 64; `a_thousand_queue_pairs_fit_in_one_context` shows it.

use std::ptr::null_mut;

use crate::sys;
use crate::util::Object;

/// An idle completion queue that lies across that offset.
pub(super) struct Plug(Object<sys::ibv_cq>);

impl Plug {
    /// Works on a context that has no queue yet. An entry takes 32 bytes.
    ///
    /// # Safety
    /// The context is open, and outlives the result.
    pub(super) unsafe fn insert(context: *mut sys::ibv_context) -> Option<Self> {
        let queue = |bytes: i32| {
            // SAFETY: the caller's promise.
            Object::created(unsafe { sys::ibv_create_cq(context, bytes / 32, null_mut(), null_mut(), 0) })
                .ok()
                .map(Self)
        };
        let spacer = queue(0x8_0000)?;
        queue(0x1_0000).or_else(|| {
            // With pages of 64 KiB the spacer ends just there.
            drop(spacer);
            queue(0x10_0000)
        })
    }
}

impl Drop for Plug {
    fn drop(&mut self) {
        // SAFETY: nothing uses the queue, and its context is open.
        self.0.destroy(|raw| unsafe { sys::ibv_destroy_cq(raw) });
    }
}
