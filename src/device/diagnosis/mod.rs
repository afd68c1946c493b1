//! Why a process cannot use a device. rdma-core leaves such a device out of its lists, or says only ENODEV.

mod cgroup;
mod checks;
mod errors;

use std::fmt;

use super::list::Device;
use super::sysfs::{self, DEVICES};
use crate::error::ErrorKind;

pub(crate) use errors::{no_rdma, no_rdma_cm, over_limit, unusable, unusable_towards};

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Check {
    /// Whether the kernel offers verbs to programs.
    Kernel,
    /// Whether the kernel has rdma_cm, and this process can open its node.
    RdmaCm,
    /// Whether the kernel has any device.
    Devices,
    /// Whether this process can open a device's node in `/dev/infiniband`.
    Node,
    /// Whether libibverbs has the provider library for a device.
    Provider,
    /// Whether the rdma cgroup lets this process make more on a device.
    Cgroup,
    /// Whether a device has a node GUID, which only rdma_cm needs.
    Guid,
}

/// The outcome of one check of [`diagnose`]. `Display` gives the text and the remedy on one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub check: Check,
    /// The device, unless the check is of the whole machine.
    pub device: Option<String>,
    /// Whether something is wrong.
    pub is_fault: bool,
    /// What was found.
    pub text: String,
    /// Lines for a shell that mend a fault. Some are comments.
    pub remedy: Vec<String>,
    /// That of the errors which the fault causes.
    kind: ErrorKind,
}

impl Finding {
    fn fault(check: Check, text: impl Into<String>) -> Self {
        let kind = if check == Check::Cgroup { ErrorKind::Exhausted } else { ErrorKind::NoDevice };
        Self { check, device: None, is_fault: true, text: text.into(), remedy: Vec::new(), kind }
    }

    fn good(check: Check, text: String) -> Self {
        Self { is_fault: false, ..Self::fault(check, text) }
    }

    fn mend(mut self, line: impl Into<String>) -> Self {
        self.remedy.push(line.into());
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prose = |line: &String| match line.split_once("# ") {
            Some(("", comment)) => comment.to_owned(),
            Some((command, comment)) => format!("Try `{}` {comment}.", command.trim_end()),
            None => format!("Try `{line}`."),
        };
        match self.remedy.iter().map(prose).collect::<Vec<_>>().join(" ") {
            remedy if remedy.is_empty() => f.write_str(&self.text),
            remedy => write!(f, "{} ({remedy})", self.text),
        }
    }
}

/// Checks what this process needs before it can use RDMA, and says what mends each fault. It changes nothing.
///
/// The machine's findings come first, then those of each device that the kernel has, even one that
/// [`Device::list`] leaves out. A device's findings end with its first fault. The crate's errors already name the
/// fault that caused them; this is for a program's health check, such as `rverbs doctor`.
///
/// ```
/// for finding in rdma_verbs::diagnose().iter().filter(|finding| finding.is_fault) {
///     eprintln!("{finding}");
/// }
/// ```
pub fn diagnose() -> Vec<Finding> {
    let mut findings = vec![checks::kernel()];
    if findings[0].is_fault {
        return findings;
    }
    findings.push(checks::rdma_cm());
    let (names, listed) = (sysfs::names(DEVICES), Device::listed().unwrap_or_default());
    findings.extend(names.is_empty().then(checks::no_device));
    for name in names {
        let provider = Some(checks::provider(&name, &listed));
        let all = [Some(checks::device_node(&name)), provider, cgroup::limits(&name), checks::zero_guid(&name)];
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
