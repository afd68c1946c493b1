//! Whatever the order of dropping, nothing stays behind.

use std::any::Any;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::resources::assert_restored;

type Handles = Vec<Box<dyn Any>>;

/// `handles` in the order that has this number among all their orders.
fn in_order(mut handles: Handles, mut order: usize) -> Handles {
    let mut ordered = Vec::new();
    while let count @ 1.. = handles.len() {
        ordered.push(handles.remove(order % count));
        order /= count;
    }
    ordered
}

fn drop_in_order(handles: Handles, order: usize) {
    in_order(handles, order).into_iter().for_each(drop);
}

/// All 120 orders of the domain, a region, the two queues and the identifier. The context, which the others hold, takes
/// its six places among them in turn.
#[test]
fn every_order_of_dropping_with_work_in_flight_leaves_nothing() {
    drop_with_work_in_flight(120);
}

#[test]
#[ignore = "makes 720 connections on each device"]
fn every_order_with_the_context_in_every_place_leaves_nothing() {
    drop_with_work_in_flight(720);
}

fn drop_with_work_in_flight(orders: usize) {
    // Tearing down is mostly waiting for the kernel, so several threads share the orders.
    const LANES: usize = 4;
    for device in devices() {
        let lane = |first: usize| {
            let mut far = node(&device.open(), |qp| qp);
            let target = far.shared(&[0; 8192], Access::REMOTE_READ | Access::REMOTE_WRITE);
            let listener = CmId::listening(device.fresh_address()).unwrap();
            for order in (first..orders).step_by(LANES) {
                let id = CmId::resolved(listener.local_addr().unwrap(), PATIENCE).unwrap();
                let (context, mut near) = (id.context().unwrap(), End::new(id, |qp| qp));
                let peer = far.pd.qp().build(&far.cq, &far.cq).unwrap();
                near.id.start_connect(&near.qp, &[]).unwrap();
                let request = listener.next_request(PATIENCE).unwrap();
                request.start_accept(&peer, &[]).unwrap();
                let answer = near.id.channel().wait(PATIENCE).unwrap().unwrap();
                assert!(matches!(answer.kind, CmEventKind::Established(_)), "{answer:?}");

                let region = near.sink(8192);
                near.qp.recv(near.buf(&[0; 8]), 0).unwrap();
                near.qp.write(region.span(..).unwrap(), target.remote(), 1).unwrap();
                near.qp.read(region.span(..).unwrap(), target.remote(), 2).unwrap();
                let End { qp, cq, pd, id } = near;
                let others: Handles = vec![Box::new(pd), Box::new(region), Box::new(cq), Box::new(qp), Box::new(id)];
                let mut handles = in_order(others, order % 120);
                handles.insert((order + order / 120) % 6, Box::new(context));
                handles.into_iter().for_each(drop);
                drop((request, peer));
                assert!(far.cq.poll().unwrap().is_empty());
            }
        };
        assert_restored(|| std::thread::scope(|scope| (0..LANES).for_each(|at| drop(scope.spawn(move || lane(at))))));
    }
}

#[test]
fn every_order_of_dropping_a_shared_queue_and_its_users_leaves_nothing() {
    for device in devices_with(Features::SRQ) {
        assert_restored(|| {
            let pd = device.open().alloc_pd().unwrap();
            for order in 0..4 * 3 * 2 {
                let (mut srq, channel) = (pd.srq(4).build().unwrap(), pd.context().create_channel().unwrap());
                let cq = pd.context().test_cq(32).channel(&channel).build().unwrap();
                let qp = pd.qp().srq(&srq).build(&cq, &cq).unwrap();
                srq.recv(buf(&pd, b"x"), 0).unwrap();
                drop_in_order(vec![Box::new(srq), Box::new(channel), Box::new(cq), Box::new(qp)], order);
            }
        });
    }
}

#[test]
fn every_order_of_dropping_an_open_loan_and_its_queues_leaves_nothing() {
    for device in devices_with(Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2) {
        assert_restored(|| {
            for (kind, order) in (0..3 * 2).flat_map(|order| [(MwType::One, order), (MwType::Two, order)]) {
                let (mut lender, _borrower) = device.pair();
                let (window, buf) =
                    (lender.pd.alloc_mw(kind).unwrap(), lender.buf(b"lent, kept").split_at(4).unwrap().0);
                let loan = lender.qp.lend(window, buf, Access::REMOTE_WRITE, 0).unwrap();
                drop_in_order(vec![Box::new(loan), Box::new(lender.cq), Box::new(lender.qp)], order);
            }
        });
    }
}
