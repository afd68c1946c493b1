//! The checks of the kernel, the device nodes, the provider libraries and the GUIDs.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::cgroup;
use super::finding::{Check, Finding};
use crate::device::handle::DeviceHandle;
use crate::device::sysfs::{DEVICES, names, read};
use crate::error::ErrorKind;
use crate::provider::rdma_module_for;
use crate::sys::late::{self, Library};

const NODES: &str = "/sys/class/infiniband_verbs";

/// Checks everything that this process needs in order to use RDMA, and suggests a fix for each fault. It changes
/// nothing.
///
/// The findings about the machine come first. Then come those about each device that the kernel has, including any that
/// [`Device::list`](crate::Device::list) leaves out. A device's findings end at its first fault.
///
/// The crate's errors already name the fault that caused them, so you need this only for a health check, such as
/// `rverbs doctor`.
///
/// ```
/// for finding in rdma_verbs::diagnose().iter().filter(|finding| finding.is_fault) {
///     eprintln!("{finding}");
/// }
/// ```
pub fn diagnose() -> Vec<Finding> {
    let mut findings = Vec::from_iter(missing_library(Check::Library, &late::VERBS));
    findings.push(kernel());
    if findings.iter().any(|finding| finding.is_fault) {
        return findings;
    }
    findings.push(rdma_cm());
    let (devices, listed) = (names(DEVICES), DeviceHandle::all().unwrap_or_default());
    findings.extend(devices.is_empty().then(no_device));
    for name in devices {
        let provider = Some(provider(&name, &listed));
        let all = [Some(device_node(&name)), provider, cgroup::limits(&name), zero_guid(&name)];
        for finding in all.into_iter().flatten() {
            let is_last = finding.is_fault;
            findings.push(Finding { device: Some(name.clone()), ..finding });
            if is_last {
                break;
            }
        }
    }
    findings
}

fn missing_library(check: Check, library: &Library) -> Option<Finding> {
    let cause = library.load().err()?;
    Some(Finding::fault(check, format!("missing library: {cause}")).suggest(if uses_rpms() {
        format!("sudo dnf install {}", library.rpms)
    } else {
        format!("sudo apt-get install {}", library.debs)
    }))
}

fn uses_rpms() -> bool {
    ["/etc/fedora-release", "/etc/redhat-release"].iter().any(|file| Path::new(file).exists())
}

fn kernel() -> Finding {
    let release = read("/proc/sys/kernel/osrelease");
    if Path::new(NODES).exists() {
        return Finding::good(Check::Kernel, format!("Linux {release} supports RDMA from user space"));
    }
    let fault = Finding::fault(Check::Kernel, format!("no kernel support: Linux {release} has not loaded ib_uverbs"))
        .suggest("sudo modprobe -a ib_uverbs rdma_ucm");
    if read(format!("/lib/modules/{release}/modules.dep")).contains("/ib_uverbs.ko") {
        return fault;
    }
    fault
        .suggest(
            "# That module is not visible here. In a container, load it on the host. Otherwise install a full kernel:",
        )
        .suggest(format!(
            "# linux-image-amd64 on Debian, linux-modules-extra-{release} on Ubuntu, kernel-modules on Fedora."
        ))
        .suggest("# With no RDMA kernel at all, scripts/lab of rdma-verbs runs programs on soft devices in a guest.")
}

fn no_device() -> Finding {
    let fault = Finding::fault(Check::Devices, "no device: the kernel has no RDMA device");
    let cards = names("/sys/bus/pci/drivers").into_iter().filter_map(|driver| {
        let module = rdma_module_for(&driver)?;
        Some(format!("sudo modprobe {module}    # for the cards that {driver} drives"))
    });
    let is_up = |name: &String| {
        let flags = read(format!("/sys/class/net/{name}/flags"));
        let flags = i32::from_str_radix(flags.trim_start_matches("0x"), 16).unwrap_or(0);
        flags & (libc::IFF_UP | libc::IFF_LOOPBACK) == libc::IFF_UP
    };
    let interface = names("/sys/class/net").into_iter().find(is_up).unwrap_or("INTERFACE".into());
    cards
        .fold(fault, Finding::suggest)
        .suggest("# With no RDMA card, make a soft RoCE device on an Ethernet interface:")
        .suggest(format!("sudo rdma link add rxe0 type rxe netdev {interface}"))
}

/// The node through which `device` is opened.
fn device_node(device: &str) -> Finding {
    match names(NODES).into_iter().find(|name| read(format!("{NODES}/{name}/ibdev")) == device) {
        Some(name) => node(Check::Node, &name, &format!("{NODES}/{name}/dev")),
        None => Finding::fault(
            Check::Node,
            format!("{device} is for the kernel's own use: its driver offers nothing to programs"),
        ),
    }
}

pub(super) fn rdma_cm() -> Finding {
    if let Some(fault) = missing_library(Check::RdmaCm, &late::CM) {
        return fault;
    }
    let numbers = "/sys/class/misc/rdma_cm/dev";
    let found = node(Check::RdmaCm, "rdma_cm", numbers);
    if !found.is_fault || Path::new(numbers).exists() {
        return found;
    }
    Finding::fault(Check::RdmaCm, "no kernel support for rdma_cm: rdma_ucm is not loaded")
        .suggest("sudo modprobe rdma_ucm")
}

/// `numbers` is the file that holds the node's major and minor numbers.
fn node(check: Check, name: &str, numbers: &str) -> Finding {
    let path = format!("/dev/infiniband/{name}");
    let Err(error) = File::options().read(true).write(true).open(&path) else {
        return Finding::good(check, format!("{path} opens"));
    };
    let in_container = format!("# In a container, pass it in instead: docker run --device {path} ...");
    let denied = |cause| Finding {
        kind: ErrorKind::PermissionDenied,
        ..Finding::fault(check, format!("no permission on {path}: {cause}"))
    };
    match (error.raw_os_error(), fs::metadata(&path)) {
        (Some(libc::ENOENT), _) => Finding::fault(check, format!("the device node {path} is missing"))
            .suggest(format!(
                "sudo mkdir -p /dev/infiniband && sudo mknod -m 666 {path} c {}",
                read(numbers).replace(':', " ")
            ))
            .suggest(in_container),
        (Some(libc::EACCES), Ok(node)) if node.mode() & 0o666 != 0o666 => {
            denied(format!("it has mode {:o} and owner {}", node.mode() & 0o777, node.uid()))
                .suggest(format!("sudo chmod 666 {path}"))
                .suggest("# The udev rules of the package rdma-core do that at every boot.")
        }
        (Some(libc::EACCES), _) => {
            denied(error.to_string()).suggest("sudo chmod 755 /dev/infiniband").suggest(in_container)
        }
        // The cgroup that a container's devices are listed in.
        (Some(libc::EPERM), _) => denied(error.to_string()).suggest(in_container),
        _ => Finding::fault(check, format!("cannot open {path}: {error}")),
    }
}

/// `listed` are the devices that libibverbs has.
fn provider(device: &str, listed: &[DeviceHandle]) -> Finding {
    if listed.iter().any(|listed| listed.name() == device) {
        return Finding::good(Check::Provider, format!("{device} has its provider library"));
    }
    let text = format!("missing provider library: the kernel has {device}, but libibverbs has no driver for it");
    Finding::fault(Check::Provider, text).suggest(if uses_rpms() {
        "sudo dnf reinstall libibverbs"
    } else {
        "sudo apt-get install --reinstall ibverbs-providers"
    })
}

/// librdmacm takes a GUID of 0 to mean that there is no device.
fn zero_guid(device: &str) -> Option<Finding> {
    (read(format!("{DEVICES}/{device}/node_guid")) == "0000:0000:0000:0000").then(|| {
        Finding::fault(Check::Guid, format!("the node GUID of {device} is 0, so rdma_cm cannot use it"))
            .suggest("sudo ip link set PARENT vf N node_guid GUID    # for an SR-IOV function; on RoCE, set its mac")
            .suggest("# Then unbind the function from its driver, and bind it again.")
    })
}
