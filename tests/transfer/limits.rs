//! What is refused at once, with its pages handed back.

use std::time::Duration;

use rdma_verbs::transfer::*;
use rdma_verbs::{Access, ErrorKind, Features};

use crate::common::*;
use crate::support::pair::{PATIENCE, eventually, fails};
use crate::support::{devices, model, on_model};

#[test]
fn settings_and_devices_are_checked() {
    let device = &devices()[0].name;
    fails(builder(&["nothing0"]).build(), ErrorKind::NoDevice, &["nothing0"]);
    fails(builder(&[]).build(), ErrorKind::NoDevice, &["at least one"]);
    fails(builder(&[device]).slice_size(0).build(), ErrorKind::InvalidInput, &["slice_size cannot be 0", "1024"]);
    fails(builder(&[device]).patience(Duration::MAX).build(), ErrorKind::InvalidInput, &["patience"]);
    assert!(builder(&[&format!("{device}:9")]).build().is_err());
    assert_eq!(builder(&[device, &format!("{device}:1")]).build().unwrap().domains().count(), 1);
    fails(Ticket::from_bytes(&[0; 31]), ErrorKind::Protocol, &["32 bytes"]);
    fails(Ticket::from_bytes(&[0; 32]), ErrorKind::Protocol, &["version"]);
}

#[test]
fn pages_and_offers_that_do_not_fit_are_refused() {
    for [a, b] in sessions(4) {
        fails(a.peer.offer(Pages::<rdma_verbs::Buf>::default(), b""), ErrorKind::InvalidInput, &["no pages"]);
        fails(a.peer.offer(b.pool.take(1).unwrap(), b""), ErrorKind::InvalidInput, &["not of this engine"]);
        let pages =
            fails(a.peer.offer(a.pool.take(2).unwrap(), &[0; 4097]), ErrorKind::MessageTooLarge, &["4096"]).value;
        let (lease, offer) = (a.peer.offer(pages, &[0; 4096]).unwrap(), b.peer.next_offer(PATIENCE).unwrap());
        let take = || b.pool.take(2).unwrap();
        fails(offer.clone().push(take()), ErrorKind::InvalidInput, &["made for pulling"]);
        fails(offer.clone().pull_ranges(take(), &[]), ErrorKind::InvalidInput, &["at least one byte"]);
        let wild = [Extent { local: 1, remote: usize::MAX, len: 2 }];
        fails(offer.clone().pull_ranges(take(), &wild), ErrorKind::OutOfBounds, &[]);
        let constant = b.engine.pool(PAGE).register_read_only(vec![0; 2 * PAGE]).unwrap();
        fails(offer.clone().pull(constant.take(2).unwrap()), ErrorKind::InvalidInput, &["read-only"]);
        assert!(offer.pull(take()).unwrap().wait(PATIENCE).is_ok() && lease.wait(PATIENCE).is_ok());
    }
}

#[test]
fn iwarp_neither_copies_nor_trusts_unless_it_is_told_to() {
    for device in devices().into_iter().filter(|device| !device.has(Features::READ_INTO_BUF)) {
        let [a, b] = session([(); 2].map(|()| Engine::builder().devices([&device.name]).path_timeout(PATIENCE)), 1);
        let _lease = a.peer.offer(a.pool.take(1).unwrap(), b"").unwrap();
        let refused = b.peer.next_offer(PATIENCE).unwrap().pull(b.pool.take(1).unwrap());
        fails(refused, ErrorKind::Unsupported, &[&device.name, "copy_on_iwarp", "trust_peers"]);
    }
}

#[test]
fn leases_and_unread_messages_have_limits() {
    for [a, b] in sessions(1).filter(|_| on_model()).take(1) {
        let pool = a.engine.pool(1).access(Access::REMOTE_READ).register_read_only([7]).unwrap();
        let leases = Vec::from_iter((0..4096).map(|_| a.peer.offer(pool.take(1).unwrap(), b"").unwrap()));
        fails(a.peer.offer(pool.take(1).unwrap(), b""), ErrorKind::QueueFull, &["4096"]);
        drop(b.peer.next_offer(PATIENCE));
        eventually("a lease has ended", || leases[0].is_finished());
        let long = pool.take_at(std::iter::repeat_n(0, (1 << 20) + 1)).unwrap();
        fails(a.peer.offer(long, b""), ErrorKind::MessageTooLarge, &["1048576"]);
        let _room = a.peer.offer(pool.take(1).unwrap(), b"").unwrap();

        (0..4096u16).for_each(|n| a.peer.send(&n.to_be_bytes()).unwrap());
        fails(a.peer.send(b""), ErrorKind::QueueFull, &["4096"]);
        (0..4096u16).for_each(|n| assert_eq!(b.peer.recv(PATIENCE).unwrap(), n.to_be_bytes()));
        eventually("there is room again", || a.peer.send(b"").is_ok());
    }
}

#[test]
fn bytes_in_flight_have_a_limit_that_one_transfer_may_pass() {
    on_two_paths(
        16,
        |builder| builder.max_bytes(4 * PAGE),
        |[a, b]| {
            let _ = ["hold mlx5_2 all", "hold mlx5_3 all"].map(model::order);
            let first = start_pull(&a, &b, 8, 1);
            let _lease = a.peer.offer(a.pool.take(1).unwrap(), b"").unwrap();
            let refused = b.peer.next_offer(PATIENCE).unwrap().pull(b.pool.take(1).unwrap());
            fails(refused, ErrorKind::QueueFull, &["32768", "16384", "max_bytes"]);
            let _ = ["release mlx5_2 all", "release mlx5_3 all"].map(model::order);
            finish(first, 1);
            pull(&a, &b, 8, 2);
        },
    );
}

#[test]
fn the_server_decides_who_is_admitted_and_how_many() {
    let device = &devices()[0].name;
    let (server, client) = (builder(&[device]).max_peers(1).build().unwrap(), builder(&[device]).build().unwrap());
    let listener = server.listen("127.0.0.1:0").unwrap();
    let connect = |word: &[u8]| client.connect(listener.local_addr(), word, PATIENCE);
    std::thread::scope(|scope| {
        let admitted = scope.spawn(|| {
            let applicant = listener.accept(PATIENCE).unwrap();
            assert_eq!(applicant.credentials(), b"wrong");
            applicant.reject("not you\x1b[2J");
            [(); 2].map(|()| listener.accept(PATIENCE).unwrap().admit())
        });
        fails(connect(b"wrong"), ErrorKind::Rejected, &["not you?[2J"]);
        let _first = connect(b"right").unwrap();
        fails(connect(b"right"), ErrorKind::Rejected, &["max_peers"]);
        let [_first, second] = admitted.join().unwrap();
        fails(second, ErrorKind::Exhausted, &["max_peers"]);
    });
    fails(
        client.connect(listener.local_addr(), b"", Duration::from_millis(50)),
        ErrorKind::TimedOut,
        &["not admitted"],
    );
}
