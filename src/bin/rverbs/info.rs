//! `rverbs info`: devices, ports, GIDs and capabilities.

use std::io::{Write, stdout};
use std::net::IpAddr;

use anyhow::Result;
use rdma_verbs::device::{Context, Device, GidEntry, GidType, Port};
use serde::Serialize;

use crate::netdev;

/// As for the results' schema.
const SCHEMA: u32 = 1;

#[derive(Serialize)]
struct Document {
    schema: u32,
    devices: Vec<DeviceInfo>,
}

#[derive(Serialize)]
struct DeviceInfo {
    name: String,
    guid: String,
    protocol: String,
    vendor_id: u32,
    part_id: u32,
    firmware: String,
    features: Vec<String>,
    #[serde(serialize_with = "as_object")]
    limits: Vec<(&'static str, u64)>,
    ports: Vec<PortInfo>,
}

#[derive(Serialize)]
struct PortInfo {
    number: u8,
    state: String,
    link_layer: String,
    mtu: usize,
    max_mtu: usize,
    lid: u16,
    megabits_per_second: Option<u32>,
    gids: Vec<GidInfo>,
}

#[derive(Serialize)]
struct GidInfo {
    index: u32,
    gid: String,
    kind: String,
    interface: Option<String>,
    addresses: Vec<IpAddr>,
    routable: bool,
    default: bool,
}

fn as_object<S: serde::Serializer>(pairs: &[(&str, u64)], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(pairs.iter().copied())
}

/// Shows every device that opens, and then fails if one did not.
pub fn run(json: bool) -> Result<()> {
    let (mut devices, mut failure) = (Vec::new(), Ok(()));
    for found in Device::list()? {
        match device(&found) {
            Ok(info) => devices.push(info),
            Err(error) => failure = Err(error),
        }
    }
    devices.sort_by(|a, b| a.name.cmp(&b.name));
    let text = if json {
        serde_json::to_string_pretty(&Document { schema: SCHEMA, devices })?
    } else {
        devices.iter().map(describe).collect::<Vec<_>>().join("\n\n")
    };
    writeln!(stdout(), "{text}")?;
    failure
}

fn lower(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

fn device(device: &Device) -> Result<DeviceInfo> {
    let context = device.open()?;
    let can = context.capabilities();
    let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid() >> shift) as u16)).join(":");
    Ok(DeviceInfo {
        name: device.name().to_owned(),
        guid,
        protocol: lower(can.protocol),
        vendor_id: can.vendor_id,
        part_id: can.part_id,
        firmware: can.firmware.clone(),
        features: can.features.iter_names().map(|(name, _)| name.to_lowercase()).collect(),
        limits: vec![
            ("max_message", can.max_message.into()),
            ("max_one_sided", can.max_one_sided.into()),
            ("max_sge", can.max_sge.into()),
            ("max_sge_rd", can.max_sge_rd.into()),
            ("max_read_depth", can.max_read_depth.into()),
            ("max_qps", can.max_qps.into()),
            ("max_qp_depth", can.max_qp_depth.into()),
            ("max_cq_depth", can.max_cq_depth.into()),
            ("max_srq_depth", can.max_srq_depth.into()),
            ("max_mrs", can.max_mrs.into()),
            ("max_mr_size", can.max_mr_size),
            ("max_device_memory", can.max_device_memory),
            ("max_connect_data", can.max_connect_data as u64),
            ("completion_vectors", can.completion_vectors.into()),
        ],
        ports: context.ports()?.iter().map(|found| port(&context, found)).collect::<Result<_>>()?,
    })
}

fn port(context: &Context, port: &Port) -> Result<PortInfo> {
    let default = context.default_gid(port.number).ok();
    let gid = |entry: GidEntry| GidInfo {
        index: entry.index,
        gid: entry.gid.to_string(),
        kind: if entry.kind == GidType::INFINIBAND {
            lower(context.capabilities().protocol)
        } else {
            lower(entry.kind)
        },
        interface: netdev::interface(&entry),
        addresses: netdev::addresses(&entry).iter().map(|address| address.ip()).collect(),
        routable: entry.is_routable(),
        default: Some(&entry) == default.as_ref(),
    };
    Ok(PortInfo {
        number: port.number,
        state: lower(port.state),
        link_layer: lower(port.link_layer),
        mtu: port.mtu.bytes(),
        max_mtu: port.max_mtu.bytes(),
        lid: port.lid,
        megabits_per_second: port.megabits_per_second,
        gids: context.gids(port.number)?.into_iter().map(gid).collect(),
    })
}

fn describe(device: &DeviceInfo) -> String {
    let DeviceInfo { name, guid, protocol, vendor_id, part_id, firmware, .. } = device;
    let mut lines = vec![format!(
        "{name}: {protocol} protocol, GUID {guid}, vendor {vendor_id:#x}, part {part_id}, firmware {firmware}"
    )];
    for PortInfo { number, state, link_layer, mtu, max_mtu, lid, megabits_per_second, gids } in &device.ports {
        let rate = megabits_per_second.map(|rate| format!(", {} Gb/s", f64::from(rate) / 1e3)).unwrap_or_default();
        let lid = if *lid == 0 { String::new() } else { format!(", LID {lid}") };
        lines.push(format!("  port {number}: {state}, {link_layer}{rate}, MTU {mtu} of {max_mtu}{lid}"));
        let width = gids.iter().map(|gid| gid.gid.len()).max().unwrap_or(0);
        for GidInfo { index, gid, kind, interface, addresses, routable, default } in gids {
            let addresses = addresses.iter().map(IpAddr::to_string).collect::<Vec<_>>().join(" ");
            let notes =
                [if *default { " (default)" } else { "" }, if *routable { "" } else { " (not routable)" }].concat();
            let interface = interface.as_deref().unwrap_or("-");
            lines.push(format!("    GID {index:<2} {gid:width$}  {kind}  {interface}  {addresses}{notes}"));
        }
    }
    let limits: Vec<_> = device.limits.iter().map(|(name, value)| format!("{name} {value}")).collect();
    for (title, items, per_line) in [("features:", &device.features, 5), ("limits:", &limits, 4)] {
        let rows: Vec<_> = items.chunks(per_line).map(|row| row.join(", ")).collect();
        lines.push(format!("  {title:10}{}", rows.join(&format!(",\n{:12}", ""))));
    }
    lines.join("\n")
}
