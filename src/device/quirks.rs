//! How providers differ in ways that they do not report. A provider not named here gets the cautious setting.

use crate::sys;

pub(super) const RXE: u32 = 0xff_ffff;
pub(super) const SIW: u32 = 0x62_6d74;
const MELLANOX: u32 = 0x02c9;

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
    pub(super) needs_plug: bool,
    /// A READ or a receive of no bytes needs a segment of no bytes. siw refuses such a receive, and takes a READ's
    /// length and sink from the first segment whatever their count, and so would use those of an earlier request.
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
    /// siw reports each of the two READ depths as the other; `read_depths_of_16_and_128_agree_on_16` shows it.
    pub(crate) swapped_read_depths: bool,
    /// rxe sets the state RESET and only then waits for its tasks, one of which may meet an error and undo that. By a
    /// second reset they have stopped. The random walk shows it, on Linux 6.12.
    pub(crate) may_undo_reset: bool,
    /// SENDs and WRITEs finish in the order posted.
    pub(crate) ordered: bool,
    /// Short messages on a connection arrive in the completion queue, and polling copies them to their address.
    /// Failing a queue pair touches nothing that a thread domain leaves unlocked.
    pub(crate) mlx5: bool,
}

impl Quirks {
    pub(super) fn of(vendor_id: u32, transport: sys::ibv_transport_type) -> Self {
        Self {
            wr_api: matches!(vendor_id, RXE | MELLANOX),
            broken_next_poll: matches!(vendor_id, RXE | 0),
            stops_without_flushing: vendor_id == SIW,
            max_unsignalled: if vendor_id == SIW { 4095 } else { u32::MAX },
            needs_plug: vendor_id == SIW,
            needs_segment: vendor_id == SIW,
            ignores_solicited: vendor_id == SIW,
            unbounded_windows: vendor_id == RXE,
            reads_after_deregistration: vendor_id == SIW,
            misplaced_invalidate_flag: vendor_id == RXE,
            swapped_read_depths: vendor_id == SIW,
            may_undo_reset: vendor_id == RXE,
            ordered: matches!(transport, sys::IBV_TRANSPORT_IB | sys::IBV_TRANSPORT_IWARP),
            mlx5: vendor_id == MELLANOX,
        }
    }
}
