//! Addresses, and their C form.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

use crate::device::Gid;
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::AhAttr;
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The kind of service that a [`CmId`](crate::CmId) is for, like a socket's type.
    ///
    /// Each port space has its own port numbers, apart from the kernel's TCP and UDP ports. iWARP is the exception: it
    /// runs over TCP and shares TCP's ports.
    #[doc(alias = "rdma_port_space")]
    PortSpace(u32) {
        /// Reliable connections.
        #[doc(alias = "RDMA_PS_TCP")]
        TCP = sys::RDMA_PS_TCP,
        /// Datagrams and multicast.
        #[doc(alias = "RDMA_PS_UDP")]
        UDP = sys::RDMA_PS_UDP,
        /// Like [`UDP`](Self::UDP), but with the Q_Key and the multicast groups of IP over InfiniBand. Build the queue
        /// pair with [`CmId::qkey`](crate::CmId::qkey). Needs an InfiniBand port. Not run on a device.
        #[doc(alias = "RDMA_PS_IPOIB")]
        IPOIB = sys::RDMA_PS_IPOIB,
    }
}

/// Where to send datagrams to reach a service or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "rdma_ud_param")]
pub struct DatagramPeer {
    /// The path, for [`Pd::create_ah`](crate::Pd::create_ah).
    pub path: AhAttr,
    /// The remote queue pair's number, for [`QpControl::destination`](crate::QpControl::destination).
    pub qp_num: u32,
    /// The remote Q_Key, for the same call.
    pub qkey: u32,
}

/// A peer's address, if it is known, in a form that error messages can print.
#[derive(Clone, Copy)]
pub(super) struct Peer(pub(super) Option<SocketAddr>);

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(address) => address.fmt(f),
            None => f.write_str("an unknown address"),
        }
    }
}

/// The bytes of a `sockaddr_in`, a `sockaddr_in6` or a `sockaddr_ib`, which is the longest.
#[repr(C, align(8))]
pub(super) struct CAddr([u8; 48]);

/// `libc` does not have this for every C library.
const AF_IB: i32 = 27;

impl CAddr {
    pub(super) fn new(address: SocketAddr) -> Self {
        let port = address.port().to_be_bytes();
        match address {
            SocketAddr::V4(v4) => Self::of_fields(libc::AF_INET, &[&port, &v4.ip().octets()]),
            SocketAddr::V6(v6) => {
                let (flow_info, scope) = (v6.flowinfo().to_ne_bytes(), v6.scope_id().to_ne_bytes());
                Self::of_fields(libc::AF_INET6, &[&port, &flow_info, &v6.ip().octets(), &scope])
            }
        }
    }

    pub(super) fn of_gid(gid: Gid) -> Self {
        let (pkey, flow_info) = ([0; 2], [0; 4]);
        Self::of_fields(AF_IB, &[&pkey, &flow_info, &gid.0])
    }

    /// The family, these fields, and zeros.
    fn of_fields(family: i32, fields: &[&[u8]]) -> Self {
        let (mut bytes, family) = ([0; 48], (family as libc::sa_family_t).to_ne_bytes());
        bytes.iter_mut().zip(family.iter().chain(fields.iter().copied().flatten())).for_each(|(to, from)| *to = *from);
        Self(bytes)
    }

    pub(super) fn as_ptr(&mut self) -> *mut libc::sockaddr {
        (&raw mut *self).cast()
    }

    #[cfg(test)]
    pub(super) fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Calls `attempt` on each address of a name until one works. If none does, returns the first error.
pub(crate) fn first_that_works<T>(
    addresses: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let addresses = addresses.to_socket_addrs().map_err(|cause| unknown_name(Some(cause)))?;
    let mut first_error = None;
    for address in addresses {
        match attempt(address) {
            Ok(done) => return Ok(done),
            Err(error) => first_error = first_error.or(Some(error)),
        }
    }
    Err(first_error.unwrap_or_else(|| unknown_name(None)))
}

/// The error for a name whose lookup failed, or gave no address.
#[cold]
pub(crate) fn unknown_name(cause: Option<std::io::Error>) -> Error {
    let Some(cause) = cause.map(Error::from) else { return error!(InvalidInput, "the name stands for no address") };
    match cause.kind() {
        ErrorKind::Exhausted => cause.context("cannot look up the address"),
        _ => {
            let message = format!("cannot look up the address: {cause} (write it as HOST:PORT)");
            cause.retold(ErrorKind::InvalidInput, message)
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use libc::{sockaddr_in, sockaddr_in6};

    use super::*;

    #[test]
    fn fields_are_where_c_has_them() {
        let v4 = CAddr::new("1.2.3.4:258".parse().unwrap()).0;
        assert_eq!(v4[offset_of!(sockaddr_in, sin_port)..][..2], [1, 2]);
        assert_eq!(v4[offset_of!(sockaddr_in, sin_addr)..][..5], [1, 2, 3, 4, 0]);
        let v6 = CAddr::new("[fe80::1%7]:258".parse().unwrap()).0;
        assert_eq!(v6[offset_of!(sockaddr_in6, sin6_port)..][..2], [1, 2]);
        assert_eq!(v6[offset_of!(sockaddr_in6, sin6_addr)..][..2], [0xfe, 0x80]);
        assert_eq!(v6[offset_of!(sockaddr_in6, sin6_scope_id)..][..4], 7u32.to_ne_bytes());
    }
}
