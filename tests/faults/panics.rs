//! Panics of the program's own, with work in flight.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use rdma_verbs::{Access, Request};

use crate::isolation::isolated;
use crate::layer::{Limits, cases, each};
use crate::script::{answer, assert_lost, both, connected, script};
use crate::support::devices;
use crate::support::pair::{PATIENCE, bytes};

/// Unwinds as a panic does, and prints nothing.
fn fall() -> ! {
    resume_unwind(Box::new("on purpose"))
}

#[track_caller]
fn assert_falls(work: impl FnOnce()) {
    assert_eq!(catch_unwind(AssertUnwindSafe(work)).unwrap_err().downcast_ref(), Some(&"on purpose"));
}

#[test]
fn a_panic_is_an_error_for_the_peer() {
    isolated(|| {
        let messages = script(4);
        each(cases(&devices()), |case| {
            let ((mut client, mut server), since) = (connected(case, Limits::TOLERANT).unwrap(), Instant::now());
            let send_and_fall = || {
                client.send(&messages[1]).unwrap();
                let _owner = client;
                fall()
            };
            let ((), served) = both(|| assert_falls(send_and_fall), || answer(&mut server, &messages[1..]));
            assert_lost(case, &served.unwrap_err(), since.elapsed(), Duration::ZERO);
        });
    });
}

#[test]
fn a_panic_in_a_batch_or_among_completions_loses_no_request() {
    isolated(|| {
        for device in devices() {
            let (mut client, mut server) = device.pair();
            (0..4).for_each(|token| server.qp.recv(server.buf(&[0; 2]), token).unwrap());
            let bufs = [0, 1, 2, 3].map(|byte| client.buf(&[byte; 2]));
            assert_falls(|| {
                let _ = client.qp.batch::<()>(|batch| {
                    for (token, buf) in (0..).zip(bufs) {
                        batch.push(Request::send(buf).token(token).signalled(token == 3))?;
                    }
                    fall()
                });
            });
            // The first three sends end with the fourth.
            assert_falls(|| {
                let done = client.done();
                assert_eq!((done.token(), done.requests(), bytes(&done)), (3, 4, vec![0, 0, 1, 1, 2, 2, 3, 3]));
                fall()
            });
            for token in 0..4 {
                assert_falls(|| {
                    let mut batch = server.cq.wait(PATIENCE).unwrap();
                    let done = batch.next().unwrap();
                    assert_eq!((done.token(), bytes(&done)), (token, vec![token as u8; 2]));
                    fall()
                });
            }
            assert!(client.cq.poll().unwrap().next().is_none() && server.cq.poll().unwrap().is_empty());
        }
    });
}

/// Unwinding drops the region, the queue pair and the rest while the device still has a long READ to land.
#[test]
fn a_panic_with_a_read_in_flight_frees_everything() {
    const LEN: usize = 4 << 20;
    isolated(|| {
        for device in devices() {
            let (client, server) = device.pair();
            let source = server.pd.alloc_shared(LEN, Access::REMOTE_READ).unwrap();
            assert_falls(|| {
                let mut client = client;
                let sink = client.sink(LEN);
                client.qp.read(sink.span(..).unwrap(), source.remote(), 0).unwrap();
                client.qp.recv(client.buf(&[0]), 1).unwrap();
                fall()
            });
            server.id.wait_disconnected(PATIENCE).unwrap();
        }
    });
}
