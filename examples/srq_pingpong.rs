//! Ping-pong on many reliable connections that share one receive queue. It talks to rdma-core's `ibv_srq_pingpong`.
//!
//! ```sh
//! srq_pingpong -d rxe0              # the server
//! srq_pingpong -d rxe0 192.0.2.1    # the client
//! ```

#![forbid(unsafe_code)]

mod common;

use std::process::ExitCode;

use common::args::invalid;
use common::exchange::exchange;
use common::pingpong::{Options, Turn};
use rdma_verbs::{Access, Mtu, Result};

const USAGE: &str = "
  -q, --num-qp COUNT    queue pairs, from 1 to 255 and the same on both sides (16)
  -o, --odp             use on-demand paging";

/// The peers swap this many addresses, however many queue pairs they have.
const RECORDS: usize = 256;

fn main() -> ExitCode {
    let (mut qps, mut on_demand) = (16, false);
    let options = Options::parse(4096, Some(Mtu::B1024), USAGE, |flag, args| {
        match flag {
            "-q" | "--num-qp" => qps = args.number()?,
            "-o" | "--odp" => on_demand = true,
            _ => return Err(args.unknown()),
        }
        Ok(())
    });
    common::finish(options.and_then(|options| run(&options, qps, on_demand)))
}

fn run(options: &Options, count: u8, on_demand: bool) -> Result<()> {
    if count == 0 || u32::from(count) > options.rx_depth {
        return Err(invalid(format!("--num-qp is {count}, but must be from 1 to --rx-depth, {}", options.rx_depth)));
    }
    let pd = options.open()?;
    let mut cq = options.cq(&pd, count.into()).build()?;
    let mut srq = pd.srq(options.rx_depth).build()?;
    let mut qps = (0..count).map(|_| options.qp(&pd).srq(&srq).build(&cq, &cq)).collect::<Result<Vec<_>>>()?;
    let memory = options.memory();
    let region = if on_demand { pd.mr().on_demand() } else { pd.mr() }.alloc_shared(memory.len(), Access::empty())?;
    region.write_at(0, &memory)?;
    // Each queue that names the region holds it alive.
    let (sink, sources) = (srq.attach(&region)?, qps.iter().map(|qp| qp.attach(&region)).collect::<Result<Vec<_>>>()?);
    let incoming = sink.span(options.incoming())?;
    (0..options.rx_depth).try_for_each(|_| srq.recv(incoming, 0))?;

    let local = qps.iter().map(|qp| options.endpoint(qp)).collect::<Result<Vec<_>>>()?;
    exchange(options.server.as_deref(), options.port, RECORDS, &local, |peers| {
        qps.iter().zip(peers).try_for_each(|(qp, peer)| qp.connect(peer))
    })?;

    let numbers: Vec<_> = qps.iter().map(|qp| qp.number()).collect();
    options.play(&mut cq, &numbers, |turn| match turn {
        Turn::Send(index) => Ok(qps[index].send(sources[index].span(options.outgoing())?, 0)?),
        Turn::Received(_) => Ok(srq.recv(incoming, 0)?),
    })?;
    options.verify(|bytes| region.read_at(0, bytes))
}
