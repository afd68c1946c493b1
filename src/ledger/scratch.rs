//! Arrays that are handed to C.

use std::ptr::NonNull;

/// A boxed slice that is only reached through raw pointers, so that those stay valid when its owner moves.
pub(crate) struct Scratch<T>(NonNull<[T]>);

impl<T: Clone + Default> Scratch<T> {
    /// At least `len` elements, and at least one.
    pub(crate) fn new(len: usize) -> Self {
        Self(NonNull::from(Box::leak(vec![T::default(); len.max(1)].into_boxed_slice())))
    }
}

impl<T> Scratch<T> {
    #[inline(always)]
    pub(crate) fn start(&self) -> *mut T {
        self.0.as_ptr().cast()
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is freed once.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}
