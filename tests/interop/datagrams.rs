//! udaddy and mckey. The examples check each datagram's size and immediate value; the C programs only count.

use std::process::Command;
use std::time::{Duration, Instant};

use rdma_verbs::{CmId, ErrorKind, Features, LinkLayer, PortSpace};

use crate::programs::Language::{self, C, Rust};
use crate::programs::{LIMIT, PAIRINGS, assert_fails, assert_says, devices_by};
use crate::support::pair::{PATIENCE, fails};
use crate::support::{Child, TestDevice, in_lab, run};

const COMPLETE: &str = "data transfers complete";

#[test]
fn udaddy_talks_to_c() {
    let (able, unable) = devices_by(Features::UNRELIABLE);
    for device in able {
        for (server, client) in PAIRINGS {
            let flags = format!("-b {} -c 3 -C 20 -S 1000 -f ip -P udp", device.ip);
            let listening = server.serve(&device, "udaddy", &flags);
            assert_says(client.run("udaddy", &format!("{flags} -t 0x20 -s {}", device.ip)), COMPLETE);
            assert_says(listening.wait(LIMIT), COMPLETE);
        }
    }
    for device in unable {
        assert_fails(Rust.run("udaddy", &format!("-b {0} -s {0}", device.ip)), &[&device.name, "support"]);
    }
}

#[test]
fn udaddy_notices_datagrams_of_another_size() {
    for device in devices_by(Features::UNRELIABLE).0 {
        let server = Rust.serve(&device, "udaddy", &format!("-b {}", device.ip));
        let _client = Child::spawn(&mut Rust.command("udaddy", &format!("-S 99 -s {}", device.ip)));
        assert_fails(server.wait(LIMIT), &["99 bytes, but -S is 100"]);
    }
}

/// Two rxe devices on the ends of a veth pair: multicast does not come back to the device that sent it.
struct Wire;

impl Wire {
    const ENDS: [&str; 2] = ["203.0.113.1", "203.0.113.2"];

    fn new() -> Self {
        assert!(in_lab());
        let mut script = "ip link add mc0 type veth peer name mc1".to_owned();
        for (end, address) in Self::ENDS.iter().enumerate() {
            script += &format!(
                "; ip addr add {address}/24 dev mc{end}; ip link set mc{end} up
                echo 1 > /proc/sys/net/ipv4/conf/mc{end}/accept_local; rdma link add rxe_mc{end} type rxe netdev mc{end}"
            );
        }
        let wire = Self;
        run(Command::new("sh").args(["-ec", &script]), LIMIT).success();
        wire
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        let script = "rdma link delete rxe_mc0; rdma link delete rxe_mc1; ip link delete mc0";
        run(Command::new("sh").args(["-c", script]), LIMIT);
    }
}

#[test]
fn mckey_reaches_c_and_rust_receivers() {
    let _wire = in_lab().then(Wire::new);
    let on_one_device =
        |device: &TestDevice| (device.open().port(1).unwrap().link_layer, [0; 2].map(|_| device.ip.to_string()));
    let ends = match in_lab() {
        true => vec![(LinkLayer::ETHERNET, Wire::ENDS.map(String::from))],
        false => devices_by(Features::MULTICAST).0.iter().map(on_one_device).collect(),
    };
    // Each sender pauses for 3 s, so they run side by side.
    std::thread::scope(|scope| {
        for (link, [near, far]) in &ends {
            scope.spawn(move || multicast(C, "-c 4 -C 50", (*link, 3), [near, far]));
            scope.spawn(move || multicast(Rust, "-o -C 8", (*link, 4), [near, far]));
        }
    });
}

/// Sends from `far` to three receivers at `near`. On Ethernet one of them names the group by its GID.
fn multicast(sender: Language, sending: &str, (link, number): (LinkLayer, u8), [near, far]: [&str; 2]) {
    let group = format!("233.252.0.{number}");
    let (by_gid, joined) = match link {
        LinkLayer::ETHERNET => ("-M ::ffff:", format!("joined dgid: ::ffff:{group}")),
        _ => ("-m ", format!(":9fc:{number}")),
    };
    let mut receivers = [(Rust, "-m "), (Rust, by_gid), (C, "-m ")].map(|(language, naming)| {
        let flags = format!("{naming}{group} -S 500 -p 0x111 -C 8 -b {near}");
        let mut child = Child::spawn(&mut language.command("mckey", &flags));
        child.wait_for_output(&joined, LIMIT);
        child
    });
    // The C sender destroys its queue pairs without waiting for its sends, so on rxe they may never leave.
    for _ in 0..if sender == C { 10 } else { 1 } {
        assert_says(sender.run("mckey", &format!("-m {group} -S 500 -s {sending} -b {far}")), COMPLETE);
        let start = Instant::now();
        while receivers.iter_mut().any(Child::is_running) && start.elapsed() < Duration::from_secs(1) {
            std::thread::sleep(Duration::from_millis(10));
        }
        if !receivers.iter_mut().any(Child::is_running) {
            break;
        }
    }
    for receiver in receivers {
        assert_says(receiver.wait(PATIENCE), COMPLETE);
    }
}

#[test]
fn what_needs_infiniband_or_hardware_is_refused_by_name() {
    for device in devices_by(Features::MULTICAST).0.into_iter().filter(|_| in_lab()) {
        let (name, ip) = (&*device.name, device.ip);
        let bound = CmId::new(PortSpace::IPOIB).unwrap().bind((ip, 0));
        fails(bound, ErrorKind::Unsupported, &[&ip.to_string(), "PortSpace::IPOIB"]);
        assert_fails(Rust.run("udaddy", &format!("-P ipoib -b {ip} -s {ip}")), &["IPoIB", "an InfiniBand port"]);
        assert_fails(Rust.run("mckey", &format!("-p 0x2 -m 233.252.0.3 -b {ip}")), &["IPoIB", "an InfiniBand port"]);
        assert_fails(Rust.run("mckey", &format!("-l -m 233.252.0.3 -b {ip}")), &[name, "block_own_multicast"]);
        assert_fails(Rust.run("mckey", &format!("-m 0.0.0.0 -b {ip}")), &["0.0.0.0", "a multicast address"]);
    }
}

#[test]
fn mckey_names_a_device_without_multicast() {
    for device in devices_by(Features::MULTICAST).1 {
        assert_fails(Rust.run("mckey", &format!("-m 233.252.0.3 -b {}", device.ip)), &[&device.name, "support"]);
    }
}
