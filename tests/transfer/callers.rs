//! Your code on the engine's threads, futures that are dropped, and a forked child.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use rdma_verbs::{Access, ErrorKind, Result};

use crate::common::*;
use crate::support::pair::{PATIENCE, eventually, fails};

struct Faulty;

impl Wake for Faulty {
    fn wake(self: Arc<Self>) {
        panic!("a waker's panic, on purpose");
    }
}

struct FaultyBytes([u8; PAGE]);

impl AsRef<[u8]> for FaultyBytes {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for FaultyBytes {
    fn drop(&mut self) {
        panic!("an owner's panic, on purpose");
    }
}

#[test]
fn a_waker_or_an_owner_that_panics_disturbs_no_other_transfer() {
    for [a, b] in sessions(8) {
        let mut watched = pin!(a.peer.offer(a.pool.take(1).unwrap(), b"").unwrap());
        assert!(watched.as_mut().poll(&mut Context::from_waker(&Arc::new(Faulty).into())).is_pending());
        drop(b.peer.next_offer(PATIENCE).unwrap());
        eventually("the lease has ended", || watched.is_finished());
        pull(&a, &b, 4, 1);

        // The engine's thread has the last reference to this pool, unless it is the faster one.
        let pool = a.engine.pool(PAGE).access(Access::REMOTE_READ).register_read_only(FaultyBytes([0; PAGE])).unwrap();
        let lease = a.peer.offer(pool.take(1).unwrap(), b"").unwrap();
        let _offer = b.peer.next_offer(PATIENCE).unwrap();
        drop(pool);
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(lease)));
        pull(&a, &b, 4, 2);
    }
}

#[test]
fn a_dropped_future_lets_go_of_its_waker_and_of_no_other() {
    struct Counted;
    impl Wake for Counted {
        fn wake(self: Arc<Self>) {}
    }
    for [a, b] in sessions(1) {
        let task = Arc::new(Counted);
        let start = || {
            let mut future = Box::pin(a.peer.recv_async());
            assert!(future.as_mut().poll(&mut Context::from_waker(&Waker::from(task.clone()))).is_pending());
            future
        };
        drop(start());
        assert_eq!(Arc::strong_count(&task), 1);
        let (dropped, _kept) = (start(), start());
        drop(dropped);
        assert_eq!(Arc::strong_count(&task), 2);
        b.peer.send(b"").unwrap();
        eventually("the task has been woken", || Arc::strong_count(&task) == 1);
    }
}

#[test]
fn a_forked_child_is_refused_and_does_not_wait_for_threads_that_it_lacks() {
    fn is_refused<T>(result: Result<T>) -> bool {
        result.is_err_and(|error| error.kind() == ErrorKind::InvalidInput && error.to_string().contains("forked"))
    }
    for [a, b] in sessions(1) {
        let (listener, moment) = (a.engine.listen("127.0.0.1:0").unwrap(), Duration::from_millis(10));
        // SAFETY: the child makes a few calls and then ends, without returning.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let task = &mut Context::from_waker(Waker::noop());
            let refusals = [
                pin!(a.peer.recv_async()).poll(task).map(is_refused) == true.into(),
                pin!(a.peer.next_offer_async()).poll(task).map(is_refused) == true.into(),
                pin!(listener.accept_async()).poll(task).map(is_refused) == true.into(),
                pin!(b.engine.connect_async(listener.local_addr(), b"", moment)).poll(task).map(is_refused)
                    == true.into(),
                is_refused(a.peer.recv(moment)),
                is_refused(a.peer.next_offer(moment)),
                is_refused(listener.accept(moment)),
                is_refused(a.engine.listen("127.0.0.1:0")),
                is_refused(b.engine.connect(listener.local_addr(), b"", moment)),
            ];
            // SAFETY: the call has no requirements.
            unsafe { libc::_exit(refusals.iter().position(|is| !is).map_or(0, |at| at as i32 + 1)) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
        assert_eq!(status, 0, "call {} was not refused", status >> 8);
        fails(listener.accept(moment), ErrorKind::TimedOut, &[]);
        pull(&a, &b, 1, 1);
    }
}
