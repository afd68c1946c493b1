//! A completion queue entry, as the data path hands it to the ledger.

/// A bit of [`Cqe::flags`] that is the crate's own.
pub(crate) const IS_DATAGRAM: u32 = 1 << 31;

/// What the device reported about one work request. Statuses, opcodes and flags have the values of verbs.
///
/// The layout is that of `ibv_wc`, so that a provider can fill these in place. Any other data path writes the fields.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(crate) struct Cqe {
    /// What the ledger called the request when it was posted.
    pub(crate) id: u64,
    pub(crate) status: u32,
    pub(crate) opcode: u32,
    pub(crate) vendor_error: u32,
    pub(crate) len: u32,
    /// The immediate value in network order, or the invalidated rkey.
    pub(crate) word: u32,
    pub(crate) qp_num: u32,
    pub(crate) source_qp: u32,
    pub(crate) flags: u32,
    pub(crate) pkey_index: u16,
    pub(crate) lid: u16,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
}

/// What an extended completion queue reports besides. A value that the queue was not created with is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extras {
    pub(crate) ticks: u64,
    pub(crate) wall_clock_nanos: u64,
    pub(crate) flow_tag: u32,
    pub(crate) vlan: u16,
}
