//! Connects through rdma_cm, sends 16 bytes and receives 16. It talks to rdma-core's `rdma_server`.
//!
//! ```sh
//! rdma_client -s 192.0.2.1
//! ```

#![forbid(unsafe_code)]

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;

use common::args::host_and_service;
use common::{PATIENCE, completion, printable};
use rdma_verbs::{AddrInfo, CmId, Op, PortSpace, Result};

const USAGE: &str = "\
Usage: rdma_client [-s ADDRESS] [-p PORT]

  -s ADDRESS  the server (127.0.0.1)
  -p PORT     a number or the name of a service (7471)";

const MESSAGE: &[u8; 16] = b"from the client\0";

fn main() -> ExitCode {
    common::finish(parse().and_then(|addresses| run(&addresses)))
}

fn parse() -> Result<Vec<SocketAddr>> {
    let (host, service) = host_and_service(USAGE, "127.0.0.1")?;
    Ok(AddrInfo::to_connect(&host, &service, PortSpace::TCP)?.iter().filter_map(|info| info.destination).collect())
}

fn run(addresses: &[SocketAddr]) -> Result<()> {
    println!("rdma_client: start");
    let id = CmId::resolved(addresses, PATIENCE)?;

    let context = id.context()?;
    let (pd, mut cq) = (context.alloc_pd()?, context.cq(2).build()?);
    let mut qp = pd.qp().send_depth(1).recv_depth(1).build(&cq, &cq)?;
    let (mut message, answer) = pd.alloc(2 * MESSAGE.len())?.into_buf()?.split_at(MESSAGE.len())?;
    message.set(MESSAGE)?;
    qp.recv(answer, 0)?;
    id.connect(&qp, &[], PATIENCE)?;

    qp.send(message, 0)?;
    // The send and the receive complete in either order.
    for done in [completion(&mut cq)?, completion(&mut cq)?] {
        if done.op() == Op::Recv {
            done.into_bufs()
                .for_each(|buf| println!("rdma_client: received {} bytes: \"{}\"", buf.len(), printable(&buf)));
        }
    }
    id.disconnect()?;
    println!("rdma_client: end 0");
    Ok(())
}
