//! Takes one connection through rdma_cm, receives 16 bytes and answers with 16. It talks to rdma-core's `rdma_client`.
//!
//! ```sh
//! rdma_server -s 192.0.2.1
//! ```

#![forbid(unsafe_code)]

mod common;

use std::net::SocketAddr;
use std::process::ExitCode;

use common::args::{host_and_service, invalid};
use common::{PATIENCE, completion, printable};
use rdma_verbs::{AddrInfo, CmId, PortSpace, Result};

const USAGE: &str = "\
Usage: rdma_server [-s ADDRESS] [-p PORT]

  -s ADDRESS  where to listen (0.0.0.0)
  -p PORT     a number or the name of a service (7471)";

const ANSWER: &[u8; 16] = b"from the server\0";

fn main() -> ExitCode {
    common::finish(parse().and_then(run))
}

fn parse() -> Result<SocketAddr> {
    let (host, service) = host_and_service(USAGE, "0.0.0.0")?;
    let found = AddrInfo::to_listen(Some(&host), &service, PortSpace::TCP)?;
    found.iter().find_map(|info| info.source).ok_or_else(|| invalid(format!("{host:?} has no address")))
}

fn run(address: SocketAddr) -> Result<()> {
    println!("rdma_server: start");
    let listener = CmId::listening(address)?;
    let id = listener.next_request(None)?;

    let context = id.context()?;
    let (pd, mut cq) = (context.alloc_pd()?, context.cq(2).build()?);
    let mut qp = pd.qp().send_depth(1).recv_depth(1).build(&cq, &cq)?;
    // The client may send as soon as it is accepted.
    qp.recv(pd.alloc(ANSWER.len())?.into_buf()?, 0)?;
    id.accept(&qp, &[], PATIENCE)?;

    for mut buf in completion(&mut cq)?.into_bufs() {
        println!("rdma_server: received {} bytes: \"{}\"", buf.len(), printable(&buf));
        buf.set(ANSWER)?;
        qp.send(buf, 0)?;
    }
    // The client leaves once it has the answer, perhaps before its device has acknowledged that.
    id.wait_disconnected(PATIENCE)?;
    println!("rdma_server: end 0");
    Ok(())
}
