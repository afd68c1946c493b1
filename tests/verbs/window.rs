//! Lending buffers through memory windows.

use rdma_verbs::*;

use crate::support::TestDevice;
use crate::support::pair::*;

fn devices_and_types() -> impl Iterator<Item = (TestDevice, MwType)> {
    [(Features::WINDOWS_TYPE_1, MwType::One), (Features::WINDOWS_TYPE_2, MwType::Two)]
        .into_iter()
        .flat_map(|(feature, kind)| devices_with(feature).into_iter().map(move |device| (device, kind)))
}

fn lend(lender: &mut End, window: Mw, buf: Buf, access: Access) -> Loan {
    let loan = lender.qp.lend(window, buf, access, 1).unwrap();
    let done = lender.done();
    assert_eq!((done.op(), done.token()), (Op::Lend, 1));
    loan
}

/// A connection whose second end has lent eight dots.
fn lent(device: &TestDevice, kind: MwType, access: Access) -> (End, End, Loan) {
    let (borrower, mut lender) = device.pair();
    let (window, buf) = (lender.pd.alloc_mw(kind).unwrap(), lender.buf(b"........"));
    let loan = lend(&mut lender, window, buf, access);
    (borrower, lender, loan)
}

#[track_caller]
fn expect_closed(borrower: &mut End, remote: RemoteSlice) {
    borrower.qp.write(b"x", remote, 0).unwrap();
    fails(borrower.next().status(), ErrorKind::RemoteAccess, &["remote access error", "key"]);
}

#[test]
fn a_window_is_lent_recalled_and_lent_again_with_no_copy() {
    for (device, kind) in devices_and_types() {
        let (mut borrower, mut lender) = device.pair();
        let (mut window, mut buf) = (lender.pd.alloc_mw(kind).unwrap(), lender.buf(&[0; 3]).split_at(2).unwrap().0);
        let (address, mut remote) = (buf.as_ptr(), None);
        // More rounds than a window has keys.
        for round in 0..260u16 {
            let loan = lend(&mut lender, window, buf, Access::REMOTE_WRITE);
            borrower.qp.write(&round.to_be_bytes(), *remote.insert(loan.remote()), 0).unwrap();
            borrower.succeeds();
            lender.qp.recall(&loan, 2).unwrap();
            let loan = fails(loan.reclaim(), ErrorKind::Busy, &["poll"]).value;
            assert_eq!(lender.done().op(), Op::Recall);
            let back = loan.reclaim().unwrap();
            (buf, window) = (back.0, back.1.expect("a recalled window is kept"));
            assert_eq!((&*buf, buf.as_ptr()), (&round.to_be_bytes()[..], address));
        }
        expect_closed(&mut borrower, remote.unwrap());
    }
}

#[test]
fn a_window_that_the_peer_closed_comes_back_without_deallocation() {
    for device in devices_with(Features::WINDOWS_TYPE_2 | Features::SEND_WITH_INVALIDATE) {
        let (mut borrower, mut lender) = device.pair();
        let (mut window, mut buf) = (lender.pd.alloc_mw(MwType::Two).unwrap(), lender.buf(&[0; 2]));
        let mut remote = None;
        for round in 0..260u16 {
            lender.qp.recv(lender.buf(&[0; 4]), 0).unwrap();
            let loan = lend(&mut lender, window, buf, Access::REMOTE_WRITE);
            borrower.qp.write(&round.to_be_bytes(), *remote.insert(loan.remote()), 0).unwrap();
            borrower.qp.post(Request::send(b"done").invalidate(loan.remote().rkey())).unwrap();
            let done = lender.done();
            assert_eq!((done.invalidated_key(), done.immediate()), (Some(loan.remote().rkey()), None));
            let back = loan.reclaim().unwrap();
            (buf, window) = (back.0, back.1.unwrap_or_else(|| panic!("deallocated in round {round}")));
            assert_eq!(*buf, round.to_be_bytes());
            assert_eq!((borrower.done().op(), borrower.done().op()), (Op::Write, Op::Send));
        }
        expect_closed(&mut borrower, remote.unwrap());
    }
}

#[test]
fn reclaiming_or_dropping_an_open_loan_closes_it() {
    for (device, kind) in devices_and_types() {
        let (mut borrower, _lender, loan) = lent(&device, kind, Access::REMOTE_WRITE);
        let (remote, (buf, window)) = (loan.remote(), loan.reclaim().unwrap());
        expect_closed(&mut borrower, remote);
        assert!(window.is_none() && *buf == *b"........");

        let (mut borrower, _lender, loan) = lent(&device, kind, Access::REMOTE_WRITE);
        let remote = loan.remote();
        drop(loan);
        expect_closed(&mut borrower, remote);
    }
}

#[test]
fn a_window_gives_only_its_rights() {
    for (device, kind) in devices_and_types() {
        let (mut borrower, _lender, loan) = lent(&device, kind, Access::REMOTE_READ);
        borrower.qp.read(borrower.buf(&[0; 8]), loan.remote(), 0).unwrap();
        assert_eq!(bytes(&borrower.done()), b"........");
        expect_closed(&mut borrower, loan.remote());
        assert_eq!(&*loan.reclaim().unwrap().0, b"........");
    }
}

#[test]
fn a_window_does_not_reach_the_neighbouring_buffers() {
    for (device, kind) in devices_and_types() {
        for shift in [-1, 8] {
            let (mut borrower, mut lender) = device.pair();
            let mut bufs = lender.pd.alloc(24).unwrap().into_bufs(8).unwrap();
            let window = lender.pd.alloc_mw(kind).unwrap();
            let loan = lend(&mut lender, window, bufs.remove(1), Access::REMOTE_WRITE);
            let beside = RemoteSlice::new(loan.remote().addr().wrapping_add_signed(shift), 1, loan.remote().rkey());
            borrower.qp.write(b"all mine", loan.remote(), 0).unwrap();
            borrower.succeeds();
            expect_closed(&mut borrower, beside.unwrap());
            assert!(bufs.iter().all(|buf| **buf == [0; 8]));
            drop(bufs);
            assert_eq!(loan.reclaim().unwrap().0.into_mr().unwrap()[8..16], *b"all mine");
        }
    }
}

#[test]
fn a_loan_outlives_its_queue_pair() {
    for (device, kind) in devices_and_types() {
        let (_borrower, lender, loan) = lent(&device, kind, Access::REMOTE_WRITE);
        drop(lender);
        let region = loan.reclaim().unwrap().0.into_mr().unwrap();
        assert_eq!(&*region.freeze(Access::REMOTE_READ).unwrap(), b"........");
    }
}

#[test]
fn a_refused_loan_returns_the_window_and_the_buffer() {
    for (device, kind) in devices_and_types() {
        let (mut borrower, _lender, loan) = lent(&device, kind, Access::REMOTE_READ);
        fails(borrower.qp.recall(&loan, 0), ErrorKind::InvalidInput, &["does not have"]);
        let (mut end, access) = (node(&device.open(), |qp| qp), Access::REMOTE_READ);
        let empty = end.qp.lend(end.pd.alloc_mw(kind).unwrap(), end.buf(b""), access, 0);
        let (window, _) = fails(empty, ErrorKind::InvalidInput, &["empty"]).value;
        let foreign = end.qp.lend(window, borrower.buf(b"x"), access, 0);
        let (window, _) = fails(foreign, ErrorKind::InvalidInput, &["one domain"]).value;
        let (window, buf) =
            fails(end.qp.lend(window, end.buf(b"x"), access, 0), ErrorKind::NotConnected, &["not connected yet"]).value;
        assert_eq!((window.kind(), &*buf), (kind, &b"x"[..]));
    }
}

#[test]
fn only_a_window_of_type_1_is_open_to_the_domains_other_connections() {
    for (device, kind) in devices_and_types() {
        let (_borrower, lender, loan) = lent(&device, kind, Access::REMOTE_WRITE);
        let (mut stranger, other) =
            (node(&device.open(), |qp| qp), lender.pd.qp().build(&lender.cq, &lender.cq).unwrap());
        let _ids = device.link(&stranger.qp, &other);
        stranger.qp.write(b"stranger", loan.remote(), 0).unwrap();
        assert_eq!(stranger.next().status().is_ok(), kind == MwType::One);
        assert_eq!(&*loan.reclaim().unwrap().0, if kind == MwType::One { b"stranger" } else { b"........" });
    }
}

#[test]
fn a_window_takes_atomics() {
    for (device, kind) in devices_and_types().filter(|(device, _)| device.has(Features::ATOMICS)) {
        let (mut borrower, _lender, loan) = lent(&device, kind, Access::REMOTE_ATOMIC);
        let [old, new] = [*b"........", *b"swapped!"].map(u64::from_ne_bytes);
        borrower.qp.post(Request::compare_swap(borrower.buf(&[0; 8]), loan.remote(), old, new)).unwrap();
        assert_eq!(bytes(&borrower.done()), b"........");
        assert_eq!(&*loan.reclaim().unwrap().0, b"swapped!");
    }
}
