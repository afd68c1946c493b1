//! Two ends that differ, on a cable in the lab's guest.

use super::*;

/// `rxe_a` has MTU 4096 and one network. `rxe_b` has MTU 1024, and another network before that one.
const LAY: &str = "
    ip link add cable_a mtu 9000 type veth peer name cable_b mtu 1500
    ip addr add 203.0.113.1/24 dev cable_a
    ip addr add 198.18.0.2/24 dev cable_b
    ip addr add 203.0.113.2/24 dev cable_b
    for end in a b; do
        echo 1 > /proc/sys/net/ipv4/conf/cable_$end/accept_local
        ip link set cable_$end up
        rdma link add rxe_$end type rxe netdev cable_$end
    done
    ip neigh replace 203.0.113.2 dev cable_a lladdr $(cat /sys/class/net/cable_b/address)
    ip neigh replace 203.0.113.1 dev cable_b lladdr $(cat /sys/class/net/cable_a/address)";
const REMOVE: &str = "rdma link delete rxe_a; rdma link delete rxe_b; ip link delete cable_a";

#[test]
fn ends_with_different_mtus_and_networks_find_what_they_share() {
    if !support::in_lab() {
        return;
    }
    let _cable = Lab::change(LAY, REMOVE);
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
    let _closed = Lab::change("ip route del table local 198.18.0.2", ":");
    measure(&server, "--tcp --remote-device rxe_b");
}
