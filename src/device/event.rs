//! What a device reports outside of completions.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::Context;
use crate::ffi::{c_enum, check, debug_as, lock, string};
use crate::wait::{self, Bell, Deadline};
use crate::{Result, sys};

/// How many events are kept for the program when the crate had to read them first. Older ones are dropped.
const BACKLOG: usize = 1024;

c_enum! {
    /// What a device reports.
    #[doc(alias("ibv_event_type", "ibv_event_type_str"))]
    DeviceEventKind(u32) {
        /// A completion queue overflowed. Polling it fails from now on.
        #[doc(alias = "IBV_EVENT_CQ_ERR")]
        CQ_ERROR = sys::IBV_EVENT_CQ_ERR,
        /// A queue pair has failed.
        #[doc(alias = "IBV_EVENT_QP_FATAL")]
        QP_FATAL = sys::IBV_EVENT_QP_FATAL,
        /// A queue pair has failed because the peer sent an invalid request.
        #[doc(alias = "IBV_EVENT_QP_REQ_ERR")]
        QP_REQUEST_ERROR = sys::IBV_EVENT_QP_REQ_ERR,
        /// A queue pair has failed because the peer broke access rights.
        #[doc(alias = "IBV_EVENT_QP_ACCESS_ERR")]
        QP_ACCESS_ERROR = sys::IBV_EVENT_QP_ACCESS_ERR,
        /// A queue pair that is not yet ready to send got its first packet.
        #[doc(alias = "IBV_EVENT_COMM_EST")]
        COMMUNICATION_ESTABLISHED = sys::IBV_EVENT_COMM_EST,
        /// A send queue has drained after the move to [`QpState::DRAINING`](crate::QpState::DRAINING).
        #[doc(alias = "IBV_EVENT_SQ_DRAINED")]
        SEND_QUEUE_DRAINED = sys::IBV_EVENT_SQ_DRAINED,
        /// A connection moved to its alternate path.
        #[doc(alias = "IBV_EVENT_PATH_MIG")]
        PATH_MIGRATED = sys::IBV_EVENT_PATH_MIG,
        /// A connection could not move to its alternate path.
        #[doc(alias = "IBV_EVENT_PATH_MIG_ERR")]
        PATH_MIGRATION_ERROR = sys::IBV_EVENT_PATH_MIG_ERR,
        /// The device has failed, and with it every queue pair.
        #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
        DEVICE_FATAL = sys::IBV_EVENT_DEVICE_FATAL,
        /// A port came up.
        #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
        PORT_ACTIVE = sys::IBV_EVENT_PORT_ACTIVE,
        /// A port went down.
        #[doc(alias = "IBV_EVENT_PORT_ERR")]
        PORT_ERROR = sys::IBV_EVENT_PORT_ERR,
        /// A port's LID changed.
        #[doc(alias = "IBV_EVENT_LID_CHANGE")]
        LID_CHANGED = sys::IBV_EVENT_LID_CHANGE,
        /// A port's partition keys changed.
        #[doc(alias = "IBV_EVENT_PKEY_CHANGE")]
        PKEY_CHANGED = sys::IBV_EVENT_PKEY_CHANGE,
        /// A port has another subnet manager.
        #[doc(alias = "IBV_EVENT_SM_CHANGE")]
        SM_CHANGED = sys::IBV_EVENT_SM_CHANGE,
        /// A shared receive queue has failed.
        #[doc(alias = "IBV_EVENT_SRQ_ERR")]
        SRQ_ERROR = sys::IBV_EVENT_SRQ_ERR,
        /// A shared receive queue holds fewer requests than its limit.
        #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
        SRQ_LIMIT_REACHED = sys::IBV_EVENT_SRQ_LIMIT_REACHED,
        /// A failed queue pair will take no more requests from its shared receive queue.
        #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
        LAST_REQUEST_REACHED = sys::IBV_EVENT_QP_LAST_WQE_REACHED,
        /// The subnet manager asks clients to register again.
        #[doc(alias = "IBV_EVENT_CLIENT_REREGISTER")]
        CLIENT_REREGISTER = sys::IBV_EVENT_CLIENT_REREGISTER,
        /// A port's GID table changed.
        #[doc(alias = "IBV_EVENT_GID_CHANGE")]
        GID_CHANGED = sys::IBV_EVENT_GID_CHANGE,
        /// The rate of one port or more changed. Older headers have no name for it.
        SPEED_CHANGED = sys::IBV_EVENT_WQ_FATAL + 1,
    }
}

impl fmt::Display for DeviceEventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: the function returns a static string for any value.
        f.pad(&unsafe { string(sys::ibv_event_type_str(self.0)) })
    }
}

/// Tells the completion queues that are alive apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(crate) usize);

/// Tells the shared receive queues that are alive apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub(crate) usize);

/// What a [`DeviceEvent`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device, or an object that this crate has no type for.
    Device,
    /// The port with this number.
    Port(u8),
    /// The queue pair with this number.
    Qp(u32),
    /// A completion queue.
    Cq(CqId),
    /// A shared receive queue.
    Srq(SrqId),
}

/// An event, already acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_async_event", "ibv_ack_async_event"))]
pub struct DeviceEvent {
    /// What happened.
    pub kind: DeviceEventKind,
    /// To what.
    pub subject: Subject,
}

/// An object of the crate's that must learn of its own failure.
pub(crate) trait Watcher: Send + Sync {
    fn failed(&self, event: DeviceEventKind);
}

/// The one reader of a context's events.
#[derive(Default)]
pub(crate) struct Hub {
    queue: Mutex<Queue>,
    /// By the address of the C object.
    watchers: Mutex<HashMap<usize, Weak<dyn Watcher>>>,
}

#[derive(Default)]
struct Queue {
    /// Made on first use, since it turns the context's descriptor non-blocking, which C code may not expect.
    bell: Option<Arc<Bell>>,
    unread: VecDeque<DeviceEvent>,
}

impl Hub {
    pub(crate) fn watch(&self, address: usize, watcher: Weak<dyn Watcher>) {
        lock(&self.watchers).insert(address, watcher);
    }

    /// Call before the C object is destroyed, while no other can have its address.
    pub(crate) fn unwatch(&self, address: usize) {
        lock(&self.watchers).remove(&address);
    }

    fn watchers_of(&self, kind: DeviceEventKind, address: usize) -> Vec<Weak<dyn Watcher>> {
        use DeviceEventKind as Kind;
        let watchers = lock(&self.watchers);
        match kind {
            Kind::DEVICE_FATAL => watchers.values().cloned().collect(),
            Kind::CQ_ERROR | Kind::QP_FATAL | Kind::QP_REQUEST_ERROR | Kind::QP_ACCESS_ERROR => {
                watchers.get(&address).cloned().into_iter().collect()
            }
            _ => Vec::new(),
        }
    }
}

impl Context {
    /// The device's events. All handles from one `Context` read the same queue, so each event goes to one of them.
    ///
    /// Reading them also tells the crate of failures that no completion reports: the queue pair's buffers then come
    /// back.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without two free file descriptors.
    pub fn events(&self) -> Result<DeviceEvents> {
        let mut queue = lock(&self.hub().queue);
        let bell = match &queue.bell {
            Some(bell) => bell.clone(),
            None => {
                // SAFETY: the descriptor is open as long as the context.
                let kernel = unsafe { BorrowedFd::borrow_raw((*self.as_raw()).async_fd) };
                queue.bell.insert(Arc::new(Bell::beside(kernel)?)).clone()
            }
        };
        Ok(DeviceEvents { context: self.clone(), bell })
    }
}

/// A device's events. Its file descriptor is readable while one is waiting.
#[derive(Clone)]
pub struct DeviceEvents {
    context: Context,
    bell: Arc<Bell>,
}

impl DeviceEvents {
    /// The next event, or `None` once `timeout` has passed. `Duration::ZERO` does not wait, and `None` waits forever.
    ///
    /// # Errors
    /// [`DeviceFailed`](crate::ErrorKind::DeviceFailed) once the device is gone.
    #[doc(alias = "ibv_get_async_event")]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<DeviceEvent>> {
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || {
            let mut queue = lock(&self.context.hub().queue);
            let Some(event) = queue.unread.pop_front() else {
                drop(queue);
                return self.fetch();
            };
            if queue.unread.is_empty() {
                self.bell.silence();
            }
            Ok(Some(event))
        })
    }

    /// Acts on all waiting events, and keeps them for the program.
    pub(crate) fn catch_up(&self) -> Result<()> {
        while let Some(event) = self.fetch()? {
            let mut queue = lock(&self.context.hub().queue);
            if queue.unread.len() == BACKLOG {
                queue.unread.pop_front();
            }
            queue.unread.push_back(event);
            self.bell.ring();
        }
        Ok(())
    }

    fn fetch(&self) -> Result<Option<DeviceEvent>> {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open and `raw` is writable.
        match check(unsafe { sys::ibv_get_async_event(self.context.as_raw(), &mut raw) }) {
            Ok(()) => {}
            Err(libc::EAGAIN | libc::EINTR) => return Ok(None),
            Err(errno) => return Err(self.context.failed(errno, "ibv_get_async_event", "read an event")),
        }
        let kind = DeviceEventKind(raw.event_type);
        // SAFETY: the event is not acknowledged yet.
        let (subject, address) = unsafe { subject(&raw) };
        let watchers = self.context.hub().watchers_of(kind, address);
        // SAFETY: acknowledged once, and not used afterwards.
        unsafe { sys::ibv_ack_async_event(&mut raw) };
        // Only now: dropping the last reference to a watcher destroys it, which waits for the acknowledgement.
        watchers.iter().filter_map(Weak::upgrade).for_each(|watcher| watcher.failed(kind));
        Ok(Some(DeviceEvent { kind, subject }))
    }
}

/// What an event is about, and the address of that object.
///
/// # Safety
/// The event has not been acknowledged, which keeps the object from being destroyed.
unsafe fn subject(event: &sys::ibv_async_event) -> (Subject, usize) {
    use DeviceEventKind as Kind;
    let element = &event.element;
    // SAFETY: each arm reads the member that ibv_get_async_event(3) gives for its events.
    unsafe {
        match Kind(event.event_type) {
            Kind::CQ_ERROR => (Subject::Cq(CqId(element.cq.addr())), element.cq.addr()),
            Kind::SRQ_ERROR | Kind::SRQ_LIMIT_REACHED => (Subject::Srq(SrqId(element.srq.addr())), element.srq.addr()),
            Kind(sys::IBV_EVENT_QP_FATAL..=sys::IBV_EVENT_PATH_MIG_ERR) | Kind::LAST_REQUEST_REACHED => {
                (Subject::Qp((*element.qp).qp_num), element.qp.addr())
            }
            Kind(sys::IBV_EVENT_PORT_ACTIVE..=sys::IBV_EVENT_SM_CHANGE)
            | Kind::CLIENT_REREGISTER
            | Kind::GID_CHANGED => (Subject::Port(element.port_num as u8), 0),
            _ => (Subject::Device, 0),
        }
    }
}

impl AsFd for DeviceEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

debug_as!([] DeviceEvents, "DeviceEvents", |this| device: this.context.name());
