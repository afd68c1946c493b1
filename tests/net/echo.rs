//! The example `echo`, and peers that are processes.

use std::net::SocketAddr;

use rdma_verbs::{Connection, ErrorKind};

use crate::common::*;
use crate::support::{Child, devices, example, run};

fn serve(address: SocketAddr) -> Child {
    Child::spawn(example("echo").args(["serve", &address.to_string()]))
}

#[test]
fn echo_sends_writes_and_reads() {
    assert!(include_str!("../../examples/echo.rs").lines().count() <= 30);
    for device in devices() {
        let address = device.fresh_address();
        let (server, mut output) = (serve(address), String::new());
        eventually("the server listens", || {
            let client = run(example("echo").args([&address.to_string(), "hello"]), PATIENCE);
            let early = client.stderr.contains("nobody listens");
            if !early {
                output = client.success().stdout;
            }
            !early
        });
        assert_eq!(output, "echoed: hello\nwritten and read back: hello\n");
        server.wait(PATIENCE).success();
    }
}

#[test]
fn a_killed_peer_is_an_error_and_never_the_end() {
    for device in devices() {
        let address = device.fresh_address();
        let (mut server, mut client) = (serve(address), None);
        eventually("the server listens", || {
            // Without probes, only the peer's kernel can tell of its end.
            client = Connection::connect_with(address, &options().peer_timeout(None)).ok();
            client.is_some()
        });
        let client = client.unwrap();
        client.set_recv_timeout(PATIENCE);
        assert_eq!(client.recv().unwrap().unwrap().len(), 24);
        server.signal(libc::SIGKILL);
        for _ in 0..2 {
            fails(client.recv(), ErrorKind::Disconnected, "without being closed");
        }
        fails(client.send(b"anyone?"), ErrorKind::Disconnected, "without being closed");
    }
}
