//! Why a process cannot use a device. rdma-core only leaves such a device out of its lists, or says `ENODEV`.

mod cgroup;
mod checks;
mod errors;
mod finding;

pub use checks::diagnose;
pub use finding::{Check, Finding};

pub(crate) use errors::{no_rdma, no_rdma_cm, over_limit, unusable, unusable_towards};
