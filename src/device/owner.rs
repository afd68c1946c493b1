//! The owner of a C object on a device. It is the one place that destroys such an object, or decides to leak it.

use std::ops::Deref;
use std::ptr::NonNull;

use super::context::Context;
use super::removal::Fate;
use crate::util::{Live, Object, Ownership};

type Destructor<T> = unsafe extern "C" fn(*mut T) -> i32;

/// A live C object. It keeps its context and its `parent` alive, and leaks both if it cannot be destroyed. Whatever is
/// made from the object holds this in turn, so the object has no users left when this is dropped.
pub(crate) struct Owner<T, P: Clone = ()> {
    raw: Object<T>,
    /// Empty once the object has been destroyed or leaked.
    destructor: Option<Destructor<T>>,
    parent: P,
    context: Context,
}

impl<T, P: Clone> Owner<T, P> {
    /// Takes what a C constructor has just returned: the object, or null and `errno`.
    ///
    /// # Safety
    /// The object is one of `context`, `parent` holds all else that it needs, and `destructor` destroys it.
    pub(crate) unsafe fn new(
        raw: *mut T,
        destructor: Destructor<T>,
        parent: P,
        context: &Context,
    ) -> Result<Self, i32> {
        Ok(Self { raw: Object::created(raw)?, destructor: Some(destructor), parent, context: context.clone() })
    }

    /// Takes an object that C code made.
    ///
    /// # Safety
    /// As for [`new`](Self::new), and the object stays alive as `ownership` says.
    pub(crate) unsafe fn adopt(
        (raw, ownership): (NonNull<T>, Ownership),
        destructor: Destructor<T>,
        parent: P,
        context: &Context,
    ) -> Self {
        Self { raw: Object::adopt(raw, ownership), destructor: Some(destructor), parent, context: context.clone() }
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut T {
        assert!(self.destructor.is_some(), "the C object has been destroyed");
        self.raw.get()
    }

    pub(crate) fn context(&self) -> &Context {
        &self.context
    }

    pub(crate) fn parent(&self) -> &P {
        &self.parent
    }

    /// # Safety
    /// The object has been moved to `parent`.
    pub(crate) unsafe fn set_parent(&mut self, parent: P) {
        self.parent = parent;
    }

    /// Destroys the object now, or returns it if the device refuses.
    pub(crate) fn try_destroy(mut self) -> Option<Self> {
        (self.attempt() == Fate::Kept).then_some(self)
    }

    /// Destroys the object now, or else leaks it.
    pub(crate) fn end(&mut self) -> Fate {
        let fate = self.attempt();
        if self.destructor.take().is_some() {
            std::mem::forget((self.parent.clone(), self.context.clone()));
        }
        fate
    }

    /// Gives an adopted object back to C.
    pub(crate) fn release(mut self) {
        self.destructor = None;
    }

    fn attempt(&mut self) -> Fate {
        let Some(destructor) = self.destructor else { return Fate::Kept };
        // SAFETY: the object is alive and has no users, and after a success it is not used again.
        let fate = self.context.destroy(&self.raw, |raw| unsafe { destructor(raw) });
        self.destructor.take_if(|_| fate != Fate::Kept);
        fate
    }
}

// SAFETY: the object is alive while it has a destructor, which only `&mut self` can take.
unsafe impl<T, P: Clone> Live for Owner<T, P> {
    type Object = T;

    fn with_object<R>(&self, call: impl FnOnce(*mut T) -> R) -> R {
        call(self.as_ptr())
    }
}

impl<T, P: Clone> Deref for Owner<T, P> {
    type Target = Object<T>;

    #[inline]
    fn deref(&self) -> &Object<T> {
        &self.raw
    }
}

impl<T, P: Clone> Drop for Owner<T, P> {
    fn drop(&mut self) {
        self.end();
    }
}
