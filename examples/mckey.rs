//! Joins a multicast group through rdma_cm, and sends or receives a burst. It talks to rdma-core's `mckey`.
//!
//! ```sh
//! mckey -m 233.252.0.3 -b 192.0.2.1       # any number of receivers
//! mckey -m 233.252.0.3 -b 192.0.2.2 -s    # the sender
//! ```

#![forbid(unsafe_code)]

mod common;

use std::net::{Ipv6Addr, SocketAddr};
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use common::PATIENCE;
use common::args::{invalid, lookup, parse_flags};
use common::datagram::{self, Node};
use rdma_verbs::{DatagramPeer, Gid, Membership, MulticastGroup, Op, Result};

const USAGE: &str = "\
Usage: mckey -m GROUP [FLAG...]

  -m GROUP    the group's IP address; on InfiniBand, 0.0.0.0 makes a new group
  -M GID      the group's GID instead; needs -b
  -s          send rather than receive
  -o          join only to send
  -l          keep a queue pair from receiving its own datagrams";

/// Switches learn of a new member a little after it has joined, and nothing tells when.
const SETTLING_TIME: Duration = Duration::from_secs(3);

struct Options {
    group: MulticastGroup,
    is_sender: bool,
    membership: Membership,
    loopback: bool,
    shared: datagram::Options,
}

fn main() -> ExitCode {
    common::finish(parse().and_then(|options| run(&options)))
}

fn parse() -> Result<Options> {
    let (mut group, mut is_sender, mut membership, mut loopback) = (None, false, Membership::Full, true);
    let mut shared = datagram::Options::default();
    parse_flags(&format!("{USAGE}{}", datagram::USAGE), |flag, args| {
        match flag {
            "-m" => group = Some(lookup(&args.text()?, 0)?.ip().into()),
            "-M" => {
                let gid: Ipv6Addr = args.text()?.parse().map_err(|_| invalid("-M takes a GID"))?;
                group = Some(Gid(gid.octets()).into());
            }
            "-s" => is_sender = true,
            "-o" => membership = Membership::SendOnly,
            "-l" => loopback = false,
            _ => shared.take(flag, args)?,
        }
        Ok(())
    })?;
    Ok(Options { group: group.ok_or_else(|| invalid("give -m or -M"))?, is_sender, membership, loopback, shared })
}

fn run(options: &Options) -> Result<()> {
    println!("mckey: starting {}", if options.is_sender { "client" } else { "server" });
    let mut members = (0..options.shared.connections).map(|_| join(options)).collect::<Result<Vec<_>>>()?;

    if options.shared.burst() > 0 {
        if options.is_sender {
            thread::sleep(SETTLING_TIME);
        }
        for (node, group) in &mut members {
            if options.is_sender {
                node.send_burst(&node.destination(group)?)?;
                drop(node.finish_burst(Op::Send, Some(PATIENCE))?);
            } else {
                drop(node.finish_burst(Op::Recv, None)?);
            }
        }
        println!("data transfers complete");
    }
    members.iter().try_for_each(|(node, _)| node.id.leave(options.group))?;
    println!("test complete");
    Ok(())
}

fn join(options: &Options) -> Result<(Node, DatagramPeer)> {
    let id = options.shared.id()?;
    match (&options.shared.source, options.group) {
        (Some(source), _) => id.bind(lookup(source, 0)?)?,
        (None, MulticastGroup::Ip(ip)) => id.resolve(SocketAddr::new(ip, 0), PATIENCE)?,
        (None, _) => return Err(invalid("-M needs -b")),
    }
    let mut node = Node::new(id, &options.shared, |qp| if options.loopback { qp } else { qp.block_own_multicast() })?;
    if !options.is_sender {
        node.expect_burst()?;
    }
    let group = node.id.join(&node.qp, options.group, options.membership, PATIENCE)?;
    let (gid, path) = (Ipv6Addr::from(group.path.gid.unwrap_or_default().0), &group.path);
    println!("mckey: joined dgid: {gid} mlid {:#x} sl {}", path.lid, path.service_level);
    Ok((node, group))
}
