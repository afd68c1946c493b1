//! What the client does when the data is wrong, packets are lost or the server fails.

use std::io::Write;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use super::peer::{frame, read_frame, tcp_side};
use super::*;
use crate::support::guest::{cable, introduce_cable_ends, sh};

/// Runs a `--tcp` client through a relay that changes the control messages.
fn run_tampered(server: &Server, words: &str, change: fn(&mut Value)) -> Finished {
    let relay = TcpListener::bind((server.address.ip(), 0)).unwrap();
    let (mut address, target) = (relay.local_addr().unwrap(), tcp_side(server));
    address.set_port(address.port() - 1);
    thread::spawn(move || {
        let ends = [relay.accept().unwrap().0, TcpStream::connect(target).unwrap()];
        for (from, to) in [(0, 1), (1, 0)] {
            let (mut from, mut to) = (ends[from].try_clone().unwrap(), ends[to].try_clone().unwrap());
            thread::spawn(move || {
                while let Some(mut message) = read_frame(&mut from) {
                    change(&mut message);
                    let _ = to.write_all(&frame(&message));
                }
                to.shutdown(Shutdown::Write)
            });
        }
    });
    run(&format!("{words} {address} --tcp --warmup 0 --sleep --size 100 --iters 20"))
}

#[test]
fn verify_finds_wrong_bytes() {
    let shift_memory = |message: &mut Value| {
        // The last byte of the address, in a page-aligned `RemoteSlice`.
        if let Some(byte) = message.pointer_mut("/connected/memory/15") {
            *byte = 8.into();
        }
    };
    let verify_at_the_server_only = |message: &mut Value| {
        if let Some(verify) = message.pointer_mut("/setup/spec/verify") {
            *verify = true.into();
        }
    };
    for device in by_hand_devices() {
        let server = Server::start(device.ip, "");
        run_tampered(&server, "bw --verify", |_| ()).success();
        for words in ["bw --op write --verify", "bw --op read --verify", "lat --op read --verify"] {
            assert_fails(&run_tampered(&server, words, shift_memory), &["verification failed"]);
        }
        for words in ["bw --op send", "lat --op send"] {
            assert_fails(&run_tampered(&server, words, verify_at_the_server_only), &["verification failed"]);
        }
    }
}

#[test]
fn an_unanswered_greeting_is_followed_up() {
    for device in by_hand_devices() {
        let listener = TcpListener::bind((device.ip, 0)).unwrap();
        let address = SocketAddr::new(device.ip, listener.local_addr().unwrap().port() - 1);
        let client = Child::spawn(&mut rverbs(&format!("lat {address} --tcp")));
        let mut stream = listener.accept().unwrap().0;
        assert!(read_frame(&mut stream).unwrap()["hello"].is_object());
        assert_eq!(read_frame(&mut stream).unwrap(), "alive");
        stream.write_all(&frame(&serde_json::json!({ "failed": "heard at last" }))).unwrap();
        assert_fails(&client.wait(PATIENCE), &["heard at last"]);
    }
}

#[test]
fn a_server_that_dies_or_stops_is_an_error() {
    for device in support::devices() {
        for (signal, words, why) in
            [(libc::SIGKILL, "lat --op write", ""), (libc::SIGSTOP, "lat --op send", "said nothing for 2s")]
        {
            let mut server = Server::start(device.ip, "");
            let client = server.start_client(&format!("{words} --duration 1h --timeout 2"));
            server.process.signal(signal);
            assert_fails(&client.wait(PATIENCE), &[why]);
        }
    }
}

#[test]
fn lost_datagrams_are_counted() {
    if !support::in_lab() {
        return;
    }
    let _cable = cable(&[]);
    introduce_cable_ends();
    sh("tc qdisc add dev cable_a root netem loss 10%");
    let server = Server::start([127, 0, 0, 1].into(), "");
    let flags = "--tcp --device rxe_a --remote-device rxe_b --transport ud --op send --sleep";
    let row = &server.results(&format!("bw {flags} --depth 32 --iters 500 --verify"))[0];
    let (arrived, lost) = (number(&row["transfers"]), number(&row["lost"]));
    assert!(arrived + lost == 500.0 && (10.0..150.0).contains(&lost), "{row}");
    assert_fails(&server.run(&format!("lat {flags} --iters 1M --timeout 2")), &["a packet was lost"]);
}
