//! Memory windows.

use super::handle::MwHandle;
use super::pd::Pd;
use crate::device::Features;
use crate::error::Result;
use crate::sys;
use crate::util::{debug_as, tick};

/// An rkey has 8 bits that change with each binding, so it repeats after 256 bindings.
const HALF_OF_THE_KEYS: u8 = 128;

/// The two kinds of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_mw_type")]
pub enum MwType {
    /// The peers of all queue pairs in the protection domain can use the window. Only its owner can close it.
    #[doc(alias = "IBV_MW_TYPE_1")]
    One,
    /// Only the peer of one queue pair can use the window. That peer can also close it, by a SEND with invalidate.
    #[doc(alias = "IBV_MW_TYPE_2")]
    Two,
}

/// A memory window that is not bound to any memory; from [`Pd::alloc_mw`].
///
/// A window gives a peer temporary access to one [`Buf`](crate::Buf), under an rkey of its own. Opening and closing it
/// are work requests, which cost far less than registering memory. [`lend`](crate::SendQueue::lend) binds the window.
#[doc(alias("ibv_mw", "ibv_dealloc_mw"))]
pub struct Mw {
    /// `None` once deallocated.
    handle: Option<MwHandle>,
    pd: Pd,
    kind: MwType,
    bindings: u8,
    /// The [`tick`]s at which the last half round of keys and the present one began.
    rounds: [u64; 2],
}

impl Pd {
    /// Allocates a memory window.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no windows of that type.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_mw(&self, kind: MwType) -> Result<Mw> {
        let (feature, name, raw_kind) = match kind {
            MwType::One => (Features::WINDOWS_TYPE_1, "memory windows of type 1", sys::IBV_MW_TYPE_1),
            MwType::Two => (Features::WINDOWS_TYPE_2, "memory windows of type 2", sys::IBV_MW_TYPE_2),
        };
        self.context().require(feature, name)?;
        let handle = (self.handle().alloc_mw(raw_kind))
            .map_err(|errno| self.context().failed(errno, "ibv_alloc_mw", "allocate a memory window"))?;
        Ok(Mw { handle: Some(handle), pd: self.clone(), kind, bindings: 0, rounds: [tick(); 2] })
    }
}

impl Mw {
    /// The window's type.
    pub fn kind(&self) -> MwType {
        self.kind
    }

    /// The protection domain that the window is in.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mw {
        self.handle.as_ref().map_or(std::ptr::null_mut(), MwHandle::as_ptr)
    }

    /// Counts a binding, and returns a [`tick`] by which every earlier use of its key had ended.
    pub(crate) fn count_binding(&mut self) -> u64 {
        if self.bindings == HALF_OF_THE_KEYS {
            (self.bindings, self.rounds) = (0, [self.rounds[1], tick()]);
        }
        self.bindings += 1;
        self.rounds[0]
    }

    /// Deallocates the window, once, which closes it. Returns whether it is gone.
    pub(crate) fn end(&mut self) -> bool {
        self.handle = self.handle.take().and_then(MwHandle::try_destroy);
        self.handle.is_none()
    }
}

debug_as!([] Mw, "Mw", |this| kind: this.kind);
