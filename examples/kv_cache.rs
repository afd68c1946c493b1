//! Moves a request's KV cache, as 1,000 scattered pages, from a prefill server to a decode server:
//! `kv_cache prefill ADDRESS [DEVICE...]`, then `kv_cache decode ADDRESS [DEVICE...]`.
#![forbid(unsafe_code)]

use std::time::Duration;

use rdma_verbs::Access;
use rdma_verbs::transfer::Engine;

const PAGES: usize = 1000;
const PAGE_SIZE: usize = 16 << 10;
const TIMEOUT: Duration = Duration::from_secs(60);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let usage = "usage: kv_cache prefill|decode ADDRESS [DEVICE...]";
    let [role, address, devices @ ..] = &args[..] else { return Err(usage.into()) };
    // iWARP cannot READ safely into slices, so it copies. Every other device fills the pages itself.
    let builder = Engine::builder().copy_on_iwarp();
    let engine = if devices.is_empty() { builder } else { builder.devices(devices) }.build()?;

    if role == "prefill" {
        let pool = engine.pool(PAGE_SIZE).access(Access::REMOTE_READ).alloc(2 * PAGES)?;
        let mut pages = pool.take_at((0..PAGES).map(|n| n * 7 % (2 * PAGES)))?;
        pages.iter_mut().enumerate().for_each(|(n, page)| page.fill(n as u8));
        let listener = engine.listen(address)?;
        println!("listening on {}", listener.local_addr());
        // An admitted peer can read the whole pool, so a real server looks at the applicant first.
        let peer = listener.accept(None)?.admit()?;
        let (_reusable, receipt) = peer.offer(pages, b"request 7")?.wait(TIMEOUT)?;
        println!("{} has pulled {} bytes", peer.address(), receipt.bytes);
    } else if role == "decode" {
        let pool = engine.pool(PAGE_SIZE).alloc(2 * PAGES)?;
        let peer = engine.connect(address, b"", TIMEOUT)?;
        let offer = peer.next_offer(TIMEOUT)?;
        let request = offer.message().escape_ascii().to_string();
        let pages = offer.pull(pool.take_at((0..PAGES).map(|n| n * 13 % (2 * PAGES)))?)?.wait(TIMEOUT)?;
        if pages.iter().enumerate().any(|(n, page)| page[..] != [n as u8; PAGE_SIZE]) {
            return Err("a page has wrong bytes".into());
        }
        println!("all {} pages of {request} are right", pages.len());
        for path in peer.paths() {
            println!("{} to {}: {} bytes, {} of them copied", path.local, path.remote, path.bytes, path.copied_bytes);
        }
    } else {
        return Err(usage.into());
    }
    Ok(())
}
