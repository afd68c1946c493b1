//! What a device can do, as numbers and flags.

use std::ops::RangeInclusive;

use crate::provider::{self, Features, Quirks};
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The transport protocol of a device. To learn what a device can do, test its [`Features`] instead.
    #[doc(alias("ibv_transport_type", "ibv_node_type_str"))]
    Protocol(i32) {
        /// The InfiniBand transport, which RoCE uses too.
        #[doc(alias = "IBV_TRANSPORT_IB")]
        INFINIBAND = sys::IBV_TRANSPORT_IB,
        /// iWARP, over TCP.
        #[doc(alias = "IBV_TRANSPORT_IWARP")]
        IWARP = sys::IBV_TRANSPORT_IWARP,
        /// AWS's Elastic Fabric Adapter, for which verbs has no name.
        #[doc(alias = "IBV_TRANSPORT_UNSPECIFIED")]
        EFA = sys::IBV_TRANSPORT_UNSPECIFIED,
    }
}

/// A device's limits and features; from [`Context::capabilities`](crate::Context::capabilities).
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias("ibv_device_attr", "ibv_device_attr_ex"))]
pub struct Capabilities {
    /// The features that the device has.
    pub features: Features,
    /// The most segments (scatter/gather entries) in one SEND, WRITE or receive.
    pub max_sge: u32,
    /// The most segments in one READ.
    pub max_sge_rd: u32,
    /// The most READs and atomics that one queue pair can have outstanding, in each direction.
    pub max_read_depth: u8,
    /// The most bytes in one work request. If the ports differ, this is the lowest of their limits.
    pub max_message: u32,
    /// The most bytes in one READ or WRITE. That is `max_message` too, except on EFA, whose SENDs are far shorter.
    #[doc(alias = "max_rdma_size")]
    pub max_one_sided: u32,
    /// The most work requests in one send or receive queue.
    pub max_qp_depth: u32,
    /// The most entries in one completion queue.
    pub max_cq_depth: u32,
    /// The most work requests in one shared receive queue.
    pub max_srq_depth: u32,
    /// The most segments in one work request on a shared receive queue.
    pub max_srq_sge: u32,
    /// The most queue pairs on the device.
    pub max_qps: u32,
    /// The most memory regions on the device.
    pub max_mrs: u32,
    /// The most bytes in one memory region.
    pub max_mr_size: u64,
    /// The size in bytes of the device's own memory.
    pub max_device_memory: u64,
    /// The rate limits that a queue pair can be given, in kilobits a second.
    pub rate_limits: RangeInclusive<u32>,
    /// The most bytes of private data in a connection request.
    pub max_connect_data: usize,
    /// The most bytes of private data in an acceptance.
    pub max_accept_data: usize,
    /// The most bytes of private data in a rejection.
    pub max_reject_data: usize,
    /// The number of ports. They are numbered from 1.
    pub ports: u8,
    /// The number of interrupt vectors for completion events.
    pub completion_vectors: u32,
    /// The transport protocol.
    pub protocol: Protocol,
    /// The vendor's IEEE identifier.
    pub vendor_id: u32,
    /// The vendor's part number.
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

    pub(super) fn new(
        ex: &sys::ibv_device_attr_ex,
        transport: sys::ibv_transport_type,
        quirks: Quirks,
        max_message: u32,
        vectors: i32,
    ) -> Self {
        let attr = &ex.orig_attr;
        let count = |value: i32| value.max(0).unsigned_abs();
        let [max_connect_data, max_accept_data, max_reject_data] = provider::private_data_limits(transport);
        let firmware: Vec<_> = attr.fw_ver.iter().map(|c| c.to_ne_bytes()[0]).take_while(|&byte| byte != 0).collect();
        Self {
            features: provider::features(ex, quirks),
            max_sge: count(attr.max_sge),
            // Drivers that leave it zero still read into one segment.
            max_sge_rd: count(attr.max_sge_rd).max(1),
            // 255 means "the most" to librdmacm.
            max_read_depth: count(attr.max_qp_rd_atom.min(attr.max_qp_init_rd_atom)).min(254) as u8,
            max_message,
            max_one_sided: quirks.max_one_sided.unwrap_or(max_message),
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
            protocol: Protocol(transport),
            vendor_id: attr.vendor_id,
            part_id: attr.vendor_part_id,
            firmware: String::from_utf8_lossy(&firmware).into(),
        }
    }
}
