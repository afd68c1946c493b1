//! Running part of a test in another process.

use std::process::Command;

use crate::support::guest::cable;
use crate::support::pair::PATIENCE;
use crate::support::{in_lab, run};

const CHILD: &str = "RDMA_VERBS_TEST_CHILD";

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

/// Runs `test` with the two devices of a [`cable`]. It runs apart, since a device cannot be deleted while librdmacm
/// holds it open.
pub fn on_a_cable(test: impl FnOnce()) {
    apart(|| cable(&[]), test);
}
