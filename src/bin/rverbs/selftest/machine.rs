//! What a bug report must say about the machine and a port. It leaves out host names, addresses and GUIDs.

use std::collections::BTreeMap;

use rdma_verbs::device::{Context, Port};
use serde::Serialize;

use crate::netdev::read;
use crate::units::printable;

#[derive(Serialize)]
pub struct Machine {
    pub version: &'static str,
    pub build: &'static str,
    pub rdma_core: Option<String>,
    pub kernel: String,
    pub architecture: &'static str,
    pub processor: String,
    pub cpus: usize,
    /// The `MLX5_*` variables.
    pub environment: BTreeMap<String, String>,
    /// Whether the devices are those of `scripts/lab --model`.
    pub model: bool,
}

impl Machine {
    /// Call it once a device has been opened, so that libibverbs is loaded.
    pub fn describe() -> Self {
        let variables = std::env::vars_os().map(|pair| <[_; 2]>::from(pair).map(|it| printable(&it.to_string_lossy())));
        Self {
            version: env!("CARGO_PKG_VERSION"),
            build: if cfg!(debug_assertions) { "debug" } else { "release" },
            rdma_core: rdma_core(&read("/proc/self/maps")),
            kernel: read("/proc/sys/kernel/osrelease"),
            architecture: std::env::consts::ARCH,
            processor: processor(&read("/proc/cpuinfo")),
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            environment: variables.filter(|[name, _]| name.starts_with("MLX5_")).map(Into::into).collect(),
            model: std::env::var_os("RDMA_VERBS_MODEL").is_some(),
        }
    }
}

/// rdma-core names its library's file after the two numbers of its ABI and then its own version.
fn rdma_core(maps: &str) -> Option<String> {
    let versions = maps.split_once("/libibverbs.so.")?.1.split_whitespace().next()?;
    versions.splitn(3, '.').nth(2).map(printable)
}

fn processor(cpuinfo: &str) -> String {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map(|(_, value)| printable(value.trim()))
    };
    // aarch64 has only numbers.
    let numbers = || Some(format!("implementer {}, part {}", field("CPU implementer")?, field("CPU part")?));
    field("model name").or_else(numbers).unwrap_or_else(|| "unknown".into())
}

#[derive(Serialize)]
pub struct Hardware {
    pub device: String,
    pub port: u8,
    pub vendor_id: u32,
    pub part_id: u32,
    pub board: String,
    pub firmware: String,
    pub link_layer: String,
    pub mtu: usize,
    pub megabits_per_second: Option<u32>,
}

impl Hardware {
    pub fn describe(context: &Context, port: &Port) -> Self {
        let can = context.capabilities();
        Self {
            device: context.name().to_owned(),
            port: port.number,
            vendor_id: can.vendor_id,
            part_id: can.part_id,
            board: printable(&read(format!("/sys/class/infiniband/{}/board_id", context.name()))),
            firmware: printable(&can.firmware),
            link_layer: format!("{:?}", port.link_layer).to_lowercase(),
            mtu: port.mtu.bytes(),
            megabits_per_second: port.megabits_per_second,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_and_processors_are_read_or_unknown() {
        assert_eq!(rdma_core("7f00 r--p 0 /lib/libibverbs.so.1.14.44.0\n7f01").as_deref(), Some("44.0"));
        assert_eq!((rdma_core("7f00 r--p 0 /lib/libibverbs.so.1\n"), rdma_core("")), (None, None));
        assert_eq!(processor("model\t: 1\nmodel name\t: A B\n"), "A B");
        assert_eq!(processor("CPU implementer\t: 0x41\nCPU part\t: 0xd4f\n"), "implementer 0x41, part 0xd4f");
        assert_eq!(processor(""), "unknown");
    }
}
