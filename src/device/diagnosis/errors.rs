//! Errors that name the fault which a diagnosis finds.

use std::fmt::Display;
use std::net::SocketAddr;

use super::cgroup;
use super::checks::{self, diagnose};
use super::finding::{Check, Finding};
use crate::device::descriptors::spare_descriptors;
use crate::device::{interfaces, sysfs};
use crate::error::{Error, ErrorKind};

fn faults() -> impl Iterator<Item = Finding> {
    diagnose().into_iter().filter(|finding| finding.is_fault)
}

/// An error that gives the first fault in full, and only names the devices of the others.
fn error_for(faults: &[Finding], errno: i32, lead: impl Display) -> Option<Error> {
    let (first, others) = faults.split_first()?;
    let device = first.device.as_ref().filter(|name| !first.text.contains(*name));
    let device = device.map(|name| format!("for {name}, ")).unwrap_or_default();
    let mut message = format!("{lead}: {device}{first}");
    if !others.is_empty() {
        let names: Vec<_> = others.iter().filter_map(|fault| fault.device.as_deref()).collect();
        message += &format!(". `rverbs doctor` also finds faults with {}", names.join(", "));
    }
    Some(Error::explained(first.kind, errno, message))
}

/// The error for a process that is shown no device at all.
#[cold]
pub(crate) fn no_rdma(errno: i32) -> Error {
    const LAB: &str = "Add a software device with `rdma link add rxe0 type rxe netdev INTERFACE`, or run the program \
                       in the lab, which needs no hardware and no root: `scripts/lab PROGRAM` in the rdma-verbs source";
    let faults: Vec<_> = faults().filter(|fault| fault.check != Check::RdmaCm).collect();
    let cause = match faults.first().map(|fault| fault.check) {
        Some(Check::Kernel) => "its kernel has no RDMA support loaded (try `modprobe -a ib_uverbs rdma_ucm`)",
        Some(Check::Devices) => "the kernel has none",
        _ => match error_for(&faults, errno, "this process can use no RDMA device") {
            Some(error) => return error,
            None => "libibverbs lists none",
        },
    };
    Error::explained(ErrorKind::NoDevice, errno, format!("this machine has no RDMA device: {cause}. {LAB}"))
}

/// What keeps this process from rdma_cm, if a fault does.
#[cold]
pub(crate) fn no_rdma_cm(errno: i32) -> Option<Error> {
    let found = Some(checks::rdma_cm()).filter(|finding| finding.is_fault);
    error_for(found.as_slice(), errno, "cannot use rdma_cm")
}

/// What keeps this process from opening `device`, if a fault does.
#[cold]
pub(crate) fn unusable(device: &str, errno: i32) -> Option<Error> {
    let fault = faults().find(|fault| fault.device.as_deref() == Some(device) && fault.check != Check::Guid);
    error_for(fault.as_slice(), errno, format_args!("cannot open {device}"))
}

/// The error for when the kernel has found the device for `address`, which is local or a peer's, and librdmacm cannot
/// use that device. No `errno` means that librdmacm did not try, which is how it treats a node GUID of 0.
#[cold]
pub(crate) fn unusable_towards(address: Option<SocketAddr>, errno: Option<i32>, action: impl Display) -> Error {
    if let Err(error) = spare_descriptors(1, &action) {
        return error;
    }
    let is_possible = |fault: &Finding| fault.device.is_some() && (fault.check == Check::Guid) == errno.is_none();
    let mut faults: Vec<_> = faults().filter(is_possible).collect();
    if let Some(interface) = address.and_then(interfaces::interface_towards) {
        let serves = |device: &String| sysfs::serves(device, &interface);
        if sysfs::names(sysfs::DEVICES).iter().any(serves) {
            faults.retain(|fault| fault.device.as_ref().is_some_and(serves));
        }
    }
    error_for(&faults, errno.unwrap_or(libc::ENODEV), format_args!("cannot {action}")).unwrap_or_else(|| match errno {
        Some(errno) => Error::os(errno, "librdmacm could not open the device", action),
        None => {
            let message = format!("cannot {action}: the device's node GUID is 0, so rdma_cm cannot use it");
            Error::explained(ErrorKind::NoDevice, libc::ENODEV, message)
        }
    })
}

/// The error for an EAGAIN from `device`, if the rdma cgroup shows that a limit has been reached.
#[cold]
pub(crate) fn over_limit(device: &str, action: impl Display) -> Option<Error> {
    let reached = cgroup::limits(device).filter(|finding| finding.is_fault);
    error_for(reached.as_slice(), libc::EAGAIN, format_args!("cannot {action}"))
}
