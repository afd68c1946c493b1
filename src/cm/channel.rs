//! Event channels, which hold the states of their identifiers.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use super::failure::unavailable;
use super::handle::ChannelHandle;
use super::state::State;
use crate::device::{device_nodes, refuse_efa_alone, spare_descriptors};
use crate::error::Result;
use crate::sys;
use crate::util::fd::set_nonblocking;
use crate::util::{debug_as, lock};

/// The states of a channel's identifiers, by the address of the C object.
pub(super) type States = HashMap<usize, State>;

/// A queue of connection events for any number of [`CmId`](crate::CmId)s.
///
/// Read events with [`wait`](Self::wait). The channel's file descriptor is readable while an event is waiting, so it
/// fits into a `poll` or `epoll` loop. Clones refer to the same channel.
#[derive(Clone)]
#[doc(alias("rdma_event_channel", "rdma_destroy_event_channel"))]
pub struct EventChannel(Arc<Inner>);

struct Inner {
    /// Locked for the whole of a step or an event, so that they take effect one at a time and in order.
    states: Mutex<States>,
    handle: Arc<ChannelHandle>,
}

impl EventChannel {
    /// Creates a channel, which takes one file descriptor.
    ///
    /// # Errors
    /// As [`Device::list`](crate::Device::list). The same kinds are returned if the kernel lacks rdma_cm, or if this
    /// process cannot open its device node. [`NoDevice`](crate::ErrorKind::NoDevice) if every device is an EFA.
    #[doc(alias = "rdma_create_event_channel")]
    pub fn new() -> Result<Self> {
        // The first call loads the providers, and one that cannot be read then is never tried again.
        static CHECKED: Once = Once::new();
        if !CHECKED.is_completed() {
            spare_descriptors(device_nodes(), "use rdma_cm")?;
            refuse_efa_alone()?;
            CHECKED.call_once(|| ());
        }
        Self::wrap(ChannelHandle::create().map_err(|errno| unavailable(errno, "rdma_create_event_channel"))?)
    }

    pub(crate) fn wrap(handle: ChannelHandle) -> Result<Self> {
        set_nonblocking(handle.as_fd())?;
        Ok(Self(Arc::new(Inner { states: Mutex::default(), handle: Arc::new(handle) })))
    }

    pub(crate) fn handle(&self) -> &Arc<ChannelHandle> {
        &self.0.handle
    }

    pub(super) fn states(&self) -> MutexGuard<'_, States> {
        lock(&self.0.states)
    }

    /// The C object, valid while `self` lives. Its file descriptor is non-blocking.
    pub fn as_raw(&self) -> *mut sys::rdma_event_channel {
        self.0.handle.as_ptr()
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.handle.as_fd()
    }
}

debug_as!([] EventChannel, "EventChannel", |this| fd: this.as_fd());
