//! The functions that the crate needs of EFA's provider beyond verbs. They are looked up at run time, so a program does
//! not depend on libefa.

use std::ffi::CStr;

use crate::datapath::direct::efa::{Cq, CqLayout, QpLayout};
use crate::device::{Context, Features, Owner};
use crate::sys;
use crate::util::{check, find_loaded};

const LIBRARY: &CStr = c"libefa.so.1";

/// A function that describes an object in a struct, and is told the struct's size.
type Query<T, A> = unsafe extern "C" fn(*mut T, *mut A, u32) -> i32;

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
        let create: CreateQp = find_loaded(LIBRARY, c"efadv_create_qp_ex").ok_or(libc::EOPNOTSUPP)?;
        Ok(create(context.as_raw(), attr, &mut [0; 2], size_of::<QpInitAttr>() as u32))
    }
}

/// The number by which the device knows an address handle.
pub(crate) fn ah_number<P: Clone>(ah: &Owner<sys::ibv_ah, P>) -> Result<u16, i32> {
    /// `struct efadv_ah_attr`.
    #[repr(C)]
    #[derive(Default)]
    struct Attr(u64, u16, [u8; 6]);
    let mut attr = Attr::default();
    // SAFETY: the function has this type in <infiniband/efadv.h>, and refuses a handle of another provider.
    unsafe {
        let query: Query<_, Attr> = find_loaded(LIBRARY, c"efadv_query_ah").ok_or(libc::EOPNOTSUPP)?;
        check(query(ah.as_ptr(), &mut attr, size_of::<Attr>() as u32)).map(|()| attr.1)
    }
}

/// Takes over reading a completion queue, if the direct path can run on its device.
///
/// # Safety
/// Nothing has reported to `cq` yet, and the result is used only while that lives.
pub(super) unsafe fn take_over<P: Clone>(cq: &Owner<sys::ibv_cq, P>) -> Option<Cq> {
    if !(cq.context().quirks().efa_rings && sys::barrier::IS_KNOWN && cfg!(target_endian = "little")) {
        return None;
    }
    let (raw, mut layout) = (cq.as_ptr(), CqLayout::UNKNOWN);
    // SAFETY: the function has this type in <infiniband/efadv.h>. The quirk says that the queue has one ring, and the
    // rest is the caller's promise.
    unsafe {
        let query: Query<_, CqLayout> = find_loaded(LIBRARY, c"efadv_query_cq")?;
        check(query(raw, &mut layout, size_of::<CqLayout>() as u32)).ok()?;
        Cq::new(layout, (&raw const (*raw).comp_events_completed).cast())
    }
}

pub(super) fn qp_layout<P: Clone>(qp: &Owner<sys::ibv_qp, P>) -> Option<QpLayout> {
    let mut layout = QpLayout::UNKNOWN;
    let [send, recv] = &mut layout.0;
    let size = size_of_val(send) as u32;
    // SAFETY: the function has this type in <infiniband/efadv.h>, and refuses a queue pair of another provider.
    let code = unsafe {
        let query: unsafe extern "C" fn(*mut sys::ibv_qp, *mut _, *mut _, u32) -> i32 =
            find_loaded(LIBRARY, c"efadv_query_qp_wqs")?;
        query(qp.as_ptr(), std::ptr::from_mut(send), std::ptr::from_mut(recv), size)
    };
    (code == 0).then_some(layout)
}
