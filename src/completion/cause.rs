//! Why a work request failed, in words.

use std::fmt;

use super::op::Op;
use super::status::Status;
use crate::device::DeviceEventKind;
use crate::error::{Error, ErrorKind};
use crate::sys;

/// EFA's code for a READ or a WRITE whose target has no address handle for the initiator.
const EFA_UNKNOWN_PEER: u32 = 14;

/// The first cause of a queue pair's failure, in a form small enough for its flushed completions to carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// It has not failed, or the device has flushed a request without saying why.
    Unknown,
    Request(Status),
    Event(DeviceEventKind),
    /// rdma_cm has ended its connection.
    Connection,
    /// The provider failed a post.
    Post,
    Stopped,
    Reset,
    Dropped,
}

impl Cause {
    /// Whether it can be why the device flushed a request before the crate had heard of any cause.
    pub(crate) fn explains_a_flush(self) -> bool {
        matches!(self, Self::Request(_) | Self::Event(_) | Self::Connection)
    }

    pub(crate) fn to_bits(self) -> u16 {
        let (tag, value) = match self {
            Self::Unknown => (0, 0),
            Self::Request(status) => (1, status.0),
            Self::Event(kind) => (2, kind.0),
            Self::Connection => (3, 0),
            Self::Post => (4, 0),
            Self::Stopped => (5, 0),
            Self::Reset => (6, 0),
            Self::Dropped => (7, 0),
        };
        u16::from_be_bytes([tag, value.try_into().unwrap_or(u8::MAX)])
    }

    pub(crate) fn from_bits(bits: u16) -> Self {
        match bits.to_be_bytes() {
            [1, status] => Self::Request(Status(status.into())),
            [2, kind] => Self::Event(DeviceEventKind(kind.into())),
            [3, _] => Self::Connection,
            [4, _] => Self::Post,
            [5, _] => Self::Stopped,
            [6, _] => Self::Reset,
            [7, _] => Self::Dropped,
            _ => Self::Unknown,
        }
    }

    /// The `vendor_err` of a flushed entry, with the cause in its upper half. Makers' codes for a flush are short.
    pub(crate) fn pack(self, vendor_error: u32) -> u32 {
        u32::from(self.to_bits()) << 16 | vendor_error & 0xffff
    }

    /// Undoes [`pack`](Self::pack) for an entry of this `status`.
    pub(crate) fn unpack(status: Status, vendor_error: u32) -> (Self, u32) {
        match status {
            Status::FLUSHED => (Self::from_bits((vendor_error >> 16) as u16), vendor_error & 0xffff),
            _ => (Self::Unknown, vendor_error),
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown => f.write_str("the device had stopped the queue pair"),
            Self::Request(status) => write!(f, "another request had failed first: {status}"),
            Self::Event(kind) => write!(f, "the device had reported: {kind}"),
            Self::Connection => f.write_str("the connection had ended"),
            Self::Post => f.write_str("the provider had failed a post"),
            Self::Stopped => f.write_str("the program had stopped the queue pair"),
            Self::Reset => f.write_str("the queue pair was reset"),
            Self::Dropped => f.write_str("the queue pair was dropped"),
        }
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
            // Only SRD has these two.
            (Self(sys::IBV_WC_RESP_TIMEOUT_ERR), _) => (
                ErrorKind::Unreachable,
                "the peer did not answer: it is gone, or a security group blocks EFA's traffic; the request may have \
                 been carried out, or may still be",
            ),
            (Self(sys::IBV_WC_REM_INV_RD_REQ_ERR), _) => {
                (ErrorKind::Unreachable, "the peer's queue pair is gone or has failed, or its endpoint is out of date")
            }
            (Self::REMOTE_OPERATION, Op::Read | Op::Write) if vendor_error == EFA_UNKNOWN_PEER => (
                ErrorKind::Unreachable,
                "on EFA, the target too must keep a Destination for this side; see QpControl::destination_of",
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
