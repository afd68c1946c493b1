//! Pages of a pool, attached to one queue.

use std::ops::Range;
use std::sync::Arc;

use super::attach::Span;
use super::segments::{Gather, Scatter};
use crate::error::{Result, error};
use crate::ledger::{Attachments, Hold};
use crate::memory::pool::{InFlight, List};
use crate::memory::{DeviceRegion, Frozen, Pd, Registration};
use crate::sys;
use crate::util::debug_as;

/// Pages that work requests on one queue pair can use; from [`QpControl::attach_pages`](crate::QpControl::attach_pages).
///
/// The pages stay [in flight](InFlight) until this has been dropped and the queue pair has no request that names them,
/// in the way of an [`Attached`](crate::Attached) region.
pub struct AttachedPages {
    list: Arc<List>,
    hold: Hold,
    addr: u64,
    lkey: u32,
    remotely_writable: bool,
    is_read_only: bool,
}

impl AttachedPages {
    pub(crate) fn new(queue: &Arc<Attachments>, pd: &Pd, pages: &InFlight) -> Result<Self> {
        let list = pages.share();
        let Some(&Registration { addr, lkey, flags, .. }) = list.registration(pd) else {
            return Err(error!(InvalidInput, "cannot attach pages unless their pool is in the queue pair's domain"));
        };
        let (remotely_writable, is_read_only) = (flags & sys::IBV_ACCESS_REMOTE_WRITE != 0, pages.is::<Frozen>());
        Ok(Self { hold: queue.hold(list.clone()), list, addr, lkey, remotely_writable, is_read_only })
    }

    /// Names `range` of the pool as the data of a SEND or a WRITE. It must lie within the [run](InFlight::runs) that has
    /// the index `run`.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if it does not.
    #[inline(always)]
    pub fn source(&self, run: usize, range: Range<usize>) -> Result<impl Gather + '_> {
        self.span(run, range)
    }

    /// Like [`source`](Self::source), as the destination of a READ or a receive. The limits on receiving into a
    /// [`DeviceRegion`] hold for every pool.
    ///
    /// # Errors
    /// As for [`source`](Self::source), or [`InvalidInput`](crate::ErrorKind::InvalidInput) for a read-only pool.
    #[inline(always)]
    pub fn sink(&self, run: usize, range: Range<usize>) -> Result<impl Scatter + '_> {
        if self.is_read_only {
            return Err(error!(InvalidInput, "the device cannot write to the pages of a read-only pool").vouched());
        }
        self.span(run, range)
    }

    /// The span is that of a device region, so that no provider copies to or from it with the CPU.
    #[inline(always)]
    fn span(&self, run: usize, range: Range<usize>) -> Result<Span<'_, DeviceRegion>> {
        self.list.check(run, &range)?;
        let Self { hold: Hold { queue, uses, .. }, lkey, remotely_writable, .. } = *self;
        let (addr, len) = (self.addr + range.start as u64, range.end - range.start);
        Ok(Span { addr, len, lkey, queue, uses, remotely_writable, region: std::marker::PhantomData })
    }
}

debug_as!([] AttachedPages, "AttachedPages", |this| is_read_only: this.is_read_only);
