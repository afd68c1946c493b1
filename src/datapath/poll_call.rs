//! The poller's call into the provider, and how another thread keeps the poller out of it.
//!
//! The fast path takes no lock. It calls through a pointer that other threads can point at a *detour*, which sends it
//! down the slow path, and it raises a flag for the length of the call. So a thread that has set the detour, and has
//! then seen the flag down, knows that the poller will take the inbox's lock before it reads another entry.

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, compiler_fence, fence};

use crate::sys;

pub(crate) type PollCq = unsafe extern "C" fn(*mut sys::ibv_cq, i32, *mut sys::ibv_wc) -> i32;

/// How many entries one poll asks for.
pub(crate) const BATCH: usize = 64;

/// What polling returns while the detour is set. No provider returns it.
pub(crate) const DETOUR: i32 = i32::MIN;

extern "C" fn detour(_: *mut sys::ibv_cq, _: i32, _: *mut sys::ibv_wc) -> i32 {
    DETOUR
}

/// The entries come first, so that the one pointer that the provider is given reaches the rest too.
#[repr(C)]
pub(crate) struct Tray {
    wcs: UnsafeCell<[sys::ibv_wc; BATCH]>,
    /// `provider`, or the detour.
    call: AtomicPtr<()>,
    calling: AtomicBool,
    provider: PollCq,
}

// SAFETY: only the poller touches the entries, and the rest is atomic or constant.
unsafe impl Sync for Tray {}
// The provider alone writes the entries, so a panic cannot leave them half changed.
impl std::panic::RefUnwindSafe for Tray {}

impl Tray {
    /// A tray with its detour set.
    pub(crate) fn new(provider: PollCq) -> Arc<Self> {
        let (wcs, call) = (UnsafeCell::new([sys::ibv_wc::default(); BATCH]), AtomicPtr::new(detour as *mut ()));
        Arc::new(Self { wcs, call, calling: AtomicBool::new(false), provider })
    }

    /// The first of [`BATCH`] entries, which are the poller's.
    #[inline(always)]
    pub(crate) fn wcs(&self) -> *mut sys::ibv_wc {
        self.wcs.get().cast()
    }

    pub(crate) fn provider(&self) -> PollCq {
        self.provider
    }

    /// Polls into the entries, and returns the provider's result or [`DETOUR`].
    ///
    /// # Safety
    /// The caller is the poller, `cq` is its live queue, and it needs none of the entries any more.
    #[inline(always)]
    pub(crate) unsafe fn poll(&self, cq: *mut sys::ibv_cq) -> i32 {
        self.calling.store(true, Relaxed);
        // The processor's half of this fence is in `wait_until_detoured`.
        compiler_fence(SeqCst);
        // SAFETY: `call` only ever holds a `PollCq`, and there is room for `BATCH` entries.
        let count =
            unsafe { std::mem::transmute::<*mut (), PollCq>(self.call.load(Relaxed))(cq, BATCH as i32, self.wcs()) };
        self.calling.store(false, Release);
        count
    }

    #[inline(always)]
    pub(crate) fn is_detoured(&self) -> bool {
        self.call.load(Relaxed) != self.provider as *mut ()
    }

    pub(crate) fn set_detour(&self) {
        self.call.store(detour as *mut (), Relaxed);
    }

    pub(crate) fn clear_detour(&self) {
        self.call.store(self.provider as *mut (), Relaxed);
    }

    /// Waits for a call that began before the detour was set. That is one poll, which does not block.
    pub(crate) fn wait_until_detoured(&self) {
        fence_every_thread();
        while self.calling.load(Acquire) {
            std::thread::yield_now();
        }
    }
}

/// Has each running thread of the process pass a full fence; see membarrier(2).
fn fence_every_thread() {
    const PRIVATE_EXPEDITED: i32 = 1 << 3;
    const REGISTER_PRIVATE_EXPEDITED: i32 = 1 << 4;
    // SAFETY: the call takes no pointer.
    let membarrier = |command: i32| unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) } == 0;
    fence(SeqCst);
    if !(membarrier(PRIVATE_EXPEDITED) || membarrier(REGISTER_PRIVATE_EXPEDITED) && membarrier(PRIVATE_EXPEDITED)) {
        // A sandbox may forbid the call. A store does not stay in a processor's buffer for this long.
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    fence(SeqCst);
}
