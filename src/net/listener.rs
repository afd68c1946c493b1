//! Accepting connections.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::Connection;
use super::failure;
use super::handshake::{Acceptor, unknown_name};
use super::options::ConnectionOptions;
use super::signals::sleep;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pd;

/// Accepts [`Connection`]s. For bytes, turn each [`into_stream`](Connection::into_stream).
///
/// Handshakes run side by side, inside the accepting calls: a client's `connect` waits for one, and a client that is
/// silent or speaks another protocol holds up nobody. The descriptor is readable when
/// [`try_accept`](Self::try_accept) has something to do.
pub struct Listener(Acceptor);

impl Listener {
    /// Listens on the address of an RDMA device, or on the unspecified one for all. With port 0 the system picks one.
    ///
    /// # Errors
    /// [`NoDevice`](ErrorKind::NoDevice) if no RDMA device has the address, and so for a loopback address such as
    /// 127.0.0.1, through which rdma_cm connects nothing; [`AddrInUse`](ErrorKind::AddrInUse);
    /// [`InvalidInput`](ErrorKind::InvalidInput) for an unknown name.
    pub fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new())
    }

    /// Like [`bind`](Self::bind), with the settings of the connections that it accepts.
    ///
    /// # Errors
    /// As there; [`InvalidInput`](ErrorKind::InvalidInput) for a setting that is out of range.
    pub fn bind_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        let addresses: Vec<_> = address.to_socket_addrs().map_err(|cause| unknown_name(Some(cause)))?.collect();
        Acceptor::new(&addresses, options).map(Self)
    }

    /// Waits for the next connection. A client that fails its handshake is skipped; see
    /// [`take_error`](Self::take_error).
    ///
    /// # Errors
    /// [`Exhausted`](ErrorKind::Exhausted) or [`LockedMemory`](ErrorKind::LockedMemory) if a client had to be turned
    /// away for that, after which the listener still works; [`DeviceFailed`](ErrorKind::DeviceFailed).
    pub fn accept(&self) -> Result<Connection> {
        self.accept_timeout(Duration::MAX)
    }

    /// Like [`accept`](Self::accept), for at most `timeout`.
    ///
    /// # Errors
    /// As there; [`TimedOut`](ErrorKind::TimedOut).
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        let start = Instant::now();
        loop {
            if let Some(link) = self.0.accept()? {
                return Ok(Connection(link));
            }
            let Some(left) = timeout.checked_sub(start.elapsed()) else {
                return Err(failure!(TimedOut, "nobody connected to {} within {timeout:?}", self.0.local));
            };
            sleep(&mut [PollFd::new(self, PollFlags::IN)], Some(left))?;
        }
    }

    /// Like [`accept`](Self::accept), without waiting.
    ///
    /// # Errors
    /// As there; [`WouldBlock`](ErrorKind::WouldBlock).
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

    /// The domain that its connections will share, to register regions before the first one comes.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) without [`ConnectionOptions::shared_pd`], or on the unspecified address.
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
