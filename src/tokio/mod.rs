//! Async connections and verbs for the tokio runtime. This module needs the feature `tokio`.
//!
//! [`Listener`], [`Connection`] and [`Stream`] are the async forms of the types in [`net`](crate::net), and can talk to
//! the blocking ones. For the verbs layer, [`Cq`] awaits completions, [`EventChannel`] the events of rdma_cm, and
//! [`DeviceEvents`] those of a device.
//!
//! Every future is `Send`, and any number can be in flight on one object. Dropping a future loses no message and no
//! completion, so use `tokio::time::timeout` for timeouts. Nothing runs in the background: a connection makes progress
//! while you await one of its futures.
//!
//! The runtime needs its I/O driver. Without it, making any of these types panics, as it does for tokio's own sockets.
//! The time driver is not needed.
//!
//! ```no_run
//! # use rdma_verbs::ErrorKind;
//! # async fn demo() -> rdma_verbs::Result<()> {
//! let listener = rdma_verbs::tokio::Listener::bind("0.0.0.0:7471").await?;
//! loop {
//!     let connection = match listener.accept().await {
//!         // One client too many has been turned away, and the listener still works.
//!         Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::LockedMemory) => continue,
//!         accepted => accepted?,
//!     };
//!     tokio::spawn(async move {
//!         while let Some(message) = connection.recv().await? {
//!             connection.send(&message).await?;
//!         }
//!         connection.close().await
//!     });
//! }
//! # }
//! ```

#![forbid(unsafe_code)]

mod connection;
mod cq;
mod driver;
mod events;
mod listener;
mod mailbox;
mod stream;
mod timer;
mod watched;

pub use connection::Connection;
pub use cq::Cq;
pub use events::{DeviceEvents, EventChannel};
pub use listener::Listener;
pub use stream::{ReadHalf, Stream, WriteHalf};
