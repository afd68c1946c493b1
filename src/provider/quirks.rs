//! The ways in which providers differ without reporting it.

use super::features::Features;

/// Declares [`Quirks`] and its cautious value together, so that a quirk is written down once.
macro_rules! quirks {
    ($($(#[$meta:meta])* $field:ident: $type:ty = $cautious:expr,)*) => {
        /// How one provider behaves.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) struct Quirks {
            $($(#[$meta])* pub(crate) $field: $type,)*
        }

        /// What an unknown provider gets: it is taken to keep to the man pages, and to promise nothing beyond them.
        pub(super) const CAUTIOUS: Quirks = Quirks { $($field: $cautious,)* };
    };
}

quirks! {
    /// The provider's name in rdma-core.
    name: &'static str = "unknown",
    /// Features that the provider has, although its transport does not imply them.
    adds: Features = Features::empty(),
    /// Features that the provider lacks, although its transport implies them or its kernel driver reports them.
    lacks: Features = Features::empty(),
    /// The provider has the functions of `efadv.h`.
    has_efadv: bool = false,

    // Addressing

    /// A port that reports no link layer has one of its own, whose addresses are GIDs and whose datagrams have no
    /// routing header. Otherwise it is the port of an old InfiniBand driver.
    own_link_layer: bool = false,
    /// The highest number of a queue pair. The provider cuts a higher one short.
    max_qp_number: u32 = 0xff_ffff,

    // Posting

    /// SENDs and WRITEs complete in the order posted. The transport decides this.
    ordered: bool = false,
    /// `ibv_wr_*` is known to be right for work requests of one segment. The list setters are used only on SRD,
    /// because rxe's truncate before rdma-core 64.
    wr_api: bool = false,
    /// A post that fails may have queued the work request all the same. Otherwise the provider rolls back whatever
    /// `ibv_wr_complete` or `ibv_bind_mw` has failed on.
    keeps_failed_posts: bool = true,
    /// The longest work request, in bytes, that may go unsignalled.
    max_unsignalled: u32 = u32::MAX,
    /// A READ or a receive of no bytes needs one empty segment, and is refused with none.
    needs_segment: bool = false,
    /// The provider grants inline data, and then looks for the bytes in registered memory.
    ignores_inline: bool = false,
    /// The inline bytes to ask for first, unless the application chooses.
    default_inline: u32 = 64,
    /// The longest READ or WRITE, if that is not the port's longest message.
    max_one_sided: Option<u32> = None,
    /// The provider refuses a work request that is fenced or solicited.
    refuses_send_flags: bool = false,
    /// The depth of a `Connection`'s send queue, chosen so that the provider rounds nothing up. At most 64.
    connection_depth: u32 = 32,

    // Polling

    /// `ibv_next_poll` must not be called. When it finds nothing it ends the batch itself, and the `ibv_end_poll` that
    /// must follow then corrupts the queue.
    broken_next_poll: bool = false,
    /// A completion queue that is armed for solicited messages never raises an event.
    ignores_solicited: bool = false,
    /// A completion marks an invalidation with the kernel's bit, which in verbs is `IBV_WC_IP_CSUM_OK`.
    misplaced_invalidate_flag: bool = false,
    /// Some failures are reported as general errors, and only the vendor's code tells them apart.
    vague_statuses: bool = false,
    /// A completion has either a timestamp, or the sender's LID and service level.
    timestamp_hides_source: bool = false,
    /// A short message on a connection arrives inside its completion entry, and polling copies it to the receive's
    /// address with the CPU.
    scatters_to_cqe: bool = false,
    /// The provider has the functions of `mlx5dv.h`, and the rings that the direct path writes and reads.
    has_mlx5dv: bool = false,
    /// `efadv.h` tells where the rings of EFA's direct path are, and a completion queue has only one.
    efa_rings: bool = false,
    /// Polling fails with `EINVAL` at an entry whose queue pair is gone, and skips that entry. Before rdma-core 63 the
    /// provider credits the entry to the next queue pair with the same number.
    stale_entries: bool = false,
    /// Such entries can stay out of a poll's reach until another queue pair reports to the completion queue. The
    /// provider then credits them to a live queue pair, with any `wr_id`.
    hides_stale_entries: bool = false,
    /// Nothing reports that a completion queue has overflowed. The device may then overwrite an entry that is being
    /// read, which would be read again on the next lap.
    overflows_silently: bool = false,

    // Connecting

    /// The event that establishes an iWARP connection carries the READ depth that this side may use. Other drivers
    /// leave the field zero, or give the peer's depth.
    announces_read_depth: bool = false,
    /// The driver refuses a count of retries for a message that finds no receive.
    fixed_rnr_retries: bool = false,
    /// The driver reports each of the two READ depths as the other.
    swapped_read_depths: bool = false,

    // Failing, resetting and destroying a queue pair

    /// Moving a queue pair to the error state stops it before the call returns, and work requests that are posted
    /// afterwards never complete.
    stops_without_flushing: bool = false,
    /// Destroying or resetting a queue pair stops it, and leaves its entries in the completion queue.
    keeps_completions: bool = false,
    /// The error state does not flush a shared receive that a queue pair has half filled.
    holds_shared_receive: bool = false,
    /// The driver sets the state RESET before it has stopped its tasks, one of which may meet an error and undo the
    /// reset. By a second reset they have stopped.
    may_undo_reset: bool = false,
    /// A queue pair does not work again after a reset.
    cannot_reset: bool = false,
    /// `ibv_destroy_qp` writes to a wild address for a queue pair from `ibv_open_qp`.
    crashes_closing_opened_qp: bool = false,
    /// Thread domains are safe to offer: failing a queue pair, which any thread may do, touches nothing that a thread
    /// domain leaves unlocked.
    thread_domains: bool = false,

    // Memory

    /// A memory window's rkey reaches the whole region. Also, closing a window does not wait for a packet that is being
    /// copied through it, as deregistering does.
    unbounded_windows: bool = false,
    /// A peer's READ that has begun goes on after its source region is deregistered.
    reads_after_deregistration: bool = false,
    /// The provider cannot map a queue to which the kernel has given the `mmap` offset 0x90000.
    unmappable_offset: bool = false,
}
