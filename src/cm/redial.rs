//! Connection attempts that are worth repeating with a new identifier.
//!
//! iWARP shares TCP's ports, but rdma_cm picks a local port without asking TCP, so `rdma_connect` can fail on a port
//! that an earlier connection still holds. On RoCE, a server can reject a request to ask for a lower MTU.

use std::fmt::Display;
use std::net::SocketAddr;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with};

use crate::device::{Context, Protocol};
use crate::error::{Error, ErrorKind, Result};
use crate::util::trace;

const MAX_REDIALS: u32 = 16;

/// Counts the repeats of one connection attempt.
#[derive(Default)]
pub(crate) struct Redials(u32);

impl Redials {
    /// Whether to start over with a new identifier after this outcome.
    pub(crate) fn again<T>(&mut self, outcome: &Result<T>) -> bool {
        let is_curable = |error: &Error| error.kind() == ErrorKind::AddrInUse || error.errno() == Some(libc::EMSGSIZE);
        outcome.as_ref().is_err_and(is_curable) && self.count()
    }

    /// Whether to start over before connecting, because TCP holds the address that rdma_cm has picked.
    pub(super) fn again_from(&mut self, context: &Context, local: Option<SocketAddr>) -> bool {
        context.capabilities().protocol == Protocol::IWARP && local.is_some_and(is_held_by_tcp) && self.count()
    }

    fn count(&mut self) -> bool {
        self.0 += 1;
        trace!(debug, attempts = self.0, "the connection needs another local port or MTU");
        self.0 <= MAX_REDIALS
    }
}

/// Whether a TCP socket has this local address, even one in TIME_WAIT.
fn is_held_by_tcp(address: SocketAddr) -> bool {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let bound = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None).and_then(|fd| bind(fd, &address));
    bound == Err(Errno::ADDRINUSE)
}

/// The error for an `rdma_connect` that failed with `errno`, if the cause is a port that TCP holds.
pub(super) fn port_held_by_tcp(peer: impl Display, errno: i32) -> Option<Error> {
    let cause = "TCP still holds the local port, from an earlier connection (try again with a new CmId)";
    matches!(errno, libc::EADDRNOTAVAIL | libc::EADDRINUSE)
        .then(|| Error::explained(ErrorKind::AddrInUse, errno, format!("cannot connect to {peer}: {cause}")))
}
