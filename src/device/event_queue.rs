//! Reading a context's asynchronous events, for the user and for the crate itself.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::dispatcher::{Dispatcher, Failures};
use super::event::{DeviceEvent, DeviceEventKind};
use crate::error::Result;
use crate::util::fd::Notifier;
use crate::util::wait::{self, Deadline};
use crate::util::{debug_as, trace};

/// A reader of a device's asynchronous events; from [`Context::events`].
///
/// Its file descriptor is readable while an event is waiting, so it can join an event loop.
#[derive(Clone)]
pub struct DeviceEvents {
    context: Context,
    notifier: Arc<Notifier>,
}

impl DeviceEvents {
    /// Returns the next event, or `None` once `timeout` has passed. A timeout of `Duration::ZERO` does not wait, and a
    /// timeout of `None` waits forever.
    ///
    /// # Errors
    /// [`DeviceFailed`](crate::ErrorKind::DeviceFailed) once the device has been removed.
    #[doc(alias = "ibv_get_async_event")]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<DeviceEvent>> {
        self.context.object().refuse_forked("read a device's events")?;
        let dispatcher = self.context.dispatcher();
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || match dispatcher.pop_backlog() {
            None => self.context.read_event(false, Dispatcher::notify),
            event => {
                dispatcher.notify(Failures::new());
                Ok(event)
            }
        })
    }
}

impl AsFd for DeviceEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}

debug_as!([] DeviceEvents, "DeviceEvents", |this| device: this.context.name());

/// [`Dispatcher::notify`], or [`Dispatcher::defer`] for a thread that may hold a lock.
type Deliver = fn(&Dispatcher, Failures);

impl Context {
    /// Returns a reader of the device's asynchronous events, such as a port going down or a queue pair failing.
    ///
    /// All readers of one `Context` share one queue, so each event goes to one of them. Reading events also tells the
    /// crate of failures that no completion reports, and a failed queue pair then hands its buffers back.
    ///
    /// The crate reads events for itself when it resets a queue pair, drops one that has an [`Srq`](crate::Srq), or
    /// looks for the cause of a failure. It keeps the latest 1,024 of those for your reader. Both that and this call
    /// make the context's `async_fd` non-blocking.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without two free file descriptors.
    pub fn events(&self) -> Result<DeviceEvents> {
        self.object().refuse_forked("read a device's events")?;
        Ok(DeviceEvents { context: self.clone(), notifier: self.dispatcher().notifier(self.handle().async_fd())? })
    }

    /// Acts on all waiting events, and keeps them for the user. No lock may be held.
    pub(crate) fn read_events(&self) {
        self.drain_events(Dispatcher::notify);
    }

    /// Reads events until `done` holds or the device has failed. Returns false if `limit` has passed first.
    pub(crate) fn read_events_until(&self, limit: Duration, done: impl Fn() -> bool) -> bool {
        self.await_events(limit, Dispatcher::notify, done)
    }

    /// Whether the device reports its failure within `limit`. Locks may be held, as the watchers are notified later.
    pub(super) fn fails_within(&self, limit: Duration) -> bool {
        self.dispatcher().has_failed() || self.await_events(limit, Dispatcher::defer, || false)
    }

    fn await_events(&self, limit: Duration, deliver: Deliver, done: impl Fn() -> bool) -> bool {
        // Another thread may take the event, and would not wake this one.
        const RECHECK: Duration = Duration::from_millis(1);
        let deadline = Deadline::after(Some(limit));
        loop {
            let is_late = deadline.has_passed();
            self.drain_events(deliver);
            if done() || self.dispatcher().has_failed() {
                return true;
            }
            if is_late || wait::readable([self.handle().async_fd()], Deadline::after(Some(RECHECK))).is_err() {
                return false;
            }
        }
    }

    /// Moves all waiting events to the backlog.
    fn drain_events(&self, deliver: Deliver) {
        if self.object().is_forked() || self.dispatcher().make_nonblocking(self.handle().async_fd()).is_err() {
            return;
        }
        // An error means that the device has failed, which has been delivered.
        while let Ok(Some(_)) = self.read_event(true, deliver) {}
    }

    /// Reads one event from the kernel, and delivers the failures that it reports.
    fn read_event(&self, into_backlog: bool, deliver: Deliver) -> Result<Option<DeviceEvent>> {
        let dispatcher = self.dispatcher();
        deliver(dispatcher, Failures::new());
        let read = self.handle().next_event(|event, address| {
            let failures = dispatcher.record(event.kind, address);
            if into_backlog {
                dispatcher.push_backlog(event, address);
            }
            (event, failures)
        });
        match read {
            Ok((event, failures)) => {
                trace!(debug, device = self.name(), kind = ?event.kind, subject = ?event.subject, "device event");
                if !failures.is_empty() || event.kind == DeviceEventKind::DEVICE_FATAL {
                    trace!(warn, device = self.name(), kind = ?event.kind, subject = ?event.subject, "failure event");
                }
                // After the acknowledgement, because this may drop the last reference to a queue and so destroy it.
                deliver(dispatcher, failures);
                Ok(Some(event))
            }
            Err(libc::EAGAIN | libc::EINTR) => Ok(None),
            Err(errno) => {
                // The kernel has closed the queue of a removed device, whose last event somebody else has read.
                if errno == libc::EIO && !dispatcher.has_failed() {
                    trace!(warn, device = self.name(), "device removed");
                    deliver(dispatcher, dispatcher.record(DeviceEventKind::DEVICE_FATAL, 0));
                }
                Err(self.failed(errno, "ibv_get_async_event", "read an event"))
            }
        }
    }
}
