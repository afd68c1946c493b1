//! Making completion queues.

use std::sync::Arc;

use super::queue::Cq;
use crate::completion::Fields;
use crate::datapath::{CompletionChannel, CqHandle, CqShared, not_served};
use crate::device::{Context, Features};
use crate::error::{Result, error};
use crate::ledger::Capacity;
use crate::sys;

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
    pub(crate) direct: bool,
}

impl Context {
    /// Starts building a completion queue of `depth` entries. The queue needs one entry for each work request that its
    /// queue pairs can hold, which is 32 for a queue pair with the default depths.
    pub fn cq(&self, depth: u32) -> CqBuilder {
        CqBuilder { context: self.clone(), depth, channel: Channel::Own, vector: 0, overcommit: false, direct: false }
    }
}

impl CqBuilder {
    /// Sends the queue's events to a channel that others share, rather than to one of its own.
    pub fn channel(mut self, channel: &CompletionChannel) -> Self {
        self.channel = Channel::Shared(channel.clone());
        self
    }

    /// Gives the queue no channel, which saves three file descriptors. You can then poll it, but not sleep on it.
    pub fn no_channel(mut self) -> Self {
        self.channel = Channel::None;
        self
    }

    /// Chooses the interrupt vector, below [`completion_vectors`](crate::Capabilities::completion_vectors).
    pub fn vector(mut self, vector: u32) -> Self {
        self.vector = vector;
        self
    }

    /// Allows queue pairs whose depths add up to more than the queue's. This suits many connections of which few are
    /// busy at once.
    ///
    /// Polling costs more, and the queue can overflow, which fails it. No buffer is freed early even then, but a buffer
    /// whose completion was lost comes back only when its queue pair is dropped.
    ///
    /// A queue pair whose flushes might overflow the queue is dropped without being stopped first. A message that
    /// arrives just then can be lost, and a shared receive that it was filling stays until its `Srq` is closed.
    ///
    /// EFA does not report an overflow, so building such a queue fails there.
    pub fn overcommit(mut self) -> Self {
        self.overcommit = true;
        self
    }

    /// Asks for the direct path, on which the crate writes and reads the rings of an mlx5 or EFA card itself. A message
    /// then takes under half of the instructions that it takes through the provider.
    ///
    /// Each work queue that reports to this completion queue uses the direct path, and the rest of your code stays the
    /// same. On any other device the same code runs on the provider, as it does on the first generation of EFA, and on
    /// any EFA before rdma-core 63. [`Cq::is_direct`] tells which you got.
    ///
    /// The direct path serves reliable (RC) and unreliable (UC) connections, and SRD with up to 32 bytes inline. On
    /// every device, these fail with [`Unsupported`](crate::ErrorKind::Unsupported) on such a queue: other transports,
    /// shared receive queues, memory windows, raw and adopted queue pairs, [`Cq::resize`], and any [`Fields`] but a
    /// [`Timestamp`](crate::Timestamp).
    ///
    /// **The direct path has run over a model of each card, and not on a card.** That is why you must ask for it. Check
    /// your own card before you rely on it, with `rverbs selftest` or on EFA with `rverbs bw --direct --verify`.
    #[doc(alias("mlx5dv_init_obj", "efadv_query_qp_wqs", "efadv_query_cq"))]
    pub fn direct(mut self) -> Self {
        self.direct = true;
        self
    }

    /// Creates the queue.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a depth or vector that the device does not allow;
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for [`overcommit`](Self::overcommit) on EFA;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without memory or file descriptors.
    #[doc(alias = "ibv_create_cq")]
    pub fn build(&self) -> Result<Cq> {
        self.finish(false)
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
        if self.direct && F::FLAGS & !sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0 {
            return Err(not_served("the fields WallClock, Vlan and FlowTag"));
        }
        if F::FLAGS & (sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP | sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK)
            != 0
        {
            self.context.require(Features::TIMESTAMPS, "completion timestamps")?;
        }
        self.finish(true)
    }

    fn finish<F: Fields>(&self, extended: bool) -> Result<Cq<F>> {
        let shared = self.create(extended.then_some((F::FLAGS, std::any::type_name::<F>())))?;
        Ok(Cq::new(shared, matches!(self.channel, Channel::Own)))
    }

    /// An extended queue has `fields`, as flags and as the name of their type.
    pub(crate) fn create(&self, fields: Option<(u32, &str)>) -> Result<Arc<CqShared>> {
        let Self { ref context, depth, vector, .. } = *self;
        let limits = context.capabilities();
        context.within("a completion queue's depth", depth, 1, limits.max_cq_depth)?;
        context.within("CqBuilder::vector", vector, 0, limits.completion_vectors.saturating_sub(1))?;
        if self.overcommit && context.quirks().overflows_silently {
            return Err(error!(
                Unsupported,
                "{} does not report a completion queue's overflow: leave out CqBuilder::overcommit, and make the queue \
                 as deep as its queue pairs together",
                context.name()
            ));
        }
        let channel = match &self.channel {
            Channel::Own => Some(context.create_channel()?),
            Channel::Shared(channel) => {
                Some(context.same_as(channel.context(), "the completion channel").map(|()| channel.clone())?)
            }
            Channel::None => None,
        };
        let explain = |errno| match fields {
            None if errno == libc::EOPNOTSUPP && channel.is_some() => error!(
                Unsupported,
                "{} has no completion events: build the queue with CqBuilder::no_channel, and poll it",
                context.name()
            ),
            Some((_, name)) => {
                let name: String = name.split_inclusive([':', '(', ' ']).filter(|part| !part.ends_with(':')).collect();
                let action = &format!("create an extended completion queue with the fields {name}");
                context.failed(errno, "ibv_create_cq_ex", action)
            }
            None => context.failed(errno, "ibv_create_cq", format_args!("create a completion queue of depth {depth}")),
        };
        let (raw_channel, flags) = (channel.as_ref().map(CompletionChannel::handle), fields.map(|(flags, _)| flags));
        let handle = CqHandle::create(context, (depth, vector), raw_channel, (flags, self.direct)).map_err(explain)?;
        Ok(CqShared::new(handle, channel, Capacity::new(depth, self.overcommit)))
    }
}
