//! The checks of one port: its state, its address, and a transfer through it.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::device::{Context, Features, LinkLayer, Port, PortState};

use super::finding::Finding;
use crate::args::{ConnectionArgs, ServerSettings};
use crate::client::Client;
use crate::engine::Observer;
use crate::server::Server;
use crate::spec::{Kind, Length, Op, Spec, Transport};
use crate::tally::Tally;
use crate::{local_port, netdev};

const TIMEOUT: Duration = Duration::from_secs(10);
const MESSAGES: u64 = 16;

fn name(context: &Context, port: &Port) -> String {
    format!("port {} of {}", port.number, context.name())
}

fn interface(context: &Context, port: &Port) -> Option<String> {
    let by_gid = context.gids(port.number).unwrap_or_default().iter().find_map(netdev::interface);
    // A RoCE port that is down may have no GID.
    let device = format!("/sys/class/infiniband/{}", context.name());
    let parent = || Some(netdev::read(format!("{device}/parent"))).filter(|name| !name.is_empty());
    by_gid
        .or_else(parent)
        .or_else(|| netdev::names(format!("{device}/device/net")).into_iter().nth(usize::from(port.number) - 1))
}

pub fn state(context: &Context, port: &Port) -> Finding {
    let name = name(context, port);
    if local_port::is_active(port) {
        return Finding::good(format!("{name} is active, with MTU {}", port.mtu.bytes()));
    }
    let fault = |cause: &str| Finding::fault(format!("port down: {name} is {:?}{cause}", port.state));
    match (port.link_layer, interface(context, port)) {
        (LinkLayer::INFINIBAND, _) if port.state != PortState::DOWN => fault(", as no subnet manager has set it up")
            .with_remedy("sudo systemctl start opensm    # on one machine of the fabric"),
        (LinkLayer::ETHERNET, Some(interface)) if netdev::is_up(&interface) => {
            fault(&format!(", as {interface} has no link"))
                .with_remedy(format!("sudo ethtool {interface}    # and check the cable and the switch"))
        }
        (LinkLayer::ETHERNET, Some(interface)) => {
            fault(&format!(", as {interface} is switched off")).with_remedy(format!("sudo ip link set {interface} up"))
        }
        _ => fault("").with_remedy("rdma link show    # and check the cable and the switch"),
    }
}

/// An address of the port that reaches past its own link, IPv4 first.
fn routable_address(context: &Context, port: &Port) -> Option<SocketAddr> {
    let gids = context.gids(port.number).unwrap_or_default();
    let addresses = gids.iter().filter(|entry| entry.is_routable()).filter(netdev::is_here).flat_map(netdev::addresses);
    addresses.filter(|address| !netdev::is_link_local(address.ip())).min_by_key(SocketAddr::is_ipv6)
}

pub fn address(context: &Context, port: &Port) -> Finding {
    let name = name(context, port);
    match routable_address(context, port) {
        Some(address) => Finding::good(format!("{name} is at {}", address.ip())),
        None if port.link_layer == LinkLayer::EFA => Finding::good(format!(
            "{name} is an EFA, which has neither RC nor rdma_cm, so tests use SRD and meet over TCP"
        )),
        None if port.link_layer == LinkLayer::INFINIBAND => {
            Finding::good(format!("{name} has LID {} and no IP address, so measure it with --tcp", port.lid))
        }
        None => {
            let interface = interface(context, port).unwrap_or("INTERFACE".into());
            Finding::fault(format!("no routable GID: {name} needs an IP address on {interface} that is not link-local"))
                .with_remedy(format!("sudo ip address add ADDRESS/PREFIX dev {interface}"))
        }
    }
}

pub fn loopback(context: &Context, port: &Port, has_rdma_cm: bool) -> Finding {
    let name = name(context, port);
    let address = routable_address(context, port).filter(|_| has_rdma_cm);
    if address.is_none() && !local_port::works_by_hand(context) {
        return Finding::fault(format!("no transfer through {name} is possible without rdma_cm"));
    }
    let can = context.capabilities();
    let is_efa = can.has(Features::SCALABLE);
    // The oldest EFA devices have no completion events.
    let small = if is_efa { Spec { transport: Transport::Srd, sleep: false, ..SMALL } } else { SMALL };
    let needs =
        [(Op::Send, Features::SCALABLE), (Op::Write, Features::SCALABLE_WRITE), (Op::Read, Features::SCALABLE_READ)];
    let ops: Vec<_> = needs.into_iter().filter(|&(_, needed)| !is_efa || can.has(needed)).map(|(op, _)| op).collect();
    match transfer(format!("{}:{}", context.name(), port.number), address, small, &ops) {
        Ok(bytes) => {
            let names = ops.iter().map(Op::to_string).collect::<Vec<_>>().join(", ");
            let names = names.rsplit_once(", ").map_or(names.clone(), |(most, last)| format!("{most} and {last}"));
            Finding::good(format!("{name} carried {bytes} bytes to itself by {names}, all verified"))
        }
        Err(error) => Finding::fault(format!("a transfer through {name} failed: {error:#}")),
    }
}

/// Runs a real server and client in this process: through rdma_cm at `address`, or else with `--tcp` on localhost.
fn transfer(device: String, address: Option<SocketAddr>, small: Spec, ops: &[Op]) -> Result<u64> {
    let limits = ServerSettings { max_memory: 1 << 20, max_clients: 1, timeout: TIMEOUT, quiet: true };
    let server = Server::bind(address.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()), limits)?;
    let tcp = address.is_none();
    let link = ConnectionArgs {
        tcp,
        remote_device: tcp.then(|| device.clone()),
        device: Some(device),
        timeout: TIMEOUT,
        ..ConnectionArgs::default()
    };
    let address = server.address();
    server.serve_during(|| {
        let mut client = Client::connect(&[address], &link, 0, false)?;
        let mut bytes = 0;
        for &op in ops {
            let spec = Spec { op, ..small };
            let mut tally = Tally::new(spec);
            client
                .test(spec, |test| test.run(Length::Count(MESSAGES), &Observer::default(), &mut tally))
                .context(op)?;
            ensure!(tally.transfers == MESSAGES, "{op}: {} of {MESSAGES} messages arrived", tally.transfers);
            bytes += tally.transfers * spec.size;
        }
        client.close();
        Ok(bytes)
    })
}

const SMALL: Spec = Spec {
    test: Kind::Bandwidth,
    op: Op::Send,
    transport: Transport::Rc,
    size: 5000,
    segments: 1,
    inline: false,
    depth: 2,
    batch: 1,
    signal: 1,
    qps: 1,
    both: false,
    sleep: true,
    verify: true,
    remote_spin: false,
};
