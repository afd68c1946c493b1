//! A peer in another process that is stopped, killed and restarted.

use std::time::Duration;

use rdma_verbs::transfer::*;
use rdma_verbs::{Access, ErrorKind};

use crate::common::*;
use crate::setup::{child, child_argument};
use crate::support::pair::{PATIENCE, fails};
use crate::support::{Child, devices, fresh_port};

const PAGES: usize = 2048;

/// Offers all its pages for each message, with that message's seed, and answers with the ticket.
fn serve(argument: &str) {
    let (device, address) = argument.split_once(' ').unwrap();
    let engine = builder(&[device]).build().unwrap();
    let (pool, listener) =
        (engine.pool(PAGE).access(Access::REMOTE_READ).alloc(PAGES).unwrap(), engine.listen(address));
    println!("listening");
    let (peer, mut leases) = (listener.unwrap().accept(PATIENCE).unwrap().admit().unwrap(), Vec::new());
    while let Ok(request) = peer.recv(None) {
        let lease = peer.offer(filled(pool.take(PAGES / 4).unwrap(), request[0].into()), b"").unwrap();
        peer.send(&lease.ticket().to_bytes()).unwrap();
        leases.push(lease);
    }
}

fn ask(peer: &Peer, seed: u8) -> Ticket {
    peer.send(&[seed]).unwrap();
    Ticket::from_bytes(&peer.recv(PATIENCE).unwrap()).unwrap()
}

#[test]
fn a_peer_is_stopped_then_killed_and_then_restarted() {
    if let Some(argument) = child_argument() {
        return serve(&argument);
    }
    for device in devices() {
        let address = format!("127.0.0.1:{}", fresh_port());
        // One page at a time, so that the peer dies in the middle.
        let engine = builder(&[&device.name]).window(16 * PAGE).slice_size(PAGE).build().unwrap();
        let pool = engine.pool(PAGE).access(Access::REMOTE_READ).alloc(PAGES).unwrap();
        let start = || {
            let mut server = Child::spawn(&mut child(&format!("{} {address}", device.name)));
            server.wait_for_output("listening", PATIENCE);
            (server, engine.connect(&address, b"", PATIENCE).unwrap())
        };
        let pull = |offer: Offer| offer.pull(pool.take(PAGES / 4).unwrap()).unwrap();
        let (mut server, peer) = start();
        let [first, second, unclaimed] = [1, 2, 3].map(|seed| ask(&peer, seed));
        let [first, second] = [first, second].map(|ticket| peer.claim(ticket, PATIENCE).unwrap());

        // Its device goes on serving READs, and taking pages back needs no answer from it.
        server.signal(libc::SIGSTOP);
        assert_filled(&pull(first).wait(PATIENCE).unwrap(), 1);
        let lease = peer.offer(pool.take(4).unwrap(), b"").unwrap();
        assert_eq!(fails(lease.wait(Duration::from_millis(20)), ErrorKind::TimedOut, &[]).value.len(), 4);
        server.signal(libc::SIGCONT);
        assert_filled(&pull(second.clone()).wait(PATIENCE).unwrap(), 2);

        let ranges = [Extent { local: 0, remote: 0, len: second.len() }; 1000];
        let transfer = second.pull_ranges(pool.take(PAGES / 4).unwrap(), &ranges).unwrap();
        let lease = peer.offer(pool.take(4).unwrap(), b"").unwrap();
        server.signal(libc::SIGKILL);
        let reused = filled(fails(transfer.wait(PATIENCE), ErrorKind::Disconnected, &[&address]).value, 9);
        fails(lease.wait(PATIENCE), ErrorKind::Disconnected, &[]);
        drop(server);

        let (_server, peer) = start();
        let fresh = [4, 5, 6].map(|seed| ask(&peer, seed));
        fails(peer.claim(unclaimed, PATIENCE), ErrorKind::Disconnected, &["stale", &address, "has restarted"]);
        assert_filled(&pull(peer.claim(fresh[2], PATIENCE).unwrap()).wait(PATIENCE).unwrap(), 6);
        assert_filled(&reused, 9);
    }
}
