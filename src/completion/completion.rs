//! The result of one work request.

use super::cause::Cause;
use super::cqe::{Cqe, IS_DATAGRAM};
use super::op::Op;
use super::status::Status;
use crate::error::Result;
use crate::memory::{Buf, Bufs};
use crate::sys;
use crate::util::debug_as;

/// Who sent a datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The sender's queue pair.
    #[doc(alias = "ibv_wc_read_src_qp")]
    pub qp_num: u32,
    /// The sender's LID, on InfiniBand.
    #[doc(alias = "ibv_wc_read_slid")]
    pub lid: u16,
    /// The service level.
    #[doc(alias = "ibv_wc_read_sl")]
    pub service_level: u8,
    /// Which of this port's LIDs it was sent to.
    #[doc(alias = "ibv_wc_read_dlid_path_bits")]
    pub path_bits: u8,
}

/// The result of a work request, together with the buffers that it was posted with.
///
/// Check [`status`](Self::status) first, and take the buffers back with [`into_bufs`](Self::into_bufs). A completion
/// also stands for the [unsignalled](crate::Request::signalled) requests before it, and has their buffers too. `F` is
/// the [`Fields`](crate::Fields) of an extended completion queue.
#[must_use]
#[doc(alias = "ibv_wc")]
pub struct Completion<F = ()> {
    pub(crate) bufs: Bufs,
    pub(crate) token: u64,
    pub(crate) status: Status,
    pub(crate) op: Op,
    pub(crate) requests: u32,
    pub(crate) qp_num: u32,
    pub(crate) vendor_error: u32,
    // These mean something only after a successful receive.
    pub(crate) opcode: u32,
    pub(crate) len: u32,
    pub(crate) word: u32,
    pub(crate) flags: u32,
    pub(crate) source: Source,
    pub(crate) fields: Option<F>,
}

const _: () = assert!(size_of::<Completion>() <= 64, "an ordinary completion fits in a cache line");

impl<F> Completion<F> {
    /// The completion that `entry` reports. The status, the operation and the number of requests are the ledger's.
    #[inline(always)]
    pub(crate) fn new(
        entry: &Cqe,
        (status, op, requests): (u32, Op, u32),
        (bufs, token): (Bufs, u64),
        fields: Option<F>,
    ) -> Self {
        let Cqe { opcode, vendor_error, len, word, qp_num, flags, lid, service_level, path_bits, .. } = *entry;
        let (status, source) = (Status(status), Source { qp_num: entry.source_qp, lid, service_level, path_bits });
        Self { bufs, token, status, op, requests, qp_num, vendor_error, opcode, len, word, flags, source, fields }
    }

    /// Whether the request succeeded. On iWARP, success of a SEND or WRITE means that the data has left this machine,
    /// and not that it has arrived.
    ///
    /// # Errors
    /// - [`QpFailed`](crate::ErrorKind::QpFailed) if the request was flushed. It may or may not have been carried out,
    ///   and the text names the cause of the flush.
    /// - [`Unreachable`](crate::ErrorKind::Unreachable) if the peer did not answer.
    /// - [`RemoteAccess`](crate::ErrorKind::RemoteAccess) if the peer refused the rkey, the range or the operation.
    /// - [`RequestFailed`](crate::ErrorKind::RequestFailed) otherwise.
    ///
    /// After any of these the queue pair has failed, with two exceptions. On a [`Scalable`](crate::Scalable) queue pair
    /// an error concerns one request. And only some devices treat a datagram that is too long for its receive as fatal.
    /// Post receives of a whole MTU for peers that you do not trust.
    #[inline(always)]
    pub fn status(&self) -> Result<()> {
        if self.status == Status::SUCCESS {
            Ok(())
        } else {
            Err(self.status.error(self.op, self.qp_num, self.vendor_error))
        }
    }

    /// The device's status code.
    #[inline]
    pub fn code(&self) -> Status {
        self.status
    }

    /// The vendor's own code for a failure, or 0.
    #[doc(alias = "ibv_wc_read_vendor_err")]
    pub fn vendor_error(&self) -> u32 {
        if self.status == Status::SUCCESS { 0 } else { Cause::unpack(self.status, self.vendor_error).1 }
    }

    /// The request's operation.
    #[inline]
    #[doc(alias = "ibv_wc_read_opcode")]
    pub fn op(&self) -> Op {
        self.op
    }

    /// The token that you posted the request with.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn token(&self) -> u64 {
        self.token
    }

    /// How many requests this completion stands for: one, plus the [unsignalled](crate::Request::signalled) ones
    /// before it.
    #[inline]
    pub fn requests(&self) -> u32 {
        self.requests
    }

    /// The [number](crate::QpControl::number) of the queue pair. siw gives a dropped queue pair's number to the next.
    #[inline]
    #[doc(alias = "ibv_wc_read_qp_num")]
    pub fn qp_num(&self) -> u32 {
        self.qp_num
    }

    #[inline]
    fn has_received(&self) -> bool {
        self.op == Op::Recv && self.status == Status::SUCCESS
    }

    /// The length of the message that a receive got, or 0 for any other completion.
    #[inline]
    #[doc(alias = "ibv_wc_read_byte_len")]
    pub fn received(&self) -> usize {
        if self.has_received() && self.opcode == sys::IBV_WC_RECV { self.len as usize } else { 0 }
    }

    /// The length of the peer's WRITE, if a WRITE with an immediate value consumed this receive. The bytes are at the
    /// WRITE's target, and not in the receive's buffers.
    #[inline]
    pub fn written(&self) -> Option<usize> {
        (self.has_received() && self.opcode == sys::IBV_WC_RECV_RDMA_WITH_IMM).then_some(self.len as usize)
    }

    #[inline]
    fn has(&self, flag: u32) -> bool {
        self.has_received() && self.flags & flag != 0
    }

    /// The immediate value that came with a message.
    #[inline]
    #[doc(alias("ibv_wc_read_imm_data", "ibv_wc_read_wc_flags"))]
    pub fn immediate(&self) -> Option<u32> {
        self.has(sys::IBV_WC_WITH_IMM).then_some(u32::from_be(self.word))
    }

    /// The rkey that the message invalidated. siw does not report it.
    #[inline]
    #[doc(alias = "ibv_wc_read_invalidated_rkey")]
    pub fn invalidated_key(&self) -> Option<u32> {
        self.has(sys::IBV_WC_WITH_INV).then_some(self.word)
    }

    /// Who sent a datagram.
    #[inline]
    pub fn source(&self) -> Option<Source> {
        self.has(IS_DATAGRAM).then_some(self.source)
    }

    /// The routing header of a datagram that had one and was received into a [`Buf`]. For RoCE over IPv4 its last 20
    /// bytes are the IP header.
    #[doc(alias = "ibv_grh")]
    pub fn grh(&self) -> Option<&[u8; 40]> {
        self.bufs.iter().next().filter(|_| self.has(IS_DATAGRAM) && self.has(sys::IBV_WC_GRH)).map(Buf::grh)
    }

    /// The fields that an extended queue was created with. A failed request has none.
    #[inline]
    pub fn fields(&self) -> Option<&F> {
        self.fields.as_ref()
    }

    /// The request's buffers. After a receive, each buffer's length is the number of bytes that landed in it, which is
    /// zero after a failure.
    #[inline]
    pub fn bufs(&self) -> &Bufs {
        &self.bufs
    }

    /// Takes the request's buffers; `.next()` gives the first.
    #[inline(always)]
    pub fn into_bufs(self) -> Bufs {
        self.bufs
    }
}

debug_as!([F] Completion<F>, "Completion", |this| op: this.op, token: this.token, status: this.status, bufs: this.bufs);
