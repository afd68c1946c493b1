//! What a request leaves behind.

use std::fmt;

use super::cause::Cause;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Buf, Bufs};
use crate::sys;
use crate::util::{c_enum, debug_as, string};

/// What a request was. It is the crate's own record, so it is right for failed requests too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("ibv_wc_opcode", "ibv_wc_read_opcode"))]
pub enum Op {
    /// A SEND.
    #[doc(alias = "IBV_WC_SEND")]
    Send = 0,
    /// A receive.
    #[doc(alias = "IBV_WC_RECV")]
    Recv = 128,
    /// An RDMA WRITE.
    #[doc(alias = "IBV_WC_RDMA_WRITE")]
    Write = 1,
    /// An RDMA READ.
    #[doc(alias = "IBV_WC_RDMA_READ")]
    Read = 2,
    /// A compare-and-swap.
    #[doc(alias = "IBV_WC_COMP_SWAP")]
    CompareSwap = 3,
    /// A fetch-and-add.
    #[doc(alias = "IBV_WC_FETCH_ADD")]
    FetchAdd = 4,
    /// The opening of a memory window.
    #[doc(alias = "IBV_WC_BIND_MW")]
    Lend = 5,
    /// The closing of a memory window.
    #[doc(alias = "IBV_WC_LOCAL_INV")]
    Recall = 6,
}

impl Op {
    /// Undoes `as u8`. The codes are those of `ibv_wc_opcode`.
    #[inline(always)]
    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Send,
            1 => Self::Write,
            2 => Self::Read,
            3 => Self::CompareSwap,
            4 => Self::FetchAdd,
            5 => Self::Lend,
            6 => Self::Recall,
            _ => Self::Recv,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "a send",
            Self::Recv => "a receive",
            Self::Write => "a WRITE",
            Self::Read => "a READ",
            Self::CompareSwap => "a compare-and-swap",
            Self::FetchAdd => "a fetch-and-add",
            Self::Lend => "a window's binding",
            Self::Recall => "a window's invalidation",
        })
    }
}

c_enum! {
    /// How a request ended, as the device put it.
    #[doc(alias("ibv_wc_status", "ibv_wc_status_str"))]
    Status(u32) {
        /// It was carried out.
        #[doc(alias = "IBV_WC_SUCCESS")]
        SUCCESS = sys::IBV_WC_SUCCESS,
        /// The message did not fit the receive.
        #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
        LOCAL_LENGTH = sys::IBV_WC_LOC_LEN_ERR,
        /// The queue pair could not carry it out.
        #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
        LOCAL_OPERATION = sys::IBV_WC_LOC_QP_OP_ERR,
        /// Its memory was not registered for that.
        #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
        LOCAL_PROTECTION = sys::IBV_WC_LOC_PROT_ERR,
        /// The queue pair failed, or was reset or dropped, first.
        #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
        FLUSHED = sys::IBV_WC_WR_FLUSH_ERR,
        /// The window could not be bound.
        #[doc(alias = "IBV_WC_MW_BIND_ERR")]
        WINDOW_BIND = sys::IBV_WC_MW_BIND_ERR,
        /// The peer's answer made no sense.
        #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
        BAD_RESPONSE = sys::IBV_WC_BAD_RESP_ERR,
        /// The peer's WRITE with immediate broke access rights.
        #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
        LOCAL_ACCESS = sys::IBV_WC_LOC_ACCESS_ERR,
        /// The peer found the request invalid.
        #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
        REMOTE_INVALID_REQUEST = sys::IBV_WC_REM_INV_REQ_ERR,
        /// The peer refused access.
        #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
        REMOTE_ACCESS = sys::IBV_WC_REM_ACCESS_ERR,
        /// The peer could not carry it out.
        #[doc(alias = "IBV_WC_REM_OP_ERR")]
        REMOTE_OPERATION = sys::IBV_WC_REM_OP_ERR,
        /// The peer did not answer.
        #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
        RETRIES_EXCEEDED = sys::IBV_WC_RETRY_EXC_ERR,
        /// The peer posted no receive.
        #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
        RNR_RETRIES_EXCEEDED = sys::IBV_WC_RNR_RETRY_EXC_ERR,
        /// The device has failed.
        #[doc(alias = "IBV_WC_FATAL_ERR")]
        FATAL = sys::IBV_WC_FATAL_ERR,
        /// Something else.
        #[doc(alias = "IBV_WC_GENERAL_ERR")]
        GENERAL = sys::IBV_WC_GENERAL_ERR,
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the function returns a static string for any value.
        f.pad(&unsafe { string(sys::ibv_wc_status_str(self.0)) })
    }
}

impl Status {
    #[cold]
    #[inline(never)]
    pub(crate) fn error(self, op: Op, qp_num: u32, vendor_error: u32) -> Error {
        let (cause, vendor_error) = Cause::unpack(self, vendor_error);
        let flushed;
        let (kind, advice) = match (self, op) {
            (Self::FLUSHED, _) => {
                flushed = format!("{cause}; until a drop or a reset, QpControl::failure has the details");
                (ErrorKind::QpFailed, flushed.as_str())
            }
            (Self::RETRIES_EXCEEDED, _) => (
                ErrorKind::Unreachable,
                "the peer did not answer: it is gone or not connected, the link is down, or the two sides disagree on \
                 GID or MTU; see QpBuilder::ack_timeout and QpBuilder::retries",
            ),
            (Self::RNR_RETRIES_EXCEEDED, _) => {
                (ErrorKind::RequestFailed, "the peer posted no receive in time; see QpBuilder::rnr_retries")
            }
            (Self::REMOTE_ACCESS | Self::LOCAL_ACCESS, _) => (
                ErrorKind::RemoteAccess,
                "the key is wrong or no longer valid, the range is outside the region, or the region lacks that right",
            ),
            (Self::LOCAL_LENGTH | Self::LOCAL_OPERATION, Op::Recv) => {
                (ErrorKind::RequestFailed, "most likely the message was longer than the receive; post larger buffers")
            }
            (Self::REMOTE_INVALID_REQUEST | Self::REMOTE_OPERATION, Op::Send) => {
                (ErrorKind::RequestFailed, "most likely the message was longer than the peer's receive")
            }
            (Self::REMOTE_INVALID_REQUEST, _) => (
                ErrorKind::RequestFailed,
                "the peer's queue pair does not allow the operation, or takes fewer READs at once",
            ),
            (Self::FATAL, _) => (ErrorKind::DeviceFailed, "see the kernel's log"),
            _ => (ErrorKind::RequestFailed, "the queue pair has failed; connect anew"),
        };
        let vendor = if vendor_error == 0 { String::new() } else { format!(", vendor code {vendor_error:#x}") };
        Error::new(kind, format!("{op} on queue pair {qp_num} failed: {self}{vendor} ({advice})"))
    }
}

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

/// Bits of `wc_flags` that are the crate's own.
pub(crate) const IS_DATAGRAM: u32 = 1 << 31;

/// The end of a request, and of any unsignalled ones before it, with their buffers. `F` is what an extended [`Cq`](crate::Cq) adds.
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
    /// Whether the request was carried out. On iWARP a successful SEND or WRITE has left, but may not have arrived.
    ///
    /// # Errors
    /// [`QpFailed`](ErrorKind::QpFailed) for a flushed request, which may or may not have been carried out, with the
    /// cause of the flush in its text;
    /// [`Unreachable`](ErrorKind::Unreachable); [`RemoteAccess`](ErrorKind::RemoteAccess);
    /// [`RequestFailed`](ErrorKind::RequestFailed). After any of them the queue pair has failed, except that a datagram
    /// which was too long for its receive stops it only if the device does. So offer an MTU to peers that you do not
    /// trust.
    #[inline(always)]
    pub fn status(&self) -> Result<()> {
        if self.status == Status::SUCCESS {
            Ok(())
        } else {
            Err(self.status.error(self.op, self.qp_num, self.vendor_error))
        }
    }

    /// The status as the device put it.
    #[inline]
    pub fn code(&self) -> Status {
        self.status
    }

    /// The maker's own code for a failure.
    #[doc(alias = "ibv_wc_read_vendor_err")]
    pub fn vendor_error(&self) -> u32 {
        if self.status == Status::SUCCESS { 0 } else { Cause::unpack(self.status, self.vendor_error).1 }
    }

    /// What the request was.
    #[inline]
    #[doc(alias = "ibv_wc_read_opcode")]
    pub fn op(&self) -> Op {
        self.op
    }

    /// The number that the request was posted with.
    #[inline]
    #[doc(alias = "wr_id")]
    pub fn token(&self) -> u64 {
        self.token
    }

    /// How many requests have ended: this one, and the [unsignalled](crate::Request::signalled) ones before it.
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

    /// How many bytes a receive got; 0 for everything else.
    #[inline]
    #[doc(alias = "ibv_wc_read_byte_len")]
    pub fn received(&self) -> usize {
        if self.has_received() && self.opcode == sys::IBV_WC_RECV { self.len as usize } else { 0 }
    }

    /// If a WRITE with an immediate value used up this receive: how many bytes it wrote. None are in the receive.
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

    /// The key that the message invalidated. siw does not report it.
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

    /// The request's buffers. After a receive each is as long as what it got, so empty after a failure.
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
