//! Accepting connections.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::Connection;
use super::engine::Acceptor;
use super::options::ConnectionOptions;
use crate::cm::unknown_name;
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Pd;
use crate::util::fd::sleep;

/// Accepts [`Connection`]s. For a stream of bytes, call [`into_stream`](Connection::into_stream) on each.
///
/// Handshakes run inside the accepting calls, so a client's `connect` returns only while you are accepting. They run
/// side by side, so a client that is silent or speaks another protocol holds up no other. In an event loop, the
/// listener's descriptor is readable when [`try_accept`](Self::try_accept) has something to do.
pub struct Listener(Acceptor);

impl Listener {
    /// Listens on an address of one RDMA device, or on the unspecified address for all. With port 0 the system picks a
    /// port.
    ///
    /// # Errors
    /// - [`NoDevice`](ErrorKind::NoDevice) if no RDMA device has the address. That includes loopback addresses such as
    ///   127.0.0.1, through which rdma_cm connects nothing.
    /// - [`AddrInUse`](ErrorKind::AddrInUse) if the port is taken.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) for an unknown name.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new())
    }

    /// Like [`bind`](Self::bind), with options for the connections that it accepts.
    ///
    /// # Errors
    /// Those of `bind`, and [`InvalidInput`](ErrorKind::InvalidInput) for an option that is out of range.
    pub fn bind_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        let addresses: Vec<_> = address.to_socket_addrs().map_err(|cause| unknown_name(Some(cause)))?.collect();
        Acceptor::new(&addresses, options).map(Self)
    }

    /// Waits for the next connection. A client that fails its handshake is skipped, and
    /// [`take_error`](Self::take_error) says why.
    ///
    /// # Errors
    /// - [`Exhausted`](ErrorKind::Exhausted) or [`LockedMemory`](ErrorKind::LockedMemory) if a client had to be turned
    ///   away for lack of descriptors or memory. The listener still works.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) likewise, if [`ConnectionOptions::pd`] has no domain for the device
    ///   that a client came through.
    /// - [`DeviceFailed`](ErrorKind::DeviceFailed).
    pub fn accept(&self) -> Result<Connection> {
        self.accept_timeout(Duration::MAX)
    }

    /// Like [`accept`](Self::accept), for at most `timeout`.
    ///
    /// # Errors
    /// Those of `accept`, and [`TimedOut`](ErrorKind::TimedOut).
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        let start = Instant::now();
        loop {
            if let Some(socket) = self.0.accept()? {
                return Ok(Connection(socket));
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else {
                return Err(error!(TimedOut, "nobody connected to {} within {timeout:?}", self.0.local));
            };
            sleep(&mut [PollFd::new(self, PollFlags::IN)], Some(left))?;
        }
    }

    /// Like [`accept`](Self::accept), without waiting.
    ///
    /// # Errors
    /// Those of `accept`, and [`WouldBlock`](ErrorKind::WouldBlock).
    pub fn try_accept(&self) -> Result<Connection> {
        self.0.accept()?.map(Connection).ok_or_else(|| ErrorKind::WouldBlock.into())
    }

    /// Why the last client was skipped, if one was since this was last called.
    pub fn take_error(&self) -> Option<Error> {
        self.0.take_error()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local
    }

    /// The protection domain that its connections will share, so that you can register regions before accepting one.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) without [`ConnectionOptions::shared_pd`] or
    /// [`ConnectionOptions::pd`], or on the unspecified address.
    pub fn pd(&self) -> Result<Pd> {
        self.0.pd()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local", &self.0.local).finish()
    }
}
