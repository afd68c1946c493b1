//! Work requests for the send queue.

use std::marker::PhantomData;

use super::destination::{Destination, Route};
use super::op;
use super::segments::{Gather, Scatter};
use super::transport::Carries;
use crate::completion::Op;
use crate::error::{Error, Refused};
use crate::memory::{Bufs, RemoteSlice};
use crate::sys;
use crate::util::debug_as;

/// The error of a post, together with the request's buffers. The device never saw the request, so no completion comes.
pub type PostError = Refused<Bufs>;

/// Lets `?` work on other calls inside a [`batch`](crate::SendQueue::batch).
impl From<Error> for PostError {
    fn from(error: Error) -> Self {
        Self { error, value: Bufs::default() }
    }
}

/// A request without its data. After inlining most of it is constant, and the rest is in registers.
#[derive(Clone, Copy)]
pub(crate) struct Header<'a> {
    pub(crate) op: Op,
    /// The `IBV_WR_*` value, and the `IBV_SEND_*` flags.
    pub(crate) opcode: u32,
    pub(crate) flags: u32,
    /// The immediate value in network order, or the key to invalidate.
    pub(crate) word: u32,
    pub(crate) remote: RemoteSlice,
    /// What an atomic compares with or adds, and what it swaps in.
    pub(crate) operands: [u64; 2],
    /// It is read where it is needed. A copy would be saved on the stack across the provider's calls.
    pub(crate) route: &'a Route,
    /// On XRC, the peer's shared receive queue.
    pub(crate) srq_number: u32,
    pub(crate) token: u64,
}

impl Header<'static> {
    /// A signalled request with no options.
    #[inline(always)]
    pub(crate) fn new(op: Op, opcode: u32, remote: Option<RemoteSlice>) -> Self {
        let (flags, remote) = (sys::IBV_SEND_SIGNALED, remote.unwrap_or(RemoteSlice { addr: 0, len: 0, rkey: 0 }));
        Self { op, opcode, flags, word: 0, remote, operands: [0; 2], route: &Route::NONE, srq_number: 0, token: 0 }
    }

    /// Adds the destination that the request's `op` has.
    #[inline(always)]
    pub(crate) fn routed<T: Carries<O>, O>(self, op: &Option<O>) -> Header<'_> {
        Header { route: op.as_ref().map_or(&Route::NONE, T::route), ..self }
    }
}

/// A work request for the send queue, with its options. Give it to [`post`](crate::SendQueue::post) or a
/// [`Batch`](crate::Batch).
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn demo(qp: &mut Qp, buf: Buf, remote: RemoteSlice) -> Result<()> {
/// qp.post(Request::write(buf, remote).immediate(7).token(42))?;
/// # Ok(()) }
/// ```
#[must_use]
#[doc(alias = "ibv_send_wr")]
pub struct Request<O, S> {
    pub(crate) header: Header<'static>,
    pub(crate) data: S,
    /// Present if it has the request's destination.
    pub(crate) op: Option<O>,
}

impl<O, S> Request<O, S> {
    #[inline(always)]
    fn new(op: Op, opcode: u32, data: S, remote: Option<RemoteSlice>) -> Self {
        Self { header: Header::new(op, opcode, remote), data, op: None }
    }

    #[inline(always)]
    fn with_word(mut self, opcode: u32, word: u32) -> Self {
        (self.header.opcode, self.header.word) = (opcode, word);
        self
    }

    /// Sets the token, a number of your choice that the request's completion carries. It is 0 by default.
    #[inline(always)]
    #[doc(alias = "wr_id")]
    pub fn token(mut self, token: u64) -> Self {
        self.header.token = token;
        self
    }

    /// Holds the request back until earlier READs and atomics have finished.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fence(mut self) -> Self {
        self.header.flags |= sys::IBV_SEND_FENCE;
        self
    }

    /// For a WRITE or a READ on a [`Scalable`](crate::Scalable) queue pair: names the peer whose memory it reaches. Set
    /// an immediate value first.
    #[inline(always)]
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn to(self, peer: &Destination) -> Request<op::To<'_, O>, S> {
        Request { header: self.header, data: self.data, op: Some(op::To(peer.route(), PhantomData)) }
    }

    /// For an [`XrcSend`](crate::XrcSend) queue pair: names the peer's shared receive queue by its
    /// [number](crate::Srq::xrc_number). A message goes to that queue, and a remote slice is looked up in that queue's
    /// domain. Set the other options first. Run on the mlx5 provider over a model, and not on a card.
    #[inline(always)]
    #[doc(alias("ibv_wr_set_xrc_srqn", "remote_srqn"))]
    pub fn to_srq(mut self, number: u32) -> Request<op::ToSrq<O>, S> {
        self.header.srq_number = number;
        Request { header: self.header, data: self.data, op: None }
    }
}

impl<S: Gather> Request<op::Send, S> {
    /// A SEND: a message that lands in the peer's next posted receive.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND", "ibv_wr_send"))]
    pub fn send(data: S) -> Self {
        Self::new(Op::Send, sys::IBV_WR_SEND, data, None)
    }

    /// Invalidates the peer's memory window `rkey` as the message arrives. This replaces any immediate value. Needs
    /// [`Features::SEND_WITH_INVALIDATE`](crate::Features::SEND_WITH_INVALIDATE).
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND_WITH_INV", "ibv_wr_send_inv"))]
    pub fn invalidate(self, rkey: u32) -> Self {
        self.with_word(sys::IBV_WR_SEND_WITH_INV, rkey)
    }
}

impl<'a, S: Gather> Request<op::SendTo<'a>, S> {
    /// A SEND of one datagram to `to`.
    #[inline(always)]
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn send_to(data: S, to: &'a Destination) -> Self {
        Self { op: Some(op::SendTo(to.route())), ..Self::new(Op::Send, sys::IBV_WR_SEND, data, None) }
    }
}

impl<S: Gather> Request<op::Write, S> {
    /// An RDMA WRITE of `data` to the start of `to`. The peer gets no completion, unless you add an
    /// [`immediate`](Self::immediate) value.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_WRITE", "ibv_wr_rdma_write"))]
    pub fn write(data: S, to: RemoteSlice) -> Self {
        Self::new(Op::Write, sys::IBV_WR_RDMA_WRITE, data, Some(to))
    }
}

impl<S: Scatter> Request<op::Read, S> {
    /// An RDMA READ from the start of `from`, of as many bytes as `into` is long. A device without
    /// [`Features::READ_INTO_BUF`](crate::Features::READ_INTO_BUF) reads only into a [`Shared`](crate::Shared) region.
    ///
    /// Do not probe a siw peer with a READ of no bytes. A siw device that is busy sending answers it wrongly, which
    /// ends the connection. On a network that loses or reorders packets, see
    /// [`Features::TRUE_READ_STATUS`](crate::Features::TRUE_READ_STATUS).
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_READ", "ibv_wr_rdma_read"))]
    pub fn read(into: S, from: RemoteSlice) -> Self {
        Self::new(Op::Read, sys::IBV_WR_RDMA_READ, into, Some(from))
    }
}

impl<S: Scatter> Request<op::Atomic, S> {
    /// An atomic that replaces the aligned 64-bit word at the start of `at` with `new`, if the word equals `expected`.
    /// The word's earlier value lands in `old`, which must be 8 bytes long, in this machine's byte order.
    ///
    /// On a network that loses or repeats packets, see
    /// [`Features::TRUE_READ_STATUS`](crate::Features::TRUE_READ_STATUS).
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP", "ibv_wr_atomic_cmp_swp"))]
    pub fn compare_swap(old: S, at: RemoteSlice, expected: u64, new: u64) -> Self {
        let mut request = Self::new(Op::CompareSwap, sys::IBV_WR_ATOMIC_CMP_AND_SWP, old, Some(at));
        request.header.operands = [expected, new];
        request
    }

    /// An atomic that adds `amount` to the word, wrapping around. Otherwise it is like
    /// [`compare_swap`](Self::compare_swap).
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD", "ibv_wr_atomic_fetch_add"))]
    pub fn fetch_add(old: S, at: RemoteSlice, amount: u64) -> Self {
        let mut request = Self::new(Op::FetchAdd, sys::IBV_WR_ATOMIC_FETCH_AND_ADD, old, Some(at));
        request.header.operands = [amount, 0];
        request
    }
}

macro_rules! outgoing_options {
    ($op:ty, $with_immediate:ident, $alias:literal) => {
        impl<S> Request<$op, S> {
            /// Adds a 32-bit value for the peer's receive completion to carry. A WRITE with such a value consumes one
            /// of the peer's receives. A C peer sees the value in network byte order. Needs
            /// [`Features::IMMEDIATES`](crate::Features::IMMEDIATES).
            #[inline(always)]
            #[doc(alias = $alias)]
            pub fn immediate(self, value: u32) -> Self {
                self.with_word(sys::$with_immediate, value.to_be())
            }

            /// Chooses whether the request gets a completion of its own, as it does by default.
            ///
            /// An unsignalled request costs less. Its buffers, and its failure if any, come with the completion of
            /// the next signalled request, so end each burst with one. The crate signals a request anyway once half
            /// the queue's depth has gone unsignalled. On siw it signals every request of 4 KiB or more, and on
            /// EFA every request.
            #[inline(always)]
            #[doc(alias("IBV_SEND_SIGNALED", "signaled"))]
            pub fn signalled(mut self, signalled: bool) -> Self {
                self.header.flags &= !sys::IBV_SEND_SIGNALED;
                self.header.flags |= if signalled { sys::IBV_SEND_SIGNALED } else { 0 };
                self
            }

            /// Wakes a peer that sleeps for [solicited](crate::Cq::arm_solicited) completions only.
            #[inline(always)]
            #[doc(alias = "IBV_SEND_SOLICITED")]
            pub fn solicited(mut self) -> Self {
                self.header.flags |= sys::IBV_SEND_SOLICITED;
                self
            }
        }
    };
}

outgoing_options!(op::Send, IBV_WR_SEND_WITH_IMM, "ibv_wr_send_imm");
outgoing_options!(op::SendTo<'_>, IBV_WR_SEND_WITH_IMM, "ibv_wr_send_imm");
outgoing_options!(op::Write, IBV_WR_RDMA_WRITE_WITH_IMM, "ibv_wr_rdma_write_imm");

debug_as!([O, S] Request<O, S>, "Request", |this| op: this.header.op, token: this.header.token);
