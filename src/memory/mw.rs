//! Memory windows.

use super::pd::Pd;
use crate::device::Features;
use crate::error::Result;
use crate::sys;
use crate::util::tick;
use crate::util::{Object, debug_as};

/// A key has 8 bits that change with each binding, so it comes round again after 256.
const HALF_OF_THE_KEYS: u8 = 128;

/// The two kinds of memory window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_mw_type")]
pub enum MwType {
    /// Open to the peers of all queue pairs in the domain. Only this side can close it.
    #[doc(alias = "IBV_MW_TYPE_1")]
    One,
    /// Open to the peer of one queue pair, who can close it with a SEND.
    #[doc(alias = "IBV_MW_TYPE_2")]
    Two,
}

/// A memory window that is not in use. [`lend`](crate::SendQueue::lend) opens it on a [`Buf`](crate::Buf).
#[doc(alias("ibv_mw", "ibv_dealloc_mw"))]
pub struct Mw {
    raw: Option<Object<sys::ibv_mw>>,
    pd: Pd,
    kind: MwType,
    bindings: u8,
    /// The [`tick`]s at which the last half round of keys and the present one began.
    rounds: [u64; 2],
}

impl Pd {
    /// Makes a memory window.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has none of that type.
    #[doc(alias = "ibv_alloc_mw")]
    pub fn alloc_mw(&self, kind: MwType) -> Result<Mw> {
        let (feature, name, raw_kind) = match kind {
            MwType::One => (Features::WINDOWS_TYPE_1, "memory windows of type 1", sys::IBV_MW_TYPE_1),
            MwType::Two => (Features::WINDOWS_TYPE_2, "memory windows of type 2", sys::IBV_MW_TYPE_2),
        };
        self.context().require(feature, name)?;
        // SAFETY: the domain is alive.
        let raw = Object::created(unsafe { sys::ibv_alloc_mw(self.as_raw(), raw_kind) })
            .map_err(|errno| self.context().failed(errno, "ibv_alloc_mw", "allocate a memory window"))?;
        Ok(Mw { raw: Some(raw), pd: self.clone(), kind, bindings: 0, rounds: [tick(); 2] })
    }
}

impl Mw {
    /// Its type.
    pub fn kind(&self) -> MwType {
        self.kind
    }

    /// The domain that the window is in.
    pub fn pd(&self) -> &Pd {
        &self.pd
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mw {
        self.raw.as_ref().map_or(std::ptr::null_mut(), Object::get)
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
        // SAFETY: the window is alive, and is forgotten once it is gone.
        self.raw.take_if(|raw| self.pd.context().destroy(raw, |raw| unsafe { sys::ibv_dealloc_mw(raw) }));
        self.raw.is_none()
    }
}

impl Drop for Mw {
    fn drop(&mut self) {
        if !self.end() {
            std::mem::forget(self.pd.clone());
        }
    }
}

debug_as!([] Mw, "Mw", |this| kind: this.kind);
