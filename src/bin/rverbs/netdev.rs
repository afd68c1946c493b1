//! The network interfaces behind RDMA ports, and their IP addresses.

use std::fs;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::path::Path;

use rdma_verbs::device::{Context, GidEntry, GidType};

/// The names in a folder, sorted. A missing folder has none.
pub fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

/// A small file's text. A missing file has none.
pub fn read(file: impl AsRef<Path>) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().to_owned()
}

pub fn is_up(interface: &str) -> bool {
    let flags = read(format!("/sys/class/net/{interface}/flags"));
    u32::from_str_radix(flags.trim_start_matches("0x"), 16).is_ok_and(|flags| flags & 1 != 0)
}

/// The interface that a GID belongs to.
pub fn interface(entry: &GidEntry) -> Option<String> {
    let has_it = |name: &String| link_address_is(&read(format!("/sys/class/net/{name}/address")), entry.gid.0);
    entry.interface.clone().or_else(|| names("/sys/class/net").into_iter().find(has_it))
}

/// An IPoIB address ends with the port's GID, and an iWARP GID is the Ethernet address followed by zeros.
fn link_address_is(address: &str, gid: [u8; 16]) -> bool {
    let bytes: Vec<_> = address.split(':').filter_map(|byte| u8::from_str_radix(byte, 16).ok()).collect();
    match bytes.len() {
        20 => bytes[4..] == gid,
        6 => bytes == gid[..6] && gid[6..] == [0; 10],
        _ => false,
    }
}

/// The IP addresses that lead to a GID, with port 0. A RoCE GID is one address; others have their interface's.
pub fn addresses(entry: &GidEntry) -> Vec<SocketAddr> {
    let name = interface(entry);
    let index = read(format!("/sys/class/net/{}/ifindex", name.as_deref().unwrap_or_default())).parse().unwrap_or(0);
    let scoped = |ip| match ip {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => SocketAddrV6::new(ip, 0, 0, index).into(),
        ip => SocketAddr::new(ip, 0),
    };
    if entry.kind != GidType::INFINIBAND {
        return vec![scoped(entry.gid.ip())];
    }
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    all.iter().filter(|address| Some(&address.name) == name.as_ref()).map(|address| scoped(address.ip())).collect()
}

/// Whether a GID has an interface in this network namespace.
pub fn is_here(entry: &&GidEntry) -> bool {
    interface(entry).is_some()
}

/// The IP addresses of this network namespace that lead to a port.
pub fn port_addresses(context: &Context, port: u8) -> rdma_verbs::Result<Vec<SocketAddr>> {
    Ok(context.gids(port)?.iter().filter(is_here).flat_map(addresses).collect())
}

pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn link_addresses_are_matched_to_gids() {
        let gid = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 2, 0xc9, 3, 0, 1, 2, 3];
        assert!(link_address_is("80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:02:03", gid));
        assert!(!link_address_is("80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:01:02:04", gid));
        assert!(!link_address_is("fe:80:00:00:00:00", gid));
        assert!(link_address_is("02:00:5e:00:53:01", [2, 0, 0x5e, 0, 0x53, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]));
    }
}
