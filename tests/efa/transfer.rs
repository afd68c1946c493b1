//! The transfer engine over EFA, with the code that drives it on other devices. The server has efa_0 and efa_1, and the
//! client efa_2 and efa_3.

#[allow(dead_code)]
#[path = "../transfer/common.rs"]
mod common;

use rdma_verbs::ErrorKind;
use rdma_verbs::transfer::{Engine, EngineBuilder};

use self::common::*;
use crate::support::model::{self, on_efa, order};
use crate::support::pair::{PATIENCE, eventually, fails};
use crate::support::path;

const CLIENT: [&str; 2] = ["efa_2", "efa_3"];

fn two_sides(pages: usize, settings: fn(EngineBuilder) -> EngineBuilder) -> [Side; 2] {
    let on_path = |builder: EngineBuilder| if path::direct() { builder.direct() } else { builder };
    session([["efa_0", "efa_1"], CLIENT].map(|devices| on_path(settings(builder(&devices)))), pages)
}

fn over_two_devices(pages: usize, settings: fn(EngineBuilder) -> EngineBuilder, test: impl FnOnce([Side; 2])) {
    on_efa(|| test(two_sides(pages, settings)));
}

fn on_client(what: &str) {
    CLIENT.iter().for_each(|device| drop(order(&format!("{what} {device} all"))));
}

fn held() -> u64 {
    CLIENT.iter().map(|device| model::count(device, None)["held"]).sum()
}

fn hold_and<T>(start: impl FnOnce() -> T) -> T {
    on_client("hold");
    let started = start();
    eventually("a request is on the wire", || held() > 0);
    started
}

/// Whether rdma-core has WRITE. If not, this checks that a push is refused with the reason.
fn can_push(a: &Side, b: &Side) -> bool {
    if crate::rdma_core_version() < 46 {
        let _lease = a.peer.invite(trusting_pool(&a.engine, 1).take(1).unwrap(), b"").unwrap();
        let push = b.peer.next_offer(PATIENCE).unwrap().push(b.pool.take(1).unwrap());
        fails(push, ErrorKind::Unsupported, &["efa_2", "pushing", "rdma-core 46"]);
    }
    crate::rdma_core_version() >= 46
}

#[test]
fn scattered_pages_are_pulled_and_pushed_over_both_devices() {
    over_two_devices(2048, std::convert::identity, |[a, b]| {
        let lease = a.peer.offer(filled(scattered(&a.pool, 2000), 1), b"").unwrap();
        finish((lease, b.peer.next_offer(PATIENCE).unwrap().pull(scattered(&b.pool, 2000)).unwrap()), 1);
        assert!(b.peer.paths().iter().all(|path| path.bytes > 0 && path.failovers + path.copied_bytes == 0));
        pull(&b, &a, 2048, 2);
        if can_push(&a, &b) {
            let lease = a.peer.invite(scattered(&trusting_pool(&a.engine, 2048), 2000), b"").unwrap();
            let push = b.peer.next_offer(PATIENCE).unwrap().push(filled(b.pool.take(2000).unwrap(), 3)).unwrap();
            drop(push.wait(PATIENCE).unwrap());
            assert_filled(&lease.wait(PATIENCE).unwrap().0, 3);
        }
    });
}

#[test]
fn the_pages_of_one_transfer_do_not_wait_for_another() {
    over_two_devices(4096, std::convert::identity, |[a, b]| {
        let long = start_pull(&a, &b, 4000, 1);
        for seed in 2..30 {
            pull(&a, &b, 96, seed);
        }
        finish(long, 1);
    });
}

#[test]
fn a_failed_request_or_device_loses_no_page() {
    model::on_efa_leaking(model::EFA_PROVIDER, || {
        let [a, b] = two_sides(2048, hasty);
        for (round, fault) in (1..).zip(["set efa_2 timeouts 1", "cut efa_0 all", "remove efa_0"]) {
            await_paths(&b, 2);
            let (failovers, bytes) = (total(&b, |path| path.failovers), total(&b, |path| path.bytes));
            order(fault);
            pull(&a, &b, 2048, round);
            eventually("the path has failed", || total(&b, |path| path.failovers) > failovers);
            assert_eq!(total(&b, |path| path.bytes) - bytes, 2048 * PAGE as u64);
            order("mend efa_0 all");
        }
    });
}

#[test]
fn a_read_that_is_held_until_its_pages_are_reused_changes_nothing() {
    over_two_devices(64, hasty, |[a, b]| {
        let (lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
        transfer.cancel();
        let reused = filled(fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 2);
        let _source = filled(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 3);
        on_client("release");
        pull(&a, &b, 8, 4);
        assert_filled(&reused, 2);
    });
}

#[test]
fn a_revoked_sources_held_reader_never_sees_the_new_bytes() {
    over_two_devices(64, std::convert::identity, |[a, b]| {
        let (lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
        let other = start_pull(&a, &b, 8, 2);
        lease.revoke();
        let _secret = filled(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 3);
        on_client("release");
        let pages = fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, &["back"]).value;
        assert!(pages.iter().all(|page| page[..] == [0; PAGE]));
        finish(other, 2);
    });
}

/// The WRITE arrives only when the paths are up again, with the queue pair numbers and keys that it names.
#[test]
fn a_write_that_is_held_until_its_pages_are_reused_changes_nothing() {
    over_two_devices(64, std::convert::identity, |[a, b]| {
        if !can_push(&a, &b) {
            return;
        }
        let sinks = trusting_pool(&a.engine, 8);
        // These are the first queue pairs of the client's devices.
        let own = [("efa_2", 0x300), ("efa_3", 0x400)];
        for ending in ["revoke", "time out"] {
            [&a, &b].iter().for_each(|side| await_paths(side, 2));
            let lease = a.peer.invite(sinks.take(8).unwrap(), b"").unwrap();
            let offer = b.peer.next_offer(PATIENCE).unwrap();
            own.iter().for_each(|(device, qp)| drop(order(&format!("hold {device} {qp}"))));
            let transfer = offer.push(filled(b.pool.take(8).unwrap(), 1)).unwrap();
            eventually("the WRITE is on the wire", || held() > 0);
            if ending == "revoke" {
                lease.revoke();
            } else {
                transfer.cancel();
                on_client("exhaust");
            }
            let reused = filled(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 2);
            fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, &[]);
            [&a, &b].iter().for_each(|side| await_paths(side, 2));
            assert!(held() > 0);
            on_client("release");
            assert_filled(&reused, 2);
        }
    });
}

#[test]
fn a_write_that_was_sent_again_cannot_land_a_second_time() {
    over_two_devices(1024, hasty, |[a, b]| {
        if !can_push(&a, &b) {
            return;
        }
        let lease = a.peer.invite(trusting_pool(&a.engine, 1024).take(1024).unwrap(), b"").unwrap();
        let (offer, source) = (b.peer.next_offer(PATIENCE).unwrap(), filled(b.pool.take(1024).unwrap(), 1));
        order("hold efa_2 0x300");
        drop(offer.push(source).unwrap().wait(PATIENCE).unwrap());
        let pages = lease.wait(PATIENCE).unwrap().0;
        assert_filled(&pages, 1);
        let reused = filled(pages, 2);
        await_paths(&b, 2);
        assert!(total(&b, |path| path.retries) > 0 && held() > 0);
        on_client("release");
        assert_filled(&reused, 2);
    });
}

#[test]
fn random_cancellations_lose_no_page_and_corrupt_none() {
    over_two_devices(64, std::convert::identity, |[a, b]| {
        let mut random = fastrand::Rng::with_seed(1);
        for seed in 0..200 {
            let (lease, transfer) = start_pull(&a, &b, random.usize(1..32), seed);
            match random.u8(..3) {
                0 => transfer.cancel(),
                1 => lease.revoke(),
                _ => {}
            }
            let pages = transfer.wait(PATIENCE).inspect(|pages| assert_filled(pages, seed));
            let reused = filled(pages.unwrap_or_else(|refused| refused.value), 1000 + seed);
            drop(lease.wait(PATIENCE));
            pull(&a, &b, 1, seed);
            assert_filled(&reused, 1000 + seed);
        }
        eventually("all pages are back", || [a.pool.available(), b.pool.available()] == [64; 2]);
    });
}

#[test]
fn a_device_without_read_is_refused_by_name() {
    on_efa(|| {
        order("set efa_0 lacks read");
        fails(builder(&["efa_0"]).build(), ErrorKind::Unsupported, &["efa_0", "READ"]);
        assert_eq!(Engine::builder().build().unwrap().domains().count(), 3);
    });
}
