//! Addressing the peers of an SRD queue pair.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use super::control::QpControl;
use super::endpoint::Endpoint;
use crate::datapath::ah_number;
use crate::error::Result;
use crate::request::{Destination, Scalable};

/// A Q_Key of 24 bits that no recent queue pair of this process had, and most likely none of another process.
///
/// EFA gives a queue pair's number out again at once. Only the Q_Key keeps the next owner from taking the packets that
/// are still on their way to the last.
pub(super) fn fresh_qkey() -> u32 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(RandomState::new().hash_one(()) as u32));
    // A forked child goes on from its parent's count.
    NEXT.fetch_add(1, Ordering::Relaxed).wrapping_add(std::process::id().wrapping_mul(0x9e_3779)) & 0xff_ffff
}

impl QpControl<Scalable> {
    /// Prepares this queue pair for sending to the one at `peer`. This creates an address handle, which takes a system
    /// call, so keep the result.
    ///
    /// **A READ or a WRITE needs a destination on both sides.** EFA refuses one unless its target has a destination
    /// for the initiator's device too, and keeps it alive.
    ///
    /// For a peer that does not use this crate, give its Q_Key to [`Endpoint::new`] in place of the sequence number.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `peer` has no GID, or a number of more than 16 bits.
    /// - [`Unreachable`](crate::ErrorKind::Unreachable) if the device refuses the GID.
    #[doc(alias("ibv_create_ah", "efadv_query_ah"))]
    pub fn destination_of(&self, peer: &Endpoint) -> Result<Destination> {
        let context = self.pd().context();
        context.within("a queue pair's number", peer.qp_num, 0, context.quirks().max_qp_number)?;
        let ah = self.pd().create_ah(&self.path_to(peer)?)?;
        let number =
            ah_number(&ah.0).map_err(|errno| context.failed(errno, "efadv_query_ah", "query an address handle"))?;
        Ok(Destination::new(&self.shared().attachments, (ah.clone(), ah.as_raw(), number), peer.qp_num, peer.psn))
    }
}
