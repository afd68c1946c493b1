//! The rings of an EFA device, for SRD. `efadv_query_qp_wqs` and `efadv_query_cq` find them. Every number in them is
//! little-endian.
//!
//! The device copies an entry before it starts on it. So a ring is written in order, though its requests complete in
//! any order. An entry carries an identifier of 16 bits, which its completion repeats.

mod cq;
mod layout;
mod recv;
mod send;

pub(in crate::datapath) use cq::{Cq, CqLayout};
pub(in crate::datapath) use layout::{QpLayout, next_generation};
pub(in crate::datapath) use recv::Rq;
pub(in crate::datapath) use send::Sq;

pub(crate) use layout::MOST_INLINE;
