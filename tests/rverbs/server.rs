//! The server outlives whatever its clients do.

use std::fs;

use rdma_verbs::ErrorKind;
use serde_json::json;

use super::peer::{Peer, frame, setup};
use super::*;
use crate::support::resources::{objects_of, pinned_kib_of, status_kib_of};

#[test]
fn nonsense_is_answered_with_its_cause() {
    for device in support::devices() {
        let mut server = Server::start(device.ip, "");
        for connect in [Peer::tcp, Peer::rdma_cm] {
            for (bytes, why) in [
                (&b"RVRB\0\x09\0\0"[..], "version 9"),
                (b"RVRB\0\x01\xff\xff", "past the limit of 2048"),
                (b"RVRB\0\x01\0\x02{[", "malformed"),
                (&frame(&json!("finish")), "sent Finish where Hello was due"),
            ] {
                let mut peer = connect(&server);
                peer.send(bytes);
                peer.expect_failure(why);
            }
        }
        let mut peer = Peer::rdma_cm(&server);
        peer.send(b"GET / HTTP/1.1\r\n\r\n");
        peer.expect_failure("does not speak the rverbs protocol");
        for greeting in [&b""[..], b"RVRB\0\0\0\0\0\0\0\x07"] {
            assert_eq!(Peer::knock(&server, greeting).err().map(|error| error.kind()), Some(ErrorKind::Rejected));
        }
        let mut peer = Peer::tcp(&server);
        peer.send(&frame(&json!({ "failed": "\u{1b}[2Jgone" })));
        server.expect_log(r"\u{1b}[2Jgone", 1);
        server.assert_still_serves();
    }
}

#[test]
fn requests_past_the_limits_are_refused() {
    for device in support::devices() {
        let server = Server::start(device.ip, "--max-memory 1M");
        for (changes, why) in [
            (json!({ "size": 1u64 << 40 }), "limits of 1 B to 1 GiB"),
            (json!({ "depth": 4097 }), "limits of 1 to 4096"),
            (json!({ "qps": 0 }), "limits of 1 to 256"),
            (json!({ "size": 1 << 30, "depth": 4096, "qps": 8, "verify": true }), "--max-memory"),
        ] {
            let mut peer = Peer::rdma_cm(&server).greeted();
            peer.send(&frame(&setup(changes)));
            peer.expect_failure(why);
        }
        // The memory is for all clients together.
        let mut holder = Peer::rdma_cm(&server).greeted();
        assert!(holder.ask(&setup(json!({ "size": 600_000 })))["ready"].is_object());
        let finished = server.run("bw --size 64,600k -n 1 --warmup 0 --json");
        assert_fails(&finished, &["the other end reports", "of its 1048576 free"]);
        assert_eq!(json(&finished)["results"].as_array().unwrap().len(), 1, "the sizes before the failure are kept");
    }
}

#[test]
fn silent_clients_hold_nobody_up_and_lose_their_place() {
    for device in support::devices() {
        let mut server = Server::start(device.ip, "--max-clients 3 --timeout 1h");
        let _silent = [Peer::tcp(&server), Peer::rdma_cm(&server)];
        server.assert_still_serves();
        server.expect_log("left after", 1);
        let _third = Peer::rdma_cm(&server);
        assert_fails(&server.run("lat -n 1"), &["limit of 3 clients"]);
        let mut fourth = Peer::tcp(&server);
        fourth.send(&frame(&json!({ "hello": { "inline": 0 } })));
        fourth.expect_failure("limit of 3 clients");
    }
    let servers: Vec<_> = support::devices().iter().map(|device| Server::start(device.ip, "--timeout 2")).collect();
    let begun = |server| {
        let mut peer = Peer::tcp(server);
        peer.send(b"RVRB");
        peer
    };
    let silent: Vec<_> = servers.iter().flat_map(|server| [begun(server), Peer::rdma_cm(server)]).collect();
    silent.into_iter().for_each(|peer| peer.expect_failure("said nothing for 2s"));
}

#[test]
fn clients_that_are_killed_or_stopped_in_mid_run_are_dropped() {
    for device in support::devices() {
        let mut server = Server::start(device.ip, "--timeout 3");
        server.assert_still_serves();
        let before = holdings(&mut server);
        server.start_client("bw --op send --both --size 4k --duration 1h").signal(libc::SIGKILL);
        server.expect_log("dropped", 1);
        let mut stopped = server.start_client("bw --op read --duration 1h --depth 2");
        stopped.signal(libc::SIGSTOP);
        server.expect_log("said nothing for 3s", 1);
        assert_eq!(holdings(&mut server), before);
        server.assert_still_serves();
    }
}

/// Once every client's thread has ended: the server's descriptors, pinned KiB, and objects in the kernel.
fn holdings(server: &mut Server) -> (usize, u64, u64) {
    let pid = server.process.id();
    let count = |folder: &str| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count();
    server.process.wait_until("its clients' threads to end", PATIENCE, |_| count("task") == 1);
    (count("fd"), pinned_kib_of(pid), objects_of(pid))
}

#[test]
fn a_thousand_clients_leak_nothing() {
    let (devices, mut server) = (support::devices(), Server::start([0; 4].into(), "--quiet"));
    let mut visit = |clients: std::ops::Range<usize>| {
        for client in clients {
            server.address.set_ip(devices[client % devices.len()].ip);
            match client / devices.len() % 50 {
                0 => server.assert_still_serves(),
                // These vanish with a test half set up.
                1..=15 => assert!(Peer::rdma_cm(&server).greeted().ask(&setup(json!({})))["ready"].is_object()),
                16..=30 => assert!(Peer::tcp(&server).ask(&json!({ "hello": { "inline": 0 } })).is_object()),
                31..=40 => assert!(Peer::tcp(&server).ask(&json!("nonsense"))["failed"].is_string()),
                _ => assert!(Peer::knock(&server, b"stranger").is_err()),
            }
        }
        // A stranger hears of its rejection before the server has closed the request's descriptor. The next visitor
        // is taken only after that.
        assert!(Peer::tcp(&server).ask(&json!("nonsense"))["failed"].is_string());
        (holdings(&mut server), status_kib_of(server.process.id(), "RssAnon"))
    };
    let (before, memory_before) = visit(0..100);
    let (after, memory_after) = visit(100..100 + support::crowd(1000));
    assert_eq!(after, before);
    // The allocator keeps some memory for each thread that has run beside another.
    assert!(memory_after < memory_before + 2048, "{memory_before} KiB grew to {memory_after}");
}
