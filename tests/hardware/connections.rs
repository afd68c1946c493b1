//! Options of a queue pair that the model lacks.

use rdma_verbs::{ErrorKind, Op, RateLimit};

use crate::assert_error;
use crate::card::Card;

#[test]
fn a_refused_thread_domain_leaves_nothing() {
    let card = Card::new();
    let pd = card.pd();
    card.refuse("alloc_parent_domain", libc::ENOMEM);
    assert_error(pd.thread_domain(), ErrorKind::Exhausted, &["parent domain", "card0"]);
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
