//! The programs that connect through rdma_cm.

use crate::programs::Language::{C, Rust};
use crate::programs::{LIMIT, PAIRINGS, assert_fails, assert_says};
use crate::support::{devices, fresh_port};

#[test]
fn scatter_gather_moves_three_buffers_into_two() {
    for device in devices() {
        let end = Rust.run("scatter_gather", &device.ip.to_string());
        let end = assert_says(end, "received 8 bytes: \"gathered\"\n");
        let end = assert_says(end, "received 14 bytes: \" and scattered\"\n");
        let end = assert_says(end, "sent 3 buffers\n");
        assert_says(end, "4 segments");
    }
}

#[test]
fn rdma_server_and_rdma_client_talk_to_c() {
    for device in devices() {
        for (server, client) in PAIRINGS.into_iter().chain([(Rust, Rust)]) {
            let flags = format!("-s {} -p {}", device.ip, fresh_port());
            let listening = server.serve(&device, "rdma_server", &flags);
            let asked = assert_says(client.call(&device, "rdma_client", &flags), "rdma_client: end 0");
            let answered = assert_says(listening.wait(LIMIT), "rdma_server: end 0");
            // The C programs send zeros, and print nothing of what they get.
            for (end, own, peer, text) in
                [(asked, client, server, "from the server"), (answered, server, client, "from the client")]
            {
                if own == Rust {
                    assert_says(end, &format!("received 16 bytes: \"{}\"", if peer == Rust { text } else { "" }));
                }
            }
        }
    }
}

#[test]
fn rping_talks_to_c_and_sends_the_same_text() {
    for device in devices() {
        let mut transcripts = Vec::new();
        for (server, client) in PAIRINGS {
            // More pings than there are letters, so that the first letter wraps around.
            let flags = format!("-a {} -p {} -S 200 -C 60 -vV", device.ip, fresh_port());
            let listening = server.serve(&device, "rping", &format!("-s {flags}"));
            let pinged = client.call(&device, "rping", &format!("-c -I {} {flags}", device.ip)).success();
            let served = listening.wait(LIMIT).success();
            transcripts.extend([pinged.stdout, served.stdout.replace("server ping data", "ping data")]);
        }
        assert_eq!(transcripts[0].lines().count(), 60);
        assert!(transcripts[0].starts_with("ping data: rdma-ping-0: ABC"));
        transcripts.iter().for_each(|transcript| assert_eq!(transcript, &transcripts[0], "{}", device.name));
    }
}

#[test]
fn a_persistent_rping_server_outlives_its_clients() {
    for device in devices() {
        let host = device.ipv6().map_or(device.ip, Into::into);
        let address = format!("-a {host} -p {}", fresh_port());
        let mut server = Rust.serve(&device, "rping", &format!("-sPq -S 65534 {address}"));
        assert_fails(
            Rust.call(&device, "rping", &format!("-c -C 1 -S 65535 {address}")),
            &["the peer has disconnected"],
        );
        server.wait_for_output("a ping has 65535 bytes, but -S is 65534", LIMIT);
        for client in [C, Rust] {
            assert_says(client.call(&device, "rping", &format!("-c -C 2 -S 65534 -vVd {address}")), "rdma-ping-1: BCD");
        }
        assert!(server.is_running());
    }
}

#[test]
fn a_client_says_that_nobody_listens() {
    for device in devices() {
        let port = fresh_port().to_string();
        assert_fails(Rust.run("rdma_client", &format!("-s {} -p {port}", device.ip)), &[&port, "listen"]);
        assert_fails(Rust.run("rping", &format!("-c -a {} -p {port}", device.ip)), &[&port, "listen"]);
    }
}
