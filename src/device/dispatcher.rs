//! Where a context's asynchronous events go: to the objects that they are about, and into a backlog for the user.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::event::{DeviceEvent, DeviceEventKind};
use crate::error::Result;
use crate::util::fd::{Notifier, set_nonblocking};
use crate::util::lock;

/// How many events the backlog holds. The oldest is dropped to make room.
const BACKLOG: usize = 1024;

/// A queue that must learn of its own failure.
pub(crate) trait Watcher: Send + Sync {
    fn failed(&self, event: DeviceEventKind);
}

/// The state of one context's events. It knows each queue by the address of its C object.
#[derive(Default)]
pub(crate) struct Dispatcher {
    backlog: Mutex<Backlog>,
    watched: Mutex<HashMap<usize, Watched>>,
    /// Failures that have been read, and that their watchers have yet to hear of.
    pending: Mutex<Failures>,
    failed: AtomicBool,
    withholds_last_request: AtomicBool,
}

/// Watchers, each with the event that failed it.
pub(super) type Failures = Vec<(Weak<dyn Watcher>, DeviceEventKind)>;

struct Watched {
    watcher: Weak<dyn Watcher>,
    reached_last_request: bool,
}

/// Events that the crate has read for itself, and that the user has not seen yet.
#[derive(Default)]
struct Backlog {
    /// Whether `async_fd` has been made non-blocking. That waits for its first use, since C code may not expect it.
    is_nonblocking: bool,
    /// Made when the user first asks for events.
    notifier: Option<Arc<Notifier>>,
    events: VecDeque<(DeviceEvent, usize)>,
}

impl Backlog {
    fn update_notifier(&self) {
        match &self.notifier {
            Some(notifier) if self.events.is_empty() => notifier.clear(),
            Some(notifier) => notifier.set(),
            None => {}
        }
    }
}

impl Dispatcher {
    pub(crate) fn watch(&self, address: usize, watcher: Weak<dyn Watcher>) {
        lock(&self.watched).insert(address, Watched { watcher, reached_last_request: false });
    }

    /// Forgets a queue and its unread events, as the kernel does. Call it before the C object is destroyed, while no
    /// other object can have its address.
    pub(crate) fn unwatch(&self, address: usize) {
        lock(&self.watched).remove(&address);
        let mut backlog = lock(&self.backlog);
        if backlog.events.iter().any(|&(_, about)| about == address) {
            backlog.events.retain(|&(_, about)| about != address);
            backlog.update_notifier();
        }
    }

    /// Whether the device has reported `DEVICE_FATAL`, after which it touches no memory.
    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    /// Whether a queue pair has reported `LAST_REQUEST_REACHED`: it has finished with its shared receive queue.
    pub(crate) fn has_reached_last_request(&self, address: usize) -> bool {
        lock(&self.watched).get(&address).is_some_and(|watched| watched.reached_last_request)
    }

    pub(crate) fn forget_last_request(&self, address: usize) {
        lock(&self.watched).entry(address).and_modify(|watched| watched.reached_last_request = false);
    }

    /// Whether the latest wait for `LAST_REQUEST_REACHED` timed out, which suggests that the device never reports it.
    pub(crate) fn withholds_last_request(&self) -> bool {
        self.withholds_last_request.load(Ordering::Relaxed)
    }

    pub(crate) fn set_withholds_last_request(&self, withholds: bool) {
        self.withholds_last_request.store(withholds, Ordering::Relaxed);
    }

    /// Records what an event says about the device or a queue, and returns the watchers that it has failed.
    pub(super) fn record(&self, kind: DeviceEventKind, address: usize) -> Failures {
        use DeviceEventKind as Kind;
        let mut watched = lock(&self.watched);
        match (kind, watched.get_mut(&address)) {
            (Kind::DEVICE_FATAL, _) => {
                self.failed.store(true, Ordering::Release);
                watched.values().map(|one| (one.watcher.clone(), kind)).collect()
            }
            (Kind::CQ_ERROR | Kind::QP_FATAL | Kind::QP_REQUEST_ERROR | Kind::QP_ACCESS_ERROR, Some(one)) => {
                vec![(one.watcher.clone(), kind)]
            }
            (Kind::LAST_REQUEST_REACHED, Some(one)) => {
                one.reached_last_request = true;
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    /// Leaves `failures` for the next thread that reads events with no lock held.
    pub(super) fn defer(&self, failures: Failures) {
        lock(&self.pending).extend(failures);
    }

    /// Calls the watchers of the deferred failures, and then those of `failures`. No lock may be held.
    pub(super) fn notify(&self, failures: Failures) {
        let deferred = std::mem::take(&mut *lock(&self.pending));
        for (watcher, kind) in deferred.into_iter().chain(failures) {
            watcher.upgrade().inspect(|watcher| watcher.failed(kind));
        }
    }

    pub(super) fn make_nonblocking(&self, async_fd: BorrowedFd<'_>) -> Result<()> {
        let mut backlog = lock(&self.backlog);
        if !backlog.is_nonblocking {
            set_nonblocking(async_fd)?;
            backlog.is_nonblocking = true;
        }
        Ok(())
    }

    /// A descriptor that is readable while `async_fd` is, or while the backlog has an event.
    pub(super) fn notifier(&self, async_fd: BorrowedFd<'_>) -> Result<Arc<Notifier>> {
        let mut backlog = lock(&self.backlog);
        if let Some(notifier) = &backlog.notifier {
            return Ok(notifier.clone());
        }
        let notifier = backlog.notifier.insert(Arc::new(Notifier::beside(async_fd)?)).clone();
        backlog.update_notifier();
        Ok(notifier)
    }

    pub(super) fn push_backlog(&self, event: DeviceEvent, address: usize) {
        let mut backlog = lock(&self.backlog);
        if backlog.events.len() == BACKLOG {
            backlog.events.pop_front();
        }
        backlog.events.push_back((event, address));
        backlog.update_notifier();
    }

    pub(super) fn pop_backlog(&self) -> Option<DeviceEvent> {
        let mut backlog = lock(&self.backlog);
        let (event, _) = backlog.events.pop_front()?;
        backlog.update_notifier();
        Some(event)
    }
}
