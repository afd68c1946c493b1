//! Safe RDMA verbs at the cost of C.

#[cfg(feature = "rdma-sys")]
pub mod rdma_sys;
pub mod sys;
#[cfg(feature = "tokio")]
pub mod tokio;

#[cfg(doctest)]
mod compile_fail;
mod error;
mod ffi;
mod wait;

mod cm;
mod device;
mod memory;
mod net;
mod queue;

pub use cm::*;
pub use device::*;
pub use error::{Error, ErrorKind, Refused, Result};
pub use ffi::Ownership;
pub use memory::*;
pub use net::{Connection, ConnectionOptions, Listener, Message, ReadHalf, Stream, WriteHalf};
pub use queue::*;
