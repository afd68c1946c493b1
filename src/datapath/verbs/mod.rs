//! The provider's functions for posting and polling. No other folder of the safe API calls one, or knows `ibv_send_wr`,
//! `ibv_recv_wr` or `ibv_wc`.
//!
//! The header's inline functions look the provider's function up on every call. These types look it up once.

mod cq;
mod qp;
mod recv;
mod scalable;
mod send;

pub(crate) use cq::ProviderCq;
pub(crate) use scalable::SCALABLE_SEGMENTS;

pub(super) use cq::PollFn;
pub(crate) use qp::ProviderQp;
pub(super) use recv::{ProviderRq, ReceiveRequest, post_shared};
pub(super) use send::{ProviderSq, WindowRequest, WorkRequest, kinds};
