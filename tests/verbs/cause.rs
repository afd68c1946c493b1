//! A failure is reported with its first cause, wherever that was learnt.

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::path::OnPath;

#[test]
fn a_flushed_request_says_what_flushed_it() {
    type Ending = fn(End) -> Cq;
    let endings: [(Ending, &str); 3] = [
        (|end| (end.qp.fail(), end.cq).1, "the program had stopped"),
        (|end| (drop(end.qp), end.cq).1, "was dropped"),
        (|end| (end.id.disconnect().unwrap(), end.cq).1, "the connection had ended"),
    ];
    for device in devices() {
        for (end, cause) in endings {
            let (mut client, _server) = device.pair();
            client.qp.recv(client.buf(b"x"), 0).unwrap();
            let done = next(&mut end(client));
            fails(done.status(), ErrorKind::QpFailed, &["a receive", cause]);
            assert!(done.vendor_error() <= 0xffff);
        }
    }
}

#[test]
fn a_cause_that_is_polled_after_its_flushes_takes_their_place() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let peer = node(&device.open(), |qp| qp);
        let [mut sends, mut receives] = [(); 2].map(|()| peer.pd.context().test_cq(16).build().unwrap());
        let mut qp = peer.pd.qp().build(&sends, &receives).unwrap();
        by_hand(&qp, &peer.qp);
        (0..2).for_each(|token| qp.recv(peer.buf(b"x"), token).unwrap());
        qp.write(b"intruder", peer.shared(b"a secret", Access::REMOTE_READ).remote(), 0).unwrap();

        assert_eq!(next(&mut receives).code(), Status::FLUSHED);
        let early = fails(qp.failure().map_or(Ok(()), Err), ErrorKind::QpFailed, &["no reason yet"]);
        assert!(!early.to_string().contains("QpControl::failure"), "{early}");
        assert_eq!(next(&mut sends).code(), Status::REMOTE_ACCESS);
        fails(qp.failure().map_or(Ok(()), Err), ErrorKind::RemoteAccess, &["a WRITE", "key"]);
        fails(next(&mut receives).status(), ErrorKind::QpFailed, &["remote access error"]);
        fails(qp.send(b"x", 0), ErrorKind::QpFailed, &["a WRITE", "remote access error"]);
    }
}

#[test]
fn a_failed_shared_receive_fails_the_queue_pair_that_took_it_and_no_later_one() {
    for device in devices_with(Features::SRQ) {
        let pd = device.open().alloc_pd().unwrap();
        let (mut srq, mut cq) = (pd.srq(4).build().unwrap(), pd.context().test_cq(64).build().unwrap());
        let builder = pd.qp().srq(&srq);
        for replaced in [false, true] {
            let (mut client, mut server) = (node(pd.context(), |qp| qp), builder.build(&cq, &cq).unwrap());
            let _ids = device.link(&client.qp, &server);
            srq.recv(buf(&pd, &[0; 8]), 0).unwrap();
            assert!(cq.wait(std::time::Duration::ZERO).unwrap().is_empty());
            client.qp.send(&[1; 9], 0).unwrap();
            assert!(readable(cq.fd().unwrap(), PATIENCE));
            // Either way the next queue pair has the same number.
            if replaced && server.reset().is_err() {
                drop(server);
                server = builder.build(&cq, &cq).unwrap();
            }
            fails(next(&mut cq).status(), ErrorKind::RequestFailed, &["longer than the receive"]);
            match server.failure() {
                Some(cause) => assert!(!replaced && cause.to_string().contains("longer than the receive"), "{cause}"),
                None => assert!(replaced),
            }
        }
    }
}
