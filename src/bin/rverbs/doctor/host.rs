//! The checks that need no open device: the kernel, the device nodes, the provider libraries and the limits.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Finding;
use crate::netdev::{self, names, read};
use crate::units;

/// The customary default is 8 MiB or less, which a few message buffers use up.
const ENOUGH_LOCKED_MEMORY: u64 = 64 << 20;

pub fn kernel() -> Finding {
    let release = read("/proc/sys/kernel/osrelease");
    if Path::new("/sys/class/infiniband_verbs").exists() {
        return Finding::good(format!("Linux {release} supports RDMA from user space"));
    }
    let fault = Finding::fault(format!("no kernel support: Linux {release} has not loaded ib_uverbs"))
        .mend("sudo modprobe -a ib_uverbs rdma_ucm");
    if read(format!("/lib/modules/{release}/modules.dep")).contains("/ib_uverbs.ko") {
        return fault;
    }
    fault
        .mend(
            "# That module is not visible here. In a container, load it on the host. Otherwise install a full kernel:",
        )
        .mend(format!(
            "# linux-image-amd64 on Debian, linux-modules-extra-{release} on Ubuntu, kernel-modules on Fedora."
        ))
        .mend("# With no RDMA kernel at all, scripts/lab of rdma-verbs runs programs on soft devices in a guest.")
}

/// The devices that the kernel has, whether or not libibverbs can use them.
pub fn devices() -> Vec<String> {
    names("/sys/class/infiniband")
}

pub fn no_device() -> Finding {
    let fault = Finding::fault("no device: the kernel has no RDMA device");
    let cards = names("/sys/bus/pci/drivers").into_iter().filter_map(|driver| {
        let module = match driver.as_str() {
            "mlx5_core" => "mlx5_ib",
            "mlx4_core" => "mlx4_ib",
            "ice" | "i40e" => "irdma",
            "bnxt_en" => "bnxt_re",
            "cxgb4" => "iw_cxgb4",
            "qede" => "qedr",
            _ => return None,
        };
        Some(format!("sudo modprobe {module}    # for the cards that {driver} drives"))
    });
    let is_up = |name: &String| name != "lo" && netdev::is_up(name);
    let interface = names("/sys/class/net").into_iter().find(is_up).unwrap_or("INTERFACE".into());
    cards
        .fold(fault, Finding::mend)
        .mend("# With no RDMA card, make a soft RoCE device on an Ethernet interface:")
        .mend(format!("sudo rdma link add rxe0 type rxe netdev {interface}"))
}

/// The node through which `device` is opened.
pub fn device_node(device: &str) -> Finding {
    let class = "/sys/class/infiniband_verbs";
    match names(class).into_iter().find(|name| read(format!("{class}/{name}/ibdev")) == device) {
        Some(name) => node(&name, &format!("{class}/{name}/dev")),
        None => Finding::fault(format!("{device} is for the kernel's own use: its driver offers nothing to programs")),
    }
}

pub fn rdma_cm() -> Finding {
    let numbers = "/sys/class/misc/rdma_cm/dev";
    if Path::new(numbers).exists() {
        node("rdma_cm", numbers)
    } else {
        Finding::fault("no kernel support for rdma_cm: rdma_ucm is not loaded").mend("sudo modprobe rdma_ucm")
    }
}

/// `numbers` is the file that holds the node's major and minor numbers.
fn node(name: &str, numbers: &str) -> Finding {
    let path = format!("/dev/infiniband/{name}");
    let Err(error) = File::options().read(true).write(true).open(&path) else {
        return Finding::good(format!("{path} opens"));
    };
    let in_container = format!("# In a container, pass it in instead: docker run --device {path} ...");
    match (error.kind(), fs::metadata(&path)) {
        (ErrorKind::NotFound, _) => Finding::fault(format!("the device node {path} is missing"))
            .mend(format!(
                "sudo mkdir -p /dev/infiniband && sudo mknod -m 666 {path} c {}",
                read(numbers).replace(':', " ")
            ))
            .mend(in_container),
        (_, Ok(node)) if node.mode() & 0o666 != 0o666 => Finding::fault(format!(
            "no permission on {path}: it has mode {:o} and owner {}",
            node.mode() & 0o777,
            node.uid()
        ))
        .mend(format!("sudo chmod 666 {path}"))
        .mend("# The udev rules of the package rdma-core do that at every boot."),
        _ => Finding::fault(format!("no permission on {path}: {error}"))
            .mend("sudo chmod 755 /dev/infiniband")
            .mend(in_container),
    }
}

/// For a device that the kernel has and libibverbs does not list.
pub fn no_provider(device: &str) -> Finding {
    let fedora = ["/etc/fedora-release", "/etc/redhat-release"].iter().any(|file| Path::new(file).exists());
    let fault = Finding::fault(format!(
        "missing provider library: the kernel has {device}, but libibverbs has no driver for it"
    ));
    fault.mend(if fedora {
        "sudo dnf reinstall libibverbs"
    } else {
        "sudo apt-get install --reinstall ibverbs-providers"
    })
}

pub fn locked_memory() -> Finding {
    let limit = getrlimit(Resource::Memlock);
    // In a user namespace the capability shows, but the kernel does not honour it for pinning.
    let exempt = capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK))
        && read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"]);
    let bytes = match limit.current {
        None => return Finding::good("locked memory is unlimited"),
        Some(_) if exempt => return Finding::good("the locked-memory limit does not bind this user"),
        Some(bytes) => bytes,
    };
    if bytes >= ENOUGH_LOCKED_MEMORY {
        return Finding::good(format!("up to {} of memory can be registered", units::size(bytes)));
    }
    let fault = Finding::fault(format!("locked-memory limit too low: only {} can be registered", units::size(bytes)));
    match limit.maximum {
        None => fault.mend("ulimit -l unlimited"),
        Some(most) if most >= ENOUGH_LOCKED_MEMORY => fault.mend(format!("ulimit -l {}", most >> 10)),
        Some(_) => fault
            .mend("sudo prlimit --memlock=unlimited --pid $$")
            .mend("echo '* - memlock unlimited' | sudo tee /etc/security/limits.d/rdma.conf    # for later logins")
            .mend("# For a service: LimitMEMLOCK=infinity. For a container: docker run --ulimit memlock=-1"),
    }
}
