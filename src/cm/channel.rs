//! Event channels, which also hold the state of their identifiers.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard, Once};
use std::time::Duration;

use super::event::{self, CmEvent, CmKey};
use super::multicast::Group;
use crate::device::{Context, Device, device_nodes, no_rdma_cm, spare_descriptors};
use crate::error::{Error, Result};
use crate::qp::WeakQp;
use crate::sys;
use crate::util::wait::{self, Deadline};
use crate::util::{Object, Ownership, check, debug_as, errno, lock};

/// How far an identifier has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Idle,
    Listening,
    Resolving,
    Resolved,
    Connecting,
    Requested,
    Accepting,
    Connected,
    Ended,
}

/// What the crate knows of one identifier.
#[derive(Default)]
pub(super) struct Entry {
    pub(super) key: CmKey,
    pub(super) stage: Stage,
    pub(super) context: Option<Context>,
    /// The address being resolved, for error messages.
    pub(super) target: Option<SocketAddr>,
    /// How long resolving the route may take, once the address is resolved.
    pub(super) route_timeout: i32,
    /// The type of service, if the program has set one.
    pub(super) tos: Option<u8>,
    /// The kernel has refused a path with a lower MTU.
    pub(super) mtu_is_fixed: bool,
    pub(super) qp: Option<WeakQp>,
    /// The most READs that a requesting peer takes from this side, and wants to make.
    pub(super) read_depths: (u8, u8),
    pub(super) groups: Vec<Group>,
    /// The ECE options that this side has named.
    pub(super) ece: Option<crate::Ece>,
    pub(super) overdue: Option<super::dial::Overdue>,
}

/// By the address of the C identifier.
pub(super) type Entries = HashMap<usize, Entry>;

/// Delivers the events of any number of [`CmId`](crate::CmId)s. Its file descriptor is readable while one is waiting.
/// Clones share it.
#[derive(Clone)]
#[doc(alias("rdma_event_channel", "rdma_destroy_event_channel"))]
pub struct EventChannel(Arc<Inner>);

struct Inner {
    raw: Object<sys::rdma_event_channel>,
    /// librdmacm changes an identifier as it reads an event for it, so this is held around every call on one.
    entries: Mutex<Entries>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.raw.destroy(|raw| {
            // SAFETY: every identifier holds its channel, so none is left.
            unsafe { sys::rdma_destroy_event_channel(raw) };
            0
        });
    }
}

/// The error for a first call into librdmacm that failed.
#[cold]
pub(super) fn unavailable(errno: i32, call: &str) -> Error {
    let plain = Error::os(errno, call, "use rdma_cm");
    if matches!(errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM) {
        return plain;
    }
    Device::list().err().or_else(|| no_rdma_cm(errno)).unwrap_or(plain)
}

impl EventChannel {
    /// Makes a channel.
    ///
    /// # Errors
    /// As [`Device::list`], and likewise if the kernel lacks rdma_cm or this process cannot open its node.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn new() -> Result<Self> {
        // The first call loads the providers, and one that cannot be read then is never tried again.
        static CHECKED: Once = Once::new();
        if !CHECKED.is_completed() {
            spare_descriptors(device_nodes(), "use rdma_cm")?;
            CHECKED.call_once(|| ());
        }
        // SAFETY: the call has no requirements.
        let raw = Object::created(unsafe { sys::rdma_create_event_channel() });
        Self::wrap(raw.map_err(|errno| unavailable(errno, "rdma_create_event_channel"))?)
    }

    fn wrap(raw: Object<sys::rdma_event_channel>) -> Result<Self> {
        let channel = Self(Arc::new(Inner { raw, entries: Mutex::default() }));
        wait::set_nonblocking(channel.as_fd()).map(|()| channel)
    }

    /// Wraps a channel that C code made, and makes its descriptor non-blocking.
    ///
    /// # Errors
    /// If that fails.
    ///
    /// # Safety
    /// `raw` is a channel that stays alive as [`Ownership`] says. From now on only this crate reads it, and events of
    /// identifiers that are not wrapped are discarded.
    pub unsafe fn from_raw(raw: NonNull<sys::rdma_event_channel>, ownership: Ownership) -> Result<Self> {
        Self::wrap(Object::adopt(raw, ownership))
    }

    /// The next event, or `None` once `timeout` has passed. `Duration::ZERO` does not wait, and `None` waits forever.
    ///
    /// Reading an event also acts on it: it moves the connection's queue pair on, or fails it.
    ///
    /// # Errors
    /// Only if the channel itself fails. A failed connection is an event.
    #[doc(alias("rdma_get_cm_event", "rdma_ack_cm_event"))]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<CmEvent>> {
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || self.next())
    }

    fn next(&self) -> Result<Option<CmEvent>> {
        let mut entries = self.entries();
        loop {
            let mut raw = null_mut();
            // SAFETY: the pointer is to this thread's `errno`.
            unsafe { *libc::__errno_location() = 0 };
            // SAFETY: the channel is alive, and the lock keeps other users from its identifiers.
            match check(unsafe { sys::rdma_get_cm_event(self.as_raw(), &mut raw) }) {
                Ok(()) => {}
                Err(libc::EAGAIN) => return Ok(None),
                Err(libc::EINTR) => continue,
                Err(errno) => return Err(Error::os(errno, "rdma_get_cm_event", "read a connection event")),
            }
            // SAFETY: the event is copied before it is acknowledged, once. The lock keeps its identifier alive.
            let event = unsafe {
                let copy = event::Copied::of(&*raw, errno());
                sys::rdma_ack_cm_event(raw);
                copy.act(self, &mut entries)
            };
            if event.is_some() {
                return Ok(event);
            }
        }
    }

    pub(super) fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(&self.0.entries)
    }

    /// The C object, valid while `self` lives. Its descriptor is non-blocking.
    pub fn as_raw(&self) -> *mut sys::rdma_event_channel {
        self.0.raw.get()
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_raw()).fd) }
    }
}

debug_as!([] EventChannel, "EventChannel", |this| fd: this.as_fd());
