//! Connections that work like sockets: [`Connection`] for messages and one-sided operations, [`Stream`] for bytes, and
//! [`Listener`] to accept either.
//!
//! They register memory, post receives and apply flow control for you, and behave the same on InfiniBand, RoCE and
//! iWARP. They speak a protocol of their own, so both ends need this crate. To talk to any other verbs program, use
//! [`CmId`](crate::CmId) and [`Qp`](crate::Qp).
//!
//! ```no_run
//! use rdma_verbs::{Connection, Listener, Result};
//!
//! fn server() -> Result<()> {
//!     let client = Listener::bind("0.0.0.0:7471")?.accept()?;
//!     while let Some(message) = client.recv()? {
//!         client.send(&message)?;
//!     }
//!     client.close()
//! }
//!
//! fn client() -> Result<()> {
//!     let server = Connection::connect("192.0.2.1:7471")?;
//!     server.send(b"hello")?;
//!     println!("{:?}", server.recv()?);
//!     server.close()
//! }
//! ```
//!
//! [`ConnectionOptions`] has the limits and timeouts. The feature `tokio` adds the same types with async calls.

#![forbid(unsafe_code)]

// Each of these uses only those before it. `protocol` is a state machine with no I/O, `engine` runs it on a device, and
// the rest are the public calls.
mod protocol;

mod options;

pub(crate) mod engine;

mod connection;

mod listener;
mod stream;

pub use connection::Connection;
pub use listener::Listener;
pub use options::ConnectionOptions;
pub use protocol::Message;
pub use stream::{ReadHalf, Stream, WriteHalf};
