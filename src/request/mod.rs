//! Work requests and their data.

pub(crate) mod admit;
pub(crate) mod attach;
pub(crate) mod request;
pub(crate) mod segments;
pub(crate) mod transport;

pub use attach::{Attachable, Attached, Span, Writable};
pub use request::{PostError, Request, op};
pub use segments::{Gather, Scatter};
pub use transport::{Carries, Connected, Datagram, RawPacket, Reliable, Transport, Unreliable, XrcRecv, XrcSend};
