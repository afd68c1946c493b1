//! What a slot says of its request.

use crate::completion::Op;

/// How a slot is to be retired.
pub(crate) mod class {
    /// As `SIGNALLED`, for a request that has exactly one `Buf` and no pin; also such a receive with no routing header.
    pub(crate) const LONE: u8 = 1;
    /// A signalled request that follows no unsignalled one, or a receive with no `Buf` and no routing header.
    pub(crate) const SIGNALLED: u8 = 2;
    /// Unsignalled requests that no signalled one shares the slot with.
    pub(crate) const UNSIGNALLED: u8 = 3;
    /// A signalled request after unsignalled ones, in its own slot or in earlier ones, which finish with it.
    pub(crate) const AFTER_RUN: u8 = 4;
    /// Any other receive.
    pub(crate) const RECV: u8 = 5;
    /// A signalled request on a memory window. It may follow a run.
    pub(crate) const LEASE: u8 = 6;
    pub(crate) const MARKER: u8 = 7;
}

/// A slot's class and operation, and whether it has a pin.
///
/// For the commonest requests it is laid out as the status and opcode that their success has in an `ibv_wc`, so that
/// one comparison shows the poller that nothing is out of the ordinary. Every other state is in the place of the
/// status, as one that no device reports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct State(pub(crate) u64);

impl State {
    const TAGGED: u32 = 0x7f00_0000;
    const PINNED: u32 = 1 << 16;
    pub(crate) const FREE: Self = Self::of_entry(Self::TAGGED, 0);

    /// The state that expects this status and opcode.
    #[inline(always)]
    pub(crate) const fn of_entry(status: u32, opcode: u32) -> Self {
        Self(status as u64 | (opcode as u64) << 32)
    }

    #[inline(always)]
    pub(crate) fn new(class: u8, op: Op, pinned: bool) -> Self {
        if class == class::LONE {
            return Self::of_entry(0, op as u32);
        }
        Self::of_entry(Self::TAGGED | if pinned { Self::PINNED } else { 0 } | (op as u32) << 8 | u32::from(class), 0)
    }

    #[inline(always)]
    fn is_tagged(self) -> bool {
        self.0 as u32 != 0
    }

    #[inline(always)]
    pub(crate) fn is_pinned(self) -> bool {
        self.0 as u32 & Self::PINNED != 0
    }

    #[inline(always)]
    pub(crate) fn class(self) -> u8 {
        if self.is_tagged() { self.0 as u8 } else { class::LONE }
    }

    #[inline(always)]
    pub(crate) fn op(self) -> Op {
        Op::from_code((self.0 >> 8 | self.0 >> 32) as u8)
    }

    #[inline(always)]
    pub(crate) fn is_free(self) -> bool {
        self == Self::FREE
    }
}
