//! The IP addresses and routes of this thread's network namespace.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use crate::sys::os;

/// An address of an interface.
pub(super) struct Address {
    pub(super) interface: String,
    pub(super) ip: IpAddr,
    pub(super) mask: IpAddr,
}

impl Address {
    /// Whether `peer` is on the same subnet.
    pub(super) fn shares_subnet(&self, peer: IpAddr) -> bool {
        let bits = |ip| match ip {
            IpAddr::V4(ip) => ip.to_bits().into(),
            IpAddr::V6(ip) => ip.to_bits(),
        };
        self.ip.is_ipv4() == peer.is_ipv4() && (bits(self.ip) ^ bits(peer)) & bits(self.mask) == 0
    }

    /// Whether `ip` is this address. The loopback interface has every address of its subnet.
    pub(super) fn covers(&self, ip: IpAddr) -> bool {
        self.ip == ip || (self.ip.is_loopback() && self.shares_subnet(ip))
    }
}

/// The list is empty if the process has no free file descriptor.
pub(super) fn addresses() -> Vec<Address> {
    // An address can have a label, such as eth0:1.
    let interface = |label: &str| label.split(':').next().unwrap_or(label).to_owned();
    let all = os::interface_addresses().into_iter();
    all.map(|(label, ip, mask)| Address { interface: interface(&label), ip, mask }).collect()
}

/// The source address of the route to `peer`. Connecting a UDP socket sends nothing.
pub(super) fn source_towards(peer: SocketAddr) -> Option<IpAddr> {
    let any: IpAddr = if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|source| source.ip())
}

/// The interface that has `address`, or that the route to `address` leaves by.
pub(super) fn interface_towards(address: SocketAddr) -> Option<String> {
    let all = addresses();
    let having = |ip| all.iter().find(|own| own.ip == ip).map(|own| own.interface.clone());
    having(address.ip()).or_else(|| having(source_towards(address)?))
}
