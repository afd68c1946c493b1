//! What every layer needs.

pub(crate) mod exit;
pub(crate) mod fork;
pub(crate) mod handle;
mod macros;
mod sequence;
pub(crate) mod wait;

pub use handle::Ownership;

pub(crate) use exit::at_exit;
pub(crate) use fork::InChild;
pub(crate) use handle::Object;
pub(crate) use handle::c_enum;
pub(crate) use handle::check;
pub(crate) use handle::debug_as;
pub(crate) use handle::errno;
pub(crate) use handle::lock;
pub(crate) use handle::string;
pub(crate) use macros::{rarely, trace};
pub(crate) use sequence::tick;
