//! Devices, their ports and addresses, what they can do, and what they report.

mod capabilities;
mod clock;
mod context;
mod diagnosis;
mod dispatcher;
mod event;
mod gid;
mod interfaces;
mod list;
mod plug;
mod port;
mod removal;
mod sysfs;

pub use crate::provider::Features;
pub use capabilities::Capabilities;
pub use clock::Timestamp;
pub use context::Context;
pub use diagnosis::{Check, Finding, diagnose};
pub use event::{CqId, DeviceEvent, DeviceEventKind, DeviceEvents, SrqId, Subject};
pub use gid::{Gid, GidEntry, GidType};
pub use list::{Device, Protocol};
pub use port::{LinkLayer, Mtu, Port, PortState};

pub(crate) use clock::Clock;
pub(crate) use diagnosis::{no_rdma_cm, unusable_towards};
pub(crate) use dispatcher::Watcher;
pub(crate) use gid::GidIdentity;
pub(crate) use list::{device_nodes, spare_descriptors};
