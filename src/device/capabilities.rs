//! What a device can do, as numbers and flags.

use std::ops::RangeInclusive;

use super::list::Protocol;
use crate::provider::Provider;
use crate::sys;
use crate::util::string;

bitflags::bitflags! {
    /// The features that a device may have or lack.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Features: u64 {
        /// Compare-and-swap and fetch-and-add.
        const ATOMICS = 1 << 0;
        /// SEND and WRITE with an immediate value.
        const IMMEDIATES = 1 << 1;
        /// Memory windows of type 1.
        const WINDOWS_TYPE_1 = 1 << 2;
        /// Memory windows of type 2, and invalidating them locally.
        const WINDOWS_TYPE_2 = 1 << 3;
        /// SEND with invalidate.
        const SEND_WITH_INVALIDATE = 1 << 4;
        /// Completion timestamps.
        const TIMESTAMPS = 1 << 5;
        /// A READ can land in memory that peers cannot write, so in a [`Buf`](crate::Buf). Without this flag its
        /// destination must be remotely writable: a [`Shared`](crate::Shared) with `Access::REMOTE_WRITE`.
        const READ_INTO_BUF = 1 << 6;
        /// Queue pairs can be connected by exchanging an [`Endpoint`](crate::Endpoint), without rdma_cm.
        const CONNECT_BY_HAND = 1 << 7;
        /// Unreliable connected (UC) and datagram (UD) queue pairs. Some cards lack the first all the same.
        #[doc(alias = "ibv_is_qpt_supported")]
        const UNRELIABLE = 1 << 8;
        /// Multicast groups.
        const MULTICAST = 1 << 9;
        /// Shared receive queues.
        const SRQ = 1 << 10;
        /// Resizing shared receive queues.
        const SRQ_RESIZE = 1 << 11;
        /// Extended reliable connections.
        const XRC = 1 << 12;
        /// On-demand paging.
        const ON_DEMAND_PAGING = 1 << 13;
        /// Memory on the device.
        const DEVICE_MEMORY = 1 << 14;
        /// Raw packet queue pairs, and flow steering.
        const FLOW_STEERING = 1 << 15;
        /// Moderation of completion events.
        const CQ_MODERATION = 1 << 16;
        /// The accepting side may send before the connecting side has.
        const ACCEPTOR_SENDS_FIRST = 1 << 17;
        /// On-demand paging of the whole address space.
        const IMPLICIT_PAGING = 1 << 18;
        /// Limiting the rate at which a queue pair sends.
        const RATE_LIMIT = 1 << 19;
        /// A READ or an atomic that reports success has all of its bytes. rxe lacks this when packets are lost, repeated
        /// or reordered. [`Connection`](crate::Connection) takes these precautions by itself:
        ///
        /// - rxe can report success for a part of a READ, and fail the queue pair just afterwards. Trust a READ of
        ///   more than one packet once a later request has succeeded too.
        /// - It can report success for an atomic that follows a SEND or a WRITE, and not store the old value. Fill
        ///   the place for that with random bytes first, and distrust a result that equals them.
        const TRUE_READ_STATUS = 1 << 20;
        /// The device moves data by itself. rxe and siw do so in threads of the kernel's, which a program that polls
        /// busily holds up unless it calls [`yield_now`](std::thread::yield_now) now and then.
        const OFFLOAD = 1 << 21;
        /// Reliable connected (RC) queue pairs, and rdma_cm. AWS's EFA has neither.
        const RELIABLE = 1 << 22;
    }
}

/// A device's limits and features.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias("ibv_device_attr", "ibv_device_attr_ex"))]
pub struct Capabilities {
    /// What the device has.
    pub features: Features,
    /// Segments in one SEND, WRITE or receive.
    pub max_sge: u32,
    /// Segments in one READ.
    pub max_sge_rd: u32,
    /// READs and atomics that one queue pair can have under way, in each direction.
    pub max_read_depth: u8,
    /// Bytes in one request, on the port that takes fewest.
    pub max_message: u32,
    /// Requests in one send or receive queue.
    pub max_qp_depth: u32,
    /// Entries in one completion queue.
    pub max_cq_depth: u32,
    /// Requests in one shared receive queue.
    pub max_srq_depth: u32,
    /// Segments in one request to a shared receive queue.
    pub max_srq_sge: u32,
    /// Queue pairs on the device.
    pub max_qps: u32,
    /// Regions on the device.
    pub max_mrs: u32,
    /// Bytes in one region.
    pub max_mr_size: u64,
    /// Bytes of memory on the device.
    pub max_device_memory: u64,
    /// The kilobits a second that a queue pair's rate can be limited to.
    pub rate_limits: RangeInclusive<u32>,
    /// Bytes of private data with a connection request.
    pub max_connect_data: usize,
    /// Bytes of private data with an acceptance.
    pub max_accept_data: usize,
    /// Bytes of private data with a rejection.
    pub max_reject_data: usize,
    /// The number of ports. They count from 1.
    pub ports: u8,
    /// The number of interrupt vectors for completion events.
    pub completion_vectors: u32,
    /// The protocol on the wire.
    pub protocol: Protocol,
    /// The maker's IEEE identifier.
    pub vendor_id: u32,
    /// The maker's number for the model.
    pub part_id: u32,
    /// The firmware's version.
    pub firmware: String,
}

impl Capabilities {
    /// Whether the device has all of `features`.
    #[inline]
    pub fn has(&self, features: Features) -> bool {
        self.features.contains(features)
    }

    pub(super) fn new(ex: &sys::ibv_device_attr_ex, protocol: Protocol, max_message: u32, vectors: i32) -> Self {
        let attr = &ex.orig_attr;
        let count = |value: i32| value.max(0).unsigned_abs();
        // iWARP allows more, but librdmacm's length is one byte, and siw's own header takes four of those.
        let [max_connect_data, max_accept_data, max_reject_data] =
            if protocol == Protocol::IWARP { [251; 3] } else { [56, 196, 148] };
        Self {
            features: features(ex, protocol),
            max_sge: count(attr.max_sge),
            // Drivers that leave it zero still read into one segment.
            max_sge_rd: count(attr.max_sge_rd).max(1),
            // 255 means "the most" to librdmacm.
            max_read_depth: count(attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom)).min(254) as u8,
            max_message,
            max_qp_depth: count(attr.max_qp_wr),
            max_cq_depth: count(attr.max_cqe),
            max_srq_depth: count(attr.max_srq_wr),
            max_srq_sge: count(attr.max_srq_sge),
            max_qps: count(attr.max_qp),
            max_mrs: count(attr.max_mr),
            max_mr_size: attr.max_mr_size,
            max_device_memory: ex.max_dm_size,
            rate_limits: ex.packet_pacing_caps.qp_rate_limit_min..=ex.packet_pacing_caps.qp_rate_limit_max,
            max_connect_data,
            max_accept_data,
            max_reject_data,
            ports: attr.phys_port_cnt,
            completion_vectors: count(vectors),
            protocol,
            vendor_id: attr.vendor_id,
            part_id: attr.vendor_part_id,
            // SAFETY: providers write the version with `snprintf`.
            firmware: unsafe { string(attr.fw_ver.as_ptr()) },
        }
    }
}

fn features(ex: &sys::ibv_device_attr_ex, protocol: Protocol) -> Features {
    let attr = &ex.orig_attr;
    let flag = |flags: u32| attr.device_cap_flags & flags != 0;
    let (provider, is_infiniband) = (Provider::of(attr), protocol == Protocol(sys::IBV_TRANSPORT_IB));
    let has_datagrams = (is_infiniband && provider != Provider::Mana) || provider == Provider::Efa;
    // The flags are the kernel driver's, which can do more for the kernel than these providers can for a program.
    let has_windows = !matches!(provider, Provider::BnxtRe | Provider::Cxgb4);
    let windows = |flags: u32| has_windows && flag(flags);
    [
        (Features::RELIABLE, is_infiniband || protocol == Protocol::IWARP),
        (Features::READ_INTO_BUF | Features::CONNECT_BY_HAND | Features::ACCEPTOR_SENDS_FIRST, is_infiniband),
        (Features::IMMEDIATES, is_infiniband || provider == Provider::Efa),
        // A datagram's routing header takes a segment of its own.
        (Features::UNRELIABLE, has_datagrams && attr.max_sge > 1),
        (Features::TRUE_READ_STATUS, provider != Provider::Rxe),
        (Features::OFFLOAD, !matches!(provider, Provider::Rxe | Provider::Siw)),
        (Features::ATOMICS, attr.atomic_cap != sys::IBV_ATOMIC_NONE),
        (Features::WINDOWS_TYPE_1, windows(sys::IBV_DEVICE_MEM_WINDOW)),
        (Features::WINDOWS_TYPE_2, windows(sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B)),
        (Features::SEND_WITH_INVALIDATE, flag(sys::IBV_DEVICE_MEM_MGT_EXTENSIONS) && provider != Provider::BnxtRe),
        (Features::TIMESTAMPS, ex.completion_timestamp_mask != 0 && ex.hca_core_clock != 0),
        (Features::MULTICAST, attr.max_mcast_grp > 0),
        (Features::SRQ, attr.max_srq > 0),
        (Features::SRQ_RESIZE, flag(sys::IBV_DEVICE_SRQ_RESIZE)),
        (Features::XRC, flag(sys::IBV_DEVICE_XRC)),
        (Features::ON_DEMAND_PAGING, ex.odp_caps.general_caps & u64::from(sys::IBV_ODP_SUPPORT) != 0),
        (Features::IMPLICIT_PAGING, ex.odp_caps.general_caps & u64::from(sys::IBV_ODP_SUPPORT_IMPLICIT) != 0),
        (Features::RATE_LIMIT, ex.packet_pacing_caps.qp_rate_limit_max > 0),
        (Features::DEVICE_MEMORY, ex.max_dm_size > 0),
        (Features::FLOW_STEERING, flag(sys::IBV_DEVICE_MANAGED_FLOW_STEERING)),
        (Features::CQ_MODERATION, ex.cq_mod_caps.max_cq_count > 0),
    ]
    .into_iter()
    .filter_map(|(feature, present)| present.then_some(feature))
    .collect()
}
