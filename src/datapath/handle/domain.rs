//! The C thread domain and XRC domain.

use crate::device::Context;
use crate::error::Result;
use crate::memory::Pd;
use crate::sys;
use crate::util::Object;

/// A thread domain, and the parent domain that joins it to a protection domain.
pub(crate) struct ThreadDomainHandle {
    raw: Object<sys::ibv_td>,
    /// No `Pd` has this, or any thread could make queue pairs in it.
    parent: Option<Object<sys::ibv_pd>>,
    pub(crate) pd: Pd,
}

impl ThreadDomainHandle {
    pub(crate) fn create(pd: &Pd) -> Result<Self> {
        let context = pd.context();
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_alloc_td(context.as_raw(), &mut Default::default()) })
            .map_err(|errno| context.failed(errno, "ibv_alloc_td", "allocate a thread domain"))?;
        let mut attr = sys::ibv_parent_domain_init_attr { pd: pd.as_raw(), td: raw.get(), ..Default::default() };
        let mut handle = Self { raw, parent: None, pd: pd.clone() };
        // SAFETY: both domains are alive, and `handle` keeps them so.
        let parent = Object::created(unsafe { sys::ibv_alloc_parent_domain(context.as_raw(), &mut attr) })
            .map_err(|errno| context.failed(errno, "ibv_alloc_parent_domain", "allocate a parent domain"))?;
        handle.parent = Some(parent);
        Ok(handle)
    }

    pub(super) fn parent(&self) -> *mut sys::ibv_pd {
        self.parent.as_ref().map_or(self.pd.as_raw(), Object::get)
    }
}

impl Drop for ThreadDomainHandle {
    fn drop(&mut self) {
        let context = self.pd.context();
        // SAFETY: every queue pair holds this, so none is left.
        let gone = unsafe {
            self.parent.as_ref().is_none_or(|parent| context.destroy(parent, |raw| sys::ibv_dealloc_pd(raw)))
                && context.destroy(&self.raw, |raw| sys::ibv_dealloc_td(raw))
        };
        if !gone {
            std::mem::forget(self.pd.clone());
        }
    }
}

pub(crate) struct XrcdHandle {
    pub(crate) raw: Object<sys::ibv_xrcd>,
    pub(crate) context: Context,
}

impl XrcdHandle {
    /// Opens the domain that the file `fd` names, or with -1 a new one.
    pub(crate) fn open(context: &Context, fd: i32) -> Result<Self, i32> {
        let comp_mask = sys::IBV_XRCD_INIT_ATTR_FD | sys::IBV_XRCD_INIT_ATTR_OFLAGS;
        let mut attr = sys::ibv_xrcd_init_attr { comp_mask, fd, oflags: libc::O_CREAT };
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_open_xrcd(context.as_raw(), &mut attr) })?;
        Ok(Self { raw, context: context.clone() })
    }
}

impl Drop for XrcdHandle {
    fn drop(&mut self) {
        // SAFETY: every queue in the domain holds it, so none is left.
        if !self.context.destroy(&self.raw, |raw| unsafe { sys::ibv_close_xrcd(raw) }) {
            std::mem::forget(self.context.clone());
        }
    }
}
