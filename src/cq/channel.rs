//! Completion channels: sleeping until a completion queue has something.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::device::{Context, CqId};
use crate::error::Result;
use crate::sys;
use crate::util::wait::{self, Bell, Deadline};
use crate::util::{Object, Ownership, check, debug_as, lock};

/// Lets one thread sleep on several completion queues. A [`Cq`](crate::Cq) has one of its own unless it is given
/// this with [`CqBuilder::channel`](crate::CqBuilder::channel). Clones share it.
///
/// [`arm`](crate::Cq::arm) each queue and poll it until it is empty; then [`wait`](Self::wait), and do the same for
/// the queue that it names. The file descriptor is readable while `wait` would name one.
#[derive(Clone)]
#[doc(alias("ibv_comp_channel", "ibv_destroy_comp_channel"))]
pub struct CompletionChannel(Arc<Inner>);

struct Inner {
    bell: Bell,
    /// Queues that the crate itself has completions for.
    rung_for: Mutex<VecDeque<CqId>>,
    handle: Handle,
}

struct Handle {
    raw: Object<sys::ibv_comp_channel>,
    context: Context,
}

impl Handle {
    fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.get()).fd) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every queue on the channel holds it, so none is left.
        if !self.raw.destroy(|raw| unsafe { sys::ibv_destroy_comp_channel(raw) }) {
            std::mem::forget(self.context.clone());
        }
    }
}

impl Context {
    /// Makes a completion channel. It takes three file descriptors.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without them.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_channel(&self) -> Result<CompletionChannel> {
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_create_comp_channel(self.as_raw()) })
            .map_err(|errno| self.failed(errno, "ibv_create_comp_channel", "create a completion channel"))?;
        CompletionChannel::wrap(self, raw)
    }
}

impl CompletionChannel {
    fn wrap(context: &Context, raw: Object<sys::ibv_comp_channel>) -> Result<Self> {
        let handle = Handle { raw, context: context.clone() };
        Ok(Self(Arc::new(Inner { bell: Bell::beside(handle.fd())?, rung_for: Mutex::default(), handle })))
    }

    /// Wraps a channel that C code made, and makes its descriptor non-blocking.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without two free file descriptors.
    ///
    /// # Safety
    /// `raw` is a channel of `context`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(
        context: &Context,
        raw: NonNull<sys::ibv_comp_channel>,
        ownership: Ownership,
    ) -> Result<Self> {
        Self::wrap(context, Object::adopt(raw, ownership))
    }

    /// The next queue to poll, or `None` once `timeout` has passed. `Duration::ZERO` does not wait, and `None` waits
    /// forever. The queue may turn out to be empty, and is no longer armed.
    ///
    /// # Errors
    /// [`DeviceFailed`](crate::ErrorKind::DeviceFailed) once the device is gone.
    #[doc(alias("ibv_get_cq_event", "ibv_ack_cq_events"))]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<CqId>> {
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || self.next())
    }

    fn next_rung(&self) -> Option<CqId> {
        let mut rung_for = lock(&self.0.rung_for);
        let cq = rung_for.pop_front()?;
        if rung_for.is_empty() {
            self.0.bell.silence();
        }
        Some(cq)
    }

    pub(crate) fn next(&self) -> Result<Option<CqId>> {
        self.0.handle.raw.refuse_forked("wait on a completion channel")?;
        if let Some(cq) = self.next_rung() {
            return Ok(Some(cq));
        }
        let (mut cq, mut cq_context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive and both results are writable.
        match check(unsafe { sys::ibv_get_cq_event(self.as_raw(), &mut cq, &mut cq_context) }) {
            Ok(()) => {
                // SAFETY: a queue cannot be destroyed before its event is acknowledged.
                unsafe { sys::ibv_ack_cq_events(cq, 1) };
                Ok(Some(CqId(cq.addr())))
            }
            Err(libc::EAGAIN | libc::EINTR) => Ok(None),
            Err(errno) => {
                // The queue pairs of a removed device ring for the buffers that they still hold.
                self.context().notice_removal();
                let error = || self.context().failed(errno, "ibv_get_cq_event", "wait for a completion");
                self.next_rung().map(Some).ok_or_else(error)
            }
        }
    }

    /// Takes a queue that the kernel has destroyed with its device off the channel's count. libibverbs does so only
    /// after an `ibv_destroy_cq` that succeeds, and would refuse to close the channel.
    pub(crate) fn release_removed_queue(&self) {
        // SAFETY: the channel and its context are alive, and that is the lock under which libibverbs counts.
        unsafe {
            let mutex = &raw mut (*self.context().as_raw()).mutex;
            libc::pthread_mutex_lock(mutex);
            (*self.as_raw()).refcnt -= 1;
            libc::pthread_mutex_unlock(mutex);
        }
    }

    /// Sleeps until there may be an event. Returns false if the time passed first.
    pub(crate) fn sleep(&self, deadline: Deadline) -> Result<bool> {
        Ok(wait::readable([self.0.handle.fd(), self.0.bell.rung()], deadline)?.contains(&true))
    }

    /// Makes an event for `cq`.
    pub(crate) fn ring(&self, cq: CqId) {
        let mut rung_for = lock(&self.0.rung_for);
        if !rung_for.contains(&cq) {
            rung_for.push_back(cq);
            self.0.bell.ring();
        }
    }

    /// The device that the channel is on.
    pub fn context(&self) -> &Context {
        &self.0.handle.context
    }

    /// The C object, valid while `self` lives. Its descriptor is non-blocking.
    pub fn as_raw(&self) -> *mut sys::ibv_comp_channel {
        self.0.handle.raw.get()
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.bell.as_fd()
    }
}

debug_as!([] CompletionChannel, "CompletionChannel", |this| device: this.context().name());
