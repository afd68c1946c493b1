//! Two engines on the model whose control frames pass through a relay, which delays, drops or changes them.

use std::io::Write;
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use rdma_verbs::transfer::*;
use rdma_verbs::{Access, ErrorKind};

use crate::common::*;
use crate::strangers::{frame, read_frame};
use crate::support::model::{self, order};
use crate::support::on_model;
use crate::support::pair::{PATIENCE, eventually, fails};

const SERVER: [&str; 2] = ["mlx5_0", "mlx5_1"];
const CLIENT: [&str; 2] = ["mlx5_2", "mlx5_3"];

/// A server and its client. `edit` gets each frame, and whether it is from the client.
fn relayed(builders: [EngineBuilder; 2], edit: impl Fn(bool, &mut Vec<u8>) + Send + Sync + 'static) -> [Side; 2] {
    let [server, client] = builders.map(|builder| builder.build().unwrap());
    let (listener, relay) = (server.listen("127.0.0.1:0").unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, edit) = (relay.local_addr().unwrap(), Arc::new(edit));
    let peers = std::thread::scope(|scope| {
        let connected = scope.spawn(|| client.connect(address, b"", PATIENCE).unwrap());
        let ends = [relay.accept().unwrap().0, TcpStream::connect(listener.local_addr()).unwrap()];
        for side in 0..2 {
            let (mut from, mut to) = (ends[side].try_clone().unwrap(), ends[1 - side].try_clone().unwrap());
            let edit = edit.clone();
            std::thread::spawn(move || {
                to.set_nodelay(true).unwrap();
                while let Some(mut frame) = read_frame(&mut from) {
                    edit(side == 0, &mut frame);
                    let _ = to.write_all(&frame);
                }
                to.shutdown(Shutdown::Write)
            });
        }
        [listener.accept(PATIENCE).unwrap().admit().unwrap(), connected.join().unwrap()]
    });
    let mut peers = peers.into_iter();
    let sides = [server, client].map(|engine| {
        let pool = engine.pool(PAGE).access(Access::REMOTE_READ).alloc(1024).unwrap();
        Side { engine, peer: peers.next().unwrap(), pool }
    });
    sides.iter().for_each(|side| await_paths(side, side.engine.domains().count()));
    sides
}

/// Two paths, and a flag that keeps the client's frames from the server while it is set.
fn with_a_slow_server(client: EngineBuilder) -> ([Side; 2], Arc<AtomicBool>) {
    let is_paused = Arc::new(AtomicBool::new(false));
    let its = is_paused.clone();
    let pause = move |is_from_client, _: &mut Vec<u8>| {
        while is_from_client && its.load(Relaxed) {
            sleep(Duration::from_millis(1));
        }
    };
    (relayed([builder(&SERVER), client], pause), is_paused)
}

#[test]
fn a_late_write_of_one_push_cannot_land_on_the_next_push() {
    if on_model() {
        model::alone(|| {
            let ([a, b], is_paused) = with_a_slow_server(hasty(builder(&CLIENT)));
            let lease = a.peer.invite(trusting_pool(&a.engine, 1024).take(1024).unwrap(), b"").unwrap();
            let (offer, source) = (b.peer.next_offer(PATIENCE).unwrap(), filled(b.pool.take(1024).unwrap(), 1));
            is_paused.store(true, Relaxed);
            order("hold mlx5_2 all");
            let pusher = std::thread::spawn(move || {
                let source = filled(offer.clone().push(source).unwrap().wait(PATIENCE).unwrap(), 2);
                drop(offer.push(source).unwrap().wait(PATIENCE).unwrap());
            });
            eventually("the path has failed", || total(&b, |path| path.retries) > 0);
            // Time for both pushes, if they do not wait for the server.
            sleep(Duration::from_millis(500));
            order("release mlx5_2 all");
            sleep(Duration::from_millis(50));
            is_paused.store(false, Relaxed);
            pusher.join().unwrap();
            assert_filled(&lease.wait(PATIENCE).unwrap().0, 2);
        });
    }
}

#[test]
fn a_push_that_waits_for_the_peer_to_stop_a_path_ends_without_it() {
    let endings = [(PATIENCE, ErrorKind::Cancelled), (Duration::from_secs(2), ErrorKind::Unreachable)];
    if on_model() {
        model::alone(|| {
            for (patience, kind) in endings {
                let ([a, b], is_paused) = with_a_slow_server(hasty(builder(&CLIENT)).patience(patience));
                let lease = a.peer.invite(trusting_pool(&a.engine, 1024).take(1024).unwrap(), b"").unwrap();
                let (offer, source) = (b.peer.next_offer(PATIENCE).unwrap(), b.pool.take(1024).unwrap());
                is_paused.store(true, Relaxed);
                order("hold mlx5_2 all");
                let push = offer.push(source).unwrap();
                eventually("the path has failed", || total(&b, |path| path.retries) > 0);
                if kind == ErrorKind::Cancelled {
                    push.cancel();
                }
                assert_eq!(fails(push.wait(PATIENCE), kind, &[]).value.len(), 1024);
                is_paused.store(false, Relaxed);
                fails(lease.wait(PATIENCE), ErrorKind::Cancelled, &["did not finish"]);
                order("release mlx5_2 all");
            }
        });
    }
}

#[test]
fn a_far_path_takes_over_from_a_near_one_that_was_cut_and_is_never_dialled_again() {
    if !on_model() {
        return;
    }
    let is_forgotten = Arc::new(AtomicBool::new(false));
    let its = is_forgotten.clone();
    let [a, b] = relayed([SERVER, CLIENT].map(|devices| hasty(builder(&devices))), move |is_from_client, frame| {
        match frame[4..] {
            // A Dial, or a Down with a failure, from the client's first port.
            [4, 0, ..] | [6, 0, _, _, _, _, _, 1, ..] if is_from_client && its.load(Relaxed) => frame.clear(),
            // The distance of an offer's second key.
            [7, ..] => frame[5 + 8 + 1 + 8 + 2 + 1 + 13 + 12] = 3,
            _ => {}
        }
    });
    is_forgotten.store(true, Relaxed);
    let lease = b.peer.offer(b.pool.take(1).unwrap(), b"").unwrap();
    let offer = a.peer.next_offer(PATIENCE).unwrap();
    fails(lease.wait(Duration::ZERO), ErrorKind::TimedOut, &[]);
    drop(offer);
    pull(&b, &a, 8, 1);
    assert_eq!(total(&a, |path| path.detoured_bytes), 8 * PAGE as u64);
}

#[test]
fn a_server_cannot_have_its_client_call_an_address_that_no_path_has_reached() {
    for (server, client) in SERVER.into_iter().zip(CLIENT).filter(|_| on_model()) {
        let ip = Ipv4Addr::new(127, 0, 2, 77);
        let bystander = TcpListener::bind((ip, 0)).unwrap();
        let port = bystander.local_addr().unwrap().port();
        let [a, b] = relayed([builder(&[server]), builder(&[client])], move |_, bytes| match bytes[4..] {
            // The address of the Welcome's first port.
            [2, ..] => bytes[5 + 4 + 2 + 8 + 1 + 1..][..16].copy_from_slice(&ip.to_ipv6_mapped().octets()),
            [10, ..] => bytes.splice(..0, frame(12, &[&[0], &port.to_be_bytes(), &[0; 8]])).for_each(drop),
            _ => {}
        });
        a.peer.send(b"after the Backup").and_then(|()| b.peer.recv(PATIENCE)).unwrap();
        sleep(Duration::from_millis(200));
        bystander.set_nonblocking(true).unwrap();
        assert!(bystander.accept().is_err(), "{client} has called");
        pull(&a, &b, 8, 1);
    }
}
