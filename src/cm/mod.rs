//! Connecting by IP address, through librdmacm.
//!
//! The crate makes its own queue pairs and connects them by number. An identifier's `qp` stays null, since librdmacm
//! discards errors when it destroys one, and touches it while reading events.

mod address;
mod blocking;
mod channel;
mod dial;
mod event;
mod handshake;
mod id;
mod mtu;
mod multicast;
mod options;
mod redial;
mod resolve;

pub use address::{AddrInfo, PortSpace};
pub use channel::EventChannel;
pub use event::{CmEvent, CmEventKind, CmKey, DatagramPeer, Established};
pub use id::CmId;
pub use multicast::{Membership, MulticastGroup};

pub(crate) use address::{from_c as socket_address, unknown_name};
pub(crate) use redial::Redials;
