//! Transfers of scattered pages, for `scripts/cost transfer` to count under callgrind.
//!
//! Callgrind writes out the instructions of all threads at each call of `cost_mark`. The other side is a child process,
//! which it does not follow. Each line of output names the part that one dump covers, and its number of pages.

use std::process::Command;
use std::time::Duration;

use rdma_verbs::transfer::{Engine, EngineBuilder, Pages};
use rdma_verbs::{Access, Frozen, Result};

const PAGE: usize = 16 << 10;
const COUNTS: [usize; 3] = [1000, 10_000, 100_000];
/// The pages that are moved at each count.
const TOTAL: usize = 100_000;
const TIMEOUT: Duration = Duration::from_secs(120);

#[inline(never)]
#[unsafe(no_mangle)]
fn cost_mark(name: &str, count: usize, pages: usize) {
    println!("{name} {count} {pages}");
}

fn builder(device: &str) -> EngineBuilder {
    Engine::builder().devices([device]).path_timeout(TIMEOUT).patience(TIMEOUT)
}

/// A source needs no memory of its own for each page.
fn source(engine: &Engine, count: usize) -> Result<Pages<Frozen>> {
    let pool = engine.pool(PAGE).access(Access::REMOTE_READ).register_read_only(vec![7; 64 * PAGE])?;
    pool.take_at((0..count).map(|n| n * 2 % 64))
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        ["provider", device] => counted(builder(device), device),
        ["direct", device] => counted(builder(device).direct(), device),
        ["peer", device, address] => other_side(device, address),
        _ => {
            eprintln!("this benchmark is run by scripts/cost");
            Ok(())
        }
    }
}

fn counted(builder: EngineBuilder, device: &str) -> Result<()> {
    let engine = builder.build()?;
    let (pool, listener) = (engine.pool(PAGE).alloc(TOTAL)?, engine.listen("127.0.0.1:0")?);
    let address = listener.local_addr().to_string();
    let mut child = Command::new(std::env::current_exe()?).args(["peer", device, &address]).spawn()?;
    let peer = listener.accept(TIMEOUT)?.admit()?;
    peer.recv(TIMEOUT)?;
    for count in COUNTS {
        let (singles, mut offered) = (Vec::from_iter(pool.take_at((0..count).rev())?), source(&engine, count)?);
        cost_mark("-", count, count);
        let mut pages = Pages::new(singles)?;
        cost_mark("prepare", count, count);
        peer.send(b"")?;
        for _ in 0..TOTAL / count {
            pages = peer.next_offer(TIMEOUT)?.pull(pages)?.wait(TIMEOUT)?;
        }
        cost_mark("pull", count, TOTAL);
        assert!(pages.iter().all(|page| page[PAGE - 1] == 7));
        cost_mark("-", count, count);
        for _ in 0..TOTAL / count {
            offered = peer.offer(offered, b"")?.wait(TIMEOUT)?.0;
        }
        cost_mark("offer", count, TOTAL);
    }
    drop(peer);
    assert!(child.wait()?.success());
    Ok(())
}

fn other_side(device: &str, address: &str) -> Result<()> {
    let engine = builder(device).build()?;
    let (pool, peer) = (engine.pool(PAGE).alloc(1)?, engine.connect(address, b"", TIMEOUT)?);
    peer.send(b"")?;
    for count in COUNTS {
        let mut pages = source(&engine, count)?;
        peer.recv(TIMEOUT)?;
        for _ in 0..TOTAL / count {
            pages = peer.offer(pages, b"")?.wait(TIMEOUT)?.0;
        }
        // How much is pulled makes no difference to the side that offers.
        for _ in 0..TOTAL / count {
            let part = rdma_verbs::transfer::Extent { local: 0, remote: 0, len: PAGE };
            drop(peer.next_offer(TIMEOUT)?.pull_ranges(pool.take(1)?, &[part])?.wait(TIMEOUT)?);
        }
    }
    Ok(())
}
