//! Providers that grant less, report less or can do less than rxe's, each as its source has it.

use rdma_verbs::{Access, ErrorKind, Features, Op, QpState, Request, Status, Timestamp, sys};

use crate::assert_error;
use crate::card::{BadPost, Card, drain};
use crate::support::pair::{buf, bytes, fails};

const BROADCOM: u32 = 0x14e4;
const CHELSIO: u32 = 0x1425;
const AMAZON: u32 = 0x1d0f;
const HUAWEI: u32 = 0x19e5;
const INTEL: u32 = 0x8086;
const MICROSOFT: u32 = 0x1414;

fn mlx4() -> Card {
    Card::with(|state| state.attr.orig_attr.vendor_part_id = 0x1003)
}

#[test]
fn a_read_depth_of_zero_holds_though_the_card_reports_more() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    let mut qp = pd.qp().build(&cq, &cq).unwrap();
    let mut peer = qp.endpoint().unwrap();
    peer.read_depth = 0;
    qp.connect(&peer).unwrap();
    let remote = pd.alloc_shared(8, Access::REMOTE_READ).unwrap().remote();
    fails(qp.read(buf(&pd, b"x"), remote, 0), ErrorKind::Unsupported, &["READ depth is 0"]);
}

#[test]
fn an_empty_request_carries_no_segment_of_another() {
    let card = Card::of(HUAWEI);
    let (pd, cq) = (card.pd(), card.cq());
    let (mut qp, remote) = (card.qp(&pd, &cq), pd.alloc_shared(8, Access::REMOTE_READ).unwrap().remote());
    let read = |bytes: &[u8]| Request::read(buf(&pd, bytes), remote);
    [read(b"full"), read(b"")].into_iter().for_each(|request| qp.post(request).unwrap());
    qp.batch(|batch| [read(b""), read(b"full")].into_iter().try_for_each(|request| batch.push(request))).unwrap();
    let posted = [(); 4].map(|()| card.posted());
    assert_eq!(posted.each_ref().map(|posted| posted.sges.len()), [1, 0, 0, 1]);
    assert_eq!([posted[1].first, posted[2].first], [Some((0, 0, 0)); 2]);
}

#[test]
fn inline_data_is_what_was_granted() {
    let hns = Card::of(HUAWEI);
    hns.state().grant = Some(|_, cap| (cap.max_inline_data = cap.max_inline_data.min(32), 0).1);
    let omni_path = Card::of(0x1175);
    omni_path.state().grant = Some(|_, cap| (cap.max_inline_data = 0, 0).1);
    for (card, most) in [(hns, 32), (omni_path, 0), (Card::of(MICROSOFT), 0)] {
        let (pd, cq) = (card.pd(), card.cq());
        let mut qp = card.qp(&pd, &cq);
        assert_eq!((qp.max_inline(), pd.max_inline().unwrap()), (most, most));
        fails(qp.send(&[0; 33], 0), ErrorKind::InlineTooLarge, &[&format!("max_inline = {most}")]);
        let built = pd.qp().max_inline(80).build(&cq, &cq);
        assert_error(built, ErrorKind::InlineTooLarge, &["cannot be 80", &format!("allows {most} ")]);
    }
}

#[test]
fn a_capacity_that_is_cut_or_refused_is_named_with_its_limit() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    card.state().grant = Some(|_, cap| {
        (cap.max_recv_wr, cap.max_recv_sge) = (cap.max_recv_wr.min(40), cap.max_recv_sge.min(4));
        if cap.max_send_wr * (cap.max_inline_data + 36) > 6000 { libc::EINVAL } else { 0 }
    });
    let refused =
        |builder: rdma_verbs::QpBuilder, words| assert_error(builder.build(&cq, &cq), ErrorKind::InvalidInput, words);
    refused(pd.qp().recv_depth(41), &["recv_depth cannot be 41", "allows 40"]);
    refused(pd.qp().send_depth(200), &["send_depth cannot be 200", "allows 166"]);
    let datagrams = pd.qp().datagram().max_recv_sge(4).build(&cq, &cq);
    assert_error(datagrams, ErrorKind::InvalidInput, &["max_recv_sge cannot be 4", "allows 3"]);
    assert_eq!(pd.qp().send_depth(100).build(&cq, &cq).unwrap().max_inline(), 24);
    let explicit = pd.qp().send_depth(100).max_inline(25).build(&cq, &cq);
    assert_error(explicit, ErrorKind::InlineTooLarge, &["allows 24 with a send_depth of 100"]);
}

#[test]
fn efa_claims_only_what_it_has() {
    let card = Card::with(|state| {
        (state.attr.orig_attr.vendor_id, state.transport) = (AMAZON, Some(sys::IBV_TRANSPORT_UNSPECIFIED));
        let local = sys::IBV_QP_STATE | sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_CAP;
        state.queryable = Some(local | sys::IBV_QP_QKEY | sys::IBV_QP_SQ_PSN | sys::IBV_QP_RNR_RETRY);
        state.grant = Some(|kind, cap| match (kind, cap.max_inline_data) {
            (sys::IBV_QPT_UD, ..=32) => 0,
            (sys::IBV_QPT_UD, _) => libc::EINVAL,
            _ => libc::EOPNOTSUPP,
        });
    });
    let lacking = Features::RELIABLE | Features::CONNECT_BY_HAND | Features::READ_INTO_BUF;
    assert!(!card.context.capabilities().features.intersects(lacking | Features::ACCEPTOR_SENDS_FIRST));
    let (pd, cq) = (card.pd(), card.cq());
    assert_error(pd.qp().build(&cq, &cq), ErrorKind::Unsupported, &["(RC)", "Features::RELIABLE"]);
    let qp = pd.qp().datagram().build(&cq, &cq).unwrap();
    assert_eq!((qp.max_inline(), pd.max_inline().unwrap()), (32, 32));
    assert_eq!(qp.query().unwrap().state, QpState::READY_TO_SEND);
}

#[test]
fn a_flag_of_the_kernels_is_no_feature_if_the_provider_lacks_it() {
    let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
    let (invalidate, unreliable) = (Features::SEND_WITH_INVALIDATE, Features::UNRELIABLE);
    for (vendor_id, max_sge, max_srq, lacking) in [
        (HUAWEI, 8, 16, Features::empty()),
        (BROADCOM, 8, 16, windows | invalidate),
        (CHELSIO, 8, 16, windows),
        (MICROSOFT, 8, 0, unreliable),
        // MANA on Linux 6.12, and erdma.
        (0, 8, 0, unreliable),
        (0x1ded, 1, 0, unreliable),
    ] {
        let card = Card::with(|state| {
            let attr = &mut state.attr.orig_attr;
            (attr.vendor_id, attr.max_sge, attr.max_srq) = (vendor_id, max_sge, max_srq);
            attr.device_cap_flags =
                sys::IBV_DEVICE_MEM_WINDOW | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B | sys::IBV_DEVICE_MEM_MGT_EXTENSIONS;
        });
        assert_eq!(
            (windows | invalidate | unreliable) - card.context.capabilities().features,
            lacking,
            "{vendor_id:x}"
        );
        if lacking == unreliable {
            let cq = card.cq();
            assert_error(card.pd().qp().datagram().build(&cq, &cq), ErrorKind::Unsupported, &["UNRELIABLE"]);
        }
    }
}

#[test]
fn a_transport_that_is_refused_as_invalid_is_unsupported() {
    let card = Card::of(BROADCOM);
    card.state().grant = Some(|kind, _| if kind == sys::IBV_QPT_UC { libc::EINVAL } else { 0 });
    let cq = card.cq();
    assert_error(card.pd().qp().unreliable().build(&cq, &cq), ErrorKind::Unsupported, &["card0", "(UC)"]);
}

#[test]
fn irdma_is_not_reset_and_goes_on_working() {
    let card = Card::of(INTEL);
    let (pd, cq) = (card.pd(), card.cq());
    let mut qp = card.qp(&pd, &cq);
    assert_error(qp.reset(), ErrorKind::Unsupported, &["card0 cannot reset"]);
    qp.send(buf(&pd, b"still"), 0).unwrap();
    assert_eq!(qp.query().unwrap().state, QpState::READY_TO_SEND);
}

#[test]
fn mlx4_is_not_taken_for_mlx5() {
    let card = mlx4();
    let (pd, cq) = (card.pd(), card.cq());
    let (mut qp, memory) = (card.qp(&pd, &cq), card.context.alloc_device_memory(8).unwrap());
    let region = qp.attach(&pd.register_device_memory(&memory, Access::empty()).unwrap()).unwrap();
    qp.recv(region.span(..).unwrap(), 0).unwrap();
    assert_error(pd.thread_domain(), ErrorKind::Unsupported, &["mlx5"]);
}

#[test]
fn mlx4_is_not_asked_for_a_timestamp_and_a_lid_together() {
    let card = mlx4();
    let (pd, mut cq) = (card.pd(), card.context.cq(64).no_channel().build_extended::<Timestamp>().unwrap());
    let flags = u32::from_str_radix(card.calls("create_cq_ex")[0].split("0x").nth(1).unwrap(), 16).unwrap();
    let asked = sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | sys::IBV_WC_EX_WITH_SLID | sys::IBV_WC_EX_WITH_SL;
    assert_eq!(flags & asked, sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP);
    let mut qp = pd.qp().datagram().build(&cq, &cq).unwrap();
    qp.recv(buf(&pd, b"...."), 0).unwrap();
    let mut entry = card.posted().entry(sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV, 44);
    (entry.ticks, entry.wc.slid) = (77, 5);
    card.play(&cq, [entry]);
    let done = drain(&mut cq).remove(0);
    assert_eq!((done.fields().unwrap().ticks(), done.source().unwrap().lid), (77, 0));
}

#[test]
fn a_post_that_is_refused_as_the_peer_closes_says_that_the_queue_pair_has_failed() {
    for (op, code) in [(Op::Send, -libc::EINVAL), (Op::Recv, -libc::EIO)] {
        let card = Card::of(CHELSIO);
        let (pd, cq) = (card.pd(), card.cq());
        let mut qp = card.qp(&pd, &cq);
        card.state().bad_post = Some(BadPost { after: 0, code, sets_bad_wr: true });
        card.state().qp_state = Some(sys::IBV_QPS_ERR);
        let posted = if op == Op::Send { qp.send(buf(&pd, b"back"), 0) } else { qp.recv(buf(&pd, b"back"), 0) };
        assert_eq!(fails(posted, ErrorKind::QpFailed, &["the connection ended"]).value.count(), 1);
        assert!(qp.failure().is_some());
    }
}

#[test]
fn a_datagram_that_is_too_long_stops_the_queue_pair_only_if_the_card_does() {
    for stops in [false, true] {
        let card = Card::new();
        let (pd, mut cq) = (card.pd(), card.cq());
        let mut qp = pd.qp().datagram().build(&cq, &cq).unwrap();
        qp.recv(buf(&pd, b"...."), 0).unwrap();
        card.state().qp_state = stops.then_some(sys::IBV_QPS_ERR);
        card.play(&cq, [card.posted().entry(sys::IBV_WC_LOC_LEN_ERR, 0, 0)]);
        let done = drain(&mut cq).remove(0);
        assert_eq!((done.code(), bytes(&done)), (Status::LOCAL_LENGTH, vec![]));
        match qp.recv(done.into_bufs(), 1) {
            Ok(()) => assert!(!stops && qp.failure().is_none()),
            refused => assert!(stops, "{}", fails(refused, ErrorKind::QpFailed, &["longer than the receive"])),
        }
    }
}

#[test]
fn a_queue_pair_from_c_does_not_read_into_a_device_region_on_mlx5() {
    let card = Card::new();
    let (pd, cq) = (card.pd(), card.cq());
    let cap = sys::ibv_qp_cap { max_send_wr: 4, max_recv_wr: 4, max_send_sge: 1, max_recv_sge: 1, max_inline_data: 0 };
    let (send_cq, recv_cq, qp_type) = (cq.as_raw(), cq.as_raw(), sys::IBV_QPT_RC);
    let mut attr = sys::ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, sq_sig_all: 1, ..Default::default() };
    // SAFETY: the queue pair is new, and of that domain and queue.
    let mut qp: rdma_verbs::Qp = unsafe {
        let raw = std::ptr::NonNull::new(sys::ibv_create_qp(pd.as_raw(), &mut attr)).unwrap();
        card.state().qp_state = Some(sys::IBV_QPS_RTS);
        rdma_verbs::Qp::from_raw(&pd, raw, &cq, &cq).unwrap()
    };
    let memory = card.context.alloc_device_memory(8).unwrap();
    let region = qp.attach(&pd.register_device_memory(&memory, Access::REMOTE_READ).unwrap()).unwrap();
    let posted = qp.read(region.span(..).unwrap(), region.remote(), 0);
    fails(posted, ErrorKind::Unsupported, &["a READ into a DeviceRegion", "MLX5_SCATTER_TO_CQE=0"]);
    qp.write(region.span(..).unwrap(), region.remote(), 0).unwrap();
}
