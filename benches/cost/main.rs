//! The work of `benches/baseline.c` through the public API, for `scripts/cost` to count under callgrind.
//!
//! Each `cost_*` function handles [`DEPTH`] requests and runs [`ROUNDS`] times. Completions are ready before they are
//! polled, so no spinning is counted.

mod connection;
mod efa;
mod fan_in;
mod raw;
mod safe;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rdma_verbs::{CmId, Error, ErrorKind, Pd, QpBuilder, QpControl, Result};

const DEPTH: usize = 64;
const ROUNDS: usize = 10;
const BATCH: usize = 16;
const SIZE: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [mode, ip] = &arguments[..] else {
        eprintln!("this benchmark is run by scripts/cost");
        return Ok(());
    };
    let ip: IpAddr = ip.parse().map_err(|_| Error::new(ErrorKind::InvalidInput, "not an IP address"))?;
    if mode == "connection" {
        return connection::run(ip);
    }
    if mode.starts_with("efa") {
        return efa::run(mode == "efa_direct");
    }
    let listener = CmId::listening((ip, 0))?;
    let pd = listener.context()?.alloc_pd()?;
    match mode.as_str() {
        "safe" | "direct" => safe::run(&listener, &pd, mode == "direct"),
        "raw" => raw::run(&listener, &pd),
        "fan_in" | "direct_fan_in" => fan_in::run(&listener, &pd, mode != "fan_in"),
        _ => Err(Error::new(ErrorKind::InvalidInput, "scripts/cost --help lists the modes")),
    }
}

fn builder(pd: &Pd) -> QpBuilder {
    pd.qp().send_depth(2 * DEPTH as u32).recv_depth(2 * DEPTH as u32).max_inline(0)
}

/// Connects two queue pairs. It starts a thread, as the C program does, since that changes what `write` costs.
fn connect(listener: &CmId, client: &QpControl, server: &QpControl) -> Result<[CmId; 2]> {
    let address: SocketAddr = listener.local_addr().ok_or(ErrorKind::NotConnected)?;
    std::thread::scope(|scope| {
        let accepted = scope.spawn(|| {
            let id = listener.next_request(TIMEOUT)?;
            id.accept(server, &[], TIMEOUT).map(|()| id)
        });
        let id = CmId::resolved(address, TIMEOUT)?;
        id.connect(client, &[], TIMEOUT)?;
        Ok([id, accepted.join().expect("accepting does not panic")?])
    })
}

/// Long enough for everything posted to complete.
fn settle() {
    std::thread::sleep(Duration::from_millis(300));
}
