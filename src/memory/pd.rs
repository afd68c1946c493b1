//! Protection domains.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use crate::device::{Context, Features};
use crate::error::Result;
use crate::sys;
use crate::util::{Object, Ownership, debug_as, lock};

/// The access flags of [`Pd::implicit`].
pub(super) const IMPLICIT: u32 = sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_ON_DEMAND;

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
    /// The one registration of the whole address space, once it has been asked for.
    implicit: Mutex<Option<Object<sys::ibv_mr>>>,
    /// See [`Pd::holding`]. It is never looked at, so a panic cannot show it broken.
    _held: Option<AssertUnwindSafe<Box<dyn Any + Send + Sync>>>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        if let Some(implicit) = self.implicit.get_mut().ok().and_then(Option::take) {
            // SAFETY: every region that used it held a `Pd`. If this fails so does the next call, which is handled.
            implicit.destroy(|raw| unsafe { sys::ibv_dereg_mr(raw) });
        }
        // SAFETY: every child holds a `Pd`, so none is left.
        if !self.context.destroy(&self.raw, |raw| unsafe { sys::ibv_dealloc_pd(raw) }) {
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
        let key = NEXT_KEY.fetch_add(2, Ordering::Relaxed);
        Self(Arc::new(Inner { raw, context: context.clone(), key, implicit: Mutex::default(), _held: None }))
    }

    /// The same domain, which also keeps `parent` alive. A queue pair that is made from it so has one more parent.
    pub(crate) fn holding(&self, parent: impl Any + Send + Sync) -> Self {
        Self(Arc::new(Inner {
            raw: self.0.raw.borrowed(),
            context: self.context().clone(),
            key: self.key(),
            implicit: Mutex::default(),
            _held: Some(AssertUnwindSafe(Box::new((parent, self.clone())))),
        }))
    }

    /// The registration of the whole address space, which lives as long as `self`. Peers have no rights to it, so the
    /// device reaches through it only what a checked request names.
    pub(super) fn implicit(&self) -> Result<Object<sys::ibv_mr>> {
        self.context().require(Features::IMPLICIT_PAGING, "implicit on-demand paging")?;
        let mut implicit = lock(&self.0.implicit);
        if let Some(raw) = &*implicit {
            return Ok(raw.borrowed());
        }
        // SAFETY: the domain is alive. No address and the largest length ask for the whole address space.
        let raw = unsafe { sys::ibv_reg_mr_iova2(self.as_raw(), std::ptr::null_mut(), usize::MAX, 0, IMPLICIT) };
        let raw = Object::created(raw)
            .map_err(|errno| self.context().failed(errno, "ibv_reg_mr", "register the whole address space"))?;
        Ok(implicit.insert(raw).borrowed())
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
