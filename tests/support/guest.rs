//! Changing the lab's guest for one test.

use std::process::Command;

use super::pair::PATIENCE;
use super::{Finished, in_lab, run};

#[track_caller]
fn try_sh(script: &str) -> Finished {
    assert!(in_lab(), "only the lab's guest may be changed");
    run(Command::new("sh").args(["-ec", script]), 4 * PATIENCE)
}

/// Runs shell commands that change the guest.
#[track_caller]
pub fn sh(script: &str) {
    try_sh(script).success();
}

/// A change to the guest, which is undone when this is dropped.
#[must_use]
pub struct Change(String);

impl Change {
    #[track_caller]
    pub fn new(script: &str, undo: &str) -> Self {
        let outcome = try_sh(script);
        // A script that fails halfway is undone too.
        let change = Self(undo.to_owned());
        outcome.success();
        change
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        let undone = try_sh(&self.0);
        assert!(undone.status.success() || std::thread::panicking(), "{undone:?}");
    }
}

/// Lays a veth cable between two new devices: `rxe_a` on `cable_a` (203.0.113.1, MTU 4096), and `rxe_b` on `cable_b`
/// (203.0.113.2, MTU 1024). `rxe_b` gets the addresses in `earlier` first, so they come first in its GID table.
#[track_caller]
pub fn cable(earlier: &[&str]) -> Change {
    let earlier = earlier.join(" ");
    let lay = format!(
        "ip link add cable_a mtu 9000 type veth peer name cable_b mtu 1500
        ip addr add 203.0.113.1/24 dev cable_a
        for address in {earlier} 203.0.113.2; do ip addr add $address/24 dev cable_b; done
        for end in a b; do
            echo 1 > /proc/sys/net/ipv4/conf/cable_$end/accept_local
            ip link set cable_$end up
            rdma link add rxe_$end type rxe netdev cable_$end
        done"
    );
    Change::new(&lay, "rdma link delete rxe_a; rdma link delete rxe_b; ip link delete cable_a")
}

/// Gives each end of the [`cable`] the other end's hardware address.
#[track_caller]
pub fn introduce_cable_ends() {
    sh("ip neigh replace 203.0.113.2 dev cable_a lladdr $(cat /sys/class/net/cable_b/address)
        ip neigh replace 203.0.113.1 dev cable_b lladdr $(cat /sys/class/net/cable_a/address)");
}
