//! Where a context's events go: to the objects that they are about, and into a backlog for the program.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::event::{DeviceEvent, DeviceEventKind};
use crate::error::Result;
use crate::util::lock;
use crate::util::wait::{self, Bell};

/// How many events are kept for the program when the crate had to read them first. Older ones are dropped.
const BACKLOG: usize = 1024;

/// An object of the crate's that must learn of its own failure.
pub(crate) trait Watcher: Send + Sync {
    fn failed(&self, event: DeviceEventKind);
}

/// Watchers, each with the event that it is still to be told of.
pub(super) type Untold = Vec<(Weak<dyn Watcher>, DeviceEventKind)>;

/// The one reader of a context's events. It knows each object by the address of the C object.
#[derive(Default)]
pub(crate) struct Hub {
    queue: Mutex<Queue>,
    watched: Mutex<HashMap<usize, Watched>>,
    /// Left by a thread that read events while it held a lock.
    untold: Mutex<Untold>,
    failed: AtomicBool,
    withholds_last_request: AtomicBool,
}

struct Watched {
    watcher: Weak<dyn Watcher>,
    reached_last_request: bool,
}

#[derive(Default)]
struct Queue {
    /// The context's descriptor is non-blocking. That waits for its first use, since C code may not expect it.
    prepared: bool,
    /// Made when the program first asks for events.
    bell: Option<Arc<Bell>>,
    kept: VecDeque<(DeviceEvent, usize)>,
}

impl Queue {
    fn update_bell(&self) {
        match &self.bell {
            Some(bell) if self.kept.is_empty() => bell.silence(),
            Some(bell) => bell.ring(),
            None => {}
        }
    }
}

impl Hub {
    pub(crate) fn watch(&self, address: usize, watcher: Weak<dyn Watcher>) {
        lock(&self.watched).insert(address, Watched { watcher, reached_last_request: false });
    }

    /// Call before the C object is destroyed, while no other can have its address. Its unread events go with it, as
    /// they do in the kernel.
    pub(crate) fn unwatch(&self, address: usize) {
        lock(&self.watched).remove(&address);
        let mut queue = lock(&self.queue);
        if queue.kept.iter().any(|&(_, about)| about == address) {
            queue.kept.retain(|&(_, about)| about != address);
            queue.update_bell();
        }
    }

    /// Whether the device has reported that it has failed as a whole, after which it touches no memory.
    pub(crate) fn has_failed(&self) -> bool {
        self.failed.load(Ordering::Acquire)
    }

    /// Whether this queue pair has reported that it has finished with its shared receive queue.
    pub(crate) fn has_reached_last_request(&self, address: usize) -> bool {
        lock(&self.watched).get(&address).is_some_and(|watched| watched.reached_last_request)
    }

    pub(crate) fn forget_last_request(&self, address: usize) {
        lock(&self.watched).entry(address).and_modify(|watched| watched.reached_last_request = false);
    }

    /// Whether the last wait for that report was in vain.
    pub(crate) fn withholds_last_request(&self) -> bool {
        self.withholds_last_request.load(Ordering::Relaxed)
    }

    pub(crate) fn set_withholds_last_request(&self, withholds: bool) {
        self.withholds_last_request.store(withholds, Ordering::Relaxed);
    }

    /// Records an event, and returns those to tell of it.
    pub(super) fn note(&self, kind: DeviceEventKind, address: usize) -> Untold {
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

    /// Leaves watchers for the next thread that reads events with no lock held.
    pub(super) fn put_off(&self, untold: Untold) {
        lock(&self.untold).extend(untold);
    }

    /// Tells these watchers, after those that were put off. No lock may be held.
    pub(super) fn tell(&self, untold: Untold) {
        let earlier = std::mem::take(&mut *lock(&self.untold));
        for (watcher, kind) in earlier.into_iter().chain(untold) {
            watcher.upgrade().inspect(|watcher| watcher.failed(kind));
        }
    }

    /// Makes `kernel`, the context's descriptor, non-blocking.
    pub(super) fn prepare(&self, kernel: BorrowedFd<'_>) -> Result<()> {
        let mut queue = lock(&self.queue);
        if !queue.prepared {
            wait::set_nonblocking(kernel)?;
            queue.prepared = true;
        }
        Ok(())
    }

    /// What is readable while `kernel` is, or an event is kept.
    pub(super) fn bell(&self, kernel: BorrowedFd<'_>) -> Result<Arc<Bell>> {
        let mut queue = lock(&self.queue);
        if let Some(bell) = &queue.bell {
            return Ok(bell.clone());
        }
        let bell = queue.bell.insert(Arc::new(Bell::beside(kernel)?)).clone();
        queue.update_bell();
        Ok(bell)
    }

    pub(super) fn keep(&self, event: DeviceEvent, address: usize) {
        let mut queue = lock(&self.queue);
        if queue.kept.len() == BACKLOG {
            queue.kept.pop_front();
        }
        queue.kept.push_back((event, address));
        queue.update_bell();
    }

    pub(super) fn take_kept(&self) -> Option<DeviceEvent> {
        let mut queue = lock(&self.queue);
        let (event, _) = queue.kept.pop_front()?;
        queue.update_bell();
        Some(event)
    }
}
