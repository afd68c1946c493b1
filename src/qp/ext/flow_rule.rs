//! Flow steering rules, and their C form.

use std::net::IpAddr;

use super::counters::FlowCounters;
use crate::device::Context;
use crate::error::{Result, error};
use crate::qp::handle::FlowAttr;
use crate::sys;

/// Selects the packets that [`QpControl::steer`](crate::QpControl::steer) delivers to a raw packet queue pair. A packet
/// must match every field that is set. Not run on a device.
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
    counters: Option<FlowCounters>,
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
    /// A rule that matches every packet. Narrow it with the other methods.
    pub fn new() -> Self {
        Self::default()
    }

    /// A rule for the packets that no other rule takes.
    #[doc(alias = "IBV_FLOW_ATTR_ALL_DEFAULT")]
    pub fn unmatched() -> Self {
        Self { kind: sys::IBV_FLOW_ATTR_ALL_DEFAULT, ..Self::new() }
    }

    /// A rule for the multicast packets that no other rule takes.
    #[doc(alias = "IBV_FLOW_ATTR_MC_DEFAULT")]
    pub fn unmatched_multicast() -> Self {
        Self { kind: sys::IBV_FLOW_ATTR_MC_DEFAULT, ..Self::new() }
    }

    /// A rule that takes a copy of every packet that passes the port.
    #[doc(alias = "IBV_FLOW_ATTR_SNIFFER")]
    pub fn sniffer() -> Self {
        Self { kind: sys::IBV_FLOW_ATTR_SNIFFER, ..Self::new() }
    }

    setters! {
        /// Matches the source MAC address.
        source_mac: [u8; 6];
        /// Matches the destination MAC address.
        destination_mac: [u8; 6];
        /// Matches the EtherType.
        ether_type: u16;
        /// Matches the VLAN ID, which is at most 4,095.
        vlan: u16;
        /// Matches the 24-bit network identifier in a VXLAN header.
        vxlan: u32;
        /// Sets the [`FlowTag`](crate::FlowTag) that the completions of matching packets carry.
        tag: u32;
    }

    /// Matches the first `prefix` bits of the source IP address.
    pub fn source_ip(self, ip: IpAddr, prefix: u8) -> Self {
        Self { ips: [Some((ip, prefix)), self.ips[1]], ..self }
    }

    /// Matches the first `prefix` bits of the destination IP address.
    pub fn destination_ip(self, ip: IpAddr, prefix: u8) -> Self {
        Self { ips: [self.ips[0], Some((ip, prefix))], ..self }
    }

    /// Matches TCP packets. A port of `None` matches any port.
    pub fn tcp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        Self { ports: Some((sys::IBV_FLOW_SPEC_TCP, source, destination)), ..self }
    }

    /// Matches UDP packets. A port of `None` matches any port.
    pub fn udp(self, source: Option<u16>, destination: Option<u16>) -> Self {
        Self { ports: Some((sys::IBV_FLOW_SPEC_UDP, source, destination)), ..self }
    }

    /// Sets the priority. The device tries lower numbers first, and the default is 0.
    pub fn priority(self, priority: u16) -> Self {
        Self { priority, ..self }
    }

    /// Delivers a copy of each matching packet, and lets later rules match the packet too.
    #[doc(alias = "IBV_FLOW_ATTR_FLAGS_DONT_TRAP")]
    pub fn pass_on(self) -> Self {
        Self { flags: sys::IBV_FLOW_ATTR_FLAGS_DONT_TRAP, ..self }
    }

    /// Drops matching packets instead of delivering them.
    #[doc(alias = "IBV_FLOW_SPEC_ACTION_DROP")]
    pub fn discard(self) -> Self {
        Self { discard: true, ..self }
    }

    /// Counts matching packets in `counters`.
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

    pub(super) fn encode(&self, context: &Context, port: u8) -> Result<FlowAttr> {
        let counters = self.counters.as_ref().map(|counters| &counters.0);
        counters.map(|counters| context.same_as(counters.context(), "the FlowCounters")).transpose()?;
        self.check()?;
        let mut rule = FlowAttr::new(self.kind, port, self.priority, self.flags, counters);
        let actions = rule.spec_count();
        self.encode_headers(&mut rule);
        if self.kind != sys::IBV_FLOW_ATTR_NORMAL && rule.spec_count() > actions {
            return Err(error!(InvalidInput, "cannot add a flow steering rule: only FlowRule::new can match headers"));
        }
        if let Some(tag) = self.tag {
            rule.tag(|spec| spec.tag_id = tag);
        }
        if self.discard {
            rule.discard(|_| ());
        }
        Ok(rule)
    }

    fn encode_headers(&self, rule: &mut FlowAttr) {
        let link = self.source_mac.or(self.destination_mac).is_some() || self.ether_type.or(self.vlan).is_some();
        // mlx4 wants every ordinary rule to begin with Ethernet.
        if link || self.kind == sys::IBV_FLOW_ATTR_NORMAL {
            rule.ethernet(|sys::ibv_flow_spec_eth { val, mask, .. }| {
                (val.src_mac, mask.src_mac) = masked(self.source_mac, [0xff; 6]);
                (val.dst_mac, mask.dst_mac) = masked(self.destination_mac, [0xff; 6]);
                (val.ether_type, mask.ether_type) = masked(self.ether_type.map(u16::to_be), u16::MAX);
                (val.vlan_tag, mask.vlan_tag) = masked(self.vlan.map(u16::to_be), 0xfff_u16.to_be());
            });
        }
        let [source, destination] = self.ips.map(network);
        match self.ips[0].or(self.ips[1]) {
            Some((IpAddr::V4(_), _)) => rule.ipv4(|sys::ibv_flow_spec_ipv4 { val, mask, .. }| {
                [val.src_ip, mask.src_ip] = source.map(|bits| ((bits >> 96) as u32).to_be());
                [val.dst_ip, mask.dst_ip] = destination.map(|bits| ((bits >> 96) as u32).to_be());
            }),
            Some((IpAddr::V6(_), _)) => rule.ipv6(|sys::ibv_flow_spec_ipv6 { val, mask, .. }| {
                [val.src_ip, mask.src_ip] = source.map(u128::to_be_bytes);
                [val.dst_ip, mask.dst_ip] = destination.map(u128::to_be_bytes);
            }),
            None => {}
        }
        if let Some((protocol, source, destination)) = self.ports {
            let fill = |sys::ibv_flow_spec_tcp_udp { val, mask, .. }: &mut _| {
                (val.src_port, mask.src_port) = masked(source.map(u16::to_be), u16::MAX);
                (val.dst_port, mask.dst_port) = masked(destination.map(u16::to_be), u16::MAX);
            };
            if protocol == sys::IBV_FLOW_SPEC_TCP { rule.tcp(fill) } else { rule.udp(fill) }
        }
        if let Some(id) = self.vxlan {
            rule.vxlan(|spec| (spec.val.tunnel_id, spec.mask.tunnel_id) = (id.to_be(), 0xff_ffff_u32.to_be()));
        }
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
