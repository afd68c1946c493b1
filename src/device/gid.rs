//! GIDs: the addresses of ports.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::context::Context;
use super::handle::gid_bytes;
use super::interfaces::{self, Address};
use super::port::{LinkLayer, Port};
use super::sysfs::{self, gid_interface};
use crate::error::{Result, error};
use crate::sys;
use crate::util::c_enum;

/// A global identifier: a 128-bit address of a port. On RoCE it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_gid")]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The GID read as an IP address.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub(crate) fn from_c(gid: sys::ibv_gid) -> Self {
        Self(gid_bytes(gid))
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
    /// The entry's index in the table, which C programs call the GID index.
    pub index: u32,
    /// The packet format that the entry is for.
    pub kind: GidType,
    /// On Ethernet, the network interface that has the address, if that interface is in this network namespace.
    pub interface: Option<String>,
}

impl GidEntry {
    /// Whether routers can forward packets from this address. RoCE v1 and link-local RoCE v2 addresses stay on
    /// their Ethernet segment. An InfiniBand GID always counts as routable.
    pub fn is_routable(&self) -> bool {
        match self.kind {
            GidType::ROCE_V1 => false,
            GidType::ROCE_V2 => !is_link_local(self.gid.ip()),
            _ => true,
        }
    }
}

/// Identifies a GID entry even after its index has changed. A table can hold the same address once for each packet
/// format and each VLAN.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct GidIdentity {
    pub(crate) gid: Gid,
    kind: GidType,
    interface: u32,
}

impl GidIdentity {
    fn of(entry: &sys::ibv_gid_entry) -> Self {
        Self { gid: Gid::from_c(entry.gid), kind: GidType(entry.gid_type), interface: entry.ndev_ifindex }
    }
}

impl Context {
    /// Reads a port's GID table. On RoCE it includes the addresses of other network namespaces, which have no
    /// [`interface`](GidEntry::interface).
    ///
    /// # Errors
    /// The same as for [`port`](Self::port).
    #[doc(alias("ibv_query_gid", "ibv_query_gid_ex", "ibv_query_gid_table"))]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        let (table, addresses) = (self.gid_table(port)?, interfaces::addresses());
        Ok(table.iter().map(|entry| self.describe_gid(entry, &addresses)).collect())
    }

    /// The GID that the crate uses when it knows nothing about the peer.
    ///
    /// It prefers, in this order: a [routable](GidEntry::is_routable) GID, one of this network namespace, RoCE v2 over
    /// v1, IPv4 over IPv6, and the lowest index.
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if the port has no GID at all.
    pub fn default_gid(&self, port: u8) -> Result<GidEntry> {
        Ok(self.choose_gid(port, None, None)?.0)
    }

    /// The best source GID for reaching `peer`, which is the [`ip`](Gid::ip) of the peer's GID or another of its
    /// addresses.
    ///
    /// On RoCE this prefers a GID with the scope and the IP version of `peer`. Among those it prefers the source
    /// address of the route to `peer`, and then an address on the same subnet. In all else it chooses as
    /// [`default_gid`](Self::default_gid) does.
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if the port has no GID at all.
    pub fn gid_towards(&self, port: u8, peer: IpAddr) -> Result<GidEntry> {
        Ok(self.choose_gid(port, None, Some(peer))?.0)
    }

    /// The entry at `index`, or the default one.
    pub(crate) fn gid_or_default(&self, port: u8, index: Option<u8>) -> Result<GidEntry> {
        Ok(self.choose_gid(port, index, None)?.0)
    }

    /// The entry at `index`, or else the best one for `peer`.
    pub(crate) fn choose_gid(
        &self,
        port: u8,
        index: Option<u8>,
        peer: Option<IpAddr>,
    ) -> Result<(GidEntry, GidIdentity)> {
        let (table, addresses, name) = (self.gid_table(port)?, interfaces::addresses(), self.name());
        let mut entries = table.iter().map(|entry| (self.describe_gid(entry, &addresses), GidIdentity::of(entry)));
        let Some(index) = index else {
            let peer = peer.map(|peer| peer.to_canonical()).filter(|peer| !peer.is_multicast());
            let peer = peer.filter(|_| table.iter().any(|entry| entry.gid_type != sys::IBV_GID_TYPE_IB));
            let source = peer.and_then(|peer| interfaces::source_towards((peer, 0).into()));
            return entries.min_by_key(|(entry, _)| rank(entry, peer, source, &addresses)).ok_or_else(|| {
                error!(NoDevice, "port {port} of {name} has no GID: bring its interface up and give it an IP address")
            });
        };
        entries.find(|(entry, _)| entry.index == u32::from(index)).ok_or_else(|| {
            let known = table.iter().map(|entry| format!("{} ({})", entry.gid_index, Gid::from_c(entry.gid).ip()));
            let known = known.collect::<Vec<_>>().join(", ");
            error!(InvalidInput, "gid_index cannot be {index}: port {port} of {name} has GIDs at [{known}]")
        })
    }

    /// The present index of an entry, unless the entry has been removed.
    pub(crate) fn find_gid(&self, port: u8, wanted: GidIdentity) -> Result<Option<u32>> {
        Ok(self.gid_table(port)?.iter().find(|entry| GidIdentity::of(entry) == wanted).map(|entry| entry.gid_index))
    }

    fn gid_table(&self, port: u8) -> Result<Vec<sys::ibv_gid_entry>> {
        let attributes = self.port(port)?;
        let room: usize = self.ports()?.iter().map(|port| port.gid_table_len as usize).sum();
        let mut table = match self.handle().query_gids(room) {
            Err(_) if sys::late::is_lacking("ibv_query_gid_table") => self.gid_table_in_sysfs(&attributes),
            table => table.map_err(|errno| self.failed(errno, "ibv_query_gid_table", "read the GIDs"))?,
        };
        table.retain(|entry| entry.port_num == u32::from(port));
        Ok(table)
    }

    /// For an rdma-core that can give only a GID's address, and neither its type nor its interface.
    fn gid_table_in_sysfs(&self, port: &Port) -> Vec<sys::ibv_gid_entry> {
        // sysfs has one name for both of the other types.
        let is_roce = port.link_layer == LinkLayer::ETHERNET && self.handle().identity().1 == sys::IBV_TRANSPORT_IB;
        let other_type = if is_roce { GidType::ROCE_V1 } else { GidType::INFINIBAND };
        let entry = |index| {
            let (gid, is_v2) = sysfs::gid(self.name(), port.number, index)?;
            Some(sys::ibv_gid_entry {
                gid: Gid(gid.octets()).to_c(),
                gid_index: index,
                port_num: port.number.into(),
                gid_type: if is_v2 { GidType::ROCE_V2.0 } else { other_type.0 },
                ndev_ifindex: sys::os::interface_index(&gid_interface(self.name(), port.number, index)),
            })
        };
        (0..port.gid_table_len).filter_map(entry).collect()
    }

    fn describe_gid(&self, entry: &sys::ibv_gid_entry, addresses: &[Address]) -> GidEntry {
        let (gid, index, kind) = (Gid::from_c(entry.gid), entry.gid_index, GidType(entry.gid_type));
        // The kernel gives the interface's number in the interface's own namespace. Here it may be another's.
        let is_its_own = |name: &String| {
            let has_it = addresses.iter().any(|address| address.interface == *name && address.covers(gid.ip()));
            // The GID that is made from the Ethernet address need not be an IP address of the interface.
            let is_from_hardware = kind == GidType::INFINIBAND || (gid.ip().is_ipv6() && is_link_local(gid.ip()));
            has_it
                || (is_from_hardware && [&name[..], ""].contains(&&*gid_interface(self.name(), entry.port_num, index)))
        };
        GidEntry { gid, index, kind, interface: sys::os::interface_name(entry.ndev_ifindex).filter(is_its_own) }
    }
}

fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// The lowest is the best. `source` is the address that the route to `peer` leads from.
fn rank(entry: &GidEntry, peer: Option<IpAddr>, source: Option<IpAddr>, addresses: &[Address]) -> impl Ord + use<> {
    let ip = entry.gid.ip();
    let shares_subnet = |peer| addresses.iter().any(|address| address.ip == ip && address.shares_subnet(peer));
    let flaws = [
        entry.is_routable() == peer.is_some_and(is_link_local),
        peer.is_some_and(|peer| peer.is_ipv4() != ip.is_ipv4()),
        entry.interface.is_none(),
        entry.kind == GidType::ROCE_V1,
        source != Some(ip),
        !peer.is_some_and(shares_subnet),
        ip.is_ipv6(),
    ];
    (flaws, entry.index)
}
