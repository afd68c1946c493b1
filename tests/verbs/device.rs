//! Devices, ports, GIDs and capabilities.

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{devices, in_lab, on_model};

#[test]
fn each_device_is_listed_with_an_active_port() {
    for device in devices() {
        let listed = Device::list().unwrap().into_iter().find(|listed| listed.name() == device.name).unwrap();
        assert_ne!(listed.guid(), 0);
        let context = listed.open().unwrap();
        assert!(context.ports().unwrap().iter().any(|port| port.state == PortState::ACTIVE));
        fails(context.port(0), ErrorKind::InvalidInput, &["port number cannot be 0", &device.name]);
    }
}

#[test]
fn the_default_gid_is_the_routable_one() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let context = device.open();
        let chosen = context.default_gid(1).unwrap();
        assert!(chosen.is_routable());
        assert_eq!(node(&context, |qp| qp).qp.endpoint().unwrap().gid, Some(chosen.gid));
        if in_lab() {
            let first = &context.gids(1).unwrap()[0];
            assert!(first.index == 0 && !first.is_routable(), "{first:?} should be link-local");
            assert_eq!((chosen.gid.ip(), chosen.interface.as_deref()), (device.ip, Some("roce0")));
        }
    }
}

#[test]
fn the_soft_devices_report_what_they_can_do() {
    let rxe = Features::ATOMICS
        | Features::IMMEDIATES
        | Features::WINDOWS_TYPE_1
        | Features::WINDOWS_TYPE_2
        | Features::SEND_WITH_INVALIDATE
        | Features::UNRELIABLE
        | Features::MULTICAST
        | Features::SRQ_RESIZE
        | Features::READ_INTO_BUF;
    for device in devices().into_iter().filter(|_| in_lab()) {
        let context = device.open();
        let limits = context.capabilities();
        let found = (limits.max_sge, limits.max_sge_rd, context.alloc_pd().unwrap().max_inline().unwrap());
        if limits.protocol == Protocol::IWARP {
            assert_eq!((found, limits.features & rxe), ((6, 1, 80), Features::SEND_WITH_INVALIDATE));
        } else {
            assert_eq!((found, limits.features & rxe), ((32, 32, 512), rxe));
        }
        assert_eq!(limits.has(Features::TRUE_READ_STATUS), limits.protocol == Protocol::IWARP);
        assert!(!limits.has(Features::OFFLOAD));
        assert!(limits.has(Features::SRQ) && limits.max_read_depth == 128);
    }
}

#[test]
fn a_port_has_the_default_partition_key_and_on_iwarp_none() {
    for device in devices().into_iter().filter(|_| in_lab() || on_model()) {
        let expected: &[u16] = if device.has(Features::CONNECT_BY_HAND) { &[0xffff] } else { &[] };
        assert_eq!(device.open().pkeys(1).unwrap(), expected);
    }
}
