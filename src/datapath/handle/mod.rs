//! Thin owners of the C queues. Each keeps alive what its object was made from, and leaks that if the object cannot be
//! destroyed. A method that fails returns the error number, for its caller to put into words.

mod cq;
mod domain;
mod efadv;
mod mlx5dv;
mod qp;
mod srq;

pub(crate) use cq::{ChannelHandle, CqHandle, not_served};
pub(crate) use domain::{ThreadDomainHandle, XrcdHandle};
pub(crate) use efadv::ah_number;
pub(crate) use qp::{Domain, Parents, QpHandle, QpSpec, RECV, SEND, lock_numbers};
pub(crate) use srq::SrqHandle;
