//! Addresses, names, links and multicast. The tests that change the network run only in the guest.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use rdma_verbs::*;

use crate::setup::on_a_cable;
use crate::support::guest::{Change, sh};
use crate::support::pair::*;
use crate::support::resources::assert_restored;
use crate::support::{TestDevice, devices, fresh_port, in_lab};

fn lab_devices() -> impl Iterator<Item = TestDevice> {
    devices().into_iter().filter(|_| in_lab())
}

fn cable_ends(settings: impl Fn(QpBuilder) -> QpBuilder) -> [Node; 2] {
    let ends = ["rxe_a", "rxe_b"].map(|name| node(&Context::open(name).unwrap(), &settings));
    by_hand(&ends[0].qp, &ends[1].qp);
    ends
}

#[test]
fn an_address_added_after_opening_appears_in_the_next_query() {
    on_a_cable(|| {
        let context = Context::open("rxe_a").unwrap();
        let (events, added) = (context.events().unwrap(), Gid::from(IpAddr::from([203, 0, 113, 77])));
        let has_it = || context.gids(1).unwrap().iter().any(|entry| entry.gid == added);
        assert!(!has_it());
        sh("ip addr add 203.0.113.77/24 dev cable_a");
        assert_eq!(event(&events, DeviceEventKind::GID_CHANGED).subject, Subject::Port(1));
        eventually("the address has a GID", has_it);
    });
}

#[test]
fn a_link_that_goes_down_and_up_raises_port_events() {
    on_a_cable(|| {
        let context = Context::open("rxe_a").unwrap();
        let events = context.events().unwrap();
        for (change, kind, state) in [
            ("down", DeviceEventKind::PORT_ERROR, PortState::DOWN),
            ("up", DeviceEventKind::PORT_ACTIVE, PortState::ACTIVE),
        ] {
            sh(&format!("ip link set cable_a {change}"));
            assert!(readable(&events, PATIENCE));
            assert_eq!(event(&events, kind).subject, Subject::Port(1));
            eventually("the port shows it", || context.port(1).unwrap().state == state);
        }
    });
}

#[test]
fn ports_with_mtus_of_4096_and_1024_both_use_1024() {
    on_a_cable(|| {
        let [mut wide, mut narrow] = cable_ends(|qp| qp);
        assert_both_use_the_lower_mtu(&mut wide, &mut narrow);
    });
}

#[test]
fn a_roce_link_that_loses_every_packet_fails_after_the_retries() {
    on_a_cable(|| {
        let [mut a, _b] = cable_ends(|qp| qp.ack_timeout(Duration::from_millis(30)));
        sh("tc qdisc add dev cable_a root netem loss 100%");
        a.qp.recv(a.buf(b"in"), 0).unwrap();
        (1..4).for_each(|token| a.qp.send(a.buf(b"out"), token).unwrap());
        let mut back = [(); 4].map(|()| a.next());
        back.sort_by_key(Completion::token);
        fails(back[1].status(), ErrorKind::Unreachable, &["did not answer", "link is down"]);
        for (token, done) in (0..).zip(back) {
            assert_eq!((done.token(), done.status().is_err(), done.into_bufs().count()), (token, true, 1));
        }
    });
}

#[test]
fn an_iwarp_link_that_loses_every_packet_fails_when_tcp_gives_up() {
    for device in lab_devices().filter(|device| device.open().capabilities().protocol == Protocol::IWARP) {
        let (mut client, server) = device.pair();
        let (source, sink) = (server.shared(b"far", Access::REMOTE_READ), client.sink(3));
        let _dead = Change::new(
            "echo 2 > /proc/sys/net/ipv4/tcp_retries2; tc qdisc add dev lo root netem loss 100%",
            "echo 15 > /proc/sys/net/ipv4/tcp_retries2; tc qdisc del dev lo root",
        );
        client.qp.recv(client.buf(b"in"), 0).unwrap();
        client.qp.read(sink.span(..).unwrap(), source.remote(), 1).unwrap();
        let mut back =
            [client.next(), client.next()].map(|done| (done.token(), done.status().is_err(), done.into_bufs().count()));
        back.sort();
        assert_eq!(back, [(0, true, 1), (1, true, 0)]);
        client.id.wait_disconnected(PATIENCE).unwrap();
    }
}

#[test]
fn connecting_over_an_iwarp_link_that_loses_every_packet_keeps_its_timeout() {
    for device in lab_devices().filter(|device| device.open().capabilities().protocol == Protocol::IWARP) {
        assert_restored(|| {
            let mut client = End::new(CmId::resolved(device.fresh_address(), PATIENCE).unwrap(), |qp| qp);
            let _dead = Change::new("tc qdisc add dev lo root netem loss 100%", "tc qdisc del dev lo root");
            client.qp.recv(client.buf(b"in"), 4).unwrap();
            let timeout = Duration::from_millis(200);
            fails(client.id.connect(&client.qp, b"hello", timeout), ErrorKind::TimedOut, &["200ms"]);
            assert_eq!(client.next().into_bufs().count(), 1);
            fails(client.id.migrate(None), ErrorKind::Disconnected, &["timed out"]);
            let dropping = std::thread::spawn(|| drop(client));
            eventually("all is dropped while the link is dead", || dropping.is_finished());
        });
    }
}

#[test]
fn an_address_on_an_interface_without_a_device_is_no_device() {
    if in_lab() {
        let _plain = Change::new(
            "ip link add plain0 up type dummy; ip addr add 203.0.113.9/24 dev plain0",
            "ip link delete plain0",
        );
        let address = SocketAddr::from(([203, 0, 113, 9], fresh_port()));
        let words = [&address.to_string()[..], "no RDMA device", "rdma link"];
        fails(CmId::resolved(address, PATIENCE), ErrorKind::NoDevice, &words);
        fails(CmId::listening(address), ErrorKind::NoDevice, &words);
    }
}

#[test]
fn a_host_name_leads_to_its_device() {
    for device in lab_devices() {
        let _named = Change::new(
            &format!("echo {} peer.test > /run/hosts; mount --bind /run/hosts /etc/hosts", device.ip),
            "umount /etc/hosts",
        );
        let port = fresh_port();
        let listener = CmId::listening(("peer.test", port)).unwrap();
        let id = CmId::resolved(format!("peer.test:{port}"), PATIENCE).unwrap();
        assert_eq!((id.peer_addr(), id.context().unwrap().name()), (listener.local_addr(), &device.name[..]));
        let found = AddrInfo::to_connect("peer.test", &port.to_string(), PortSpace::TCP).unwrap();
        assert_eq!(found[0].destination, Some(SocketAddr::new(device.ip, port)));
    }
}

#[test]
fn a_listener_on_every_address_takes_ipv4_unless_told_not_to() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        for only_v6 in [false, true] {
            let (listener, port) = (CmId::new(PortSpace::TCP).unwrap(), fresh_port());
            listener.set_only_v6(only_v6).unwrap();
            listener.bind((Ipv6Addr::UNSPECIFIED, port)).and_then(|()| listener.listen(1)).unwrap();
            let client = End::new(CmId::resolved((device.ip, port), PATIENCE).unwrap(), |qp| qp);
            if only_v6 {
                // Something listens on the port, so the kernel rejects the peer as a program would.
                fails(client.id.connect(&client.qp, &[], PATIENCE), ErrorKind::Rejected, &[]);
            } else {
                client.id.start_connect(&client.qp, &[]).unwrap();
                assert_eq!(listener.next_request(PATIENCE).unwrap().context().unwrap().name(), device.name);
            }
        }
    }
}

#[test]
fn members_of_a_multicast_group_get_its_datagrams_until_they_leave() {
    on_a_cable(|| {
        let group = IpAddr::from([233, 252, 0, 1]);
        let join = |host: u8, membership| {
            let id = CmId::new(PortSpace::UDP).unwrap();
            id.bind(SocketAddr::from(([203, 0, 113, host], 0))).unwrap();
            let mut end = node(&id.context().unwrap(), |qp| qp.datagram());
            (0..3).for_each(|token| end.qp.recv(end.buf(&[0; 8]), token).unwrap());
            (id.join(&end.qp, group, membership, PATIENCE).unwrap(), end, id)
        };
        let ((_, mut stays, _id), (_, mut leaves, id)) = (join(2, Membership::Full), join(2, Membership::Full));
        let (peer, mut sender, _id) = join(1, Membership::SendOnly);
        let to = sender.qp.destination(&sender.pd.create_ah(&peer.path).unwrap(), peer.qp_num, peer.qkey).unwrap();
        sender.qp.send_to(b"to all", &to, 0).unwrap();
        assert_eq!([bytes(&stays.done()), bytes(&leaves.done())], [b"to all"; 2]);

        fails(id.join(&leaves.qp, group, Membership::Full, PATIENCE), ErrorKind::InvalidInput, &["not yet joined"]);
        id.leave(group).unwrap();
        fails(id.leave(group), ErrorKind::InvalidInput, &["has not joined"]);
        sender.qp.send_to(b"to one", &to, 0).unwrap();
        assert_eq!(bytes(&stays.done()), b"to one");
        assert!(leaves.cq.poll().unwrap().is_empty());

        id.start_join(&leaves.qp, group, Membership::Full).unwrap();
        let CmEventKind::Joined(joined) = id.channel().wait(PATIENCE).unwrap().unwrap().kind else { panic!() };
        let (gid, lid) = (joined.path.gid.unwrap(), joined.path.lid);
        stays.qp.detach_multicast(gid, lid).unwrap();
        fails(stays.qp.detach_multicast(gid, lid), ErrorKind::InvalidInput, &["not in the group"]);
        sender.qp.send_to(b"swapped", &to, 0).unwrap();
        assert_eq!(bytes(&leaves.done()), b"swapped");
        assert!(stays.cq.poll().unwrap().is_empty());
        stays.qp.attach_multicast(gid, lid).unwrap();

        let unicast = Gid::from(IpAddr::from([203, 0, 113, 1]));
        fails(leaves.qp.attach_multicast(unicast, 0), ErrorKind::InvalidInput, &["not a multicast address"]);
        drop(stays.qp);
        assert_eq!(next(&mut stays.cq).code(), Status::FLUSHED, "a member can be destroyed");
    });
}

#[test]
fn on_iwarp_a_local_port_that_tcp_holds_is_passed_over() {
    const RANGE: &str = "/proc/sys/net/ipv4/ip_local_port_range";
    for device in lab_devices().filter(|device| device.open().capabilities().protocol == Protocol::IWARP) {
        let peer = device.fresh_address();
        let usual = std::fs::read_to_string(RANGE).unwrap();
        let _narrow = Change::new(&format!("echo 61000 61015 > {RANGE}"), &format!("echo {} > {RANGE}", usual.trim()));
        let _held: Vec<_> = (61000..61004).map(|port| TcpListener::bind((peer.ip(), port)).unwrap()).collect();
        for _ in 0..30 {
            let port = CmId::resolved(peer, PATIENCE).unwrap().local_addr().unwrap().port();
            assert!((61004..=61015).contains(&port), "it took the port {port}");
        }
    }
}
