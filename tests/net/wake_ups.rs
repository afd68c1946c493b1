//! What waiting tasks cost: how often they are polled, and what stays of them once they are cancelled.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Wake, Waker};

use rdma_verbs::tokio::{Connection, Cq, EventChannel, Listener};
use rdma_verbs::{ErrorKind, Features};
use tokio::task::{JoinSet, unconstrained, yield_now};

use crate::common::*;
use crate::support::devices;
use crate::support::pair::{End, bytes};

#[test]
fn a_completion_wakes_one_task_however_many_wait() {
    for device in devices() {
        let count: u64 = if device.has(Features::OFFLOAD) { 200 } else { 40 };
        for by_token in [true, false] {
            let (mut sender, End { mut qp, cq, pd, id: _id }) = device.pair();
            block_on(async {
                let (cq, polls) = (Arc::new(Cq::new(cq).unwrap()), Arc::new(AtomicUsize::new(0)));
                let mut tasks = JoinSet::new();
                for token in 0..count {
                    let (cq, polls) = (cq.clone(), polls.clone());
                    tasks.spawn(async move {
                        let mut done =
                            pin!(async { if by_token { cq.completion(token).await } else { cq.next().await } });
                        let counted = std::future::poll_fn(|cx| {
                            polls.fetch_add(1, Ordering::Relaxed);
                            done.as_mut().poll(cx)
                        });
                        counted.await.unwrap()
                    });
                }
                while polls.load(Ordering::Relaxed) < count as usize {
                    yield_now().await;
                }
                for (token, buf) in (0..count).rev().zip(pd.alloc(8 * count as usize).unwrap().into_bufs(8).unwrap()) {
                    qp.recv(buf, token).unwrap();
                    sender.qp.send(&token.to_ne_bytes()[..], 0).unwrap();
                    let done = tasks.join_next().await.unwrap().unwrap();
                    assert_eq!((done.token(), bytes(&done)), (token, token.to_ne_bytes().to_vec()));
                    sender.next().status().unwrap();
                }
                assert_eq!(polls.load(Ordering::Relaxed), 2 * count as usize);
            });
        }
    }
}

/// Stands for a task. Each waker of it that is kept somewhere holds a reference.
#[derive(Default)]
struct Task(AtomicUsize);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

/// Polls `future` for `task`, and it must be left waiting.
fn start<F: Future>(task: &Arc<Task>, future: F) -> impl Sized + use<F> {
    let mut future = Box::pin(unconstrained(future));
    assert!(future.as_mut().poll(&mut Context::from_waker(&Waker::from(task.clone()))).is_pending());
    future
}

#[track_caller]
fn leaves_nothing<F: Future>(make: impl Fn() -> F) {
    let tasks: Vec<Arc<Task>> = (0..50).map(|_| Arc::default()).collect();
    drop(Vec::from_iter(tasks.iter().map(|task| start(task, make()))));
    assert_eq!(tasks.iter().filter(|task| Arc::strong_count(task) > 1).count(), 0, "tasks are kept");
}

#[test]
fn a_cancelled_task_is_let_go_at_once() {
    for device in devices() {
        let (_sender, End { cq, qp: _qp, id: _id, .. }) = device.pair();
        block_on(async {
            let [client, _server] = task_pair(&device, &options()).await;
            let listener = Listener::bind_with(device.fresh_address(), &options()).await.unwrap();
            let (cq, events) = (Cq::new(cq).unwrap(), EventChannel::new(rdma_verbs::EventChannel::new().unwrap()));
            leaves_nothing(|| client.recv());
            leaves_nothing(|| listener.accept());
            leaves_nothing(|| cq.next());
            leaves_nothing(|| cq.completion(1));
            leaves_nothing(|| events.as_ref().unwrap().next());
        });
    }
}

#[test]
fn a_future_that_is_neglected_or_dropped_keeps_no_completion_from_the_others() {
    for device in devices() {
        let (mut sender, End { mut qp, cq, pd, id: _id }) = device.pair();
        block_on(async {
            let cq = Cq::new(cq).unwrap();
            for (token, buf) in (1..).zip(pd.alloc(24).unwrap().into_bufs(8).unwrap()) {
                qp.recv(buf, token).unwrap();
            }
            let mut send = |text: &[u8]| sender.qp.send(text, 0).unwrap();
            let _neglected = start(&Arc::default(), cq.completion(9));
            assert_eq!(bytes(&tokio::join!(cq.completion(1), async { send(b"one") }).0.unwrap()), b"one");

            // Each of these is woken for a completion, and dropped without taking it.
            for by_token in [true, false] {
                let (first, second) = (Arc::<Task>::default(), Arc::<Task>::default());
                let woken = async |task: &Task| {
                    while task.0.load(Ordering::Relaxed) == 0 {
                        yield_now().await;
                    }
                };
                let dropped = start(&first, async { if by_token { cq.completion(2).await } else { cq.next().await } });
                let _waiting = start(&second, cq.next());
                send(b"passed");
                woken(&first).await;
                drop(dropped);
                woken(&second).await;
                assert_eq!(bytes(&cq.next().await.unwrap()), b"passed");
            }
        });
    }
}

#[test]
fn a_runtime_needs_no_time_driver() {
    for device in devices() {
        tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
            let [client, server] = task_pair(&device, &options()).await;
            client.send(b"last").await.unwrap();
            drop(client);
            assert_eq!(*server.recv().await.unwrap().unwrap(), *b"last");
            assert!(server.recv().await.unwrap().is_none());

            let deaf = Listener::bind_with(device.fresh_address(), &options()).await.unwrap();
            let hasty = options().connect_timeout(BRIEF);
            fails(Connection::connect_with(deaf.local_addr(), &hasty).await, ErrorKind::TimedOut, "connect_timeout");
        });
    }
}
