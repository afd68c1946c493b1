//! librdmacm's own name lookup.

use std::ffi::CString;
use std::net::SocketAddr;

use super::address::PortSpace;
use super::failure::unavailable;
use super::handle::{LookupError, get_addr_info};
use crate::error::{Result, error};
use crate::sys;

/// One result of `rdma_getaddrinfo`. You rarely need it, because [`CmId`](crate::CmId) takes host names itself.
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
    /// Looks up the addresses to connect to. `service` is a service's name or a port number.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the host or the service is unknown.
    #[doc(alias("rdma_getaddrinfo", "rdma_freeaddrinfo"))]
    pub fn to_connect(host: &str, service: &str, space: PortSpace) -> Result<Vec<Self>> {
        Self::look_up(Some(host), service, space, 0)
    }

    /// Looks up the addresses to listen on. Without a host, the result is the wildcard address, for every device.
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
        let (host, service) = (host.map(c_string).transpose()?, c_string(service)?);
        let new = |source, destination| Self { source, destination };
        get_addr_info(host.as_deref(), &service, (space, flags), new).map_err(|error| match error {
            LookupError::Errno(errno) => unavailable(errno, "rdma_getaddrinfo"),
            LookupError::Resolver(cause) => refuse(&cause),
        })
    }
}
