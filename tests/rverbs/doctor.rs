//! Each fault is caused in the lab's guest, and where the doctor's remedy can run there, it is run.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::*;
use crate::support::guest::Change;

const DOCTOR: &str = "$RVERBS doctor --device rxe0";
/// The checkout may be closed to other users, so this one starts the program from a descriptor.
const AS_NOBODY: &str =
    "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3 doctor --device rxe0 3< $RVERBS";

/// Panics unless `script` finds `fault` first. Returns the first line of its remedy that is not a comment.
#[track_caller]
fn remedy(script: &str, fault: &str) -> String {
    let finished = shell(script);
    assert_fails(&finished, &["found"]);
    let mut lines = finished.stdout.lines().skip_while(|line| !line.starts_with("FAULT"));
    assert!(lines.next().unwrap().contains(fault), "{fault:?} in {finished:?}");
    let mut commands =
        lines.take_while(|line| line.starts_with(' ')).map(str::trim).filter(|line| !line.starts_with('#'));
    commands.next().unwrap_or_else(|| panic!("no remedy in {finished:?}")).replace("sudo ", "")
}

#[track_caller]
fn assert_healthy(script: &str) {
    let finished = shell(script).success();
    assert!(
        finished.stdout.contains("all verified") && finished.stdout.ends_with("RDMA works here.\n"),
        "{finished:?}"
    );
}

#[test]
fn a_healthy_device_carries_a_transfer() {
    // The model does not enforce an ordinary user's limit on locked memory, but the doctor rightly reports it.
    let is_low = getrlimit(Resource::Memlock).current.is_some_and(|bytes| bytes < 64 << 20);
    let is_exempt = capabilities(None).unwrap().effective.contains(CapabilitySet::IPC_LOCK);
    for device in support::devices() {
        let script = format!("$RVERBS doctor --device {}", device.name);
        if support::on_model() && is_low && !is_exempt {
            let finished = shell(&script);
            assert_fails(&finished, &["1 fault found"]);
            let said = |text| finished.stdout.contains(text);
            assert!(said("locked-memory limit too low") && said("all verified"), "{finished:?}");
        } else {
            assert_healthy(&script);
        }
    }
    assert_fails(&run("doctor --device none9"), &["no device \"none9\""]);
}

/// Declares tests that only the lab's guest can run.
macro_rules! in_the_lab {
    ($(fn $name:ident() $body:block)*) => {$(
        #[test]
        fn $name() {
            if support::in_lab() $body
        }
    )*};
}

in_the_lab! {
    fn a_missing_provider_library_is_found() {
        // An rdma-core outside the system lists its providers under its own prefix.
        let prefix = r#"$(ldd $RVERBS | sed -n "s|.*=> \(.*\)/lib/.*libibverbs.*|\1|p")"#;
        let hide = format!("for at in /etc {prefix}/etc; do [ ! -d $at/libibverbs.d ] || mount -t tmpfs none $at/libibverbs.d; done");
        let hidden = format!("unshare --mount sh -ec '{hide}; {DOCTOR}'");
        assert!(remedy(&hidden, "missing provider library").ends_with("ibverbs-providers"));
    }

    fn a_closed_or_missing_device_node_is_found_and_mended() {
        let _modes = Change::new("chmod 666 /dev/infiniband/*; chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/*");
        let mend = remedy(AS_NOBODY, "no permission on /dev/infiniband/uverbs");
        assert_healthy(&format!("{mend}; {AS_NOBODY}"));

        let hidden = |then: &str| format!("unshare --mount sh -ec 'mount -t tmpfs none /dev/infiniband; {then}; {DOCTOR}'");
        let first = remedy(&hidden(":"), "/dev/infiniband/rdma_cm is missing");
        let second = remedy(&hidden(&first), "is missing");
        assert_healthy(&hidden(&format!("{first}; {second}")));
    }

    fn a_low_locked_memory_limit_is_found_and_mended() {
        let _modes = Change::new("chmod 666 /dev/infiniband/*", ":");
        for (limit, expected) in [("ulimit -S -l 64", "ulimit -l unlimited"), ("ulimit -l 64", "prlimit --memlock=unlimited --pid $$")] {
            let mend = remedy(&format!("{limit}; {AS_NOBODY}"), "locked-memory limit too low: only 64 KiB");
            assert_eq!(mend, expected);
            assert_healthy(&format!("{limit}; {mend}; {AS_NOBODY}"));
        }
    }

    fn a_port_that_is_down_and_has_no_address_is_found_and_mended() {
        for kind in support::devices().iter().map(|device| device.name.trim_end_matches('0')) {
            let _device = Change::new(
                &format!("ip link add sick type dummy; rdma link add sick0 type {kind} netdev sick"),
                "rdma link delete sick0; ip link delete sick",
            );
            let doctor = "$RVERBS doctor --device sick0";
            let up = remedy(doctor, "port down");
            let address = remedy(&format!("{up}; {doctor}"), "no routable GID").replace("ADDRESS/PREFIX", "203.0.113.9/24");
            assert_healthy(&format!("{address}; {doctor}"));
        }
    }

    fn no_device_and_no_kernel_support_are_found() {
        let _devices = Change::new(
            "rdma link delete rxe0; [ ! -d /sys/module/siw ] || rdma link delete siw0",
            "for module in ib_uverbs rdma_ucm rdma_rxe siw; do
                [ -d /sys/module/$module ] || [ ! -e /run/lab/modules/$module.ko ] || insmod /run/lab/modules/$module.ko
            done
            rdma link add rxe0 type rxe netdev roce0
            [ ! -d /sys/module/siw ] || rdma link add siw0 type siw netdev iwarp0",
        );
        let add = remedy("$RVERBS doctor", "no device");
        assert_healthy(&format!("{add}; {DOCTOR}"));

        // A RoCE device can still be proven without rdma_cm.
        assert_eq!(remedy(&format!("rmmod rdma_ucm; {DOCTOR}"), "rdma_ucm is not loaded"), "modprobe rdma_ucm");
        assert!(shell(DOCTOR).stdout.contains("all verified"));

        shell("rdma link delete rxe0; rmmod rdma_rxe; [ ! -d /sys/module/siw ] || rmmod siw; rmmod ib_uverbs").success();
        assert_eq!(remedy("$RVERBS doctor", "no kernel support"), "modprobe -a ib_uverbs rdma_ucm");
        assert_fails(&run("serve localhost"), &["rverbs doctor"]);
    }
}
