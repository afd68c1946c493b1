//! `rverbs transfer`: pulls lists of scattered pages through the transfer engine, and reports each path.

mod client;
mod job;
mod server;

use std::net::SocketAddr;

use anyhow::{Context, Result};
use rdma_verbs::transfer::Engine;

use crate::args::TransferArgs;

/// Above the two ports of `rverbs serve`, so that both servers can run on one address.
const PORT_OFFSET: u16 = 2;

pub fn run(args: &TransferArgs) -> Result<()> {
    let shift = |address: SocketAddr| {
        let port = if address.port() == 0 { Some(0) } else { address.port().checked_add(PORT_OFFSET) };
        port.map(|port| SocketAddr::new(address.ip(), port)).context("the port must be a number up to 65533")
    };
    let addresses = args.address.resolve()?.into_iter().map(shift).collect::<Result<Vec<_>>>()?;
    let mut builder = Engine::builder().window(args.window.try_into()?);
    builder = if args.device.is_empty() { builder } else { builder.devices(&args.device) };
    builder = if args.direct { builder.direct() } else { builder };
    let engine = builder.build()?;
    if !args.listen {
        return client::run(&engine, &addresses, args);
    }
    let listener = engine.listen(&addresses[..])?;
    let mut address = listener.local_addr();
    address.set_port(address.port().saturating_sub(PORT_OFFSET));
    server::run(&engine, &listener, address, args)
}
