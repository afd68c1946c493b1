//! An unsignalled request ends with the next signalled one.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;

#[test]
fn unsignalled_buffers_wait_for_the_next_signalled_request_and_keep_their_order() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let target = server.sink(5);
        let write = |end: &End, at: u8| {
            Request::write(end.buf(&[at + 1]), target.remote().slice(u64::from(at)..).unwrap()).token(at.into())
        };
        let [first, second, third, fourth, last] = [0, 1, 2, 3, 4].map(|at| write(&client, at).signalled(at == 4));
        client.qp.post(first).unwrap();
        client.qp.batch(|batch| batch.push(second).and_then(|()| batch.push(third))).unwrap();
        client.qp.post(fourth).unwrap();
        eventually("the WRITEs land", || contents(&target) == [1, 2, 3, 4, 0]);
        assert!(client.cq.wait(Duration::ZERO).unwrap().is_empty());
        client.qp.post(last).unwrap();
        let done = client.done();
        assert_eq!((done.token(), done.requests(), bytes(&done)), (4, 5, vec![1, 2, 3, 4, 5]));
    }
}

#[test]
fn a_request_is_signalled_once_half_the_depth_has_gone_unsignalled() {
    for device in devices() {
        for (depth, run) in [(1, 1), (2, 2), (7, 4), (16, 9)] {
            let (mut client, server) = device.pair_with(|qp| qp.send_depth(depth));
            let target = server.sink(1);
            let write = |token| Request::write(b"x", target.remote()).token(token).signalled(false);
            for batched in [false, true, false, true] {
                if batched {
                    client.qp.batch(|batch| (1..=run).try_for_each(|token| batch.push(write(token)))).unwrap();
                } else {
                    (1..=run).for_each(|token| client.qp.post(write(token)).unwrap());
                }
                let done = client.done();
                assert_eq!((done.token(), u64::from(done.requests())), (run, run), "at a depth of {depth}");
            }
        }
    }
}

#[test]
fn siw_signals_requests_from_4_kib_on() {
    for device in devices().into_iter().filter(|device| device.name.starts_with("siw")) {
        let (mut client, server) = device.pair();
        let target = server.sink(4096);
        for len in [4095, 4096] {
            client.qp.post(Request::write(client.buf(&pattern(len, 1)), target.remote()).signalled(false)).unwrap();
        }
        assert!(client.done().bufs().iter().map(|buf| buf.len()).eq([4095, 4096]));
    }
}

#[test]
fn a_failed_unsignalled_request_is_reported_with_none_after_it() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let (mut client, server) = device.pair();
        let closed = server.shared(b"kept", Access::REMOTE_READ);
        client.qp.post(Request::write(client.buf(b"lost"), closed.remote()).signalled(false).token(7)).unwrap();
        let done = client.next();
        fails(done.status(), ErrorKind::RemoteAccess, &["WRITE"]);
        assert_eq!((done.token(), bytes(&done), contents(&closed)), (7, b"lost".to_vec(), b"kept".to_vec()));
    }
}
