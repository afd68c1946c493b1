//! GIDs: the addresses of ports.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::Context;
use crate::error::error;
use crate::ffi::{c_enum, string};
use crate::{Result, sys};

/// A port's 128-bit address. On RoCE it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_gid")]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID read as an IP address.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub(crate) fn from_c(gid: sys::ibv_gid) -> Self {
        // SAFETY: both members of the union are 16 plain bytes.
        Self(unsafe { gid.raw })
    }

    pub(crate) fn to_c(self) -> sys::ibv_gid {
        sys::ibv_gid { raw: self.0 }
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

c_enum! {
    /// The packet format that a GID is for.
    #[doc(alias = "ibv_gid_type")]
    GidType(u32) {
        /// InfiniBand. iWARP devices report this too.
        #[doc(alias = "IBV_GID_TYPE_IB")]
        INFINIBAND = sys::IBV_GID_TYPE_IB,
        /// RoCE version 1, which no router forwards.
        #[doc(alias = "IBV_GID_TYPE_ROCE_V1")]
        ROCE_V1 = sys::IBV_GID_TYPE_ROCE_V1,
        /// RoCE version 2, over UDP.
        #[doc(alias = "IBV_GID_TYPE_ROCE_V2")]
        ROCE_V2 = sys::IBV_GID_TYPE_ROCE_V2,
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_gid_entry")]
pub struct GidEntry {
    /// The address.
    pub gid: Gid,
    /// Its place in the table.
    pub index: u32,
    /// Its packet format.
    pub kind: GidType,
    /// The network interface that has the address, on Ethernet.
    pub interface: Option<String>,
}

impl GidEntry {
    /// Whether the address reaches past the local Ethernet segment, or is InfiniBand's.
    pub fn is_routable(&self) -> bool {
        match (self.kind, self.gid.ip()) {
            (GidType::ROCE_V1, _) => false,
            (GidType::ROCE_V2, IpAddr::V4(ip)) => !ip.is_link_local(),
            (GidType::ROCE_V2, IpAddr::V6(ip)) => !ip.is_unicast_link_local(),
            _ => true,
        }
    }
}

fn interface_name(index: u32) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: `name` has the size that the call needs, and the result is null or `name`, terminated.
    let name = (index != 0).then(|| unsafe { string(libc::if_indextoname(index, name.as_mut_ptr())) });
    name.filter(|name| !name.is_empty())
}

impl Context {
    /// The GIDs that a port has now.
    ///
    /// # Errors
    /// As [`port`](Self::port).
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex", "ibv_query_gid_table"))]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.port(port)?;
        let room: usize = self.ports()?.iter().map(|port| port.gid_table_len as usize).sum();
        let mut table = vec![sys::ibv_gid_entry::default(); room.max(1)];
        // SAFETY: the context is open and `table` has the length given.
        let count = unsafe { sys::ibv_query_gid_table(self.as_raw(), table.as_mut_ptr(), table.len(), 0) };
        table.truncate(
            usize::try_from(count).map_err(|_| self.failed(-count as i32, "ibv_query_gid_table", "read the GIDs"))?,
        );
        let entries = table.iter().filter(|entry| entry.port_num == u32::from(port)).map(|entry| GidEntry {
            gid: Gid::from_c(entry.gid),
            index: entry.gid_index,
            kind: GidType(entry.gid_type),
            interface: interface_name(entry.ndev_ifindex),
        });
        Ok(entries.collect())
    }

    /// The GID that the crate uses unless told otherwise: a routable one before any other, then RoCE v2 before v1,
    /// then IPv4 before IPv6, then the lowest index.
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if the port has no GID at all.
    pub fn default_gid(&self, port: u8) -> Result<GidEntry> {
        let rank = |entry: &GidEntry| {
            (!entry.is_routable(), entry.kind == GidType::ROCE_V1, entry.gid.ip().is_ipv6(), entry.index)
        };
        self.gids(port)?.into_iter().min_by_key(rank).ok_or_else(|| {
            let name = self.name();
            error!(NoDevice, "port {port} of {name} has no GID: bring its interface up and give it an IP address")
        })
    }

    /// The entry at `index`, or the default one.
    pub(crate) fn gid_or_default(&self, port: u8, index: Option<u8>) -> Result<GidEntry> {
        let Some(index) = index else { return self.default_gid(port) };
        let gids = self.gids(port)?;
        gids.iter().find(|entry| entry.index == u32::from(index)).cloned().ok_or_else(|| {
            let known: Vec<_> = gids.iter().map(|entry| format!("{} ({})", entry.index, entry.gid.ip())).collect();
            let (name, known) = (self.name(), known.join(", "));
            error!(InvalidInput, "gid_index cannot be {index}: port {port} of {name} has GIDs at [{known}]")
        })
    }
}
