//! Handing checked requests to the provider, as `ibv_send_wr`s or through `ibv_wr_*`.

use crate::completion::Op;
use crate::request::Transport;
use crate::request::admit::List;
use crate::request::request::Header;
use crate::sys;

/// The rest goes through `ibv_post_send`, which may be mixed with `ibv_wr_*`.
#[inline(always)]
pub(crate) fn fits_wr_api(header: &Header, list: &List) -> bool {
    list.count == 1 && header.opcode <= sys::IBV_WR_RDMA_READ
}

/// Fills in what the provider reads of `wr` for this request, except `next`.
///
/// # Safety
/// `wr` is writable.
#[inline(always)]
pub(crate) unsafe fn describe<T: Transport>(wr: *mut sys::ibv_send_wr, wr_id: u64, header: &Header, list: &List) {
    // SAFETY: the caller's promise.
    let wr = unsafe { &mut *wr };
    let Header { op, opcode, flags, word, remote, operands, route, .. } = *header;
    (wr.wr_id, wr.sg_list, wr.num_sge) = (wr_id, list.sges, list.count as i32);
    (wr.opcode, wr.send_flags) = (opcode, flags);
    if matches!(opcode, sys::IBV_WR_SEND_WITH_IMM | sys::IBV_WR_RDMA_WRITE_WITH_IMM | sys::IBV_WR_SEND_WITH_INV) {
        wr.__bindgen_anon_1.imm_data = word;
    }
    if T::XRC {
        wr.qp_type.xrc.remote_srqn = route.qp_num;
    }
    match op {
        Op::Send if T::DATAGRAM => {
            (wr.wr.ud.ah, wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey) = (route.ah, route.qp_num, route.qkey);
        }
        // siw looks for the key here.
        Op::Send if opcode == sys::IBV_WR_SEND_WITH_INV => wr.wr.rdma.rkey = word,
        Op::Write | Op::Read => (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (remote.addr, remote.rkey),
        Op::CompareSwap | Op::FetchAdd => {
            (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = (remote.addr, remote.rkey);
            (wr.wr.atomic.compare_add, wr.wr.atomic.swap) = (operands[0], operands[1]);
        }
        _ => {}
    }
}

/// Sets what the provider reads when the next request is [emitted](emit).
///
/// # Safety
/// `ex` is alive, and the caller is its poster.
#[inline(always)]
pub(crate) unsafe fn label(ex: *mut sys::ibv_qp_ex, wr_id: u64, header: &Header) {
    // SAFETY: the caller's promise.
    unsafe { ((*ex).wr_id, (*ex).wr_flags) = (wr_id, header.flags) };
}

/// Builds one request through `ibv_wr_*`. Fetching `ex` for each call costs no more than a copy, and spares a register.
///
/// # Safety
/// `ibv_wr_start` has been called, the request [fits](fits_wr_api), and `sge` is its segment. The queue pair was
/// created with every operation that its transport carries, so the functions are there.
#[inline(always)]
pub(crate) unsafe fn emit<T: Transport>(
    ex: impl Fn() -> *mut sys::ibv_qp_ex,
    header: &Header,
    sge: *const sys::ibv_sge,
) {
    let Header { opcode, flags, word, remote, route, .. } = *header;
    // SAFETY: the caller's promise.
    unsafe {
        match opcode {
            sys::IBV_WR_RDMA_WRITE => (*ex()).wr_rdma_write.unwrap_unchecked()(ex(), remote.rkey, remote.addr),
            sys::IBV_WR_SEND => (*ex()).wr_send.unwrap_unchecked()(ex()),
            sys::IBV_WR_RDMA_READ => (*ex()).wr_rdma_read.unwrap_unchecked()(ex(), remote.rkey, remote.addr),
            sys::IBV_WR_SEND_WITH_IMM => (*ex()).wr_send_imm.unwrap_unchecked()(ex(), word),
            _ => (*ex()).wr_rdma_write_imm.unwrap_unchecked()(ex(), remote.rkey, remote.addr, word),
        }
        if T::DATAGRAM {
            (*ex()).wr_set_ud_addr.unwrap_unchecked()(ex(), route.ah, route.qp_num, route.qkey);
        }
        let sys::ibv_sge { addr, length, lkey } = *sge;
        if flags & sys::IBV_SEND_INLINE == 0 {
            (*ex()).wr_set_sge.unwrap_unchecked()(ex(), lkey, addr, length);
        } else {
            let data = std::ptr::with_exposed_provenance_mut(addr as usize);
            (*ex()).wr_set_inline_data.unwrap_unchecked()(ex(), data, length as usize);
        }
    }
}

/// Posts the requests from `wr` up to before `end` through `ibv_wr_*`, and returns the code of `ibv_wr_complete`.
///
/// # Safety
/// The caller is the poster of `ex`. There is at least one request, and each has this opcode and one segment that is
/// not inline. Those without flags have one `wr_id`.
#[inline(never)]
pub(crate) unsafe fn emit_list<const OPCODE: u32>(
    ex: *mut sys::ibv_qp_ex,
    mut wr: *const sys::ibv_send_wr,
    end: *const sys::ibv_send_wr,
) -> i32 {
    // SAFETY: the caller's promise, and as in `emit`.
    unsafe {
        (*ex).wr_start.unwrap_unchecked()(ex);
        while wr != end {
            let flags = (*wr).send_flags;
            ((*ex).wr_id, (*ex).wr_flags) = ((*wr).wr_id, flags);
            if flags != 0 {
                wr = emit_listed::<OPCODE>(ex, wr);
                continue;
            }
            // The provider only reads the label, so it serves a whole run.
            while wr != end && (*wr).send_flags == 0 {
                wr = emit_listed::<OPCODE>(ex, wr);
            }
        }
        (*ex).wr_complete.unwrap_unchecked()(ex)
    }
}

/// Builds one request of a list, and returns the next.
///
/// # Safety
/// As for [`emit_list`], which has labelled it.
#[inline(always)]
unsafe fn emit_listed<const OPCODE: u32>(
    ex: *mut sys::ibv_qp_ex,
    wr: *const sys::ibv_send_wr,
) -> *const sys::ibv_send_wr {
    // SAFETY: the caller's promise.
    unsafe {
        let to = &raw const (*wr).wr.rdma;
        match OPCODE {
            sys::IBV_WR_RDMA_WRITE => (*ex).wr_rdma_write.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr),
            sys::IBV_WR_RDMA_READ => (*ex).wr_rdma_read.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr),
            _ => (*ex).wr_send.unwrap_unchecked()(ex),
        }
        let sys::ibv_sge { addr, length, lkey } = *(*wr).sg_list;
        (*ex).wr_set_sge.unwrap_unchecked()(ex, lkey, addr, length);
        wr.add(1)
    }
}
