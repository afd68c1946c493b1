//! Addresses, and their C form.

use std::ffi::CString;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};
use std::ptr::null_mut;

use crate::device::Gid;
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::{c_enum, errno, string};

c_enum! {
    /// What an identifier is for. Each has port numbers of its own, except that iWARP shares TCP's.
    #[doc(alias = "rdma_port_space")]
    PortSpace(u32) {
        /// Reliable connections.
        #[doc(alias = "RDMA_PS_TCP")]
        TCP = sys::RDMA_PS_TCP,
        /// Datagrams and multicast.
        #[doc(alias = "RDMA_PS_UDP")]
        UDP = sys::RDMA_PS_UDP,
        /// Like [`UDP`](Self::UDP), with the key and the groups of IP over InfiniBand: build the queue pair with
        /// [`CmId::qkey`](crate::CmId::qkey). Needs an InfiniBand port. Not run on a device.
        #[doc(alias = "RDMA_PS_IPOIB")]
        IPOIB = sys::RDMA_PS_IPOIB,
    }
}

/// A socket address for C to read.
#[repr(C)]
pub(super) union CAddr {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
    ib: IbAddr,
}

/// `sockaddr_ib`, of `infiniband/ib.h`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct IbAddr {
    family: libc::sa_family_t,
    pkey: u16,
    flow_info: u32,
    gid: [u8; 16],
    service: u64,
    service_mask: u64,
    scope: u64,
}

/// `AF_IB`, which `libc` does not have for every C library.
const IB_FAMILY: libc::sa_family_t = 27;

const _: () = assert!(size_of::<IbAddr>() == 48 && std::mem::offset_of!(IbAddr, gid) == 8);

impl CAddr {
    pub(super) fn new(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(address) => Self {
                v6: libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: address.scope_id(),
                },
            },
        }
    }

    pub(super) fn of_gid(gid: Gid) -> Self {
        Self { ib: IbAddr { family: IB_FAMILY, gid: gid.0, ..IbAddr::default() } }
    }

    pub(super) fn as_ptr(&mut self) -> *mut libc::sockaddr {
        (&raw mut *self).cast()
    }
}

/// # Safety
/// `address` is null, or points to a socket address that is whole for its family.
pub(crate) unsafe fn from_c(address: *const libc::sockaddr) -> Option<SocketAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match address.as_ref()?.sa_family.into() {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some((Ipv4Addr::from_bits(u32::from_be(v4.sin_addr.s_addr)), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Some(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            _ => None,
        }
    }
}

/// Calls `attempt` on each address that `addresses` stands for, until one works. Otherwise returns the first error.
pub(super) fn first_that_works<T>(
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

/// Whether this is the source that the kernel gives a request to a loopback address.
pub(super) fn is_localhost(address: SocketAddr) -> bool {
    address.ip() == Ipv4Addr::LOCALHOST || address.ip() == Ipv6Addr::LOCALHOST
}

/// Linux 6.12 completes no connection to a loopback address, on any transport.
#[cold]
pub(super) fn no_loopback(action: impl std::fmt::Display, errno: i32) -> Error {
    let message = format!(
        "cannot {action}: no RDMA device has a loopback address, and rdma_cm connects nothing through one (use the \
         address of a device, even within one machine: `rdma link` and `ip address` show them. /etc/hosts may give \
         this machine's own name a loopback address)"
    );
    Error::explained(ErrorKind::NoDevice, errno, message)
}

/// One result of librdmacm's own name lookup. Most programs can give a name straight to [`CmId`](crate::CmId).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "rdma_addrinfo")]
pub struct AddrInfo {
    /// The address to listen on or to connect from, if the lookup chose one.
    pub source: Option<SocketAddr>,
    /// The address to connect to.
    pub destination: Option<SocketAddr>,
}

impl AddrInfo {
    /// Looks up a host and a service, or port number, to connect to.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if either is unknown.
    #[doc(alias("rdma_getaddrinfo", "rdma_freeaddrinfo"))]
    pub fn to_connect(host: &str, service: &str, space: PortSpace) -> Result<Vec<Self>> {
        Self::look_up(Some(host), service, space, 0)
    }

    /// Looks up an address to listen on; with no host, that for every device.
    ///
    /// # Errors
    /// As [`to_connect`](Self::to_connect).
    #[doc(alias = "RAI_PASSIVE")]
    pub fn to_listen(host: Option<&str>, service: &str, space: PortSpace) -> Result<Vec<Self>> {
        Self::look_up(host, service, space, sys::RAI_PASSIVE)
    }

    fn look_up(host: Option<&str>, service: &str, space: PortSpace, flags: u32) -> Result<Vec<Self>> {
        let refuse = |cause: &str| {
            error!(InvalidInput, "cannot look up {:?}, service {service:?}: {cause}", host.unwrap_or("*"))
        };
        let c_string = |text| CString::new(text).map_err(|_| refuse("it holds a zero byte"));
        let (c_host, c_service) = (host.map(c_string).transpose()?, c_string(service)?);
        let hints = sys::rdma_addrinfo { ai_flags: flags as i32, ai_port_space: space.0 as i32, ..Default::default() };
        let (c_host, mut list) = (c_host.as_ref().map_or(std::ptr::null(), |host| host.as_ptr()), null_mut());
        // SAFETY: the strings are terminated, and the list is read before it is freed, once.
        unsafe {
            match sys::rdma_getaddrinfo(c_host, c_service.as_ptr(), &hints, &mut list) {
                0 => {}
                -1 => return Err(super::channel::unavailable(errno(), "rdma_getaddrinfo")),
                code => return Err::<_, Error>(refuse(&string(libc::gai_strerror(code)))),
            }
            let found = std::iter::successors(list.as_ref(), |entry| entry.ai_next.as_ref())
                .map(|entry| Self { source: from_c(entry.ai_src_addr), destination: from_c(entry.ai_dst_addr) })
                .collect();
            sys::rdma_freeaddrinfo(list);
            Ok(found)
        }
    }
}
