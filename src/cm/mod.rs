//! Connect queue pairs by IP address and port, with the RDMA connection manager (rdma_cm).
//!
//! A [`CmId`] plays the part of a socket. It finds the device that reaches a peer, exchanges queue pair numbers with
//! that peer, and takes your [`Qp`](crate::Qp) through its states. The data then flows through the queue pair, and the
//! `CmId` only reports the end of the connection. The same code works on InfiniBand, RoCE and iWARP.
//!
//! If you only need messages or a byte stream, [`Connection`](crate::Connection) does all of this for you.
//!
//! # The steps of a connection
//!
//! Events are in brackets.
//!
//! ```text
//! client                                       server
//!                                              CmId::listening(address)
//! CmId::resolved(address)
//!   [Resolved]
//! create a Qp on id.context()
//! id.connect(&qp) ---------- request --------> [Request(id)], from next_request()
//!                                              create a Qp on id.context(), post receives
//!   [Established] <--------- answer ---------- id.accept(&qp)
//!                 ---------- ready ----------> [Established]
//!
//!                 <==== SEND, WRITE, READ ====>
//!
//! id.disconnect() ---------------------------> [Disconnected]
//!   [Disconnected] <--------------------------
//! ```
//!
//! The request and the answer can each carry a few bytes of *private data*, such as an rkey. A server can
//! [`reject`](CmId::reject) a request instead, and any step can end in a [`Failed`](CmEventKind::Failed) event. Use the
//! address of an RDMA device even within one machine: rdma_cm does not connect through 127.0.0.1.
//!
//! ```
//! # use rdma_verbs::*;
//! # let timeout = std::time::Duration::from_secs(30);
//! # let devices = std::env::var("RDMA_VERBS_DEVICES").expect("scripts/test names the devices");
//! # let ip = devices.split(['=', ',']).nth(1).unwrap();
//! fn queues(id: &CmId) -> Result<(Qp, Cq)> {
//!     let context = id.context()?;
//!     let cq = context.cq(32).build()?;
//!     Ok((context.alloc_pd()?.qp().build(&cq, &cq)?, cq))
//! }
//!
//! // `ip` is an address of an RDMA device.
//! let listener = CmId::listening((ip, 0))?;
//! let address = listener.local_addr().expect("it is bound");
//! let client = std::thread::spawn(move || {
//!     let id = CmId::resolved(address, timeout)?;
//!     let (mut qp, _cq) = queues(&id)?;
//!     id.connect(&qp, &[], timeout)?;
//!     qp.send(b"hello", 0)?;
//!     id.wait_disconnected(timeout)
//! });
//!
//! let id = listener.next_request(timeout)?;
//! let (mut qp, mut cq) = queues(&id)?;
//! qp.recv(qp.pd().alloc(64)?.into_buf()?, 0)?;
//! id.accept(&qp, &[], timeout)?;
//! let done = cq.wait_one(timeout)?;
//! done.status()?;
//! assert_eq!(done.into_bufs().next().as_deref(), Some(&b"hello"[..]));
//! id.disconnect()?;
//! # client.join().unwrap()?;
//! # Ok::<(), Error>(())
//! ```
//!
//! # Blocking or event-driven
//!
//! An identifier with a channel of its own can block, as in the example. To serve many connections from one thread,
//! create them [`with_channel`](CmId::with_channel) on one [`EventChannel`], start each step, and read the outcomes
//! with [`EventChannel::wait`].
//!
//! | Blocking call | Event-driven call | Event |
//! |---|---|---|
//! | [`resolve`](CmId::resolve) | [`start_resolve`](CmId::start_resolve) | [`Resolved`](CmEventKind::Resolved) |
//! | [`connect`](CmId::connect) | [`start_connect`](CmId::start_connect) | [`Established`](CmEventKind::Established) |
//! | [`next_request`](CmId::next_request) | | [`Request`](CmEventKind::Request) |
//! | [`accept`](CmId::accept) | [`start_accept`](CmId::start_accept) | [`Established`](CmEventKind::Established) |
//! | [`join`](CmId::join) | [`start_join`](CmId::start_join) | [`Joined`](CmEventKind::Joined) |
//! | [`wait_disconnected`](CmId::wait_disconnected) | | [`Disconnected`](CmEventKind::Disconnected) |
//!
//! **Keep reading events while a connection is open.** On InfiniBand and RoCE, a queue pair that is only receiving
//! does not notice that its peer has gone. Its receives are flushed when you read the `Disconnected` event.
//!
//! # Datagrams and multicast
//!
//! In [`PortSpace::UDP`], `connect` looks up the server's datagram queue pair and returns it as a [`DatagramPeer`].
//! [`join`](CmId::join) returns the same for a multicast group.

mod address;
mod blocking;
mod channel;
mod event;
mod failure;
#[allow(unsafe_code)]
pub(crate) mod handle;
mod handshake;
mod id;
mod lookup;
mod mtu;
mod multicast;
mod overdue;
mod redial;
mod state;
mod steps;

pub use address::{DatagramPeer, PortSpace};
pub use channel::EventChannel;
pub use event::{CmEvent, CmEventKind, Established};
pub use id::CmId;
pub use lookup::AddrInfo;
pub use multicast::{Membership, MulticastGroup};
pub use state::CmKey;

pub(crate) use address::{first_that_works, unknown_name};
pub(crate) use redial::Redials;
