//! Two veth pairs in the guest, with an rxe device on each end.

use std::time::Duration;

use crate::common::*;
use crate::setup::apart;
use crate::support::guest::{Change, sh};
use crate::support::pair::{PATIENCE, eventually};

const LAY: &str = "
    for n in 1 2; do
        ip link add rail${n}a mtu 9000 type veth peer name rail${n}b mtu 9000
        ip addr add 10.0.$n.1/24 dev rail${n}a
        ip addr add 10.0.$n.2/24 dev rail${n}b
        for end in a b; do
            echo 1 > /proc/sys/net/ipv4/conf/rail$n$end/accept_local
            ip link set rail$n$end up
            rdma link add rxe_$n$end type rxe netdev rail$n$end
        done
    done";
/// Two addresses of one machine do not answer each other's ARP requests, and a link forgets its neighbours when it goes
/// down.
const INTRODUCE: &str = "
    for n in 1 2; do
        ip neigh replace 10.0.$n.2 dev rail${n}a lladdr $(cat /sys/class/net/rail${n}b/address)
        ip neigh replace 10.0.$n.1 dev rail${n}b lladdr $(cat /sys/class/net/rail${n}a/address)
    done";
const REMOVE: &str =
    "for n in 1 2; do rdma link delete rxe_${n}a; rdma link delete rxe_${n}b; ip link delete rail${n}a; done";

#[test]
fn a_cable_is_pulled_under_a_transfer_and_the_first_control_connection() {
    apart(
        || Change::new(LAY, REMOVE),
        || {
            sh(INTRODUCE);
            let settings =
                |devices| builder(devices).path_timeout(Duration::from_secs(2)).window(64 * PAGE).slice_size(4 * PAGE);
            let [a, b] = session_at(
                [10, 0, 1, 1].into(),
                [&["rxe_1a", "rxe_2a"][..], &["rxe_1b", "rxe_2b"]].map(settings),
                1024,
            );
            let path = || b.peer.paths().into_iter().find(|path| path.local == "rxe_1b").unwrap();
            // TCP between two local addresses takes no cable, so it is cut by its address.
            let has_backup = || {
                std::fs::read_to_string("/proc/net/tcp")
                    .unwrap()
                    .lines()
                    .any(|line| line.contains(": 0102000A:") && line.contains(" 01 "))
            };
            eventually("the control channel has a second connection", has_backup);

            sh("tc qdisc add dev rail1a root netem delay 300ms");
            let started = start_pull(&a, &b, 1024, 1);
            eventually("the transfer has begun", || total(&b, |path| path.bytes) > 0);
            let cut = Change::new(
                "ip link set rail1a down; ip rule add pref 100 lookup local; ip rule add pref 1 to 10.0.1.1 blackhole; ip rule delete pref 0",
                "ip rule add pref 0 lookup local; ip rule delete pref 1; ip rule delete pref 100
             tc qdisc delete dev rail1a root; ip link set rail1a up",
            );
            finish(started, 1);
            let failed = path();
            assert!(failed.failovers > 0 && failed.retries > 0 && !failed.is_up, "{failed:?}");
            assert_eq!(total(&b, |path| path.bytes), 1024 * PAGE as u64);
            b.peer.send(b"still here").unwrap();
            assert_eq!(a.peer.recv(PATIENCE).unwrap(), b"still here");

            drop(cut);
            sh(INTRODUCE);
            let start = std::time::Instant::now();
            while !path().is_up {
                assert!(start.elapsed() < PATIENCE / 2, "{:?}", b.peer.paths());
                std::thread::sleep(Duration::from_millis(20));
            }
            pull(&a, &b, 256, 2);
            assert!(path().bytes > failed.bytes);
        },
    );
}
