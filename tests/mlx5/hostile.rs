//! Awkward but safe uses of the direct path, of thread domains and of pools.

use rdma_verbs::pool::PoolBuilder;
use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{devices, model};

/// mlx5 still counts a queue pair that the kernel has destroyed, and so refuses to free the domains above it.
#[test]
fn thread_domains_and_the_direct_path_leak_no_descriptor_of_a_removed_device() {
    let uses: [fn(&Pd); 2] = [
        |pd| {
            let cq = pd.context().cq(32).direct().build().unwrap();
            let _qp = pd.qp().build(&cq, &cq).unwrap();
            model::order("remove mlx5_0");
        },
        |pd| {
            let cq = pd.context().cq(32).build().unwrap();
            let _qp = pd.qp().build_local(&pd.thread_domain().unwrap(), &cq, &cq).unwrap();
            model::order("remove mlx5_0");
        },
    ];
    model::alone_leaking(model::PROVIDER, || {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let open = || Context::open("mlx5_0").unwrap().alloc_pd().unwrap();
        drop(open());
        let leaked = uses.map(|use_until_removed| {
            let before = descriptors();
            use_until_removed(&open());
            model::order("add mlx5_0");
            descriptors() - before
        });
        assert_eq!(leaked, [0; 2]);
    });
}

#[test]
fn a_queue_pair_with_one_queue_on_each_path_can_be_reset_anywhere_in_its_rings() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let mut cqs = [pd.context().cq(64).direct(), pd.context().cq(64)].map(|cq| cq.build().unwrap());
    for _ in 0..2 {
        cqs.reverse();
        let [sent, received] = &mut cqs;
        let [mut a, mut b] = [(); 2].map(|()| pd.qp().send_depth(3).recv_depth(3).build(sent, received).unwrap());
        for messages in [1, 5, 18] {
            by_hand(&a, &b);
            for round in 0..messages {
                b.recv(buf(&pd, &[0; 64]), 0).unwrap();
                a.send(&pattern(64, round)[..], 0).unwrap();
                next(sent).status().unwrap();
                assert_eq!(bytes(&next(received)), pattern(64, round));
            }
            b.recv(buf(&pd, &[0; 64]), 7).unwrap();
            a.reset().unwrap();
            b.reset().unwrap();
            let done = next(received);
            assert_eq!((done.token(), done.code()), (7, Status::FLUSHED));
        }
    }
}

/// Each poll gives the batch more room, which must never be that of an entry which the card has yet to read.
#[test]
fn a_batch_that_polls_its_own_queue_does_not_overrun_the_ring() {
    const DEPTH: usize = 4;
    let pd = devices()[0].open().alloc_pd().unwrap();
    let mut cq = pd.context().cq(64).direct().build().unwrap();
    let [mut qp, peer] = [(); 2].map(|()| pd.qp().send_depth(DEPTH as u32).max_inline(300).build(&cq, &cq).unwrap());
    by_hand(&qp, &peer);
    let (data, target) =
        (pattern(300 * DEPTH * 20, 1), pd.alloc_shared(300 * DEPTH * 20, Access::REMOTE_WRITE).unwrap());
    let write = |at: usize| {
        Request::write(&data[at * 300..][..300], target.remote().slice(at * 300..).unwrap()).signalled(at % 2 == 1)
    };
    for round in 0..20 {
        let filled = qp.batch(|batch| {
            if round > 0 {
                fails(batch.push(write(0)), ErrorKind::QueueFull, &[]);
                drop(ended(&mut cq, DEPTH as u32));
            }
            (0..DEPTH).try_for_each(|at| batch.push(write(round * DEPTH + at)))?;
            fails(batch.push(write(0)), ErrorKind::QueueFull, &[]);
            Ok(())
        });
        filled.unwrap();
    }
    drop(ended(&mut cq, DEPTH as u32));
    assert_eq!(contents(&target), data);
}

#[test]
fn a_read_only_pool_refuses_an_endless_range_of_pages() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let pool = PoolBuilder::new([&pd], 8).register_read_only(vec![0; 32]).unwrap();
    fails(pool.take_at(0..), ErrorKind::OutOfBounds, &["page 4"]);
}

/// A subscriber is the application's code, which the crate calls in the middle of its own steps.
#[cfg(feature = "tracing")]
mod subscribers {
    use std::fmt::Debug;
    use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
    use std::sync::{Arc, mpsc};

    use tracing::Subscriber;
    use tracing::field::Field;

    use super::*;
    use crate::support::traced::subscriber;
    use crate::support::watched::watched_buf;

    /// Calls a function at each event that has this message.
    fn at(message: &'static str, call: impl Fn() + Send + Sync + 'static) -> impl Subscriber {
        subscriber("", move |event| {
            event.record(&mut |_: &Field, value: &dyn Debug| {
                if format!("{value:?}") == message {
                    call();
                }
            });
        })
    }

    /// Does `work` with a subscriber that panics at `message`, which must come.
    #[track_caller]
    fn panicking_at(message: &'static str, work: impl FnOnce()) {
        let (called, calls) = mpsc::channel();
        let panic = move || {
            called.send(()).unwrap();
            resume_unwind(Box::new(()))
        };
        drop(catch_unwind(AssertUnwindSafe(|| tracing::subscriber::with_default(at(message, panic), work))));
        calls.try_recv().unwrap();
    }

    #[test]
    fn a_panic_as_a_lender_is_stopped_frees_no_slot_that_a_completion_names() {
        model::alone_leaking(model::ANYTHING, || {
            let [mut lender, mut peer] = crate::across(&devices()[0], |qp| qp);
            let window = lender.pd.alloc_mw(MwType::Two).unwrap();
            let _loan = lender.qp.lend(window, lender.buf(b"lent"), Access::REMOTE_READ, 0).unwrap();
            lender.succeeds();
            let (buf, is_freed) = watched_buf(&lender.pd);
            peer.qp.recv(peer.buf(&[0; 500]), 0).unwrap();
            lender.qp.send(buf, 7).unwrap();
            assert!(!lender.cq.wait(PATIENCE).unwrap().is_empty());

            panicking_at("queue pair stopped", || drop(lender.qp));
            assert!(!is_freed());
            let done = next(&mut lender.cq);
            assert_eq!((done.token(), bytes(&done)), (7, pattern(500, 0)));
        });
    }

    #[test]
    fn a_panic_as_a_queue_pair_is_stopped_reset_or_destroyed_loses_no_buffer() {
        type Ending = fn(&mut Option<Qp>);
        let endings: [(_, Ending); 3] = [
            ("queue pair stopped", |qp| qp.as_ref().unwrap().fail()),
            ("queue pair reset", |qp| qp.as_mut().unwrap().reset().unwrap()),
            ("queue pair destroyed", |qp| *qp = None),
        ];
        model::alone(|| {
            for (message, end) in endings {
                let [mut node, peer] = crate::across(&devices()[0], |qp| qp);
                let target = peer.shared(&[0; 4], Access::REMOTE_WRITE);
                node.qp.post(Request::write(node.buf(b"mine"), target.remote()).signalled(false)).unwrap();
                eventually("the WRITE has landed", || contents(&target) == b"mine");
                let mut qp = Some(node.qp);
                panicking_at(message, || end(&mut qp));
                assert_eq!(bytes(&next(&mut node.cq)), b"mine", "{message}");
            }
        });
    }

    #[test]
    fn a_queue_pair_can_be_connected_after_a_panic_in_its_reset() {
        model::alone(|| {
            let [mut a, mut b] = crate::across(&devices()[0], |qp| qp);
            panicking_at("queue pair reset", || a.qp.reset().unwrap());
            b.qp.reset().unwrap();
            by_hand(&a.qp, &b.qp);
            b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
            a.qp.send(b"anew", 0).unwrap();
            assert_eq!(bytes(&b.done()), b"anew");
        });
    }

    #[test]
    fn a_subscriber_can_ask_a_queue_pair_why_it_has_stopped() {
        model::alone(|| {
            let [node, _peer] = crate::across(&devices()[0], |qp| qp);
            let (qp, (answer, answers)) = (Arc::new(node.qp), mpsc::channel());
            let asked = qp.clone();
            let ask = at("queue pair stopped", move || answer.send(asked.failure()).unwrap());
            let stopping = std::thread::spawn(move || tracing::subscriber::with_default(ask, || qp.fail()));
            assert_eq!(answers.recv_timeout(PATIENCE).unwrap().unwrap().kind(), ErrorKind::QpFailed);
            stopping.join().unwrap();
        });
    }
}
