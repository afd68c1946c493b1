//! Clocks of other widths than mlx5's, and the fields of raw packets.

use std::time::{Duration, SystemTime};

use rdma_verbs::{Cq, ErrorKind, Fields, FlowTag, Timestamp, Vlan, WallClock, sys};

use crate::assert_error;
use crate::card::{Card, Entry, drain};
use crate::support::pair::buf;

const TURN: u64 = 1 << 48;

fn extended<F: Fields>(card: &Card) -> Cq<F> {
    card.context.cq(256).no_channel().build_extended().unwrap()
}

#[test]
fn timestamps_subtract_at_the_clock_rate_across_a_wrap() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), extended::<Timestamp>(&card));
    let flags = 0x7f | sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
    assert_eq!(card.calls("create_cq_ex"), [format!("create_cq_ex flags={flags:#x}")]);
    let mut qp = card.qp(&pd, &cq);
    // The last has bits above the mask, as devices may leave.
    for ticks in [TURN - 156_250, TURN - 1, 0xabc << 48 | 312_500] {
        qp.send(b"x", 0).unwrap();
        card.play(&cq, [Entry { ticks, ..card.posted().sent() }]);
    }
    let times: Vec<_> = drain(&mut cq).iter().map(|done| *done.fields().unwrap()).collect();
    assert_eq!((times[2].ticks(), times[2].kilohertz()), (312_500, 156_250));
    assert_eq!(times[1] - times[0], Duration::from_nanos(999_993));
    assert_eq!(times[2] - times[0], Duration::from_millis(3));

    card.state().now = 312_500 + 156_250_000 * 7;
    assert_eq!(card.context.now().unwrap() - times[2], Duration::from_secs(7));
    assert_eq!(card.calls("query_rt"), ["query_rt_values mask=1"]);
}

#[test]
fn a_clock_of_64_bits_does_not_overflow() {
    let card =
        Card::with(|state| (state.attr.completion_timestamp_mask, state.attr.hca_core_clock) = (u64::MAX, 1_000_000));
    let start = card.context.now().unwrap();
    card.state().now = i64::MAX;
    assert_eq!(card.context.now().unwrap() - start, Duration::from_nanos(i64::MAX as u64));
}

#[test]
fn each_receive_has_its_own_fields_in_batches_of_any_length() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), extended::<(WallClock, Vlan, FlowTag)>(&card));
    let mut qp = pd.qp().raw_packet().recv_depth(40).build(&cq, &cq).unwrap();
    for n in 0..40 {
        qp.recv(buf(&pd, &[0; 8]), n.into()).unwrap();
        let entry = card.posted().filled(&[n; 3]);
        card.play(
            &cq,
            [Entry { wall_clock: 1_000 * u64::from(n), vlan: 100 + u16::from(n), tag: 7 * u32::from(n), ..entry }],
        );
    }
    let all = drain(&mut cq);
    assert_eq!(all.len(), 40);
    assert_eq!(all[5].fields().unwrap().0 - all[2].fields().unwrap().0, Duration::from_micros(3));
    for (n, done) in (0..).zip(all) {
        let time = WallClock(SystemTime::UNIX_EPOCH + Duration::from_micros(n.into()));
        assert_eq!(done.fields(), Some(&(time, Vlan(100 + u16::from(n)), FlowTag(7 * u32::from(n)))));
        assert_eq!((done.token(), &done.into_bufs().next().unwrap()[..]), (n.into(), &[n; 3][..]));
    }
}

#[test]
fn a_field_that_the_provider_refuses_is_named() {
    let card = Card::new();
    card.refuse("create_cq_ex", libc::EOPNOTSUPP);
    let built = card.context.cq(1).no_channel().build_extended::<(WallClock, Vlan)>();
    assert_error(built, ErrorKind::Unsupported, &["card0", "(WallClock, Vlan)"]);
}
