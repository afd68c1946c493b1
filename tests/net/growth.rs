//! On a hardware device the window and the slots follow the sender's demand.

use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind, Features, Op, RemoteSlice};

use crate::common::*;
use crate::stranger::*;
use crate::support::resources::{pinned_kib, rounding_kib};
use crate::support::{TestDevice, devices};

/// The first test shows that nothing grows on the other devices.
fn hardware() -> impl Iterator<Item = TestDevice> {
    devices().into_iter().filter(|device| device.has(Features::OFFLOAD))
}

/// How many messages of `len` bytes the client can send while the server makes no call. The server then catches up.
fn lead(client: &Connection, server: &Connection, len: usize) -> usize {
    client.set_send_timeout(BRIEF);
    let sent = (0..).take_while(|&n| client.send(&pattern(len, n as u8)).is_ok()).count();
    client.set_send_timeout(PATIENCE);
    (0..sent).for_each(|n| expect(server, &pattern(len, n as u8)));
    assert!(now(server.try_recv()).is_none());
    sent
}

#[test]
fn a_sender_that_keeps_waiting_gets_further_ahead_unless_the_window_is_fixed() {
    for device in devices() {
        for is_fixed in [false, true] {
            let theirs = if is_fixed { options().window(64 << 10) } else { options() };
            let (client, server) = connect(&listen(&device, &theirs), &options());
            let most = [(8, 6), (16 << 10, 12)]
                .map(|(len, rounds)| (0..rounds).map(|_| lead(&client, &server, len)).max().unwrap());
            if device.has(Features::OFFLOAD) && !is_fixed {
                assert!(most[0] > 70 && most[1] > 60, "{most:?}");
            } else {
                assert!(most[0] <= 34 && most[1] <= 5, "{most:?}");
            }
        }
    }
}

#[test]
fn an_idle_connection_gives_its_larger_window_back() {
    for device in hardware() {
        let ((client, server), long) =
            (pair_with(&device, &options().peer_timeout(Duration::from_secs(2))), pattern(1 << 20, 1));
        let before = pinned_kib();
        eventually("the window grows", || {
            both(|| client.send(&long).unwrap(), || expect(&server, &long));
            pinned_kib() > before + 1500
        });
        // The added slots stay, and the staging memory keeps its usual size.
        eventually("the window shrinks", || {
            for end in [&client, &server] {
                end.set_recv_timeout(BRIEF);
                fails(end.recv(), ErrorKind::TimedOut, "receive from");
            }
            pinned_kib() <= before + 80 + 28 + rounding_kib(2)
        });
        server.set_recv_timeout(PATIENCE);
        both(|| client.send(&long).unwrap(), || expect(&server, &long));
    }
}

#[test]
fn growth_is_as_the_specification_says() {
    for device in hardware() {
        let hello = [&with_slack(hello(1, 8), 3)[..], b"GR\x01\0"].concat();
        let (mut peer, server) = Stranger::join_with(&listen(&device, &options()), &hello);
        assert_eq!(peer.hello[52..56], *b"GR\x01\0");
        peer.send(&frame(CARRIED, WHOLE | MORE_WINDOW, 2, b"hi"));
        expect(&server, b"hi");
        assert!(now(server.try_recv()).is_none());
        let grant = peer.receive();
        let window = RemoteSlice::from_bytes(&grant[16..]).unwrap();
        assert_eq!((grant[0], &grant[8..16], window.len()), (GRANT, &105u64.to_be_bytes()[..], 4 * 90_112));

        // The first window counts until the switch.
        for (to, text) in [(peer.window(), b"old"), (window, b"new")] {
            peer.end.qp.write(peer.end.buf(text), to, 0).unwrap();
            peer.next(Op::Write).status().unwrap();
            peer.send(&frame(PLACED, WHOLE, 3, &3u32.to_be_bytes()));
            peer.send(&frame(SWITCH, 0, 0, &[]));
        }
        [b"old", b"new"].into_iter().for_each(|text| expect(&server, text));
        fails(server.recv(), ErrorKind::Protocol, "a grant that was not made");
    }
}
