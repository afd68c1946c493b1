//! What posting to either queue of a queue pair needs.

use std::ptr::null_mut;

use crate::datapath::handle::QpHandle;
use crate::ledger::PostFailure;
use crate::sys::{self, ibv_qp, ibv_qp_ex, ibv_recv_wr, ibv_send_wr};
use crate::util::check;

/// A queue pair with its provider's functions. Whoever has one keeps the queue pair alive.
#[derive(Clone, Copy)]
pub(crate) struct ProviderQp {
    pub(super) qp: *mut ibv_qp,
    /// Null unless `ibv_wr_*` is to be used.
    pub(super) ex: *mut ibv_qp_ex,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> i32,
    post_recv: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
}

// SAFETY: rdma-core's objects may be used from any thread, and the pointers are followed only by `unsafe` methods.
unsafe impl Send for ProviderQp {}
// SAFETY: as for `Send`.
unsafe impl Sync for ProviderQp {}

impl ProviderQp {
    pub(crate) fn new(handle: &QpHandle) -> Self {
        let qp = handle.as_ptr();
        // SAFETY: the queue pair is alive, and its context's table was filled when that was opened.
        let (ops, ex) = unsafe { ((*(*qp).context).ops, handle.wr_api.then(|| sys::ibv_qp_to_qp_ex(qp))) };
        let (post_send, post_recv) = (ops.post_send.unwrap_or(sys::ibv_post_send), ops.post_recv);
        Self { qp, ex: ex.unwrap_or(null_mut()), post_send, post_recv: post_recv.unwrap_or(sys::ibv_post_recv) }
    }

    pub(crate) fn ex(&self) -> *mut ibv_qp_ex {
        self.ex
    }

    /// # Safety
    /// As for ibv_post_send(3).
    #[inline(always)]
    pub(crate) unsafe fn send_list(&self, list: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { (self.post_send)(self.qp, list, bad) }
    }

    /// # Safety
    /// As for ibv_post_recv(3).
    #[inline(always)]
    pub(crate) unsafe fn recv_list(&self, list: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> i32 {
        // SAFETY: the caller's promise.
        unsafe { (self.post_recv)(self.qp, list, bad) }
    }
}

/// The failure of `call`, which returned `code`.
#[cold]
pub(super) fn failure(code: i32, call: &'static str, refused: bool) -> PostFailure {
    // siw returns 0 when it has taken only the start of a list.
    PostFailure { errno: check(code).err().unwrap_or(libc::ENOMEM), call, refused }
}
