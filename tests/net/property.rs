//! Random sizes, pauses and cancellations, and what is received is what was sent.

use std::cell::RefCell;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use fastrand::Rng;
use rdma_verbs::ConnectionOptions;
use rdma_verbs::tokio::{Connection, ReadHalf, WriteHalf};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::common::*;
use crate::support::devices;

const LONGEST: usize = 1 << 18;
const STEPS: usize = 100;
/// Messages take these parts of the receiver's region in turn.
const PLACES: usize = 6;

fn settings(rng: &mut Rng) -> ConnectionOptions {
    let options = options().max_message(LONGEST).window([10_000, 65_536, 90_112][rng.usize(..3)]);
    if rng.u8(..4) == 0 { options.shared_pd() } else { options }
}

fn size(rng: &mut Rng) -> usize {
    any_size(rng, LONGEST)
}

/// Perhaps pauses, then runs `future`, and perhaps drops it after a few polls.
async fn fickle<T>(rng: &mut Rng, future: impl Future<Output = T>) -> Option<T> {
    match rng.u8(..20) {
        0 => tokio::time::sleep(Duration::from_millis(rng.u64(..8))).await,
        1..5 => tokio::task::yield_now().await,
        _ => {}
    }
    let (mut future, mut polls) = (pin!(future), if rng.bool() { rng.usize(1..5) } else { usize::MAX });
    std::future::poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending if polls > 1 => {
            polls -= 1;
            Poll::Pending
        }
        Poll::Pending => Poll::Ready(None),
        Poll::Ready(output) => Poll::Ready(Some(output)),
    })
    .await
}

/// A message counts as sent if, and only if, its future finished.
async fn messages(from: &Connection, to: &Connection, mut rng: Rng, bytes: &[u8]) {
    let (source, sink) = (frozen(from.pd(), bytes), shared(to.pd(), PLACES * LONGEST));
    let (mut other_rng, sent, mut count) = (rng.fork(), RefCell::new(Vec::new()), 0);
    let send = async {
        for _ in 0..STEPS {
            let (start, len) = (rng.usize(..LONGEST), size(&mut rng));
            let outcome = match rng.bool() {
                true => fickle(&mut rng, from.send(&bytes[start..start + len])).await,
                false => fickle(&mut rng, from.send_from(&source, start..start + len)).await,
            };
            sent.borrow_mut().extend(outcome.map(|outcome| outcome.map(|()| start..start + len).unwrap()));
        }
        from.shutdown().await.unwrap();
    };
    let receive = async {
        let place = |message: usize| message % PLACES * LONGEST..(message % PLACES + 1) * LONGEST;
        let (mut prepared, eagerness) = (0, other_rng.u8(..4));
        loop {
            prepared = prepared.max(count);
            while prepared < count + PLACES && other_rng.u8(..4) < eagerness {
                let place = place(prepared);
                // Some are too short for their message.
                let len = if other_rng.u8(..4) == 0 { size(&mut other_rng) } else { LONGEST };
                to.prepare_recv(&sink, place.start..place.start + len).unwrap();
                prepared += 1;
            }
            let received = match other_rng.bool() {
                true => fickle(&mut other_rng, async { to.recv().await.unwrap().map(Vec::from) }).await,
                false => {
                    let (place, start) = (place(count), place(count).start);
                    let into = async {
                        to.recv_into(&sink, place).await.unwrap().map(|len| contents(&sink, start..start + len))
                    };
                    fickle(&mut other_rng, into).await
                }
            };
            let Some(received) = received else { continue };
            let Some(message) = received else { break };
            assert!(message == bytes[sent.borrow()[count].clone()], "message {count}");
            count += 1;
        }
    };
    tokio::join!(send, receive);
    assert!(count == sent.borrow().len() && count > STEPS / 4);
}

async fn stream(mut from: WriteHalf, mut to: ReadHalf, mut rng: Rng, bytes: &[u8]) {
    let (mut other_rng, mut sent, mut received) = (rng.fork(), Vec::new(), Vec::new());
    let write = async {
        for _ in 0..STEPS {
            let data = &bytes[rng.usize(..LONGEST)..][..size(&mut rng)];
            sent.extend_from_slice(&data[..fickle(&mut rng, from.write(data)).await.map_or(0, Result::unwrap)]);
        }
        from.shutdown().await.unwrap();
    };
    let read = async {
        let mut space = vec![0; LONGEST + 1];
        loop {
            let into = &mut space[..=size(&mut other_rng)];
            match fickle(&mut other_rng, to.read(into)).await.map(Result::unwrap) {
                Some(0) => break,
                len => received.extend_from_slice(&into[..len.unwrap_or(0)]),
            }
        }
    };
    tokio::join!(write, read);
    assert!(!sent.is_empty() && received == sent);
}

#[test]
fn what_is_received_is_what_was_sent() {
    let mut bytes = vec![0; 2 * LONGEST];
    Rng::with_seed(0).fill(&mut bytes);
    for device in devices() {
        for mut rng in seeds() {
            block_on(async {
                let [a, b] = task_pair(&device, &settings(&mut rng)).await;
                tokio::join!(messages(&a, &b, rng.fork(), &bytes), messages(&b, &a, rng.fork(), &bytes));
                tokio::try_join!(a.close(), b.close()).unwrap();

                let [a, b] = task_pair(&device, &settings(&mut rng)).await.map(|end| end.into_stream().split());
                tokio::join!(stream(a.1, b.0, rng.fork(), &bytes), stream(b.1, a.0, rng.fork(), &bytes));
            });
        }
    }
}
