//! Regions that a queue keeps alive, so that requests can name ranges of them without counting references.

use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use crate::error::{Result, error};
use crate::ledger::{Attachments, Hold, Uses};
use crate::memory::{DeviceRegion, Frozen, NullRegion, Pd, Registration, Shared};
use crate::sys;
use crate::util::{debug_as, within};

mod sealed {
    pub trait Attachable {
        /// Whether the region's addresses are the processor's too.
        const ON_HOST: bool;
        /// Whether nothing can change the region's bytes.
        const IMMUTABLE: bool;

        fn registration(&self) -> &crate::memory::Registration;
    }
}

/// A region that many work requests can use at once: a [`Frozen`], a [`Shared`], a [`DeviceRegion`] or a
/// [`NullRegion`].
pub trait Attachable: sealed::Attachable + Clone + Send + Sync + 'static {}

/// An [`Attachable`] region that the device may write to.
pub trait Writable: Attachable {}

macro_rules! attachable {
    ($($region:ty, on_host: $on_host:literal, immutable: $immutable:literal;)*) => {$(
        impl sealed::Attachable for $region {
            const ON_HOST: bool = $on_host;
            const IMMUTABLE: bool = $immutable;

            fn registration(&self) -> &Registration {
                self.registration()
            }
        }

        impl Attachable for $region {}
    )*};
}

attachable! {
    Frozen, on_host: true, immutable: true;
    Shared, on_host: true, immutable: false;
    NullRegion, on_host: true, immutable: false;
    DeviceRegion, on_host: false, immutable: false;
}

impl Writable for Shared {}
impl Writable for NullRegion {}
impl Writable for DeviceRegion {}

/// A region that work requests on one queue can use; from [`QpControl::attach`](crate::QpControl::attach). It derefs
/// to the region.
///
/// You may drop it while such requests are in flight. The queue then keeps the region alive, and releases it at the
/// first attach or detach after they have completed, or when the queue itself is destroyed.
pub struct Attached<R: Attachable> {
    region: R,
    hold: Hold,
    addr: u64,
    len: usize,
    lkey: u32,
    remotely_writable: bool,
}

impl<R: Attachable> Attached<R> {
    /// Attaches `region` to a queue of `pd`.
    pub(crate) fn new(queue: &Arc<Attachments>, pd: &Pd, region: &R) -> Result<Self> {
        let Registration { pd: ref its_pd, addr, len, lkey, flags, .. } = *region.registration();
        if its_pd.key() != pd.key() {
            return Err(error!(InvalidInput, "cannot attach a region of another protection domain than the queue's"));
        }
        let remotely_writable = flags & sys::IBV_ACCESS_REMOTE_WRITE != 0;
        Ok(Self { region: region.clone(), hold: queue.hold(region.clone()), addr, len, lkey, remotely_writable })
    }

    /// Names a range of the region, to post on the queue that the region is attached to.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless the range lies within the region.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_, R>> {
        let range = within(range, self.len, "region")?;
        let Self { hold: Hold { queue, uses, .. }, lkey, remotely_writable, .. } = *self;
        let (addr, len) = (self.addr + range.start as u64, range.end - range.start);
        Ok(Span { addr, len, lkey, queue, uses, remotely_writable, region: PhantomData })
    }
}

impl<R: Attachable> Deref for Attached<R> {
    type Target = R;

    #[inline]
    fn deref(&self) -> &R {
        &self.region
    }
}

debug_as!([R: Attachable] Attached<R>, "Attached", |this| len: this.len);

/// A range of an [`Attached`] region, as the data of a work request. Its borrow only has to last until the post
/// returns.
#[doc(alias = "ibv_sge")]
pub struct Span<'a, R> {
    pub(super) addr: u64,
    pub(super) len: usize,
    pub(super) lkey: u32,
    pub(super) queue: u64,
    pub(super) uses: Uses,
    pub(super) remotely_writable: bool,
    pub(super) region: PhantomData<&'a R>,
}

impl<R> Clone for Span<'_, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Span<'_, R> {}

debug_as!([R] Span<'_, R>, "Span", |this| len: this.len);
