//! The side that holds still: pages that are leased to a peer.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::pending::{Pending, check_message, refuse};
use super::settings::{MAX_OPEN, MAX_OPEN_RUNS};
use super::shared::{Command, Leased, Outbox, Shared};
use super::wire::{MAX_RUNS, Report, Terms};
use crate::error::{Error, Refused, Result, error};
use crate::memory::pool::{InFlight, Kind, Pages};
use crate::memory::{Access, Buf};
use crate::util::debug_as;

/// Pages that a peer may pull or push to; from [`Peer::offer`](super::Peer::offer) or
/// [`Peer::invite`](super::Peer::invite). [`wait`](Self::wait) for the peer to finish, or `.await` it.
///
/// Dropping a `Lease` [revokes](Self::revoke) it, and its pages then return to their pool.
#[must_use = "dropping a lease revokes it"]
pub struct Lease<K: Kind = Buf>(Pending<Report>, PhantomData<fn() -> K>);

/// The peer's word that its transfers on a [`Lease`] have landed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Receipt {
    /// How many bytes they moved.
    pub bytes: u64,
    /// What the peer gave to [`Offer::set_reply`](super::Offer::set_reply).
    pub message: Vec<u8>,
}

impl<K: Kind> Lease<K> {
    pub(super) fn new(
        shared: &Arc<Shared>,
        pages: Pages<K>,
        writable: bool,
        message: &[u8],
    ) -> Result<Self, Refused<Pages<K>>> {
        start(shared, pages.into_flight(), writable, message).map(|pending| Self(pending, PhantomData)).map_err(refuse)
    }

    /// Names this lease, for a peer that is to [`claim`](super::Peer::claim) it. A ticket holds no address and no key.
    pub fn ticket(&self) -> Ticket {
        Ticket { engine: self.0.shared.local.id, session: self.0.shared.remote.session, lease: self.0.number }
    }

    /// Sleeps until the peer has finished with the pages. Once `timeout` has passed it [revokes](Self::revoke) the
    /// lease. `None` sets no limit.
    ///
    /// # Errors
    /// The error has the pages. Its kind is:
    /// - [`TimedOut`](crate::ErrorKind::TimedOut);
    /// - [`Cancelled`](crate::ErrorKind::Cancelled) if you revoked the lease, or the peer moved nothing, or one of its
    ///   transfers failed;
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the session has ended;
    /// - [`DeviceFailed`](crate::ErrorKind::DeviceFailed), with no pages, if a queue pair could not be destroyed.
    pub fn wait(mut self, timeout: impl Into<Option<Duration>>) -> Result<(Pages<K>, Receipt), Refused<Pages<K>>> {
        self.0.wait(timeout.into(), "the peer").map(with_receipt)
    }

    /// Takes the pages back without waiting for the peer, whose transfers on them fail.
    ///
    /// The engine first destroys all its queue pairs to this peer, and then connects new ones. Other transfers with the
    /// peer pause for that long, and do not fail.
    pub fn revoke(&self) {
        self.0.stop(error!(Cancelled, "the lease was revoked"));
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_finished(&self) -> bool {
        self.0.is_finished()
    }
}

fn with_receipt<K: Kind>((pages, report): (Pages<K>, Report)) -> (Pages<K>, Receipt) {
    (pages, Receipt { bytes: report.bytes, message: report.message })
}

fn start(
    shared: &Arc<Shared>,
    pages: InFlight,
    writable: bool,
    message: &[u8],
) -> Result<Pending<Report>, (Error, InFlight)> {
    let terms = match terms(shared, &pages, writable, message) {
        Ok(terms) => terms,
        Err(error) => return Err((error, pages)),
    };
    let (ending, mut number) = (Arc::default(), 0);
    let admit = |outbox: &mut Outbox, (terms, _): &mut (Terms, Leased)| {
        let (count, runs) = (outbox.leases, outbox.runs + terms.runs.len());
        if count >= MAX_OPEN || runs > MAX_OPEN_RUNS {
            return Err(error!(
                QueueFull,
                "cannot lease more pages: the peer would have {} leases of {runs} runs, and the limits are {MAX_OPEN} \
                 and {MAX_OPEN_RUNS} (wait for one, or revoke it)",
                count + 1
            ));
        }
        number = outbox.last_lease + 1;
        (outbox.leases, outbox.runs, outbox.last_lease, terms.lease) = (count + 1, runs, number, number);
        Ok(())
    };
    let leased = Leased { pages, writable, ending: Arc::clone(&ending) };
    match shared.submit((terms, leased), admit, |(terms, leased)| Command::Lease(terms, leased)) {
        Ok(()) => Ok(Pending::new(shared.clone(), ending, number, |_, number, error| Command::Revoke(number, error))),
        Err((error, (_, leased))) => Err((error, leased.pages)),
    }
}

fn terms(shared: &Shared, pages: &InFlight, writable: bool, message: &[u8]) -> Result<Terms> {
    let (keys, runs) = (shared.local.keys(pages)?, pages.runs());
    let (right, name) =
        if writable { (Access::REMOTE_WRITE, "REMOTE_WRITE") } else { (Access::REMOTE_READ, "REMOTE_READ") };
    check_message(message)?;
    if !pages.access().contains(right) {
        return Err(error!(InvalidInput, "cannot lease these pages: build their pool with `.access(Access::{name})`"));
    }
    if runs.len() > MAX_RUNS {
        let count = runs.len();
        return Err(error!(
            MessageTooLarge,
            "a lease cannot have {count} separate runs of pages: the most is {MAX_RUNS}"
        ));
    }
    let pool_len = pages.pool_in(&shared.local.nics[0].pd).map_or(0, |(pool, _)| pool.len());
    Ok(Terms {
        lease: 0,
        writable,
        pool_len,
        keys,
        runs: runs.to_vec(),
        len: pages.byte_len(),
        is_even: false,
        message: message.to_vec(),
    })
}

impl<K: Kind> Future for Lease<K> {
    type Output = Result<(Pages<K>, Receipt), Refused<Pages<K>>>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.poll(task).map_ok(with_receipt)
    }
}

debug_as!([K: Kind] Lease<K>, "Lease", |this| number: this.0.number, is_finished: this.is_finished());

/// The name of a [`Lease`], to send to the peer by any means, such as in your own RPC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket {
    pub(super) engine: u64,
    pub(super) session: u64,
    pub(super) lease: u64,
}

impl Ticket {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 32;
    const VERSION: u64 = 1;

    /// Encodes the ticket as four big-endian numbers of 8 bytes: the version, which is 1, and those of the engine, the
    /// session and the lease.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let words = [Self::VERSION, self.engine, self.session, self.lease].map(u64::to_be_bytes);
        std::array::from_fn(|at| words[at / 8][at % 8])
    }

    /// Decodes a ticket from the start of `bytes`.
    ///
    /// # Errors
    /// [`Protocol`](crate::ErrorKind::Protocol) for too few bytes or another version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        match bytes.as_chunks().0.first_chunk().map(|words| words.map(u64::from_be_bytes)) {
            Some([Self::VERSION, engine, session, lease]) => Ok(Self { engine, session, lease }),
            Some([version, ..]) => Err(error!(Protocol, "not a Ticket of version 1: it starts with {version:#x}")),
            None => Err(error!(Protocol, "a Ticket takes {} bytes, not {}", Self::ENCODED_LEN, bytes.len())),
        }
    }
}
