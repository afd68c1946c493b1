//! What a device reports outside of completions.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::dispatcher::{Hub, Untold};
use crate::error::Result;
use crate::sys;
use crate::util::wait::{self, Bell, Deadline};
use crate::util::{c_enum, check, debug_as, string};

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

/// [`Hub::tell`] or [`Hub::put_off`].
type PassOn = fn(&Hub, Untold);

impl Context {
    /// The device's events. All handles from one `Context` read the same queue, so each event goes to one of them.
    ///
    /// Reading them also tells the crate of failures that no completion reports: the queue pair's buffers then come
    /// back.
    ///
    /// The crate reads them by itself when it resets a queue pair, drops one that has an [`Srq`](crate::Srq), or looks
    /// for the cause of a failure, and keeps them for this handle. Either makes the context's `async_fd` non-blocking.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without two free file descriptors.
    pub fn events(&self) -> Result<DeviceEvents> {
        self.object().refuse_forked("read a device's events")?;
        Ok(DeviceEvents { context: self.clone(), bell: self.hub().bell(self.async_fd())? })
    }

    fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the context.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).async_fd) }
    }

    /// Acts on all waiting events, and keeps them for the program. No lock may be held.
    pub(crate) fn read_events(&self) {
        self.read_events_for(Hub::tell);
    }

    /// Keeps all waiting events for the program, and gives their watchers to `pass_on`.
    fn read_events_for(&self, pass_on: PassOn) {
        if self.object().is_forked() || self.hub().prepare(self.async_fd()).is_err() {
            return;
        }
        // An error means that the device has failed, which has been passed on.
        while let Ok(Some(_)) = self.fetch_event(true, pass_on) {}
    }

    /// Reads events until `done` holds or the device has failed. Returns false if `limit` has passed first.
    pub(crate) fn read_events_until(&self, limit: Duration, done: impl Fn() -> bool) -> bool {
        self.await_events(limit, Hub::tell, done)
    }

    /// Whether the device reports its failure within `limit`. Locks may be held, as the watchers are told later.
    pub(super) fn fails_within(&self, limit: Duration) -> bool {
        self.hub().has_failed() || self.await_events(limit, Hub::put_off, || false)
    }

    fn await_events(&self, limit: Duration, pass_on: PassOn, done: impl Fn() -> bool) -> bool {
        // Another thread may take the event, and would wake nobody.
        const NAP: Duration = Duration::from_millis(1);
        let deadline = Deadline::after(Some(limit));
        loop {
            let is_late = deadline.has_passed();
            self.read_events_for(pass_on);
            if done() || self.hub().has_failed() {
                return true;
            }
            if is_late || wait::readable([self.async_fd()], Deadline::after(Some(NAP))).is_err() {
                return false;
            }
        }
    }

    /// Reads one event from the kernel, and gives its watchers to `pass_on`. If `keep`, the program gets it later.
    fn fetch_event(&self, keep: bool, pass_on: PassOn) -> Result<Option<DeviceEvent>> {
        let (hub, mut raw) = (self.hub(), sys::ibv_async_event::default());
        pass_on(hub, Untold::new());
        // SAFETY: the context is open and `raw` is writable.
        match check(unsafe { sys::ibv_get_async_event(self.as_raw(), &mut raw) }) {
            Ok(()) => {}
            Err(libc::EAGAIN | libc::EINTR) => return Ok(None),
            Err(errno) => {
                // The kernel has closed the queue of a removed device, whose last event somebody else has read.
                if errno == libc::EIO && !hub.has_failed() {
                    pass_on(hub, hub.note(DeviceEventKind::DEVICE_FATAL, 0));
                }
                return Err(self.failed(errno, "ibv_get_async_event", "read an event"));
            }
        }
        let kind = DeviceEventKind(raw.event_type);
        // SAFETY: the event is not acknowledged yet.
        let (subject, address) = unsafe { subject(&raw) };
        let (event, watchers) = (DeviceEvent { kind, subject }, hub.note(kind, address));
        if keep {
            hub.keep(event, address);
        }
        // SAFETY: acknowledged once, and not used afterwards.
        unsafe { sys::ibv_ack_async_event(&mut raw) };
        // Only now: dropping the last reference to a watcher destroys it, which waits for the acknowledgement.
        pass_on(hub, watchers);
        Ok(Some(event))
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
        self.context.object().refuse_forked("read a device's events")?;
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || match self.context.hub().take_kept() {
            None => self.context.fetch_event(false, Hub::tell),
            kept => {
                self.context.hub().tell(Untold::new());
                Ok(kept)
            }
        })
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
