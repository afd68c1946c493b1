//! The kinds of queue pair, as types.

use super::op;
use crate::sys;

pub(super) mod sealed {
    pub trait Transport {
        /// The `IBV_QPT_*` value.
        const TYPE: u32;
        const NAME: &'static str;
        /// Whether messages are single packets, received after a routing header.
        const DATAGRAM: bool = false;
        /// Whether every request names a shared receive queue of the peer's, in its route's `qp_num`.
        const XRC: bool = false;
    }

    pub trait Carries<O> {}
}

/// A kind of queue pair.
#[doc(alias = "ibv_qp_type")]
pub trait Transport: sealed::Transport + Send + Sync + 'static {}

/// A kind of queue pair that has one peer.
pub trait Connected: Transport {}

/// A kind of queue pair that has the operation `O`.
#[diagnostic::on_unimplemented(
    message = "a `{Self}` queue pair cannot carry `{O}`",
    note = "`Reliable` has every operation; `Unreliable` has SEND and WRITE; `Datagram` has only `send_to`"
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

impl sealed::Transport for Reliable {
    const TYPE: u32 = sys::IBV_QPT_RC;
    const NAME: &'static str = "reliable connected (RC)";
}

impl sealed::Transport for Unreliable {
    const TYPE: u32 = sys::IBV_QPT_UC;
    const NAME: &'static str = "unreliable connected (UC)";
}

impl sealed::Transport for Datagram {
    const TYPE: u32 = sys::IBV_QPT_UD;
    const NAME: &'static str = "datagram (UD)";
    const DATAGRAM: bool = true;
}

impl Transport for Reliable {}
impl Transport for Unreliable {}
impl Transport for Datagram {}
impl Connected for Reliable {}
impl Connected for Unreliable {}

macro_rules! carries {
    ($transport:ty: $($op:ty),+) => {$(
        impl sealed::Carries<$op> for $transport {}
        impl Carries<$op> for $transport {}
    )+};
}

carries!(Reliable: op::Send, op::Write, op::Read, op::Atomic);
carries!(Unreliable: op::Send, op::Write);
carries!(Datagram: op::SendTo<'_>);
