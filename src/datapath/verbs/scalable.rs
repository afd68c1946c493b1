//! Writing a batch down on SRD, and posting it. Only `ibv_wr_*` takes a READ or a WRITE there.

use std::ops::Range;
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use super::qp::failure;
use super::send::{ProviderSq, WorkRequest, kinds};
use crate::completion::Op;
use crate::ledger::PostFailure;
use crate::request::{Header, Route, SgList};
use crate::sys::{self, ibv_qp_ex, ibv_sge};

/// The most segments of a SEND on SRD. The card's work queue entry has room for no more.
pub(crate) const SCALABLE_SEGMENTS: usize = 2;

/// A bit of a request's opcode.
const INLINE: u32 = 1 << 31;

impl WorkRequest {
    /// Writes an SRD request down. The provider never reads it, and C's structure has no room for both a destination
    /// and remote memory. So the address of the destination goes where an atomic has an operand.
    #[inline(always)]
    pub(in crate::datapath) fn describe_scalable(&mut self, id: u64, header: &Header, list: &SgList) {
        let (wr, Header { op, opcode, flags, word, remote, route, .. }) = (&mut self.0, *header);
        (wr.wr_id, wr.sg_list, wr.num_sge) = (id, list.sges.cast_mut(), list.count as i32);
        wr.opcode = opcode | if flags & sys::IBV_SEND_INLINE == 0 { 0 } else { INLINE };
        wr.wr.atomic.compare_add = std::ptr::from_ref(route).expose_provenance() as u64;
        if op != Op::Send {
            (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = (remote.addr, remote.rkey);
        }
        if matches!(opcode, sys::IBV_WR_SEND_WITH_IMM | sys::IBV_WR_RDMA_WRITE_WITH_IMM) {
            wr.__bindgen_anon_1.imm_data = word;
        }
    }

    /// Undoes [`describe_scalable`](Self::describe_scalable), as far as a device needs it. A `plain_opcode` is that of
    /// a request which is known to have one segment that is not inline.
    ///
    /// # Safety
    /// That is so, and the request's destination is borrowed for `'a`.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn read_scalable<'a>(&self, plain_opcode: Option<u32>) -> (u64, Header<'a>, SgList) {
        let (opcode, count) = plain_opcode.map_or((self.0.opcode, self.0.num_sge as u32), |opcode| (opcode, 1));
        let mut header: Header<'a> = Header::new(Op::Send, opcode & !INLINE, None);
        header.flags |= if opcode & INLINE == 0 { 0 } else { sys::IBV_SEND_INLINE };
        // SAFETY: the caller's promise. The unions hold plain numbers, and began as zeros.
        unsafe {
            let to = &self.0.wr.atomic;
            (header.remote.addr, header.remote.rkey, header.word) =
                (to.remote_addr, to.rkey, self.0.__bindgen_anon_1.imm_data);
            header.route = &*with_exposed_provenance(to.compare_add as usize);
        }
        (self.0.wr_id, header, SgList { sges: self.0.sg_list, count, ..SgList::EMPTY })
    }
}

impl ProviderSq {
    /// As [`post_batch`](Self::post_batch), on SRD.
    ///
    /// # Safety
    /// As there, and the requests have been [described](WorkRequest::describe_scalable) for this SRD queue pair.
    /// Their destinations are still borrowed.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_scalable_batch(
        &self,
        Range { start, end }: Range<*mut WorkRequest>,
        kinds: u32,
    ) -> Result<(), (PostFailure, *mut WorkRequest)> {
        let build = match kinds {
            kinds::WRITE => build_batch::<{ kinds::WRITE }>,
            kinds::SEND => build_batch::<{ kinds::SEND }>,
            kinds::READ => build_batch::<{ kinds::READ }>,
            _ => build_batch::<{ kinds::OTHER }>,
        };
        // SAFETY: the caller's promise, and as in `ProviderSq::build`.
        let code = unsafe { build(self.qp.ex, start, end) };
        // The provider rolls all of a failed batch back.
        if code == 0 { Ok(()) } else { Err((failure(code, "ibv_wr_complete", false), start)) }
    }
}

/// Posts the requests from `request` up to before `end`, and returns the code of `ibv_wr_complete`.
///
/// # Safety
/// As for [`ProviderSq::post_scalable_batch`], and the requests are of these [`kinds`].
#[inline(never)]
unsafe fn build_batch<const KINDS: u32>(
    ex: *mut ibv_qp_ex,
    mut request: *const WorkRequest,
    end: *const WorkRequest,
) -> i32 {
    let plain_opcode = (KINDS != kinds::OTHER).then_some(KINDS.ilog2());
    // SAFETY: the caller's promise.
    unsafe {
        (*ex).wr_start.unwrap_unchecked()(ex);
        (*ex).wr_flags = sys::IBV_SEND_SIGNALED;
        loop {
            // Reading the request again for each call costs less than saving its parts across the call before.
            let read = || (*request).read_scalable(plain_opcode);
            let (id, Header { opcode, word, remote, .. }, _) = read();
            (*ex).wr_id = id;
            match opcode {
                sys::IBV_WR_SEND => (*ex).wr_send.unwrap_unchecked()(ex),
                sys::IBV_WR_SEND_WITH_IMM => (*ex).wr_send_imm.unwrap_unchecked()(ex, word),
                sys::IBV_WR_RDMA_READ => (*ex).wr_rdma_read.unwrap_unchecked()(ex, remote.rkey, remote.addr),
                sys::IBV_WR_RDMA_WRITE => (*ex).wr_rdma_write.unwrap_unchecked()(ex, remote.rkey, remote.addr),
                _ => (*ex).wr_rdma_write_imm.unwrap_unchecked()(ex, remote.rkey, remote.addr, word),
            }
            let Route { ah, qp_num, qkey, .. } = *read().1.route;
            (*ex).wr_set_ud_addr.unwrap_unchecked()(ex, with_exposed_provenance_mut(ah), qp_num, qkey);
            let (_, Header { flags, .. }, list) = read();
            let sges = std::slice::from_raw_parts(list.sges, list.count as usize);
            if flags & sys::IBV_SEND_INLINE != 0 {
                let mut parts = [sys::ibv_data_buf::default(); SCALABLE_SEGMENTS];
                for (part, sge) in parts.iter_mut().zip(sges) {
                    (part.addr, part.length) = (with_exposed_provenance_mut(sge.addr as usize), sge.length as usize);
                }
                (*ex).wr_set_inline_data_list.unwrap_unchecked()(ex, sges.len().min(parts.len()), parts.as_ptr());
            } else if let [ibv_sge { addr, length, lkey }] = *sges {
                (*ex).wr_set_sge.unwrap_unchecked()(ex, lkey, addr, length);
            } else {
                (*ex).wr_set_sge_list.unwrap_unchecked()(ex, sges.len(), sges.as_ptr());
            }
            request = request.add(1);
            if request == end {
                return (*ex).wr_complete.unwrap_unchecked()(ex);
            }
        }
    }
}
