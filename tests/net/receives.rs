//! The receives that a connection keeps back, and posts again together.

use std::cell::Cell;
use std::process::Command;
use std::sync::Mutex;

use rdma_verbs::sys::{ibv_qp, ibv_recv_wr};
use rdma_verbs::{Connection, ErrorKind};

use crate::common::*;
use crate::support::{TestDevice, devices, resources, run};

/// Has `count` short messages, which are numbered from 0, arrive at the peer.
fn deliver(from: &Connection, count: u8) {
    (0..count).for_each(|number| from.send(&[number]).unwrap());
    from.flush().unwrap();
}

/// On siw, a buffer of 4 KiB or more takes a longer way through the checks before a post.
#[test]
fn large_slots_are_posted_again() {
    for device in devices() {
        let (client, server) = pair_with(&device, &options().shared_pd().window(200_000));
        for number in 0..120 {
            client.send(&[number]).unwrap();
            expect(&server, &[number]);
        }
        client.close().unwrap();
    }
}

#[test]
fn a_connection_that_fails_with_receives_kept_back_stops_and_gives_everything_back() {
    resources::assert_restored(|| {
        for (device, read_before) in devices().iter().flat_map(|device| [3, 9, 12].map(|count| (device, count))) {
            for is_local in [true, false] {
                let (client, server) = pair(device);
                deliver(&client, 15);
                (0..read_before).for_each(|number| expect(&server, &[number]));
                if is_local { &server } else { &client }.abort().unwrap();
                (read_before..15).for_each(|number| expect(&server, &[number]));
                fails(server.recv(), ErrorKind::Disconnected, "aborted");
                fails(server.send(b"late"), ErrorKind::Disconnected, "aborted");
                server.abort().unwrap();
            }
        }
    });
}

type PostRecv = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32;

static PROVIDERS: Mutex<Option<PostRecv>> = Mutex::new(None);

thread_local! {
    /// How many receives of this thread's next list the provider takes, if not all.
    static TAKEN: Cell<Option<usize>> = const { Cell::new(None) };
}

/// # Safety
/// As for ibv_post_recv(3), and the list is longer than `TAKEN`.
unsafe extern "C" fn post_some(qp: *mut ibv_qp, mut list: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> i32 {
    let post = PROVIDERS.lock().unwrap().unwrap();
    // SAFETY: the caller's promise.
    unsafe {
        let Some(taken) = TAKEN.take() else { return post(qp, list, bad) };
        for _ in 0..taken {
            assert_eq!(post(qp, &mut ibv_recv_wr { next: std::ptr::null_mut(), ..*list }, bad), 0);
            list = (*list).next;
        }
        *bad = list;
    }
    libc::ENOMEM
}

/// A pair whose receives go through [`post_some`]. The direct path would not call the provider.
fn intercepted_pair(device: &TestDevice) -> (Connection, Connection) {
    let pd = device.open().alloc_pd().unwrap();
    // SAFETY: the context is open, and no other thread uses it. A queue pair copies the function when it is made.
    let exchange = |new| unsafe { (&raw mut (*pd.context().as_raw()).ops.post_recv).replace(new) };
    let providers = exchange(Some(post_some as PostRecv));
    *PROVIDERS.lock().unwrap() = providers;
    let ends = pair_with(device, &rdma_verbs::ConnectionOptions::new().connect_timeout(PATIENCE).pd(&pd));
    exchange(providers);
    ends
}

#[test]
fn a_provider_that_refuses_part_of_a_list_ends_the_connection_and_loses_nothing() {
    resources::assert_restored(|| {
        for (device, taken) in devices().iter().flat_map(|device| [0, 1, 9].map(|taken| (device, taken))) {
            let (client, server) = intercepted_pair(device);
            deliver(&client, 15);
            TAKEN.set(Some(taken));
            (0..15).for_each(|number| expect(&server, &[number]));
            assert_eq!(TAKEN.get(), None);
            fails(server.recv(), ErrorKind::Disconnected, "ended");
            fails(server.send(b"late"), ErrorKind::Disconnected, "ended");
            // This succeeds only once every receive has come back.
            server.abort().unwrap();
            fails(client.recv(), ErrorKind::Disconnected, "without being closed");
        }
    });
}

fn running_timers() -> usize {
    let all =
        std::fs::read_dir("/proc/self/fdinfo").unwrap().flatten().flat_map(|fd| std::fs::read_to_string(fd.path()));
    all.filter(|info| info.contains("it_value:") && !info.contains("it_value: (0, 0)")).count()
}

/// With fork safety on, the child does not have the memory of the queues.
#[test]
fn a_forked_child_does_not_post_the_receives_that_its_parent_has_kept() {
    if std::env::var_os("RDMAV_FORK_SAFE").is_none() {
        let mut again = Command::new(std::env::current_exe().unwrap());
        again.args([std::thread::current().name().unwrap(), "--exact"]).env("RDMAV_FORK_SAFE", "1");
        return assert!(run(&mut again, 2 * PATIENCE).success().stdout.contains("1 passed"));
    }
    for device in devices() {
        let (client, server) = pair(&device);
        deliver(&client, 1);
        expect(&server, &[0]);
        let timers = running_timers();
        assert!(timers > 0);
        // SAFETY: no other thread holds a lock, and the child leaves by `_exit`.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let is_refused = server.send(b"child").is_err_and(|error| error.to_string().contains("forked child"));
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit((!is_refused).into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
        // The child's failure has not stopped the timer that they share, by which a dead peer is noticed.
        assert_eq!(running_timers(), timers);
        server.send(b"parent").unwrap();
        expect(&client, b"parent");
    }
}
