//! Holding a buffer while a peer can reach it through a memory window.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use crate::completion::Cqe;
use crate::memory::{Buf, Mw, MwType, Registration, RemoteSlice};
use crate::sys;
use crate::util::lock;

/// Whether a window is known to be closed.
struct WindowState {
    closed: AtomicBool,
    /// A tick by which every earlier use of the same rkey had ended.
    key_is_fresh_since: u64,
}

/// The open windows that a message received on one completion queue could close, by rkey.
pub(crate) struct OpenWindows {
    process: u32,
    by_key: Mutex<HashMap<u32, Arc<WindowState>>>,
}

impl OpenWindows {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { process: std::process::id(), by_key: Mutex::default() })
    }

    pub(crate) fn is_empty(&self) -> bool {
        lock(&self.by_key).is_empty()
    }

    pub(crate) fn insert(&self, binding: &Binding) {
        lock(&self.by_key).insert(binding.remote.rkey, binding.state.clone());
    }

    /// Marks the windows that the messages in `entries` closed. The completion queue was empty after the tick
    /// `empty_at`.
    ///
    /// Keys come round again, so an entry that may be older than the key's last use proves nothing, and is passed over.
    pub(crate) fn note_invalidations(&self, entries: &[Cqe], empty_at: u64) {
        let by_key = lock(&self.by_key);
        for entry in entries {
            if (entry.status, entry.opcode) == (sys::IBV_WC_SUCCESS, sys::IBV_WC_RECV)
                && entry.flags & sys::IBV_WC_WITH_INV != 0
                && let Some(window) = by_key.get(&entry.word).filter(|window| window.key_is_fresh_since < empty_at)
            {
                window.closed.store(true, Ordering::Release);
            }
        }
    }
}

/// A buffer that a window is bound to. The `Loan` holds it, and so does each request on the window. The buffer comes
/// out only once the window is known to be closed.
pub(crate) struct Binding {
    /// A region of just the lent bytes, where a window opens its whole region. It ends before they are handed back.
    own_region: Mutex<Option<Registration>>,
    /// Empty once handed back.
    parts: Mutex<Option<(Mw, Buf)>>,
    state: Arc<WindowState>,
    /// A recall has been posted. Only the poster uses it.
    recalled: AtomicBool,
    pub(crate) remote: RemoteSlice,
    pub(crate) kind: MwType,
    /// The identity of the queue pair, and the windows of the completion queue that its receives complete on.
    pub(crate) queue: u64,
    windows: Weak<OpenWindows>,
}

impl Binding {
    pub(crate) fn new(
        (mut window, buf, own_region): (Mw, Buf, Option<Registration>),
        remote: RemoteSlice,
        queue: u64,
        windows: &Arc<OpenWindows>,
    ) -> Arc<Self> {
        Arc::new(Self {
            own_region: Mutex::new(own_region),
            state: Arc::new(WindowState { closed: AtomicBool::new(false), key_is_fresh_since: window.count_binding() }),
            recalled: AtomicBool::new(false),
            remote,
            kind: window.kind(),
            parts: Mutex::new(Some((window, buf))),
            queue,
            windows: Arc::downgrade(windows),
        })
    }

    /// The window and the buffer's region, unless the window has been deallocated.
    pub(crate) fn as_raw(&self) -> Option<(*mut sys::ibv_mw, *mut sys::ibv_mr)> {
        lock(&self.parts).as_ref().map(|(window, buf)| (window.as_raw(), buf.as_raw())).filter(|raw| !raw.0.is_null())
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.closed.load(Ordering::Acquire)
    }

    pub(crate) fn is_recalled(&self) -> bool {
        self.recalled.load(Ordering::Relaxed)
    }

    pub(crate) fn note_recalled(&self) {
        self.recalled.store(true, Ordering::Relaxed);
    }

    /// The window is closed, or its binding was never posted.
    pub(crate) fn note_closed(&self) {
        self.state.closed.store(true, Ordering::Release);
    }

    /// Deallocates the window unless it is known to be closed.
    pub(crate) fn revoke(&self) {
        if !self.is_closed() && lock(&self.parts).as_mut().is_some_and(|(window, _)| window.end()) {
            self.note_closed();
        }
    }

    /// Closes the window if need be, and takes it and the buffer out. No request may be in flight on it.
    pub(crate) fn release(&self) -> Option<(Mw, Buf)> {
        self.revoke();
        let parts = lock(&self.parts).take_if(|_| self.is_closed());
        parts.inspect(|_| *lock(&self.own_region) = None)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        if let Some(windows) = self.windows.upgrade().filter(|windows| windows.process == std::process::id()) {
            let by_key = &mut lock(&windows.by_key);
            if by_key.get(&self.remote.rkey).is_some_and(|state| Arc::ptr_eq(state, &self.state)) {
                by_key.remove(&self.remote.rkey);
            }
        }
        drop(self.release());
        // What is left is still open to the peer.
        std::mem::forget(lock(&self.parts).take());
    }
}
