//! Work requests: what to do, and with which memory.
//!
//! The short forms on a queue pair, such as [`Qp::send`](crate::Qp::send), cover plain requests. Build a [`Request`]
//! when you need an option:
//!
//! ```no_run
//! # use rdma_verbs::*;
//! # fn demo(qp: &mut Qp, header: Buf, body: Buf, remote: RemoteSlice) -> Result<()> {
//! qp.post(Request::write([header, body], remote).immediate(7).token(42))?;
//! # Ok(()) }
//! ```
//!
//! | To find out | See |
//! |---|---|
//! | what a request can send, and what it can fill | [`Gather`], [`Scatter`] |
//! | how many requests can use one region at once | [`Attached`], [`Span`] |
//! | which operations each kind of queue pair has | [`Transport`], [`Carries`] |
//! | how to get the buffers of a refused request back | [`PostError`] |

mod attach;
mod destination;
mod limits;
pub mod op;
mod pages;
mod refusal;
#[allow(clippy::module_inception)]
mod request;
mod segments;
mod transport;

pub use attach::{Attachable, Attached, Span, Writable};
pub use destination::Destination;
pub use pages::{AttachedPages, PagePart};
pub use request::{PostError, Request};
pub use segments::{Gather, Scatter};
pub use transport::{
    Carries, Connected, Datagram, RawPacket, Reliable, Scalable, Transport, Unreliable, XrcRecv, XrcSend,
};

pub(crate) use destination::Route;
pub(crate) use limits::{Limits, SgList, Violation, lone};
pub(crate) use refusal::QueueInfo;
pub(crate) use request::Header;
