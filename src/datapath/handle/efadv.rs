//! Creating an SRD queue pair, which only EFA's provider can do. The function is looked up at run time, so a program
//! does not depend on libefa.

use crate::device::{Context, Features};
use crate::sys;
use crate::util::find_loaded;

/// `struct efadv_qp_init_attr`. All zeros ask for SRD with no options, and any version of libefa takes that.
type QpInitAttr = [u64; 2];

type CreateQp = unsafe extern "C" fn(
    *mut sys::ibv_context,
    *mut sys::ibv_qp_init_attr_ex,
    *mut QpInitAttr,
    u32,
) -> *mut sys::ibv_qp;

/// Creates a queue pair that has every `ibv_wr_*` operation of the device's SRD, or gives null and sets `errno`.
///
/// # Safety
/// What `attr` points to is alive, and is of `context`.
pub(super) unsafe fn create_qp(
    context: &Context,
    attr: &mut sys::ibv_qp_init_attr_ex,
) -> Result<*mut sys::ibv_qp, i32> {
    let when = |needed: Features, flags: u32| if context.capabilities().has(needed) { flags } else { 0 };
    let operations = when(Features::SCALABLE, sys::IBV_QP_EX_WITH_SEND | sys::IBV_QP_EX_WITH_SEND_WITH_IMM)
        | when(Features::SCALABLE_READ, sys::IBV_QP_EX_WITH_RDMA_READ)
        | when(Features::SCALABLE_WRITE, sys::IBV_QP_EX_WITH_RDMA_WRITE | sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM);
    attr.comp_mask |= sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    attr.send_ops_flags = operations.into();
    // SAFETY: the function has this type in <infiniband/efadv.h>, and refuses a context of another provider. The rest
    // is the caller's promise.
    unsafe {
        let create: CreateQp = find_loaded(c"libefa.so.1", c"efadv_create_qp_ex").ok_or(libc::EOPNOTSUPP)?;
        Ok(create(context.as_raw(), attr, &mut [0; 2], size_of::<QpInitAttr>() as u32))
    }
}
