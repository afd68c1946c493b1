//! Two engines with a session between them, and pages whose every byte can be checked.

use std::net::IpAddr;
use std::time::Duration;

use rdma_verbs::Access;
use rdma_verbs::transfer::*;

use crate::support::pair::{PATIENCE, eventually};
use crate::support::{devices, model, on_model};

pub const PAGE: usize = 4096;

pub struct Side {
    pub engine: Engine,
    pub peer: Peer,
    /// Peers may READ it.
    pub pool: Pool,
}

pub fn builder(devices: &[&str]) -> EngineBuilder {
    // A loaded machine must not look like a dead path.
    Engine::builder().devices(devices.iter().copied()).copy_on_iwarp().path_timeout(PATIENCE / 2).patience(PATIENCE)
}

/// A server and its client, each with a pool of `pages`, once all paths are up on both sides.
pub fn session_at(ip: IpAddr, [server, client]: [EngineBuilder; 2], pages: usize) -> [Side; 2] {
    let (server, client) = (server.build().unwrap(), client.build().unwrap());
    let listener = server.listen((ip, 0)).unwrap();
    let peers = std::thread::scope(|scope| {
        let admitted = scope.spawn(|| listener.accept(PATIENCE).unwrap().admit().unwrap());
        let peer = client.connect(listener.local_addr(), b"", PATIENCE).unwrap();
        [admitted.join().unwrap(), peer]
    });
    let mut peers = peers.into_iter();
    let sides = [server, client].map(|engine| {
        let pool = engine.pool(PAGE).access(Access::REMOTE_READ).alloc(pages).unwrap();
        Side { engine, peer: peers.next().unwrap(), pool }
    });
    sides.iter().for_each(|side| await_paths(side, side.engine.domains().count()));
    sides
}

pub fn session(builders: [EngineBuilder; 2], pages: usize) -> [Side; 2] {
    session_at([127, 0, 0, 1].into(), builders, pages)
}

#[track_caller]
pub fn await_paths(side: &Side, count: usize) {
    eventually("the paths are up", || side.peer.paths().iter().filter(|path| path.is_up).count() >= count);
}

/// A session on each test device.
pub fn sessions(pages: usize) -> impl Iterator<Item = [Side; 2]> {
    sessions_with(pages, |builder| builder)
}

pub fn sessions_with(pages: usize, settings: fn(EngineBuilder) -> EngineBuilder) -> impl Iterator<Item = [Side; 2]> {
    devices().into_iter().map(move |device| session([(); 2].map(|()| settings(builder(&[&device.name]))), pages))
}

/// On a model of its own, runs `test` on a server with mlx5_0 and mlx5_1, and a client with mlx5_2 and mlx5_3.
pub fn on_two_paths(pages: usize, settings: fn(EngineBuilder) -> EngineBuilder, test: impl FnOnce([Side; 2])) {
    if on_model() {
        let ends = [["mlx5_0", "mlx5_1"], ["mlx5_2", "mlx5_3"]];
        model::alone(|| test(session(ends.map(|devices| settings(builder(&devices))), pages)));
    }
}

/// Notices a dead path soon.
pub fn hasty(builder: EngineBuilder) -> EngineBuilder {
    builder.path_timeout(Duration::from_millis(400))
}

/// The bytes of the page at `position` of a list.
pub fn content(seed: u64, position: usize, len: usize) -> Vec<u8> {
    let mut bytes =
        (seed << 24 | position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes().repeat(len.div_ceil(8));
    // These show a shift within the page.
    (0..len).step_by(500).for_each(|at| bytes[at] ^= (at / 500) as u8);
    bytes.truncate(len);
    bytes
}

pub fn filled(mut pages: Pages, seed: u64) -> Pages {
    pages.iter_mut().enumerate().for_each(|(at, page)| page.copy_from_slice(&content(seed, at, page.len())));
    pages
}

#[track_caller]
pub fn assert_filled(pages: &Pages, seed: u64) {
    let wrong = pages.iter().enumerate().position(|(at, page)| page[..] != content(seed, at, page.len()));
    assert_eq!(wrong, None, "that page of list {seed} has other bytes");
}

/// `count` pages of a pool that is all free, in a random order.
pub fn scattered<K: rdma_verbs::pool::Kind>(pool: &Pool<K>, count: usize) -> Pages<K> {
    let mut indices = Vec::from_iter(0..pool.capacity());
    fastrand::Rng::with_seed(count as u64 + pool.capacity() as u64).shuffle(&mut indices);
    pool.take_at(indices.into_iter().take(count)).unwrap()
}

/// Has `to` start to pull `count` pages from `from`.
pub fn start_pull(from: &Side, to: &Side, count: usize, seed: u64) -> (Lease, Transfer) {
    let lease = from.peer.offer(filled(from.pool.take(count).unwrap(), seed), b"").unwrap();
    (lease, to.peer.next_offer(PATIENCE).unwrap().pull(to.pool.take(count).unwrap()).unwrap())
}

#[track_caller]
pub fn finish((lease, transfer): (Lease, Transfer), seed: u64) {
    let pages = transfer.wait(PATIENCE).unwrap();
    assert_filled(&pages, seed);
    assert_eq!(lease.wait(PATIENCE).unwrap().1.bytes, pages.byte_len() as u64);
}

#[track_caller]
pub fn pull(from: &Side, to: &Side, count: usize, seed: u64) {
    finish(start_pull(from, to, count, seed), seed);
}

pub fn total(side: &Side, counter: fn(&PathStats) -> u64) -> u64 {
    side.peer.paths().iter().map(counter).sum()
}

/// A pool that has slices, and takes pushes.
pub fn trusting_pool(engine: &Engine, pages: usize) -> Pool {
    // SAFETY: the only peers are engines of this crate.
    unsafe { engine.pool(PAGE).trust_peers() }.access(Access::REMOTE_READ | Access::REMOTE_WRITE).alloc(pages).unwrap()
}
