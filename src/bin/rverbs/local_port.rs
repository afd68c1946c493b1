//! Choosing the device, port and GID that one end measures on.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result, bail, ensure};
use rdma_verbs::device::{Context, Device, Features, Gid, GidEntry, GidType, LinkLayer, Port, PortState};
use rdma_verbs::memory::Pd;

use crate::netdev;
use crate::units::printable;

/// The device, port and GID that one end measures on.
pub struct LocalPort {
    pub pd: Pd,
    pub port: Port,
    /// For queue pairs that are connected by hand.
    pub gid: GidEntry,
    /// Whether tests run on the direct path, once that has been asked for.
    pub direct: Option<bool>,
}

/// What steers the choice of a GID, strongest first.
#[derive(Clone, Copy)]
pub struct GidChoice {
    pub index: Option<u8>,
    /// The peer's GID and its type. Both ends need the same type and address family.
    pub like: Option<(IpAddr, u32)>,
    /// This end's address in the control connection.
    pub near: IpAddr,
    /// The other end's.
    pub far: IpAddr,
}

impl LocalPort {
    pub fn new(pd: Pd, port: u8, choice: GidChoice) -> Result<Self> {
        let (context, name) = (pd.context(), pd.context().name());
        let port = context.port(port)?;
        ensure!(is_active(&port), "port {} of {name} is {:?}: run `rverbs doctor`", port.number, port.state);
        let (far, near) = (choice.far.to_canonical(), choice.near.to_canonical());
        let peer = choice.like.map_or(far, |(ip, _)| ip);
        // A loopback address says nothing of the fabric, not even its IP version.
        let usual = match choice.like.is_none() && far.is_loopback() {
            true => context.default_gid(port.number)?,
            false => context.gid_towards(port.number, peer)?,
        };
        let gids = context.gids(port.number)?;
        let sort = |ip: IpAddr, kind: u32| (kind, ip.is_ipv4(), netdev::is_link_local(ip));
        let rank = |entry: &&GidEntry| {
            let unlike =
                choice.like.is_some_and(|(ip, kind)| sort(ip, kind) != sort(entry.gid.ip(), entry.kind.as_raw()));
            let has_reached_it = peer == far && entry.gid.ip() == near;
            (unlike, entry.kind != usual.kind, !has_reached_it, entry.gid != usual.gid, **entry != usual)
        };
        let allowed = gids.iter().filter(|entry| choice.index.is_none_or(|index| entry.index == u32::from(index)));
        let Some(gid) = allowed.min_by_key(rank).cloned() else {
            let known: Vec<_> = gids.iter().map(|entry| format!("{} ({})", entry.index, entry.gid.ip())).collect();
            bail!("{name} has no GID at index {}: it has {}", choice.index.unwrap_or(0), known.join(", "));
        };
        Ok(Self { pd, port, gid, direct: None })
    }

    /// For a TCP control connection: the port named, or else the best of those with the peer's kind of link. That is
    /// the one with an address of that connection, or else the first active one that can be connected by hand, one with
    /// an address in this network namespace before any other.
    pub fn beside_tcp(device: Option<&str>, choice: GidChoice) -> Result<Self> {
        let mut ports = Vec::new();
        for (context, port) in device.map_or_else(all_ports, named_ports)? {
            let addresses = netdev::port_addresses(&context, port.number)?;
            let [near, far] =
                [choice.near, choice.far].map(|ip| addresses.iter().any(|address| address.ip() == ip.to_canonical()));
            let unlike = choice.like.is_some_and(|(_, kind)| {
                (kind == GidType::INFINIBAND.as_raw()) != (port.link_layer != LinkLayer::ETHERNET)
            });
            let elsewhere = port.link_layer == LinkLayer::ETHERNET && addresses.is_empty();
            let by_hand = works_by_hand(&context);
            ports.push(((unlike, !near, !far, !is_active(&port), !by_hand, elsewhere), context, port));
        }
        let (_, context, port) = ports.into_iter().min_by_key(|port| port.0).context("no RDMA device has a port")?;
        let local_port = Self::new(context.alloc_pd()?, port.number, choice)?;
        local_port.require_by_hand("--tcp")?;
        Ok(local_port)
    }

    pub fn context(&self) -> &Context {
        self.pd.context()
    }

    /// Moves the tests to the direct path, if that is `wanted` and the device has it.
    pub fn choose_path(&mut self, wanted: bool) -> Result<()> {
        self.direct = wanted.then(|| has_direct_path(self.context())).transpose()?;
        Ok(())
    }

    pub fn is_roce(&self) -> bool {
        self.port.link_layer == LinkLayer::ETHERNET && self.context().capabilities().has(Features::CONNECT_BY_HAND)
    }

    /// Where the chosen GID is now: the table changes with the interface's addresses.
    pub fn gid_index(&self) -> Result<u8> {
        let (GidEntry { gid, kind, interface, index, .. }, name) = (&self.gid, self.context().name());
        let gids = self.context().gids(self.port.number)?;
        let same = gids.iter().filter(|entry| (entry.gid, entry.kind, &entry.interface) == (*gid, *kind, interface));
        let found = same.min_by_key(|entry| entry.index != *index);
        Ok(found.with_context(|| format!("{name} no longer has the GID {}", gid.ip()))?.index.try_into()?)
    }

    /// As many of `wanted` bytes as the device sends inline. The search for its limit fills the kernel's log on rxe, so
    /// this first tries what is wanted.
    pub fn inline_up_to(&self, wanted: u32) -> Result<u32> {
        if wanted == 0 {
            return Ok(0);
        }
        let cq = self.context().cq(2).no_channel().build()?;
        match self
            .pd
            .qp()
            .port(self.port.number)
            .send_depth(1)
            .recv_depth(1)
            .max_inline(wanted as usize)
            .build(&cq, &cq)
        {
            Ok(_) => Ok(wanted),
            Err(_) => Ok(self.pd.max_inline()?.min(wanted as usize) as u32),
        }
    }

    pub fn require_by_hand(&self, flag: &str) -> Result<()> {
        let (name, able) = (self.context().name(), works_by_hand(self.context()));
        ensure!(
            able,
            "{name} connects queue pairs only through rdma_cm, which picks the GID and the MTU: leave out {flag}"
        );
        Ok(())
    }
}

/// Whether the device's queue pairs can find each other without rdma_cm.
pub fn works_by_hand(context: &Context) -> bool {
    context.capabilities().features.intersects(Features::CONNECT_BY_HAND | Features::SCALABLE)
}

/// Whether the device named is an EFA, or else all of this machine's are.
pub fn is_efa(device: Option<&str>) -> bool {
    let ports = device.map_or_else(all_ports, named_ports);
    ports.is_ok_and(|ports| ports.iter().all(|(_, port)| port.link_layer == LinkLayer::EFA))
}

pub fn has_direct_path(context: &Context) -> Result<bool> {
    Ok(context.cq(1).no_channel().direct().build()?.is_direct())
}

pub fn is_active(port: &Port) -> bool {
    port.state >= PortState::ACTIVE
}

/// The ports of every device that opens. It is an error if none does.
fn all_ports() -> Result<Vec<(Context, Port)>> {
    let (good, bad): (Vec<_>, Vec<_>) =
        Device::list()?.iter().map(|device| named_ports(device.name())).partition(Result::is_ok);
    let chosen = if good.is_empty() { bad } else { good };
    Ok(chosen.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// The ports that `NAME` or `NAME:PORT` means.
pub fn named_ports(name: &str) -> Result<Vec<(Context, Port)>> {
    let name = printable(name);
    let (device, number) = name.split_once(':').map_or((&*name, None), |(device, port)| (device, Some(port)));
    let context = Context::open(device)?;
    let ports = match number {
        Some(number) => vec![context.port(number.parse().with_context(|| format!("{name} has no port number"))?)?],
        None => context.ports()?,
    };
    Ok(ports.into_iter().map(|port| (context.clone(), port)).collect())
}

/// The address to connect from, so that rdma_cm uses the device `name`: the one most like the server's. None is
/// found on an interface that cannot be traced to the device, which the route may still lead through.
pub fn source_address(name: &str, server: SocketAddr) -> Result<Option<SocketAddr>> {
    let mut addresses = Vec::new();
    for (context, port) in named_ports(name)? {
        addresses.extend(netdev::port_addresses(&context, port.number)?);
    }
    let bits = |address: &SocketAddr| u128::from_be_bytes(Gid::from(address.ip()).0);
    let same_family = addresses.into_iter().filter(|address| address.is_ipv4() == server.is_ipv4());
    Ok(same_family.min_by_key(|address| bits(address) ^ bits(&server)))
}
