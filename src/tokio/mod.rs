//! Connections and verbs for the tokio runtime; needs the feature `tokio`.
//!
//! Every future is `Send`, any number can be in flight on one object, and one that is dropped loses no message and no
//! completion. So a timeout is `tokio::time::timeout`. Nothing runs in the background: a connection moves on while one
//! of its futures is awaited.
//!
//! The runtime needs its I/O driver: without it, making any of these types panics, as making tokio's own sockets does.
//! The time driver is not used.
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
#[path = "mailbox.rs"]
mod sorted;
mod stream;
mod timer;
mod watched;

pub use connection::Connection;
pub use cq::Cq;
pub use events::{DeviceEvents, EventChannel};
pub use listener::Listener;
pub use stream::{ReadHalf, Stream, WriteHalf};
