//! Taking over the objects that C code made.

use std::ptr::NonNull;
use std::sync::Arc;

use super::queue::{RawCq, RawQp};
use crate::cm::handle::{ChannelHandle, IdHandle};
use crate::cm::{CmId, EventChannel};
use crate::completion::Fields;
use crate::cq::{CompletionChannel, Cq};
use crate::datapath::{CqHandle, CqShared, Domain, QpHandle};
use crate::device::{Context, ContextHandle, Owner};
use crate::error::Result;
use crate::ledger::Capacity;
use crate::memory::{Memory, Mr, Pd, Region};
use crate::qp::{Ah, Qp, QpControl};
use crate::request::Transport;
use crate::sys;
use crate::util::Ownership;

impl Context {
    /// Wraps a context that C code has opened.
    ///
    /// # Errors
    /// Fails if the device cannot be queried. An owned context is closed in that case.
    ///
    /// # Safety
    /// `raw` is an open context, and stays open as [`Ownership`] says.
    pub unsafe fn from_raw(raw: NonNull<sys::ibv_context>, ownership: Ownership) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::new(unsafe { ContextHandle::from_raw(raw, ownership) })
    }
}

impl Pd {
    /// Wraps a protection domain that C code has allocated.
    ///
    /// # Safety
    /// `raw` is a protection domain of `context`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(context: &Context, raw: NonNull<sys::ibv_pd>, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self::new(unsafe { Owner::adopt((raw, ownership), sys::ibv_dealloc_pd, (), context) })
    }
}

impl Mr {
    /// Wraps a memory region that C code has registered over `memory`.
    ///
    /// # Safety
    /// - `raw` is a region of `pd` over exactly the bytes of `memory`, at their own addresses.
    /// - It has `IBV_ACCESS_LOCAL_WRITE` and no remote right.
    /// - No work request or memory window uses it.
    /// - It stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(pd: &Pd, raw: NonNull<sys::ibv_mr>, memory: impl Memory, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe {
            let handle = Owner::adopt((raw, ownership), sys::ibv_dereg_mr, pd.handle().clone(), pd.context());
            Region::adopt(pd, handle, memory)
        })
    }
}

impl CompletionChannel {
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
        // SAFETY: the caller's promise.
        Self::new(unsafe { Owner::adopt((raw, ownership), sys::ibv_destroy_comp_channel, (), context) }, None)
    }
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
        Self::new(unsafe { RawCq::from_raw(context, raw, channel, ownership) }.shared, false)
    }
}

impl RawCq {
    /// Wraps a queue that C code made.
    ///
    /// # Safety
    /// `raw` is a queue of `context` on `channel`, not made single-threaded and not that of a [`Cq`](crate::Cq). It
    /// stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(
        context: &Context,
        raw: NonNull<sys::ibv_cq>,
        channel: Option<&CompletionChannel>,
        ownership: Ownership,
    ) -> Self {
        // SAFETY: the caller's promise.
        let (handle, depth) =
            unsafe { CqHandle::adopt(context, (raw, ownership), channel.map(CompletionChannel::handle)) };
        Self::new(CqShared::new(handle, channel.cloned(), Capacity::new(depth, false)))
    }
}

impl<T: Transport> Qp<T> {
    /// Takes over a queue pair that C code made, connected or not. All its requests will be signalled.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if its transport is not `T` or it has a shared receive queue;
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall). It is still the caller's then.
    ///
    /// # Safety
    /// `raw` is a queue pair of `pd` that reports to these completion queues, has never had a request posted, and is
    /// not in a thread domain. From now on only this crate uses and destroys it. On mlx5, one that takes receives of
    /// more than one segment was made with `MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE`, or its peer sends no message
    /// that is longer than its receive: the provider would copy the rest to the segments of an earlier one.
    pub unsafe fn from_raw<A: Fields, B: Fields>(
        pd: &Pd,
        raw: NonNull<sys::ibv_qp>,
        send_cq: &Cq<A>,
        recv_cq: &Cq<B>,
    ) -> Result<Self> {
        let cqs = [send_cq.shared().clone(), recv_cq.shared().clone()];
        // SAFETY: the caller's promise.
        unsafe { adopt(pd, (raw, Ownership::Owned), cqs, true) }.map(Self::new)
    }
}

impl<T: Transport> RawQp<T> {
    /// Wraps a queue pair that C code made.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if its transport is not `T`. It is still the caller's then.
    ///
    /// # Safety
    /// `raw` is a queue pair of `pd` that reports to these completion queues, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(
        pd: &Pd,
        raw: NonNull<sys::ibv_qp>,
        send_cq: &RawCq,
        recv_cq: &RawCq,
        ownership: Ownership,
    ) -> Result<Self> {
        let cqs = [send_cq.shared.clone(), recv_cq.shared.clone()];
        // SAFETY: the caller's promise.
        unsafe { adopt(pd, (raw, ownership), cqs, false) }.map(Self::new)
    }
}

/// # Safety
/// `raw` is a queue pair of `pd` and `cqs`, and stays alive as `ownership` says.
unsafe fn adopt<T: Transport>(
    pd: &Pd,
    (raw, ownership): (NonNull<sys::ibv_qp>, Ownership),
    cqs: [Arc<CqShared>; 2],
    with_ledgers: bool,
) -> Result<QpControl<T>> {
    let builder = pd.qp().with_transport::<T>();
    // SAFETY: the caller's promise.
    let handle = unsafe { QpHandle::adopt(&builder.parents(&cqs, Domain::None), (raw, ownership)) };
    builder.adopt(handle, cqs, with_ledgers)
}

impl Ah {
    /// Wraps an address handle that C code made.
    ///
    /// # Safety
    /// `raw` is an address handle of `pd`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(pd: &Pd, raw: NonNull<sys::ibv_ah>, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self::wrap(unsafe { Owner::adopt((raw, ownership), sys::ibv_destroy_ah, pd.clone(), pd.context()) })
    }
}

impl EventChannel {
    /// Wraps an event channel that C code made, and makes its file descriptor non-blocking.
    ///
    /// # Errors
    /// If the descriptor cannot be made non-blocking.
    ///
    /// # Safety
    /// `raw` is a channel that stays alive as [`Ownership`] says. From now on only this crate may read its events. The
    /// crate discards the events of identifiers that are not wrapped in a [`CmId`].
    pub unsafe fn from_raw(raw: NonNull<sys::rdma_event_channel>, ownership: Ownership) -> Result<Self> {
        // SAFETY: the caller's promise.
        Self::wrap(unsafe { ChannelHandle::adopt(raw, ownership) })
    }
}

impl CmId {
    /// Wraps an identifier that C code made.
    ///
    /// # Safety
    /// `raw` is an identifier on `channel` that is new or only bound, and is not wrapped already. It has no queue pair
    /// and no unacknowledged event. It stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(channel: &EventChannel, raw: NonNull<sys::rdma_cm_id>, ownership: Ownership) -> Self {
        // SAFETY: the caller's promise.
        Self::wrap(channel, unsafe { IdHandle::adopt(channel.handle(), raw, ownership) })
    }
}
