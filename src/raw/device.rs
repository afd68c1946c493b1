//! Wrapping contexts, protection domains and memory regions that C code has made.

use std::ptr::NonNull;

use crate::device::{Context, ContextHandle};
use crate::error::Result;
use crate::memory::{Memory, Mr, MrHandle, Pd, PdHandle, Region};
use crate::sys;
use crate::util::Ownership;

impl Context {
    /// Wraps a context that C code has opened.
    ///
    /// # Errors
    /// Fails if the device cannot be queried. An owned context is closed in that case.
    ///
    /// # Safety
    /// `raw` is an open context, and stays open as [`Ownership`] says.
    pub unsafe fn from_raw(raw: NonNull<sys::ibv_context>, ownership: Ownership) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { ContextHandle::from_raw(raw, ownership) })
    }
}

impl Pd {
    /// Wraps a protection domain that C code has allocated.
    ///
    /// # Safety
    /// `raw` is a protection domain of `context`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(context: &Context, raw: NonNull<sys::ibv_pd>, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { PdHandle::from_raw(context, raw, ownership) })
    }
}

impl Mr {
    /// Wraps a memory region that C code has registered over `memory`.
    ///
    /// # Safety
    /// - `raw` is a region of `pd` over exactly the bytes of `memory`, at their own addresses.
    /// - It has `IBV_ACCESS_LOCAL_WRITE` and no remote right.
    /// - No work request or memory window uses it.
    /// - It stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(pd: &Pd, raw: NonNull<sys::ibv_mr>, memory: impl Memory, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { Region::adopt(pd, MrHandle::from_raw(pd.handle(), raw, ownership), memory) })
    }
}
