//! Memory barriers that a device observes. On aarch64 Rust's fences cover only the other processors, while devices are
//! in the outer shareable domain.

use std::sync::atomic::{Ordering, fence};

/// Keeps this thread's earlier loads before its later ones, so that it sees a device's writes in their order.
#[inline]
pub(crate) fn load_barrier() {
    fence(Ordering::Acquire);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        std::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}

/// Keeps this thread's earlier stores before its later ones, as a device sees them.
#[inline]
pub(crate) fn store_barrier() {
    fence(Ordering::Release);
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a barrier changes no state.
    unsafe {
        std::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
}
