//! Wrapping an address handle that C code made.

use std::ptr::NonNull;

use crate::memory::Pd;
use crate::qp::Ah;
use crate::qp::AhHandle;
use crate::sys;
use crate::util::Ownership;

impl Ah {
    /// Wraps an address handle that C code made.
    ///
    /// # Safety
    /// `raw` is an address handle of `pd`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(pd: &Pd, raw: NonNull<sys::ibv_ah>, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self::wrap(unsafe { AhHandle::adopt(pd, raw, ownership) })
    }
}
