//! The outcome of one check.

use std::fmt;

use crate::error::ErrorKind;

/// What a [`Finding`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Check {
    /// Whether the kernel offers verbs to programs.
    Kernel,
    /// Whether the kernel has rdma_cm, and this process can load librdmacm and open `/dev/infiniband/rdma_cm`.
    RdmaCm,
    /// Whether the kernel has any device.
    Devices,
    /// Whether this process can open a device's node in `/dev/infiniband`.
    Node,
    /// Whether libibverbs has the provider library for a device.
    Provider,
    /// Whether the rdma cgroup lets this process open a device and create more objects on it.
    Cgroup,
    /// Whether a device has a node GUID, which only rdma_cm needs.
    Guid,
    /// Whether the feature `dlopen` can load libibverbs. Only a fault is reported.
    Library,
}

/// The outcome of one check of [`diagnose`](crate::diagnose). `Display` gives the text and the remedy on one line.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub check: Check,
    /// The device, unless the check applies to the whole machine.
    pub device: Option<String>,
    /// Whether something is wrong.
    pub is_fault: bool,
    /// What was found.
    pub text: String,
    /// Shell commands that fix the fault, one to a line. Some lines are comments.
    pub remedy: Vec<String>,
    /// The kind of the errors that the fault causes.
    pub(super) kind: ErrorKind,
}

impl Finding {
    pub(super) fn fault(check: Check, text: impl Into<String>) -> Self {
        let kind = if check == Check::Cgroup { ErrorKind::Exhausted } else { ErrorKind::NoDevice };
        Self { check, device: None, is_fault: true, text: text.into(), remedy: Vec::new(), kind }
    }

    pub(super) fn good(check: Check, text: String) -> Self {
        Self { is_fault: false, ..Self::fault(check, text) }
    }

    /// Adds a line to the remedy.
    pub(super) fn suggest(mut self, line: impl Into<String>) -> Self {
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
