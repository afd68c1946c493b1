//! The kinds of queue pair, as types.

use super::destination::Route;
use super::op;
use crate::sys;

mod sealed {
    use super::Route;

    pub trait Transport {
        /// The `IBV_QPT_*` value.
        const TYPE: u32;
        const NAME: &'static str;
        /// Whether messages are single packets, received after a routing header.
        const DATAGRAM: bool = false;
        /// Whether it is SRD, whose READs and WRITEs have destinations too.
        const SCALABLE: bool = false;
        /// Whether every request has a destination. Only such queues can complete in any order.
        const ADDRESSED: bool = Self::DATAGRAM || Self::SCALABLE;
        /// Whether every request names a shared receive queue of the peer's.
        const XRC: bool = false;
        /// Whether the direct path serves it.
        const DIRECT: bool = false;
    }

    pub trait Carries<O> {
        #[inline(always)]
        fn route(_: &O) -> &Route {
            &Route::NONE
        }
    }
}

/// A kind of queue pair.
#[doc(alias = "ibv_qp_type")]
pub trait Transport: sealed::Transport + Send + Sync + 'static {}

/// A kind of queue pair that has one peer.
pub trait Connected: Transport {}

/// A kind of queue pair that has the operation `O`.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` queue pair cannot carry `{O}`",
    note = "`Reliable` has every operation; `Unreliable` has SEND and WRITE; `Datagram` has only `send_to`",
    note = "`RawPacket` has only SEND; on `XrcSend` every request needs `Request::to_srq`",
    note = "`Scalable` has `send_to`, and a WRITE or a READ with `Request::to`"
)]
pub trait Carries<O>: Transport + sealed::Carries<O> {}

/// A reliable connection: everything arrives, once and in order, or the queue pair fails.
#[derive(Clone, Copy, Debug)]
#[doc(alias("RC", "IBV_QPT_RC"))]
pub enum Reliable {}

/// An unreliable connection: SEND and WRITE, where a message with a lost packet is dropped in silence.
#[derive(Clone, Copy, Debug)]
#[doc(alias("UC", "IBV_QPT_UC"))]
pub enum Unreliable {}

/// Unreliable datagrams of up to one MTU, to and from any number of peers.
#[derive(Clone, Copy, Debug)]
#[doc(alias("UD", "IBV_QPT_UD"))]
pub enum Datagram {}

/// AWS EFA's scalable reliable datagrams (SRD): SEND, WRITE and READ, to and from any number of peers, in no order.
/// Build one with [`QpBuilder::scalable`](crate::QpBuilder::scalable). Run on the efa provider over a model, and not on
/// a card.
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn swap(_: [u8; 32]) -> Vec<u8> { Vec::new() }
/// # fn demo(pd: &Pd, cq: &Cq, block: Buf, remote: RemoteSlice) -> Result<()> {
/// let mut qp = pd.qp().scalable().build(cq, cq)?;
/// // Both sides do this, and `swap` is any exchange of bytes, such as over TCP.
/// let peer = qp.destination_of(&Endpoint::from_bytes(&swap(qp.endpoint()?.to_bytes()))?)?;
/// qp.send_to(b"hello", &peer, 1)?;
/// qp.post(Request::write(block, remote).immediate(7).to(&peer).token(2))?;
/// # Ok(()) }
/// ```
///
/// Buffers move in and come back as on any queue pair. The differences from a reliable connection are these:
///
/// - **Nothing is in order.** Requests arrive and complete in any order, and so do the bytes of one request. A SEND
///   after a WRITE does not show that the WRITE has landed. Give each WRITE an immediate value and count those, or wait
///   for the WRITE's completion.
/// - **An error concerns one request**, and the queue pair keeps working.
/// - **A failed WRITE may still land**, even after your queue pair is dropped. Only its target can prevent that, by
///   dropping its own queue pair.
/// - Every request is signalled. None can be fenced or solicited, and there are no atomics or memory windows.
/// - A SEND takes at most [`max_message`](crate::Capabilities::max_message) bytes, which is about 8 KiB. A READ or a
///   WRITE is one segment that is not inline, of at most [`max_one_sided`](crate::Capabilities::max_one_sided) bytes.
/// - A completion does not name the sender. Put that in the message, or in its immediate value.
/// - After [`fail`](crate::QpControl::fail), the device may keep the requests until you drop the queue pair.
#[derive(Clone, Copy, Debug)]
#[doc(alias("SRD", "EFA", "IBV_QPT_DRIVER", "EFADV_QP_DRIVER_TYPE_SRD"))]
pub enum Scalable {}

/// The sending end of an extended reliable connection. Every request names a shared receive queue of the peer's, with
/// [`Request::to_srq`](crate::Request::to_srq). Run on the mlx5 provider over a model, and not on a card.
#[derive(Clone, Copy, Debug)]
#[doc(alias("XRC", "IBV_QPT_XRC_SEND"))]
pub enum XrcSend {}

/// The receiving end of an extended reliable connection; see
/// [`QpBuilder::build_xrc_recv`](crate::QpBuilder::build_xrc_recv). Run on the mlx5 provider over a model, and not on a
/// card.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_XRC_RECV")]
pub enum XrcRecv {}

/// Whole Ethernet frames, less the checksum at the end. It takes plain SENDs, and receives what is
/// [steered](crate::QpControl::steer) to it. Not run on a device.
#[derive(Clone, Copy, Debug)]
#[doc(alias = "IBV_QPT_RAW_PACKET")]
pub enum RawPacket {}

impl sealed::Transport for XrcSend {
    const TYPE: u32 = sys::IBV_QPT_XRC_SEND;
    const NAME: &'static str = "sending XRC";
    const XRC: bool = true;
}

impl sealed::Transport for XrcRecv {
    const TYPE: u32 = sys::IBV_QPT_XRC_RECV;
    const NAME: &'static str = "receiving XRC";
}

impl sealed::Transport for RawPacket {
    const TYPE: u32 = sys::IBV_QPT_RAW_PACKET;
    const NAME: &'static str = "raw packet";
}

impl sealed::Transport for Reliable {
    const TYPE: u32 = sys::IBV_QPT_RC;
    const NAME: &'static str = "reliable connected (RC)";
    const DIRECT: bool = true;
}

impl sealed::Transport for Unreliable {
    const TYPE: u32 = sys::IBV_QPT_UC;
    const NAME: &'static str = "unreliable connected (UC)";
    const DIRECT: bool = true;
}

impl sealed::Transport for Datagram {
    const TYPE: u32 = sys::IBV_QPT_UD;
    const NAME: &'static str = "datagram (UD)";
    const DATAGRAM: bool = true;
}

impl sealed::Transport for Scalable {
    const TYPE: u32 = sys::IBV_QPT_DRIVER;
    const NAME: &'static str = "scalable reliable datagram (SRD)";
    const SCALABLE: bool = true;
    const DIRECT: bool = true;
}

impl Transport for Reliable {}
impl Transport for Unreliable {}
impl Transport for Datagram {}
impl Transport for Scalable {}
impl Transport for XrcSend {}
impl Transport for XrcRecv {}
impl Transport for RawPacket {}
impl Connected for XrcSend {}
impl Connected for XrcRecv {}
impl Connected for Reliable {}
impl Connected for Unreliable {}

macro_rules! carries {
    ($transport:ty, with a destination: $($op:ty),+) => {$(
        impl<'a> sealed::Carries<$op> for $transport {
            #[inline(always)]
            fn route<'op>(op: &'op $op) -> &'op Route {
                op.0
            }
        }
        impl<'a> Carries<$op> for $transport {}
    )+};
    ($transport:ty: $($op:ty),+) => {$(
        impl sealed::Carries<$op> for $transport {}
        impl Carries<$op> for $transport {}
    )+};
}

carries!(Reliable: op::Send, op::Write, op::Read, op::Atomic);
carries!(Unreliable: op::Send, op::Write);
carries!(Datagram, with a destination: op::SendTo<'a>);
carries!(Scalable, with a destination: op::SendTo<'a>, op::To<'a, op::Write>, op::To<'a, op::Read>);
carries!(XrcSend: op::ToSrq<op::Send>, op::ToSrq<op::Write>, op::ToSrq<op::Read>, op::ToSrq<op::Atomic>);
carries!(RawPacket: op::Send);
