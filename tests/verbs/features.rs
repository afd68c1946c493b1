//! The errors for what a device lacks, and what works there all the same.

use std::fs::File;
use std::time::Duration;

use rdma_verbs::{Access, CmId, Ece, Error, ErrorKind, Features, ForkSafety, Prefetch, RateLimit, Timestamp};

use crate::support::pair::{End, PATIENCE, eventually, fails};
use crate::support::path::OnPath;
use crate::support::{devices, in_lab};

#[test]
fn a_missing_feature_is_named_with_the_device() {
    for device in devices() {
        let context = device.open();
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(128).build().unwrap());
        let (qp, mr) = (pd.qp().build(&cq, &cq).unwrap(), pd.alloc(8).unwrap());
        let lacks = |name: &str, error: Option<Error>| {
            fails(error.map_or(Ok(name), Err), ErrorKind::Unsupported, &[&device.name, name]);
        };
        for (feature, name, error) in [
            (Features::TIMESTAMPS, "timestamps", context.now().err()),
            (Features::TIMESTAMPS, "timestamps", context.test_cq(1).build_extended::<Timestamp>().err()),
            (Features::CQ_MODERATION, "moderation", cq.moderate(1, Duration::ZERO).err()),
            (Features::ON_DEMAND_PAGING, "on-demand paging", pd.mr().on_demand().alloc(8).err()),
            (Features::ON_DEMAND_PAGING, "on-demand paging", mr.prefetch(.., Prefetch::Read, true).err()),
            (Features::IMPLICIT_PAGING, "on-demand paging", pd.mr().implicit().alloc(8).err()),
            (Features::DEVICE_MEMORY, "device memory", context.alloc_device_memory(64).err()),
            (Features::XRC, "XRC", context.xrc_domain().err()),
            (Features::XRC, "XRC", pd.qp().xrc_send().build(&cq, &cq).err()),
            (Features::FLOW_STEERING, "raw packet", pd.qp().raw_packet().build(&cq, &cq).err()),
            (Features::FLOW_STEERING, "flow counters", context.flow_counters().err()),
            (Features::RATE_LIMIT, "rate limits", qp.limit_rate(RateLimit::default()).err()),
        ] {
            if in_lab() || !context.capabilities().has(feature) {
                lacks(name, error);
            }
        }
        // No flag tells of these.
        if in_lab() {
            lacks("dma-buf", pd.register_dmabuf(File::open("/dev/null").unwrap(), 0, 8, Access::empty()).err());
            lacks("null region", pd.alloc_null(8).err());
            lacks("thread domains", pd.thread_domain().err());
            lacks("ECE", qp.ece().err());
            lacks("ECE", qp.set_ece(Ece { vendor_id: 1, options: 0 }).err());
            let name = if context.capabilities().has(Features::UNRELIABLE) { "block_own_multicast" } else { "UD" };
            lacks(name, pd.qp().datagram().block_own_multicast().build(&cq, &cq).err());
        }
    }
}

#[test]
fn reregistered_regions_serve_their_new_domain_with_their_new_rights() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let elsewhere = device.open().alloc_pd().unwrap();
        let mut source = elsewhere.register(b"moved".to_vec()).unwrap();
        let mut target = elsewhere.alloc_shared(5, Access::empty()).unwrap();
        source.reregister(&client.pd).unwrap();
        target.reregister(&server.pd, Access::REMOTE_WRITE).unwrap();
        client.qp.write(source.into_buf().unwrap(), target.remote(), 0).unwrap();
        drop(client.done());
        eventually("the WRITE landed", || {
            let mut bytes = [0; 5];
            target.read_at(0, &mut bytes).unwrap();
            &bytes == b"moved"
        });
    }
}

#[test]
fn relaxed_ordering_is_ignored_where_it_is_missing() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        server.qp.recv(server.pd.mr().relaxed_ordering().alloc(8).unwrap().into_buf().unwrap(), 0).unwrap();
        client.qp.send(b"relaxed", 0).unwrap();
        assert_eq!(&server.done().into_bufs().next().unwrap()[..], b"relaxed");
    }
}

#[test]
fn ece_options_cross_in_both_directions_and_can_be_rejected() {
    let (offer, answer) =
        (Ece { vendor_id: 0x15b3, options: 0x3000_0007 }, Ece { vendor_id: 0x15b3, options: 0x3000_0002 });
    for device in devices() {
        let carried = |ece| device.open().capabilities().has(Features::CONNECT_BY_HAND).then_some(ece);
        let address = device.fresh_address();
        let listener = CmId::listening(address).unwrap();
        std::thread::scope(|scope| {
            let server = scope.spawn(|| {
                let request = listener.next_request(PATIENCE).unwrap();
                request.reject_ece(b"no").unwrap();
                let end = End::new(listener.next_request(PATIENCE).unwrap(), |qp| qp);
                end.id.set_local_ece(answer).unwrap();
                end.id.accept(&end.qp, &[], PATIENCE).unwrap();
                end
            });
            let connect = || {
                let end = End::new(CmId::resolved(address, PATIENCE).unwrap(), |qp| qp);
                fails(end.id.set_local_ece(Ece { vendor_id: 0, options: 1 }), ErrorKind::InvalidInput, &["vendor_id"]);
                end.id.set_local_ece(offer).unwrap();
                end.id.connect(&end.qp, &[], PATIENCE).map(|_| end)
            };
            let error = connect().err().unwrap();
            assert_eq!((error.kind(), &error.private_data()[..2]), (ErrorKind::Rejected, &b"no"[..]));
            assert_eq!(error.to_string().contains("ECE"), carried(offer).is_some(), "{error}");
            let (client, server) = (connect().unwrap(), server.join().unwrap());
            assert_eq!((server.id.remote_ece(), client.id.remote_ece()), (carried(offer), carried(answer)));
        });
    }
}

#[test]
fn the_labs_kernel_needs_no_fork_safety() {
    devices();
    if in_lab() {
        ForkSafety::enable().unwrap();
        assert_eq!(ForkSafety::current(), ForkSafety::UNNEEDED);
    }
}
