//! Making completion queues.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::budget::Budget;
use super::channel::CompletionChannel;
use super::queue::{Cq, Mode};
use super::shared::CqShared;
use crate::completion::{Fields, fields};
use crate::device::{Context, Features};
use crate::error::Result;
use crate::raw::RawCq;
use crate::sys;
use crate::util::{Object, Ownership};

#[derive(Clone, Debug)]
enum Channel {
    Own,
    Shared(CompletionChannel),
    None,
}

/// The settings of a completion queue; from [`Context::cq`].
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "ibv_cq_init_attr_ex")]
pub struct CqBuilder {
    context: Context,
    depth: u32,
    channel: Channel,
    vector: u32,
    overcommit: bool,
}

impl Context {
    /// Starts a completion queue of `depth` entries. It needs one for every request that the send and receive queues
    /// reporting to it can hold: 32 for a queue pair with the default depths.
    pub fn cq(&self, depth: u32) -> CqBuilder {
        CqBuilder { context: self.clone(), depth, channel: Channel::Own, vector: 0, overcommit: false }
    }
}

impl CqBuilder {
    /// Sends the queue's events to a channel that others share, rather than to one of its own.
    pub fn channel(mut self, channel: &CompletionChannel) -> Self {
        self.channel = Channel::Shared(channel.clone());
        self
    }

    /// Makes a queue that can only be polled, and saves a channel's three file descriptors.
    pub fn no_channel(mut self) -> Self {
        self.channel = Channel::None;
        self
    }

    /// Chooses the interrupt vector, below [`completion_vectors`](crate::Capabilities::completion_vectors).
    pub fn vector(mut self, vector: u32) -> Self {
        self.vector = vector;
        self
    }

    /// Admits queue pairs that are deeper than the queue, for many connections of which few are busy at once.
    ///
    /// Polling costs more, and an overflow fails the queue: no buffer is freed early, but those whose completion was
    /// lost come back only when their queue pair is dropped.
    ///
    /// A queue pair whose flushes might overflow the queue is dropped without being stopped first. A message that
    /// arrives just then can be lost, and a shared receive that it was filling stays until its `Srq` is closed.
    pub fn overcommit(mut self) -> Self {
        self.overcommit = true;
        self
    }

    /// Creates the queue.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a depth or vector that the device does not allow;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without memory or file descriptors.
    #[doc(alias = "ibv_create_cq")]
    pub fn build(&self) -> Result<Cq> {
        self.finish(None)
    }

    /// Creates a queue whose completions also have the [`Fields`] `F`, such as `Timestamp` or `(WallClock, Vlan)`.
    ///
    /// On mlx4 a timestamp takes the place of the LID and the service level in a datagram's [`Source`](crate::Source).
    ///
    /// # Errors
    /// As [`build`](Self::build); [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no extended queues
    /// or lacks a field.
    #[doc(alias = "ibv_create_cq_ex")]
    pub fn build_extended<F: Fields>(&self) -> Result<Cq<F>> {
        if F::FLAGS & (sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
            != 0
        {
            self.context.require(Features::TIMESTAMPS, "completion timestamps")?;
        }
        self.finish(Some(fields::flags::<F>(&self.context)))
    }

    /// Creates a queue for [`RawQp`](crate::RawQp)s.
    ///
    /// # Errors
    /// As [`build`](Self::build).
    #[doc(alias = "ibv_create_cq")]
    pub fn build_raw(&self) -> Result<RawCq> {
        self.create(None).map(RawCq::new)
    }

    /// `extended` has the flags of an extended queue.
    fn finish<F: Fields>(&self, extended: Option<u32>) -> Result<Cq<F>> {
        let shared = self.create(extended.map(|flags| (flags, std::any::type_name::<F>())))?;
        let own_channel = matches!(self.channel, Channel::Own);
        Ok(Cq::new(shared, Mode { extended, own_channel, overcommit: self.overcommit }))
    }

    /// `extended` has the flags of an extended queue, and the name of its fields.
    fn create(&self, extended: Option<(u32, &str)>) -> Result<Arc<CqShared>> {
        let Self { ref context, depth, vector, .. } = *self;
        let limits = context.capabilities();
        context.within("a completion queue's depth", depth, 1, limits.max_cq_depth)?;
        context.within("CqBuilder::vector", vector, 0, limits.completion_vectors.saturating_sub(1))?;
        let channel = match &self.channel {
            Channel::Own => Some(context.create_channel()?),
            Channel::Shared(channel) => {
                Some(context.same_as(channel.context(), "the completion channel").map(|()| channel.clone())?)
            }
            Channel::None => None,
        };
        let raw_channel = channel.as_ref().map_or(null_mut(), CompletionChannel::as_raw);
        let raw = if let Some((flags, name)) = extended {
            let mut attr = sys::ibv_cq_init_attr_ex {
                cqe: depth,
                channel: raw_channel,
                comp_vector: vector,
                wc_flags: flags.into(),
                ..Default::default()
            };
            // SAFETY: the context and the channel are alive. An `ibv_cq_ex` begins with an `ibv_cq`.
            Object::created(unsafe { sys::ibv_create_cq_ex(context.as_raw(), &mut attr) }.cast()).map_err(|errno| {
                let name =
                    name.replace("rdma_verbs::completion::fields::", "").replace("rdma_verbs::device::clock::", "");
                let action = &format!("create an extended completion queue with the fields {name}");
                context.failed(errno, "ibv_create_cq_ex", action)
            })
        } else {
            // SAFETY: the context and the channel are alive.
            let raw =
                unsafe { sys::ibv_create_cq(context.as_raw(), depth as i32, null_mut(), raw_channel, vector as i32) };
            Object::created(raw).map_err(|errno| {
                context.failed(errno, "ibv_create_cq", format_args!("create a completion queue of depth {depth}"))
            })
        }?;
        Ok(CqShared::new(context, raw, channel, Budget::new(depth, self.overcommit)))
    }
}

/// # Safety
/// `raw` is a live queue of `context` on `channel`.
pub(crate) unsafe fn adopt(
    context: &Context,
    raw: NonNull<sys::ibv_cq>,
    channel: Option<&CompletionChannel>,
    ownership: Ownership,
) -> Arc<CqShared> {
    // SAFETY: the caller's promise.
    let depth = unsafe { (*raw.as_ptr()).cqe }.unsigned_abs();
    CqShared::new(context, Object::adopt(raw, ownership), channel.cloned(), Budget::new(depth, false))
}

impl Cq {
    /// Wraps a queue that C code made. To sleep on it, give its `channel`, and wait on that.
    ///
    /// # Safety
    /// `raw` is an empty queue of `context` on `channel`, not made single-threaded, that no queue pair reports to. From
    /// now on only this crate uses it, and it stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(
        context: &Context,
        raw: NonNull<sys::ibv_cq>,
        channel: Option<&CompletionChannel>,
        ownership: Ownership,
    ) -> Self {
        // SAFETY: the caller's promise.
        let shared = unsafe { adopt(context, raw, channel, ownership) };
        Self::new(shared, Mode { extended: None, own_channel: false, overcommit: false })
    }
}
