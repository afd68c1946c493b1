//! Thread domains, and the options of a connection.

use rdma_verbs::{Ece, ErrorKind, Op, RateLimit, Request, Status};

use crate::assert_error;
use crate::card::{Card, MELLANOX, drain};
use crate::support::pair::buf;

#[test]
fn a_local_queue_pair_is_in_the_parent_domain_and_takes_ordinary_buffers() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let domain = pd.thread_domain().unwrap();
    let mut qp = pd.qp().build_local(&domain, &cq, &cq).unwrap();
    assert_eq!(card.calls("create_qp"), ["create_qp type=2 in=parent receives=16 flags=0x0"]);
    drop(domain);
    qp.connect(&qp.endpoint().unwrap()).unwrap();
    qp.recv(buf(&pd, &[0; 8]), 1).unwrap();
    qp.batch(|batch| batch.push(Request::send(buf(&pd, b"out")).token(2))).unwrap();
    card.play(&cq, [card.posted().filled(b"in")]);
    drop(qp);
    let all: Vec<_> = std::thread::scope(|scope| scope.spawn(|| drain(&mut cq)).join().unwrap());
    let all: Vec<_> = all.into_iter().map(|done| (done.code(), done.into_bufs().next().unwrap().to_vec())).collect();
    assert_eq!(all, [(Status::SUCCESS, b"in".to_vec()), (Status::FLUSHED, b"out".to_vec())]);
    assert_eq!(card.live(), ["cq", "pd"]);
}

#[test]
fn the_pd_of_a_local_queue_pair_makes_locked_queue_pairs() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    let local = pd.qp().build_local(&pd.thread_domain().unwrap(), &cq, &cq).unwrap();
    card.calls("");
    local.pd().qp().build(&cq, &cq).unwrap();
    assert_eq!(card.calls("create_qp"), ["create_qp type=2 in=pd receives=16 flags=0x0"]);
}

#[test]
fn a_refused_thread_domain_leaves_nothing() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    card.refuse("alloc_parent_domain", libc::ENOMEM);
    assert_error(pd.thread_domain(), ErrorKind::Exhausted, &["parent domain", "card0"]);
    let built = pd.qp().build_local(&card.pd().thread_domain().unwrap(), &cq, &cq);
    assert_error(built, ErrorKind::InvalidInput, &["another protection domain"]);
}

#[test]
fn ece_options_reach_the_queue_pair_and_come_back() {
    let card = Card::new();
    let cq = card.cq();
    let qp = card.pd().qp().build(&cq, &cq).unwrap();
    let ece = Ece { vendor_id: MELLANOX, options: 0x3000_0002 };
    qp.set_ece(ece).unwrap();
    assert_eq!(qp.ece().unwrap(), ece);
    assert_error(qp.set_ece(Ece { vendor_id: 0x8086, options: 1 }), ErrorKind::InvalidInput, &["8086", "card0"]);
}

#[test]
fn a_rate_limit_is_held_against_the_devices_range() {
    let card = Card::new();
    let qp = card.qp(&card.pd(), &card.cq());
    let limit = RateLimit { kilobits_per_second: 25_000, burst: 9000, packet: 1500 };
    qp.limit_rate(limit).unwrap();
    qp.limit_rate(RateLimit::default()).unwrap();
    let too_slow = qp.limit_rate(RateLimit { kilobits_per_second: 9, ..limit });
    assert_error(too_slow, ErrorKind::InvalidInput, &["cannot be 9", "10 to 100000000"]);
    let expected = ["rate_limit rate=25000 burst=9000 packet=1500", "rate_limit rate=0 burst=0 packet=0"];
    assert_eq!(card.calls("rate_limit"), expected);
}

#[test]
fn data_in_order_asks_for_the_operation() {
    let card = Card::new();
    let qp = card.qp(&card.pd(), &card.cq());
    assert_eq!(
        [Op::Write, Op::Send, Op::Read, Op::FetchAdd].map(|op| qp.data_in_order(op)),
        [true, false, false, false]
    );
    assert_eq!(card.calls("data_in_order"), [0, 2, 4].map(|opcode| format!("data_in_order opcode={opcode} flags=0")));
}

#[test]
fn blocking_own_multicast_is_a_creation_flag() {
    let card = Card::new();
    let cq = card.cq();
    card.pd().qp().datagram().block_own_multicast().build(&cq, &cq).unwrap();
    assert_eq!(card.calls("create_qp"), ["create_qp type=4 in=pd receives=16 flags=0x2"]);
}
