//! Aborting, and when the peer's access ends.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind, Shared};

use crate::common::*;
use crate::support::devices;

#[test]
fn the_peer_gets_what_has_arrived_and_then_an_error() {
    for device in devices() {
        let (client, server) = pair(&device);
        client.send(b"first half").and_then(|()| client.flush()).unwrap();
        let abort = || {
            std::thread::sleep(BRIEF);
            client.abort().unwrap();
        };
        fails(both(abort, || client.recv()).1, ErrorKind::Disconnected, "this side has aborted");
        fails(client.send(b"late"), ErrorKind::Disconnected, "this side has aborted");
        fails(client.close(), ErrorKind::Disconnected, "this side has aborted");
        client.abort().unwrap();
        expect(&server, b"first half");
        fails(server.recv(), ErrorKind::Disconnected, "aborted the connection");

        let (client, server) = pair(&device);
        let (mut client, mut server, mut got) = (client.into_stream(), server.into_stream(), [0; 4]);
        client.write_all(b"half").and_then(|()| server.read_exact(&mut got)).unwrap();
        client.abort().unwrap();
        assert_eq!(got, *b"half");
        io_fails(server.read(&mut got), std::io::ErrorKind::ConnectionReset, "without being closed");
    }
}

/// Calls `end` while `peer` writes to `region` without a pause. No byte may change after it has returned.
fn ends_access(peer: &Connection, region: &Shared, end: impl FnOnce()) {
    let (source, is_over) = (frozen(peer.pd(), &vec![7; region.len()]), AtomicBool::new(false));
    let write = || loop {
        let was_over = is_over.load(Ordering::SeqCst);
        match peer.write_from(&source, .., region.remote()) {
            Ok(()) => assert!(!was_over, "a WRITE has succeeded after the end"),
            Err(error) => return error,
        }
    };
    let cut = || {
        eventually("a WRITE lands", || contents(region, 0..1) == [7]);
        end();
        region.write_at(0, &vec![0; region.len()]).unwrap();
        is_over.store(true, Ordering::SeqCst);
    };
    let ((), error) = both(cut, write);
    assert_eq!(error.kind(), ErrorKind::Disconnected, "{error}");
    assert!(contents(region, 0..region.len()).iter().all(|&byte| byte == 0));
}

#[test]
fn no_write_lands_after_abort_or_close() {
    for device in devices() {
        for end in [Connection::abort, Connection::close] {
            let (client, server) = pair(&device);
            ends_access(&client, &shared(server.pd(), 200_000), || end(&server).unwrap());
        }
    }
}

#[test]
fn abort_lets_go_of_the_regions_of_unfinished_operations() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().spin(Duration::ZERO));
        let (source, theirs) = (frozen(client.pd(), &vec![7; 2 << 20]), shared(server.pd(), 2 << 20));
        client.set_send_timeout(Duration::ZERO);
        let mut outcome = Ok(());
        eventually("a WRITE times out", || {
            outcome = client.write_from(&source, .., theirs.remote());
            outcome.is_err()
        });
        fails(outcome, ErrorKind::TimedOut, "WRITE to");
        client.abort().unwrap();
        source.thaw().map(drop).unwrap();
    }
}

#[cfg(feature = "tokio")]
#[test]
fn a_task_aborts_without_the_runtimes_help() {
    use rdma_verbs::tokio::Connection;
    for device in devices() {
        let (listener, runtime) =
            (listen(&device, &options()), tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap());
        let connect = || {
            let connect = || runtime.block_on(Connection::connect_with(listener.local_addr(), &options())).unwrap();
            both(connect, || listener.accept_timeout(PATIENCE).unwrap())
        };
        let (client, server) = connect();
        ends_access(&server, &shared(client.pd(), 200_000), || client.abort().unwrap());
        fails(runtime.block_on(client.recv()), ErrorKind::Disconnected, "this side has aborted");
        fails(server.recv(), ErrorKind::Disconnected, "without being closed");

        let (client, server) = connect();
        client.into_stream().abort().unwrap();
        fails(server.recv(), ErrorKind::Disconnected, "without being closed");
    }
}
