//! Posting a batch on SRD, where only `ibv_wr_*` takes a READ or a WRITE.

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
    let is_plain = KINDS != kinds::OTHER;
    // SAFETY: the caller's promise. Each union is read as it has been written.
    unsafe {
        (*ex).wr_start.unwrap_unchecked()(ex);
        (*ex).wr_flags = sys::IBV_SEND_SIGNALED;
        loop {
            let wr = &raw const (*request).0;
            let (to, word) = (&raw const (*wr).wr.atomic, &raw const (*wr).__bindgen_anon_1.imm_data);
            let opcode = if is_plain { KINDS.ilog2() } else { (*wr).opcode };
            (*ex).wr_id = (*wr).wr_id;
            match opcode & !INLINE {
                sys::IBV_WR_SEND => (*ex).wr_send.unwrap_unchecked()(ex),
                sys::IBV_WR_SEND_WITH_IMM => (*ex).wr_send_imm.unwrap_unchecked()(ex, *word),
                sys::IBV_WR_RDMA_READ => (*ex).wr_rdma_read.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr),
                sys::IBV_WR_RDMA_WRITE => (*ex).wr_rdma_write.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr),
                _ => (*ex).wr_rdma_write_imm.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr, *word),
            }
            let Route { ah, qp_num, qkey, .. } = *with_exposed_provenance((*to).compare_add as usize);
            (*ex).wr_set_ud_addr.unwrap_unchecked()(ex, with_exposed_provenance_mut(ah), qp_num, qkey);
            let sges = std::slice::from_raw_parts((*wr).sg_list, if is_plain { 1 } else { (*wr).num_sge as usize });
            if opcode & INLINE != 0 {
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
