//! Safe RDMA for InfiniBand, RoCE and iWARP, at the cost of C, over libibverbs and librdmacm.
//!
//! | For | Start from |
//! |---|---|
//! | Messages and one-sided operations, as easy as sockets | [`Connection`], [`Listener`] |
//! | Bytes, with `io::Read` and `io::Write` | [`Stream`] |
//! | Async | the module `tokio`, with the feature of that name |
//! | Lists of pages, over several NICs | the module `transfer`, with the feature of that name |
//! | Verbs | the modules below |
//! | The counterpart of a C function | a search for its name; [`sys`] has the function itself |
//!
//! # The verbs layer
//!
//! A verbs program takes these steps, and each has a module that explains it. Every name in those modules is also at
//! the crate's root.
//!
//! 1. Open a [`device`], or let [`cm`] find the one that reaches your peer.
//! 2. Register [`memory`].
//! 3. Create a completion queue ([`cq`]) and a queue pair ([`qp`]), and connect it.
//! 4. Post a work [`request`], and poll for its [`completion`].
//!
//! Posting moves a [`Buf`] into the queue, and its [`Completion`] hands it back.
//!
//! ```
//! use rdma_verbs::{CmId, Cq, Pd, Qp, Result};
//! use std::time::Duration;
//!
//! const TIMEOUT: Duration = Duration::from_secs(30);
//!
//! fn queues(id: &CmId) -> Result<(Pd, Cq, Qp)> {
//!     let context = id.context()?;
//!     let (pd, cq) = (context.alloc_pd()?, context.cq(32).build()?);
//!     let qp = pd.qp().send_depth(16).recv_depth(16).build(&cq, &cq)?;
//!     Ok((pd, cq, qp))
//! }
//!
//! # let devices = std::env::var("RDMA_VERBS_DEVICES").expect("scripts/test names the devices");
//! # for ip in devices.split(',').filter_map(|device| Some(device.split_once('=')?.1)) {
//! // `ip` is an address of an RDMA device.
//! let listener = CmId::listening((ip, 7471))?;
//! let server = std::thread::spawn(move || -> Result<Vec<u8>> {
//!     let id = listener.next_request(TIMEOUT)?;
//!     let (pd, mut cq, mut qp) = queues(&id)?;
//!     qp.recv(pd.alloc(4096)?.into_buf()?, 0)?;
//!     id.accept(&qp, &[], TIMEOUT)?;
//!
//!     let done = cq.wait_one(TIMEOUT)?;
//!     done.status()?;
//!     id.wait_disconnected(TIMEOUT)?;
//!     Ok(done.into_bufs().flat_map(|buf| buf.to_vec()).collect())
//! });
//!
//! let id = CmId::resolved((ip, 7471), TIMEOUT)?;
//! let (pd, mut cq, mut qp) = queues(&id)?;
//! id.connect(&qp, &[], TIMEOUT)?;
//! let mut buf = pd.alloc(4096)?.into_buf()?;
//! buf.set(b"hello")?;
//! qp.send(buf, 0)?;
//! cq.wait_one(TIMEOUT)?.status()?;
//! id.disconnect()?;
//!
//! assert_eq!(server.join().expect("the server does not panic")?, b"hello");
//! # }
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! # Which memory
//!
//! | You want to | Use | From |
//! |---|---|---|
//! | Fill bytes and send them, or receive and look at them | [`Buf`] | [`Pd::alloc`] or [`Pd::register`], then [`Mr::into_bufs`] |
//! | Send the same bytes many times, or let peers read them | [`Frozen`] | [`Mr::freeze`] |
//! | Let peers write | [`Shared`] | [`Pd::alloc_shared`] |
//! | READ from a peer, on every transport | [`Shared`] | [`Pd::alloc_for_reads`] |
//! | Let a peer fill a `Buf`, with no copy | [`Loan`] | [`Qp::lend`] |
//! | Use a GPU's memory | [`DeviceRegion`] | [`Pd::register_dmabuf`] |
//! | Register constant bytes or a mapped file in place | [`Frozen`] | [`Pd::register_read_only`] |
//! | Use a tensor, or other memory that you do not own | [`DeviceRegion`] | [`Pd::register_foreign`] |
//! | Move the same pages through several devices | [`pool::Pool`] | [`pool::PoolBuilder`] |
//! | Send a few bytes with no registration | `&[u8]` | up to [`QpControl::max_inline`] |
//!
//! A frozen, shared or device region is [attached](QpControl::attach) to a queue pair once, and requests then name
//! [`Span`]s of it. A peer's memory is named by a [`RemoteSlice`].
//!
//! Handles are owned and `Send`, and can be dropped in any order. Devices differ, so test their [`Capabilities`].
//! Using a feature that a device lacks gives an [`Error`] that names both.
//!
//! Sizes and offsets in bytes are `usize`. A call that runs out of time fails with [`ErrorKind::TimedOut`]. The
//! exception is `wait` on a queue or a channel, which returns an empty result, so that an event loop can call it with
//! no timeout error to handle.

#![deny(unsafe_code)]

// Each of these uses only those before it.
#[allow(unsafe_code)]
pub mod sys;

mod error;

mod util;

#[forbid(unsafe_code)]
mod provider;

pub mod device;

pub mod memory;

#[forbid(unsafe_code)]
pub mod completion;

#[allow(unsafe_code)]
mod ledger;

#[forbid(unsafe_code)]
pub mod request;

#[allow(unsafe_code)]
mod datapath;

#[forbid(unsafe_code)]
pub mod cq;

pub mod qp;

pub mod cm;

#[allow(unsafe_code)]
mod raw;

#[cfg(feature = "rdma-sys")]
pub mod rdma_sys;

pub mod net;

#[cfg(feature = "transfer")]
pub mod transfer;

#[cfg(feature = "tokio")]
pub mod tokio;

#[cfg(doctest)]
mod compile_fail;
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
#[cfg(doctest)]
#[doc = include_str!("../docs/connections.md")]
mod connections {}
#[cfg(doctest)]
#[doc = include_str!("../docs/direct.md")]
mod direct {}
#[cfg(doctest)]
#[doc = include_str!("../docs/efa.md")]
mod efa {}
#[cfg(doctest)]
#[doc = include_str!("../docs/guide.md")]
mod guide {}
#[cfg(all(doctest, feature = "transfer"))]
#[doc = include_str!("../docs/transfer.md")]
mod transfer_page {}

pub use error::{Error, ErrorKind, Refused, Result};
pub use raw::{RawCq, RawQp};
pub use util::Ownership;
#[doc(no_inline)]
pub use {cm::*, completion::*, cq::*, device::*, memory::*, net::*, qp::ext::*, qp::*, request::*};
