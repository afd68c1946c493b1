//! The four ping-pong programs.

use std::io::Write;
use std::net::TcpStream;

use rdma_verbs::Features;

use crate::programs::Language::{self, C, Rust};
use crate::programs::{LIMIT, PAIRINGS, assert_fails, assert_says, devices_by};
use crate::support::{Child, Finished, TestDevice, devices, fresh_port};

const ITERS: usize = 40;

/// A server of `name`, and the flags that it has in common with its client.
fn start(device: &TestDevice, language: Language, name: &str, flags: &str) -> (Child, String, u16) {
    let (port, gid) = (fresh_port(), device.open().default_gid(1).unwrap().index);
    let common = format!("-d {} -g {gid} -p {port} -n {ITERS}", device.name);
    (language.serve_tcp(name, &format!("{common} {flags}"), port), common, port)
}

/// Plays one game, and returns how the server and the client ended.
fn play(device: &TestDevice, (server, client): (Language, Language), name: &str, flags: &str) -> [Finished; 2] {
    let (server, common, _) = start(device, server, name, flags);
    let client = client.run(name, &format!("{common} {flags} {}", device.ip)).success();
    [server.wait(LIMIT), client]
}

/// Plays every pairing on the devices with `features`, and sees the others refused. A Rust client checks every byte.
fn plays_with_c(name: &str, features: Features, size: usize, flags: &str) {
    let (able, unable) = devices_by(features | Features::CONNECT_BY_HAND);
    for device in able {
        for pairing in PAIRINGS {
            let ends = play(&device, pairing, name, &format!("-c -s {size} {flags}"));
            for (end, language) in ends.into_iter().zip([pairing.0, pairing.1]) {
                let end = assert_says(end, &format!("\n{} bytes in ", 2 * ITERS * size));
                assert!(!end.stdout.contains("invalid data"), "{end:#?}");
                assert_eq!(end.stdout.contains("the data is valid"), language == Rust, "{end:#?}");
            }
        }
    }
    for device in unable {
        assert_fails(Rust.run(name, &format!("-d {} -p {}", device.name, fresh_port())), &[&device.name, "support"]);
    }
}

#[test]
fn rc_pingpong_plays_with_c() {
    plays_with_c("rc_pingpong", Features::empty(), 10_000, "--rx-depth=8 --mtu 512 -N");
}

#[test]
fn uc_pingpong_plays_with_c() {
    plays_with_c("uc_pingpong", Features::UNRELIABLE, 10_000, "-e -r 8 -i 1 -l 1");
}

#[test]
fn ud_pingpong_plays_with_c() {
    plays_with_c("ud_pingpong", Features::UNRELIABLE, 1000, "-e -r 8");
}

#[test]
fn srq_pingpong_plays_with_c() {
    plays_with_c("srq_pingpong", Features::SRQ, 5000, "-e -q 5 -r 20");
}

#[test]
fn the_defaults_are_those_of_c() {
    for device in devices_by(Features::CONNECT_BY_HAND | Features::UNRELIABLE).0 {
        for (name, size) in [("rc_pingpong", 4096), ("ud_pingpong", 1024), ("srq_pingpong", 4096)] {
            for end in play(&device, (Rust, C), name, "-e") {
                assert_says(end, &format!("\n{} bytes in ", 2 * ITERS * size));
            }
        }
    }
}

#[test]
fn a_checking_server_notices_other_bytes() {
    for device in devices_by(Features::CONNECT_BY_HAND).0 {
        let (server, common, _) = start(&device, Rust, "rc_pingpong", "-e -c");
        C.run("rc_pingpong", &format!("{common} -e {}", device.ip)).success();
        assert_fails(server.wait(LIMIT), &["byte 0 is 0x7b, not 0x00"]);
    }
}

#[test]
fn a_malformed_address_is_shown_as_text() {
    for device in devices_by(Features::CONNECT_BY_HAND).0 {
        let (server, _, port) = start(&device, Rust, "rc_pingpong", "");
        TcpStream::connect((device.ip, port)).unwrap().write_all(&b"\x1b[2J".repeat(13)).unwrap();
        let end = server.wait(LIMIT);
        assert!(!end.stderr.contains('\x1b'));
        assert_fails(end, &["not LID:QPN:PSN:GID", r"\x1b[2J"]);
    }
}

#[test]
fn hardware_flags_work_or_name_the_missing_feature() {
    let cases = [
        ("rc_pingpong", "-o", Features::ON_DEMAND_PAGING, "on-demand paging"),
        ("rc_pingpong", "-OP", Features::IMPLICIT_PAGING, "on-demand paging"),
        ("rc_pingpong", "-j", Features::DEVICE_MEMORY, "device memory"),
        ("rc_pingpong", "-t", Features::TIMESTAMPS, "timestamps"),
        ("srq_pingpong", "-o", Features::ON_DEMAND_PAGING, "on-demand paging"),
    ];
    for (name, flag, feature, words) in cases {
        let (able, unable): (Vec<_>, Vec<_>) = devices().into_iter().partition(|device| device.has(feature));
        for device in able {
            for end in play(&device, (Rust, Rust), name, &format!("-c {flag}")) {
                assert_says(end, "the data is valid");
            }
        }
        for device in unable {
            let flags = format!("-d {} -p {} {flag}", device.name, fresh_port());
            assert_fails(Rust.run(name, &flags), &[&device.name, words]);
        }
    }
}

#[test]
fn a_datagram_past_the_mtu_is_refused_before_connecting() {
    for device in devices_by(Features::UNRELIABLE).0 {
        let flags = format!("-d {} -p {} -s 4097", device.name, fresh_port());
        assert_fails(Rust.run("ud_pingpong", &flags), &["4097", "MTU"]);
    }
}
