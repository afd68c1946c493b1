//! Links that can be spoilt: for each driver, a veth pair with a device on each end.
//!
//! rxe works only in the first network namespace, so both ends are there. Routing rules send what is meant for the
//! other end across the pair, where the kernel would otherwise deliver it locally, past netem.

use std::process::Command;

use crate::support::pair::PATIENCE;
use crate::support::{TestDevice, devices, run};

/// One end of a pair.
struct End {
    driver: String,
    link: String,
    /// The last byte of its address and of the other end's. The first also numbers its routing table and rule.
    host: u8,
    other: u8,
}

/// The near and the far end of each pair.
pub struct Wires(Vec<[End; 2]>);

/// Removes the wires when dropped.
pub struct Laid<'a>(&'a Wires);

const NETWORK: &str = "203.0.113";
const ETHERNET: &str = "02:00:00:00:71";

fn shell(script: &str) {
    run(Command::new("sh").args(["-ec", script]), PATIENCE).success();
}

/// Runs lines through one process of `ip`, `tc` or `rdma`, since starting one is slow under emulation.
fn batch(program: &str, lines: &str) -> String {
    format!("{program} -b - << END\n{lines}END\n")
}

impl Wires {
    pub fn new() -> Self {
        let pair = |(device, host): (TestDevice, u8)| {
            let driver = device.name.trim_end_matches(char::is_numeric);
            let end = |side, host, other| End { driver: driver.into(), link: format!("{driver}-{side}"), host, other };
            [end("near", host, host + 1), end("far", host + 1, host)]
        };
        Self(devices().into_iter().zip((1..).step_by(4)).map(pair).collect())
    }

    fn each_end(&self, lines: impl Fn(&End) -> String) -> String {
        self.0.iter().flatten().map(|end| lines(end) + "\n").collect()
    }

    fn routes(&self) -> String {
        self.each_end(|End { link, host, other, .. }| {
            // The kernel's resolver can miss an ARP reply that comes at once, and then waits seconds for another.
            format!(
                "link set {link} up\nroute replace {NETWORK}.{other} dev {link} src {NETWORK}.{host} table {host}\n\
                 neigh replace {NETWORK}.{other} dev {link} lladdr {ETHERNET}:{other:02x} nud permanent"
            )
        })
    }

    pub fn lay(&self) -> Laid<'_> {
        let name = |End { link, host, .. }: &End| format!("name {link} address {ETHERNET}:{host:02x}");
        let pair = |[near, far]: &[End; 2]| format!("link add {} type veth peer {}\n", name(near), name(far));
        let mut links: String = self.0.iter().map(pair).collect();
        links += "rule add pref 100 lookup local\nrule del pref 0\n";
        links += &self.each_end(|End { link, host, other, .. }| {
            format!(
                "addr add {NETWORK}.{host}/30 dev {link}\nrule add pref {host} iif lo to {NETWORK}.{other} lookup {host}"
            )
        });
        let accept = self.each_end(|end| format!("echo 1 > /proc/sys/net/ipv4/conf/{}/accept_local", end.link));
        // A packet waits for the processor that sent it, so it is overtaken if that one stalls, and rxe can spend all
        // its retries on the gaps. With one processor to receive, only netem changes the order.
        let in_order = self.each_end(|end| format!("echo 1 > /sys/class/net/{}/queues/rx-0/rps_cpus", end.link));
        let add = self.each_end(|End { driver, link, .. }| format!("link add {link} type {driver} netdev {link}"));
        shell(&(batch("ip", &(links + &self.routes())) + &accept + &in_order + &batch("rdma", &add)));
        Laid(self)
    }

    /// The devices at the far ends. A client that connects to one is at the near end.
    pub fn far_ends(&self) -> Vec<TestDevice> {
        self.ends().into_iter().skip(1).step_by(2).collect()
    }

    pub fn ends(&self) -> Vec<TestDevice> {
        let ip = |end: &End| format!("{NETWORK}.{}", end.host).parse().unwrap();
        self.0.iter().flatten().map(|end| TestDevice { name: end.link.clone(), ip: ip(end) }).collect()
    }

    /// Gives netem these settings in both directions, in place of its earlier ones.
    pub fn netem(&self, settings: &str) {
        shell(&batch("tc", &self.each_end(|end| format!("qdisc replace dev {} root netem {settings}", end.link))));
    }

    /// How many packets netem has dropped on each pair.
    pub fn dropped(&self) -> Vec<u64> {
        let dropped = |end: &End| -> u64 {
            let text =
                run(Command::new("tc").args(["-s", "qdisc", "show", "dev", &end.link]), PATIENCE).success().stdout;
            text.split_once("dropped ").and_then(|(_, rest)| rest.split(',').next()?.parse().ok()).unwrap()
        };
        self.0.iter().map(|pair| pair.iter().map(dropped).sum()).collect()
    }

    pub fn take_down(&self) {
        shell(&batch("ip", &self.each_end(|end| format!("link set {} down", end.link))));
    }

    pub fn bring_up(&self) {
        shell(&batch("ip", &self.routes()));
    }
}

impl Drop for Laid<'_> {
    fn drop(&mut self) {
        let mut links = self.0.each_end(|end| format!("rule del pref {}", end.host));
        links += "rule add pref 0 lookup local\nrule del pref 100\n";
        links.extend(self.0.0.iter().map(|[near, _]| format!("link del {}\n", near.link)));
        shell(&(batch("rdma", &self.0.each_end(|end| format!("link delete {}", end.link))) + &batch("ip", &links)));
    }
}
