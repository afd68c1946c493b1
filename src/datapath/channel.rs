//! Completion channels: sleeping until a completion queue has something.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::Duration;

use super::handle::ChannelHandle;
use crate::device::{Context, CqId};
use crate::error::Result;
use crate::sys;
use crate::util::fd::{Notifier, set_nonblocking};
use crate::util::wait::{self, Deadline};
use crate::util::{debug_as, lock};

/// Lets one thread sleep on several completion queues. Clones share it.
///
/// Each [`Cq`](crate::Cq) has a channel of its own, unless you give it one with
/// [`CqBuilder::channel`](crate::CqBuilder::channel). To use a shared channel:
///
/// 1. [`arm`](crate::Cq::arm) each queue, and poll it until it is empty.
/// 2. Call [`wait`](Self::wait), which names a queue.
/// 3. Arm that queue again, poll it until it is empty, and go back to step 2.
///
/// The channel's file descriptor is readable while `wait` would name a queue.
#[derive(Clone)]
#[doc(alias("ibv_comp_channel", "ibv_destroy_comp_channel"))]
pub struct CompletionChannel(Arc<Inner>);

struct Inner {
    wakeup: Wakeup,
    /// The queues that the crate itself has completions for.
    woken: Mutex<VecDeque<CqId>>,
    handle: Arc<ChannelHandle>,
}

/// How the crate wakes whoever sleeps on the channel.
enum Wakeup {
    Notifier(Notifier),
    /// The sleeper watches the kernel's descriptor and one of its own, which saves two.
    Waker(Waker),
}

impl Context {
    /// Creates a completion channel, which takes three file descriptors.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if the process has too few descriptors left.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        CompletionChannel::new(self.create_channel_handle()?, None)
    }

    /// A channel that has only the kernel's descriptor, and calls `waker` for the events that the crate makes.
    pub(crate) fn create_channel_with(&self, waker: Waker) -> Result<CompletionChannel> {
        CompletionChannel::new(self.create_channel_handle()?, Some(waker))
    }

    fn create_channel_handle(&self) -> Result<ChannelHandle> {
        ChannelHandle::create(self)
            .map_err(|errno| self.failed(errno, "ibv_create_comp_channel", "create a completion channel"))
    }
}

impl CompletionChannel {
    pub(crate) fn new(handle: ChannelHandle, waker: Option<Waker>) -> Result<Self> {
        let wakeup = match waker {
            Some(waker) => set_nonblocking(handle.fd()).map(|()| Wakeup::Waker(waker))?,
            None => Wakeup::Notifier(Notifier::beside(handle.fd())?),
        };
        Ok(Self(Arc::new(Inner { wakeup, woken: Mutex::default(), handle: Arc::new(handle) })))
    }

    pub(crate) fn handle(&self) -> Arc<ChannelHandle> {
        self.0.handle.clone()
    }

    /// Waits for an event, and returns the queue to poll. That queue is no longer armed, and may turn out to be empty.
    ///
    /// It returns `None` once `timeout` has passed. A timeout of `Duration::ZERO` does not wait, and one of `None`
    /// waits forever.
    ///
    /// # Errors
    /// [`DeviceFailed`](crate::ErrorKind::DeviceFailed) once the device is gone.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<CqId>> {
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || self.next())
    }

    fn next_woken(&self) -> Option<CqId> {
        let mut woken = lock(&self.0.woken);
        let cq = woken.pop_front()?;
        if let (true, Wakeup::Notifier(notifier)) = (woken.is_empty(), &self.0.wakeup) {
            notifier.clear();
        }
        Some(cq)
    }

    pub(crate) fn next(&self) -> Result<Option<CqId>> {
        self.0.handle.refuse_forked("wait on a completion channel")?;
        match self.next_woken().map_or_else(|| self.0.handle.next_event(), Ok) {
            Ok(cq) => Ok(Some(cq)),
            Err(libc::EAGAIN | libc::EINTR) => Ok(None),
            Err(errno) => {
                // The queue pairs of a removed device wake their queues for the buffers that they still hold.
                self.context().notice_removal();
                let error = || self.context().failed(errno, "ibv_get_cq_event", "wait for a completion");
                self.next_woken().map(Some).ok_or_else(error)
            }
        }
    }

    /// Sleeps until there may be an event. Returns false if the time passed first.
    pub(crate) fn sleep(&self, deadline: Deadline) -> Result<bool> {
        let kernel = self.0.handle.fd();
        let own = if let Wakeup::Notifier(notifier) = &self.0.wakeup { notifier.event_fd() } else { kernel };
        Ok(wait::readable([kernel, own], deadline)?.contains(&true))
    }

    /// Makes an event for `cq`.
    pub(super) fn wake(&self, cq: CqId) {
        let mut woken = lock(&self.0.woken);
        if !woken.contains(&cq) {
            woken.push_back(cq);
            match &self.0.wakeup {
                Wakeup::Notifier(notifier) => notifier.set(),
                Wakeup::Waker(waker) => waker.wake_by_ref(),
            }
        }
    }

    /// The device that the channel is on.
    pub fn context(&self) -> &Context {
        self.0.handle.context()
    }

    /// The C object, valid while `self` lives. Its descriptor is non-blocking.
    pub fn as_raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.handle.as_ptr()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.0.wakeup {
            Wakeup::Notifier(notifier) => notifier.as_fd(),
            Wakeup::Waker(_) => self.0.handle.fd(),
        }
    }
}

debug_as!([] CompletionChannel, "CompletionChannel", |this| device: this.context().name());
