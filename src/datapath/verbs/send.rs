//! Posting to a send queue through the provider.

use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use super::qp::{ProviderQp, failure};
use crate::completion::Op;
use crate::datapath::handle::QpHandle;
use crate::ledger::{Listed, PostFailure};
use crate::memory::RemoteSlice;
use crate::request::{Header, SgList, Transport};
use crate::sys::{self, ibv_qp_ex, ibv_send_wr, ibv_sge};

/// A checked request of a batch, written down so that the provider can read it in place. The direct path
/// [reads](Self::read) it back.
#[repr(transparent)]
#[derive(Clone, Copy, Default)]
pub(in crate::datapath) struct WorkRequest(pub(super) ibv_send_wr);

impl WorkRequest {
    /// `len` requests, each of which leads to the next.
    pub(in crate::datapath) fn list(len: usize) -> Vec<Self> {
        let mut list = vec![Self::default(); len];
        let first = list.as_mut_ptr();
        (1..len).for_each(|at| list[at - 1].0.next = first.wrapping_add(at).cast());
        list
    }

    /// Fills in what the provider reads for this request.
    #[inline(always)]
    pub(in crate::datapath) fn describe<T: Transport>(&mut self, id: u64, header: &Header, list: &SgList) {
        let (wr, Header { op, opcode, flags, word, remote, operands, route, .. }) = (&mut self.0, *header);
        (wr.wr_id, wr.sg_list, wr.num_sge) = (id, list.sges.cast_mut(), list.count as i32);
        (wr.opcode, wr.send_flags) = (opcode, flags);
        if matches!(opcode, sys::IBV_WR_SEND_WITH_IMM | sys::IBV_WR_RDMA_WRITE_WITH_IMM | sys::IBV_WR_SEND_WITH_INV) {
            wr.__bindgen_anon_1.imm_data = word;
        }
        if T::XRC {
            wr.qp_type.xrc.remote_srqn = header.srq_number;
        }
        match op {
            Op::Send if T::ADDRESSED => {
                wr.wr.ud.ah = with_exposed_provenance_mut(route.ah);
                (wr.wr.ud.remote_qpn, wr.wr.ud.remote_qkey) = (route.qp_num, route.qkey);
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

    /// Undoes [`describe`](Self::describe) for a connection, as far as a device needs it. A `plain_opcode` is that of a
    /// request which is known to have one segment that is not inline.
    ///
    /// # Safety
    /// That is so, and the request's segments are still where they were.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn read(&self, plain_opcode: Option<u32>) -> (u64, Header<'static>, SgList) {
        let (wr, mut list) = (&self.0, SgList { sges: self.0.sg_list, count: 1, ..SgList::EMPTY });
        let mut header = Header::new(Op::Send, plain_opcode.unwrap_or(wr.opcode), None);
        header.flags = wr.send_flags;
        if plain_opcode.is_none() {
            list.count = wr.num_sge as u32;
        }
        // SAFETY: the caller's promise. The unions hold plain numbers, and began as zeros.
        unsafe {
            list.len = std::slice::from_raw_parts(list.sges, list.count as usize).iter().map(|sge| sge.length).sum();
            std::hint::assert_unchecked(plain_opcode.is_none() || header.flags & sys::IBV_SEND_INLINE == 0);
            header.word = wr.__bindgen_anon_1.imm_data;
            (header.remote.addr, header.remote.rkey) = (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey);
            if matches!(header.opcode, sys::IBV_WR_ATOMIC_CMP_AND_SWP | sys::IBV_WR_ATOMIC_FETCH_AND_ADD) {
                (header.remote.rkey, header.operands) =
                    (wr.wr.atomic.rkey, [wr.wr.atomic.compare_add, wr.wr.atomic.swap]);
            }
        }
        (wr.wr_id, header, list)
    }
}

impl Listed for WorkRequest {
    #[inline(always)]
    fn id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    fn signal(&mut self, id: u64) {
        (self.0.wr_id, self.0.send_flags) = (id, self.0.send_flags | sys::IBV_SEND_SIGNALED);
    }
}

/// Which requests a batch has: one bit for each opcode among those with one segment that is not inline, and one for all
/// others. A batch of only one such kind can be posted by a loop that tests nothing.
pub(in crate::datapath) mod kinds {
    use crate::sys;

    pub(in crate::datapath) const WRITE: u32 = 1 << sys::IBV_WR_RDMA_WRITE;
    pub(in crate::datapath) const SEND: u32 = 1 << sys::IBV_WR_SEND;
    pub(in crate::datapath) const READ: u32 = 1 << sys::IBV_WR_RDMA_READ;
    pub(in crate::datapath) const OTHER: u32 = 1 << 31;
}

/// What a request does to a memory window.
pub(in crate::datapath) enum WindowRequest {
    /// Binds a window of type 1, or with no length closes it.
    BindType1(*mut sys::ibv_mw, sys::ibv_mw_bind_info),
    BindType2(*mut sys::ibv_mw, sys::ibv_mw_bind_info, u32),
    Invalidate(u32),
}

/// Posts to one send queue.
pub(in crate::datapath) struct ProviderSq {
    pub(super) qp: ProviderQp,
    /// For a request on its own: a signalled SEND of one `Buf`, of which little changes, and any other.
    plain: ibv_send_wr,
    other: WorkRequest,
    /// Where the provider names a request that it refuses; null between posts.
    bad: *mut ibv_send_wr,
    /// A call that has no `bad_wr` may have queued the request that it fails. rxe reports a failed doorbell so.
    keeps_failed_posts: bool,
}

impl ProviderSq {
    pub(in crate::datapath) fn new(handle: &QpHandle) -> Self {
        let keeps_failed_posts = handle.pd().context().quirks().keeps_failed_posts;
        let (opcode, send_flags) = (sys::IBV_WR_SEND, sys::IBV_SEND_SIGNALED);
        let plain = ibv_send_wr { num_sge: 1, opcode, send_flags, ..Default::default() };
        Self { qp: ProviderQp::new(handle), plain, other: WorkRequest::default(), bad: null_mut(), keeps_failed_posts }
    }

    /// Whether `ibv_wr_*` is to take this request. It never is on the direct path.
    #[inline(always)]
    pub(in crate::datapath) fn can_build(&self, header: &Header, list: &SgList) -> bool {
        // The setters for lists are not used: rxe's truncate before rdma-core 64.
        self.builds_requests() && list.count == 1 && header.opcode <= sys::IBV_WR_RDMA_READ
    }

    /// Posts one request through `ibv_wr_*`.
    ///
    /// # Safety
    /// It [can](Self::can_build), and the rest is as for [`post`](Self::post).
    #[inline(always)]
    pub(in crate::datapath) unsafe fn build<T: Transport>(
        &mut self,
        id: u64,
        header: &Header,
        list: &SgList,
    ) -> Result<(), PostFailure> {
        let Header { opcode, flags, word, remote, route, .. } = *header;
        // SAFETY: the caller's promise. A queue pair with `ex` was created with every operation of its transport, so
        // the functions are there, and they may be mixed with `ibv_post_send`.
        let code = unsafe {
            // Fetching it for each call costs no more than a copy, and spares a register.
            let (fetch, ex) = (|| (&raw const self.qp.ex).read_volatile(), self.qp.ex);
            ((*ex).wr_id, (*ex).wr_flags) = (id, flags);
            (*ex).wr_start.unwrap_unchecked()(ex);
            let ex = fetch();
            match opcode {
                sys::IBV_WR_RDMA_WRITE => (*ex).wr_rdma_write.unwrap_unchecked()(ex, remote.rkey, remote.addr),
                sys::IBV_WR_SEND => (*ex).wr_send.unwrap_unchecked()(ex),
                sys::IBV_WR_RDMA_READ => (*ex).wr_rdma_read.unwrap_unchecked()(ex, remote.rkey, remote.addr),
                sys::IBV_WR_SEND_WITH_IMM => (*ex).wr_send_imm.unwrap_unchecked()(ex, word),
                _ => (*ex).wr_rdma_write_imm.unwrap_unchecked()(ex, remote.rkey, remote.addr, word),
            }
            if T::ADDRESSED {
                let (ex, ah) = (fetch(), with_exposed_provenance_mut(route.ah));
                (*ex).wr_set_ud_addr.unwrap_unchecked()(ex, ah, route.qp_num, route.qkey);
            }
            let (ex, ibv_sge { addr, length, lkey }) = (fetch(), *list.sges);
            if flags & sys::IBV_SEND_INLINE == 0 {
                (*ex).wr_set_sge.unwrap_unchecked()(ex, lkey, addr, length);
            } else {
                let data = with_exposed_provenance_mut(addr as usize);
                (*ex).wr_set_inline_data.unwrap_unchecked()(ex, data, length as usize);
            }
            let ex = fetch();
            (*ex).wr_complete.unwrap_unchecked()(ex)
        };
        if code == 0 { Ok(()) } else { Err(self.failed(code, "ibv_wr_complete")) }
    }

    /// Posts one request through `ibv_post_send`.
    ///
    /// # Safety
    /// The request has been checked, and what it names stays alive until it has completed.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post<T: Transport>(
        &mut self,
        id: u64,
        header: &Header,
        list: &SgList,
    ) -> Result<(), PostFailure> {
        let is_plain = list.lone && (header.opcode, header.flags) == (sys::IBV_WR_SEND, sys::IBV_SEND_SIGNALED);
        let wr = if is_plain && !T::ADDRESSED && !T::XRC {
            (self.plain.wr_id, self.plain.sg_list) = (id, list.sges.cast_mut());
            &raw mut self.plain
        } else {
            self.other.describe::<T>(id, header, list);
            &raw mut self.other.0
        };
        // SAFETY: the caller's promise.
        let code = unsafe { self.qp.send_list(wr, &raw mut self.bad) };
        if code == 0 { Ok(()) } else { Err(self.failed(code, "ibv_post_send")) }
    }

    /// # Safety
    /// The window, and any region that the request names, stay alive until it has completed.
    pub(in crate::datapath) unsafe fn post_on_window(
        &mut self,
        (wr_id, send_flags): (u64, u32),
        request: WindowRequest,
    ) -> Result<(), PostFailure> {
        let mut wr = ibv_send_wr { wr_id, send_flags, ..Default::default() };
        // SAFETY: the caller's promise.
        let (code, call) = unsafe {
            match request {
                WindowRequest::BindType1(window, bind_info) => {
                    let mut bind = sys::ibv_mw_bind { wr_id, send_flags, bind_info };
                    (sys::ibv_bind_mw(self.qp.qp, window, &mut bind), "ibv_bind_mw")
                }
                WindowRequest::BindType2(window, bind_info, rkey) => {
                    let bind = &mut wr.__bindgen_anon_2.bind_mw;
                    (bind.mw, bind.rkey, bind.bind_info, wr.opcode) = (window, rkey, bind_info, sys::IBV_WR_BIND_MW);
                    (self.qp.send_list(&mut wr, &raw mut self.bad), "ibv_post_send")
                }
                WindowRequest::Invalidate(rkey) => {
                    (wr.opcode, wr.__bindgen_anon_1.invalidate_rkey) = (sys::IBV_WR_LOCAL_INV, rkey);
                    (self.qp.send_list(&mut wr, &raw mut self.bad), "ibv_post_send")
                }
            }
        };
        if code == 0 { Ok(()) } else { Err(self.failed(code, call)) }
    }

    #[cold]
    #[inline(never)]
    fn failed(&mut self, code: i32, call: &'static str) -> PostFailure {
        let is_named = !std::mem::replace(&mut self.bad, null_mut()).is_null();
        failure(code, call, is_named || (call != "ibv_post_send" && !self.keeps_failed_posts))
    }

    /// Posts a batch with these [`kinds`]. A failure comes with the first request that the device is known not to have.
    ///
    /// # Safety
    /// `requests` is the start of a [list](WorkRequest::list), is not empty, and each is as for [`post`](Self::post).
    /// Those without flags have one `wr_id`.
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_batch(
        &self,
        requests: Range<*mut WorkRequest>,
        kinds: u32,
    ) -> Result<(), (PostFailure, *mut WorkRequest)> {
        let (ex, first, end) = (self.qp.ex, requests.start.cast::<ibv_send_wr>(), requests.end.cast::<ibv_send_wr>());
        // SAFETY: the caller's promise, and as in `build`.
        let code = unsafe {
            match if ex.is_null() { kinds::OTHER } else { kinds } {
                kinds::WRITE => build_batch::<{ sys::IBV_WR_RDMA_WRITE }>(ex, first, end),
                kinds::SEND => build_batch::<{ sys::IBV_WR_SEND }>(ex, first, end),
                kinds::READ => build_batch::<{ sys::IBV_WR_RDMA_READ }>(ex, first, end),
                _ => {
                    let (last, mut bad) = (end.sub(1), null_mut());
                    (*last).next = null_mut();
                    let code = self.qp.send_list(first, &mut bad);
                    (*last).next = end;
                    if code == 0 && bad.is_null() {
                        return Ok(());
                    }
                    return Err((failure(code, "ibv_post_send", false), if bad.is_null() { end } else { bad }.cast()));
                }
            }
        };
        if code == 0 {
            return Ok(());
        }
        Err((failure(code, "ibv_wr_complete", false), if self.keeps_failed_posts { end } else { first }.cast()))
    }

    /// Whether it uses `ibv_wr_*`.
    pub(in crate::datapath) fn builds_requests(&self) -> bool {
        !self.qp.ex.is_null()
    }

    /// Posts READs or WRITEs of one segment each: `others` unsignalled with one `wr_id`, and then the `last`.
    ///
    /// # Safety
    /// It [builds requests](Self::builds_requests), and each is as for [`post`](Self::post).
    #[inline(always)]
    pub(in crate::datapath) unsafe fn post_group<const READS: bool>(
        &mut self,
        (marker, others): (u64, impl Iterator<Item = (ibv_sge, RemoteSlice)>),
        (id, last): (u64, (ibv_sge, RemoteSlice)),
    ) -> Result<(), PostFailure> {
        let ex = self.qp.ex;
        // SAFETY: the caller's promise, and as in `build`.
        let code = unsafe {
            let build = move |(ibv_sge { addr, length, lkey }, remote): (ibv_sge, RemoteSlice)| {
                let begin = if READS { (*ex).wr_rdma_read } else { (*ex).wr_rdma_write };
                begin.unwrap_unchecked()(ex, remote.rkey, remote.addr);
                (*ex).wr_set_sge.unwrap_unchecked()(ex, lkey, addr, length);
            };
            (*ex).wr_start.unwrap_unchecked()(ex);
            ((*ex).wr_id, (*ex).wr_flags) = (marker, 0);
            others.for_each(build);
            ((*ex).wr_id, (*ex).wr_flags) = (id, sys::IBV_SEND_SIGNALED);
            build(last);
            (*ex).wr_complete.unwrap_unchecked()(ex)
        };
        if code == 0 { Ok(()) } else { Err(self.failed(code, "ibv_wr_complete")) }
    }
}

/// Posts the requests from `wr` up to before `end` through `ibv_wr_*`, and returns the code of `ibv_wr_complete`.
///
/// # Safety
/// As for [`ProviderSq::post_batch`]. Each request has this opcode, and one segment that is not inline.
#[inline(never)]
unsafe fn build_batch<const OPCODE: u32>(
    ex: *mut ibv_qp_ex,
    mut wr: *const ibv_send_wr,
    end: *const ibv_send_wr,
) -> i32 {
    // SAFETY: the caller's promise.
    unsafe {
        let build_one = |ex: *mut ibv_qp_ex, wr: *const ibv_send_wr| {
            let to = &raw const (*wr).wr.rdma;
            match OPCODE {
                sys::IBV_WR_RDMA_WRITE => (*ex).wr_rdma_write.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr),
                sys::IBV_WR_RDMA_READ => (*ex).wr_rdma_read.unwrap_unchecked()(ex, (*to).rkey, (*to).remote_addr),
                _ => (*ex).wr_send.unwrap_unchecked()(ex),
            }
            let ibv_sge { addr, length, lkey } = *(*wr).sg_list;
            (*ex).wr_set_sge.unwrap_unchecked()(ex, lkey, addr, length);
            wr.add(1)
        };
        (*ex).wr_start.unwrap_unchecked()(ex);
        while wr != end {
            let flags = (*wr).send_flags;
            ((*ex).wr_id, (*ex).wr_flags) = ((*wr).wr_id, flags);
            if flags != 0 {
                wr = build_one(ex, wr);
                continue;
            }
            // The provider only reads the `wr_id` and the flags, so they serve a whole run.
            while wr != end && (*wr).send_flags == 0 {
                wr = build_one(ex, wr);
            }
        }
        (*ex).wr_complete.unwrap_unchecked()(ex)
    }
}
