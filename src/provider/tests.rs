//! The table, against devices that are only their attributes.

use super::quirks::CAUTIOUS;
use super::{Features, Quirks, features};
use crate::sys::{self, IBV_TRANSPORT_IB as IB, IBV_TRANSPORT_IWARP as IWARP, IBV_TRANSPORT_UNSPECIFIED as OTHER};

const UNKNOWN_VENDOR: u32 = 0x12_3456;
const VENDORS: [u32; 10] = [0xff_ffff, 0x62_6d74, 0x02c9, 0x14e4, 0x1425, 0x1d0f, 0x8086, 0x1414, 0, UNKNOWN_VENDOR];

/// A device that sets every capability flag.
fn device(vendor_id: u32) -> sys::ibv_device_attr {
    sys::ibv_device_attr { vendor_id, device_cap_flags: u32::MAX, max_sge: 4, max_srq: 1, ..Default::default() }
}

fn features_of(orig_attr: sys::ibv_device_attr, transport: sys::ibv_transport_type) -> Features {
    features(&sys::ibv_device_attr_ex { orig_attr, ..Default::default() }, Quirks::of(&orig_attr, transport))
}

#[test]
fn providers_are_told_apart() {
    let names = VENDORS.map(|vendor| Quirks::of(&device(vendor), IB).name);
    assert_eq!(names, ["rxe", "siw", "mlx5", "bnxt_re", "cxgb4", "efa", "irdma", "mana", "unknown", "unknown"]);
    for (vendor_part_id, name) in [(0x1003, "mlx4"), (0x673c, "mlx4"), (0x1011, "mlx5"), (0xa2d6, "mlx5")] {
        assert_eq!(Quirks::of(&sys::ibv_device_attr { vendor_part_id, ..device(0x02c9) }, IB).name, name);
    }
    assert_eq!(Quirks::of(&sys::ibv_device_attr { max_srq: 0, ..device(0) }, IB).name, "mana");
}

#[test]
fn an_unknown_provider_gets_no_shortcut() {
    assert_eq!(Quirks::of(&device(UNKNOWN_VENDOR), OTHER), CAUTIOUS);
    for quirks in [UNKNOWN_VENDOR, 0].map(|vendor| Quirks::of(&device(vendor), IB)) {
        assert!(quirks.keeps_failed_posts);
        assert!(!(quirks.wr_api || quirks.keeps_completions || quirks.stops_without_flushing || quirks.thread_domains));
    }
}

#[test]
fn a_device_with_no_vendor_is_guarded_like_rxe() {
    let quirks = Quirks::of(&device(0), IB);
    assert!(quirks.broken_next_poll && quirks.unbounded_windows && quirks.may_undo_reset);
}

#[test]
fn the_transport_decides_what_cannot_be_asked() {
    let of_infiniband = Features::READ_INTO_BUF | Features::CONNECT_BY_HAND | Features::IMMEDIATES;
    let all = of_infiniband | Features::RELIABLE;
    for (transport, expected) in [(IB, all), (IWARP, Features::RELIABLE), (OTHER, Features::empty())] {
        assert_eq!(features_of(device(UNKNOWN_VENDOR), transport) & all, expected);
        assert_eq!(Quirks::of(&device(UNKNOWN_VENDOR), transport).ordered, transport != OTHER);
    }
    assert_eq!(features_of(device(0x1d0f), OTHER) & all, Features::IMMEDIATES);
}

#[test]
fn the_device_decides_what_can_be_asked() {
    let asked = Features::WINDOWS_TYPE_1 | Features::XRC | Features::SRQ | Features::UNRELIABLE;
    assert!(features_of(device(0x02c9), IB).contains(asked));
    let bare = sys::ibv_device_attr { vendor_id: 0x02c9, max_sge: 1, ..Default::default() };
    assert!(!features_of(bare, IB).intersects(asked));
}

#[test]
fn the_table_overrules_a_flag_that_the_provider_does_not_honour() {
    let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2;
    for (vendor, lacking) in [
        (0x14e4, windows | Features::SEND_WITH_INVALIDATE),
        (0x1425, windows),
        (0x1414, Features::UNRELIABLE),
        (0xff_ffff, Features::OFFLOAD | Features::TRUE_READ_STATUS),
    ] {
        assert_eq!(features_of(device(UNKNOWN_VENDOR), IB) - features_of(device(vendor), IB), lacking, "{vendor:#x}");
    }
}

#[test]
fn every_entry_is_consistent() {
    for quirks in VENDORS.map(|vendor| Quirks::of(&device(vendor), OTHER)) {
        assert!((31..=64).contains(&quirks.connection_depth), "{}", quirks.name);
        assert!(!quirks.adds.intersects(quirks.lacks), "{}", quirks.name);
    }
}
