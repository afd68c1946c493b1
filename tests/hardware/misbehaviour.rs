//! Providers that refuse, fail or report what the crate has never heard of. No buffer is lost, or freed too early.

use std::time::Duration;

use rdma_verbs::{Access, Completion, ErrorKind, MwType, Op, Request, Status, Subject, sys};

use crate::assert_error;
use crate::card::{BadPost, Card, drain};
use crate::support::pair::{buf, bytes, fails};
use crate::support::watched::watched_buf;

fn outcomes(all: Vec<Completion>) -> Vec<(u64, Status, usize)> {
    all.into_iter().map(|done| (done.token(), done.code(), done.into_bufs().count())).collect()
}

#[test]
fn a_list_refused_in_the_middle_fails_the_queue_pair_and_returns_every_buffer() {
    // siw returns 0 in this case.
    for (code, signalled) in [libc::ENOMEM, -libc::EINVAL, 0].into_iter().flat_map(|code| [(code, 1), (code, 3)]) {
        let card = Card::new();
        let (pd, mut cq) = (card.pd(), card.cq());
        let mut qp = card.qp(&pd, &cq);
        card.state().bad_post = Some(BadPost { after: 2, code, sets_bad_wr: true });
        let request = |n: u8| Request::send(buf(&pd, &[n])).token(n.into()).signalled(n == signalled);
        qp.batch(|batch| (0..5).try_for_each(|n| batch.push(request(n)))).unwrap();
        assert_error(qp.send(b"x", 0), ErrorKind::QpFailed, &["ibv_post_send", "card0"]);
        let [_, second] = [(); 2].map(|()| card.posted());
        if signalled == 1 {
            assert!(drain(&mut cq).is_empty(), "the device has yet to report the request that it took");
            card.play(&cq, [second.flushed()]);
        }
        let all = drain(&mut cq);
        assert!(all.iter().all(|done| done.code() == Status::FLUSHED));
        assert_eq!(all.iter().map(Completion::requests).sum::<u32>(), 5);
        assert_eq!(all.iter().flat_map(bytes).collect::<Vec<_>>(), [0, 1, 2, 3, 4]);
    }
}

#[test]
fn a_refused_request_of_any_queue_comes_back() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let (mut qp, mut srq) = (card.qp(&pd, &cq), pd.srq(1).build().unwrap());
    for queue in 0..3 {
        card.state().bad_post = Some(BadPost { after: 0, code: libc::EINVAL, sets_bad_wr: true });
        let buf = buf(&pd, b"back");
        let posted = match queue {
            0 => qp.send(buf, 0),
            1 => qp.recv(buf, 0),
            _ => srq.recv(buf, 0),
        };
        assert_eq!(&posted.unwrap_err().value.next().unwrap()[..], b"back");
    }
    srq.recv(buf(&pd, b"room"), 0).unwrap();
    drop(qp);
    assert!(drain(&mut cq).is_empty());
}

#[test]
fn a_failure_without_bad_wr_keeps_the_buffer_until_the_device_reports_it() {
    for op in [Op::Send, Op::Recv] {
        let card = Card::new();
        let (pd, mut cq) = (card.pd(), card.cq());
        let (mut qp, (buf, freed)) = (card.qp(&pd, &cq), watched_buf(&pd));
        card.state().bad_post = Some(BadPost { after: 0, code: libc::EINVAL, sets_bad_wr: false });
        if op == Op::Send { qp.send(buf, 7) } else { qp.recv(buf, 7) }.unwrap();
        assert_error(qp.send(b"x", 0), ErrorKind::QpFailed, &["ibv_post_", "card0"]);
        assert!(drain(&mut cq).is_empty() && drain(&mut cq).is_empty() && !freed());
        card.play(&cq, [card.posted().flushed()]);
        assert_eq!(outcomes(drain(&mut cq)), [(7, Status::FLUSHED, 1)]);
        assert!(freed());
    }
}

#[test]
fn memory_that_cannot_be_deregistered_is_leaked() {
    let card = Card::new();
    let (buf, freed) = watched_buf(&card.pd());
    card.refuse_always("dereg_mr", libc::EBUSY);
    drop(buf);
    assert!(!freed());
    let memory = card.context.alloc_device_memory(4).unwrap();
    drop((card.pd().register_device_memory(&memory, Access::empty()).unwrap(), memory));
    card.assert_leaked(&["dm", "mr", "mr", "pd", "pd"]);
}

#[test]
fn a_shared_receive_that_may_have_been_taken_is_not_reported_as_refused() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut srq = pd.srq(2).build().unwrap();
    let _qp = pd.qp().srq(&srq).build(&cq, &cq).unwrap();
    card.state().bad_post = Some(BadPost { after: 0, code: libc::EIO, sets_bad_wr: false });
    srq.recv(buf(&pd, b"...."), 7).unwrap();
    let refused = fails(srq.recv(buf(&pd, b"back"), 8), ErrorKind::DeviceFailed, &["ibv_post_srq_recv", "card0"]);
    assert_eq!(refused.value.count(), 1);
    card.play(&cq, [card.posted().filled(b"late")]);
    assert_eq!(
        drain(&mut cq).iter().map(|done| (done.token(), bytes(done))).collect::<Vec<_>>(),
        [(7, b"late".into())]
    );
}

#[test]
fn a_binding_that_fails_names_its_call_and_comes_back() {
    let card = Card::with(|state| state.attr.orig_attr.device_cap_flags |= sys::IBV_DEVICE_MEM_WINDOW);
    let (pd, cq) = (card.pd(), card.cq());
    let mut qp = card.qp(&pd, &cq);
    card.refuse("bind_mw", libc::EINVAL);
    let lent = qp.lend(pd.alloc_mw(MwType::One).unwrap(), buf(&pd, b"back"), Access::REMOTE_WRITE, 0);
    assert_eq!(*fails(lent, ErrorKind::InvalidInput, &["ibv_bind_mw", "card0"]).value.1, *b"back");
    assert_eq!(qp.in_flight(), 0);
}

#[test]
fn after_a_poll_error_buffers_come_back_once_the_queue_pair_is_gone() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let (mut qp, (buf, freed)) = (card.qp(&pd, &cq), watched_buf(&pd));
    qp.recv(buf, 7).unwrap();
    assert!(drain(&mut cq).is_empty());
    card.refuse("poll_cq", libc::EIO);
    assert_error(cq.poll(), ErrorKind::DeviceFailed, &["card0"]);
    // The provider is not asked again, since its entries may name slots that are gone by then.
    card.play(&cq, [card.posted().filled(b"late")]);
    assert_error(cq.poll(), ErrorKind::DeviceFailed, &["card0"]);
    assert!(!freed());
    drop(qp);
    assert_eq!(outcomes(cq.poll().unwrap().collect()), [(7, Status::FLUSHED, 1)]);
    assert_error(cq.poll(), ErrorKind::DeviceFailed, &["card0"]);
}

#[test]
fn an_error_in_extended_polling_is_reported() {
    let card = Card::new();
    let mut cq = card.context.cq(4).no_channel().build_extended::<()>().unwrap();
    card.refuse("poll", libc::EINVAL);
    assert_error(cq.poll(), ErrorKind::DeviceFailed, &["card0"]);
    assert_eq!(card.calls("poll"), ["poll start"]);
}

#[test]
fn values_from_a_newer_device_are_passed_on() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut qp = card.qp(&pd, &cq);
    (0..3).for_each(|token| qp.recv(buf(&pd, b"four"), token).unwrap());
    let entries = [(0, 0x4242, 4), (0, sys::IBV_WC_RECV, u32::MAX), (9999, 0, 4)];
    card.play(&cq, entries.map(|(status, opcode, len)| card.posted().entry(status, opcode, len)));
    let all = drain(&mut cq);
    assert_eq!(all.iter().map(|done| done.bufs().iter().next().unwrap().len()).collect::<Vec<_>>(), [0, 4, 0]);
    assert_eq!(format!("{:?}", all[2].code()), "Status(9999)");
    assert_error(all[2].status(), ErrorKind::RequestFailed, &["a receive"]);

    card.state().events.push_back(9999);
    let event = card.context.events().unwrap().wait(Duration::ZERO).unwrap().unwrap();
    assert_eq!((event.kind.as_raw(), event.subject), (9999, Subject::Device));
    card.state().link_layer = 99;
    assert_eq!(card.context.port(1).unwrap().link_layer.as_raw(), 99);
}
