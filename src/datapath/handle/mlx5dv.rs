//! The functions that the crate needs of mlx5's provider beyond verbs.
//!
//! libibverbs has loaded libmlx5 if there is such a device, so they are looked up at run time, and a program does not
//! depend on that library.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use crate::device::Context;
use crate::sys;

/// `struct mlx5dv_qp_init_attr`. The provider reads only the members that the mask names.
#[repr(C)]
pub(super) struct QpInitAttr {
    comp_mask: u64,
    create_flags: u32,
    rest: [u64; 3],
}

/// Has the card itself write every message to its receive.
pub(super) const NO_SCATTER_TO_CQE: QpInitAttr = QpInitAttr { comp_mask: 1 << 0, create_flags: 1 << 3, rest: [0; 3] };

type CreateQp =
    unsafe extern "C" fn(*mut sys::ibv_context, *mut sys::ibv_qp_init_attr_ex, *mut QpInitAttr) -> *mut sys::ibv_qp;

#[derive(Clone, Copy)]
pub(super) struct Mlx5dv {
    is_supported: unsafe extern "C" fn(*mut sys::ibv_device) -> bool,
    pub(super) create_qp: CreateQp,
    /// libibverbs' own command, which tells only the kernel.
    pub(super) cmd_destroy_qp: Option<unsafe extern "C" fn(*mut sys::ibv_qp) -> i32>,
}

impl Mlx5dv {
    /// Present if `context` is of the mlx5 provider.
    pub(super) fn of(context: &Context) -> Option<Self> {
        static FUNCTIONS: OnceLock<Option<Mlx5dv>> = OnceLock::new();
        if !context.quirks().scatters_to_cqe {
            return None;
        }
        // SAFETY: the functions have these types in <infiniband/mlx5dv.h> and <infiniband/driver.h>, and an open
        // context keeps its device alive.
        unsafe {
            let functions = *FUNCTIONS.get_or_init(|| {
                Some(Self {
                    is_supported: find(c"libmlx5.so.1", c"mlx5dv_is_supported")?,
                    create_qp: find(c"libmlx5.so.1", c"mlx5dv_create_qp")?,
                    cmd_destroy_qp: find(c"libibverbs.so.1", c"ibv_cmd_destroy_qp"),
                })
            });
            functions.filter(|functions| (functions.is_supported)((*context.as_raw()).device))
        }
    }
}

/// Looks `name` up in a library that is loaded already, and keeps that loaded.
///
/// # Safety
/// `F` is the type of a pointer to that function.
unsafe fn find<F>(library: &CStr, name: &CStr) -> Option<F> {
    // SAFETY: the names are terminated, and the rest is the caller's promise.
    unsafe {
        // A null handle searches the whole program, where a library of another file name may be.
        let library = libc::dlopen(library.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let found = libc::dlsym(library, name.as_ptr());
        (!found.is_null()).then(|| std::mem::transmute_copy::<*mut c_void, F>(&found))
    }
}

/// Whether the provider delivers short messages in the completion queue, and copies them to their receives as it polls.
///
/// That copy does not stop at the end of a receive's list. It goes on into the segments that earlier receives left in
/// the same place, and in a shared queue past that place too. The card is not documented to compare the message's
/// length with the receive's first. So only a queue pair whose receives are its own, and have room for one segment,
/// keeps this delivery.
pub(super) fn scatters_to_cqe(context: &Context) -> bool {
    context.quirks().scatters_to_cqe && std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|on| on != "0")
}
