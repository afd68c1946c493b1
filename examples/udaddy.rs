//! Finds a datagram service through rdma_cm, sends it a burst and gets one back. It talks to rdma-core's `udaddy`.
//!
//! ```sh
//! udaddy -b 192.0.2.1    # the server
//! udaddy -s 192.0.2.1    # the client
//! ```

#![forbid(unsafe_code)]

mod common;

use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use common::args::{invalid, lookup, parse_flags};
use common::datagram::{self, Node};
use common::{PATIENCE, violation};
use rdma_verbs::{Error, ErrorKind, Op, PortSpace, Result};

const USAGE: &str = "\
Usage: udaddy [FLAG...]

  -s ADDRESS  be the client of this server
  -f FORMAT   what the addresses are: name, ip or ipv6 (name)
  -t TOS      the client's type of service
  -P SPACE    the port space: udp or ipoib (udp)";

const PORT: u16 = 7174;

#[derive(Default)]
struct Options {
    server: Option<String>,
    numeric: bool,
    tos: Option<u8>,
    shared: datagram::Options,
}

fn main() -> ExitCode {
    common::finish(parse().and_then(|options| {
        match &options.server {
            Some(server) => ask(options.address(server, PORT)?, &options)?,
            None => answer(&options)?,
        }
        println!("test complete");
        Ok(())
    }))
}

fn parse() -> Result<Options> {
    let mut options = Options::default();
    parse_flags(&format!("{USAGE}{}", datagram::USAGE), |flag, args| {
        match flag {
            "-s" => options.server = Some(args.text()?),
            "-t" => options.tos = Some(args.number()?),
            "-f" => match &*args.text()?.to_lowercase() {
                "name" => options.numeric = false,
                "ip" | "ipv6" => options.numeric = true,
                "gid" => return Err(Error::new(ErrorKind::Unsupported, "a CmId takes IP addresses, not GIDs")),
                other => return Err(invalid(format!("{other:?} is no address format"))),
            },
            "-P" => match &*args.text()?.to_lowercase() {
                "udp" => options.shared.space = PortSpace::UDP,
                "ipoib" => options.shared.space = PortSpace::IPOIB,
                other => return Err(invalid(format!("{other:?} is no port space"))),
            },
            _ => options.shared.take(flag, args)?,
        }
        Ok(())
    })?;
    Ok(options)
}

impl Options {
    fn address(&self, host: &str, port: u16) -> Result<SocketAddr> {
        if self.numeric && host.parse::<IpAddr>().is_err() {
            return Err(invalid(format!("{host:?} is not an IP address")));
        }
        lookup(host, port)
    }
}

fn ask(server: SocketAddr, options: &Options) -> Result<()> {
    println!("udaddy: starting client");
    let mut nodes = Vec::new();
    for _ in 0..options.shared.connections {
        let id = options.shared.id()?;
        if let Some(tos) = options.tos {
            id.set_tos(tos)?;
        }
        if let Some(source) = &options.shared.source {
            id.bind(options.address(source, 0)?)?;
        }
        id.resolve(server, PATIENCE)?;
        let mut node = Node::new(id, &options.shared, |qp| qp)?;
        node.expect_burst()?;
        let peer = node.id.connect(&node.qp, &[], PATIENCE)?.datagram_peer;
        let peer = node.destination(&peer.ok_or_else(|| violation("the server named no queue pair"))?)?;
        nodes.push((node, peer));
    }
    if options.shared.burst() > 0 {
        nodes.iter_mut().try_for_each(|(node, peer)| node.send_burst(peer))?;
        nodes.iter_mut().try_for_each(|(node, _)| node.finish_burst(Op::Recv, Some(PATIENCE)).map(drop))?;
        println!("data transfers complete");
    }
    Ok(())
}

fn answer(options: &Options) -> Result<()> {
    println!("udaddy: starting server");
    let listener = options.shared.id()?;
    listener.bind(options.address(options.shared.source.as_deref().unwrap_or("0.0.0.0"), PORT)?)?;
    listener.listen(options.shared.connections.into())?;
    let mut nodes = Vec::new();
    for _ in 0..options.shared.connections {
        let mut node = Node::new(listener.next_request(None)?, &options.shared, |qp| qp)?;
        node.expect_burst()?;
        node.id.accept(&node.qp, &[], PATIENCE)?;
        nodes.push(node);
    }
    if options.shared.burst() > 0 {
        nodes.iter_mut().try_for_each(reply)?;
        println!("data transfers complete");
    }
    Ok(())
}

/// A request does not say where the client's queue pair is, but its datagrams do.
fn reply(node: &mut Node) -> Result<()> {
    let datagram = node.finish_burst(Op::Recv, Some(PATIENCE))?;
    let sender = datagram.immediate().ok_or_else(|| violation("a datagram has no immediate value"))?;
    let way_back = node.qp.pd().create_ah(&node.qp.path_back(&datagram)?)?;
    node.send_burst(&node.qp.destination(&way_back, sender, node.qp.qkey())?)?;
    node.finish_burst(Op::Send, Some(PATIENCE)).map(drop)
}
