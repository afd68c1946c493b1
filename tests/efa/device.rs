//! What an EFA device says of itself, and what it refuses.

use rdma_verbs::*;

use crate::support::model::{on_efa, order};
use crate::support::pair::{bytes, fails};
use crate::support::path::OnPath;
use crate::{open, pair, scalable};

#[test]
fn it_claims_only_what_it_has() {
    on_efa(|| {
        let context = open(0);
        let (can, port) = (context.capabilities(), context.port(1).unwrap());
        assert!(can.has(Features::SCALABLE | Features::SCALABLE_READ | Features::UNRELIABLE | Features::IMMEDIATES));
        assert!(!can.features.intersects(Features::RELIABLE | Features::CONNECT_BY_HAND | Features::ATOMICS));
        assert_eq!((can.protocol, can.max_message, can.max_one_sided), (Protocol::EFA, 8928, 1 << 30));
        assert_eq!((port.link_layer, port.needs_gid), (LinkLayer::EFA, true));
        let node = scalable(0, |builder| builder.rnr_retries(3));
        assert_eq!((node.qp.max_inline(), node.pd.max_inline().unwrap()), (32, 32));
        assert_eq!(node.qp.query().unwrap().state, QpState::READY_TO_SEND);
    });
}

#[test]
fn another_device_has_no_srd() {
    let context = Context::open("mlx5_0").unwrap();
    let (pd, cq) = (context.alloc_pd().unwrap(), context.cq(64).build().unwrap());
    fails(pd.qp().scalable().build(&cq, &cq), ErrorKind::Unsupported, &["mlx5_0", "SRD", "Features::SCALABLE"]);
    assert_eq!(context.capabilities().max_one_sided, context.capabilities().max_message);
}

#[test]
fn connections_say_at_once_what_to_use() {
    on_efa(|| {
        let words = ["efa_0", "neither RC nor rdma_cm", "QpBuilder::scalable"];
        fails(CmId::new(PortSpace::TCP), ErrorKind::NoDevice, &words);
        fails(Connection::connect("127.0.3.2:7000"), ErrorKind::NoDevice, &words);
        fails(Listener::bind("127.0.3.1:0"), ErrorKind::NoDevice, &words);
        let mut node = scalable(0, |builder| builder);
        fails(node.pd.qp().build(&node.cq, &node.cq), ErrorKind::Unsupported, &["(RC)", "QpBuilder::scalable"]);
        fails(node.qp.reset(), ErrorKind::Unsupported, &["efa_0", "make a new one"]);
    });
}

#[test]
fn the_oldest_devices_still_send() {
    on_efa(|| {
        for what in ["read", "write", "rnr_retry", "notifications"] {
            order(&format!("set efa_0 lacks {what}"));
        }
        let context = open(0);
        fails(context.cq(64).build(), ErrorKind::Unsupported, &["no completion events", "no_channel"]);
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(64).no_channel().build().unwrap());
        let mut qp = pd.qp().scalable().build(&cq, &cq).unwrap();
        let itself = qp.destination_of(&qp.endpoint().unwrap()).unwrap();
        let (buf, remote) = (|| pd.alloc(8).unwrap().into_buf().unwrap(), RemoteSlice::new(8, 8, 1).unwrap());
        fails(qp.post(Request::read(buf(), remote).to(&itself)), ErrorKind::Unsupported, &["SCALABLE_READ"]);
        fails(qp.post(Request::write(buf(), remote).to(&itself)), ErrorKind::Unsupported, &["SCALABLE_WRITE"]);
        qp.recv(buf(), 0).unwrap();
        qp.send_to(b"old", &itself, 1).unwrap();
        crate::eventually("the message", || cq.poll().unwrap().any(|done| bytes(&done) == b"old"));
    });
}

#[test]
fn a_request_that_srd_cannot_carry_is_refused_with_its_buffer() {
    on_efa(|| {
        let [mut a, b] = crate::pair_with(|builder| builder.max_send_sge(2));
        let target = b.shared(&[0; 16], Access::REMOTE_READ);
        let (pd, remote) = (a.pd.clone(), target.remote());
        let buf = |len| crate::support::pair::buf(&pd, &vec![7; len]);
        let (qp, to) = (&mut a.node.qp, &a.peer);
        let long = fails(qp.send_to(buf(8929), to, 0), ErrorKind::MessageTooLarge, &["8929", "8928", "WRITE"]);
        assert_eq!(long.value.iter().count(), 1);
        fails(qp.batch(|batch| batch.push(Request::send_to(buf(8929), to))), ErrorKind::MessageTooLarge, &["8929"]);
        fails(qp.send_to([buf(8928), buf(1)], to, 0), ErrorKind::MessageTooLarge, &["8929"]);
        fails(qp.send_to(&[0; 33], to, 0), ErrorKind::InlineTooLarge, &["33"]);
        fails(qp.post(Request::send_to(buf(1), to).fence()), ErrorKind::Unsupported, &["fenced"]);
        fails(qp.post(Request::send_to(buf(1), to).solicited()), ErrorKind::Unsupported, &["solicited"]);
        fails(qp.post(Request::read([buf(1), buf(1)], remote).to(to)), ErrorKind::TooManySegments, &["max_sge_rd"]);
        fails(qp.post(Request::read(buf(17), remote).to(to)), ErrorKind::OutOfBounds, &["17"]);
        fails(qp.post(Request::read(buf(1), remote).to(&b.peer)), ErrorKind::InvalidInput, &["another queue"]);
        if crate::has_write(&mut a) {
            let (qp, to) = (&mut a.node.qp, &a.peer);
            fails(qp.post(Request::write(b"x", remote).to(to)), ErrorKind::Unsupported, &["inline"]);
            fails(qp.post(Request::write([buf(1), buf(1)], remote).to(to)), ErrorKind::Unsupported, &["segments"]);
        }
        assert_eq!(a.qp.in_flight(), 0);
    });
}

/// No event would tell of the overflow, so its requests would never complete.
#[test]
fn a_completion_queue_that_could_overflow_is_refused() {
    on_efa(|| {
        fails(open(0).test_cq(4).overcommit().build(), ErrorKind::Unsupported, &["efa_0", "CqBuilder::overcommit"]);
    });
}

#[test]
fn a_wrong_endpoint_is_refused() {
    on_efa(|| {
        let [a, b] = pair();
        let gid = b.qp.endpoint().unwrap().gid;
        let to = |qp_num, gid| a.qp.destination_of(&Endpoint::new(qp_num, 1, 0, gid));
        fails(to(0x1_0000, gid), ErrorKind::InvalidInput, &["65536"]);
        fails(to(1, None), ErrorKind::InvalidInput, &["no gid"]);
        fails(to(1, Some(Gid([9; 16]))), ErrorKind::Unreachable, &["efa_0 refuses"]);
    });
}
