//! Giving up: cancelled, timed-out and dropped transfers, and revoked leases.

use std::time::Duration;

use rdma_verbs::transfer::*;
use rdma_verbs::{Access, ErrorKind};

use crate::common::*;
use crate::support::pair::{PATIENCE, eventually, fails};
use crate::support::{on_model, setting};

#[test]
fn a_revoked_offer_gives_an_error_and_the_session_goes_on() {
    for [a, b] in sessions(8) {
        let [taken, waiting] = [1, 2].map(|seed| a.peer.offer(filled(a.pool.take(4).unwrap(), seed), b"").unwrap());
        let (offer, ticket) = (b.peer.next_offer(PATIENCE).unwrap(), waiting.ticket());
        taken.revoke();
        let reused = filled(fails(taken.wait(PATIENCE), ErrorKind::Cancelled, &["revoked"]).value, 3);
        fails(waiting.wait(Duration::ZERO), ErrorKind::TimedOut, &["did not finish"]);

        let pulled = offer.pull(filled(b.pool.take(4).unwrap(), 4)).unwrap().wait(PATIENCE);
        assert_filled(&fails(pulled, ErrorKind::Cancelled, &["has taken the pages", "back"]).value, 4);
        drop(reused);
        a.peer.send(b"after both").and_then(|()| b.peer.recv(PATIENCE)).unwrap();
        fails(b.peer.claim(ticket, PATIENCE), ErrorKind::Cancelled, &["revoked"]);
        pull(&a, &b, 8, 5);
        assert!(total(&a, |path| path.cuts) > 0);
    }
}

#[test]
fn an_offer_that_is_dropped_or_refused_ends_its_lease_with_the_reason() {
    for [a, b] in sessions(2) {
        let lease = a.peer.offer(a.pool.take(2).unwrap(), b"").unwrap();
        drop(b.peer.next_offer(PATIENCE).unwrap());
        let pages = fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &["without a transfer"]).value;
        let lease = a.peer.offer(pages, b"").unwrap();
        let refused = b.peer.next_offer(PATIENCE).unwrap().pull(b.pool.take(1).unwrap());
        assert_eq!(fails(refused, ErrorKind::OutOfBounds, &["8192", "4096"]).value.len(), 1);
        fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &["cannot move 8192 bytes"]);
        assert_eq!(total(&a, |path| path.cuts), 0);
    }
}

#[test]
fn dropping_a_peer_ends_all_that_is_open_on_both_sides() {
    for [a, b] in sessions(4) {
        let leases = [&a, &b].map(|side| side.peer.offer(side.pool.take(4).unwrap(), b"").unwrap());
        let offer = b.peer.next_offer(PATIENCE).unwrap();
        a.peer.send(b"last words").unwrap();
        drop(a.peer);
        for lease in leases {
            assert_eq!(fails(lease.wait(PATIENCE), ErrorKind::Disconnected, &["has ended"]).value.len(), 4);
        }
        fails(offer.pull(b.pool.take(4).unwrap()), ErrorKind::Disconnected, &["closed"]);
        assert_eq!(b.peer.recv(PATIENCE).unwrap(), b"last words");
        fails(b.peer.recv(PATIENCE), ErrorKind::Disconnected, &[]);
        assert_eq!([a.pool.available(), b.pool.available()], [4, 4]);
    }
}

/// Pages that have come back are filled at once and checked a few rounds later, so a late write shows. A source is
/// refilled at once too, so a late read gives the reader wrong bytes.
fn give_up_at_random([a, mut b]: [Side; 2], wanted: u64, seed: u64) {
    b.pool = trusting_pool(&b.engine, b.pool.capacity());
    let (mut random, mut watched) = (fastrand::Rng::with_seed(seed), std::collections::VecDeque::new());
    let (mut given_up, mut cut_short, mut round) = (0, 0, 0);
    while given_up < wanted {
        let started = Vec::from_iter((0..random.usize(1..=6)).map(|_| {
            round += 2;
            let count = random.usize(1..=24);
            let (source, sink) = (filled(a.pool.take(count).unwrap(), round), b.pool.take(count).unwrap());
            // A push that is given up costs new queue pairs, as a revocation does.
            let pushes = random.u8(..40) == 0;
            let (lease, transfer) = if pushes {
                (b.peer.invite(sink, b"").unwrap(), a.peer.next_offer(PATIENCE).unwrap().push(source).unwrap())
            } else {
                (a.peer.offer(source, b"").unwrap(), b.peer.next_offer(PATIENCE).unwrap().pull(sink).unwrap())
            };
            (round, pushes, lease, transfer, random.u8(..100))
        }));
        for (round, pushes, lease, transfer, fate) in started.into_iter().rev() {
            let (mut lease, mut transfer) = (Some(lease), Some(transfer));
            let mut patience = PATIENCE;
            match fate {
                0..2 => {
                    let lease = lease.take().unwrap();
                    lease.revoke();
                    let pages = lease.wait(PATIENCE).map_or_else(|refused| refused.value, |(pages, _)| pages);
                    watched.push_back((filled(pages, round + 1), round + 1));
                }
                2 => lease = None,
                3..40 => transfer.as_ref().unwrap().cancel(),
                40..60 => transfer = None,
                60..80 => patience = Duration::from_micros(random.u64(..200)),
                _ => {}
            }
            given_up += u64::from(fate < 80);
            let moved = transfer.map(|transfer| transfer.wait(patience));
            let held = lease.map(|lease| lease.wait(PATIENCE).map(|(pages, _)| pages));
            for (is_sink, outcome) in [(!pushes, moved), (pushes, held)] {
                let pages = match outcome {
                    None => continue,
                    Some(Ok(pages)) => {
                        assert_filled(&pages, round);
                        pages
                    }
                    Some(Err(refused)) => {
                        let is_expected = matches!(refused.kind(), ErrorKind::Cancelled | ErrorKind::TimedOut);
                        assert!(fate < 80 && is_expected, "fate {fate}: {refused:?}");
                        cut_short += u64::from(is_sink);
                        refused.value
                    }
                };
                watched.push_back((filled(pages, round + 1), round + 1));
            }
            while watched.len() > 8 {
                watched.pop_front().into_iter().for_each(|(pages, seed)| assert_filled(&pages, seed));
            }
        }
    }
    watched.into_iter().for_each(|(pages, seed)| assert_filled(&pages, seed));
    eventually("every page is back", || [&a, &b].iter().all(|side| side.pool.available() == side.pool.capacity()));
    println!("{cut_short} of the {given_up} that were given up had not finished");
    assert!(cut_short > 0);
}

/// Each transfer then takes many stripes, so most are cut short.
fn narrow(builder: EngineBuilder) -> EngineBuilder {
    builder.slice_size(PAGE).window(4 * PAGE)
}

#[test]
fn ten_thousand_random_cancellations_lose_no_page_and_corrupt_none() {
    let seed = setting("RDMA_VERBS_SEED").unwrap_or(1);
    on_two_paths(1024, narrow, |sides| give_up_at_random(sides, 10_000, seed));
    if !on_model() {
        sessions_with(1024, narrow).for_each(|sides| give_up_at_random(sides, 100, seed));
    }
}

#[test]
fn random_cancellations_on_the_direct_path_lose_no_page_and_corrupt_none() {
    on_two_paths(1024, |builder| narrow(builder).direct(), |sides| give_up_at_random(sides, 1000, 2));
}

#[test]
fn a_peer_cannot_read_a_pool_without_the_right() {
    for [a, _b] in sessions(1) {
        let private = a.engine.pool(PAGE).alloc(1).unwrap();
        fails(a.peer.offer(private.take(1).unwrap(), b""), ErrorKind::InvalidInput, &["REMOTE_READ"]);
        fails(a.peer.invite(a.pool.take(1).unwrap(), b""), ErrorKind::InvalidInput, &["REMOTE_WRITE"]);
        fails(a.engine.pool(PAGE).access(Access::REMOTE_WRITE).alloc(1), ErrorKind::InvalidInput, &["trust_peers"]);
    }
}
