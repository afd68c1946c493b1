//! Tests that run in a process of their own.
//!
//! They change limits and signal handlers, and librdmacm never closes a device, so one that a process has used cannot
//! be removed before that process ends.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use crate::support::resources::{assert_restored, assert_restored_with};
use crate::support::{in_lab, run, setting};
use crate::wire::Wires;

const ISOLATED: &str = "RDMA_VERBS_ISOLATED";

/// A command that runs one test of this binary.
pub fn test_command(name: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([name, "--exact", "--include-ignored", "--nocapture", "--test-threads=1"]);
    command
}

/// The seed of every random choice: `RDMA_VERBS_SEED`, or 1.
pub fn seed() -> u64 {
    setting("RDMA_VERBS_SEED").unwrap_or(1)
}

/// Runs the calling test again in a new process, where it does `work` and must give every resource back.
pub fn isolated(work: impl FnOnce()) {
    in_a_new_process(|| assert_restored(work));
}

/// Like [`isolated`], with nothing counted, so that `work` is the first to use rdma-core.
pub fn in_a_new_process(work: impl FnOnce()) {
    if setting(ISOLATED).is_some() {
        return work();
    }
    println!("RDMA_VERBS_SEED={}", seed());
    let mut command = test_command(std::thread::current().name().unwrap());
    // Root may lock any amount of memory, unless it lacks this.
    let give_up_locking = || {
        const CAP_IPC_LOCK: libc::c_ulong = 14;
        // SAFETY: the call takes no pointer. It fails for other users, who have nothing to give up.
        unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(give_up_locking) };
    let limit = Duration::from_secs(setting("RDMA_VERBS_FAULT_SECONDS").unwrap_or(400));
    let output = run(command.env(ISOLATED, "1"), limit).success().stdout;
    assert!(output.contains("1 passed"), "{output}");
    output.lines().filter(|line| !line.is_empty()).skip(1).for_each(|line| println!("  | {line}"));
}

/// Like [`isolated`], with links to break. It does nothing outside the lab.
pub fn on_wires(work: impl FnOnce(&Wires)) {
    if !in_lab() {
        return println!("not run: links are changed only in the lab");
    }
    let wires = Wires::new();
    let _laid = setting(ISOLATED).is_none().then(|| wires.lay());
    in_a_new_process(|| assert_restored_with(&wires.ends(), || work(&wires)));
}
