//! mlx5's delivery of short messages in the completion queue, and turning that off where it is not safe.
//!
//! The provider copies such a message to the receive's segments as it polls. It does not stop at the end of the list,
//! but goes on into the segments that earlier receives left in the same place, and in a shared queue past that place
//! too. The card is not documented to compare the message's length with the receive's first. So only a queue pair whose
//! receives have room for one segment, and are its own, keeps this delivery.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use crate::device::Context;
use crate::sys;

/// `struct mlx5dv_qp_init_attr`. The provider reads only the members that the mask names.
#[repr(C)]
struct InitAttr {
    comp_mask: u64,
    create_flags: u32,
    rest: [u64; 3],
}

const MASK_CREATE_FLAGS: u64 = 1 << 0;
const DISABLE_SCATTER_TO_CQE: u32 = 1 << 3;

type IsSupported = unsafe extern "C" fn(*mut sys::ibv_device) -> bool;
type CreateQp =
    unsafe extern "C" fn(*mut sys::ibv_context, *mut sys::ibv_qp_init_attr_ex, *mut InitAttr) -> *mut sys::ibv_qp;

/// Creates queue pairs whose messages the card itself writes to their receives.
#[derive(Clone, Copy)]
pub(crate) struct Unscattered(CreateQp);

/// Whether the provider copies short messages for an ordinary queue pair.
pub(crate) fn is_on(context: &Context) -> bool {
    context.quirks().mlx5 && std::env::var_os("MLX5_SCATTER_TO_CQE").is_none_or(|on| on != "0")
}

impl Unscattered {
    /// Present if `context` is of the mlx5 provider. That is libmlx5, which libibverbs has then loaded.
    pub(crate) fn of(context: &Context) -> Option<Self> {
        static FUNCTIONS: OnceLock<Option<(IsSupported, CreateQp)>> = OnceLock::new();
        if !context.quirks().mlx5 {
            return None;
        }
        // SAFETY: the library is never closed, and the functions have these types in <infiniband/mlx5dv.h>.
        let (is_supported, create_qp) = (*FUNCTIONS.get_or_init(|| unsafe {
            let library = libc::dlopen(c"libmlx5.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
            // A null handle searches the whole program, where a provider of another file name may be.
            let find = |name: &CStr| Some(libc::dlsym(library, name.as_ptr())).filter(|found| !found.is_null());
            Some((
                std::mem::transmute::<*mut c_void, IsSupported>(find(c"mlx5dv_is_supported")?),
                std::mem::transmute::<*mut c_void, CreateQp>(find(c"mlx5dv_create_qp")?),
            ))
        }))?;
        // SAFETY: an open context keeps its device alive.
        unsafe { is_supported((*context.as_raw()).device) }.then_some(Self(create_qp))
    }

    /// # Safety
    /// As for `ibv_create_qp_ex`, and `context` is the one that `self` is of.
    pub(crate) unsafe fn create_qp(self, context: &Context, attr: &mut sys::ibv_qp_init_attr_ex) -> *mut sys::ibv_qp {
        let mut own = InitAttr { comp_mask: MASK_CREATE_FLAGS, create_flags: DISABLE_SCATTER_TO_CQE, rest: [0; 3] };
        // SAFETY: the caller's promise.
        unsafe { (self.0)(context.as_raw(), attr, &mut own) }
    }
}
