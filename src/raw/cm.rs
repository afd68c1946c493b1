//! Wrapping librdmacm's objects that C code made.

use std::ptr::NonNull;

use crate::cm::handle::{ChannelHandle, IdHandle};
use crate::cm::{CmId, EventChannel};
use crate::error::Result;
use crate::sys;
use crate::util::Ownership;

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
