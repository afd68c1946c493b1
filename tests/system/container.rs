//! What a container does to a process: it hides device nodes, and limits resources. Errors must name that.

use std::fs;

use rdma_verbs::*;

use crate::setup::apart;
use crate::support::guest::Change;
use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{TestDevice, named_devices};

fn node_of(device: &TestDevice) -> String {
    let mut nodes = fs::read_dir("/sys/class/infiniband_verbs").unwrap().map(|entry| entry.unwrap());
    let serves = |node: &fs::DirEntry| {
        fs::read_to_string(node.path().join("ibdev")).is_ok_and(|name| name.trim() == device.name)
    };
    format!("/dev/infiniband/{}", nodes.find(serves).unwrap().file_name().to_str().unwrap())
}

/// Every way to the device fails alike.
#[track_caller]
fn assert_unusable(device: &TestDevice, kind: ErrorKind, words: &[&str]) {
    let address = device.fresh_address();
    let errors = [
        fails(Context::open(&device.name), kind, words),
        fails(Listener::bind(address), kind, words),
        fails(Connection::connect(address), kind, words),
    ];
    assert!(errors.iter().all(|error| error.errno().is_some() && !error.is_retryable()), "{errors:?}");
    let fault = diagnose().into_iter().find(|found| found.is_fault && found.device.as_ref() == Some(&device.name));
    assert!(fault.is_some_and(|fault| errors[0].to_string().contains(&fault.text)), "{:?}", diagnose());
}

#[test]
fn without_device_nodes_the_missing_node_is_named() {
    let hide = || Change::new("mount -t tmpfs none /dev/infiniband", "umount /dev/infiniband");
    apart(hide, || {
        let first = &named_devices()[0];
        let words = [&first.name[..], &node_of(first), "is missing", "docker run --device"];
        assert!(!fails(Device::list(), ErrorKind::NoDevice, &words).to_string().contains("provider"));
        assert_unusable(first, ErrorKind::NoDevice, &words);
        for device in named_devices() {
            fails(Context::open(&device.name), ErrorKind::NoDevice, &[&node_of(&device)]);
        }
    });
}

/// Moves a file of /dev/infiniband out of sight.
fn without(node: &str) -> Change {
    Change::new(&format!("mv {node} /dev/hidden-node"), &format!("mv /dev/hidden-node {node}"))
}

#[test]
fn with_only_another_devices_node_the_missing_one_is_named() {
    let devices = named_devices();
    apart(
        || without(&node_of(&devices[0])),
        || {
            assert_unusable(&devices[0], ErrorKind::NoDevice, &[&devices[0].name, &node_of(&devices[0]), "is missing"]);
            for other in &devices[1..] {
                let (mut client, mut server) = other.pair();
                server.qp.recv(server.buf(&[0; 5]), 0).unwrap();
                client.qp.send(b"works", 0).unwrap();
                assert_eq!(bytes(&server.done()), b"works");
            }
        },
    );
}

#[test]
fn without_the_node_of_rdma_cm_that_node_is_named() {
    const NODE: &str = "/dev/infiniband/rdma_cm";
    apart(|| without(NODE), || drop(fails(EventChannel::new(), ErrorKind::NoDevice, &[NODE, "is missing"])));
}

#[test]
fn a_node_that_is_closed_to_the_user_is_named() {
    let device = &named_devices()[0];
    let close = || {
        let script = format!("chmod 666 /dev/infiniband/*; chmod 600 {}", node_of(device));
        Change::new(&script, "chmod 666 /dev/infiniband/*")
    };
    apart(close, || {
        // SAFETY: the call takes a plain number.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        assert_unusable(device, ErrorKind::PermissionDenied, &[&node_of(device), "mode 600", "chmod 666"]);
    });
}

#[test]
fn the_limits_of_the_rdma_cgroup_are_named_and_not_worth_a_retry() {
    const POD: &str = "/sys/fs/cgroup/pod";
    let make = || {
        let script = format!(
            "mount -t cgroup2 none /sys/fs/cgroup; echo +rdma > /sys/fs/cgroup/cgroup.subtree_control
            mkdir -p {POD}/inner"
        );
        Change::new(&script, &format!("rmdir {POD}/inner {POD}; umount /sys/fs/cgroup"))
    };
    apart(make, || {
        // The limit is on a cgroup above the process's own.
        fs::write(format!("{POD}/inner/cgroup.procs"), std::process::id().to_string()).unwrap();
        let (file, devices) = (format!("{POD}/rdma.max"), named_devices());
        let limit = |device: &TestDevice, limits: &str| fs::write(&file, format!("{} {limits}", device.name)).unwrap();
        // librdmacm gives up for good on a device that it cannot open while it lists them.
        for device in &devices {
            limit(device, "hca_handle=0");
            assert_unusable(device, ErrorKind::Exhausted, &["rdma cgroup", "0 open contexts", &device.name, &file]);
            limit(device, "hca_handle=max");
        }
        for device in &devices {
            let context = device.open();
            limit(device, "hca_object=0");
            let words = ["rdma cgroup", "0 objects", &device.name, &file];
            fails(CmId::resolved(device.fresh_address(), PATIENCE), ErrorKind::Exhausted, &words);
            fails(context.test_cq(1).build(), ErrorKind::Exhausted, &words);
            let error = fails(context.alloc_pd(), ErrorKind::Exhausted, &words);
            assert_eq!((error.errno(), error.is_retryable()), (Some(libc::EAGAIN), false));
            assert_ne!(std::io::Error::from(error).kind(), std::io::ErrorKind::WouldBlock);
            limit(device, "hca_object=max");
            context.alloc_pd().unwrap();
        }
    });
}

#[test]
fn an_error_keeps_its_errno_through_every_layer() {
    apart(
        || (),
        || {
            let address = named_devices()[0].fresh_address();
            drop(Listener::bind(address).unwrap());
            let mut limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
            limit.current = Some(64);
            rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
            let mut hoard: Vec<_> = std::iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            // Each step of listening in turn finds no descriptor.
            while let Err(error) = Listener::bind(address) {
                let error = error.context("cannot serve");
                assert_eq!((error.kind(), error.errno()), (ErrorKind::Exhausted, Some(libc::EMFILE)), "{error}");
                assert!(error.to_string().starts_with("cannot serve: cannot "), "{error}");
                hoard.pop().unwrap();
            }
        },
    );
}
