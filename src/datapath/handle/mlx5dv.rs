//! The functions that the crate needs of mlx5's provider beyond verbs.
//!
//! libibverbs has loaded libmlx5 if there is such a device, so they are looked up at run time, and a program does not
//! depend on that library.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::datapath::direct::mlx5::{Cq, CqLayout, QpLayout};
use crate::device::Context;
use crate::sys;
use crate::util::find_loaded;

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
    /// Takes pairs of an object and a place for its layout, and a mask of the pairs to fill.
    init_obj: unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> i32,
    /// libibverbs' own command, which tells only the kernel.
    pub(super) cmd_destroy_qp: Option<unsafe extern "C" fn(*mut sys::ibv_qp) -> i32>,
}

impl Mlx5dv {
    /// Present if `context` is of the mlx5 provider.
    pub(super) fn of(context: &Context) -> Option<Self> {
        static FUNCTIONS: OnceLock<Option<Mlx5dv>> = OnceLock::new();
        if !context.quirks().has_mlx5dv {
            return None;
        }
        // SAFETY: the functions have these types in <infiniband/mlx5dv.h> and <infiniband/driver.h>, and an open
        // context keeps its device alive.
        unsafe {
            let functions = *FUNCTIONS.get_or_init(|| {
                Some(Self {
                    is_supported: find_loaded(c"libmlx5.so.1", c"mlx5dv_is_supported")?,
                    create_qp: find_loaded(c"libmlx5.so.1", c"mlx5dv_create_qp")?,
                    init_obj: find_loaded(c"libmlx5.so.1", c"mlx5dv_init_obj")?,
                    cmd_destroy_qp: find_loaded(c"libibverbs.so.1", c"ibv_cmd_destroy_qp"),
                })
            });
            functions.filter(|functions| (functions.is_supported)((*context.as_raw()).device))
        }
    }

    /// Present if the direct path can run on `context`.
    ///
    /// `MLX5_QP_SIGNATURE` has the card expect a checksum in every entry. An entry cannot hold a length of 2 GiB.
    pub(super) fn for_direct_path(context: &Context) -> Option<Self> {
        let is_plain = std::env::var_os("MLX5_QP_SIGNATURE").is_none() && context.capabilities().max_message < 1 << 31;
        Self::of(context).filter(|_| sys::barrier::IS_KNOWN && is_plain)
    }

    /// # Safety
    /// `qp` is a live queue pair of this provider.
    pub(super) unsafe fn qp_layout(&self, qp: *mut sys::ibv_qp) -> Option<QpLayout> {
        let (mut layout, mut pairs) = (QpLayout::UNKNOWN, [[null_mut(); 2]; 8]);
        pairs[0] = [qp.cast(), (&raw mut layout).cast()];
        // SAFETY: the caller's promise, and the first pair is for a queue pair.
        (unsafe { (self.init_obj)(&mut pairs, 1 << 0) } == 0).then_some(layout)
    }

    /// Takes over reading a completion queue. The provider no longer deletes entries from it either.
    ///
    /// # Safety
    /// `cq` is a live queue of this provider, to which nothing has reported yet.
    pub(super) unsafe fn take_over(&self, cq: *mut sys::ibv_cq) -> Option<Cq> {
        let (mut layout, mut pairs) = (CqLayout::UNKNOWN, [[null_mut(); 2]; 8]);
        pairs[1] = [cq.cast(), (&raw mut layout).cast()];
        // SAFETY: the caller's promise, and the second pair is for a completion queue.
        unsafe { ((self.init_obj)(&mut pairs, 1 << 1) == 0).then(|| Cq::new(&layout)) }
    }
}

/// Whether the environment lets entries be copied to a doorbell register, as it tells the provider.
pub(super) fn allows_blue_flame() -> bool {
    let is_zero = |name| std::env::var_os(name).map(|value| value == "0");
    is_zero("MLX5_SHUT_UP_BF") != Some(false) && is_zero("MLX5_POST_SEND_PREFER_BF") != Some(true)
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
