//! What an EFA device says of itself beyond verbs. The instance type, the kernel and rdma-core each limit it.

use super::features::Features;
use super::quirks::Quirks;
use crate::sys;

/// `struct efadv_device_attr`. An older libefa leaves the fields that it does not know as zeros.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct EfaAttr {
    comp_mask: u64,
    max_depths: [u32; 2],
    max_segments: [u16; 2],
    inline_size: u16,
    inline_size_of_long_entries: u16,
    capabilities: u32,
    max_rdma_size: u32,
}

impl Quirks {
    /// Adds SRD, as far as the device has it. `part` is its PCI device ID, and `is_recent` says that libefa is of
    /// rdma-core 63 or later.
    pub(crate) fn with_efa(self, attr: &EfaAttr, part: u32, is_recent: bool) -> Self {
        let [read, rnr_retry, _, write] = [0, 1, 2, 3].map(|bit| attr.capabilities & 1 << bit != 0);
        let mut adds = self.adds | Features::SCALABLE | Features::READ_INTO_BUF;
        adds.set(Features::SCALABLE_READ, read);
        adds.set(Features::SCALABLE_WRITE, write);
        Self {
            adds,
            max_one_sided: Some(attr.max_rdma_size),
            default_inline: self.default_inline.min(attr.inline_size.into()),
            fixed_rnr_retries: !rnr_retry,
            // An older one does not poll a ring of the completion queue that no queue pair uses.
            hides_stale_entries: !is_recent,
            // The first generation splits a completion queue into several rings, and libefa does not tell how many.
            efa_rings: is_recent && part != 0xefa0,
            ..self
        }
    }
}

/// The status of a failed completion on EFA. An older provider reports the card's newer codes as general errors.
pub(crate) fn efa_status(status: u32, vendor_error: u32) -> u32 {
    match (status, vendor_error) {
        (sys::IBV_WC_GENERAL_ERR, 7) => sys::IBV_WC_REM_ACCESS_ERR,
        (sys::IBV_WC_GENERAL_ERR, 14) => sys::IBV_WC_REM_OP_ERR,
        (sys::IBV_WC_GENERAL_ERR, 15) => sys::IBV_WC_RESP_TIMEOUT_ERR,
        _ => status,
    }
}
