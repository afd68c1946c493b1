//! Registered memory, and who may touch it.

mod backing;
mod buf;
mod builder;
mod device_memory;
mod device_region;
mod fork;
mod frozen;
mod mr;
mod mw;
mod pd;
mod prefetch;
mod region;
mod remote;
mod shared;

pub use buf::{Buf, Bufs};
pub use builder::MrBuilder;
pub use device_memory::DeviceMemory;
pub use device_region::{DeviceRegion, NullRegion};
pub use fork::ForkSafety;
pub use frozen::Frozen;
pub use mr::Mr;
pub use mw::{Mw, MwType};
pub use pd::Pd;
pub use prefetch::Prefetch;
pub use region::{Access, Memory};
pub use remote::RemoteSlice;
pub use shared::Shared;

pub(crate) use buf::GRH_LEN;
pub(crate) use region::Registration;
pub(crate) use remote::bounds;
