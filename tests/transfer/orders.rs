//! Faults that the model makes to order. The server has mlx5_0 and mlx5_1, and the client mlx5_2 and mlx5_3.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rdma_verbs::transfer::Engine;
use rdma_verbs::{Access, ErrorKind};

use crate::common::*;
use crate::support::model::{self, order};
use crate::support::on_model;
use crate::support::pair::{PATIENCE, eventually, fails};

fn both(what: &str) {
    ["mlx5_2", "mlx5_3"].iter().for_each(|device| drop(order(&format!("{what} {device} all"))));
}

fn held() -> u64 {
    model::DEVICES.iter().map(|device| model::count(device, None)["held"]).sum()
}

fn hold_and<T>(start: impl FnOnce() -> T) -> T {
    both("hold");
    let started = start();
    eventually("a request is on the wire", || held() > 0);
    started
}

/// Long enough for the model to deliver what was released.
fn release() {
    both("release");
    std::thread::sleep(Duration::from_millis(50));
}

#[test]
fn a_cancelled_pull_keeps_its_pages_while_a_read_is_on_the_wire() {
    on_two_paths(
        64,
        |builder| builder,
        |[a, b]| {
            let (lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
            let other = start_pull(&a, &b, 8, 2);
            transfer.cancel();
            std::thread::sleep(Duration::from_millis(100));
            assert!(!transfer.is_finished() && !lease.is_finished());
            release();
            fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, &[]);
            fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &["was cancelled"]);
            finish(other, 2);
            assert_eq!(total(&b, |path| path.failovers + path.cuts), 0);
        },
    );
}

#[test]
fn a_read_that_is_held_until_its_pages_are_reused_changes_nothing() {
    on_two_paths(64, hasty, |[a, b]| {
        let (lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
        let reused = filled(fails(transfer.wait(Duration::ZERO), ErrorKind::TimedOut, &[]).value, 2);
        let _source = filled(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 3);
        release();
        pull(&a, &b, 8, 4);
        assert_filled(&reused, 2);
    });
}

#[test]
fn the_pages_of_a_dropped_pull_reach_their_pool_only_after_its_reads() {
    on_two_paths(
        8,
        |builder| builder,
        |[a, b]| {
            let (_lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
            drop(transfer);
            std::thread::sleep(Duration::from_millis(100));
            assert_eq!(b.pool.available(), 0);
            release();
            eventually("the pages are back", || b.pool.available() == 8);
        },
    );
}

#[test]
fn a_revoked_source_is_back_at_once_and_its_held_reader_never_sees_the_new_bytes() {
    on_two_paths(
        64,
        |builder| builder,
        |[a, b]| {
            let (lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
            let other = start_pull(&a, &b, 8, 2);
            lease.revoke();
            let _secret = filled(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 3);
            release();
            let pages = fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, &["back"]).value;
            assert!(pages.iter().all(|page| page[..] == [0; PAGE]));
            finish(other, 2);
        },
    );
}

#[test]
fn a_write_that_is_held_until_its_pages_are_reused_changes_nothing() {
    on_two_paths(64, hasty, |[a, b]| {
        let sinks = trusting_pool(&a.engine, 8);
        for ending in ["revoke", "cancel"] {
            [&a, &b].iter().for_each(|side| await_paths(side, 2));
            let lease = a.peer.invite(sinks.take(8).unwrap(), b"").unwrap();
            let offer = b.peer.next_offer(PATIENCE).unwrap();
            let transfer = hold_and(|| offer.push(filled(b.pool.take(8).unwrap(), 1)).unwrap());
            if ending == "revoke" {
                lease.revoke()
            } else {
                transfer.cancel()
            }
            let reused = filled(fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &[]).value, 2);
            fails(transfer.wait(PATIENCE), ErrorKind::Cancelled, &[]);
            release();
            pull(&a, &b, 8, 3);
            assert_filled(&reused, 2);
        }
    });
}

#[test]
fn a_write_that_was_sent_again_on_another_path_cannot_land_a_second_time() {
    on_two_paths(1024, hasty, |[a, b]| {
        let lease = a.peer.invite(trusting_pool(&a.engine, 1024).take(1024).unwrap(), b"").unwrap();
        let (offer, source) = (b.peer.next_offer(PATIENCE).unwrap(), filled(b.pool.take(1024).unwrap(), 1));
        order("hold mlx5_2 all");
        drop(offer.push(source).unwrap().wait(PATIENCE).unwrap());
        let pages = lease.wait(PATIENCE).unwrap().0;
        assert_filled(&pages, 1);
        assert!(total(&b, |path| path.retries) > 0 && held() > 0);
        let reused = filled(pages, 2);
        release();
        await_paths(&b, 2);
        assert_filled(&reused, 2);
    });
}

#[test]
fn a_path_that_dies_under_a_transfer_is_replaced_and_rejoins() {
    on_two_paths(2048, hasty, |[a, b]| {
        let faults =
            [("cut mlx5_0 all", "mend mlx5_0 all"), ("port mlx5_2 down", "port mlx5_2 up"), ("fatal mlx5_2", "")];
        let path = || b.peer.paths().into_iter().find(|path| path.local == "mlx5_2").unwrap();
        for (round, (fault, cure)) in (1..).zip(faults) {
            let (before, bytes) = (path(), total(&b, |path| path.bytes));
            let source = filled(a.pool.take(2048).unwrap(), round);
            let (lease, sink) = (a.peer.offer(source, b"").unwrap(), b.pool.take(2048).unwrap());
            let offer = b.peer.next_offer(PATIENCE).unwrap();
            let transfer = hold_and(|| offer.pull(sink).unwrap());
            order(fault);
            both("release");
            finish((lease, transfer), round);
            assert_eq!(total(&b, |path| path.bytes) - bytes, 2048 * PAGE as u64);
            let after = path();
            assert!(after.failovers > before.failovers && after.retries > before.retries && !after.is_up, "{after:?}");
            if !cure.is_empty() {
                order(cure);
                await_paths(&b, 2);
                pull(&a, &b, 2048, 10 + round);
                assert!(path().bytes > after.bytes);
            }
        }
    });
}

#[test]
fn with_no_path_left_the_error_names_each_and_its_cause() {
    on_two_paths(
        8,
        |builder| hasty(builder).patience(Duration::from_secs(1)),
        |[a, b]| {
            order("port mlx5_2 down");
            order("port mlx5_1 down");
            let (lease, transfer) = start_pull(&a, &b, 8, 1);
            let causes = [
                "mlx5_2 to mlx5_0: the port of mlx5_2 is DOWN",
                "mlx5_3 to mlx5_1: the peer reports: the port of mlx5_1",
            ];
            assert_eq!(fails(transfer.wait(PATIENCE), ErrorKind::Unreachable, &causes).value.len(), 8);
            fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &["no path"]);

            let listener = a.engine.listen("127.0.0.1:0").unwrap();
            std::thread::scope(|scope| {
                let admitted = scope.spawn(|| listener.accept(PATIENCE).unwrap().admit().unwrap());
                fails(b.engine.connect(listener.local_addr(), b"", PATIENCE), ErrorKind::Unreachable, &causes);
                drop(admitted.join());
            });
            order("port mlx5_1 up");
            await_paths(&b, 1);
            pull(&a, &b, 8, 2);
        },
    );
}

#[test]
fn two_ports_whose_partners_are_down_find_each_other() {
    if on_model() {
        model::alone(|| {
            order("port mlx5_0 down");
            let [server, client] = [["mlx5_0", "mlx5_2"], ["mlx5_2", "mlx5_0"]].map(|it| builder(&it).build().unwrap());
            let listener = server.listen("127.0.0.1:0").unwrap();
            std::thread::scope(|scope| {
                let _admitted = scope.spawn(|| listener.accept(PATIENCE).unwrap().admit().unwrap());
                let paths = client.connect(listener.local_addr(), b"", PATIENCE).unwrap().paths();
                let up =
                    Vec::from_iter(paths.iter().filter(|path| path.is_up).map(|path| (&*path.local, &*path.remote)));
                assert_eq!(up, [("mlx5_2", "mlx5_2")]);
            });
        });
    }
}

#[test]
fn a_session_outlives_the_connection_that_it_began_with() {
    if !on_model() {
        return;
    }
    let [server, client] = ["mlx5_1", "mlx5_3"].map(|device| builder(&[device]).build().unwrap());
    let (listener, relay) = (server.listen("127.0.1.1:0").unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, is_dead) = (relay.local_addr().unwrap(), &AtomicBool::new(false));
    std::thread::scope(|scope| {
        let connected = scope.spawn(|| client.connect(address, b"", PATIENCE).unwrap());
        let ends = [relay.accept().unwrap().0, TcpStream::connect(listener.local_addr()).unwrap()];
        for side in 0..2 {
            let (mut from, mut to) = (ends[side].try_clone().unwrap(), ends[1 - side].try_clone().unwrap());
            scope.spawn(move || {
                let mut bytes = [0; 100];
                while let Ok(len @ 1..) = from.read(&mut bytes) {
                    let _ = to.write_all(&bytes[..if is_dead.load(Relaxed) { 0 } else { len }]);
                }
            });
        }
        let side = |engine: &Engine, peer| {
            let pool = engine.pool(PAGE).access(Access::REMOTE_READ).alloc(8).unwrap();
            Side { engine: engine.clone(), peer, pool }
        };
        let a = side(&server, listener.accept(PATIENCE).unwrap().admit().unwrap());
        let b = side(&client, connected.join().unwrap());
        for round in 1..20 {
            is_dead.store(round >= 10, Relaxed);
            pull(&a, &b, 8, round);
            pull(&b, &a, 8, round);
            // Time for the second connection.
            std::thread::sleep(Duration::from_millis(if round == 9 { 500 } else { 0 }));
        }
    });
}

#[test]
fn pages_are_leaked_if_their_queue_pair_cannot_be_destroyed() {
    if on_model() {
        model::alone_leaking(model::ANYTHING, || {
            let [a, b] = session([["mlx5_0"], ["mlx5_2"]].map(|devices| builder(&devices)), 8);
            let (lease, transfer) = hold_and(|| start_pull(&a, &b, 8, 1));
            for device in ["mlx5_0", "mlx5_2"] {
                ["modify_qp", "destroy_qp"]
                    .iter()
                    .for_each(|call| drop(order(&format!("fail {device} {call} EINVAL always"))));
            }
            lease.revoke();
            assert!(fails(lease.wait(PATIENCE), ErrorKind::DeviceFailed, &["leaked"]).value.is_empty());
            assert!(fails(transfer.wait(PATIENCE), ErrorKind::DeviceFailed, &["leaked"]).value.is_empty());
            drop((a.peer, b.peer));
            assert_eq!([a.pool.available(), b.pool.available()], [0, 0]);
        });
    }
}
