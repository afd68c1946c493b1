//! Where a device or a piece of memory sits in the machine.

use std::path::{Path, PathBuf};

use super::open::Device;
use super::sysfs;
use crate::error::{Result, error};

/// As much of a place as sysfs tells.
pub(crate) struct Location {
    /// The folder of a PCI function, such as `/sys/devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0`.
    pci: Option<PathBuf>,
    node: Option<u32>,
}

impl Location {
    fn at(link: &Path) -> Self {
        let is_pci = |path: &PathBuf| path.file_name().and_then(|name| pci_address(name.to_str()?)).is_some();
        // A subfunction or a virtio device lies below its PCI function.
        let pci = link.canonicalize().ok().and_then(|path| path.ancestors().map(Path::to_owned).find(is_pci));
        Self { node: sysfs::read(pci.as_deref().unwrap_or(link).join("numa_node")).parse().ok(), pci }
    }

    pub(crate) fn of_device(name: &str) -> Self {
        Self::at(&Path::new(sysfs::DEVICES).join(name).join("device"))
    }

    pub(crate) fn of_node(node: u32) -> Self {
        Self { pci: None, node: Some(node) }
    }

    pub(crate) fn of_pci_address(address: &str) -> Result<Self> {
        let found = pci_address(address).map(|address| Self::at(&Path::new("/sys/bus/pci/devices").join(address)));
        found.filter(|found| found.pci.is_some()).ok_or_else(|| {
            error!(InvalidInput, "no PCI device has the address {address:?}: `lspci -D` lists them, as 0000:3b:00.0")
        })
    }

    /// 0 under one root port, 1 under one host bridge, 3 on different NUMA nodes, and otherwise 2.
    pub(crate) fn distance(&self, other: &Self) -> u8 {
        let (own, its) = (self.pci.iter().flat_map(|path| path.iter()), other.pci.iter().flat_map(|path| path.iter()));
        let common = own.zip(its).take_while(|(own, its)| own == its).map(|(own, _)| own.to_string_lossy());
        match (common.skip_while(|part| !part.starts_with("pci")).count(), self.node.zip(other.node)) {
            (2.., _) => 0,
            (1, _) => 1,
            (_, Some((own, its))) if own != its => 3,
            _ => 2,
        }
    }
}

/// An address as sysfs writes it. CUDA writes capitals, and NVML a domain of eight digits.
fn pci_address(text: &str) -> Option<String> {
    let numbers: Option<Vec<_>> = text.split([':', '.']).map(|part| u32::from_str_radix(part, 16).ok()).collect();
    let [domain, bus, slot, function] = numbers?[..] else { return None };
    Some(format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"))
}

impl Device {
    /// The NUMA node that the device is attached to. Software devices have none, nor do many machines with one node.
    pub fn numa_node(&self) -> Option<u32> {
        Location::of_device(self.name()).node
    }

    /// The device's PCI address, such as `0000:3b:00.0`. A software device has that of its network card, or none.
    pub fn pci_address(&self) -> Option<String> {
        Some(Location::of_device(self.name()).pci?.file_name()?.to_str()?.to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distance_grows_from_a_shared_switch_to_another_node() {
        let at = |path: &str, node| Location { pci: Some(Path::new("/sys/devices").join(path)), node: Some(node) };
        let gpu = at("pci0000:3a/0000:3a:00.0/0000:3b:00.0/0000:3c:00.0", 0);
        let nics = [
            at("pci0000:3a/0000:3a:00.0/0000:3b:00.0/0000:3c:01.0", 0),
            at("pci0000:3a/0000:3a:02.0/0000:40:00.0", 0),
            at("pci0000:17/0000:17:00.0/0000:18:00.0", 0),
            at("pci0000:85/0000:85:00.0/0000:86:00.0", 1),
        ];
        assert_eq!(nics.each_ref().map(|nic| gpu.distance(nic)), [0, 1, 2, 3]);
        assert_eq!(nics.each_ref().map(|nic| Location::of_node(1).distance(nic)), [3, 3, 3, 2]);
        assert_eq!(pci_address("00000000:3B:00.0").as_deref(), Some("0000:3b:00.0"));
        assert_eq!(pci_address("../../0:0:0.0"), None);
    }
}
