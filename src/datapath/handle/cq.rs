//! The C completion queue and completion channel.

use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::domain::Doorbell;
use super::efadv;
use super::mlx5dv::Mlx5dv;
use crate::datapath::direct::DirectCq;
use crate::device::{Context, CqId, Fate, Owner};
use crate::error::{Error, Result, error};
use crate::sys;
use crate::util::{Ownership, calls, check};

pub(crate) type ChannelHandle = Owner<sys::ibv_comp_channel>;

impl ChannelHandle {
    pub(crate) fn create(context: &Context) -> Result<Self, i32> {
        // SAFETY: the context is open.
        unsafe { Self::new(sys::ibv_create_comp_channel(context.as_raw()), sys::ibv_destroy_comp_channel, (), context) }
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }

    /// Reads one event, and acknowledges it.
    pub(crate) fn next_event(&self) -> Result<CqId, i32> {
        let (mut cq, mut cq_context) = (null_mut(), null_mut());
        // SAFETY: the channel is alive, and a queue cannot be destroyed before its event is acknowledged.
        unsafe {
            check(sys::ibv_get_cq_event(self.as_ptr(), &mut cq, &mut cq_context))?;
            sys::ibv_ack_cq_events(cq, 1);
        }
        Ok(CqId(cq.addr()))
    }

    /// Takes a queue that the kernel has destroyed with its device off the channel's count. libibverbs does so only
    /// after an `ibv_destroy_cq` that succeeds, and would refuse to close the channel.
    fn release_removed_queue(&self) {
        // SAFETY: the channel and its context are alive, and that is the lock under which libibverbs counts.
        unsafe {
            let mutex = &raw mut (*self.context().as_raw()).mutex;
            libc::pthread_mutex_lock(mutex);
            (*self.as_ptr()).refcnt -= 1;
            libc::pthread_mutex_unlock(mutex);
        }
    }
}

type CqOwner = Owner<sys::ibv_cq, Option<Arc<ChannelHandle>>>;

impl CqOwner {
    calls! {
        fn modify(attr: &mut sys::ibv_modify_cq_attr) = ibv_modify_cq;
    }
}

pub(crate) struct CqHandle {
    pub(crate) raw: CqOwner,
    /// The `IBV_WC_EX_WITH_*` flags of an extended queue.
    extended: Option<u32>,
    /// The direct path was asked for, whether or not the device has it.
    wants_direct: bool,
    direct: Option<DirectCq>,
    /// On mlx5's direct path, the doorbell for those of its queue pairs that cannot have their own.
    pub(super) doorbell: Option<Arc<Doorbell>>,
    /// It may hide entries of a queue pair that is gone, so no other may begin to report to it. This is set and acted
    /// on under [`lock_numbers`](super::lock_numbers).
    is_spent: AtomicBool,
}

impl CqHandle {
    /// With `fields`, the queue is an extended one that reports those and all that an ordinary entry has.
    pub(crate) fn create(
        context: &Context,
        (depth, vector): (u32, u32),
        channel: Option<Arc<ChannelHandle>>,
        (fields, wants_direct): (Option<u32>, bool),
    ) -> Result<Self, i32> {
        let extended = fields.map(|fields| fields | ordinary_fields(context, fields));
        let mut attr = sys::ibv_cq_init_attr_ex {
            cqe: depth,
            channel: channel.as_ref().map_or(null_mut(), |channel| channel.as_ptr()),
            comp_vector: vector,
            wc_flags: extended.unwrap_or(0).into(),
            ..Default::default()
        };
        // SAFETY: the context and the channel are alive. An `ibv_cq_ex` begins with an `ibv_cq`.
        let raw = unsafe {
            let raw = match extended {
                Some(_) => sys::ibv_create_cq_ex(context.as_raw(), &mut attr).cast(),
                None => sys::ibv_create_cq(context.as_raw(), depth as i32, null_mut(), attr.channel, vector as i32),
            };
            Owner::new(raw, sys::ibv_destroy_cq, channel, context)?
        };
        // SAFETY: the queue is new, and this handle holds it.
        let take_over = || unsafe {
            let Some(provider) = Mlx5dv::for_direct_path(context) else {
                return Some((DirectCq::Efa(efadv::take_over(&raw)?), None));
            };
            let doorbell = Doorbell::for_direct_path(context, true)?;
            Some((DirectCq::Mlx5(provider.take_over(raw.get())?), Some(doorbell)))
        };
        let (direct, doorbell) = wants_direct.then(take_over).flatten().unzip();
        Ok(Self { raw, extended, wants_direct, direct, doorbell: doorbell.flatten(), is_spent: false.into() })
    }

    /// The queue and its depth.
    ///
    /// # Safety
    /// `raw` is a queue of `context` on `channel`, not made single-threaded, and stays alive as `ownership` says.
    pub(crate) unsafe fn adopt(
        context: &Context,
        (raw, ownership): (NonNull<sys::ibv_cq>, Ownership),
        channel: Option<Arc<ChannelHandle>>,
    ) -> (Self, u32) {
        // SAFETY: the caller's promise.
        let (depth, raw) =
            unsafe { ((*raw.as_ptr()).cqe, Owner::adopt((raw, ownership), sys::ibv_destroy_cq, channel, context)) };
        (
            Self { raw, extended: None, wants_direct: false, direct: None, doorbell: None, is_spent: false.into() },
            depth.unsigned_abs(),
        )
    }

    pub(crate) fn context(&self) -> &Context {
        self.raw.context()
    }

    pub(crate) fn extended(&self) -> Option<u32> {
        self.extended
    }

    pub(in crate::datapath) fn direct(&self) -> Option<&DirectCq> {
        self.direct.as_ref()
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.direct.is_some()
    }

    /// Fails if the direct path was asked for, which does not serve `what`. It does so on every device, so that a
    /// program which works on one works on all.
    pub(crate) fn refuse_direct(&self, what: impl Display) -> Result<()> {
        if self.wants_direct { Err(not_served(what)) } else { Ok(()) }
    }

    /// Notes that a queue pair was destroyed with requests that could still report here.
    pub(crate) fn note_orphans(&self) {
        self.is_spent.fetch_or(self.context().quirks().hides_stale_entries, Ordering::Relaxed);
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.is_spent.load(Ordering::Relaxed)
    }

    pub(crate) fn id(&self) -> CqId {
        CqId(self.raw.get().addr())
    }

    pub(in crate::datapath) fn arm(&self, solicited_only: bool) -> Result<(), i32> {
        let raw = self.raw.get();
        // SAFETY: the queue is alive, and that is the lock under which libibverbs counts its acknowledged events.
        unsafe {
            // The provider's count of the entries that have been taken is stale on the direct path.
            let Some(direct) = self.direct() else { return check(sys::ibv_req_notify_cq(raw, solicited_only.into())) };
            libc::pthread_mutex_lock(&raw mut (*raw).mutex);
            direct.arm(solicited_only, (*raw).comp_events_completed);
            libc::pthread_mutex_unlock(&raw mut (*raw).mutex);
        }
        Ok(())
    }

    /// # Safety
    /// No thread polls the queue meanwhile.
    pub(in crate::datapath) unsafe fn resize(&self, depth: u32) -> Result<(), i32> {
        // SAFETY: the queue is alive, and the rest is the caller's promise.
        check(unsafe { sys::ibv_resize_cq(self.raw.get(), depth as i32) })
    }

    pub(crate) fn moderate(&self, cq_count: u16, cq_period: u16) -> Result<(), i32> {
        let moderate = sys::ibv_moderate_cq { cq_count, cq_period };
        self.raw.modify(&mut sys::ibv_modify_cq_attr { attr_mask: sys::IBV_CQ_ATTR_MODERATE, moderate })
    }
}

/// The error for something that the direct path does not serve.
pub(crate) fn not_served(what: impl Display) -> Error {
    error!(Unsupported, "the direct path does not serve {what}: use a completion queue built without CqBuilder::direct")
}

/// The fields of an ordinary entry that the device can report beside `fields`.
fn ordinary_fields(context: &Context, fields: u32) -> u32 {
    let is_hidden = context.quirks().timestamp_hides_source && fields & sys::IBV_WC_EX_WITH_COMPLETION_TIMESTAMP != 0;
    sys::IBV_WC_EX_WITH_BYTE_LEN
        | sys::IBV_WC_EX_WITH_IMM
        | sys::IBV_WC_EX_WITH_QP_NUM
        | sys::IBV_WC_EX_WITH_SRC_QP
        | sys::IBV_WC_EX_WITH_DLID_PATH_BITS
        | if is_hidden { 0 } else { sys::IBV_WC_EX_WITH_SLID | sys::IBV_WC_EX_WITH_SL }
}

impl Drop for CqHandle {
    fn drop(&mut self) {
        if !self.raw.is_inherited() {
            self.context().dispatcher().unwatch(self.id().0);
        }
        if self.raw.end() == Fate::Removed {
            self.raw.parent().iter().for_each(|channel| channel.release_removed_queue());
        }
    }
}
