//! What the kernel shows of its devices in files, which needs neither a device node nor a provider library.

use std::fs;
use std::net::Ipv6Addr;
use std::path::Path;

pub(super) const DEVICES: &str = "/sys/class/infiniband";

/// The names in a folder, sorted. A missing folder has none.
pub(super) fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// A small file's text. A missing file has none.
pub(super) fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

/// The GID at `index` of a port's table and whether it is for RoCE v2, unless the entry is empty.
pub(super) fn gid(device: &str, port: u8, index: u32) -> Option<(Ipv6Addr, bool)> {
    let port = format!("{DEVICES}/{device}/ports/{port}");
    let gid = read(format!("{port}/gids/{index}")).parse().ok().filter(|gid: &Ipv6Addr| !gid.is_unspecified())?;
    Some((gid, read(format!("{port}/gid_attrs/types/{index}")) == "RoCE v2"))
}

/// The name of a GID's interface, in whichever network namespace that is. It is empty if there is none.
pub(super) fn gid_interface(device: &str, port: impl std::fmt::Display, index: u32) -> String {
    read(format!("{DEVICES}/{device}/ports/{port}/gid_attrs/ndevs/{index}"))
}

/// Whether `interface` is one of the device's own, or has one of the first GIDs of one of its ports.
pub(super) fn serves(device: &str, interface: &str) -> bool {
    let has_gid = |port: &String| (0..32).any(|index| gid_interface(device, port, index) == interface);
    Path::new(&format!("{DEVICES}/{device}/device/net/{interface}")).exists()
        || names(format!("{DEVICES}/{device}/ports")).iter().any(has_gid)
}
