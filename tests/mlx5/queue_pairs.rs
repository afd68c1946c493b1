//! Thread domains, and the options of a queue pair.

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{devices, model};

/// The C protection domain that a queue pair is in.
fn domain_of(qp: &QpControl) -> *mut sys::ibv_pd {
    // SAFETY: the queue pair is alive.
    unsafe { (*qp.as_raw()).pd }
}

#[test]
fn a_local_queue_pair_is_in_the_parent_domain_and_takes_ordinary_buffers() {
    model::alone(|| {
        for device in devices() {
            let mut peer = node(&model::neighbour(&device).open(), |qp| qp);
            let pd = device.open().alloc_pd().unwrap();
            let (mut cq, domain) = (pd.context().test_cq(64).build().unwrap(), pd.thread_domain().unwrap());
            let mut qp = pd.qp().build_local(&domain, &cq, &cq).unwrap();
            drop(domain);
            assert_ne!(domain_of(&qp), pd.as_raw());
            by_hand(&qp, &peer.qp);
            peer.qp.recv(peer.buf(&[0; 8]), 0).unwrap();
            qp.batch(|batch| batch.push(Request::send(buf(&pd, b"out")))).unwrap();
            assert_eq!([bytes(&peer.done()), bytes(&next(&mut cq))], [b"out"; 2]);

            (1..3).for_each(|token| qp.recv(buf(&pd, &[0; 8]), token).unwrap());
            peer.qp.send(b"in", 0).unwrap();
            assert_eq!(bytes(&next(&mut cq)), b"in");
            drop(qp);
            let unused = std::thread::scope(|scope| scope.spawn(|| next(&mut cq)).join().unwrap());
            assert_eq!((unused.token(), unused.code(), unused.into_bufs().count()), (2, Status::FLUSHED, 1));
            assert!(cq.poll().unwrap().is_empty());
            assert_eq!(model::live(&device.name), ["cq", "pd"]);
        }
    });
}

#[test]
fn the_pd_of_a_local_queue_pair_makes_locked_queue_pairs() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let cq = pd.context().cq(1024).build().unwrap();
        let local = pd.qp().build_local(&pd.thread_domain().unwrap(), &cq, &cq).unwrap();
        assert_eq!(domain_of(&local.pd().qp().build(&cq, &cq).unwrap()), pd.as_raw());
        let foreign = pd.context().alloc_pd().unwrap().thread_domain().unwrap();
        fails(pd.qp().build_local(&foreign, &cq, &cq), ErrorKind::InvalidInput, &["another protection domain"]);
    }
}

#[test]
fn ece_options_reach_the_queue_pair_and_come_back() {
    for device in devices() {
        let Node { qp, .. } = node(&device.open(), |qp| qp);
        let ece = Ece { vendor_id: 0x15b3, options: 0x3000_0002 };
        qp.set_ece(ece).unwrap();
        assert_eq!(qp.ece().unwrap(), ece);
        fails(qp.set_ece(Ece { vendor_id: 0x8086, options: 1 }), ErrorKind::InvalidInput, &["8086", &device.name]);
    }
}

#[test]
fn a_destroyed_queue_pairs_number_goes_to_the_next_one() {
    model::alone(|| {
        let context = devices()[0].open();
        let numbers = [(); 2].map(|()| node(&context, |qp| qp).qp.number());
        assert_eq!(numbers[0], numbers[1]);
    });
}
