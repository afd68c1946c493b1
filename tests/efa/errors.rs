//! An error concerns one request, and says what went wrong.

use rdma_verbs::*;

use crate::support::model::on_efa;
use crate::support::pair::{bytes, ended, fails};
use crate::{Side, destination, order, pair, pair_with, scalable};

/// The next completion has this error and its buffer, and afterwards a message still gets through.
#[track_caller]
fn fails_alone([a, b]: [&mut Side; 2], kind: ErrorKind, words: &[&str]) {
    let done = a.node.next();
    fails(done.status(), kind, words);
    assert_eq!(done.bufs().iter().count(), 1);
    b.node.qp.recv(b.buf(b"....."), 0).unwrap();
    a.node.qp.send_to(b"again", &a.peer, 0).unwrap();
    a.node.succeeds();
    assert_eq!(bytes(&b.node.done()), b"again");
    assert!(a.qp.failure().is_none() && b.qp.failure().is_none());
}

#[test]
fn a_refusal_of_the_peer_fails_one_request() {
    on_efa(|| {
        let [mut a, mut b] = pair_with(|builder| builder.rnr_retries(2));
        let gone = b.shared(b"gone", Access::REMOTE_READ).remote();
        a.node.qp.post(Request::read(a.buf(b"...."), gone).to(&a.peer)).unwrap();
        fails_alone([&mut a, &mut b], ErrorKind::RemoteAccess, &["key is wrong"]);

        a.node.qp.send_to(a.buf(b"early"), &a.peer, 0).unwrap();
        fails_alone([&mut a, &mut b], ErrorKind::RequestFailed, &["no receive"]);

        b.node.qp.recv(b.buf(b".."), 0).unwrap();
        a.node.qp.send_to(a.buf(b"long"), &a.peer, 0).unwrap();
        fails(b.node.next().status(), ErrorKind::RequestFailed, &["longer than the receive"]);
        fails_alone([&mut a, &mut b], ErrorKind::RequestFailed, &["longer than the peer's receive"]);
    });
}

#[test]
fn a_read_needs_a_destination_at_its_target() {
    on_efa(|| {
        let ([mut a, mut b], stranger) = (pair(), scalable(2, |builder| builder));
        let (source, to) = (stranger.shared(b"mine", Access::REMOTE_READ), destination(&a, &stranger));
        a.node.qp.post(Request::read(a.buf(b"...."), source.remote()).to(&to)).unwrap();
        fails_alone([&mut a, &mut b], ErrorKind::Unreachable, &["destination_of"]);
        let _way_back = destination(&stranger, &a);
        a.node.qp.post(Request::read(a.buf(b"...."), source.remote()).to(&to)).unwrap();
        assert_eq!(bytes(&a.node.done()), b"mine");
    });
}

#[test]
fn a_peer_that_is_gone_or_silent_is_unreachable() {
    on_efa(|| {
        let [mut a, mut b] = pair();
        let gone = destination(&a, &scalable(2, |builder| builder));
        a.node.qp.send_to(a.buf(b"x"), &gone, 0).unwrap();
        fails_alone([&mut a, &mut b], ErrorKind::Unreachable, &["queue pair is gone"]);

        order("cut efa_2 all");
        a.node.qp.send_to(a.buf(b"x"), &gone, 0).unwrap();
        crate::stays_quiet(&mut a.node.cq);
        order("exhaust efa_0 all");
        fails_alone([&mut a, &mut b], ErrorKind::Unreachable, &["did not answer", "security group"]);
    });
}

#[test]
fn the_rest_of_a_batch_succeeds() {
    on_efa(|| {
        let [mut a, b] = pair();
        let source = b.shared(b"data", Access::REMOTE_READ);
        let peer = &a.peer;
        let reads: Vec<_> = (0..10).map(|_| Request::read(a.buf(b"...."), source.remote()).to(peer)).collect();
        order("set efa_0 timeouts 3");
        a.node.qp.batch(|batch| reads.into_iter().try_for_each(|read| batch.push(read))).unwrap();
        let all = ended(&mut a.node.cq, 10);
        assert_eq!(all.iter().filter(|done| done.status().is_ok() && bytes(done) == b"data").count(), 7);
    });
}
