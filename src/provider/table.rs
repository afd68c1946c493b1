//! The known providers and transports. A comment in backticks names the test that shows a fault.

use super::features::Features;
use super::quirks::{CAUTIOUS, Quirks};
use crate::sys;

/// Soft RoCE.
const RXE: Quirks = Quirks {
    name: "rxe",
    lacks: Features::TRUE_READ_STATUS.union(Features::OFFLOAD),
    wr_api: true,
    // rxe adds one to a queue's depth, and rounds that up to a power of two.
    connection_depth: 31,
    // Before rdma-core 55.
    broken_next_poll: true,
    misplaced_invalidate_flag: true,
    keeps_completions: true,
    // On Linux 6.12, as is the next. The random walk shows the undone reset.
    holds_shared_receive: true,
    may_undo_reset: true,
    // `a_window_does_not_reach_the_neighbouring_buffers`
    unbounded_windows: true,
    ..CAUTIOUS
};

/// A device that names no vendor, which may be the rxe of an old kernel. It gets those workarounds of rxe's that guard
/// memory and harm no other provider, and none of its shortcuts.
const NO_VENDOR: Quirks = Quirks { broken_next_poll: true, may_undo_reset: true, unbounded_windows: true, ..CAUTIOUS };

/// Soft iWARP.
const SIW: Quirks = Quirks {
    name: "siw",
    lacks: Features::OFFLOAD,
    // siw hands the pages of a longer one to TCP, which reads them after later work requests have completed.
    max_unsignalled: 4095,
    needs_segment: true,
    // On Linux 6.12. `arming_for_solicited_messages_ignores_the_others`
    ignores_solicited: true,
    announces_read_depth: true,
    // `different_read_depths_agree_on_the_lower`
    swapped_read_depths: true,
    stops_without_flushing: true,
    keeps_completions: true,
    // `a_read_under_way_sees_nothing_that_is_written_after_a_thaw`
    reads_after_deregistration: true,
    // In every rdma-core up to 64. `a_thousand_queue_pairs_fit_in_one_context`
    unmappable_offset: true,
    ..CAUTIOUS
};

/// NVIDIA Connect-IB, ConnectX-4 and later.
const MLX5: Quirks = Quirks {
    name: "mlx5",
    wr_api: true,
    keeps_failed_posts: false,
    connection_depth: 64,
    scatters_to_cqe: true,
    has_mlx5dv: true,
    // In rdma-core 44 as in 65. `a_shared_domain_is_named_by_a_file_and_its_queue_pairs_by_number`
    crashes_closing_opened_qp: true,
    thread_domains: true,
    ..CAUTIOUS
};

/// Mellanox ConnectX-3 and earlier, including the cards that mthca drives.
const MLX4: Quirks = Quirks { name: "mlx4", keeps_failed_posts: false, timestamp_hides_source: true, ..CAUTIOUS };

/// Broadcom NetXtreme-E. Its kernel driver reports these features for the kernel's own use.
const BNXT_RE: Quirks = Quirks { name: "bnxt_re", lacks: WINDOWS.union(Features::SEND_WITH_INVALIDATE), ..CAUTIOUS };

/// Chelsio. Its kernel driver reports memory windows, which the provider cannot allocate.
const CXGB4: Quirks = Quirks { name: "cxgb4", lacks: WINDOWS, ..CAUTIOUS };

/// AWS Elastic Fabric Adapter, whose transport is neither InfiniBand nor iWARP.
const EFA: Quirks = Quirks {
    name: "efa",
    adds: Features::IMMEDIATES.union(Features::UNRELIABLE),
    has_efadv: true,
    own_link_layer: true,
    max_qp_number: 0xffff,
    vague_statuses: true,
    keeps_failed_posts: false,
    refuses_send_flags: true,
    ignores_solicited: true,
    // `a_dropped_queue_pair_returns_every_buffer_and_spares_its_successor`
    stale_entries: true,
    // `a_completion_queue_that_could_overflow_is_refused`
    overflows_silently: true,
    // The provider keeps its ring's phase and its list of free `wr_id` places, and may then use one place twice.
    cannot_reset: true,
    ..CAUTIOUS
};

/// Intel E810 and X722. The driver treats RESET as the error state, and never leaves it.
const IRDMA: Quirks = Quirks { name: "irdma", keeps_failed_posts: false, cannot_reset: true, ..CAUTIOUS };

/// Microsoft Azure Network Adapter.
const MANA: Quirks = Quirks { name: "mana", lacks: Features::UNRELIABLE, ignores_inline: true, ..CAUTIOUS };

const WINDOWS: Features = Features::WINDOWS_TYPE_1.union(Features::WINDOWS_TYPE_2);

impl Quirks {
    /// Looks a device up by its vendor, its part number and its transport.
    pub(crate) fn of(attr: &sys::ibv_device_attr, transport: sys::ibv_transport_type) -> Self {
        let provider = match (attr.vendor_id, attr.vendor_part_id) {
            (0xff_ffff, _) => RXE,
            (0x62_6d74, _) => SIW,
            (0x02c9, 0x1002..=0x1010 | 0x5000..=0x6fff) => MLX4,
            (0x02c9, _) => MLX5,
            (0x14e4, _) => BNXT_RE,
            (0x1425, _) => CXGB4,
            (0x1d0f, _) => EFA,
            (0x8086, _) => IRDMA,
            (0x1414, _) => MANA,
            // MANA names no vendor on Linux 6.12. Unlike an old rxe, it has no shared receive queues.
            (0, _) if attr.max_srq == 0 => MANA,
            (0, _) => NO_VENDOR,
            _ => CAUTIOUS,
        };
        let implied = match transport {
            sys::IBV_TRANSPORT_IB => {
                let connections = Features::RELIABLE | Features::CONNECT_BY_HAND | Features::ACCEPTOR_SENDS_FIRST;
                connections | Features::READ_INTO_BUF | Features::IMMEDIATES | Features::UNRELIABLE
            }
            sys::IBV_TRANSPORT_IWARP => Features::RELIABLE,
            _ => return provider,
        };
        Self { adds: provider.adds | implied, ordered: true, ..provider }
    }
}

/// How many bytes of private data go with a connection request, an acceptance and a rejection.
pub(crate) fn private_data_limits(transport: sys::ibv_transport_type) -> [usize; 3] {
    // iWARP allows more, but librdmacm's length is one byte, and siw's own header takes four of the 255.
    if transport == sys::IBV_TRANSPORT_IWARP { [251; 3] } else { [56, 196, 148] }
}

/// The kernel module that adds RDMA to the cards of a PCI driver.
pub(crate) fn rdma_module_for(pci_driver: &str) -> Option<&'static str> {
    Some(match pci_driver {
        "mlx5_core" => "mlx5_ib",
        "mlx4_core" => "mlx4_ib",
        "ice" | "i40e" => "irdma",
        "bnxt_en" => "bnxt_re",
        "cxgb4" => "iw_cxgb4",
        "qede" => "qedr",
        _ => return None,
    })
}
