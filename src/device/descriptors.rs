//! Making sure that rdma-core does not run out of file descriptors, which it reports as missing devices.

use std::fmt::Display;

use rustix::event::{EventfdFlags, eventfd};

use crate::error::{Error, Result};

/// Fails unless the process has enough free descriptors to list the devices and to open `devices` of them. Call it
/// first, because librdmacm never tries again to open a device that it once could not.
pub(crate) fn spare_descriptors(devices: usize, action: impl Display) -> Result<()> {
    let opened: Result<Vec<_>, _> = (0..3 + 2 * devices).map(|_| eventfd(0, EventfdFlags::CLOEXEC)).collect();
    opened.map(drop).map_err(|errno| Error::os(errno.raw_os_error(), "eventfd", action))
}

/// How many devices librdmacm may open, found without a call into rdma-core.
pub(crate) fn device_nodes() -> usize {
    let nodes = std::fs::read_dir("/dev/infiniband").into_iter().flatten().flatten();
    nodes.filter(|node| node.file_name().as_encoded_bytes().starts_with(b"uverbs")).count()
}
