//! Queue pairs: building them, connecting them, and posting work requests.
//!
//! 1. Build a [`Qp`] with [`Pd::qp`](crate::Pd::qp), naming the completion queues that it reports to.
//! 2. Post receives with [`Qp::recv`], so that they are ready before the peer can send.
//! 3. Connect it, either through a [`CmId`](crate::CmId), or by exchanging [`Endpoint`]s and calling
//!    [`QpControl::connect`].
//! 4. Post with [`Qp::send`], [`Qp::write`], [`Qp::read`], [`Qp::post`] or [`Qp::batch`], and poll the completion
//!    queue.
//!
//! | To | See |
//! |---|---|
//! | send and receive on different threads | [`Qp::split`] |
//! | serve many connections from one pool of receives | [`Srq`] |
//! | send datagrams | [`QpBuilder::datagram`], [`Ah`], [`Destination`](crate::Destination) |
//! | use AWS's EFA | [`QpBuilder::scalable`], [`Scalable`](crate::Scalable) |
//! | let a peer fill one of your buffers | [`Loan`] |
//! | find out why a queue pair failed | [`QpControl::failure`] |
//! | use XRC, raw packets or thread domains | [`ext`] |

mod ah;
mod attr;
mod builder;
mod capacity;
mod control;
mod create;
mod end;
mod endpoint;
pub mod ext;
mod failure;
mod halves;
#[allow(unsafe_code)]
mod handle;
mod loan;
mod modify;
mod pages;
mod pair;
mod path;
mod posting;
mod scalable;
pub(crate) mod settings;
mod shared;
mod srq;
mod srq_recovery;
mod transition;

pub use ah::Ah;
pub use attr::{QpAttr, QpInfo, QpState};
pub use builder::QpBuilder;
pub use control::QpControl;
pub use endpoint::Endpoint;
pub use halves::{RecvQueue, SendQueue};
pub use loan::Loan;
pub use pair::Qp;
pub use path::{AhAttr, Rate};
pub use srq::{Srq, SrqBuilder, SrqInfo};

pub use crate::datapath::Batch;

pub(crate) use ext::Ece;
pub(crate) use shared::{QpShared, WeakQp};
