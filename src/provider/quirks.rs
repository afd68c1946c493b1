//! How providers differ in ways that they do not report. A provider not named here gets the cautious setting.

use crate::sys;

/// The providers that the crate treats specially.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Provider {
    Rxe,
    Siw,
    Mlx5,
    /// Or the still older mthca.
    Mlx4,
    BnxtRe,
    Cxgb4,
    Efa,
    Irdma,
    Mana,
    Other,
}

impl Provider {
    pub(crate) fn of(attr: &sys::ibv_device_attr) -> Self {
        match (attr.vendor_id, attr.vendor_part_id) {
            (0xff_ffff, _) => Self::Rxe,
            (0x62_6d74, _) => Self::Siw,
            (0x02c9, 0x1002..=0x1010 | 0x5000..=0x6fff) => Self::Mlx4,
            (0x02c9, _) => Self::Mlx5,
            (0x14e4, _) => Self::BnxtRe,
            (0x1425, _) => Self::Cxgb4,
            (0x1d0f, _) => Self::Efa,
            (0x8086, _) => Self::Irdma,
            (0x1414, _) => Self::Mana,
            // MANA names no maker on Linux 6.12. Nor does an old rxe, but that has shared receive queues.
            (0, _) if attr.max_srq == 0 => Self::Mana,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quirks {
    /// `ibv_wr_*` is right for requests of one segment. The list setters are never used: rxe's truncate before
    /// rdma-core 64.
    pub(crate) wr_api: bool,
    /// `ibv_next_poll` must not be called. Before rdma-core 55 rxe's ends the batch itself when it finds nothing,
    /// and the `ibv_end_poll` that must follow then corrupts the queue.
    pub(crate) broken_next_poll: bool,
    /// Moving a queue pair to the error state stops it before the call returns, and requests posted afterwards never
    /// complete. That is siw.
    pub(crate) stops_without_flushing: bool,
    /// Longer requests are always signalled. siw hands the pages of an unsignalled one of a page or more to TCP, which
    /// reads them after later requests have completed.
    pub(crate) max_unsignalled: u32,
    /// See `plug.rs`.
    pub(crate) needs_plug: bool,
    /// A READ or a receive of no bytes needs a segment of no bytes. siw refuses such a receive without one.
    pub(crate) needs_segment: bool,
    /// A queue that is armed for solicited messages is never woken. That is siw on Linux 6.12;
    /// `arming_for_solicited_messages_ignores_the_others` shows it.
    pub(crate) ignores_solicited: bool,
    /// A window opens its whole region: rxe checks a peer's range against that alone.
    /// `a_window_does_not_reach_the_neighbouring_buffers` shows it. And closing a window does not wait for a packet
    /// that is being copied through it, as deregistering does.
    pub(crate) unbounded_windows: bool,
    /// A peer's READ that has begun goes on after its source is deregistered. That is siw;
    /// `a_read_under_way_sees_nothing_that_is_written_after_a_thaw` shows it.
    pub(crate) reads_after_deregistration: bool,
    /// rxe marks an invalidation with the kernel's bit, which in verbs is `IBV_WC_IP_CSUM_OK`.
    pub(crate) misplaced_invalidate_flag: bool,
    /// siw reports each of the two READ depths as the other; `different_read_depths_agree_on_the_lower` shows it.
    pub(crate) swapped_read_depths: bool,
    /// rxe sets the state RESET and only then waits for its tasks, one of which may meet an error and undo that. By a
    /// second reset they have stopped. The random walk shows it, on Linux 6.12.
    pub(crate) may_undo_reset: bool,
    /// Destroying or resetting a queue pair stops it, and leaves its entries in the completion queue.
    pub(crate) keeps_completions: bool,
    /// See `dislodge.rs`.
    pub(crate) holds_shared_receive: bool,
    /// Polling fails with `EINVAL` at an entry whose queue pair is gone, and passes over it. Before rdma-core 63 the
    /// provider takes it for an entry of the next queue pair with that number. That is EFA's.
    pub(crate) stale_entries: bool,
    /// A post that fails may have queued the request all the same. Others take back what `ibv_wr_complete` or
    /// `ibv_bind_mw` has failed on.
    pub(crate) keeps_failed_posts: bool,
    /// The provider grants inline data, and then looks for it in registered memory.
    pub(crate) ignores_inline: bool,
    /// The driver takes RESET for the error state, and never leaves that.
    pub(crate) cannot_reset: bool,
    /// A completion has either a timestamp, or the sender's LID and service level.
    pub(crate) timestamp_hides_source: bool,
    /// The event that establishes an iWARP connection has the READ depth that this side may use. Other drivers leave it
    /// zero, or give the peer's.
    pub(crate) announces_read_depth: bool,
    /// SENDs and WRITEs finish in the order posted.
    pub(crate) ordered: bool,
    /// Short messages on a connection arrive in the completion queue, and polling copies them to their address.
    /// Failing a queue pair touches nothing that a thread domain leaves unlocked.
    pub(crate) mlx5: bool,
}

impl Quirks {
    pub(crate) fn of(attr: &sys::ibv_device_attr, transport: sys::ibv_transport_type) -> Self {
        let provider = Provider::of(attr);
        let (rxe, siw, mlx5) = (provider == Provider::Rxe, provider == Provider::Siw, provider == Provider::Mlx5);
        Self {
            wr_api: rxe || mlx5,
            broken_next_poll: rxe || attr.vendor_id == 0,
            stops_without_flushing: siw,
            max_unsignalled: if siw { 4095 } else { u32::MAX },
            needs_plug: siw,
            needs_segment: siw,
            ignores_solicited: siw,
            unbounded_windows: rxe,
            reads_after_deregistration: siw,
            misplaced_invalidate_flag: rxe,
            swapped_read_depths: siw,
            may_undo_reset: rxe,
            keeps_completions: rxe || siw,
            holds_shared_receive: rxe,
            stale_entries: provider == Provider::Efa,
            keeps_failed_posts: !matches!(provider, Provider::Mlx5 | Provider::Mlx4 | Provider::Irdma),
            ignores_inline: provider == Provider::Mana,
            cannot_reset: provider == Provider::Irdma,
            timestamp_hides_source: provider == Provider::Mlx4,
            announces_read_depth: siw,
            ordered: matches!(transport, sys::IBV_TRANSPORT_IB | sys::IBV_TRANSPORT_IWARP),
            mlx5,
        }
    }
}
