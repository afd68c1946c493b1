//! The operations of work requests.

use std::fmt;

/// The operation of a work request. The crate records it when you post, so it is right for failed requests too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("ibv_wc_opcode", "ibv_wc_read_opcode"))]
pub enum Op {
    /// A SEND.
    #[doc(alias = "IBV_WC_SEND")]
    Send = 0,
    /// A receive.
    #[doc(alias = "IBV_WC_RECV")]
    Recv = 128,
    /// An RDMA WRITE.
    #[doc(alias = "IBV_WC_RDMA_WRITE")]
    Write = 1,
    /// An RDMA READ.
    #[doc(alias = "IBV_WC_RDMA_READ")]
    Read = 2,
    /// A compare-and-swap.
    #[doc(alias = "IBV_WC_COMP_SWAP")]
    CompareSwap = 3,
    /// A fetch-and-add.
    #[doc(alias = "IBV_WC_FETCH_ADD")]
    FetchAdd = 4,
    /// The binding of a memory window, by [`lend`](crate::SendQueue::lend).
    #[doc(alias = "IBV_WC_BIND_MW")]
    Lend = 5,
    /// The invalidation of a memory window, by [`recall`](crate::SendQueue::recall).
    #[doc(alias = "IBV_WC_LOCAL_INV")]
    Recall = 6,
}

impl Op {
    /// Undoes `as u8`. The codes are those of `ibv_wc_opcode`.
    #[inline(always)]
    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            0 => Self::Send,
            1 => Self::Write,
            2 => Self::Read,
            3 => Self::CompareSwap,
            4 => Self::FetchAdd,
            5 => Self::Lend,
            6 => Self::Recall,
            _ => Self::Recv,
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Send => "a send",
            Self::Recv => "a receive",
            Self::Write => "a WRITE",
            Self::Read => "a READ",
            Self::CompareSwap => "a compare-and-swap",
            Self::FetchAdd => "a fetch-and-add",
            Self::Lend => "a window's binding",
            Self::Recall => "a window's invalidation",
        })
    }
}
