//! Move lists of pages between machines, in place and over every NIC. Needs the feature `transfer`.
//!
//! This is for KV-cache pages, model weights and storage blocks. One side leases pages to a peer, and the peer pulls
//! them into pages of its own. The engine merges neighbours, stripes the rest over all working paths, and sends a
//! failed path's share again on the others.
//!
//! ```
//! use rdma_verbs::Access;
//! use rdma_verbs::transfer::Engine;
//! # let timeout = std::time::Duration::from_secs(60);
//! # let devices = std::env::var("RDMA_VERBS_DEVICES").expect("scripts/test names the devices");
//! # let device = devices.split('=').next().unwrap();
//!
//! let engine = Engine::builder().devices([device]).copy_on_iwarp().build()?;
//! let pool = engine.pool(4096).access(Access::REMOTE_READ).alloc(64)?;
//! let listener = engine.listen("127.0.0.1:0")?;
//! let address = listener.local_addr();
//!
//! // The source, which would be another process.
//! let mut pages = pool.take_at([9, 2, 40])?;
//! pages.iter_mut().for_each(|page| page.fill(7));
//! let source = std::thread::spawn(move || {
//!     let peer = listener.accept(timeout)?.admit()?;
//!     let (_pages, receipt) = peer.offer(pages, b"request 1")?.wait(timeout)?;
//!     Ok::<_, rdma_verbs::Error>(receipt.bytes)
//! });
//!
//! let peer = engine.connect(address, b"", timeout)?;
//! let pages = peer.next_offer(timeout)?.pull(pool.take(3)?)?.wait(timeout)?;
//! assert!(pages.iter().all(|page| page[..] == [7; 4096]));
//! assert_eq!(source.join().unwrap()?, 3 * 4096);
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! | To | The side that holds still | The side that moves the bytes |
//! |---|---|---|
//! | pull, with READ | [`Peer::offer`] gives a [`Lease`] | [`Offer::pull`] gives a [`Transfer`] |
//! | push, with WRITE | [`Peer::invite`] gives a [`Lease`] | [`Offer::push`] gives a [`Transfer`] |
//!
//! # When pages come back
//!
//! [`Pages`] go in by value. You get them back, or their pool does, only when no request of their transfer can touch
//! them. So pages are safe to reuse after a cancellation, a timeout or a drop.
//!
//! - A [`Transfer`] ends when each of its work requests has completed, or that request's queue pair has been destroyed.
//! - A [`Lease`] ends when the peer has finished. If it ends sooner, or a push to it fails, the engine first destroys
//!   its own queue pairs to that peer.
//!
//! # Async
//!
//! A `Transfer` and a `Lease` are futures, and each other call that waits has a form that ends in `_async`. They work
//! with tokio or any other executor, since each [`Peer`] has its own thread.
//!
//! `docs/transfer.md` has the failure handling, what a peer can reach, the limits and the wire format.

#![forbid(unsafe_code)]

// Each of these uses only those before it.
mod wire;

mod settings;
mod signal;
mod stats;

mod control;
mod nic;
mod pairing;
mod plan;

mod channel;

mod shared;

mod jobs;

mod link;

mod paths;

mod schedule;

mod driver;

mod pending;

mod lease;
mod offer;

mod peer;

mod listener;

mod engine;

pub use engine::{Engine, EngineBuilder};
pub use lease::{Lease, Receipt, Ticket};
pub use listener::{Applicant, Listener};
pub use offer::{Offer, Transfer};
pub use peer::Peer;
pub use plan::Extent;
pub use stats::PathStats;

#[doc(no_inline)]
pub use crate::memory::pool::{Page, Pages, Pool, PoolBuilder};
