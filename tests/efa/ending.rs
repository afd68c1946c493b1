//! Every buffer comes back when a queue pair ends, whenever the device flushes, and late packets land nowhere else.

use rdma_verbs::*;

use crate::support::model::{self, on_efa};
use crate::support::pair::{bytes, contents, ended, fails};
use crate::{await_held, has_write, order, pair, rdma_core_version, stays_quiet};

/// The card may leave entries that the provider cannot read, or credits to the next queue pair with that number.
#[test]
fn a_dropped_queue_pair_returns_every_buffer_and_spares_its_successor() {
    on_efa(|| {
        for (flush, is_old) in [("destroy", false), ("error", false), ("never", false), ("destroy", true)] {
            if is_old {
                order("set efa_0 generation first");
            }
            order(&format!("set efa_0 flush {flush}"));
            let [crate::Side { node: mut a, peer }, _b] = pair();
            for token in 0..5 {
                a.qp.recv(a.buf(b"...."), token).unwrap();
                a.qp.send_to(a.buf(b"wait"), &peer, 5 + token).unwrap();
            }
            let number = a.qp.number();
            drop(a.qp);
            let (builder, mut other_cq) = (a.pd.qp().scalable(), a.pd.context().cq(32).build().unwrap());
            let is_recent = rdma_core_version() >= 63;
            if !is_recent {
                fails(builder.build(&a.cq, &a.cq), ErrorKind::Unsupported, &["rdma-core 63", "new completion queue"]);
            }
            let cq = if is_recent { &a.cq } else { &other_cq };
            let mut next = builder.build(cq, cq).unwrap();
            assert_eq!(next.number(), number);
            next.recv(a.pd.alloc(4).unwrap().into_buf().unwrap(), 10).unwrap();

            let mut flushed = ended(&mut a.cq, 10);
            flushed.sort_by_key(Completion::token);
            assert!(flushed.iter().map(Completion::token).eq(0..10), "{flush}");
            assert!(flushed.iter().all(|done| done.code() == Status::FLUSHED && done.bufs().iter().count() == 1));
            next.send_to(b"next", &next.destination_of(&next.endpoint().unwrap()).unwrap(), 11).unwrap();
            let cq = if is_recent { &mut a.cq } else { &mut other_cq };
            assert!(ended(cq, 2).iter().any(|done| (done.token(), bytes(done)) == (10, b"next".into())));
        }
        assert_eq!(model::live("efa_0"), [""; 0]);
    });
}

#[test]
fn after_a_failure_buffers_wait_for_the_device_or_the_drop() {
    on_efa(|| {
        for flush in ["destroy", "error"] {
            order(&format!("set efa_0 flush {flush}"));
            let [crate::Side { node: mut a, peer }, _b] = pair();
            a.qp.recv(a.buf(b"...."), 1).unwrap();
            a.qp.fail();
            fails(a.qp.send_to(b"x", &peer, 0), ErrorKind::QpFailed, &["stopped it"]);
            if flush == "destroy" {
                stays_quiet(&mut a.cq);
                drop(a.qp);
            }
            fails(ended(&mut a.cq, 1)[0].status(), ErrorKind::QpFailed, &["had stopped"]);
        }
    });
}

#[test]
fn a_read_that_has_failed_does_not_fill_its_buffer_later() {
    on_efa(|| {
        let [mut a, b] = pair();
        let source = b.shared(b"late", Access::REMOTE_READ);
        order("hold efa_0 all");
        a.node.qp.post(Request::read(a.buf(b"mine"), source.remote()).to(&a.peer)).unwrap();
        await_held(1);
        drop(a.node.qp);
        let done = ended(&mut a.node.cq, 1);
        order("release efa_0 all");
        assert_eq!(bytes(&done[0]), b"mine");
    });
}

#[test]
fn only_the_target_can_stop_a_late_write() {
    on_efa(|| {
        for target_stops in [false, true] {
            let [mut a, mut b] = pair();
            if !has_write(&mut a) {
                return;
            }
            let target = b.shared(b"mine", Access::REMOTE_WRITE);
            order("hold efa_0 all");
            a.node.qp.post(Request::write(a.buf(b"late"), target.remote()).to(&a.peer)).unwrap();
            await_held(1);
            drop(a);
            if target_stops {
                // Its successor has its number, and the address handle is still there.
                let number = b.qp.number();
                drop(b.node.qp);
                b.node.qp = b.node.pd.qp().scalable().build(&b.node.cq, &b.node.cq).unwrap();
                assert_eq!(b.qp.number(), number);
            }
            order("release efa_0 all");
            assert_eq!(contents(&target), if target_stops { b"mine" } else { b"late" });
        }
    });
}

#[test]
fn a_removed_device_returns_its_buffers() {
    model::on_efa_leaking(model::EFA_PROVIDER, || {
        let [mut a, _b] = pair();
        a.node.qp.recv(a.buf(b"...."), 1).unwrap();
        order("remove efa_0");
        drop(a.node.qp);
        let done = a.node.cq.poll().unwrap().next().unwrap();
        assert_eq!((done.token(), done.code(), done.bufs().iter().count()), (1, Status::FLUSHED, 1));
    });
}
