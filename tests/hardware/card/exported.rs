//! The functions that libibverbs exports, defined again for the stand-in's objects.

use std::cell::Cell;
use std::ffi::c_void;

use rdma_verbs::sys::{self, ibv_context, ibv_cq, ibv_mr, ibv_pd, ibv_qp, ibv_srq};

use super::{MARK, State, state, tables};

fn library_function(name: &str) -> *mut c_void {
    let function =
        unsafe { libc::dlsym(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW), name.as_ptr().cast()) };
    assert!(!function.is_null(), "libibverbs lacks {name}");
    function
}

macro_rules! forward {
    ($name:ident($($arg:ident: $type:ty),*) -> $result:ty) => {{
        type Function = unsafe extern "C" fn($($type),*) -> $result;
        std::mem::transmute::<*mut c_void, Function>(library_function(concat!(stringify!($name), "\0")))($($arg),*)
    }};
}

macro_rules! exported {
    ($(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty, on $context:expr, |$state:pat_param| $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($arg: $type),*) -> $result {
            unsafe {
                let context: *mut ibv_context = $context;
                if (*context).cmd_fd != MARK {
                    return forward!($name($($arg: $type),*) -> $result);
                }
                let $state: &mut State = &mut state(context);
                $body
            }
        }
    )*};
}

exported! {
    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd, on context, |s| {
        s.create(0, "pd", &[], ibv_pd { context, handle: 0 })
    };
    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> i32, on (*pd).context, |s| s.destroy("dealloc_pd", pd);

    fn ibv_reg_mr_iova2(pd: *mut ibv_pd, addr: *mut c_void, len: usize, iova: u64, access: u32) -> *mut ibv_mr, on (*pd).context, |s| {
        assert_eq!(addr as u64, iova);
        let refusal = s.call("reg_mr", format_args!("len={len:#x} access={access:#x}"));
        tables::region(s, refusal, pd, len, 0)
    };
    fn ibv_reg_dmabuf_mr(pd: *mut ibv_pd, offset: u64, len: usize, iova: u64, fd: i32, access: i32) -> *mut ibv_mr, on (*pd).context, |s| {
        let refusal = s.call("reg_dmabuf_mr", format_args!("offset={offset} len={len} iova={iova} fd={fd} access={access:#x}"));
        tables::region(s, refusal, pd, len, 0)
    };
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> i32, on (*mr).context, |s| s.destroy("dereg_mr", mr);

    fn ibv_create_cq(context: *mut ibv_context, cqe: i32, user: *mut c_void, channel: *mut c_void, vector: i32) -> *mut ibv_cq, on context, |s| {
        s.create(0, "cq", &[], ibv_cq { context, cqe, ..Default::default() })
    };
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> i32, on (*cq).context, |s| s.destroy("destroy_cq", cq);

    fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut c_void) -> *mut ibv_srq, on (*pd).context, |s| {
        s.create(0, "srq", &[pd.addr()], ibv_srq { context: (*pd).context, pd, ..Default::default() })
    };
    fn ibv_destroy_srq(srq: *mut ibv_srq) -> i32, on (*srq).context, |s| s.destroy("destroy_srq", srq);

    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut sys::ibv_qp_init_attr) -> *mut ibv_qp, on (*pd).context, |s| {
        let sys::ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. } = *attr;
        let mut ex = sys::ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, qp_type, pd, ..Default::default() };
        let qp = tables::queue_pair(s, (*pd).context, &mut ex);
        (*attr).cap = ex.cap;
        qp
    };
    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut sys::ibv_qp_attr, mask: i32) -> i32, on (*qp).context, |s| {
        let refusal = s.call("modify_qp", format_args!("state={} mask={mask:#x}", (*attr).qp_state));
        if refusal == 0 && mask as u32 & sys::IBV_QP_STATE != 0 {
            (*qp).state = (*attr).qp_state;
            match (*qp).state {
                sys::IBV_QPS_RESET => s.clean_up_after(&*qp),
                sys::IBV_QPS_ERR if !(*qp).srq.is_null() && !s.withholds_last_request => {
                    s.last_requests.push_back((qp.addr(), s.last_receive.take()));
                }
                _ => {}
            }
        }
        refusal
    };
    fn ibv_query_qp(qp: *mut ibv_qp, attr: *mut sys::ibv_qp_attr, mask: i32, init: *mut sys::ibv_qp_init_attr) -> i32, on (*qp).context, |s| {
        ((*attr).qp_state, (*attr).max_rd_atomic) = (s.qp_state.unwrap_or((*qp).state), 16);
        (*init).cap = s.capacities.get(&qp.addr()).copied().unwrap_or_default();
        if s.queryable.is_some_and(|allowed| mask as u32 & !allowed != 0) { libc::EOPNOTSUPP } else { 0 }
    };
    fn ibv_destroy_qp(qp: *mut ibv_qp) -> i32, on (*qp).context, |s| {
        let errno = s.destroy("destroy_qp", qp);
        if errno == 0 {
            s.clean_up_after(&*qp);
        }
        errno
    };
    fn ibv_query_qp_data_in_order(qp: *mut ibv_qp, opcode: u32, flags: u32) -> i32, on (*qp).context, |s| {
        s.call("data_in_order", format_args!("opcode={opcode} flags={flags}"));
        (opcode == sys::IBV_WR_RDMA_WRITE).into()
    };

    fn _ibv_query_gid_table(context: *mut ibv_context, table: *mut sys::ibv_gid_entry, room: usize, flags: u32, size: usize) -> isize, on context, |_| {
        (*table).gid.raw = std::net::Ipv4Addr::new(192, 0, 2, 1).to_ipv6_mapped().octets();
        ((*table).port_num, (*table).gid_type) = (1, sys::IBV_GID_TYPE_ROCE_V2);
        1
    };
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut sys::ibv_async_event) -> i32, on context, |s| {
        if let Some((qp, entry)) = s.last_requests.pop_front() {
            let qp = qp as *mut ibv_qp;
            s.entries.entry((*qp).recv_cq.addr()).or_default().extend(entry);
            ((*event).event_type, (*event).element.qp) = (sys::IBV_EVENT_QP_LAST_WQE_REACHED, qp);
            return 0;
        }
        let Some(kind) = s.events.pop_front() else {
            *libc::__errno_location() = libc::EAGAIN;
            return -1;
        };
        (*event).event_type = kind;
        0
    };
}

#[cfg(rdma_core_has = "ibv_query_port_speed")]
exported! {
    fn ibv_query_port_speed(context: *mut ibv_context, port: u32, speed: *mut u64) -> i32, on context, |s| {
        *speed = s.speeds.1.unwrap_or(7);
        if s.speeds.1.is_some() { 0 } else { libc::EOPNOTSUPP }
    };
}

#[cfg(rdma_core_has = "ibv_dm_export_dmabuf_fd")]
exported! {
    fn ibv_dm_export_dmabuf_fd(dm: *mut sys::ibv_dm) -> i32, on (*dm).context, |s| {
        if s.refusal("export_dm") == 0 { libc::eventfd(77, libc::EFD_CLOEXEC) } else { -1 }
    };
}

thread_local! {
    /// The fork status of a kernel that does not copy pinned pages, while this thread pretends to have one.
    pub static OLD_KERNEL: Cell<Option<u32>> = const { Cell::new(None) };
}

#[unsafe(no_mangle)]
extern "C" fn ibv_is_fork_initialized() -> u32 {
    OLD_KERNEL.get().unwrap_or_else(|| unsafe { forward!(ibv_is_fork_initialized() -> u32) })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_fork_init() -> i32 {
    if OLD_KERNEL.get().is_none() {
        return unsafe { forward!(ibv_fork_init() -> i32) };
    }
    OLD_KERNEL.set(Some(sys::IBV_FORK_ENABLED));
    0
}
