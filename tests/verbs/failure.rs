//! A queue pair that fails or ends says why, and gives every buffer back once.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::watched::Watched;

/// Expects the receives with the tokens `0..count` to come back unused, and nothing after them.
#[track_caller]
fn expect_flushed_receives(cq: &mut Cq, count: u64) {
    for token in 0..count {
        let done = next(cq);
        assert_eq!((done.op(), done.token(), done.code(), done.received()), (Op::Recv, token, Status::FLUSHED, 0));
        fails(done.status(), ErrorKind::QpFailed, &["a receive", "QpControl::failure"]);
        assert!(done.bufs().iter().map(|buf| (buf.len(), buf.capacity())).eq([(0, 4)]));
    }
    assert!(cq.poll().unwrap().next().is_none());
}

fn post_receives<Id>(end: &mut End<Reliable, Id>, count: u64) {
    (0..count).for_each(|token| end.qp.recv(end.buf(b"old!"), token).unwrap());
}

#[test]
fn eight_receives_come_back_as_receives_when_the_queue_pair_fails() {
    for device in devices() {
        let (mut client, _server) = device.pair();
        post_receives(&mut client, 8);
        client.qp.fail();
        expect_flushed_receives(&mut client.cq, 8);
        let refused = fails(client.qp.send(client.buf(b"x"), 0), ErrorKind::QpFailed, &["the program stopped it"]);
        assert_eq!(refused.value.count(), 1);
    }
}

#[test]
fn receives_come_back_from_a_queue_pair_that_never_connected() {
    for device in devices() {
        let mut end = node(&device.open(), |qp| qp);
        post_receives(&mut end, 8);
        end.qp.modify(&QpAttr::new().state(QpState::ERROR)).unwrap();
        expect_flushed_receives(&mut end.cq, 8);
    }
}

#[test]
fn receives_come_back_when_the_queue_pair_or_its_identifier_is_dropped() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.recv_depth(40));
        post_receives(&mut client, 40);
        post_receives(&mut server, 40);
        drop((client.qp, server.id));
        expect_flushed_receives(&mut client.cq, 40);
        expect_flushed_receives(&mut server.cq, 40);
    }
}

#[test]
fn a_message_that_arrived_before_the_drop_is_still_delivered() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        post_receives(&mut server, 2);
        server.cq.arm().unwrap();
        client.qp.send(b"new", 0).unwrap();
        assert!(readable(server.cq.fd().unwrap(), PATIENCE));
        drop(server.qp);
        let (first, second) = (next(&mut server.cq), next(&mut server.cq));
        assert_eq!((first.code(), bytes(&first)), (Status::SUCCESS, b"new".to_vec()));
        assert_eq!((second.code(), second.token()), (Status::FLUSHED, 1));
    }
}

#[test]
fn writes_and_reads_in_flight_come_back_once_each() {
    for device in devices() {
        for dropped in [false, true] {
            let (mut client, server) = device.pair();
            let target = server.pd.alloc_shared(1 << 18, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
            let sink = client.sink(1 << 18);
            for (token, mut buf) in (0..).zip(client.pd.alloc(12 << 16).unwrap().into_bufs(1 << 16).unwrap()) {
                buf[0] = token as u8;
                client.qp.post(Request::write(buf, target.remote()).token(token).signalled(token % 5 == 2)).unwrap();
                if token == 6 {
                    client.qp.read(sink.span(..).unwrap(), target.remote(), 12).unwrap();
                }
            }
            let kept = (!dropped).then_some(client.qp).inspect(|qp| qp.fail());
            let mut back: Vec<_> =
                ended(&mut client.cq, 13).into_iter().flat_map(Completion::into_bufs).map(|buf| buf[0]).collect();
            back.sort();
            assert!(back.iter().copied().eq(0..12), "{back:?}");
            drop(kept);
            // The entries of flushed unsignalled requests may come late, and yield nothing.
            assert!(client.cq.poll().unwrap().next().is_none());
        }
    }
}

#[test]
fn a_batch_that_outlasts_its_queue_pair_gives_back_what_it_took_and_the_next_takes_nothing() {
    for device in devices() {
        let (End { qp, mut cq, pd, id: _id }, server) = device.pair();
        let (target, (mut send, recv)) = (server.sink(1), qp.split());
        let write = |n: u8| Request::write(buf(&pd, &[n]), target.remote()).signalled(n != 2);
        send.batch(|batch| {
            batch.push(write(1))?;
            recv.fail();
            batch.push(write(2)).and_then(|()| batch.push(write(3)))
        })
        .unwrap();
        let back = ended(&mut cq, 3);
        assert!(back.iter().all(|done| done.code() == Status::FLUSHED), "{back:?}");
        let mut back: Vec<_> = back.iter().flat_map(bytes).collect();
        back.sort();
        assert_eq!((back, contents(&target)), (vec![1, 2, 3], vec![0]));
        let refused = fails(send.batch(|batch| batch.push(write(4))), ErrorKind::QpFailed, &["the program stopped it"]);
        assert_eq!(refused.value.count(), 1);
    }
}

#[test]
fn a_message_longer_than_the_receive_fails_it_and_touches_nothing_beyond() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let (small, neighbour) = server.buf(&[7; 64]).split_at(8).unwrap();
        server.qp.recv(small, 9).unwrap();
        post_receives(&mut server, 2);
        client.qp.send(&[1; 9], 0).unwrap();
        let done = server.next();
        fails(done.status(), ErrorKind::RequestFailed, &["longer than the receive"]);
        assert_eq!((done.token(), bytes(&done), &*neighbour), (9, vec![], &[7; 56][..]));
        expect_flushed_receives(&mut server.cq, 2);
        fails(server.qp.failure().map_or(Ok(()), Err), ErrorKind::RequestFailed, &["longer than the receive"]);
    }
}

#[test]
fn a_send_that_finds_no_receive_fails_once_its_retries_are_used() {
    for device in devices() {
        let (mut client, _server) = device.pair_with(|qp| qp.rnr_retries(1));
        client.qp.send(client.buf(b"unwanted"), 0).unwrap();
        let done = client.next();
        assert_eq!(bytes(&done), b"unwanted");
        if client.pd.context().capabilities().protocol == Protocol::IWARP {
            client.id.wait_disconnected(PATIENCE).unwrap();
        } else {
            fails(done.status(), ErrorKind::RequestFailed, &["no receive", "rnr_retries"]);
        }
    }
}

#[test]
fn requests_posted_after_the_peer_has_gone_come_back_once_that_event_is_read() {
    for device in devices() {
        let (mut client, server) = device.pair();
        drop(server);
        assert!(readable(&client.id, PATIENCE));
        client.qp.send(client.buf(b"late"), 0).unwrap();
        client.qp.recv(client.buf(b"x"), 1).unwrap();
        client.id.wait_disconnected(PATIENCE).unwrap();
        let mut back = [client.next(), client.next()].map(|done| (done.token(), done.into_bufs().count()));
        back.sort();
        assert_eq!(back, [(0, 1), (1, 1)]);
    }
}

#[test]
fn the_side_whose_rights_were_broken_gets_its_receives_back() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let region = server.shared(b"a secret", Access::REMOTE_READ);
        post_receives(&mut server, 3);
        client.qp.write(b"intruder", region.remote(), 0).unwrap();
        drop(client.next());
        drop(client);
        server.id.wait_disconnected(PATIENCE).unwrap();
        for token in 0..3 {
            let done = server.next();
            // rxe blames the receive that was next.
            let is_blamed = token == 0 && done.code() == Status::REMOTE_ACCESS;
            assert!(is_blamed || done.code() == Status::FLUSHED, "{done:?}");
            assert_eq!((done.token(), done.into_bufs().count()), (token, 1));
        }
        assert_eq!(contents(&region), b"a secret");
    }
}

/// How a READ ends that the peer refuses, or answers by ending the connection.
const DENIED: [Status; 2] = [Status::REMOTE_ACCESS, Status::FLUSHED];

/// Tries a WRITE or a READ of 8 bytes that the server must not allow.
#[track_caller]
fn expect_denied(mut client: End, op: Op, remote: RemoteSlice) {
    let sink = client.sink(8);
    match op {
        Op::Write => client.qp.write(b"intruder", remote, 0).unwrap(),
        _ => client.qp.read(sink.span(..).unwrap(), remote, 0).unwrap(),
    }
    let done = client.next();
    // An iWARP WRITE has succeeded once it has left.
    if client.pd.context().capabilities().protocol == Protocol::IWARP {
        assert!(op == Op::Write || DENIED.contains(&done.code()), "{done:?}");
        client.id.wait_disconnected(PATIENCE).unwrap();
    } else {
        fails(done.status(), ErrorKind::RemoteAccess, &[&op.to_string(), "key", "right"]);
    }
    assert!(client.qp.failure().is_some());
    assert_eq!(contents(&sink), [0; 8]);
}

#[test]
fn a_peer_has_only_the_rights_that_the_region_gives() {
    let (read, write, none) = (Access::REMOTE_READ, Access::REMOTE_WRITE, Access::empty());
    for device in devices() {
        for (op, access) in [(Op::Write, read), (Op::Write, none), (Op::Read, write), (Op::Read, none)] {
            let (client, server) = device.pair();
            let region = server.shared(b"a secret", access);
            expect_denied(client, op, region.remote());
            assert_eq!(contents(&region), b"a secret");
        }
    }
}

#[test]
fn a_peer_has_only_the_rights_that_the_queue_pair_gives() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let (mut client, server) = device.pair_with(|qp| qp.access(Access::REMOTE_READ));
        let (region, sink) = (server.shared(b"a secret", Access::REMOTE_READ | Access::REMOTE_WRITE), client.sink(8));
        client.qp.read(sink.span(..).unwrap(), region.remote(), 0).unwrap();
        client.succeeds();
        client.qp.write(b"intruder", region.remote(), 0).unwrap();
        fails(client.next().status(), ErrorKind::RequestFailed, &["does not allow the operation"]);
        assert_eq!([contents(&region), contents(&sink)], [b"a secret"; 2]);
    }
}

#[test]
fn invalidating_a_region_ends_the_peers_access_and_leaves_its_bytes() {
    for device in devices_with(Features::SEND_WITH_INVALIDATE) {
        let (mut client, mut server) = device.pair_with(|qp| qp.ack_timeout(Duration::from_millis(10)));
        let (region, sink) = (server.shared(b"a secret", Access::REMOTE_READ), client.sink(8));
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        let read = Request::read(sink.span(..).unwrap(), region.remote()).token(1);
        let invalidate = Request::send(b"done").invalidate(region.remote().rkey());
        client.qp.batch(|batch| batch.push(invalidate).and_then(|()| batch.push(read))).unwrap();
        // siw closes the region, and rxe, which closes only windows, the connection.
        let read = ended(&mut client.cq, 2).into_iter().find(|done| done.token() == 1).unwrap();
        // A peer that has failed may also just stop answering.
        assert!(DENIED.contains(&read.code()) || read.code() == Status::RETRIES_EXCEEDED, "{read:?}");
        assert_eq!((contents(&region), contents(&sink)), (b"a secret".to_vec(), vec![0; 8]));
    }
}

#[test]
fn a_peer_cannot_reach_past_an_edge_or_with_another_key() {
    for device in devices() {
        for op in [Op::Write, Op::Read] {
            for (shift, key_change) in [(-1, 0), (1, 0), (0, 1)] {
                let (client, server) = device.pair();
                let region = server.shared(b"a secret", Access::REMOTE_READ | Access::REMOTE_WRITE);
                let (addr, rkey) = (region.remote().addr().wrapping_add_signed(shift), region.remote().rkey());
                expect_denied(client, op, RemoteSlice::new(addr, 8, rkey ^ key_change).unwrap());
                assert_eq!(contents(&region), b"a secret");
            }
        }
    }
}

#[test]
fn a_peer_cannot_reach_another_domain_or_a_region_that_is_gone() {
    for device in devices() {
        let (client, _server) = device.pair();
        let own = client.shared(b"a secret", Access::REMOTE_READ);
        expect_denied(client, Op::Read, own.remote());

        let (client, server) = device.pair();
        let gone = server.shared(b"a secret", Access::REMOTE_WRITE).remote();
        expect_denied(client, Op::Write, gone);
    }
}

#[test]
fn a_peer_cannot_write_a_frozen_region_or_read_a_thawed_one() {
    for device in devices() {
        let freeze = |end: &End| end.pd.register(b"a secret".to_vec()).unwrap().freeze(Access::REMOTE_READ).unwrap();
        let (client, server) = device.pair();
        let frozen = freeze(&server);
        expect_denied(client, Op::Write, frozen.remote());
        assert_eq!(&*frozen, b"a secret");

        let (client, server) = device.pair();
        let frozen = freeze(&server);
        let (remote, _thawed) = (frozen.remote(), frozen.thaw().unwrap());
        expect_denied(client, Op::Read, remote);
    }
}

#[test]
fn a_cancelled_receive_keeps_its_memory_until_the_device_is_done() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let (memory, freed) = Watched::new(8);
        server.qp.recv(server.pd.register(memory).unwrap().into_buf().unwrap(), 0).unwrap();
        drop((server.cq, server.pd));
        client.qp.send(b"late", 0).unwrap();
        client.succeeds();
        assert!(!freed(), "the queue pair can still write to it");
        drop(server.qp);
        assert!(freed());
    }
}

#[test]
fn a_forgotten_queue_pair_never_frees_its_receives() {
    for device in devices() {
        let mut end = node(&device.open(), |qp| qp);
        let (memory, freed) = Watched::new(8);
        end.qp.recv(end.pd.register(memory).unwrap().into_buf().unwrap(), 0).unwrap();
        std::mem::forget(end.qp);
        assert!(end.cq.poll().unwrap().is_empty());
        drop((end.cq, end.pd));
        assert!(!freed());
    }
}
