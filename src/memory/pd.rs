//! Protection domains.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::ffi::{Object, debug_as};
use crate::{Context, Ownership, Result, sys};

/// A protection domain: the queue pairs in it, and their peers, can use the regions in it and no others.
///
/// Clones share it, and it is freed with its last user.
#[derive(Clone)]
#[doc(alias("ibv_pd", "ibv_dealloc_pd"))]
pub struct Pd(Arc<Inner>);

struct Inner {
    raw: Object<sys::ibv_pd>,
    context: Context,
    key: usize,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every child holds a `Pd`, so none is left.
        if !self.raw.destroy(|raw| unsafe { sys::ibv_dealloc_pd(raw) }) {
            std::mem::forget(self.context.clone());
        }
    }
}

impl Context {
    /// Makes a protection domain.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the device has no more.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<Pd> {
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_alloc_pd(self.as_raw()) })
            .map_err(|errno| self.failed(errno, "ibv_alloc_pd", "allocate a protection domain"))?;
        Ok(Pd::wrap(self, raw))
    }
}

impl Pd {
    fn wrap(context: &Context, raw: Object<sys::ibv_pd>) -> Self {
        static NEXT_KEY: AtomicUsize = AtomicUsize::new(2);
        Self(Arc::new(Inner { raw, context: context.clone(), key: NEXT_KEY.fetch_add(2, Ordering::Relaxed) }))
    }

    /// Wraps a domain that C code made.
    ///
    /// # Safety
    /// `raw` is a domain of `context`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(context: &Context, raw: NonNull<sys::ibv_pd>, ownership: Ownership) -> Self {
        Self::wrap(context, Object::adopt(raw, ownership))
    }

    /// The device that the domain is on.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.0.raw.get()
    }

    /// An even number, not zero, that no other domain has.
    pub(crate) fn key(&self) -> usize {
        self.0.key
    }
}

debug_as!([] Pd, "Pd", |this| device: this.context().name());
