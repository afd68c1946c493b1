//! Programs of rdma-core and perftest, which know nothing of the model, run on it: from one card to the other.

use std::process::Command;

use crate::support::pair::PATIENCE;
use crate::support::{Child, Finished, TestDevice, devices, fresh_port, listens_on_tcp, model, run};

fn command(words: &str) -> Command {
    let (program, flags) = words.split_once(' ').unwrap();
    let mut command = Command::new(program);
    command.args(flags.split_whitespace());
    command
}

/// Runs a server and a client that meet over TCP. `gid_flag` names the GID's index on Ethernet.
fn meet(device: &TestDevice, words: &str, gid_flag: &str) -> [Finished; 2] {
    let (port, context) = (fresh_port(), device.open());
    let gid = format!("{gid_flag} {}", context.default_gid(1).unwrap().index);
    let common = format!("{words} -p {port} {}", if context.port(1).unwrap().needs_gid { &gid } else { "" });
    let mut server = Child::spawn(&mut command(&format!("{common} -d {}", device.name)));
    server.wait_until("its listening socket", PATIENCE, |_| listens_on_tcp(port));
    let client = run(&mut command(&format!("{common} -d {} {}", model::neighbour(device).name, device.ip)), PATIENCE);
    [client.success(), server.wait(PATIENCE).success()]
}

#[test]
fn the_pingpong_programs_pass() {
    for device in devices() {
        for (kind, flags) in [("rc", "-s 10000 -t"), ("rc", "-e -N -o"), ("uc", "-e"), ("ud", "-e"), ("srq", "-e")] {
            // With -c the server checks what arrived.
            for end in meet(&device, &format!("ibv_{kind}_pingpong -c -n 100 {flags}"), "-g") {
                assert!(end.stdout.contains("100 iters in") && !end.stdout.contains("invalid data"), "{end:?}");
            }
        }
    }
}

#[test]
fn xsrq_pingpong_passes() {
    for device in devices() {
        for end in meet(&device, "ibv_xsrq_pingpong -e -n 100", "-g") {
            assert!(end.stdout.contains("success"), "{end:?}");
        }
    }
}

#[test]
fn rping_validates_its_data() {
    for device in devices() {
        let common = format!("rping -V -v -C 20 -S 1000 -a {} -p {}", device.ip, fresh_port());
        let mut server = Child::spawn(&mut command(&format!("{common} -s")));
        server.wait_until("its listening identifier", PATIENCE, |server| device.has_listener(server.id()));
        let client = run(&mut command(&format!("{common} -c -I {}", model::neighbour(&device).ip)), PATIENCE);
        for end in [client.success(), server.wait(PATIENCE).success()] {
            assert_eq!(end.stdout.matches("ping data: rdma-ping-").count(), 20, "{end:?}");
        }
    }
}

fn perftest_passes(operation: &str) {
    for device in devices() {
        for (test, size) in [("lat", "2"), ("bw", "65536")] {
            let [client, _] = meet(&device, &format!("ib_{operation}_{test} -F -n 50"), "-x");
            let is_result = |line: &str| line.split_whitespace().take(2).eq([size, "50"]);
            assert!(client.stdout.lines().any(is_result), "{client:?}");
        }
    }
}

#[test]
fn perftests_sends_pass() {
    perftest_passes("send");
}

#[test]
fn perftests_writes_pass() {
    perftest_passes("write");
}

#[test]
fn perftests_reads_pass() {
    perftest_passes("read");
}
