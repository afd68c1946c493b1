//! Which packets a flow takes, and how that is put to the device.

use std::net::IpAddr;

use super::flow::FlowCounters;
use crate::error::{Result, error};
use crate::sys;

/// Which packets to [`steer`](crate::QpControl::steer): those that match everything that is set. Not run on a device.
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn demo(qp: &Qp<RawPacket>) -> Result<Flow> {
/// qp.steer(&FlowRule::new().destination_ip([192, 0, 2, 0].into(), 24).udp(None, Some(4789)))
/// # }
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias("ibv_flow_attr", "ibv_flow_spec"))]
pub struct FlowRule {
    /// The `IBV_FLOW_ATTR_*` value.
    kind: u32,
    priority: u16,
    flags: u32,
    source_mac: Option<[u8; 6]>,
    destination_mac: Option<[u8; 6]>,
    ether_type: Option<u16>,
    vlan: Option<u16>,
    /// The source and the destination, each with its prefix length.
    ips: [Option<(IpAddr, u8)>; 2],
    /// The `IBV_FLOW_SPEC_*` value of the protocol, and the source and destination ports.
    ports: Option<(u32, Option<u16>, Option<u16>)>,
    vxlan: Option<u32>,
    tag: Option<u32>,
    discard: bool,
    pub(crate) counters: Option<FlowCounters>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(self, $name: $type) -> Self {
            Self { $name: Some($name), ..self }
        }
    )*};
}

impl FlowRule {
    /// A rule that matches every packet, until it is narrowed.
    pub fn new() -> Self {
        Self::default()
    }

    /// The packets that no other rule takes.
    #[doc(alias = "IBV_FLOW_ATTR_ALL_DEFAULT")]
    pub fn unmatched() -> Self {
        Self { kind: sys::IBV_FLOW_ATTR_ALL_DEFAULT, ..Self::new() }
    }

    /// The multicast packets that no other rule takes.
    #[doc(alias = "IBV_FLOW_ATTR_MC_DEFAULT")]
    pub fn unmatched_multicast() -> Self {
        Self { kind: sys::IBV_FLOW_ATTR_MC_DEFAULT, ..Self::new() }
    }

    /// A copy of every packet that passes the port.
    #[doc(alias = "IBV_FLOW_ATTR_SNIFFER")]
    pub fn sniffer() -> Self {
        Self { kind: sys::IBV_FLOW_ATTR_SNIFFER, ..Self::new() }
    }

    setters! {
        /// Matches the sender's Ethernet address.
        source_mac: [u8; 6];
        /// Matches the receiver's Ethernet address.
        destination_mac: [u8; 6];
        /// Matches the Ethernet type.
        ether_type: u16;
        /// Matches the VLAN, up to 4,095.
        vlan: u16;
        /// Matches the network identifier, of 24 bits, in a VXLAN header.
        vxlan: u32;
        /// Gives the packets' completions this [`FlowTag`](crate::FlowTag).
        tag: u32;
    }

    /// Matches the first `prefix` bits of the sender's IP address.
    pub fn source_ip(self, ip: IpAddr, prefix: u8) -> Self {
        Self { ips: [Some((ip, prefix)), self.ips[1]], ..self }
    }

    /// Matches the first `prefix` bits of the receiver's IP address.
    pub fn destination_ip(self, ip: IpAddr, prefix: u8) -> Self {
        Self { ips: [self.ips[0], Some((ip, prefix))], ..self }
    }

    /// Matches TCP, with those ports that are given.
    pub fn tcp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        Self { ports: Some((sys::IBV_FLOW_SPEC_TCP, source, destination)), ..self }
    }

    /// Matches UDP, with those ports that are given.
    pub fn udp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        Self { ports: Some((sys::IBV_FLOW_SPEC_UDP, source, destination)), ..self }
    }

    /// Rules with lower numbers are tried first; 0 by default.
    pub fn priority(self, priority: u16) -> Self {
        Self { priority, ..self }
    }

    /// Takes only a copy, and leaves the packet to later rules too.
    #[doc(alias = "IBV_FLOW_ATTR_FLAGS_DONT_TRAP")]
    pub fn pass_on(self) -> Self {
        Self { flags: sys::IBV_FLOW_ATTR_FLAGS_DONT_TRAP, ..self }
    }

    /// Discards the packets, rather than delivering them.
    #[doc(alias = "IBV_FLOW_SPEC_ACTION_DROP")]
    pub fn discard(self) -> Self {
        Self { discard: true, ..self }
    }

    /// Counts the packets.
    #[doc(alias = "IBV_FLOW_SPEC_ACTION_COUNT")]
    pub fn count(self, counters: &FlowCounters) -> Self {
        Self { counters: Some(counters.clone()), ..self }
    }

    fn check(&self) -> Result<()> {
        let refuse = |reason: &str| Err(error!(InvalidInput, "cannot add a flow steering rule: {reason}"));
        if let Some((ip, prefix)) = self.ips.iter().flatten().find(|(ip, prefix)| *prefix > bits(*ip)) {
            return refuse(&format!("{ip} has {} bits, so its prefix cannot be {prefix}", bits(*ip)));
        }
        match (self.ips, self.vlan, self.vxlan) {
            ([Some((from, _)), Some((to, _))], ..) if from.is_ipv4() != to.is_ipv4() => {
                refuse(&format!("{from} and {to} are of different IP versions"))
            }
            (_, Some(vlan @ 0x1000..), _) => refuse(&format!("the VLAN is at most 4095, not {vlan}")),
            (_, _, Some(id @ 0x100_0000..)) => refuse(&format!("a VXLAN identifier has 24 bits, and {id} has more")),
            _ if self.discard && self.tag.is_some() => refuse("a discarded packet has no completion to tag"),
            _ => Ok(()),
        }
    }

    pub(crate) fn encode(&self, port: u8) -> Result<Encoded> {
        self.check()?;
        let mut rule = Encoded::new();
        macro_rules! part {
            ($type:ident, $kind:expr) => {{
                // SAFETY: the struct is plain data, and the only one with a pointer comes first.
                let part = unsafe { rule.append::<sys::$type>() };
                (part.type_, part.size) = ($kind, size_of::<sys::$type>() as u16);
                part
            }};
        }
        if let Some(counters) = &self.counters {
            part!(ibv_flow_spec_counter_action, sys::IBV_FLOW_SPEC_ACTION_COUNT).counters = counters.as_raw();
        }
        let actions = rule.parts;
        let ip = self.ips.iter().flatten().next().map(|(ip, _)| *ip);
        let link = self.source_mac.or(self.destination_mac).is_some() || self.ether_type.or(self.vlan).is_some();
        // mlx4 wants every ordinary rule to begin with Ethernet.
        if link || self.kind == sys::IBV_FLOW_ATTR_NORMAL {
            let sys::ibv_flow_spec_eth { val, mask, .. } = part!(ibv_flow_spec_eth, sys::IBV_FLOW_SPEC_ETH);
            (val.src_mac, mask.src_mac) = masked(self.source_mac, [0xff; 6]);
            (val.dst_mac, mask.dst_mac) = masked(self.destination_mac, [0xff; 6]);
            (val.ether_type, mask.ether_type) = masked(self.ether_type.map(u16::to_be), u16::MAX);
            (val.vlan_tag, mask.vlan_tag) = masked(self.vlan.map(u16::to_be), 0xfff_u16.to_be());
        }
        let [source, destination] = self.ips.map(network);
        if ip.is_some_and(|ip| ip.is_ipv4()) {
            let sys::ibv_flow_spec_ipv4 { val, mask, .. } = part!(ibv_flow_spec_ipv4, sys::IBV_FLOW_SPEC_IPV4);
            [val.src_ip, mask.src_ip] = source.map(|bits| ((bits >> 96) as u32).to_be());
            [val.dst_ip, mask.dst_ip] = destination.map(|bits| ((bits >> 96) as u32).to_be());
        } else if ip.is_some() {
            let sys::ibv_flow_spec_ipv6 { val, mask, .. } = part!(ibv_flow_spec_ipv6, sys::IBV_FLOW_SPEC_IPV6);
            [val.src_ip, mask.src_ip] = source.map(u128::to_be_bytes);
            [val.dst_ip, mask.dst_ip] = destination.map(u128::to_be_bytes);
        }
        if let Some((protocol, source, destination)) = self.ports {
            let sys::ibv_flow_spec_tcp_udp { val, mask, .. } = part!(ibv_flow_spec_tcp_udp, protocol);
            (val.src_port, mask.src_port) = masked(source.map(u16::to_be), u16::MAX);
            (val.dst_port, mask.dst_port) = masked(destination.map(u16::to_be), u16::MAX);
        }
        if let Some(id) = self.vxlan {
            let tunnel = part!(ibv_flow_spec_tunnel, sys::IBV_FLOW_SPEC_VXLAN_TUNNEL);
            (tunnel.val.tunnel_id, tunnel.mask.tunnel_id) = (id.to_be(), 0xff_ffff_u32.to_be());
        }
        if self.kind != sys::IBV_FLOW_ATTR_NORMAL && rule.parts > actions {
            return Err(error!(InvalidInput, "cannot add a flow steering rule: only FlowRule::new can match headers"));
        }
        if let Some(tag) = self.tag {
            part!(ibv_flow_spec_action_tag, sys::IBV_FLOW_SPEC_ACTION_TAG).tag_id = tag;
        }
        if self.discard {
            part!(ibv_flow_spec_action_drop, sys::IBV_FLOW_SPEC_ACTION_DROP);
        }
        let (size, num_of_specs) = ((size_of::<sys::ibv_flow_attr>() + rule.used) as u16, rule.parts);
        let Self { kind: type_, priority, flags, .. } = *self;
        rule.attr = sys::ibv_flow_attr { comp_mask: 0, type_, size, priority, num_of_specs, port, flags };
        Ok(rule)
    }
}

fn bits(ip: IpAddr) -> u8 {
    if ip.is_ipv4() { 32 } else { 128 }
}

/// A field's value and its mask, which is empty if there is no value.
fn masked<T: Default>(value: Option<T>, mask: T) -> (T, T) {
    value.map(|value| (value, mask)).unwrap_or_default()
}

/// A network's address and mask, from the highest bit down.
fn network(network: Option<(IpAddr, u8)>) -> [u128; 2] {
    let Some((ip, prefix)) = network else { return [0; 2] };
    let mask = !u128::MAX.checked_shr(prefix.into()).unwrap_or(0);
    let address = match ip {
        IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
        IpAddr::V6(ip) => ip.to_bits(),
    };
    [address & mask, mask]
}

/// An `ibv_flow_attr` with its parts right behind it, placed so that the first is aligned for a pointer.
#[repr(C, align(8))]
pub(crate) struct Encoded {
    parts: u8,
    attr: sys::ibv_flow_attr,
    bytes: [u8; 256],
    used: usize,
}

const _: () = assert!(std::mem::offset_of!(Encoded, bytes) == 24 && size_of::<sys::ibv_flow_attr>() == 20);

impl Encoded {
    fn new() -> Self {
        Self { parts: 0, attr: Default::default(), bytes: [0; 256], used: 0 }
    }

    /// The next part, all zeros. Set it field by field: the kernel refuses padding that is not zero.
    ///
    /// # Safety
    /// All zeros is a `T`, and the parts so far leave it aligned.
    unsafe fn append<T>(&mut self) -> &mut T {
        let bytes = &mut self.bytes[self.used..][..size_of::<T>()];
        (self.used, self.parts) = (self.used + size_of::<T>(), self.parts + 1);
        // SAFETY: the caller's promise.
        unsafe { &mut *bytes.as_mut_ptr().cast() }
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut sys::ibv_flow_attr {
        std::ptr::from_mut(self).wrapping_byte_add(std::mem::offset_of!(Self, attr)).cast()
    }
}
