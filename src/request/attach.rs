//! Regions that a queue keeps alive, so that requests can name ranges of them without counting references.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::sync::{Arc, Mutex};

use super::segments::sealed::{Origin, Segment};
use crate::error::{Result, error};
use crate::ledger::ring::{EVERY_PIN, Ledger, Pin};
use crate::memory::{DeviceRegion, Frozen, NullRegion, Pd, Registration, Shared, bounds};
use crate::sys;
use crate::util::{debug_as, lock, tick};

pub(crate) mod sealed {
    pub trait Attachable {
        /// Whether the region's addresses are the processor's too.
        const ON_HOST: bool;

        fn registration(&self) -> &crate::memory::Registration;
    }
}

/// A region that many requests can use at once.
pub trait Attachable: sealed::Attachable + Clone + Send + Sync + 'static {}

/// An [`Attachable`] region that the device may write to.
pub trait Writable: Attachable {}

macro_rules! attachable {
    ($($region:ty, on_host: $on_host:literal;)*) => {$(
        impl sealed::Attachable for $region {
            const ON_HOST: bool = $on_host;

            fn registration(&self) -> &Registration {
                self.registration()
            }
        }

        impl Attachable for $region {}
    )*};
}

attachable! {
    Frozen, on_host: true;
    Shared, on_host: true;
    NullRegion, on_host: true;
    DeviceRegion, on_host: false;
}

impl Writable for Shared {}
impl Writable for NullRegion {}
impl Writable for DeviceRegion {}

type Kept = Box<dyn Any + Send + Sync>;

/// What is attached to one queue pair or shared receive queue.
pub(crate) struct Attachments {
    /// No other queue has it.
    pub(crate) id: u64,
    process: u32,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    ledgers: Vec<Arc<Ledger>>,
    last_pin: Pin,
    /// Attachments whose handle is gone, but which a request may still use.
    lingering: Vec<(Pin, Kept)>,
}

impl Attachments {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { id: tick(), process: std::process::id(), state: Mutex::default() })
    }

    /// From now on only requests in `ledgers` can be in the device's hands.
    pub(crate) fn set_ledgers(&self, ledgers: Vec<Arc<Ledger>>) {
        self.update(|state| std::mem::replace(&mut state.ledgers, ledgers));
    }

    /// Changes the state, and lets go of what is no longer used. Nothing is dropped under the lock, as that can run
    /// the program's code.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        let State { ledgers, lingering, .. } = &mut *state;
        let unused: Vec<_> =
            lingering.extract_if(.., |(pin, _)| !ledgers.iter().any(|ledger| ledger.uses(*pin))).collect();
        drop(state);
        drop(unused);
        result
    }

    pub(crate) fn hold<V: Clone + Send + Sync + 'static>(self: &Arc<Self>, value: &V) -> Hold<V> {
        // Two attachments with one pin only keep each other alive for longer.
        let pin = self.update(|state| {
            state.last_pin = state.last_pin % (EVERY_PIN - 1) + 1;
            state.last_pin
        });
        Hold { value: value.clone(), pin, queue: self.id, attachments: self.clone() }
    }

    pub(crate) fn attach<R: Attachable>(self: &Arc<Self>, pd: &Pd, region: &R) -> Result<Attached<R>> {
        let Registration { pd: its_pd, addr, len, lkey, flags, .. } = region.registration();
        if its_pd.key() != pd.key() {
            return Err(error!(InvalidInput, "cannot attach a region of another protection domain than the queue's"));
        }
        let remotely_writable = flags & sys::IBV_ACCESS_REMOTE_WRITE != 0;
        Ok(Attached { hold: self.hold(region), addr: *addr, len: *len, lkey: *lkey, remotely_writable })
    }
}

/// Keeps `value` alive until this is dropped and no request that carries `pin` is in flight.
pub(crate) struct Hold<V: Clone + Send + Sync + 'static> {
    pub(crate) value: V,
    pub(crate) pin: Pin,
    pub(crate) queue: u64,
    attachments: Arc<Attachments>,
}

impl<V: Clone + Send + Sync + 'static> Drop for Hold<V> {
    fn drop(&mut self) {
        // In a forked child the lock may be held by a thread that is not there, and nothing is freed anyway.
        if self.attachments.process == std::process::id() {
            self.attachments.update(|state| state.lingering.push((self.pin, Box::new(self.value.clone()))));
        }
    }
}

/// A region that is attached to one queue; from [`QpControl::attach`](crate::QpControl::attach). It derefs to the
/// region.
///
/// Dropping it detaches the region. If requests that use it are in flight then, the queue keeps the region until the
/// first attach or detach after they have completed, or until its own end.
pub struct Attached<R: Attachable> {
    hold: Hold<R>,
    addr: u64,
    len: usize,
    lkey: u32,
    remotely_writable: bool,
}

impl<R: Attachable> Attached<R> {
    /// Names a range of the region, for a request on the queue that it is attached to.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless the range lies within the region.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_, R>> {
        let (offset, len) = bounds(range, self.len, "region")?;
        let Hold { queue, pin, .. } = self.hold;
        let origin = Origin::Span { queue, pin, remotely_writable: self.remotely_writable };
        Ok(Span { addr: self.addr + offset, len: len as usize, lkey: self.lkey, origin, region: PhantomData })
    }
}

impl<R: Attachable> Deref for Attached<R> {
    type Target = R;

    #[inline]
    fn deref(&self) -> &R {
        &self.hold.value
    }
}

debug_as!([R: Attachable] Attached<R>, "Attached", |this| len: this.len);

/// A range of an [`Attached`] region, to post. The borrow only has to last through the posting call.
#[doc(alias = "ibv_sge")]
pub struct Span<'a, R> {
    addr: u64,
    len: usize,
    lkey: u32,
    origin: Origin,
    region: PhantomData<&'a R>,
}

impl<R: Attachable> Span<'_, R> {
    #[inline(always)]
    pub(crate) fn segment(&self) -> Segment {
        Segment { addr: self.addr, len: self.len, lkey: self.lkey, origin: self.origin, on_host: R::ON_HOST }
    }
}

impl<R> Clone for Span<'_, R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Span<'_, R> {}

debug_as!([R] Span<'_, R>, "Span", |this| len: this.len);
