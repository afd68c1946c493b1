//! A transfer allocates for its lists, and not for each page.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rdma_verbs::Access;

use crate::common::*;
use crate::support::pair::PATIENCE;

/// Of all threads.
static CALLS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: both methods pass their arguments on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_transfer_of_twenty_thousand_pages_makes_a_few_allocations() {
    on_two_paths(
        1,
        |builder| builder,
        |[a, b]| {
            const PAGES: usize = 20_000;
            let pools = [&a, &b].map(|side| side.engine.pool(8).access(Access::REMOTE_READ).alloc(PAGES).unwrap());
            let before = CALLS.load(Relaxed);
            let [source, sink] = pools.each_ref().map(|pool| scattered(pool, PAGES));
            let lease = a.peer.offer(source, b"").unwrap();
            drop(b.peer.next_offer(PATIENCE).unwrap().pull(sink).unwrap().wait(PATIENCE).unwrap());
            drop(lease.wait(PATIENCE).unwrap());
            let calls = CALLS.load(Relaxed) - before;
            println!("{calls} allocations");
            assert!(calls < PAGES / 50, "{calls} allocations");
        },
    );
}
