//! The poller's call into the provider, and how another thread keeps the poller out of it.
//!
//! The fast path takes no lock. It calls through a pointer that other threads can point at a *detour*, which sends it
//! down the slow path, and it raises a flag for the length of the call. So a thread that has set the detour, and has
//! then seen the flag down, knows that the poller will take the inbox's lock before it reads another entry.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, compiler_fence, fence};

use rustix::thread::{MembarrierCommand, membarrier};

use super::verbs::PollFn;
use crate::completion::Cqe;
use crate::sys;

/// How many entries one poll asks for.
pub(super) const BATCH: usize = 64;

/// What polling returns while the detour is set. No provider returns it.
pub(super) const DETOUR: i32 = i32::MIN;

extern "C" fn detour(_: *mut sys::ibv_cq, _: i32, _: *mut sys::ibv_wc) -> i32 {
    DETOUR
}

/// The entries come first, so that the one pointer that the provider is given reaches the rest too.
#[repr(C)]
pub(super) struct PollCall {
    entries: UnsafeCell<[Cqe; BATCH]>,
    /// `poll`, or the detour.
    target: AtomicPtr<()>,
    calling: AtomicBool,
    poll: PollFn,
}

// SAFETY: only the poller touches the entries, and the rest is atomic or constant.
unsafe impl Sync for PollCall {}
// The entries are plain numbers, so a panic cannot leave them broken.
impl std::panic::RefUnwindSafe for PollCall {}

impl PollCall {
    /// A call to `poll`, with its detour set.
    pub(super) fn new(poll: PollFn) -> Arc<Self> {
        let (entries, target) = (UnsafeCell::new([Cqe::default(); BATCH]), AtomicPtr::new(detour as *mut ()));
        Arc::new(Self { entries, target, calling: AtomicBool::new(false), poll })
    }

    /// The first of [`BATCH`] entries, which are the poller's.
    #[inline(always)]
    pub(super) fn entries(&self) -> *mut Cqe {
        self.entries.get().cast()
    }

    /// Polls into the entries, and returns the provider's result or [`DETOUR`].
    ///
    /// # Safety
    /// The caller is the poller, `cq` is its live queue, and it needs none of the entries any more.
    #[inline(always)]
    pub(super) unsafe fn poll(&self, cq: *mut sys::ibv_cq) -> i32 {
        self.calling.store(true, Relaxed);
        // The processor's half of this fence is in `wait_until_detoured`.
        compiler_fence(SeqCst);
        // SAFETY: `target` only ever holds a `PollFn`, and there is room for `BATCH` entries.
        let count = unsafe {
            std::mem::transmute::<*mut (), PollFn>(self.target.load(Relaxed))(cq, BATCH as i32, self.entries().cast())
        };
        self.calling.store(false, Release);
        count
    }

    #[inline(always)]
    pub(super) fn is_detoured(&self) -> bool {
        self.target.load(Relaxed) != self.poll as *mut ()
    }

    pub(super) fn set_detour(&self) {
        self.target.store(detour as *mut (), Relaxed);
    }

    pub(super) fn clear_detour(&self) {
        self.target.store(self.poll as *mut (), Relaxed);
    }

    /// Waits for a call that began before the detour was set. That is one poll, which does not block.
    pub(super) fn wait_until_detoured(&self) {
        fence_every_thread();
        while self.calling.load(Acquire) {
            std::thread::yield_now();
        }
    }
}

/// Has each running thread of the process pass a full fence; see membarrier(2).
fn fence_every_thread() {
    let expedite = || membarrier(MembarrierCommand::PrivateExpedited);
    fence(SeqCst);
    if expedite()
        .or_else(|_| membarrier(MembarrierCommand::RegisterPrivateExpedited).and_then(|()| expedite()))
        .is_err()
    {
        // A sandbox may forbid the call. A store does not stay in a processor's buffer for this long.
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    fence(SeqCst);
}
