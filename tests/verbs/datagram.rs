//! Datagram queue pairs, by hand and in the UDP port space.

use rdma_verbs::*;

use crate::support::TestDevice;
use crate::support::pair::*;
use crate::support::path::OnPath;

fn datagram_node(device: &TestDevice) -> Node<Datagram> {
    node(&device.open(), |qp| qp.datagram().max_recv_sge(2))
}

fn towards(from: &QpControl<Datagram>, to: &QpControl<Datagram>, qkey: u32) -> Destination {
    let ah = from.pd().create_ah(&from.path_to(&to.endpoint().unwrap()).unwrap()).unwrap();
    from.destination(&ah, to.number(), qkey).unwrap()
}

#[test]
fn the_routing_header_stays_out_of_the_payload_and_leads_back() {
    for device in devices_with(Features::UNRELIABLE) {
        let (mut a, mut b) = (datagram_node(&device), datagram_node(&device));
        b.qp.recv([b.buf(&[0; 2]), b.buf(&[0; 3])], 0).unwrap();
        let to_b = towards(&a.qp, &b.qp, b.qp.qkey());
        a.qp.post(Request::send_to(a.buf(b"hello"), &to_b).immediate(0x0102_0304)).unwrap();
        drop(to_b);
        let datagram = b.done();
        assert_eq!((datagram.received(), bytes(&datagram)), (5, b"hello".to_vec()));
        assert_eq!((datagram.immediate(), datagram.source().unwrap().qp_num), (Some(0x0102_0304), a.qp.number()));
        if let std::net::IpAddr::V4(ip) = a.qp.endpoint().unwrap().gid.unwrap().ip() {
            assert_eq!(datagram.grh().unwrap()[32..36], ip.octets());
        }
        fails(a.qp.path_back(&next(&mut a.cq)), ErrorKind::InvalidInput, &["not that of a datagram"]);

        let ah = b.pd.create_ah(&b.qp.path_back(&datagram).unwrap()).unwrap();
        let to_a = b.qp.destination(&ah, datagram.source().unwrap().qp_num, a.qp.qkey()).unwrap();
        a.qp.recv(a.buf(&[0; 64]), 0).unwrap();
        b.qp.send_to(b"reply", &to_a, 0).unwrap();
        assert_eq!(bytes(&a.done()), b"reply");
    }
}

#[test]
fn a_datagram_may_fill_the_mtu_and_no_more() {
    for device in devices_with(Features::UNRELIABLE) {
        let (mut a, mut b) = (datagram_node(&device), datagram_node(&device));
        let (mtu, to_b) = (device.open().port(1).unwrap().mtu.bytes(), towards(&a.qp, &b.qp, b.qp.qkey()));
        let words = [&format!("{} bytes", mtu + 1)[..], &format!("is {mtu}"), "MTU"];
        let refused = fails(a.qp.send_to(a.buf(&vec![0; mtu + 1]), &to_b, 0), ErrorKind::MessageTooLarge, &words);
        assert_eq!(refused.value.count(), 1);
        for len in [mtu, 1, 0] {
            b.qp.recv(b.buf(&vec![0; mtu]), 0).unwrap();
            a.qp.send_to(a.buf(&pattern(len, 1)), &to_b, 0).unwrap();
            assert_eq!(bytes(&b.done()), pattern(len, 1));
        }
    }
}

#[test]
fn a_datagram_longer_than_the_receive_is_not_delivered_and_touches_nothing_beyond() {
    for device in devices_with(Features::UNRELIABLE) {
        let (mut a, mut b) = (datagram_node(&device), datagram_node(&device));
        let (small, neighbour) = b.buf(&[7; 64]).split_at(8).unwrap();
        let to_b = towards(&a.qp, &b.qp, b.qp.qkey());
        b.qp.recv(small, 0).unwrap();
        a.qp.send_to(&[1; 9], &to_b, 0).unwrap();
        a.qp.send_to(b"fits", &to_b, 0).unwrap();
        // A device may drop the first or fail the receive.
        let done = b.next();
        assert_eq!(bytes(&done), if done.status().is_ok() { &b"fits"[..] } else { b"" });
        assert_eq!(*neighbour, [7; 56]);
    }
}

#[test]
fn a_datagram_with_another_key_is_dropped() {
    for device in devices_with(Features::UNRELIABLE) {
        let (mut a, mut b) = (datagram_node(&device), node(&device.open(), |qp| qp.datagram().qkey(77)));
        let (wrong, right) = (towards(&a.qp, &b.qp, 78), towards(&a.qp, &b.qp, 77));
        b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
        let pushed = a.qp.batch(|batch| {
            batch.push(Request::send_to(b"wrong", &wrong))?;
            batch.push(Request::send_to(b"right", &right))
        });
        pushed.unwrap();
        assert_eq!(bytes(&b.done()), b"right");
        fails(b.qp.send_to(b"x", &right, 0), ErrorKind::InvalidInput, &["another queue"]);
    }
}

#[test]
fn datagrams_arrive_through_a_shared_receive_queue_and_an_extended_completion_queue() {
    for device in devices_with(Features::UNRELIABLE | Features::SRQ) {
        let (mut a, context) = (datagram_node(&device), device.open());
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(64).build_extended::<()>().unwrap());
        let mut srq = pd.srq(2).datagram().build().unwrap();
        fails(pd.qp().srq(&srq).build(&cq, &cq), ErrorKind::InvalidInput, &["SrqBuilder::datagram"]);
        let b = pd.qp().datagram().srq(&srq).build(&cq, &cq).unwrap();
        let to_b = towards(&a.qp, &b, b.qkey());
        for n in 0..5 {
            srq.recv(buf(&pd, &[0; 4]), 0).unwrap();
            a.qp.post(Request::send_to(&[n; 4], &to_b).immediate(0x0102_0304)).unwrap();
            let datagram = next(&mut cq);
            assert_eq!((bytes(&datagram), datagram.immediate()), (vec![n; 4], Some(0x0102_0304)));
            assert_eq!(datagram.source().unwrap().qp_num, a.qp.number());
        }
    }
}

#[test]
fn the_udp_port_space_finds_a_service_or_says_why_not() {
    for device in devices_with(Features::UNRELIABLE) {
        let (mut client, mut server) = (datagram_node(&device), datagram_node(&device));
        let (address, listener) = (device.fresh_address(), CmId::new(PortSpace::UDP).unwrap());
        listener.bind(address).unwrap();
        let ask = || {
            let id = CmId::new(PortSpace::UDP)?;
            id.resolve(address, PATIENCE)?;
            id.connect(&client.qp, b"who", PATIENCE)
        };
        fails(ask(), ErrorKind::ConnectionRefused, &["nobody listens"]);
        listener.listen(4).unwrap();
        let answer = std::thread::scope(|scope| {
            scope.spawn(|| {
                listener.next_request(PATIENCE).unwrap().reject(b"no").unwrap();
                let request = listener.next_request(PATIENCE).unwrap();
                assert!(request.private_data().starts_with(b"who"));
                request.accept(&server.qp, b"me", PATIENCE).unwrap();
            });
            assert!(fails(ask(), ErrorKind::Rejected, &["rejected the connection"]).private_data().starts_with(b"no"));
            ask().unwrap()
        });
        assert!(answer.private_data.starts_with(b"me"));
        let peer = answer.datagram_peer.unwrap();
        let to = client.qp.destination(&client.pd.create_ah(&peer.path).unwrap(), peer.qp_num, peer.qkey).unwrap();
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        client.qp.send_to(b"found", &to, 0).unwrap();
        assert_eq!(bytes(&server.done()), b"found");
    }
}
