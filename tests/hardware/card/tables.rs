//! The functions that the header's inline ones reach through a context's tables.

use std::ffi::c_void;
use std::ptr::null_mut;

use rdma_verbs::sys::{self, ibv_context, ibv_cq, ibv_cq_ex, ibv_dm, ibv_mr, ibv_pd, ibv_qp, ibv_srq};

use super::{MARK, MELLANOX, Posted, State, UNREADABLE, state};

pub fn attributes() -> sys::ibv_device_attr_ex {
    let mut ex = sys::ibv_device_attr_ex::default();
    let attr = &mut ex.orig_attr;
    (attr.vendor_id, attr.phys_port_cnt, attr.max_mr_size) = (MELLANOX, 1, u64::MAX);
    (attr.max_qp_wr, attr.max_cqe, attr.max_srq, attr.max_srq_wr) = (1024, 4096, 16, 1024);
    (attr.max_sge, attr.max_sge_rd, attr.max_srq_sge) = (8, 8, 8);
    (attr.max_qp_rd_atom, attr.max_qp_init_rd_atom, attr.atomic_cap) = (16, 16, sys::IBV_ATOMIC_HCA);
    attr.device_cap_flags = sys::IBV_DEVICE_MANAGED_FLOW_STEERING | sys::IBV_DEVICE_SRQ_RESIZE;
    (ex.completion_timestamp_mask, ex.hca_core_clock) = ((1 << 48) - 1, 156_250);
    ex.max_dm_size = 4096;
    (ex.packet_pacing_caps.qp_rate_limit_min, ex.packet_pacing_caps.qp_rate_limit_max) = (10, 100_000_000);
    ex
}

/// Makes a C function out of a body that has the device's state.
macro_rules! op {
    (($($arg:ident: $type:ty),*) $(-> $result:ty)?, on $context:expr, |$state:pat_param| $body:expr) => {{
        #[allow(unused_unsafe)]
        unsafe extern "C" fn op($($arg: $type),*) $(-> $result)? {
            unsafe {
                let $state: &mut State = &mut state($context);
                $body
            }
        }
        Some(op)
    }};
}

pub fn verbs() -> sys::verbs_context {
    let mut verbs = sys::verbs_context { sz: size_of::<sys::verbs_context>(), ..Default::default() };
    let context = &mut verbs.context;
    (context.cmd_fd, context.num_comp_vectors, context.abi_compat) = (MARK, 1, usize::MAX as *mut c_void);
    for fill in [device, memory, completions, queues, steering] {
        fill(&mut verbs);
    }
    verbs
}

fn device(verbs: &mut sys::verbs_context) {
    type Input = *const sys::ibv_query_device_ex_input;
    verbs.query_device_ex = op!((context: *mut ibv_context, _input: Input, attr: *mut sys::ibv_device_attr_ex, _size: usize) -> i32, on context, |s| {
        *attr = s.attr;
        0
    });
    verbs.query_port = op!((context: *mut ibv_context, _port: u8, attr: *mut sys::ibv_port_attr, _size: usize) -> i32, on context, |s| {
        let attr = &mut *attr;
        (attr.state, attr.active_mtu, attr.link_layer) = (sys::IBV_PORT_ACTIVE, sys::IBV_MTU_4096, s.link_layer);
        (attr.gid_tbl_len, attr.pkey_tbl_len, attr.max_msg_sz) = (1, 1, 1 << 30);
        (attr.active_width, attr.active_speed) = (2, s.speeds.0.min(128) as u8);
        #[cfg(rdma_core_has = "active_speed_ex")]
        {
            attr.active_speed_ex = if s.speeds.0 > 128 { s.speeds.0 } else { 0 };
        }
        0
    });
    verbs.query_rt_values = op!((context: *mut ibv_context, values: *mut sys::ibv_values_ex) -> i32, on context, |s| {
        (*values).raw_clock.tv_nsec = s.now as _;
        s.call("query_rt_values", format_args!("mask={}", (*values).comp_mask))
    });
    verbs.alloc_td = op!((context: *mut ibv_context, _attr: *mut sys::ibv_td_init_attr) -> *mut sys::ibv_td, on context, |s| {
        s.create(0, "td", &[], sys::ibv_td { context })
    });
    verbs.dealloc_td = op!((td: *mut sys::ibv_td) -> i32, on (*td).context, |s| s.destroy("dealloc_td", td));
    verbs.alloc_parent_domain = op!((context: *mut ibv_context, attr: *mut sys::ibv_parent_domain_init_attr) -> *mut ibv_pd, on context, |s| {
        let refusal = s.refusal("alloc_parent_domain");
        s.create(refusal, "parent", &[(*attr).pd.addr(), (*attr).td.addr()], ibv_pd { context, handle: 0 })
    });
}

pub unsafe fn region(s: &mut State, refusal: i32, pd: *mut ibv_pd, length: usize, parent: usize) -> *mut ibv_mr {
    let (context, lkey, rkey) = (unsafe { (*pd).context }, s.number(), s.number());
    s.create(refusal, "mr", &[pd.addr(), parent], ibv_mr { context, pd, length, lkey, rkey, ..Default::default() })
}

fn memory(verbs: &mut sys::verbs_context) {
    let ops = &mut verbs.context.ops;
    ops.alloc_mw = op!((pd: *mut ibv_pd, type_: u32) -> *mut sys::ibv_mw, on (*pd).context, |s| {
        s.create(0, "mw", &[pd.addr()], sys::ibv_mw { context: (*pd).context, pd, type_, ..Default::default() })
    });
    ops.bind_mw = op!((qp: *mut ibv_qp, _mw: *mut sys::ibv_mw, _bind: *mut sys::ibv_mw_bind) -> i32, on (*qp).context, |s| {
        s.call("bind_mw", "")
    });
    ops.dealloc_mw = op!((mw: *mut sys::ibv_mw) -> i32, on (*mw).context, |s| s.destroy("dealloc_mw", mw));
    verbs.alloc_dm = op!((context: *mut ibv_context, attr: *mut sys::ibv_alloc_dm_attr) -> *mut ibv_dm, on context, |s| {
        let mut dm = ibv_dm { context, ..Default::default() };
        dm.memcpy_to_dm = op!((dm: *mut ibv_dm, at: u64, from: *const c_void, len: usize) -> i32, on (*dm).context, |s| {
            assert_eq!((from.addr() | at as usize | len) % 4, 0);
            s.device_memory[at as usize..][..len].as_mut_ptr().copy_from(from.cast(), len);
            0
        });
        dm.memcpy_from_dm = op!((to: *mut c_void, dm: *mut ibv_dm, at: u64, len: usize) -> i32, on (*dm).context, |s| {
            assert_eq!((to.addr() | at as usize | len) % 4, 0);
            s.device_memory[at as usize..][..len].as_ptr().copy_to(to.cast(), len);
            0
        });
        s.device_memory = vec![0; (*attr).length];
        let refusal = s.refusal("alloc_dm");
        s.create(refusal, "dm", &[], dm)
    });
    verbs.free_dm = op!((dm: *mut ibv_dm) -> i32, on (*dm).context, |s| s.destroy("free_dm", dm));
    verbs.reg_dm_mr = op!((pd: *mut ibv_pd, dm: *mut ibv_dm, at: u64, len: usize, access: u32) -> *mut ibv_mr, on (*pd).context, |s| {
        let refusal = s.call("reg_dm_mr", format_args!("offset={at} len={len} access={access:#x}"));
        region(s, refusal, pd, len, dm.addr())
    });
}

/// Moves an extended queue on to its next entry.
unsafe fn advance(s: &mut State, cq: *mut ibv_cq_ex) -> i32 {
    let Some(entry) = s.entries.entry(cq.addr()).or_default().pop_front() else { return libc::ENOENT };
    unsafe { ((*cq).wr_id, (*cq).status) = (entry.wc.wr_id, entry.wc.status) };
    s.current = Some(entry);
    0
}

fn completions(verbs: &mut sys::verbs_context) {
    verbs.context.ops.poll_cq = op!((cq: *mut ibv_cq, room: i32, wcs: *mut sys::ibv_wc) -> i32, on (*cq).context, |s| {
        if s.refusals.remove("poll_cq").is_some() {
            return -2;
        }
        let entries = s.entries.entry(cq.addr()).or_default();
        let count = entries.iter().take(room as usize).take_while(|entry| entry.wc.status != UNREADABLE).count();
        if count == 0 && entries.pop_front().is_some() {
            return -libc::EINVAL;
        }
        entries.drain(..count).enumerate().for_each(|(at, entry)| wcs.add(at).write(entry.wc));
        count as i32
    });
    verbs.create_cq_ex = op!((context: *mut ibv_context, attr: *mut sys::ibv_cq_init_attr_ex) -> *mut ibv_cq_ex, on context, |s| {
        let refusal = s.call("create_cq_ex", format_args!("flags={:#x}", (*attr).wc_flags));
        s.create(refusal, "cq", &[], extended_cq(context))
    });
}

fn extended_cq(context: *mut ibv_context) -> ibv_cq_ex {
    let mut cq = ibv_cq_ex { context, ..Default::default() };
    cq.start_poll = op!((cq: *mut ibv_cq_ex, _attr: *mut sys::ibv_poll_cq_attr) -> i32, on (*cq).context, |s| {
        s.violations.extend(s.current.map(|_| "start_poll within a batch".into()));
        match s.call("poll", "start") {
            0 => advance(s, cq),
            errno => errno,
        }
    });
    cq.next_poll = op!((cq: *mut ibv_cq_ex) -> i32, on (*cq).context, |s| {
        s.violations.extend(s.current.is_none().then(|| "next_poll outside a batch".into()));
        s.call("poll", "next");
        advance(s, cq)
    });
    cq.end_poll = op!((cq: *mut ibv_cq_ex), on (*cq).context, |s| {
        s.violations.extend(s.current.take().is_none().then(|| "end_poll outside a batch".into()));
        s.call("poll", "end");
    });
    macro_rules! readers {
        ($($name:ident: $type:ty = $($field:ident).+;)*) => {$(
            cq.$name = op!((cq: *mut ibv_cq_ex) -> $type, on (*cq).context, |s| s.current.unwrap().$($field).+ as $type);
        )*};
    }
    readers! {
        read_opcode: u32 = wc.opcode;
        read_vendor_err: u32 = wc.vendor_err;
        read_byte_len: u32 = wc.byte_len;
        read_imm_data: u32 = wc.__bindgen_anon_1.imm_data;
        read_qp_num: u32 = wc.qp_num;
        read_src_qp: u32 = wc.src_qp;
        read_wc_flags: u32 = wc.wc_flags;
        read_slid: u32 = wc.slid;
        read_sl: u8 = wc.sl;
        read_dlid_path_bits: u8 = wc.dlid_path_bits;
        read_completion_ts: u64 = ticks;
        read_completion_wallclock_ns: u64 = wall_clock;
        read_cvlan: u16 = vlan;
        read_flow_tag: u32 = tag;
    }
    cq
}

unsafe fn segments(sges: *mut sys::ibv_sge, count: i32) -> Vec<(u64, u32, u32)> {
    (0..count as usize).map(|at| unsafe { *sges.add(at) }).map(|sge| (sge.addr, sge.length, sge.lkey)).collect()
}

/// Takes a list of requests, as far as `bad_post` lets it.
macro_rules! post {
    ($s:ident, $qp_num:expr, $list:ident, $bad:ident, |$wr:ident| $copy:expr) => {{
        let (fault, mut at, mut taken) = ($s.bad_post.take(), $list, 0);
        while let Some($wr) = at.as_ref() {
            let fault = fault.filter(|fault| fault.after == taken);
            if let Some(fault) = fault.filter(|fault| fault.sets_bad_wr) {
                *$bad = at;
                return fault.code;
            }
            let (sges, first) =
                (segments($wr.sg_list, $wr.num_sge), segments($wr.sg_list, (!$wr.sg_list.is_null()).into()).pop());
            $s.posted.push_back(Posted { wr: $copy, sges, first, qp_num: $qp_num });
            if let Some(fault) = fault {
                return fault.code;
            }
            (at, taken) = ($wr.next, taken + 1);
        }
        0
    }};
}

pub fn queue_pair(s: &mut State, context: *mut ibv_context, attr: &mut sys::ibv_qp_init_attr_ex) -> *mut ibv_qp {
    let sys::ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, qp_type, pd, create_flags, .. } = *attr;
    let domain = s.live.get(&pd.addr()).map_or("nothing", |(kind, _)| kind);
    let flags = if attr.comp_mask & sys::IBV_QP_INIT_ATTR_CREATE_FLAGS == 0 { 0 } else { create_flags };
    let refusal =
        s.call("create_qp", format_args!("type={qp_type} in={domain} receives={} flags={flags:#x}", cap.max_recv_wr));
    if let Some(errno) = s.grant.map(|grant| grant(qp_type, &mut attr.cap)).filter(|&errno| errno != 0) {
        unsafe { *libc::__errno_location() = errno };
        return null_mut();
    }
    let qp = ibv_qp { context, pd, send_cq, recv_cq, srq, qp_type, qp_num: s.number(), ..Default::default() };
    let qp = s.create(refusal, "qp", &[pd.addr(), send_cq.addr(), recv_cq.addr(), srq.addr()], qp);
    s.capacities.insert(qp.addr(), attr.cap);
    qp
}

fn queues(verbs: &mut sys::verbs_context) {
    type Send = *mut sys::ibv_send_wr;
    type Recv = *mut sys::ibv_recv_wr;
    let ops = &mut verbs.context.ops;
    ops.post_send = op!((qp: *mut ibv_qp, list: Send, bad: *mut Send) -> i32, on (*qp).context, |s| post!(s, (*qp).qp_num, list, bad, |wr| *wr));
    ops.post_recv = op!((qp: *mut ibv_qp, list: Recv, bad: *mut Recv) -> i32, on (*qp).context, |s| {
        post!(s, (*qp).qp_num, list, bad, |wr| sys::ibv_send_wr { wr_id: wr.wr_id, ..Default::default() })
    });
    ops.post_srq_recv = op!((srq: *mut ibv_srq, list: Recv, bad: *mut Recv) -> i32, on (*srq).context, |s| {
        post!(s, 0, list, bad, |wr| sys::ibv_send_wr { wr_id: wr.wr_id, ..Default::default() })
    });
    verbs.create_qp_ex = op!((context: *mut ibv_context, attr: *mut sys::ibv_qp_init_attr_ex) -> *mut ibv_qp, on context, |s| {
        // It has no `ibv_wr_*`, which rxe has.
        if (*attr).comp_mask & sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0 {
            *libc::__errno_location() = libc::EOPNOTSUPP;
            return null_mut();
        }
        queue_pair(s, context, &mut *attr)
    });
    verbs.modify_qp_rate_limit = op!((qp: *mut ibv_qp, attr: *mut sys::ibv_qp_rate_limit_attr) -> i32, on (*qp).context, |s| {
        let sys::ibv_qp_rate_limit_attr { rate_limit, max_burst_sz, typical_pkt_sz, .. } = *attr;
        s.call("rate_limit", format_args!("rate={rate_limit} burst={max_burst_sz} packet={typical_pkt_sz}"))
    });
}

fn steering(verbs: &mut sys::verbs_context) {
    type Counters = *mut sys::ibv_counters;
    verbs.ibv_create_flow = op!((qp: *mut ibv_qp, attr: *mut sys::ibv_flow_attr) -> *mut sys::ibv_flow, on (*qp).context, |s| {
        s.flow = std::slice::from_raw_parts(attr.cast(), (*attr).size.into()).to_vec();
        let first = attr.add(1).cast::<sys::ibv_flow_spec_counter_action>();
        let counted = (*attr).num_of_specs > 0 && (*first).type_ == sys::IBV_FLOW_SPEC_ACTION_COUNT;
        let parents = [qp.addr(), if counted { (*first).counters.addr() } else { 0 }];
        s.create(0, "flow", &parents, sys::ibv_flow { context: (*qp).context, ..Default::default() })
    });
    verbs.ibv_destroy_flow =
        op!((flow: *mut sys::ibv_flow) -> i32, on (*flow).context, |s| s.destroy("destroy_flow", flow));
    verbs.create_counters = op!((context: *mut ibv_context, _attr: *mut sys::ibv_counters_init_attr) -> Counters, on context, |s| {
        s.create(0, "counters", &[], sys::ibv_counters { context })
    });
    verbs.destroy_counters =
        op!((counters: Counters) -> i32, on (*counters).context, |s| s.destroy("destroy_counters", counters));
    verbs.attach_counters_point_flow = op!((counters: Counters, attr: *mut sys::ibv_counter_attach_attr, flow: *mut sys::ibv_flow) -> i32, on (*counters).context, |s| {
        s.call("attach_counters", format_args!("what={} index={} flow={}", (*attr).counter_desc, (*attr).index, flow.addr()))
    });
    verbs.read_counters = op!((counters: Counters, values: *mut u64, count: u32, _flags: u32) -> i32, on (*counters).context, |_| {
        (0..count as usize).for_each(|at| values.add(at).write([3, 4500][at]));
        0
    });
}
