//! What every owner of a C object needs: a pointer that can cross threads, who destroys it, and error numbers.

use std::ffi::{CStr, c_void};
use std::fmt::Display;
use std::ptr::NonNull;

use super::fork;
use crate::error::{Result, error};
use crate::sys;

/// Who destroys a C object that is handed to a `from_raw` function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// The crate destroys it when the last handle to it is dropped.
    Owned,
    /// Your code destroys it, after the handle and everything made from it have been dropped.
    Borrowed,
}

/// A pointer to an object of rdma-core, and whether this process is the one to destroy it.
#[derive(Debug)]
pub(crate) struct Object<T> {
    ptr: NonNull<T>,
    ownership: Ownership,
    /// The creator's process identifier, and its [`fork::generation`].
    creator: u32,
    generation: u16,
}

// SAFETY: rdma-core's objects may be used from any thread, and the pointer is only followed in `unsafe` blocks.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Takes what a C constructor returned: the object, or null and `errno`.
    pub(crate) fn created(ptr: *mut T) -> Result<Self, i32> {
        NonNull::new(ptr).map(|ptr| Self::adopt(ptr, Ownership::Owned)).ok_or_else(errno)
    }

    pub(crate) fn adopt(ptr: NonNull<T>, ownership: Ownership) -> Self {
        Self { ptr, ownership, creator: std::process::id(), generation: fork::generation() }
    }

    /// The same object, as one that its holder does not destroy.
    pub(crate) fn borrowed(&self) -> Self {
        Self::adopt(self.ptr, Ownership::Borrowed)
    }

    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.ptr.as_ptr()
    }

    pub(crate) fn is_owned(&self) -> bool {
        self.ownership == Ownership::Owned
    }

    /// Whether this is a forked child's copy. The kernel object is the parent's, and so may be a held lock.
    pub(crate) fn is_inherited(&self) -> bool {
        self.is_forked() || self.creator != std::process::id()
    }

    /// As [`is_inherited`](Self::is_inherited), with no system call. It misses a child that `fork` did not make.
    #[inline]
    pub(crate) fn is_forked(&self) -> bool {
        self.generation != fork::generation()
    }

    /// Fails in a forked child, where `action` would take the parent's entries or put the child's among them.
    #[inline]
    pub(crate) fn refuse_forked(&self, action: impl Display) -> Result<()> {
        if !self.is_forked() {
            return Ok(());
        }
        Err(error!(InvalidInput, "cannot {action} in a forked child: it is the parent's (open the device again here)"))
    }

    /// Calls `destroy` if the object is ours. Returns whether what the object uses may now be freed.
    ///
    /// An object on a device has an [`Owner`](crate::device::Owner), which allows for its removal.
    pub(crate) fn destroy(&self, destroy: impl FnOnce(*mut T) -> i32) -> bool {
        !self.is_inherited() && (self.ownership == Ownership::Borrowed || destroy(self.get()) == 0)
    }
}

/// An owner whose C object can take the [`calls`].
///
/// # Safety
/// The object is alive during `call`, and has whichever lock those calls need.
pub(crate) unsafe trait Live {
    type Object;

    fn with_object<R>(&self, call: impl FnOnce(*mut Self::Object) -> R) -> R;
}

/// An argument that is valid whatever its value: a number, or a reference to a struct of numbers.
pub(crate) trait Plain {}

macro_rules! plain_types {
    ($($type:ty),*) => {$(impl Plain for $type {})*};
}

plain_types!(u8, u16, u32, i32, &sys::ibv_gid, &mut sys::ibv_ece, &mut sys::ibv_modify_cq_attr, &mut sys::ibv_qp_attr);
plain_types!(&mut sys::ibv_qp_rate_limit_attr, &mut sys::ibv_srq_attr, &mut sys::ibv_values_ex);

pub(crate) fn plain<T: Plain>(argument: T) -> T {
    argument
}

/// Gives a [`Live`] owner methods for the C functions that need nothing but a live object, and that return an error
/// code. A method's result is the one value that the function fills in through its last argument.
macro_rules! calls {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident($($argument:ident: $type:ty),*) $(-> $answer:ty)? = $function:ident;
    )*) => {$(
        $(#[$attribute])*
        #[allow(unused_mut, unused_parens)]
        $visibility fn $name(&self, $($argument: $type),*) -> Result<($($answer)?), i32> {
            use $crate::util::handle::{Live, check};
            let mut answer = Default::default();
            // SAFETY: the object is alive, the arguments are plain, and the answer is whole and writable.
            let outcome = self.with_object(|object| check(unsafe {
                $crate::sys::$function(
                    object,
                    $($crate::util::handle::plain::<$type>($argument),)*
                    $(&raw mut answer as *mut $answer)?
                )
            }));
            outcome.map(|()| answer)
        }
    )*};
}
pub(crate) use calls;

pub(crate) fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

/// Turns a return code into an error number. Reads all three conventions of rdma-core: an error number, its negation,
/// or -1 and `errno`.
pub(crate) fn check(code: i32) -> Result<(), i32> {
    match code {
        0 => Ok(()),
        -1 => Err(errno()),
        _ => Err(code.saturating_abs()),
    }
}

/// Looks `name` up in a library that is loaded already, and keeps that loaded.
///
/// # Safety
/// `F` is the type of a pointer to that function.
pub(crate) unsafe fn find_loaded<F>(library: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: the names are terminated, and the rest is the caller's promise.
    unsafe {
        // A null handle searches the whole program, where a library of another file name may be.
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let found = libc::dlsym(library, name.as_ptr());
        (!found.is_null()).then(|| std::mem::transmute_copy::<*mut c_void, F>(&found))
    }
}
