//! The wrong port, the wrong address, and a reader that leaves.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use super::peer::{Peer, tcp_side};
use super::*;

/// What a TCP visitor hears before the server closes.
fn answer_to(server: &Server, bytes: &[u8]) -> Vec<u8> {
    let (mut stream, mut answer) = (TcpStream::connect(tcp_side(server)).unwrap(), Vec::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    answer
}

#[test]
fn a_tcp_visitor_without_the_magic_number_hears_nothing_even_from_a_full_server() {
    const STRANGERS: [&[u8]; 3] = [b"MPA ID Req Frame\x40\x01\0\0", b"GET / HTTP/1.1\r\n\r\n", b"RVRX"];
    let mut server = Server::start(support::devices()[0].ip, "--max-clients 1");
    for (count, bytes) in (1..).zip(STRANGERS) {
        assert_eq!(answer_to(&server, bytes), b"");
        server.expect_log("does not speak the rverbs protocol", count);
    }
    let _holder = Peer::rdma_cm(&server).greeted();
    STRANGERS.iter().for_each(|bytes| assert_eq!(answer_to(&server, bytes), b""));
    server.expect_log("limit of 1 clients", STRANGERS.len());
}

#[test]
fn an_rdma_cm_client_at_the_tcp_port_fails_and_the_machine_lives() {
    for device in support::devices() {
        let server = Server::start(device.ip, "");
        let address = tcp_side(&server).to_string();
        let cause = if has(&device, Features::CONNECT_BY_HAND) { "nobody listens" } else { "gave no reason" };
        assert_fails(&run(&format!("lat {address} -n 1")), &[&address, cause]);
        server.assert_still_serves();
    }
}

#[test]
fn an_ipv6_client_of_an_ipv4_server_is_told_why() {
    let server = Server::start(Ipv4Addr::UNSPECIFIED.into(), "");
    for ip in support::devices().iter().filter_map(TestDevice::ipv6) {
        assert_fails(&run(&format!("lat [{ip}]:{}", server.address.port())), &["takes only IPv4", "rverbs serve ::"]);
    }
}

#[test]
fn a_server_on_loopback_says_that_it_has_no_rdma_cm_and_lets_nobody_in_from_the_fabric() {
    let mut server = Server::start(Ipv4Addr::LOCALHOST.into(), "");
    server.expect_log("serving only --tcp clients", 1);
    server.expect_log("loopback address", 1);
    for device in support::devices() {
        assert_fails(&run(&format!("lat {}", SocketAddr::new(device.ip, server.address.port()))), &["nobody listens"]);
    }
    assert_fails(&server.run("lat -n 1"), &["loopback address", "use the address of a device"]);
}

#[test]
fn a_reader_that_leaves_ends_the_program_quietly() {
    let mut server = Server::start(support::devices()[0].ip, "");
    let clients = ["", "--csv", "--json"].map(|form| server.client(&format!("lat -n 2 --sleep --warmup 0 {form}")));
    for mut command in clients.into_iter().chain(["info", "doctor", "completions bash"].map(rverbs)) {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let ended = command.stdout(writer).output().unwrap();
        assert_eq!((ended.status.code(), &*String::from_utf8_lossy(&ended.stderr)), (Some(141), ""), "{command:?}");
    }
    server.expect_log("left after 1 test", 3);
    let full = rverbs("info").stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert!(full.status.code() == Some(1) && String::from_utf8_lossy(&full.stderr).contains("No space"), "{full:?}");
}

#[test]
fn inline_may_stand_before_the_host() {
    let server = Server::start(support::devices()[0].ip, "");
    let finished = run(&format!("bw --inline {} -s 8 -n 5 --verify --warmup 0 --json", server.address)).success();
    assert_eq!(json(&finished)["results"][0]["inline"], true);
}
