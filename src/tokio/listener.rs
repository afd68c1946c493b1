//! Accepting connections in a task.

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use tokio::net::{ToSocketAddrs, lookup_host};

use super::connection::Connection;
use super::driver::Driver;
use super::watched::Watched;
use crate::cm::unknown_name;
use crate::error::{Error, Result};
use crate::memory::Pd;
use crate::net::ConnectionOptions;
use crate::net::engine::Acceptor;

/// The async form of [`Listener`](crate::Listener), which accepts [`Connection`]s.
pub struct Listener {
    watched: Watched,
    acceptor: Acceptor,
}

impl Listener {
    /// Listens on `address`.
    ///
    /// # Errors
    /// As [`Listener::bind`](crate::Listener::bind).
    pub async fn bind(address: impl ToSocketAddrs) -> Result<Self> {
        Self::bind_with(address, &ConnectionOptions::new()).await
    }

    /// Like [`bind`](Self::bind), with options for the connections that it accepts.
    ///
    /// # Errors
    /// As [`Listener::bind_with`](crate::Listener::bind_with).
    pub async fn bind_with(address: impl ToSocketAddrs, options: &ConnectionOptions) -> Result<Self> {
        let addresses: Vec<_> = lookup_host(address).await.map_err(|cause| unknown_name(Some(cause)))?.collect();
        let acceptor = Acceptor::new(&addresses, options)?;
        Ok(Self { watched: Watched::new([acceptor.as_fd()], Arc::default())?, acceptor })
    }

    /// Waits for the next connection. Dropping the future loses no connection.
    ///
    /// # Errors
    /// As [`Listener::accept`](crate::Listener::accept).
    pub async fn accept(&self) -> Result<Connection> {
        Driver::new(self.watched.until(|| self.acceptor.accept()).await?).map(Connection::new)
    }

    /// Why the last client was skipped, if one was since this was last called.
    pub fn take_error(&self) -> Option<Error> {
        self.acceptor.take_error()
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.acceptor.local
    }

    /// The protection domain that its connections will share.
    ///
    /// # Errors
    /// As [`Listener::pd`](crate::Listener::pd).
    pub fn pd(&self) -> Result<Pd> {
        self.acceptor.pd()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").field("local", &self.acceptor.local).finish()
    }
}
