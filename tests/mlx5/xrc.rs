//! Extended reliable connections.

use rdma_verbs::*;

use crate::stays_quiet;
use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{TestDevice, devices, model};

/// The receiving side, whose sender is on the other card.
struct Target {
    receiver: QpControl<XrcRecv>,
    domain: XrcDomain,
    cq: Cq,
    pd: Pd,
}

impl Target {
    fn new(device: &TestDevice, domain: impl FnOnce(&Context) -> Result<XrcDomain>) -> (Self, Node<XrcSend>) {
        let pd = device.open().alloc_pd().unwrap();
        let (domain, cq) = (domain(pd.context()).unwrap(), pd.context().test_cq(256).build().unwrap());
        let receiver = pd.qp().build_xrc_recv(&domain).unwrap();
        let sender = node(&model::neighbour(device).open(), |qp| qp.xrc_send());
        sender.qp.connect(&receiver.endpoint().unwrap()).unwrap();
        receiver.connect(&sender.qp.endpoint().unwrap()).unwrap();
        (Self { receiver, domain, cq, pd }, sender)
    }

    fn srq(&self) -> Srq {
        self.pd.srq(8).build_xrc(&self.domain, &self.cq).unwrap()
    }
}

#[test]
fn every_request_reaches_the_shared_queue_that_it_names() {
    for device in devices() {
        let (mut target, mut sender) = Target::new(&device, Context::xrc_domain);
        let mut queues = [target.srq(), target.srq()];
        let [first, second] = queues.each_ref().map(|srq| srq.xrc_number().unwrap());
        (0..).zip(&mut queues).for_each(|(token, srq)| srq.recv(buf(&target.pd, &[0; 100]), token).unwrap());
        let shared = target.pd.alloc_shared(8, Access::REMOTE_WRITE | Access::REMOTE_ATOMIC).unwrap();

        sender.qp.post(Request::send(sender.buf(&pattern(100, 1))).immediate(9).to_srq(second)).unwrap();
        let (old, forty) = (sender.buf(&[0; 8]), 40_u64.to_ne_bytes());
        let posted = sender.qp.batch(|batch| {
            batch.push(Request::send(b"first").to_srq(first).token(1))?;
            batch.push(Request::write(&forty, shared.remote()).to_srq(first).token(2))?;
            batch.push(Request::fetch_add(old, shared.remote(), 2).token(3).to_srq(second))
        });
        posted.unwrap();
        let sent = [(); 4].map(|()| sender.done());
        assert_eq!(sent.each_ref().map(Completion::token), [0, 1, 2, 3]);
        assert_eq!([bytes(&sent[3]), contents(&shared)], [40_u64, 42].map(u64::to_ne_bytes));
        let received =
            [(); 2].map(|()| next(&mut target.cq)).map(|done| (done.token(), done.immediate(), bytes(&done)));
        assert_eq!(received, [(1, Some(9), pattern(100, 1)), (0, None, b"first".to_vec())]);
        fails(sender.qp.recv(sender.buf(b"x"), 0), ErrorKind::InvalidInput, &["depth of 0"]);
    }
}

#[test]
fn a_queue_of_another_domain_is_out_of_reach() {
    for device in devices() {
        let (mut target, mut sender) = Target::new(&device, Context::xrc_domain);
        let mut foreign = target.pd.srq(8).build_xrc(&target.pd.context().xrc_domain().unwrap(), &target.cq).unwrap();
        foreign.recv(buf(&target.pd, &[0; 8]), 0).unwrap();
        sender.qp.post(Request::send(b"x").to_srq(foreign.xrc_number().unwrap())).unwrap();
        assert_eq!(sender.next().code(), Status::REMOTE_INVALID_REQUEST);
        stays_quiet(&mut target.cq);
    }
}

#[test]
fn a_queue_ends_at_once_if_idle_and_else_with_its_completion_queue() {
    model::alone(|| {
        for device in devices() {
            let (mut target, mut sender) = Target::new(&device, Context::xrc_domain);
            let held = || ["srq", "mr"].map(|kind| model::count(&device.name, None)[kind]);
            drop(target.srq());
            assert_eq!(held(), [0, 0]);

            let mut srq = target.srq();
            let number = srq.xrc_number().unwrap();
            (0..2).for_each(|token| srq.recv(buf(&target.pd, &[0; 8]), token).unwrap());
            fails(srq.close(), ErrorKind::Busy, &["drop its completion queue"]);
            stays_quiet(&mut target.cq);
            sender.qp.post(Request::send(b"late").to_srq(number)).unwrap();
            assert_eq!(bytes(&next(&mut target.cq)), b"late");
            assert_eq!(held(), [1, 1]);
            drop(target.cq);
            assert_eq!(held(), [0, 0]);
        }
    });
}

#[test]
fn closing_after_the_completion_queue_returns_the_buffers() {
    for device in devices() {
        let (target, _sender) = Target::new(&device, Context::xrc_domain);
        let mut srq = target.srq();
        srq.recv(buf(srq.pd(), b"unused"), 0).unwrap();
        drop(target);
        assert_eq!(srq.close().unwrap().count(), 1);
    }
}

#[test]
fn a_shared_domain_is_named_by_a_file_and_its_queue_pairs_by_number() {
    model::alone_leaking(model::PROVIDER, || {
        for device in devices() {
            let file = tempfile::tempfile().unwrap();
            let (creator, mut sender) = Target::new(&device, |context| context.shared_xrc_domain(&file));
            let Node { pd, mut cq, .. } = node(&device.open(), |qp| qp);
            let (domain, number) = (pd.context().shared_xrc_domain(&file).unwrap(), creator.receiver.number());
            let opened = pd.qp().open_xrc_recv(&domain, number).unwrap();
            assert_eq!(opened.number(), number);
            let elsewhere = pd.qp().open_xrc_recv(&pd.context().xrc_domain().unwrap(), number);
            fails(elsewhere, ErrorKind::InvalidInput, &[&format!("queue pair {number}"), &device.name]);

            drop(creator);
            let mut srq = pd.srq(8).build_xrc(&domain, &cq).unwrap();
            srq.recv(buf(&pd, &[0; 8]), 0).unwrap();
            sender.qp.post(Request::send(b"shared").to_srq(srq.xrc_number().unwrap())).unwrap();
            assert_eq!(bytes(&next(&mut cq)), b"shared");
        }
    });
}

#[test]
fn what_does_not_go_with_xrc_is_refused() {
    for device in devices() {
        let (Target { pd, cq, domain, .. }, other) = Target::new(&device, Context::xrc_domain);
        let (mut xrc, plain) = (pd.srq(8).build_xrc(&domain, &cq).unwrap(), pd.srq(8).build().unwrap());
        fails(pd.srq(249).build_xrc(&domain, &cq), ErrorKind::CqTooSmall, &["249", "256"]);
        fails(pd.srq(8).datagram().build_xrc(&domain, &cq), ErrorKind::InvalidInput, &["datagram"]);
        fails(pd.srq(8).build_xrc(&domain, &other.cq), ErrorKind::InvalidInput, &["another Context"]);
        fails(other.pd.qp().build_xrc_recv(&domain), ErrorKind::InvalidInput, &["another Context"]);
        fails(pd.qp().srq(&xrc).build(&cq, &cq), ErrorKind::InvalidInput, &["XRC domain"]);
        fails(pd.qp().srq(&plain).xrc_send().build(&cq, &cq), ErrorKind::InvalidInput, &["QpBuilder::srq"]);
        fails(plain.xrc_number(), ErrorKind::InvalidInput, &["build_xrc"]);
        fails(xrc.resize(16), ErrorKind::Unsupported, &["resizing"]);
    }
}

/// The provider leaves the queue's entry behind, and gives the queue's index to the next queue pair.
#[test]
fn the_entry_of_a_closed_queue_is_not_taken_for_one_of_a_later_queue_pair() {
    for device in devices() {
        let (target, mut sender) = Target::new(&device, Context::xrc_domain);
        let (mut srq, pd) = (target.srq(), target.pd.clone());
        let mut bystander = pd.qp().build(&target.cq, &target.cq).unwrap();
        let mut cq = pd.context().test_cq(32).build().unwrap();
        bystander.recv(buf(&pd, b"unused"), 0).unwrap();
        srq.recv(buf(&pd, &[0; 8]), 0).unwrap();
        sender.qp.post(Request::send(b"unpolled").to_srq(srq.xrc_number().unwrap())).unwrap();
        sender.succeeds();
        drop(target.cq);
        assert_eq!(srq.close().unwrap().count(), 1);

        let mut later = pd.qp().build(&cq, &cq).unwrap();
        let mut peer = node(&model::neighbour(&device).open(), |qp| qp);
        by_hand(&later, &peer.qp);
        (1..3).for_each(|token| later.recv(buf(&pd, &[0; 100]), token).unwrap());
        drop(bystander);
        peer.qp.send(peer.buf(&pattern(100, 1)), 0).unwrap();
        let done = next(&mut cq);
        assert_eq!((done.token(), bytes(&done)), (1, pattern(100, 1)));
    }
}
