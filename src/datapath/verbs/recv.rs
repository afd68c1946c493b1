//! Posting receives through the provider.

use std::ops::Range;
use std::ptr::null_mut;

use super::qp::{ProviderQp, failure};
use crate::datapath::handle::{QpHandle, SrqHandle};
use crate::ledger::{Listed, PostFailure};
use crate::request::SgList;
use crate::sys::{self, ibv_recv_wr, ibv_sge};

/// A checked receive of a batch, written down so that the provider can read it in place.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(in crate::datapath) struct ReceiveRequest(ibv_recv_wr);

impl ReceiveRequest {
    /// `len` requests of one segment, each of which leads to the next.
    pub(in crate::datapath) fn list(len: usize) -> Vec<Self> {
        let mut list = vec![Self(ibv_recv_wr { num_sge: 1, ..Default::default() }); len];
        let first = list.as_mut_ptr();
        (1..len).for_each(|at| list[at - 1].0.next = first.wrapping_add(at).cast());
        list
    }

    #[inline(always)]
    pub(in crate::datapath) fn describe(&mut self, id: u64, list: &SgList) {
        (self.0.wr_id, self.0.sg_list) = (id, list.sges.cast_mut());
    }

    /// The `wr_id`, and the segments with their number.
    #[inline(always)]
    pub(in crate::datapath) fn read(&self) -> (u64, *const ibv_sge, usize) {
        (self.0.wr_id, self.0.sg_list, 1)
    }
}

impl Listed for ReceiveRequest {
    fn id(&self) -> u64 {
        self.0.wr_id
    }

    fn signal(&mut self, id: u64) {
        self.0.wr_id = id;
    }
}

/// Posts to one receive queue.
pub(in crate::datapath) struct ProviderRq {
    qp: ProviderQp,
    /// For one `Buf`, whose count never changes, and for everything else.
    lone: ibv_recv_wr,
    other: ibv_recv_wr,
    /// Where the provider names a request that it refuses; null between posts.
    bad: *mut ibv_recv_wr,
}

impl ProviderRq {
    pub(in crate::datapath) fn new(handle: &QpHandle) -> Self {
        let wr = ibv_recv_wr { num_sge: 1, ..Default::default() };
        Self { qp: ProviderQp::new(handle), lone: wr, other: wr, bad: null_mut() }
    }

    /// # Safety
    /// As for [`ProviderSq::post`](super::send::ProviderSq::post).
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post(&mut self, id: u64, list: &SgList) -> Result<(), PostFailure> {
        if !list.lone {
            self.other.num_sge = list.count as i32;
        }
        let wr = if list.lone { &mut self.lone } else { &mut self.other };
        (wr.wr_id, wr.sg_list) = (id, list.sges.cast_mut());
        // SAFETY: the caller's promise.
        let code = unsafe { self.qp.recv_list(wr, &raw mut self.bad) };
        if code == 0 { Ok(()) } else { Err(self.failed(code)) }
    }

    /// # Safety
    /// As for [`ProviderSq::post_batch`](super::send::ProviderSq::post_batch).
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_batch(
        &self,
        Range { start, end }: Range<*mut ReceiveRequest>,
    ) -> Result<(), (PostFailure, *mut ReceiveRequest)> {
        let mut bad = null_mut();
        // SAFETY: the caller's promise.
        let code = unsafe {
            (*end.sub(1)).0.next = null_mut();
            let code = self.qp.recv_list(start.cast(), &mut bad);
            (*end.sub(1)).0.next = end.cast();
            code
        };
        if code == 0 && bad.is_null() {
            return Ok(());
        }
        Err((failure(code, "ibv_post_recv", false), if bad.is_null() { end } else { bad.cast() }))
    }

    #[cold]
    #[inline(never)]
    fn failed(&mut self, code: i32) -> PostFailure {
        failure(code, "ibv_post_recv", !std::mem::replace(&mut self.bad, null_mut()).is_null())
    }
}

/// Posts to a shared receive queue. Providers lock that, so any thread may.
///
/// # Safety
/// As for [`ProviderSq::post`](super::send::ProviderSq::post).
#[inline]
pub(in crate::datapath) unsafe fn post_shared(
    srq: &SrqHandle,
    wr_id: u64,
    sges: &[ibv_sge],
) -> Result<(), PostFailure> {
    let (sg_list, num_sge, mut bad) = (sges.as_ptr().cast_mut(), sges.len() as i32, null_mut());
    let mut wr = ibv_recv_wr { wr_id, next: null_mut(), sg_list, num_sge };
    // SAFETY: the caller's promise.
    let code = unsafe { sys::ibv_post_srq_recv(srq.raw.get(), &mut wr, &mut bad) };
    if code == 0 { Ok(()) } else { Err(failure(code, "ibv_post_srq_recv", !bad.is_null())) }
}
