//! Changing the lab's guest for one test, and running part of a test in another process.

use std::process::Command;

use crate::support::pair::PATIENCE;
use crate::support::{in_lab, run};

const CHILD: &str = "RDMA_VERBS_TEST_CHILD";

/// Runs shell commands that change the guest.
#[track_caller]
pub fn sh(script: &str) {
    assert!(in_lab(), "only the lab's guest may be changed");
    run(Command::new("sh").args(["-ec", script]), PATIENCE).success();
}

/// A change to the guest, which is undone when this is dropped.
#[must_use]
pub struct Change(String);

impl Change {
    #[track_caller]
    pub fn new(script: &str, undo: &str) -> Self {
        sh(script);
        Self(undo.to_owned())
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        sh(&self.0);
    }
}

/// Runs the present test again in a new process, where [`child_argument`] gives `argument`.
pub fn child(argument: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]).env(CHILD, argument);
    command
}

pub fn child_argument() -> Option<String> {
    std::env::var(CHILD).ok()
}

/// In the lab, runs `test` in a process of its own while what `prepare` returns is kept.
pub fn apart<T>(prepare: impl FnOnce() -> T, test: impl FnOnce()) {
    if child_argument().is_some() {
        test();
    } else if in_lab() {
        let _prepared = prepare();
        let finished = run(&mut child(""), 3 * PATIENCE).success();
        assert!(finished.stdout.contains("1 passed"), "{}", finished.stdout);
    }
}

/// Runs `test` with the devices `rxe_a` (203.0.113.1, MTU 4096) and `rxe_b` (203.0.113.2, MTU 1024) on the two ends
/// of a cable. It runs apart, since a device cannot be deleted while librdmacm holds it open.
pub fn on_a_cable(test: impl FnOnce()) {
    const LAY: &str = "
        ip link add cable_a mtu 9000 type veth peer name cable_b mtu 1500
        ip addr add 203.0.113.1/24 dev cable_a
        ip addr add 203.0.113.2/24 dev cable_b
        for end in a b; do
            echo 1 > /proc/sys/net/ipv4/conf/cable_$end/accept_local
            ip link set cable_$end up
            rdma link add rxe_$end type rxe netdev cable_$end
        done";
    apart(|| Change::new(LAY, "rdma link delete rxe_a; rdma link delete rxe_b; ip link delete cable_a"), test);
}
