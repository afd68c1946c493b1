//! Functions of rdma-core that are looked up at their first call, and not when the program starts.
//!
//! With the feature `dlopen` that is all of them. Otherwise it is those that the safe layer uses and that an old
//! rdma-core lacks. `build.rs` wraps the declaration of each in [`late!`]. Posting and polling never come here, because
//! they go through the provider's own table of functions.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use super::text::string;

/// Turns the declaration of a library's function into a definition that finds the function and calls it. The C shims
/// call the definition by its exported name.
macro_rules! late {
    (
        $(#[$attribute:meta])*
        $visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;
    ) => {
        $(#[$attribute])*
        #[unsafe(export_name = concat!(stringify!($name), env!("RDMA_VERBS_SHIM_SUFFIX")))]
        $visibility unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
            use $crate::sys::late::{Failure, Function};
            type Pointer = unsafe extern "C" fn($($type),*) $(-> $result)?;
            static FUNCTION: Function = Function::new(concat!(stringify!($name), "\0"));
            match FUNCTION.address() {
                // SAFETY: the headers give the function this type, and the rest is the caller's promise.
                Ok(address) => unsafe { ::core::mem::transmute::<_, Pointer>(address)($($argument),*) },
                Err(errno) => Failure::of(stringify!($name), errno),
            }
        }
    };
}
pub(super) use late;

/// One of rdma-core's two libraries.
pub(crate) struct Library {
    pub(crate) file: &'static CStr,
    /// What to install on Debian and Ubuntu.
    pub(crate) debs: &'static str,
    /// What to install on Fedora and RHEL.
    pub(crate) rpms: &'static str,
    is_loaded: AtomicBool,
}

/// Without this library the other cannot be loaded either, so its packages include the other's.
pub(crate) static VERBS: Library =
    Library::new(c"libibverbs.so.1", "libibverbs1 ibverbs-providers librdmacm1", "libibverbs librdmacm");
pub(crate) static CM: Library = Library::new(c"librdmacm.so.1", "librdmacm1", "librdmacm");

impl Library {
    const fn new(file: &'static CStr, debs: &'static str, rpms: &'static str) -> Self {
        Self { file, debs, rpms, is_loaded: AtomicBool::new(false) }
    }

    /// Loads the library for good, unless it is linked. The error is a sentence with the loader's reason. A failure is
    /// not remembered, because its cause may pass.
    pub(crate) fn load(&self) -> Result<(), String> {
        if cfg!(not(feature = "dlopen")) {
            // The linker drops a library that nothing refers to.
            std::hint::black_box(super::ibv_fork_init as *const ());
        } else if !self.is_loaded.load(Ordering::Acquire) {
            // RTLD_GLOBAL makes it like a linked library: a preloaded one can wrap its functions.
            // SAFETY: the name is terminated, rdma-core's constructors have no requirements, and `dlerror` returns null
            // or this thread's message.
            unsafe {
                if libc::dlopen(self.file.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
                    let (file, cause) = (self.file.to_string_lossy(), string(libc::dlerror()));
                    let cause = cause.strip_prefix(&format!("{file}: ")).unwrap_or(&cause);
                    return Err(format!("{file} cannot be loaded: {cause}"));
                }
            }
            self.is_loaded.store(true, Ordering::Release);
        }
        Ok(())
    }
}

thread_local! {
    /// The last function that this thread called and that the installed rdma-core lacks.
    static LACKING: Cell<&'static str> = const { Cell::new("") };
}

/// Whether this thread's call of `function` has just failed because the installed rdma-core lacks it.
pub(crate) fn is_lacking(function: &str) -> bool {
    // An inline function `ibv_x` calls the library's `_ibv_x`.
    LACKING.get().trim_matches(['_', '\0']) == function
}

/// A function's name, and its address once that is known.
pub(super) struct Function {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Function {
    /// `name` ends with a zero byte.
    pub(super) const fn new(name: &'static str) -> Self {
        assert!(CStr::from_bytes_with_nul(name.as_bytes()).is_ok());
        Self { name, address: AtomicPtr::new(null_mut()) }
    }

    /// The error is `ELIBACC` if the library cannot be loaded, and `EOPNOTSUPP` if it lacks the function.
    #[inline]
    pub(super) fn address(&self) -> Result<NonNull<c_void>, i32> {
        NonNull::new(self.address.load(Ordering::Acquire)).map_or_else(|| self.find(), Ok)
    }

    /// It takes no lock of its own, so a forked child cannot inherit a held one. Threads that race find the same
    /// address.
    #[cold]
    fn find(&self) -> Result<NonNull<c_void>, i32> {
        // Some callers clear errno before a call and read it afterwards, whatever the result.
        let errno = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
        let loaded = VERBS.load().and_then(|()| if self.name.starts_with("rdma_") { CM.load() } else { Ok(()) });
        // The loader sets no errno, and it needs a file descriptor.
        loaded.map_err(|_| match std::fs::File::open("/").map_err(|error| error.raw_os_error()) {
            Err(Some(errno @ (libc::EMFILE | libc::ENFILE))) => errno,
            _ => libc::ELIBACC,
        })?;
        // SAFETY: `new` has checked that the name is terminated.
        let address = unsafe { libc::dlsym(libc::RTLD_DEFAULT, self.name.as_ptr().cast()) };
        if address.is_null() {
            LACKING.set(self.name);
        }
        self.address.store(address, Ordering::Release);
        set_errno(errno);
        NonNull::new(address).ok_or(libc::EOPNOTSUPP)
    }
}

fn set_errno(errno: i32) {
    // SAFETY: `errno` is this thread's.
    unsafe { *libc::__errno_location() = errno };
}

/// What a function returns when it cannot be found.
pub(super) trait Failure: Sized {
    fn value(function: &str, errno: i32) -> Self;

    #[cold]
    fn of(function: &str, errno: i32) -> Self {
        set_errno(errno);
        Self::value(function, errno)
    }
}

macro_rules! failures {
    ($($(impl<$generic:ident>)? for $type:ty: |$function:pat_param, $errno:pat_param| $value:expr;)*) => {$(
        impl$(<$generic>)? Failure for $type {
            fn value($function: &str, $errno: i32) -> Self {
                $value
            }
        }
    )*};
}

failures! {
    for (): |_, _| ();
    // That one returns a set of promises, in which -1 would make them all.
    for i32: |function, _| if function == "ibv_query_qp_data_in_order" { 0 } else { -1 };
    for isize: |_, errno| -(errno as isize);
    for bool: |_, _| false;
    for u8: |_, _| 0;
    for u16: |_, _| 0;
    for u32: |_, _| 0;
    for u64: |_, _| 0;
    for usize: |_, _| 0;
    // Callers print these names without a test for null.
    for *const c_char: |_, _| c"unknown".as_ptr();
    impl<T> for *mut T: |_, _| null_mut();
}
