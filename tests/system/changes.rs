//! Networks that change under a connection, and ends that differ.

use std::net::{IpAddr, SocketAddr};

use rdma_verbs::*;

use crate::setup::on_a_cable;
use crate::support::fresh_port;
use crate::support::guest::{Change, introduce_cable_ends, sh};
use crate::support::pair::*;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[track_caller]
fn assert_carries<I>(from: &mut End<Reliable, I>, to: &mut End<Reliable, I>, len: usize) {
    let data = pattern(len, 3);
    to.qp.recv(to.buf(&vec![0; len]), 0).unwrap();
    from.qp.send(from.buf(&data), 0).unwrap();
    from.succeeds();
    assert!(bytes(&to.done()) == data);
}

/// Has this machine reach each end of the cable from the other, and not within one device.
fn across_the_cable() -> Change {
    introduce_cable_ends();
    Change::new(
        "ip rule add pref 100 lookup local; ip rule del pref 0
        ip route add 203.0.113.2 dev cable_a src 203.0.113.1 table 9
        ip route add 203.0.113.1 dev cable_b src 203.0.113.2 table 9
        ip rule add pref 10 iif lo lookup 9",
        "ip rule add pref 0 lookup local; ip rule del pref 10; ip rule del pref 100",
    )
}

fn connections(listener: &Listener) -> (Connection, Connection) {
    std::thread::scope(|scope| {
        let server = scope.spawn(|| listener.accept_timeout(PATIENCE).unwrap());
        (Connection::connect(listener.local_addr()).unwrap(), server.join().unwrap())
    })
}

#[track_caller]
fn assert_echoes((client, server): &(Connection, Connection), len: usize) {
    let data = pattern(len, 5);
    std::thread::scope(|scope| {
        scope.spawn(|| server.send(&server.recv().unwrap().unwrap()).unwrap());
        client.send(&data).unwrap();
        assert!(client.recv().unwrap().unwrap()[..] == data);
    });
}

#[test]
fn a_connection_outlives_a_neighbour_entry_that_is_wrong_for_an_instant() {
    on_a_cable(|| {
        let _rules = across_the_cable();
        let pair = connections(&Listener::bind((ip("203.0.113.1"), 0)).unwrap());
        let (mut client, mut server) = connect((ip("203.0.113.1"), fresh_port()).into(), |qp| qp, |qp| qp);
        assert_eq!(client.pd.context().name(), "rxe_b");
        sh("for mac in 02:00:00:00:00:01 $(cat /sys/class/net/cable_a/address); do
                ip neigh replace 203.0.113.1 dev cable_b lladdr $mac
            done");
        let event = client.id.channel().wait(PATIENCE).unwrap().unwrap();
        assert!(matches!(event.kind, CmEventKind::AddressChanged), "{event:?}");
        assert!(!client.id.is_disconnected().unwrap());
        assert_carries(&mut client, &mut server, 5000);
        // Waiting reads the connection's events.
        pair.0.set_recv_timeout(Some(std::time::Duration::from_millis(100)));
        fails(pair.0.recv(), ErrorKind::TimedOut, &[]);
        pair.0.set_recv_timeout(Some(PATIENCE));
        assert_echoes(&pair, 5000);
    });
}

#[test]
fn rdma_cm_from_an_mtu_of_4096_to_one_of_1024_names_both_and_then_uses_the_lower() {
    on_a_cable(|| {
        let _rules = across_the_cable();
        let address = SocketAddr::new(ip("203.0.113.2"), fresh_port());
        let listener = CmId::listening(address).unwrap();
        let client = End::new(CmId::resolved(address, PATIENCE).unwrap(), |qp| qp);
        client.id.start_connect(&client.qp, &[]).unwrap();
        let server = End::new(listener.next_request(PATIENCE).unwrap(), |qp| qp);
        let words = ["MTU 4096", "MTU 1024"];
        fails(server.id.accept(&server.qp, &[], PATIENCE), ErrorKind::Rejected, &words);
        let CmEventKind::Failed(error) = client.id.channel().wait(PATIENCE).unwrap().unwrap().kind else { panic!() };
        assert_eq!(fails(Err::<(), _>(error), ErrorKind::Rejected, &words).errno(), Some(libc::EMSGSIZE));

        let (mut client, mut server) = connect(SocketAddr::new(address.ip(), fresh_port()), |qp| qp, |qp| qp);
        assert_eq!([&client, &server].map(|end| end.qp.query().unwrap().mtu), [Mtu::B1024; 2]);
        assert_carries(&mut client, &mut server, 64 << 10);
        assert_carries(&mut server, &mut client, 64 << 10);
    });
}

#[test]
fn connections_between_mtus_of_4096_and_1024_work_in_both_directions() {
    on_a_cable(|| {
        let _rules = across_the_cable();
        for server in ["203.0.113.2", "203.0.113.1"] {
            assert_echoes(&connections(&Listener::bind((ip(server), 0)).unwrap()), 64 << 10);
        }
    });
}

fn index_of(context: &Context, address: &str) -> Option<u32> {
    context.gids(1).unwrap().iter().find(|entry| entry.gid.ip() == ip(address)).map(|entry| entry.index)
}

/// Adds or deletes an address of a cable's end, and waits for the GID table to follow.
fn change(context: &Context, verb: &str, address: &str) {
    let (end, bare) = (context.name().replace("rxe", "cable"), address.split('/').next().unwrap());
    sh(&format!("ip addr {verb} {address} dev {end} {}", if bare.contains(':') { "nodad" } else { "" }));
    eventually("the table follows", || index_of(context, bare).is_some() == (verb == "add"));
}

#[test]
fn a_queue_pair_keeps_the_gid_that_it_gave_out_when_the_table_is_reordered() {
    on_a_cable(|| {
        let [near, far] = ["rxe_a", "rxe_b"].map(|name| Context::open(name).unwrap());
        let index = index_of(&near, "203.0.113.1").unwrap();
        let ends = [None, Some(index as u8)].map(|index| {
            let a = node(&near, |qp| if let Some(index) = index { qp.gid_index(index) } else { qp });
            (a.qp.endpoint().unwrap(), a, node(&far, |qp| qp))
        });
        let peer = ends[0].2.qp.endpoint().unwrap();
        change(&near, "del", "203.0.113.1/24");
        change(&near, "add", "198.18.0.1/24");
        fails(ends[0].1.qp.connect(&peer), ErrorKind::NoDevice, &["no longer has the GID 203.0.113.1", "rxe_a"]);
        change(&near, "add", "203.0.113.1/24");
        assert_eq!(index_of(&near, "198.18.0.1"), Some(index));

        for (given, mut a, mut b) in ends {
            b.qp.connect(&given).unwrap();
            a.qp.connect(&b.qp.endpoint().unwrap()).unwrap();
            assert_eq!(a.qp.endpoint().unwrap(), given);
            assert_carries(&mut a, &mut b, 5000);
            a.qp.reset().unwrap();
            assert_eq!(a.qp.endpoint().unwrap().gid, Some(ip("198.18.0.1").into()), "a reset frees the choice");
        }
    });
}

#[test]
fn the_gid_is_chosen_for_the_peer_and_for_this_network_namespace() {
    on_a_cable(|| {
        let [near, far] = ["rxe_a", "rxe_b"].map(|name| Context::open(name).unwrap());
        for address in ["198.18.0.1/24", "2001:db8:9::1/64"] {
            change(&near, "add", address);
        }
        change(&far, "add", "198.18.0.2/24");
        sh("ip route add 198.19.0.0/24 via 198.18.0.9 dev cable_a");
        for (peer, own) in [
            ("203.0.113.2", "203.0.113.1"),
            ("198.18.0.2", "198.18.0.1"),
            ("198.19.0.7", "198.18.0.1"),
            ("2001:db8:9::2", "2001:db8:9::1"),
            ("233.252.0.1", "203.0.113.1"),
        ] {
            assert_eq!(near.gid_towards(1, ip(peer)).unwrap().gid.ip(), ip(own), "towards {peer}");
        }
        assert!(!near.gid_towards(1, ip("fe80::2")).unwrap().is_routable());

        // The second end follows the first into its network.
        let (mut a, mut b) = (node(&near, |qp| qp), node(&far, |qp| qp));
        b.qp.connect(&a.qp.endpoint_towards(ip("198.18.0.2")).unwrap()).unwrap();
        assert_eq!(b.qp.endpoint().unwrap().gid, Some(ip("198.18.0.2").into()));
        a.qp.connect(&b.qp.endpoint().unwrap()).unwrap();
        assert_carries(&mut a, &mut b, 5000);

        // Here only the later address is at home, on an interface that has the cable's number.
        let number = std::fs::read_to_string("/sys/class/net/cable_a/ifindex").unwrap();
        let in_a_pod = || {
            // SAFETY: the call takes a plain number, and moves only this thread.
            assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
            sh(&format!("ip link add pod0 index {} up type dummy; ip addr add 198.18.0.1/24 dev pod0", number.trim()));
            let at_home: Vec<_> = near.gids(1).unwrap().into_iter().filter(|entry| entry.interface.is_some()).collect();
            assert_eq!(at_home, [near.default_gid(1).unwrap()]);
            assert_eq!((at_home[0].gid.ip(), at_home[0].interface.as_deref()), (ip("198.18.0.1"), Some("pod0")));
        };
        std::thread::scope(|scope| drop(scope.spawn(in_a_pod)));
    });
}
