//! Ping-pong on an unreliable connection that is set up by hand. It talks to rdma-core's `ibv_uc_pingpong`.
//!
//! ```sh
//! uc_pingpong -d rxe0              # the server
//! uc_pingpong -d rxe0 192.0.2.1    # the client
//! ```

#![forbid(unsafe_code)]

mod common;

use std::process::ExitCode;

use common::pingpong::{Options, Turn};
use rdma_verbs::{Access, Mtu, Result};

fn main() -> ExitCode {
    common::finish(Options::parse(4096, Some(Mtu::B1024), "", |_, args| Err(args.unknown())).and_then(run))
}

fn run(options: Options) -> Result<()> {
    let pd = options.open()?;
    let mut cq = options.cq(&pd, 1).build()?;
    let mut qp = options.qp(&pd).unreliable().build(&cq, &cq)?;
    let memory = options.memory();
    let region = qp.attach(&pd.alloc_shared(memory.len(), Access::empty())?)?;
    region.write_at(0, &memory)?;
    let (incoming, outgoing) = (region.span(options.incoming())?, region.span(options.outgoing())?);
    (0..options.rx_depth).try_for_each(|_| qp.recv(incoming, 0))?;

    options.meet(&qp, |peer| qp.connect(peer))?;

    options.play(&mut cq, &[qp.number()], |turn| match turn {
        Turn::Send(_) => Ok(qp.send(outgoing, 0)?),
        Turn::Received(_) => Ok(qp.recv(incoming, 0)?),
    })?;
    options.verify(|bytes| region.read_at(0, bytes))
}
