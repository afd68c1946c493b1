//! Faulting in the pages of an on-demand region before the device needs them.

use std::ops::RangeBounds;

use super::buf::Buf;
use super::frozen::Frozen;
use super::mr::Mr;
use super::registration::Registration;
use super::shared::Shared;
use crate::device::Features;
use crate::error::{Result, error};
use crate::sys;
use crate::util::within;

/// A segment's length has 32 bits.
const STEP: usize = 1 << 30;

/// Which pages of an on-demand region `prefetch` maps for the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_advise_mr_advice")]
pub enum Prefetch {
    /// Every page of the range, for reading.
    Read,
    /// Every page of the range, for reading and writing.
    Write,
    /// Only the pages that are in memory already.
    Resident,
}

impl Registration {
    /// `range` is within the `len` bytes at `addr`.
    fn prefetch(
        &self,
        (addr, len): (u64, usize),
        range: impl RangeBounds<usize>,
        what: Prefetch,
        wait: bool,
    ) -> Result<()> {
        let context = self.pd.context();
        context.require(Features::ON_DEMAND_PAGING, "on-demand paging")?;
        if self.flags & sys::IBV_ACCESS_ON_DEMAND == 0 {
            return Err(error!(InvalidInput, "cannot prefetch a pinned region: make it with MrBuilder::on_demand"));
        }
        let range = within(range, len, "region")?;
        let (start, len) = (addr + range.start as u64, range.len());
        let advice = match what {
            Prefetch::Read => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH,
            Prefetch::Write => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
            Prefetch::Resident => sys::IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT,
        };
        let flags = if wait { sys::IB_UVERBS_ADVISE_MR_FLAG_FLUSH } else { 0 };
        (0..len).step_by(STEP).try_for_each(|at| {
            let sge = sys::ibv_sge { addr: start + at as u64, length: STEP.min(len - at) as u32, lkey: self.lkey };
            (self.pd.handle().advise(advice, flags, sge))
                .map_err(|errno| context.failed(errno, "ibv_advise_mr", format_args!("prefetch {len} bytes")))
        })
    }
}

macro_rules! prefetch {
    ($type:ty, |$this:ident| $registration:expr, $start:expr, $len:expr) => {
        impl $type {
            /// Maps a range of an [on-demand](crate::MrBuilder::on_demand) region for the device ahead of time, so that
            /// work requests meet fewer page faults. The kernel does as much as it can, in the background unless `wait`
            /// is true.
            ///
            /// This has run on the mlx5 provider over a model, and not on a card.
            ///
            /// # Errors
            /// - [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::ON_DEMAND_PAGING`].
            /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the region is not an on-demand one.
            /// - [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless the range lies within the region.
            #[doc(alias = "ibv_advise_mr")]
            pub fn prefetch(&self, range: impl RangeBounds<usize>, what: Prefetch, wait: bool) -> Result<()> {
                let $this = self;
                $registration.prefetch(($start.addr() as u64, $len), range, what, wait)
            }
        }
    };
}

prefetch!(Mr, |mr| mr.0.registration(), mr.as_ptr(), mr.len());
prefetch!(Buf, |buf| buf.registration(), buf.as_ptr(), buf.capacity());
prefetch!(Frozen, |frozen| frozen.registration(), frozen.as_ptr(), frozen.len());
prefetch!(Shared, |shared| shared.registration(), shared.as_ptr(), shared.len());
