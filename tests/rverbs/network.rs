//! Two ends that differ, on a cable in the lab's guest.

use rdma_verbs::{Endpoint, GidType};
use serde_json::json;

use super::peer::{Peer, frame, setup};
use super::support::pair::eventually;
use super::*;
use crate::support::guest::{Change, cable, introduce_cable_ends, sh};

#[test]
fn ends_with_different_mtus_and_networks_find_what_they_share() {
    if !support::in_lab() {
        return;
    }
    let _cable = cable(&["198.18.0.2"]);
    introduce_cable_ends();
    let mut server = Server::start([0; 4].into(), "");
    let measure = |server: &Server, flags: &str| {
        let words = format!("bw --op send -s 64k -n 4 --depth 2 --sleep --verify --warmup 0 --json -d rxe_a {flags}");
        let document = json(&server.run(&words).success());
        assert_eq!((&document["remote_device"], &document["mtu"]), (&"rxe_b".into(), &1024.into()));
        assert_eq!(document["results"][0]["transfers"], 4);
    };
    server.address.set_ip([203, 0, 113, 2].into());
    measure(&server, "");
    server.expect_log("it asked for MTU 4096, and port 1 of rxe_b has MTU 1024", 1);

    // The control connection says nothing of the fabric, and nothing gets through to the first network.
    server.address.set_ip([127, 0, 0, 1].into());
    let _closed = Change::new("ip route del table local 198.18.0.2", ":");
    measure(&server, "--tcp --remote-device rxe_b");
    assert_the_server_keeps_its_gid(&server);
}

/// The two addresses of `rxe_b` swap places in its table between a client's greeting and its test.
fn assert_the_server_keeps_its_gid(server: &Server) {
    let (near, far) = (IpAddr::from([203, 0, 113, 1]), IpAddr::from([203, 0, 113, 2]));
    let context = Context::open("rxe_b").unwrap();
    let index = || context.gids(1).unwrap().iter().find(|entry| entry.gid.ip() == far).map(|entry| entry.index);
    let (before, mut peer) = (index(), Peer::tcp(server));
    let hello = json!({ "device": "rxe_b", "like": [near, GidType::ROCE_V2.as_raw()], "inline": 0 });
    assert!(peer.ask(&json!({ "hello": hello }))["welcome"].is_object());
    sh("ip -4 addr flush dev cable_b");
    eventually("the GID has gone", || index().is_none());
    sh("for at in 203.0.113.2 198.18.0.2; do ip addr add $at/24 dev cable_b; done");
    eventually("the GID has moved", || index().is_some_and(|index| Some(index) != before));

    let mut by_hand = setup(json!({}));
    by_hand["setup"]["by_hand"] = 1024.into();
    let ready = peer.ask(&by_hand);
    peer.send(&frame(&ready));
    let answer = peer.ask(&json!({ "endpoint": Endpoint::new(2, 0, 0, Some(near.into())).to_bytes() }));
    let bytes: Vec<u8> = serde_json::from_value(answer["endpoint"].clone()).unwrap_or_else(|_| panic!("{answer}"));
    assert_eq!(Endpoint::from_bytes(&bytes).unwrap().gid, Some(far.into()));
}
