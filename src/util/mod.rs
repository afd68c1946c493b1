//! Helpers that every layer uses, and that know nothing of RDMA beyond rdma-core's calling conventions.

mod copy;
pub(crate) mod fd;
pub(crate) mod fork;
#[allow(unsafe_code)]
pub(crate) mod handle;
mod macros;
mod range;
mod sync;
pub(crate) mod wait;

pub use handle::Ownership;

pub(crate) use crate::sys::os::at_exit;
pub(crate) use crate::sys::string;
pub(crate) use copy::copy_short;
pub(crate) use fork::InChild;
pub(crate) use handle::{Live, Object, calls, check, errno, find_loaded};
pub(crate) use macros::{c_enum, debug_as, rarely, trace};
pub(crate) use range::within;
pub(crate) use sync::{lock, tick};
