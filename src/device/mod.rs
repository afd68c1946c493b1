//! Finding and opening an RDMA device, and asking what it can do.
//!
//! Start with [`Device::list`] or [`Context::open`]. A [`Context`] is an open device. Protection domains and completion
//! queues are made from it, and everything else from those. If you connect through rdma_cm, take the context from
//! [`CmId::context`](crate::CmId::context) instead, because the route to the peer decides which device is used.
//!
//! ```
//! use rdma_verbs::{Device, Features};
//!
//! for device in Device::list()? {
//!     let context = device.open()?;
//!     let has_atomics = context.capabilities().has(Features::ATOMICS);
//!     for port in context.ports()? {
//!         println!("{} port {}: {:?}, atomics: {has_atomics}", device.name(), port.number, port.state);
//!     }
//! }
//! # Ok::<(), rdma_verbs::Error>(())
//! ```
//!
//! | To | Call | Which gives |
//! |---|---|---|
//! | Learn the device's limits and features | [`Context::capabilities`] | [`Capabilities`], [`Features`] |
//! | See whether a link is up, and its MTU | [`Context::port`] | [`Port`] |
//! | Choose a source address | [`Context::gid_towards`], [`Context::gids`] | [`GidEntry`] |
//! | Hear of link changes and failed queue pairs | [`Context::events`] | [`DeviceEvent`] |
//! | Read the clock that stamps completions | [`Context::now`] | [`Timestamp`] |
//! | Find out why a device is missing | [`diagnose`] | [`Finding`] |
//!
//! Devices differ a great deal, so test for the [`Features`] that you need and not for a vendor or a protocol. A call
//! that needs a missing feature fails with [`Unsupported`](crate::ErrorKind::Unsupported), and the error names it.

mod capabilities;
mod clock;
mod context;
mod descriptors;
mod diagnosis;
mod dispatcher;
mod event;
mod event_queue;
mod gid;
#[allow(unsafe_code)]
mod handle;
mod interfaces;
mod location;
mod open;
#[allow(unsafe_code)]
mod owner;
mod port;
mod removal;
mod sysfs;

pub use crate::provider::Features;
pub use capabilities::{Capabilities, Protocol};
pub use clock::Timestamp;
pub use context::Context;
pub use diagnosis::{Check, Finding, diagnose};
pub use event::{CqId, DeviceEvent, DeviceEventKind, SrqId, Subject};
pub use event_queue::DeviceEvents;
pub use gid::{Gid, GidEntry, GidType};
pub use open::Device;
pub use port::{LinkLayer, Mtu, Port, PortState};

pub(crate) use clock::Clock;
pub(crate) use descriptors::{device_nodes, spare_descriptors};
pub(crate) use diagnosis::{no_rdma_cm, unusable_towards};
pub(crate) use dispatcher::Watcher;
pub(crate) use gid::GidIdentity;
pub(crate) use handle::ContextHandle;
pub(crate) use location::Location;
pub(crate) use open::refuse_efa_alone;
pub(crate) use owner::Owner;
pub(crate) use removal::Fate;
