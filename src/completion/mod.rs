//! Completions: how a work request ended, and its buffers coming back.
//!
//! Polling a [`Cq`](crate::Cq) yields a [`Completion`] for each signalled work request and each receive. The usual
//! steps are to check its status, look at what it was, and reuse its buffers:
//!
//! ```no_run
//! # use rdma_verbs::*;
//! # fn demo(cq: &mut Cq, qp: &mut Qp, free: &mut Bufs) -> Result<()> {
//! for done in cq.poll()? {
//!     done.status()?;
//!     if done.op() == Op::Recv {
//!         println!("{} bytes arrived", done.received());
//!         qp.recv(done.into_bufs(), 0)?;
//!     } else {
//!         free.put(done.into_bufs());
//!     }
//! }
//! # Ok(()) }
//! ```
//!
//! A failed request has a completion too, with its buffers. Dropping a completion frees them.

mod cause;
#[allow(clippy::module_inception)]
mod completion;
mod cqe;
mod fields;
mod op;
mod status;

pub use completion::{Completion, Source};
pub use fields::{Fields, FlowTag, Vlan, WallClock};
pub use op::Op;
pub use status::Status;

pub(crate) use cause::Cause;
pub(crate) use cqe::{Cqe, Extras, IS_DATAGRAM};
