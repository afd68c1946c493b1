//! Ping-pong with datagrams, which are at most one MTU long. It talks to rdma-core's `ibv_ud_pingpong`.
//!
//! ```sh
//! ud_pingpong -d rxe0              # the server
//! ud_pingpong -d rxe0 192.0.2.1    # the client
//! ```

#![forbid(unsafe_code)]

mod common;

use std::process::ExitCode;

use common::pingpong::{Options, Turn};
use rdma_verbs::{Access, Result};

/// The key that both sides' datagrams carry.
const QKEY: u32 = 0x1111_1111;

fn main() -> ExitCode {
    common::finish(Options::parse(1024, None, "", |_, args| Err(args.unknown())).and_then(run))
}

fn run(options: Options) -> Result<()> {
    let pd = options.open()?;
    let mut cq = options.cq(&pd, 1).build()?;
    let mut qp = options.qp(&pd).datagram().qkey(QKEY).build(&cq, &cq)?;
    common::datagram::check_size(pd.context(), options.ib_port, options.size)?;
    let memory = options.memory();
    let region = qp.attach(&pd.alloc_shared(memory.len(), Access::empty())?)?;
    region.write_at(0, &memory)?;
    // A receive needs no room for the routing header: the crate keeps that apart.
    let (incoming, outgoing) = (region.span(options.incoming())?, region.span(options.outgoing())?);
    (0..options.rx_depth).try_for_each(|_| qp.recv(incoming, 0))?;

    let peer = options.meet(&qp, |peer| qp.destination(&pd.create_ah(&qp.path_to(peer)?)?, peer.qp_num, QKEY))?;

    options.play(&mut cq, &[qp.number()], |turn| match turn {
        Turn::Send(_) => Ok(qp.send_to(outgoing, &peer, 0)?),
        Turn::Received(_) => Ok(qp.recv(incoming, 0)?),
    })?;
    options.verify(|bytes| region.read_at(0, bytes))
}
