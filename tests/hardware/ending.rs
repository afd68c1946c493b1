//! The end of a queue pair on providers that delete its entries, or cannot read them afterwards.

use std::time::{Duration, Instant};

use rdma_verbs::{Qp, Status, Timestamp, sys};

use crate::card::{Card, Entry, Leftovers, drain};
use crate::support::pair::{buf, bytes};

const ENDINGS: [fn(Qp) -> Option<Qp>; 2] = [|_| None, |mut qp| qp.reset().map(|()| Some(qp)).unwrap()];

#[test]
fn entries_keep_their_order_and_their_fields_through_the_end_of_one_queue_pair() {
    for end in ENDINGS {
        let card = Card::new();
        let (pd, mut cq) = (card.pd(), card.context.cq(512).no_channel().build_extended::<Timestamp>().unwrap());
        let mut qps = [(); 2].map(|()| pd.qp().recv_depth(100).build(&cq, &cq).unwrap());
        (0..200).for_each(|n| qps[n % 2].recv(buf(&pd, b"."), n as u64).unwrap());
        let arrival = |n: u8| Entry { ticks: n.into(), ..card.posted().filled(&[n]) };
        card.play(&cq, (0..150).map(arrival));
        // A batch is under way.
        let mut all: Vec<_> = cq.poll().unwrap().take(10).collect();
        let [first, _second] = qps;
        let _kept = end(first);
        card.play(&cq, (150..200).map(arrival).skip(1).step_by(2));
        all.extend(drain(&mut cq));

        let (arrived, flushed): (Vec<_>, Vec<_>) = all.iter().partition(|done| done.code() == Status::SUCCESS);
        let expected = (0..150).chain((151..200).step_by(2)).map(|n: u8| (n.into(), vec![n], n.into()));
        assert!(arrived.iter().map(|done| (done.token(), bytes(done), done.fields().unwrap().ticks())).eq(expected));
        assert!(flushed.iter().map(|done| done.token()).eq((150..200).step_by(2)));
    }
}

#[test]
fn a_shared_receive_that_is_flushed_late_is_waited_for() {
    for end in ENDINGS {
        let card = Card::new();
        let (pd, mut cq) = (card.pd(), card.cq());
        let mut srq = pd.srq(1).build().unwrap();
        let qp = pd.qp().srq(&srq).build(&cq, &cq).unwrap();
        qp.connect(&qp.endpoint().unwrap()).unwrap();
        srq.recv(buf(&pd, b"half"), 7).unwrap();
        card.state().last_receive = Some(card.posted().flushed().of(qp.number()));
        let kept = end(qp);
        let done = drain(&mut cq).pop().unwrap();
        assert_eq!((done.token(), done.code()), (7, Status::FLUSHED));
        srq.recv(done.into_bufs(), 8).unwrap();
        assert!(kept.is_none_or(|qp| qp.failure().is_none()));
    }
}

#[test]
fn a_driver_that_announces_no_last_receive_is_waited_for_only_once() {
    let card = Card::with(|state| state.withholds_last_request = true);
    let (pd, cq) = (card.pd(), card.cq());
    let (srq, start) = (pd.srq(1).build().unwrap(), Instant::now());
    for _ in 0..30 {
        let qp = pd.qp().send_depth(1).srq(&srq).build(&cq, &cq).unwrap();
        qp.connect(&qp.endpoint().unwrap()).unwrap();
    }
    assert!(start.elapsed() < Duration::from_secs(25));
    assert_eq!(card.live(), ["cq", "pd", "srq"]);
}

#[test]
fn entries_that_efa_cannot_read_do_not_break_the_queue() {
    let card = Card::with(|state| (state.attr.orig_attr.vendor_id, state.leftovers) = (0x1d0f, Leftovers::Unreadable));
    let (pd, mut cq) = (card.pd(), card.cq());
    let [mut first, mut second] = [(); 2].map(|()| card.qp(&pd, &cq));
    second.recv(buf(&pd, b"...."), 9).unwrap();
    (0..3).for_each(|token| first.recv(buf(&pd, b"...."), token).unwrap());
    let later = card.posted();
    card.play(&cq, [card.posted().filled(b"mine")]);
    drop(first);
    card.play(&cq, [later.filled(b"next")]);
    let all: Vec<_> = drain(&mut cq).iter().map(|done| (done.token(), done.code().as_raw(), bytes(done))).collect();
    let flushed = |token| (token, sys::IBV_WC_WR_FLUSH_ERR, Vec::new());
    assert_eq!(all, [(0, 0, b"mine".into()), (9, 0, b"next".into()), flushed(1), flushed(2)]);
}

#[test]
fn dropping_a_queue_pair_does_not_flush_more_than_an_overcommitted_queue_holds() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.context.cq(8).overcommit().no_channel().build().unwrap());
    let mut qp = card.qp(&pd, &cq);
    (0..16).for_each(|token| qp.recv(buf(&pd, b"."), token).unwrap());
    card.calls("");
    drop(qp);
    assert_eq!(card.calls(""), ["destroy_qp"]);
    assert!(drain(&mut cq).iter().map(|done| done.token()).eq(0..16));
}
