//! Extended reliable connections.

use std::os::fd::AsRawFd;

use rdma_verbs::sys::*;
use rdma_verbs::{ErrorKind, RemoteSlice, Request};

use crate::assert_error;
use crate::card::{Card, drain, watched_buf};
use crate::support::pair::buf;

#[test]
fn each_end_gets_the_attributes_that_the_kernel_wants_of_it() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    let sender = pd.qp().xrc_send().build(&cq, &cq).unwrap();
    let receiver = pd.qp().build_xrc_recv(&card.context.xrc_domain().unwrap()).unwrap();
    let step = |state: u32, mask: u32| format!("modify_qp state={state} mask={:#x}", mask | IBV_QP_STATE);
    let init = step(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    let (send, recv) =
        ("create_qp type=9 in=pd receives=0 flags=0x0", "create_qp type=10 in=xrcd receives=0 flags=0x0");
    assert_eq!(card.calls(""), [send, &init, "open_xrcd mask=3 fd=-1 create=true", recv, &init]);

    let (peer, timing) =
        (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT);
    sender.connect(&receiver.endpoint().unwrap()).unwrap();
    let requester = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    assert_eq!(card.calls(""), [step(IBV_QPS_RTR, peer), step(IBV_QPS_RTS, timing | requester)]);
    receiver.connect(&sender.endpoint().unwrap()).unwrap();
    let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    assert_eq!(card.calls(""), [step(IBV_QPS_RTR, peer | responder), step(IBV_QPS_RTS, timing)]);
}

#[test]
fn every_request_names_its_shared_queue() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut qp = pd.qp().xrc_send().build(&cq, &cq).unwrap();
    qp.connect(&qp.endpoint().unwrap()).unwrap();
    let remote = RemoteSlice::new(4096, 8, 77).unwrap();
    qp.post(Request::send(buf(&pd, b"x")).immediate(1).to_srq(11)).unwrap();
    qp.batch(|batch| {
        batch.push(Request::write(b"y", remote).to_srq(12).token(1))?;
        batch.push(Request::fetch_add(buf(&pd, &[0; 8]), remote, 1).token(2).to_srq(13))
    })
    .unwrap();
    let posted = [(); 3].map(|()| card.posted());
    // SAFETY: the union has one member.
    let seen = posted.each_ref().map(|posted| (posted.wr.opcode, unsafe { posted.wr.qp_type.xrc.remote_srqn }));
    assert_eq!(seen, [(IBV_WR_SEND_WITH_IMM, 11), (IBV_WR_RDMA_WRITE, 12), (IBV_WR_ATOMIC_FETCH_AND_ADD, 13)]);
    card.play(&cq, posted.map(|posted| posted.sent()));
    assert_eq!(drain(&mut cq).iter().map(|done| done.token()).collect::<Vec<_>>(), [0, 1, 2]);
    assert_error(qp.recv(buf(&pd, b"x"), 0), ErrorKind::InvalidInput, &["depth of 0"]);
}

#[test]
fn receives_complete_in_any_order_and_an_idle_queue_ends_at_once() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut srq = pd.srq(8).build_xrc(&card.context.xrc_domain().unwrap(), &cq).unwrap();
    assert_eq!(card.calls("create_srq"), ["create_srq_ex mask=0xf type=1 depth=8"]);
    // SAFETY: the queue is alive.
    assert_eq!(srq.xrc_number().unwrap(), unsafe { (*srq.as_raw()).handle });
    (0..2).for_each(|token| srq.recv(buf(&pd, &[0; 8]), token).unwrap());
    let (first, second) = (card.posted(), card.posted());
    card.play(&cq, [second.filled(b"second"), first.filled(b"first")]);
    let all: Vec<_> =
        drain(&mut cq).into_iter().map(|done| (done.token(), done.into_bufs().next().unwrap().to_vec())).collect();
    assert_eq!(all, [(1, b"second".to_vec()), (0, b"first".to_vec())]);
    drop(srq);
    assert_eq!(card.live(), ["cq", "pd"]);
}

#[test]
fn a_queue_with_receives_lives_as_long_as_its_completion_queue_is_polled() {
    let card = Card::new();
    let (pd, mut cq) = (card.pd(), card.cq());
    let mut srq = pd.srq(8).build_xrc(&card.context.xrc_domain().unwrap(), &cq).unwrap();
    let (unused, freed) = watched_buf(&pd);
    srq.recv(buf(&pd, &[0; 8]), 0).unwrap();
    srq.recv(unused, 1).unwrap();
    assert_error(srq.close(), ErrorKind::Busy, &["drop its completion queue"]);
    assert!(drain(&mut cq).is_empty() && card.live().contains(&"srq"));
    card.play(&cq, [card.posted().filled(b"late")]);
    assert_eq!(&drain(&mut cq).remove(0).into_bufs().next().unwrap()[..], b"late");
    assert!(!freed.get());
    drop(cq);
    assert!(freed.get());
}

#[test]
fn closing_after_the_completion_queue_returns_the_buffers() {
    let card = Card::new();
    let mut srq = card.pd().srq(8).build_xrc(&card.context.xrc_domain().unwrap(), &card.cq()).unwrap();
    srq.recv(buf(srq.pd(), b"unused"), 0).unwrap();
    assert_eq!(srq.close().unwrap().count(), 1);
}

#[test]
fn a_shared_domain_is_named_by_a_file_and_its_queue_pairs_by_number() {
    let card = Card::new();
    let (pd, file) = (card.pd(), std::fs::File::open("/dev/null").unwrap());
    let domain = card.context.shared_xrc_domain(&file).unwrap();
    assert_eq!(pd.qp().open_xrc_recv(&domain, 321).unwrap().number(), 321);
    let opened = format!("open_xrcd mask=3 fd={} create=true", file.as_raw_fd());
    assert_eq!(card.calls(""), [&opened, "open_qp mask=0xb number=321 type=10", "destroy_qp"]);
    card.refuse("open_qp", libc::EINVAL);
    assert_error(pd.qp().open_xrc_recv(&domain, 5), ErrorKind::InvalidInput, &["queue pair 5", "card0"]);
}

#[test]
fn what_does_not_go_with_xrc_is_refused() {
    let (card, other) = (Card::new(), Card::new());
    let (pd, cq, domain) = (card.pd(), card.cq(), card.context.xrc_domain().unwrap());
    let (mut xrc, plain) = (pd.srq(8).build_xrc(&domain, &cq).unwrap(), pd.srq(8).build().unwrap());
    assert_error(pd.srq(249).build_xrc(&domain, &cq), ErrorKind::CqTooSmall, &["249", "256"]);
    assert_error(pd.srq(8).datagram().build_xrc(&domain, &cq), ErrorKind::InvalidInput, &["datagram"]);
    assert_error(pd.srq(8).build_xrc(&domain, &other.cq()), ErrorKind::InvalidInput, &["another Context"]);
    assert_error(other.pd().qp().build_xrc_recv(&domain), ErrorKind::InvalidInput, &["another Context"]);
    assert_error(pd.qp().srq(&xrc).build(&cq, &cq), ErrorKind::InvalidInput, &["XRC domain"]);
    assert_error(pd.qp().srq(&plain).xrc_send().build(&cq, &cq), ErrorKind::InvalidInput, &["QpBuilder::srq"]);
    assert_error(plain.xrc_number(), ErrorKind::InvalidInput, &["build_xrc"]);
    assert_error(xrc.resize(16), ErrorKind::Unsupported, &["XRC"]);
}
