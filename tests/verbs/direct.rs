//! Asking for the direct path, on devices that have it and on those that do not.

use rdma_verbs::{Access, Cq, ErrorKind, Features, FlowTag, MwType, Qp, Timestamp, Vlan, WallClock};

use crate::support::pair::{buf, bytes, fails, next};
use crate::support::{devices, in_lab, on_model};

const REFUSAL: &str = "without CqBuilder::direct";

#[test]
fn the_same_program_runs_on_every_device_and_can_ask_which_path_it_got() {
    for device in devices() {
        let listener = rdma_verbs::CmId::listening(device.fresh_address()).unwrap();
        let (context, pd) = listener.context().map(|context| (context.clone(), context.alloc_pd().unwrap())).unwrap();
        let (mut sent, mut received) =
            (context.cq(64).direct().build().unwrap(), context.cq(64).direct().build().unwrap());
        if in_lab() || on_model() {
            assert_eq!(sent.is_direct(), on_model());
        }
        assert!(!context.cq(1).build().unwrap().is_direct());
        let [mut client, mut server] = [(); 2].map(|()| pd.qp().build(&sent, &received).unwrap());
        server.recv(buf(&pd, &[0; 16]), 0).unwrap();
        let _ids = device.link(&client, &server);
        client.send(buf(&pd, b"either way"), 7).unwrap();
        assert_eq!((next(&mut sent).token(), bytes(&next(&mut received))), (7, b"either way".to_vec()));
    }
}

#[test]
fn what_the_direct_path_does_not_serve_is_refused_by_name_on_every_device() {
    for device in devices() {
        let (context, unsupported) = (device.open(), ErrorKind::Unsupported);
        let (pd, builder) = (context.alloc_pd().unwrap(), context.cq(256).direct());
        let (mut direct, plain) = (builder.build().unwrap(), context.cq(256).build().unwrap());

        fails(builder.build_raw(), unsupported, &["raw queues", REFUSAL]);
        fails(builder.build_extended::<WallClock>(), unsupported, &["WallClock", REFUSAL]);
        fails(builder.build_extended::<(Timestamp, Vlan)>(), unsupported, &["Vlan", REFUSAL]);
        fails(builder.build_extended::<FlowTag>(), unsupported, &["FlowTag", REFUSAL]);
        fails(direct.resize(512), unsupported, &["Cq::resize", REFUSAL]);

        let pairs: [[&Cq; 2]; 3] = [[&direct, &direct], [&direct, &plain], [&plain, &direct]];
        for [send, recv] in pairs {
            fails(pd.qp().datagram().build(send, recv), unsupported, &["datagram (UD)", REFUSAL]);
            fails(pd.qp().xrc_send().build(send, recv), unsupported, &["XRC", REFUSAL]);
            fails(pd.qp().raw_packet().build(send, recv), unsupported, &["raw packet", REFUSAL]);
            if device.has(Features::SRQ) {
                let srq = pd.srq(4).build().unwrap();
                fails(pd.qp().srq(&srq).build(send, recv), unsupported, &["shared receive queues", REFUSAL]);
            }
            if device.has(Features::WINDOWS_TYPE_2) {
                let (mut qp, window) = (pd.qp().build(send, recv).unwrap(), pd.alloc_mw(MwType::Two).unwrap());
                let refused = qp.lend(window, buf(&pd, b"mine"), Access::REMOTE_WRITE, 0);
                assert_eq!(&*fails(refused, unsupported, &["memory windows", REFUSAL]).value.1, b"mine");
            }
        }
        if device.has(Features::XRC) {
            let domain = context.xrc_domain().unwrap();
            fails(pd.srq(4).build_xrc(&domain, &direct), unsupported, &["shared receive queues", REFUSAL]);
        }

        let raw_cq = context.cq(64).build_raw().unwrap();
        let made_in_c = pd.qp().build_raw(&raw_cq, &raw_cq).unwrap();
        let raw = std::ptr::NonNull::new(made_in_c.as_raw()).unwrap();
        // SAFETY: the call is refused before it uses the queue pair or the completion queues.
        fails(unsafe { <Qp>::from_raw(&pd, raw, &direct, &direct) }, unsupported, &["C code", REFUSAL]);
    }
}
