//! Working out a device's features.

use super::features::Features;
use super::quirks::Quirks;
use crate::sys;

/// What the device reports, corrected by what is known of its transport and its provider.
pub(crate) fn features(ex: &sys::ibv_device_attr_ex, quirks: Quirks) -> Features {
    let attr = &ex.orig_attr;
    let flag = |flags: u32| attr.device_cap_flags & flags != 0;
    // The specification promises the first, and any card has the second.
    let mut features = Features::TRUE_READ_STATUS | Features::OFFLOAD | quirks.adds;
    for (feature, is_reported) in [
        (Features::ATOMICS, attr.atomic_cap != sys::IBV_ATOMIC_NONE),
        (Features::WINDOWS_TYPE_1, flag(sys::IBV_DEVICE_MEM_WINDOW)),
        (Features::WINDOWS_TYPE_2, flag(sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B)),
        (Features::SEND_WITH_INVALIDATE, flag(sys::IBV_DEVICE_MEM_MGT_EXTENSIONS)),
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
    ] {
        features.set(feature, is_reported || quirks.adds.contains(feature));
    }
    // A datagram's routing header takes a segment of its own.
    if attr.max_sge < 2 {
        features.remove(Features::UNRELIABLE);
    }
    features - quirks.lacks
}
