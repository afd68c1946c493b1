//! Rows of the table in `docs/porting.md` that no test of a larger topic runs.

use std::net::Ipv4Addr;

use rdma_verbs::{
    Access, Device, DeviceEventKind, ErrorKind, Features, Gid, Op, PortState, Rate, Request, Status, sys,
};

use crate::support::pair::{PATIENCE, buf, bytes, contents, devices_with, eventually, fails, next, node};
use crate::support::path::OnPath;
use crate::support::{devices, in_lab, on_model, run};

#[test]
fn a_device_has_the_index_that_the_kernel_lists() {
    for device in devices() {
        let listed = Device::list().unwrap().into_iter().find(|listed| listed.name() == device.name).unwrap();
        if on_model() {
            // rdma-core learns the index through netlink, which the model lacks.
            assert_eq!(listed.index(), None);
            continue;
        }
        let shown = run(std::process::Command::new("rdma").args(["dev", "show", &device.name]), PATIENCE).success();
        assert!(shown.stdout.starts_with(&format!("{}: {}:", listed.index().unwrap(), device.name)), "{shown:?}");
    }
}

#[test]
fn gids_and_partition_keys_are_those_that_c_reads() {
    for device in devices() {
        let context = device.open();
        let gids = context.gids(1).unwrap();
        assert!(!gids.is_empty());
        for entry in gids {
            let mut gid = sys::ibv_gid::default();
            // SAFETY: the context is open, and any bytes are a GID.
            unsafe {
                assert_eq!(sys::ibv_query_gid(context.as_raw(), 1, entry.index as i32, &mut gid), 0);
                assert_eq!(gid.raw, entry.gid.0);
            }
        }
        let pkeys = context.pkeys(1).unwrap();
        assert_eq!(pkeys.is_empty(), !device.has(Features::CONNECT_BY_HAND), "{pkeys:?}");
        if let Some(first) = pkeys.first() {
            // SAFETY: the context is open.
            assert_eq!(unsafe { sys::ibv_get_pkey_index(context.as_raw(), 1, first.to_be()) }, 0);
        }
    }
}

#[test]
fn rates_and_names_need_no_device() {
    let rate = Rate::from_megabits(40_000).unwrap();
    assert_eq!((rate.as_raw(), rate.megabits()), (sys::IBV_RATE_40_GBPS, Some(40_000)));
    assert_eq!((Rate::from_megabits(41_000), Rate::UNLIMITED.megabits()), (None, None));
    assert_eq!(format!("{:?}", PortState::ACTIVE), "ACTIVE");
    assert_eq!(Status::REMOTE_ACCESS.to_string(), "remote access error");
    assert_eq!(DeviceEventKind::SRQ_LIMIT_REACHED.to_string(), "SRQ limit reached");
}

#[test]
fn lists_of_segments_go_inline_and_into_writes_and_reads() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.max_send_sge(2));
        server.qp.recv(server.buf(&[0; 16]), 0).unwrap();
        client.qp.post(Request::send([&b"in"[..], b"line"])).unwrap();
        assert_eq!(bytes(&server.done()), b"inline");
        client.succeeds();

        let target = server.shared(&[0; 7], Access::REMOTE_WRITE | Access::REMOTE_READ);
        client.qp.write([client.buf(b"wr"), client.buf(b"itten")], target.remote(), 0).unwrap();
        let halves = client.done().into_bufs();
        eventually("the WRITE lands", || contents(&target) == b"written");
        if device.has(Features::READ_INTO_BUF) {
            target.write_at(0, b"fetched").unwrap();
            client.qp.read(halves, target.remote(), 0).unwrap();
            assert_eq!(bytes(&client.done()), b"fetched");
        }
        assert!(!in_lab() || !client.qp.data_in_order(Op::Write));
    }
}

#[test]
fn an_extended_completion_names_a_datagrams_source() {
    for device in devices_with(Features::UNRELIABLE) {
        let pd = device.open().alloc_pd().unwrap();
        let mut cq = pd.context().test_cq(32).build_extended::<()>().unwrap();
        let mut qp = pd.qp().datagram().build(&cq, &cq).unwrap();
        let here = qp.endpoint().unwrap();
        let itself = qp.destination(&pd.create_ah(&qp.path_to(&here).unwrap()).unwrap(), qp.number(), qp.qkey());
        qp.recv(buf(&pd, &[0; 8]), 0).unwrap();
        qp.post(Request::send_to(b"echo", &itself.unwrap()).immediate(7)).unwrap();
        let done = [next(&mut cq), next(&mut cq)].into_iter().find(|done| done.op() == Op::Recv).unwrap();
        assert_eq!((bytes(&done), done.received(), done.immediate()), (b"echo".to_vec(), 4, Some(7)));
        let source = done.source().unwrap();
        assert_eq!((done.qp_num(), source.qp_num), (qp.number(), qp.number()));
        assert_eq!((source.lid, source.service_level, source.path_bits), (here.lid, 0, 0));
    }
}

#[test]
fn a_queue_pair_leaves_a_group_once() {
    for device in devices_with(Features::MULTICAST).into_iter().filter(|_| in_lab() || on_model()) {
        let end = node(&device.open(), |qp| qp.datagram());
        let group = Gid(Ipv4Addr::new(233, 252, 0, 9).to_ipv6_mapped().octets());
        end.qp.attach_multicast(group, 0xc009).unwrap();
        end.qp.detach_multicast(group, 0xc009).unwrap();
        fails(end.qp.detach_multicast(group, 0xc009), ErrorKind::InvalidInput, &["233.252.0.9"]);
    }
}
