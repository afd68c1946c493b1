//! What a device can do, as numbers and flags.

use std::ops::RangeInclusive;

use super::list::Protocol;
use crate::provider::{self, Features, Quirks};
use crate::sys;
use crate::util::string;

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

    pub(super) fn new(
        ex: &sys::ibv_device_attr_ex,
        protocol: Protocol,
        quirks: Quirks,
        max_message: u32,
        vectors: i32,
    ) -> Self {
        let attr = &ex.orig_attr;
        let count = |value: i32| value.max(0).unsigned_abs();
        let [max_connect_data, max_accept_data, max_reject_data] = provider::private_data_limits(protocol.0);
        Self {
            features: provider::features(ex, quirks),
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
