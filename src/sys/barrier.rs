//! The barriers between this processor and a device. Rust's own fences order accesses only among processors, which on
//! aarch64 is not enough for a device, and they say nothing of write-combining memory.
//!
//! Each is an `asm!` block that may touch any memory, so the compiler moves no access across it.

use std::sync::atomic::{Ordering, fence};

/// Whether the barriers of this architecture are known. Any other uses the provider.
pub(crate) const IS_KNOWN: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

macro_rules! barrier {
    ($(#[$doc:meta])* $name:ident, x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name() {
            // SAFETY: a barrier changes no register and no memory.
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    };
}

barrier! {
    /// The card sees the stores before this, to an entry and to the data that it names, ahead of the store after it, to
    /// a doorbell record.
    ///
    /// x86-64 keeps stores to ordinary memory in order. On aarch64 the card is outside the inner shareable domain that
    /// a release store covers.
    stores_to_memory, x86_64: "", aarch64: "dmb oshst"
}

barrier! {
    /// The loads before this, of an owner bit or of whole entries, happen ahead of every access after it: the loads of
    /// the rest of that entry and of the data that arrived, and the store that gives entries back to the card.
    ///
    /// x86-64 lets no access overtake a load from ordinary memory, which is why Linux's `dma_rmb` is no instruction
    /// there. The providers' `lfence` would matter only for rings in write-combining memory, which these are not.
    loads_from_memory, x86_64: "", aarch64: "dmb oshld"
}

barrier! {
    /// The stores before this have left the processor. One goes before a store to a doorbell register, so that the
    /// card finds the record up to date. One goes after it, so that the store does not wait in a write-combining
    /// buffer, where the next doorbell could overtake it or merge with it.
    ///
    /// Write-combining stores are exempt from x86-64's order of stores. On aarch64, `dmb` orders stores but does not
    /// push them out.
    flush_stores, x86_64: "sfence", aarch64: "dsb st"
}

/// Keeps this thread's earlier loads before its later ones, so that it sees a device's writes in their order.
#[inline]
pub(crate) fn load_barrier() {
    fence(Ordering::Acquire);
    loads_from_memory();
}

/// Keeps this thread's earlier stores before its later ones, as a device sees them.
#[inline]
pub(crate) fn store_barrier() {
    fence(Ordering::Release);
    stores_to_memory();
}
