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

/// Pages that work requests on one queue pair can use; from
/// [`QpControl::attach_pages`](crate::QpControl::attach_pages).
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

/// One READ or WRITE of a list; for [`Qp::read_pages`](crate::Qp::read_pages) and
/// [`write_pages`](crate::Qp::write_pages).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PagePart {
    /// Where it starts in the pool.
    pub local: usize,
    /// Where it starts in the remote slice.
    pub remote: usize,
    /// The index of the [run](InFlight::runs) that it lies in.
    pub run: u32,
    /// Its length in bytes.
    pub len: u32,
}

impl PagePart {
    /// Its bytes in the pool, for [`AttachedPages::source`] and [`sink`](AttachedPages::sink).
    #[inline(always)]
    pub fn range(&self) -> Range<usize> {
        self.local..self.local.saturating_add(self.len as usize)
    }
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

    /// Names `range` of the pool as the data of a SEND or a WRITE. It must lie within the [run](InFlight::runs) that
    /// has the index `run`.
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

    /// The pool's address and lkey.
    pub(crate) fn address(&self) -> (u64, u32) {
        (self.addr, self.lkey)
    }

    /// Whether each part has from one to `most` bytes, which lie within its run and within `remote_len`.
    #[inline(always)]
    pub(crate) fn contain(&self, parts: &[PagePart], most: u32, remote_len: usize) -> bool {
        let runs = self.list.runs();
        for &PagePart { local, remote, run, len } in parts {
            let end = local.wrapping_add(len as usize);
            let is_in_run =
                runs.get(run as usize).is_some_and(|run| run.start <= local && local < end && end <= run.end);
            if !is_in_run || len > most || remote.checked_add(len as usize).is_none_or(|end| end > remote_len) {
                return false;
            }
        }
        true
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
