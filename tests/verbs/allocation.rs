//! Posting, polling and waiting allocate nothing once the queues and buffers exist.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::path::OnPath;

thread_local! {
    static CALLS: Cell<u64> = const { Cell::new(0) };
}

/// Counts each thread's calls, since other tests run beside these.
struct Counting;

// SAFETY: both methods pass their arguments on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn calls_in(work: impl FnOnce()) -> u64 {
    let before = CALLS.get();
    work();
    CALLS.get() - before
}

/// Runs `round` from the very first post until every ring has wrapped.
#[track_caller]
fn assert_steady(device: &str, round: impl FnMut(u8)) {
    assert_eq!(calls_in(|| (0..70).for_each(round)), 0, "on {device}");
}

fn pool(pd: &Pd, count: usize) -> Bufs {
    pd.alloc(8 * count).unwrap().into_bufs(8).unwrap().into_iter().collect()
}

fn take(pool: &mut Bufs, byte: u8) -> Buf {
    let mut buf = pool.next().expect("a buffer was lost");
    buf.set(&[byte; 8]).unwrap();
    buf
}

fn spin(cq: &mut Cq) -> Completion {
    let mut found = None;
    eventually("a completion comes", || {
        found = cq.poll().unwrap().next();
        found.is_some()
    });
    found.inspect(|done| done.status().unwrap()).unwrap()
}

/// Checks that every buffer of `done` holds `byte`, and returns them.
fn holding(done: Completion, byte: u8) -> Bufs {
    done.status().unwrap();
    assert!(!done.bufs().is_empty() && done.bufs().iter().all(|buf| **buf == [byte; 8]));
    done.into_bufs()
}

#[test]
fn the_counter_sees_allocating_and_freeing() {
    assert_eq!(calls_in(|| drop(std::hint::black_box(Box::new(1)))), 2);
}

#[test]
fn messages_allocate_nothing_whether_polled_or_waited_for() {
    for device in devices() {
        for reap in [spin, next] {
            let (mut client, mut server) = device.pair_with(|qp| qp.max_send_sge(2).max_recv_sge(2));
            let (mut out, mut inbox) = (pool(&client.pd, 2), pool(&server.pd, 2));
            assert_steady(&device.name, |n| {
                server.qp.recv(take(&mut inbox, !n), 0).unwrap();
                client.qp.send(take(&mut out, n), 0).unwrap();
                inbox.put(holding(reap(&mut server.cq), n));
                out.put(holding(reap(&mut client.cq), n));

                server.qp.recv([take(&mut inbox, !n), take(&mut inbox, !n)], 0).unwrap();
                if n % 2 == 0 {
                    client.qp.send([take(&mut out, n), take(&mut out, n)], 0).unwrap();
                } else {
                    client.qp.send(&[n; 16], 0).unwrap();
                }
                inbox.put(holding(reap(&mut server.cq), n));
                out.put(reap(&mut client.cq).into_bufs());
            });
        }
    }
}

#[test]
fn batches_unsignalled_writes_and_reads_allocate_nothing() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let target = server.shared(&[0; 8], Access::REMOTE_READ | Access::REMOTE_WRITE);
        let (mut free, sink, remote) = (pool(&client.pd, 6), client.sink(8), target.remote());
        assert_steady(&device.name, |n| {
            let mut write = |signalled| Request::write(take(&mut free, n), remote).signalled(signalled);
            client.qp.post(write(false)).unwrap();
            client.qp.batch(|batch| (1..6).try_for_each(|at| batch.push(write(at == 5)))).unwrap();
            client.qp.read(sink.span(..).unwrap(), remote, 0).unwrap();
            free.put(holding(client.done(), n));
            let (done, mut read) = (client.done(), [0; 8]);
            sink.read_at(0, &mut read).unwrap();
            assert_eq!((done.op(), read), (Op::Read, [n; 8]));
        });
    }
}

#[test]
fn an_empty_poll_a_timeout_and_a_full_queue_allocate_nothing() {
    for device in devices() {
        let mut end = node(&device.open(), |qp| qp.recv_depth(1));
        let mut free = pool(&end.pd, 2);
        end.qp.recv(take(&mut free, 0), 0).unwrap();
        assert_steady(&device.name, |n| {
            assert!(end.cq.poll().unwrap().is_empty());
            assert!(end.cq.wait(Duration::from_micros(n.into())).unwrap().is_empty());
            let refused = end.qp.recv(take(&mut free, n), 0).unwrap_err();
            assert!(refused.error.is_retryable());
            free.put(refused.value);
        });
    }
}

#[test]
fn shared_receives_allocate_nothing() {
    for device in devices_with(Features::SRQ) {
        let context = device.open();
        let (mut client, mut cq) = (node(&context, |qp| qp), context.test_cq(32).build().unwrap());
        let mut srq = client.pd.srq(4).build().unwrap();
        let server = client.pd.qp().srq(&srq).build(&cq, &cq).unwrap();
        let (_ids, mut free) = (device.link(&client.qp, &server), pool(&client.pd, 1));
        assert_steady(&device.name, |n| {
            srq.recv(take(&mut free, !n), 0).unwrap();
            client.qp.send(&[n; 8], 0).unwrap();
            free.put(holding(next(&mut cq), n));
            client.succeeds();
        });
    }
}

#[test]
fn datagrams_through_an_extended_queue_allocate_nothing() {
    for device in devices_with(Features::UNRELIABLE) {
        let mut sender = node(&device.open(), |qp| qp.datagram());
        let mut cq = sender.pd.context().test_cq(32).build_extended::<()>().unwrap();
        let mut receiver = sender.pd.qp().datagram().build(&cq, &cq).unwrap();
        let ah = sender.pd.create_ah(&sender.qp.path_to(&receiver.endpoint().unwrap()).unwrap()).unwrap();
        let to = sender.qp.destination(&ah, receiver.number(), receiver.qkey()).unwrap();
        let mut free = pool(&sender.pd, 1);
        assert_steady(&device.name, |n| {
            receiver.recv(take(&mut free, !n), 0).unwrap();
            sender.qp.send_to(&[n; 8], &to, 0).unwrap();
            free.put(holding(next(&mut cq), n));
            sender.succeeds();
        });
    }
}

#[test]
fn an_ordinary_completion_fits_in_a_cache_line() {
    assert!(size_of::<Option<Completion>>() <= 64, "{} bytes", size_of::<Option<Completion>>());
}
