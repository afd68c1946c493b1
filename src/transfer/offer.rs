//! The side that moves the bytes: offers from a peer, and transfers.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use super::channel::check_writes;
use super::pending::{Pending, check_message, refuse};
use super::plan::{self, Extent};
use super::settings::MAX_OPEN;
use super::shared::{Claim, Command, Order, Outbox, Shared};
use super::wire::Terms;
use crate::device::Features;
use crate::error::{Error, Refused, Result, error};
use crate::memory::pool::{InFlight, Kind, Pages};
use crate::memory::{Access, Buf, Frozen};
use crate::util::{debug_as, lock};

/// Pages that a peer has leased to you; from [`Peer::next_offer`](super::Peer::next_offer) or
/// [`Peer::claim`](super::Peer::claim).
///
/// The peer gets its pages back when this value, its clones and their transfers have all ended. Clone an offer to run
/// several transfers on it. The peer's [`Lease`](super::Lease) succeeds if there was a transfer, and none failed.
#[derive(Clone)]
#[must_use]
pub struct Offer(Arc<Claim>);

impl Offer {
    pub(super) fn new(terms: Terms, shared: &Arc<Shared>) -> Self {
        Self(Arc::new(Claim { terms, report: Mutex::default(), shared: shared.clone() }))
    }

    /// The bytes in all of the offer's pages, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.terms.len
    }

    /// Whether the offer is one to [`push`](Self::push) to, rather than to [`pull`](Self::pull) from.
    pub fn is_writable(&self) -> bool {
        self.0.terms.writable
    }

    /// The message that the peer sent with the offer.
    pub fn message(&self) -> &[u8] {
        &self.0.terms.message
    }

    /// Sets the message of the peer's [`Receipt`](super::Receipt), which arrives once all transfers have landed.
    ///
    /// # Errors
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) for more than 4,096 bytes.
    pub fn set_reply(&self, message: &[u8]) -> Result<()> {
        check_message(message).map(|()| message.clone_into(&mut lock(&self.0.report).message))
    }

    /// Starts to READ all of the offer into the start of `into`. The two sides' pages need not be of one size.
    ///
    /// # Errors
    /// The error has the pages. Its kind is:
    /// - [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the pages are too few;
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for an offer to push to, for read-only pages, and for those
    ///   of another engine;
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) on iWARP, unless the pool has `Access::REMOTE_WRITE` or the
    ///   engine [may copy](super::EngineBuilder::copy_on_iwarp);
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) with 4,096 unfinished transfers, or past
    ///   [`max_bytes`](super::EngineBuilder::max_bytes);
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the session has ended.
    pub fn pull<K: Kind>(self, into: Pages<K>) -> Result<Transfer<K>, Refused<Pages<K>>> {
        let len = self.len();
        self.pull_ranges(into, &[Extent { local: 0, remote: 0, len }])
    }

    /// Starts to WRITE all of `from` to the start of the offer.
    ///
    /// # Errors
    /// As for [`pull`](Self::pull), except that any pool of the engine will do.
    pub fn push<K: Kind>(self, from: Pages<K>) -> Result<Transfer<K>, Refused<Pages<K>>> {
        let len = from.byte_len();
        self.push_ranges(from, &[Extent { local: 0, remote: 0, len }])
    }

    /// Like [`pull`](Self::pull), for any ranges of the two lists. They land in no fixed order.
    ///
    /// # Errors
    /// As for [`pull`](Self::pull).
    pub fn pull_ranges<K: Kind>(self, into: Pages<K>, ranges: &[Extent]) -> Result<Transfer<K>, Refused<Pages<K>>> {
        self.start(into.into_flight(), ranges, false).map(|pending| Transfer(pending, PhantomData)).map_err(refuse)
    }

    /// Like [`push`](Self::push), for any ranges of the two lists. They land in no fixed order.
    ///
    /// # Errors
    /// As for [`push`](Self::push).
    pub fn push_ranges<K: Kind>(self, from: Pages<K>, ranges: &[Extent]) -> Result<Transfer<K>, Refused<Pages<K>>> {
        self.start(from.into_flight(), ranges, true).map(|pending| Transfer(pending, PhantomData)).map_err(refuse)
    }

    fn start(self, pages: InFlight, ranges: &[Extent], writes: bool) -> Result<Pending<()>, (Error, InFlight)> {
        let (shared, terms) = (self.0.shared.clone(), &self.0.terms);
        let settings = &shared.local.settings;
        let planned = shared.local.keys(&pages).and_then(|keys| {
            self.check(&pages, writes)?;
            let (local, remote) = ((pages.runs(), pages.byte_len()), (&terms.runs[..], self.len()));
            Ok((keys, plan::slices(local, (remote, terms.is_even), ranges, settings.slice_size)?))
        });
        let (keys, (slices, bytes)) = match planned {
            Ok(planned) => planned,
            Err(error) => return Err(self.refused(error, pages)),
        };
        let ending = Arc::default();
        let order = Order { pages, keys, slices, bytes, offer: self.0, ending: Arc::clone(&ending) };
        let admit = |outbox: &mut Outbox, _: &mut Order| {
            let (count, most) = (outbox.transfers, settings.max_bytes);
            // One transfer on its own may have any length.
            if count >= MAX_OPEN || (count > 0 && outbox.bytes.saturating_add(bytes) > most) {
                return Err(error!(
                    QueueFull,
                    "cannot start a transfer of {bytes} bytes: {count} transfers of {} bytes are unfinished, and the \
                     limits are {MAX_OPEN} and {most} (wait for one, or raise EngineBuilder::max_bytes)",
                    outbox.bytes
                ));
            }
            (outbox.transfers, outbox.bytes) = (count + 1, outbox.bytes + bytes);
            Ok(())
        };
        match shared.submit(order, admit, Command::Transfer) {
            Ok(()) => Ok(Pending::new(shared.clone(), ending, 0, |ending, _, error| {
                Command::Cancel(Arc::downgrade(ending), error)
            })),
            Err((error, order)) => Err(Self(order.offer).refused(error, order.pages)),
        }
    }

    /// If no clone of the offer is left to try again with, the peer learns why.
    fn refused(self, error: Error, pages: InFlight) -> (Error, InFlight) {
        if let Some(claim) = Arc::into_inner(self.0) {
            lock(&claim.report).failure.get_or_insert_with(|| error.to_string());
        }
        (error, pages)
    }

    fn check(&self, pages: &InFlight, writes: bool) -> Result<()> {
        let Shared { local, remote, .. } = &*self.0.shared;
        let mut paired = local.nics.iter().filter(|nic| remote.nics.iter().any(|its| its.fabric == nic.info.fabric));
        match (writes, self.is_writable()) {
            (true, true) => return paired.try_for_each(check_writes),
            (true, false) => return Err(error!(InvalidInput, "cannot push to an offer that was made for pulling")),
            (false, true) => return Err(error!(InvalidInput, "cannot pull from an offer that was made for pushing")),
            (false, false) if pages.is::<Frozen>() => {
                return Err(error!(InvalidInput, "cannot pull into read-only pages"));
            }
            (false, false) => {}
        }
        if pages.access().contains(Access::REMOTE_WRITE) || (local.settings.copy_on_iwarp && pages.is::<Buf>()) {
            return Ok(());
        }
        match paired.find(|nic| !nic.pd.context().capabilities().has(Features::READ_INTO_BUF)) {
            None => Ok(()),
            Some(nic) => Err(error!(
                Unsupported,
                "cannot pull into these pages: {} is an iWARP device, which READs only into memory that peers may \
                 write. Give a pool of Shared or DeviceRegion pages Access::REMOTE_WRITE. For pages with slices, \
                 choose EngineBuilder::copy_on_iwarp or PoolBuilder::trust_peers",
                nic.info.name
            )),
        }
    }
}

debug_as!([] Offer, "Offer", |this| len: this.len(), is_writable: this.is_writable());

/// A pull or a push that is under way, and owns its pages meanwhile. [`wait`](Self::wait) for it, or `.await` it.
///
/// Either way you get the pages back, with or without an error, and only when no device can touch them. After an error
/// their bytes are a mixture of old and new. Dropping a `Transfer` cancels it, and its pages then return to their pool
/// under the same rule.
#[must_use = "dropping a transfer cancels it"]
pub struct Transfer<K: Kind = Buf>(Pending<()>, PhantomData<fn() -> K>);

impl<K: Kind> Transfer<K> {
    /// Sleeps until all bytes have landed. Once `timeout` has passed it [cancels](Self::cancel) the transfer, and then
    /// still waits for the pages. `None` sets no limit.
    ///
    /// # Errors
    /// The error has the pages. Its kind is:
    /// - [`TimedOut`](crate::ErrorKind::TimedOut);
    /// - [`Cancelled`](crate::ErrorKind::Cancelled) if you cancelled the transfer, or the peer revoked its offer;
    /// - [`Unreachable`](crate::ErrorKind::Unreachable), with each path's cause, if no path has worked for the engine's
    ///   [`patience`](super::EngineBuilder::patience); or if a path stopped under a push, and the peer has not
    ///   confirmed that for as long;
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the session has ended;
    /// - [`DeviceFailed`](crate::ErrorKind::DeviceFailed), with no pages, if a queue pair could not be destroyed.
    pub fn wait(mut self, timeout: impl Into<Option<Duration>>) -> Result<Pages<K>, Refused<Pages<K>>> {
        self.0.wait(timeout.into(), "the transfer").map(|(pages, ())| pages)
    }

    /// Posts no more of the transfer. It ends when its slices in flight have landed, or else when their path has been
    /// stopped for its [silence](super::EngineBuilder::path_timeout). Other transfers go on.
    pub fn cancel(&self) {
        self.0.stop(error!(Cancelled, "the transfer was cancelled"));
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

impl<K: Kind> Future for Transfer<K> {
    type Output = Result<Pages<K>, Refused<Pages<K>>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(task).map_ok(|(pages, ())| pages)
    }
}

debug_as!([K: Kind] Transfer<K>, "Transfer", |this| is_finished: this.is_finished());
