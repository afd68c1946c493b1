//! What a slot says of its request.

use crate::completion::Op;

/// How a slot is to be emptied.
pub(super) mod class {
    /// As `SIGNALLED`, for a request with exactly one `Buf` and no attachment or routing header. Receives too.
    pub(in crate::ledger) const LONE: u8 = 1;
    /// A signalled request that follows no unsignalled one, or a receive with no `Buf` and no routing header.
    pub(in crate::ledger) const SIGNALLED: u8 = 2;
    /// Unsignalled requests that no signalled one shares the slot with.
    pub(in crate::ledger) const UNSIGNALLED: u8 = 3;
    /// A signalled request after a *run* of unsignalled ones, in its own slot or in earlier ones, which finish with it.
    pub(in crate::ledger) const AFTER_RUN: u8 = 4;
    /// Any other receive.
    pub(in crate::ledger) const RECV: u8 = 5;
    /// A signalled request on a memory window. It may follow a run.
    pub(in crate::ledger) const WINDOW: u8 = 6;
    pub(in crate::ledger) const MARKER: u8 = 7;
}

/// Which of its queue's attachments a request uses: none, the one with this number, or any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Uses(pub(super) u32);

impl Uses {
    pub(crate) const NONE: Self = Self(0);
    pub(super) const ANY: Self = Self(u32::MAX);

    /// What a request uses whose parts use `self` and `other`.
    #[inline(always)]
    pub(crate) fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::NONE, one) | (one, Self::NONE) => one,
            _ if self == other => self,
            _ => Self::ANY,
        }
    }
}

/// A slot's class and operation, and whether it uses an attachment.
///
/// The state of a `LONE` slot is laid out as the status and opcode that its success has in a completion entry, so that
/// one comparison shows the poller that nothing is out of the ordinary. Every other state is in the place of the
/// status, as one that no device reports.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct State(pub(super) u64);

impl State {
    const TAGGED: u32 = 0x7f00_0000;
    const ATTACHED: u32 = 1 << 16;
    pub(super) const FREE: Self = Self::expecting(Self::TAGGED, 0);

    #[inline(always)]
    pub(super) const fn expecting(status: u32, opcode: u32) -> Self {
        Self(status as u64 | (opcode as u64) << 32)
    }

    #[inline(always)]
    pub(super) fn new(class: u8, op: Op, attached: bool) -> Self {
        if class == class::LONE {
            return Self::expecting(0, op as u32);
        }
        let attached = if attached { Self::ATTACHED } else { 0 };
        Self::expecting(Self::TAGGED | attached | (op as u32) << 8 | u32::from(class), 0)
    }

    #[inline(always)]
    pub(super) fn is_attached(self) -> bool {
        self.0 as u32 & Self::ATTACHED != 0
    }

    /// The class, or zero for `LONE`, which spares a test.
    #[inline(always)]
    pub(super) fn tag(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub(super) fn class(self) -> u8 {
        if self.0 as u32 != 0 { self.tag() } else { class::LONE }
    }

    #[inline(always)]
    pub(super) fn op(self) -> Op {
        Op::from_code((self.0 >> 8 | self.0 >> 32) as u8)
    }

    #[inline(always)]
    pub(super) fn is_free(self) -> bool {
        self == Self::FREE
    }
}
