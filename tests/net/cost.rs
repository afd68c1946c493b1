//! What a connection takes: allocations, processor time and memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{Read, Write};
use std::time::Duration;

use rdma_verbs::{Connection, ErrorKind, RemoteSlice};

use crate::common::*;
use crate::support::devices;
use crate::support::resources::{pinned_kib, rounding_kib};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocations {
    pub count: usize,
    pub bytes: usize,
}

thread_local!(static ALLOCATIONS: Cell<Allocations> = const { Cell::new(Allocations { count: 0, bytes: 0 }) });

thread_local!(static FREED: Cell<usize> = const { Cell::new(0) });

/// This thread's so far.
pub fn allocations() -> Allocations {
    ALLOCATIONS.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: `System` does the work, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Allocations { count, bytes } = allocations();
        ALLOCATIONS.set(Allocations { count: count + 1, bytes: bytes.saturating_add(layout.size()) });
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        FREED.set(FREED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The largest first, so that the spare message is large enough for the rest.
const SMALL: [usize; 4] = [1024, 500, 64, 0];

/// Fails if `step` allocates on this thread once it has run for each size.
#[track_caller]
fn steady(mut step: impl FnMut(usize)) {
    SMALL.into_iter().for_each(&mut step);
    let before = allocations();
    SMALL.into_iter().cycle().take(100).for_each(step);
    assert_eq!(allocations(), before);
}

#[test]
fn small_messages_do_not_allocate() {
    for device in devices() {
        let (client, server) = pair(&device);
        // The first sleep allocates.
        for end in [&client, &server] {
            end.set_recv_timeout(BRIEF);
            fails(end.recv(), ErrorKind::TimedOut, "receive from");
            end.set_recv_timeout(PATIENCE);
        }

        let ask = |len| client.send(&[1; 1024][..len]).map(|()| expect(&client, &[1; 1024][..len])).unwrap();
        both(|| steady(ask), || steady(|_| server.send(&server.recv().unwrap().unwrap()).unwrap()));
        steady(|len| {
            assert!(now(server.try_recv()).is_none());
            while now(client.try_send(&[2; 1024][..len])).is_none() {}
            let message = std::iter::repeat_with(|| now(server.try_recv())).flatten().next().unwrap().unwrap();
            assert!(*message == [2; 1024][..len]);
        });
        let (mut client, mut server, mut copy) = (client.into_stream(), server.into_stream(), [0; 1024]);
        steady(|len| {
            client.write_all(&[3; 1024][..len]).and_then(|()| server.read_exact(&mut copy[..len])).unwrap();
            assert!(copy[..len] == [3; 1024][..len]);
        });
    }
}

#[test]
#[cfg(feature = "tokio")]
fn small_messages_do_not_allocate_in_tasks() {
    for device in devices() {
        block_on(async {
            let [client, server] = task_pair(&device, &options()).await;
            let mut before = allocations();
            for (round, len) in SMALL.into_iter().cycle().take(120).enumerate() {
                if round == 20 {
                    before = allocations();
                }
                let echo = async { server.send(&server.recv().await?.unwrap()).await };
                let (reply, ..) = tokio::try_join!(client.recv(), echo, client.send(&[1; 1024][..len])).unwrap();
                assert!(*reply.unwrap() == [1; 1024][..len]);
            }
            assert_eq!(allocations(), before);
        });
    }
}

/// How often this thread has gone to sleep, and the processor time that it has used.
fn usage() -> (u64, Duration) {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let sleeps = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")).unwrap();
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    (sleeps.trim().parse().unwrap(), time.try_into().unwrap())
}

/// Fails unless `wait` sleeps through the time that it is given: spinning would use all of it, and polling wake often.
#[track_caller]
fn idle(mut wait: impl FnMut(Duration)) {
    const TIME: Duration = Duration::from_millis(400);
    wait(BRIEF);
    // An emulated processor is also charged for the time that its host gives to others, so the best try counts.
    eventually("a wait is idle", || {
        let before = usage();
        wait(TIME);
        let after = usage();
        after.0 - before.0 <= 2 && after.1 - before.1 < TIME / 40
    });
}

#[test]
fn an_idle_connection_sleeps() {
    for device in devices() {
        let (client, _server) = pair(&device);
        idle(|time| {
            client.set_recv_timeout(time);
            fails(client.recv(), ErrorKind::TimedOut, "receive from");
        });
        #[cfg(feature = "tokio")]
        {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
            let [client, _server] = runtime.block_on(task_pair(&device, &options()));
            idle(|time| assert!(runtime.block_on(async { tokio::time::timeout(time, client.recv()).await.is_err() })));
        }
    }
}

#[test]
fn short_messages_that_are_put_aside_take_little_more_than_their_bytes() {
    const LIMIT: usize = 1000;
    for device in devices() {
        let (client, server) = pair_with(&device, &options().max_message(LIMIT));
        let talk = |end: &Connection| {
            let before = (allocations().bytes, FREED.get());
            (0..LIMIT).for_each(|n| end.send(&[n as u8]).unwrap());
            let grown = (allocations().bytes - before.0).saturating_sub(FREED.get() - before.1);
            (0..LIMIT).for_each(|n| expect(end, &[n as u8]));
            assert!(grown < LIMIT * 9 / 4 + 2048, "{grown} bytes");
        };
        both(|| talk(&client), || talk(&server));
    }
}

/// What is resident of the heap, the regions and the device's queues. The program's code is left out: it is paged in as
/// it first runs, and belongs to no connection.
fn writable_kib() -> u64 {
    let (maps, mut is_writable, mut sum) = (std::fs::read_to_string("/proc/self/smaps").unwrap(), false, 0);
    for line in maps.lines() {
        let mut words = line.split_whitespace();
        match (words.next().unwrap(), words.next()) {
            ("Rss:", Some(kib)) if is_writable => sum += kib.parse::<u64>().unwrap(),
            (range, Some(rights)) if !range.ends_with(':') => is_writable = rights.contains('w'),
            _ => {}
        }
    }
    sum
}

/// Resident memory, and what is registered.
fn memory_kib() -> [u64; 2] {
    [writable_kib(), pinned_kib()]
}

#[test]
fn one_thread_serves_1000_connections() {
    let count = crate::support::crowd(1000);
    for device in devices() {
        let options = options().peer_timeout(None).linger(Duration::ZERO);
        let (listener, poller) = (listen(&device, &options), Poller::new(true));
        let before = memory_kib();
        let serve = || {
            poller.add(&listener, count);
            let (mut servers, mut answered) = (Vec::<Connection>::new(), 0);
            loop {
                for key in poller.wait() {
                    while let Some(server) = (key == count).then(|| now(listener.try_accept())).flatten() {
                        poller.add(&server, servers.len());
                        servers.push(server);
                    }
                    while let Some(Some(message)) = servers.get(key).and_then(|server| now(server.try_recv())) {
                        servers[key].try_send(&message).unwrap();
                        answered += 1;
                        if answered == count {
                            // The clients may be leaving already.
                            return servers;
                        }
                    }
                }
            }
        };
        let visit = || {
            // The clients are small, to spare the test's time.
            let small = options.clone().window(4096);
            let connect = |_| Connection::connect_with(listener.local_addr(), &small).unwrap();
            let clients: Vec<_> = (0..count).map(connect).collect();
            for (n, client) in clients.iter().enumerate() {
                client.set_recv_timeout(PATIENCE);
                client.send(&n.to_be_bytes()).unwrap();
            }
            clients.iter().enumerate().for_each(|(n, client)| expect(client, &n.to_be_bytes()));
        };
        let ((), _servers) = both(visit, serve);
        let each = [0, 1].map(|at| memory_kib()[at].saturating_sub(before[at]) / count as u64);
        println!("{}: {each:?} KiB resident and registered for each", device.name);
        assert!(each[0].max(each[1]) <= 256 + rounding_kib(3), "{each:?}");
    }
}

#[test]
fn a_connection_that_has_done_everything_takes_at_most_256_kib() {
    const PAIRS: u64 = 25;
    for device in devices() {
        let (listener, mut copy) = (listen(&device, &options()), [0; 5000]);
        let mut work = || {
            let ends = <[_; 2]>::from(connect(&listener, &options()));
            for [one, other] in [[&ends[0], &ends[1]], [&ends[1], &ends[0]]] {
                let lent = shared(one.pd(), copy.len());
                one.send(&[&lent.remote().to_bytes()[..], &[0; 2000]].concat()).unwrap();
                other.read(&mut copy, RemoteSlice::from_bytes(&other.recv().unwrap().unwrap()[..24]).unwrap()).unwrap();
            }
            ends
        };
        let (_first, before) = (work(), memory_kib());
        let _ends: Vec<_> = (0..PAIRS).map(|_| work()).collect();
        let each = [0, 1].map(|at| memory_kib()[at].saturating_sub(before[at]) / (2 * PAIRS));
        println!("{}: {each:?} KiB resident and registered for each", device.name);
        assert!(each[0].max(each[1]) <= 256 + rounding_kib(3), "{each:?}");
    }
}
