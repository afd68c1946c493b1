//! Completion queues.

use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use crate::completion::{Completion, Fields};
use crate::datapath::{CqReader, CqShared};
use crate::device::{Context, CqId, Features};
use crate::error::{ErrorKind, Result, error};
use crate::ledger::Completions;
use crate::memory::Buf;
use crate::sys;
use crate::util::debug_as;
use crate::util::wait::Deadline;

/// A completion queue; from [`Context::cq`]. Any number of queue pairs can report to one.
///
/// `F` is the [`Fields`] that an [extended](crate::CqBuilder::build_extended) queue adds to each completion.
///
/// You may drop the queue before its queue pairs. Their buffers are then freed with them, and the receives that they
/// took from an [`Srq`](crate::Srq) are posted to it again.
#[doc(alias("ibv_cq", "ibv_cq_ex", "ibv_destroy_cq"))]
#[doc(alias = "ibv_cq_ex_to_cq")]
pub struct Cq<F: Fields = ()> {
    reader: CqReader,
    own_channel: bool,
    /// An event will come, or has come and is unread, for the next entry.
    armed: bool,
    fields: PhantomData<F>,
}

impl<F: Fields> Cq<F> {
    pub(crate) fn new(shared: Arc<CqShared>, own_channel: bool) -> Self {
        Self { reader: CqReader::new(shared), own_channel, armed: false, fields: PhantomData }
    }

    pub(crate) fn shared(&self) -> &Arc<CqShared> {
        self.reader.shared()
    }

    /// Takes a batch of the completions that are ready, without waiting. An empty batch means that there are none.
    ///
    /// After you drop a queue pair, poll until a batch yields nothing to get all its buffers back.
    ///
    /// # Errors
    /// A failed work request is not an error of this call, but a completion. The errors are:
    ///
    /// - [`CqOverrun`](crate::ErrorKind::CqOverrun) if an overcommitted queue has overflowed. The completions that it
    ///   still holds come first.
    /// - [`DeviceFailed`](crate::ErrorKind::DeviceFailed) if the provider cannot read the queue.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) in a forked child.
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll", "ibv_next_poll", "ibv_end_poll"))]
    pub fn poll(&mut self) -> Result<Completions<'_, F>> {
        let any = self.reader.refill()?;
        Ok(self.reader.completions(any))
    }

    /// Takes the next completion if it is a SEND's arrival in a receive of one buffer, and returns only that buffer.
    /// Any other completion, and any error, is left for [`poll`](Self::poll).
    #[inline(always)]
    pub(crate) fn poll_message(&mut self) -> Option<Buf> {
        self.reader.poll_message()
    }

    /// Like [`poll`](Self::poll), but sleeps until there is a completion. The batch is empty once `timeout` has passed;
    /// `None` waits forever. Signals do not interrupt it.
    ///
    /// An empty batch also means that the queue is armed: its [file descriptor](Self::fd) becomes readable with the
    /// next completion. So an event loop calls `wait(Duration::ZERO)` until that happens, and then sleeps.
    ///
    /// On InfiniBand and RoCE, a peer's death causes no completion while you have only receives posted. The
    /// connection's [`CmId`](crate::CmId) gets an event instead, and reading that event flushes the receives. On siw,
    /// the same holds for every request that you post after the peer has gone.
    ///
    /// # Errors
    /// As [`poll`](Self::poll); [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the queue has a channel of its
    /// own.
    #[doc(alias("rdma_get_send_comp", "rdma_get_recv_comp"))]
    pub fn wait(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completions<'_, F>> {
        // A device's removal may have brought buffers back, which come before the error.
        self.sleep_until_refilled(timeout.into()).or_else(|error| match error.kind() {
            ErrorKind::DeviceFailed if self.reader.refill()? => Ok(()),
            _ => Err(error),
        })?;
        Ok(self.reader.completions(true))
    }

    /// Sleeps until there is a completion, and takes just that one. The request may have failed, so check its
    /// [`status`](Completion::status).
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut) once `timeout` has passed; otherwise as [`wait`](Self::wait).
    pub fn wait_one(&mut self, timeout: impl Into<Option<Duration>>) -> Result<Completion<F>> {
        let timeout = timeout.into();
        self.wait(timeout)?.next().ok_or_else(|| {
            error!(
                TimedOut,
                "no completion came in {:?} (an unsignalled request has none, and a receive waits for the peer)",
                timeout.unwrap_or_default()
            )
        })
    }

    fn sleep_until_refilled(&mut self, timeout: Option<Duration>) -> Result<()> {
        if self.shared().channel.is_some() && !self.own_channel {
            return Err(error!(
                InvalidInput,
                "cannot wait on one completion queue of a shared channel, as that would take the others' events: use \
                 Cq::arm and CompletionChannel::wait"
            ));
        }
        let (mut deadline, mut expired) = (None, false);
        loop {
            if self.reader.refill()? {
                if self.reader.has_completion() {
                    return Ok(());
                }
                continue;
            }
            if !self.armed {
                // An entry that came before this raises no event, so poll once more.
                self.arm()?;
                continue;
            }
            let Some(channel) = self.reader.shared().channel.as_ref().filter(|_| !expired) else { return Ok(()) };
            if timeout == Some(Duration::ZERO) {
                while channel.next()?.is_some() {
                    self.armed = false;
                }
                expired = true;
            } else if channel.sleep(*deadline.get_or_insert_with(|| Deadline::after(timeout)))? {
                self.armed &= channel.next()?.is_none();
            } else {
                expired = true;
            }
        }
    }

    /// Asks for one event on the queue's channel, at the next completion. Completions that are already in the queue
    /// raise no event, so poll until it is empty afterwards. [`wait`](Self::wait) does all this by itself.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the queue has no channel.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.shared().arm(false).map(|()| self.armed = true)
    }

    /// Like [`arm`](Self::arm), but only for a message that its sender marked as solicited. On rxe a flush
    /// raises no such event. siw cannot tell solicited messages apart, so on siw every completion raises one.
    ///
    /// # Errors
    /// As [`arm`](Self::arm).
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.shared().arm(true).map(|()| self.armed = false)
    }

    /// The descriptor of the queue's channel, for epoll and the like; see [`wait`](Self::wait).
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.shared().channel.as_ref().map(AsFd::as_fd)
    }

    /// Changes the depth. The completions in the queue stay.
    ///
    /// # Errors
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall) below what its queue pairs need;
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on some devices, such as siw, and with
    /// [`CqBuilder::direct`](crate::CqBuilder::direct).
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&mut self, depth: u32) -> Result<()> {
        let context = self.context();
        context.within("a completion queue's depth", depth, 1, context.capabilities().max_cq_depth)?;
        self.reader.resize(depth)
    }

    /// Holds each event back until `count` completions have come or `period` has passed. Run on the mlx5 provider over
    /// a model, and not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::CQ_MODERATION`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) past 65,535 microseconds or the device's limits.
    #[doc(alias = "ibv_modify_cq")]
    pub fn moderate(&mut self, count: u16, period: Duration) -> Result<()> {
        let context = self.context();
        context.require(Features::CQ_MODERATION, "completion moderation")?;
        let cq_period = u16::try_from(period.as_micros())
            .map_err(|_| error!(InvalidInput, "a moderation period cannot be {period:?}: the most is 65.535ms"))?;
        self.shared().handle.moderate(count, cq_period).map_err(|errno| {
            context.failed(errno, "ibv_modify_cq", format_args!("moderate to {count} completions or {period:?}"))
        })
    }

    /// Whether the queue is on the [direct path](crate::CqBuilder::direct). It is not unless you asked for that, the
    /// device has that path, and the processor is x86-64 or aarch64.
    pub fn is_direct(&self) -> bool {
        self.shared().handle.is_direct()
    }

    /// The number of entries, which the depths of its queue pairs may add up to.
    pub fn depth(&self) -> u32 {
        self.shared().capacity.depth()
    }

    /// The identifier by which channels and device events name this queue.
    pub fn id(&self) -> CqId {
        self.shared().handle.id()
    }

    /// The device that the queue is on.
    pub fn context(&self) -> &Context {
        self.shared().context()
    }

    /// The C object, valid while `self` lives. C code must neither poll it nor make queue pairs report to it: use a
    /// [`RawCq`](crate::RawCq) for that.
    ///
    /// On the [direct path](Self::is_direct) the provider's record of the queue is stale. So C code must not arm or
    /// resize it either, and must acknowledge each of its events before you arm it again.
    #[doc(alias = "ibv_cq_ex_to_cq")]
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.shared().handle.raw.get()
    }
}

debug_as!([F: Fields] Cq<F>, "Cq", |this| device: this.context().name(), depth: this.depth());
