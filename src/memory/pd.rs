//! Protection domains.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::handle::{MrHandle, PdHandle};
use crate::device::{Context, Features};
use crate::error::Result;
use crate::sys;
use crate::util::{debug_as, lock};

/// A protection domain, which groups memory regions with the queue pairs that may use them; from
/// [`Context::alloc_pd`].
///
/// A queue pair, and so its peer, can reach only the regions of its own domain. Most programs need one domain for each
/// device. Give peers that must not reach each other's memory a domain each.
///
/// Clones share the domain. It is freed when the last clone, and everything made from one, has been dropped.
#[derive(Clone)]
#[doc(alias("ibv_pd", "ibv_dealloc_pd"))]
pub struct Pd(Arc<Inner>);

struct Inner {
    /// The one registration of the whole address space, once it has been asked for.
    implicit: Mutex<Option<Arc<MrHandle>>>,
    handle: Arc<PdHandle>,
    context: Context,
    key: usize,
}

impl Context {
    /// Allocates a protection domain.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the device has no more.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn alloc_pd(&self) -> Result<Pd> {
        let handle = PdHandle::alloc(self);
        handle.map(Pd::new).map_err(|errno| self.failed(errno, "ibv_alloc_pd", "allocate a protection domain"))
    }
}

impl Pd {
    pub(crate) fn new(handle: PdHandle) -> Self {
        static NEXT_KEY: AtomicUsize = AtomicUsize::new(2);
        let (key, context) = (NEXT_KEY.fetch_add(2, Ordering::Relaxed), handle.context().clone());
        Self(Arc::new(Inner { implicit: Mutex::default(), handle: Arc::new(handle), context, key }))
    }

    /// The registration of the whole address space.
    pub(super) fn implicit(&self) -> Result<Arc<MrHandle>> {
        self.context().require(Features::IMPLICIT_PAGING, "implicit on-demand paging")?;
        let mut implicit = lock(&self.0.implicit);
        if let Some(handle) = &*implicit {
            return Ok(handle.clone());
        }
        let handle = (self.handle().register_implicit())
            .map_err(|errno| self.context().failed(errno, "ibv_reg_mr", "register the whole address space"))?;
        Ok(implicit.insert(Arc::new(handle)).clone())
    }

    /// The device that the domain is on.
    pub fn context(&self) -> &Context {
        &self.0.context
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.0.handle.as_ptr()
    }

    pub(crate) fn handle(&self) -> &Arc<PdHandle> {
        &self.0.handle
    }

    /// An even number, not zero, that no other domain has.
    pub(crate) fn key(&self) -> usize {
        self.0.key
    }
}

debug_as!([] Pd, "Pd", |this| device: this.context().name());
