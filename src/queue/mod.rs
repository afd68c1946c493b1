//! Queues: where requests go in and completions come out.

mod admit;
mod ah;
mod attach;
mod attr;
mod batch;
mod budget;
mod cause;
mod channel;
mod completion;
mod control;
mod cq;
mod cq_builder;
mod cq_shared;
mod dislodge;
mod endpoint;
mod fields;
mod flow;
mod flow_rule;
mod intake;
#[cfg(all(test, loom))]
mod interleavings;
mod ledger;
mod loan;
mod provider;
mod qp;
mod qp_builder;
mod qp_create;
mod qp_end;
mod qp_failure;
mod qp_grant;
mod qp_shared;
mod raw;
mod recv;
mod request;
mod retire;
mod salvage;
mod scatter_to_cqe;
mod scratch;
mod segments;
mod send;
pub(crate) mod settings;
mod srq;
mod srq_builder;
mod srq_shared;
mod sync;
mod thread_domain;
mod transition;
mod transport;
mod tray;
mod tuning;
mod xrc;

pub use ah::{Ah, AhAttr, Destination, Rate};
pub use attach::{Attachable, Attached, Span, Writable};
pub use attr::{QpAttr, QpInfo, QpState};
pub use batch::Batch;
pub use channel::CompletionChannel;
pub use completion::{Completion, Op, Source, Status};
pub use control::QpControl;
pub use cq::Cq;
pub use cq_builder::CqBuilder;
pub use endpoint::Endpoint;
pub use fields::{Fields, FlowTag, Vlan, WallClock};
pub use flow::{Flow, FlowCount, FlowCounters};
pub use flow_rule::FlowRule;
pub use loan::Loan;
pub use qp::Qp;
pub use qp_builder::QpBuilder;
pub use raw::{RawCq, RawQp};
pub use recv::RecvQueue;
pub use request::{PostError, Request, op};
pub use retire::Completions;
pub use segments::{Gather, Scatter};
pub use send::SendQueue;
pub use srq::{Srq, SrqInfo};
pub use srq_builder::SrqBuilder;
pub use thread_domain::{LocalQp, ThreadDomain};
pub use transport::{Carries, Connected, Datagram, RawPacket, Reliable, Transport, Unreliable, XrcRecv, XrcSend};
pub use tuning::{Ece, RateLimit};
pub use xrc::XrcDomain;

pub(crate) use qp_shared::{Link, QpShared};

/// Marks a branch as unlikely.
#[cold]
#[inline]
fn rarely() {}
