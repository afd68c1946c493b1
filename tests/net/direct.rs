//! Connections that ask for the direct path. `scripts/test --direct` runs the other tests on it too.

use rdma_verbs::{ConnectionOptions, Features};

use crate::common::*;
use crate::support::devices;

#[test]
fn every_kind_of_call_works_whichever_ends_are_direct() {
    let plain = ConnectionOptions::new().connect_timeout(PATIENCE);
    for device in devices() {
        let has_direct = device.open().cq(1).direct().build().unwrap().is_direct();
        for wanted in [[true, true], [true, false], [false, true]] {
            let [ours, theirs] = wanted.map(|direct| if direct { plain.clone().direct() } else { plain.clone() });
            let (client, server) = connect(&listen(&device, &theirs), &ours);
            for (end, wanted) in [&client, &server].into_iter().zip(wanted) {
                assert!(format!("{end:?}").contains(&format!("direct: {}", wanted && has_direct)), "{end:?}");
            }
            let (bytes, mut copy) = (pattern(100_000, 1), vec![0; 100_000]);
            let (source, sink) = (frozen(client.pd(), &bytes), shared(server.pd(), bytes.len()));
            for len in [0, 64, 1000, 5000, bytes.len()] {
                let send = || client.send(&bytes[..len]).and_then(|()| client.send_from(&source, ..len)).unwrap();
                let receive = || {
                    expect(&server, &bytes[..len]);
                    assert_eq!(server.recv_into(&sink, ..).unwrap(), Some(len));
                };
                both(send, receive);
                assert!(contents(&sink, 0..len) == bytes[..len]);
            }
            client.write(&bytes[7..], sink.remote()).and_then(|()| client.read(&mut copy[7..], sink.remote())).unwrap();
            assert!(copy[7..] == bytes[7..]);
            if device.has(Features::ATOMICS) {
                let word = server.pd().alloc_shared(8, rdma_verbs::Access::REMOTE_ATOMIC).unwrap();
                assert_eq!([5, 1].map(|amount| client.fetch_add(word.remote(), amount).unwrap()), [0, 5]);
            }
            client.close().unwrap();
            assert!(server.recv().unwrap().is_none());
        }
    }
}
