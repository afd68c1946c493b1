//! The IP addresses and routes of this thread's network namespace.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::gid::Gid;
use crate::cm::socket_address;
use crate::util::string;

/// An address of an interface.
pub(super) struct Address {
    pub(super) interface: String,
    pub(super) ip: IpAddr,
    pub(super) mask: IpAddr,
}

impl Address {
    /// Whether `peer` is on the same subnet.
    pub(super) fn is_beside(&self, peer: IpAddr) -> bool {
        let bits = |ip| u128::from_be_bytes(Gid::from(ip).0);
        self.ip.is_ipv4() == peer.is_ipv4() && (bits(self.ip) ^ bits(peer)) & bits(self.mask) == 0
    }

    /// The loopback interface has every address of its subnet.
    pub(super) fn covers(&self, ip: IpAddr) -> bool {
        self.ip == ip || (self.ip.is_loopback() && self.is_beside(ip))
    }
}

/// None are found without a free descriptor.
pub(super) fn addresses() -> Vec<Address> {
    let mut list = std::ptr::null_mut();
    // SAFETY: `list` is writable. Its names are terminated, its addresses null or whole, and all are copied before it
    // is freed, once.
    unsafe {
        if libc::getifaddrs(&mut list) != 0 {
            return Vec::new();
        }
        let copy = |entry: &libc::ifaddrs| {
            let (ip, mask) = (socket_address(entry.ifa_addr)?.ip(), socket_address(entry.ifa_netmask)?.ip());
            // An address can have a label, such as eth0:1.
            Some(Address { interface: string(entry.ifa_name).split(':').next()?.to_owned(), ip, mask })
        };
        let all = std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()).filter_map(copy).collect();
        libc::freeifaddrs(list);
        all
    }
}

pub(super) fn name(index: u32) -> Option<String> {
    let mut name = [0; libc::IF_NAMESIZE];
    // SAFETY: `name` has the size that the call needs, and the result is null or `name`, terminated.
    let name = (index != 0).then(|| unsafe { string(libc::if_indextoname(index, name.as_mut_ptr())) });
    name.filter(|name| !name.is_empty())
}

/// The address that the route to `peer` leads from. Connecting a UDP socket sends nothing.
pub(super) fn source_towards(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|source| source.ip())
}

/// The interface that has `address`, or that the route to it leads from.
pub(super) fn interface_towards(address: SocketAddr) -> Option<String> {
    let source = source_towards(address)?;
    addresses().into_iter().find(|address| address.ip == source).map(|address| address.interface)
}
