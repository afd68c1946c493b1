//! Connecting without rdma_cm, and changing a queue pair afterwards.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;

fn expect_delivery<T: Carries<op::Send>>(from: &mut Node<T>, to: &mut Node<T>, data: &[u8]) {
    to.qp.recv(to.buf(&vec![0; data.len()]), 0).unwrap();
    from.qp.send(from.buf(data), 0).unwrap();
    assert!(bytes(&to.done()) == data);
    from.succeeds();
}

#[test]
fn the_lower_mtu_and_read_depth_are_used() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let deepest = device.open().capabilities().max_read_depth;
        let mut a = node(&device.open(), |qp| qp.read_depth(8));
        let mut b = node(&device.open(), |qp| qp.read_depth(deepest).mtu(Mtu::B512));
        by_hand(&a.qp, &b.qp);
        for (end, peer) in [(&a, &b), (&b, &a)] {
            let info = end.qp.query().unwrap();
            assert_eq!((info.state, info.peer_qp_num), (QpState::READY_TO_SEND, peer.qp.number()));
            assert_eq!((info.mtu, info.read_depth, info.peer_read_depth), (Mtu::B512, 8, 8));
        }
        expect_delivery(&mut a, &mut b, &pattern(5000, 1));
        expect_delivery(&mut b, &mut a, b"back");
    }
}

#[test]
fn every_routable_gid_and_every_mtu_carries_a_message() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let context = device.open();
        for entry in context.gids(1).unwrap().into_iter().filter(GidEntry::is_routable) {
            for mtu in [Mtu::B256, Mtu::B512, Mtu::B1024, Mtu::B2048, Mtu::B4096] {
                let [mut a, mut b] = [(); 2].map(|()| node(&context, |qp| qp.gid_index(entry.index as u8).mtu(mtu)));
                by_hand(&a.qp, &b.qp);
                let info = a.qp.query().unwrap();
                assert_eq!((info.path.gid, info.mtu), (Some(entry.gid), mtu.min(context.port(1).unwrap().mtu)));
                expect_delivery(&mut a, &mut b, &pattern(2 * mtu.bytes() + 1, 6));
            }
        }
    }
}

#[test]
fn the_builders_settings_reach_the_device_and_can_be_modified() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let [a, b] = [(); 2].map(|()| {
            node(&device.open(), |qp| {
                let qp = qp.ack_timeout(Duration::from_millis(60)).retries(3).rnr_retries(2);
                qp.rnr_delay(Duration::from_micros(100)).traffic_class(0x20).access(Access::REMOTE_READ)
            })
        });
        assert_eq!(a.qp.query().unwrap().state, QpState::INIT);
        by_hand(&a.qp, &b.qp);
        let info = a.qp.query().unwrap();
        assert_eq!((info.ack_timeout, info.retries), (Duration::from_nanos(4096 << 14), 3));
        assert_eq!((info.rnr_delay, info.rnr_retries), (Duration::from_micros(120), 2));
        // The traffic class is part of the routing header, which InfiniBand leaves out within a subnet.
        let routed = a.pd.context().port(1).unwrap().needs_gid;
        assert_eq!((info.access, info.path.traffic_class), (Access::REMOTE_READ, if routed { 0x20 } else { 0 }));
        a.qp.modify(&QpAttr::new().rnr_delay(Duration::from_micros(10)).access(Access::REMOTE_WRITE)).unwrap();
        let info = a.qp.query().unwrap();
        assert_eq!((info.rnr_delay, info.access), (Duration::from_micros(10), Access::REMOTE_WRITE));
    }
}

#[test]
fn a_refused_transition_names_the_attribute() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let [mut a, mut b] = [(); 2].map(|()| node(&device.open(), |qp| qp));
        let (peer, to) = (b.qp.endpoint().unwrap(), |state| QpAttr::new().state(state));
        let refused = |changes: QpAttr, words: &[&str]| fails(a.qp.modify(&changes), ErrorKind::InvalidInput, words);
        refused(to(QpState::READY_TO_SEND), &["from INIT to READY_TO_SEND"]);
        refused(to(QpState::RESET), &["Qp::reset"]);
        let most = to(QpState::READY_TO_RECEIVE).path(a.qp.path_to(&peer).unwrap()).mtu(Mtu::B1024).recv_psn(0);
        let most = most.peer_read_depth(1).rnr_delay(Duration::ZERO);
        refused(most, &["needs peer_qp_num (IBV_QP_DEST_QPN)"]);
        refused(most.peer_qp_num(2).retries(1), &["does not take retries"]);
        refused(most.peer_qp_num(1 << 24), &["peer_qp_num", "16777216", "16777215"]);
        refused(most.peer_qp_num(2).peer_read_depth(255), &["peer_read_depth", "255"]);
        if a.pd.context().port(1).unwrap().needs_gid {
            fails(a.qp.connect(&Endpoint::new(2, 0, 0, None)), ErrorKind::InvalidInput, &["no gid"]);
        }
        by_hand(&a.qp, &b.qp);
        fails(a.qp.connect(&peer), ErrorKind::InvalidInput, &["from READY_TO_SEND", "Qp::reset"]);
        expect_delivery(&mut a, &mut b, b"unharmed");
    }
}

#[test]
fn a_peer_that_does_not_answer_is_unreachable() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let [mut a, silent] = [(); 2].map(|()| node(&device.open(), |qp| qp.ack_timeout(Duration::from_millis(5))));
        a.qp.connect(&silent.qp.endpoint().unwrap()).unwrap();
        a.qp.post(Request::send(a.buf(b"first")).signalled(false)).unwrap();
        a.qp.send(a.buf(b"second"), 0).unwrap();
        let both = a.next();
        fails(both.status(), ErrorKind::Unreachable, &["did not answer", "ack_timeout"]);
        assert_eq!((both.requests(), bytes(&both)), (2, b"firstsecond".to_vec()));
        fails(a.qp.failure().map_or(Ok(()), Err), ErrorKind::Unreachable, &["the peer did not answer"]);
    }
}

#[test]
fn a_reset_queue_pair_returns_its_buffers_and_connects_anew() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let mut a = node(&device.open(), |qp| qp);
        let (number, kept, mut psns) = (a.qp.number(), a.sink(4), std::collections::HashSet::new());
        for round in 0..3 {
            assert!(
                psns.insert(a.qp.endpoint().unwrap().psn),
                "late packets of the last connection would fit this one"
            );
            let mut b = node(&device.open(), |qp| qp);
            by_hand(&a.qp, &b.qp);
            a.qp.recv(kept.span(..).unwrap(), 0).unwrap();
            b.qp.send(&[round; 4], 0).unwrap();
            b.succeeds();
            assert_eq!((a.done().received(), contents(&kept)), (4, vec![round; 4]));
            expect_delivery(&mut a, &mut b, b"out");

            a.qp.recv(a.buf(b"unused"), 1).unwrap();
            a.qp.send(a.buf(b"finds no receive"), 2).unwrap();
            a.qp.reset().unwrap();
            let mut back = [a.next(), a.next()].map(|done| (done.token(), done.code(), done.into_bufs().count()));
            back.sort();
            assert_eq!(back, [(1, Status::FLUSHED, 1), (2, Status::FLUSHED, 1)]);
            assert_eq!((a.qp.number(), a.qp.query().unwrap().state), (number, QpState::INIT));
            fails(a.qp.send(b"x", 0), ErrorKind::NotConnected, &["not connected yet"]);
        }
    }
}

#[test]
fn a_draining_queue_pair_holds_sends_back_until_it_resumes() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let [mut a, mut b] = [(); 2].map(|()| node(&device.open(), |qp| qp));
        by_hand(&a.qp, &b.qp);
        let events = a.pd.context().events().unwrap();
        let drained = a.qp.modify(&QpAttr::new().state(QpState::DRAINING).notify_when_drained());
        if drained.is_err() && device.has(Features::OFFLOAD) {
            fails(drained, ErrorKind::Unsupported, &[&device.name, "QpState::DRAINING"]);
            expect_delivery(&mut a, &mut b, b"as before");
            continue;
        }
        drained.unwrap();
        assert_eq!(event(&events, DeviceEventKind::SEND_QUEUE_DRAINED).subject, Subject::Qp(a.qp.number()));
        assert_eq!(a.qp.query().unwrap().state, QpState::DRAINING);
        b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
        a.qp.send(b"held", 0).unwrap();
        assert!(b.cq.wait(Duration::from_millis(20)).unwrap().is_empty());
        a.qp.modify(&QpAttr::new().state(QpState::READY_TO_SEND)).unwrap();
        // rxe looks at the queue again only with the next post.
        b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
        a.qp.send(b"next", 0).unwrap();
        assert_eq!([bytes(&b.done()), bytes(&b.done())], [b"held", b"next"]);
    }
}

#[test]
fn an_unreliable_connection_sends_and_writes() {
    for device in devices_with(Features::UNRELIABLE) {
        let [mut a, mut b] = [(); 2].map(|()| node(&device.open(), |qp| qp.unreliable()));
        fails(a.qp.send(b"early", 0), ErrorKind::NotConnected, &["not connected yet"]);
        by_hand(&a.qp, &b.qp);
        expect_delivery(&mut a, &mut b, &pattern(10_000, 4));
        let target = b.sink(5);
        b.qp.recv((), 0).unwrap();
        a.qp.post(Request::write(b"hello", target.remote()).immediate(3)).unwrap();
        assert_eq!((b.done().immediate(), contents(&target)), (Some(3), b"hello".to_vec()));
    }
}
