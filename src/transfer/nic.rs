//! The local ports that an engine uses.

use std::net::IpAddr;

use super::wire::NicInfo;
use crate::device::{Context, GidType};
use crate::error::Result;
use crate::memory::{Access, Pd, Shared};

/// A path's trial READs this much, so that it takes more than one packet at any MTU.
pub(super) const BEACON_LEN: usize = 8192;

/// One port of a device.
#[derive(Clone)]
pub(super) struct Nic {
    /// The ports of one device share it.
    pub(super) pd: Pd,
    pub(super) port: u8,
    pub(super) info: NicInfo,
    /// Zeros that peers READ to try a path, and where this side's READs of their beacons land.
    pub(super) beacon: Shared,
    pub(super) scratch: Shared,
}

impl Nic {
    pub(super) fn new(pd: &Pd, port: u8, fabric: u8) -> Result<Self> {
        let context = pd.context();
        let name = match context.capabilities().ports {
            1 => context.name().to_owned(),
            _ => format!("{}:{port}", context.name()),
        };
        Ok(Self {
            pd: pd.clone(),
            port,
            info: NicInfo { name, fabric, ip: address_of(context, port) },
            beacon: pd.alloc_shared(BEACON_LEN, Access::REMOTE_READ)?,
            scratch: pd.alloc_for_reads(BEACON_LEN)?,
        })
    }
}

/// A RoCE GID is an IP address. An iWARP port has the addresses of its interface, of which IPv4 is preferred.
fn address_of(context: &Context, port: u8) -> Option<IpAddr> {
    let entry = context.default_gid(port).ok()?;
    let is_usable = |ip: &IpAddr| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
    if entry.kind != GidType::INFINIBAND {
        return Some(entry.gid.ip()).filter(is_usable);
    }
    // An iWARP GID is the interface's Ethernet address followed by zeros.
    let ethernet = entry.gid.0[..6].iter().map(|byte| format!("{byte:02x}")).collect::<Vec<_>>().join(":");
    let has_gid = |name: &str| match &entry.interface {
        Some(interface) => interface == name,
        None => {
            std::fs::read_to_string(format!("/sys/class/net/{name}/address")).is_ok_and(|its| its.trim() == ethernet)
        }
    };
    let interfaces = if_addrs::get_if_addrs().ok()?.into_iter().filter(|interface| has_gid(&interface.name));
    interfaces.map(|interface| interface.ip()).filter(is_usable).min_by_key(IpAddr::is_ipv6)
}
