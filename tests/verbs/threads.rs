//! Halves and pollers on different threads.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Barrier, OnceLock, mpsc};
use std::thread;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::path::OnPath;

#[test]
fn a_sender_a_receiver_and_a_poller_work_on_their_own_threads() {
    const COUNT: u32 = 1000;
    for device in devices() {
        let (client, mut server) = device.pair();
        let End { qp, mut cq, pd, id: _id } = client;
        let (mut send, mut recv) = qp.split();
        let ((free, to_post), (posted, to_send)) = (mpsc::channel(), mpsc::channel());
        pd.alloc(16).unwrap().into_bufs(4).unwrap().into_iter().for_each(|buf| free.send(Bufs::from(buf)).unwrap());
        (0..8).for_each(|_| server.qp.recv(server.buf(&[0; 4]), 0).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..2 * COUNT {
                    let done = server.done();
                    match done.op() {
                        Op::Recv => server.qp.send(done.into_bufs(), 0).unwrap(),
                        _ => server.qp.recv(done.into_bufs(), 0).unwrap(),
                    }
                }
            });
            let (send, recv) = (&mut send, &mut recv);
            scope.spawn(move || {
                for n in 0..COUNT {
                    recv.recv(to_post.recv_timeout(PATIENCE).unwrap(), 0).unwrap();
                    posted.send(n).unwrap();
                }
            });
            scope.spawn(move || {
                for n in to_send {
                    eventually("the send queue has room", || send.send(&n.to_be_bytes(), n.into()).is_ok());
                }
            });
            let (mut sent, mut echoed) = (0, 0);
            while sent < COUNT || echoed < COUNT {
                let done = next(&mut cq);
                done.status().unwrap();
                if done.op() == Op::Send {
                    assert_eq!(done.token(), sent.into());
                    sent += 1;
                } else {
                    assert_eq!(bytes(&done), echoed.to_be_bytes());
                    echoed += 1;
                    // The last few are not needed again.
                    let _ = free.send(done.into_bufs());
                }
            }
        });
        let (other_send, other_recv) = server.qp.split();
        let (send, _) = fails(Qp::join(send, other_recv), ErrorKind::InvalidInput, &["halves"]).value;
        assert_ne!(Qp::join(send, recv).unwrap().number(), other_send.number());
    }
}

#[test]
fn two_threads_wait_on_the_two_sides_of_a_queue_pair_and_each_gets_its_own() {
    for device in devices() {
        let context = device.open();
        let [mut sends, mut receives] = [(); 2].map(|()| context.test_cq(16).build().unwrap());
        let (pd, mut server) = (context.alloc_pd().unwrap(), node(&context, |qp| qp));
        let mut client = pd.qp().build(&sends, &receives).unwrap();
        let _ids = device.link(&client, &server.qp);
        thread::scope(|scope| {
            let waiting = [&mut sends, &mut receives].map(|cq| scope.spawn(|| next(cq)));
            server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
            client.recv(buf(&pd, &[0; 8]), 2).unwrap();
            client.send(buf(&pd, b"ping"), 1).unwrap();
            server.succeeds();
            server.qp.send(b"pong", 0).unwrap();
            let done = waiting.map(|thread| thread.join().unwrap()).map(|done| (done.token(), bytes(&done)));
            assert_eq!(done, [(1, b"ping".to_vec()), (2, b"pong".to_vec())]);
        });
    }
}

#[test]
fn a_failure_that_races_with_posting_returns_every_accepted_request() {
    for device in devices() {
        for _ in 0..10 {
            let (client, server) = device.pair_with(|qp| qp.send_depth(400).recv_depth(400));
            let End { qp, mut cq, id, .. } = client;
            let ((mut send, mut recv), target) = (qp.split(), server.sink(8));
            let (landing, start) =
                (recv.attach(&recv.pd().alloc_shared(1, Access::empty()).unwrap()).unwrap(), Barrier::new(3));
            let post_until_refused = |post: &mut dyn FnMut(u64) -> Result<(), PostError>| {
                post(0).unwrap();
                start.wait();
                1 + (1..400).take_while(|&token| post(token).is_ok()).count()
            };
            let accepted = thread::scope(|scope| {
                let write = |token| Request::write(b"x", target.remote()).token(token).signalled(token % 3 == 0);
                let (send, post) = (&mut send, &post_until_refused);
                let writes = scope.spawn(move || post(&mut |token| send.post(write(token))));
                let receives = scope.spawn(|| post_until_refused(&mut |token| recv.recv(landing.span(..)?, token)));
                start.wait();
                id.disconnect().unwrap();
                [writes.join().unwrap(), receives.join().unwrap()]
            });
            let mut back = [0; 2];
            for done in ended(&mut cq, accepted.iter().sum::<usize>() as u32) {
                // Each queue's requests end in the order of their tokens.
                let count = &mut back[usize::from(done.op() == Op::Recv)];
                *count += done.requests() as usize;
                assert_eq!(done.token() + 1, *count as u64, "{}: {done:?}", device.name);
            }
            assert_eq!(back, accepted);
            assert!(cq.poll().unwrap().next().is_none());
        }
    }
}

/// The poster is held inside the provider, past the crate's checks, while the failure is dealt with.
#[test]
fn an_unsignalled_request_that_slips_past_a_failure_comes_back() {
    static START: OnceLock<unsafe extern "C" fn(*mut sys::ibv_qp_ex)> = OnceLock::new();
    static HELD: AtomicBool = AtomicBool::new(false);
    extern "C" fn start_late(ex: *mut sys::ibv_qp_ex) {
        HELD.store(true, SeqCst);
        eventually("the poster is let go", || !HELD.load(SeqCst));
        // SAFETY: this stands in for that function, and passes its argument on.
        unsafe { START.get().unwrap()(ex) }
    }
    for device in devices() {
        let (End { qp, mut cq, pd, id: _id }, server) = device.pair();
        let (target, (mut send, recv)) = (server.sink(1), qp.split());
        // On siw `ibv_qp_to_qp_ex` reads past the end of the queue pair, so ask the crate.
        let raw_cq = pd.context().test_cq(8).build_raw().unwrap();
        if pd.qp().build_raw(&raw_cq, &raw_cq).unwrap().as_raw_ex().is_null() {
            assert!(!device.name.starts_with("rxe"));
            continue;
        }
        // SAFETY: the queue pair is alive and has `ibv_wr_*`, and nobody is posting to it.
        let ex = unsafe { sys::ibv_qp_to_qp_ex(send.as_raw()).as_mut() }.unwrap();
        let start = ex.wr_start.replace(start_late).unwrap();
        START.get_or_init(|| start);
        thread::scope(|scope| {
            scope.spawn(|| send.post(Request::write(buf(&pd, b"x"), target.remote()).signalled(false)).unwrap());
            eventually("the poster is in the provider", || HELD.load(SeqCst));
            recv.fail();
            assert!(cq.poll().unwrap().is_empty());
            HELD.store(false, SeqCst);
        });
        let done = next(&mut cq);
        assert_eq!((done.code(), bytes(&done)), (Status::FLUSHED, b"x".to_vec()));
    }
}

#[test]
fn threads_post_on_their_own_queue_pairs_to_one_poller() {
    const EACH: u8 = 200;
    for device in devices() {
        let far = node(&device.open(), |qp| qp);
        let (pd, mut cq, target) = (far.pd.clone(), far.pd.context().test_cq(4 * 32).build().unwrap(), far.sink(4));
        let mut lanes = [(); 4].map(|()| {
            let (qp, peer) = (pd.qp().build(&cq, &cq).unwrap(), pd.qp().build(&far.cq, &far.cq).unwrap());
            (device.link(&qp, &peer), qp, peer)
        });
        thread::scope(|scope| {
            for (lane, (_, qp, _)) in (0..).zip(&mut lanes) {
                let (to, pd) = (target.remote().slice(lane as usize..).unwrap(), &pd);
                scope.spawn(move || {
                    for (n, mut buf) in (1..).zip(pd.alloc(EACH.into()).unwrap().into_bufs(1).unwrap()) {
                        buf[0] = n;
                        let mut bufs = Bufs::from(buf);
                        eventually("the send queue has room", || {
                            let write = Request::write(std::mem::take(&mut bufs), to).token(lane);
                            qp.post(write.signalled(n % 5 == 0)).map_err(|refused| bufs = refused.value).is_ok()
                        });
                    }
                });
            }
            let mut back = [const { Vec::new() }; 4];
            for done in ended(&mut cq, 4 * u32::from(EACH)) {
                done.status().unwrap();
                back[done.token() as usize].extend(bytes(&done));
            }
            assert!(back.into_iter().all(|lane| lane.into_iter().eq(1..=EACH)));
        });
        eventually("the last WRITEs land", || contents(&target) == [EACH; 4]);
    }
}

#[test]
fn each_device_event_goes_to_one_of_the_threads_that_wait() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let context = device.open();
        let mut ends = [(); 8].map(|()| node(&context, |qp| qp));
        // mlx5 cannot drain a queue pair, and rxe raises no event for a bad key.
        let drains = !device.name.starts_with("mlx5");
        let kind = if drains { DeviceEventKind::SEND_QUEUE_DRAINED } else { DeviceEventKind::QP_ACCESS_ERROR };
        let four_events = || [(); 4].map(|()| event(&context.events().unwrap(), kind));
        let seen = thread::scope(|scope| {
            let waiting = [scope.spawn(four_events), scope.spawn(four_events)];
            for End { qp, .. } in &mut ends {
                qp.connect(&qp.endpoint().unwrap()).unwrap();
                if drains {
                    qp.modify(&QpAttr::new().state(QpState::DRAINING).notify_when_drained()).unwrap();
                } else {
                    qp.write(b"x", RemoteSlice::new(4096, 1, 0).unwrap(), 0).unwrap();
                }
            }
            waiting.map(|thread| thread.join().unwrap()).concat()
        });
        assert!(ends.iter().all(|end| seen.iter().any(|event| event.subject == Subject::Qp(end.qp.number()))));
    }
}

#[test]
fn threads_make_and_drop_objects_of_one_domain_and_one_completion_queue() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let mut cq = pd.context().test_cq(4 * 10 * 2).build().unwrap();
        let churn = |thread: u64| {
            for round in 0..10 {
                let mut qp = pd.qp().send_depth(1).recv_depth(1).build(&cq, &cq).unwrap();
                qp.recv(buf(&pd, b"x"), thread * 10 + round).unwrap();
            }
        };
        thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || churn(thread)))));
        let mut back: Vec<_> =
            ended(&mut cq, 40).into_iter().map(|done| (done.token(), done.into_bufs().count())).collect();
        back.sort();
        assert!(back.into_iter().eq((0..40).map(|token| (token, 1))));
        assert!(cq.poll().unwrap().next().is_none());
        pd.qp().send_depth(40).recv_depth(40).build(&cq, &cq).unwrap();
    }
}

#[test]
fn every_handle_can_move_to_and_be_shared_with_another_thread() {
    fn check<T: Send + Sync + 'static>() {}
    check::<(Context, Pd, Mr, Buf, Bufs, Frozen, Shared, Attached<Shared>, Mw, Loan, Ah, Destination)>();
    check::<(Cq, Completion, CompletionChannel, Qp, SendQueue, RecvQueue, Srq, DeviceEvents)>();
    check::<(CmId, EventChannel, CmEvent, Error, PostError)>();
}
