//! A connection's settings.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::wire::WINDOWS;
use super::{failure, lock};
use crate::device::{Context, Features};
use crate::error::Result;
use crate::memory::Pd;

const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(100);
/// Longer than a wake-up takes, or two sides that have slept once would go on waking each other.
const SPIN: Duration = Duration::from_micros(200);
/// A soft device takes longer than that over one piece of a window, and a thread yields to it while it spins.
const SOFT_SPIN: Duration = Duration::from_millis(1);

/// Settings for [`Connection::connect_with`](crate::Connection::connect_with) and
/// [`Listener::bind_with`](crate::Listener::bind_with). The two sides need not agree on any.
///
/// ```
/// # use std::time::Duration;
/// let options = rdma_verbs::ConnectionOptions::new().max_message(1 << 20).peer_timeout(Duration::from_secs(3));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ConnectionOptions {
    pub(crate) max_message: usize,
    pub(crate) window: usize,
    spin: Option<Duration>,
    pub(crate) connect_timeout: Duration,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) linger: Duration,
    /// If domains are shared: one for each device that has been used.
    pub(crate) domains: Option<Arc<Mutex<Vec<Pd>>>>,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            max_message: 64 << 20,
            // With this, a connection that has used everything stays within 256 KiB.
            window: 64 << 10,
            spin: None,
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Some(Duration::from_secs(10)),
            linger: Duration::from_secs(5),
            domains: None,
        }
    }
}

impl ConnectionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The longest message that the peer may send; 64 MiB by default. A [`send`](crate::Connection::send) that waits
    /// puts the peer's messages aside until they add up to this.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    /// How many bytes the peer can always be ahead of this side's reading, in up to 20 messages or writes; from 4 KiB to
    /// 1 GiB, and 64 KiB by default. That holds if the peer's window is no smaller, and for at most 767 MiB.
    ///
    /// A larger window, on both sides, speeds up large plain slices. About twice as much memory is registered for it.
    pub fn window(mut self, bytes: usize) -> Self {
        self.window = bytes;
        self
    }

    /// How long a blocking call polls the device before it sleeps; by default 200 µs, and 1 ms on a soft device.
    /// `Duration::MAX` never sleeps.
    pub fn spin(mut self, spin: Duration) -> Self {
        self.spin = Some(spin);
        self
    }

    /// How long the handshake with one address may take, on either side; 10 s by default.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// The time within which a waiting call reports a dead machine or link; 10 s by default, and at least 100 ms.
    ///
    /// A silent peer's device is probed twice in that time, so a peer that is merely busy or slow passes. With `None`
    /// nothing is probed and an idle connection never wakes. A process that ends is reported at once in any case.
    pub fn peer_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.peer_timeout = timeout.into();
        self
    }

    /// How long a dropped connection may take to deliver what was sent; 5 s by default. It usually takes a round trip.
    /// A drop leaves the wait for a silent machine to a thread, which the process waits for as it exits.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.linger = linger;
        self
    }

    /// Puts all connections that are made with this value, or its clones, in one protection domain for each device. A
    /// region that is registered once then serves them all. By default each connection has a domain of its own.
    ///
    /// Keys can be guessed, so whatever one of these peers may do to a region, all may. For that reason such a
    /// connection opens no window, and takes large plain messages in SENDs, which is slower. The peer can then be
    /// ahead by 20 messages of up to 1,008 bytes, or by one of up to a [`window`](Self::window) and 24 MiB.
    pub fn shared_pd(mut self) -> Self {
        self.domains.get_or_insert_default();
        self
    }

    pub(crate) fn checked(&self) -> Result<Self> {
        if !WINDOWS.contains(&self.window) {
            return Err(failure!(InvalidInput, "a connection's window cannot be {}: use {WINDOWS:?}", self.window));
        }
        if let Some(timeout) = self.peer_timeout.filter(|&timeout| timeout < MIN_PEER_TIMEOUT) {
            return Err(failure!(InvalidInput, "peer_timeout cannot be {timeout:?}: use {MIN_PEER_TIMEOUT:?} or more"));
        }
        Ok(self.clone())
    }

    /// The domain for a new connection on `context`.
    pub(crate) fn pd(&self, context: &Context) -> Result<Pd> {
        let Some(mut domains) = self.domains.as_deref().map(lock) else { return context.alloc_pd() };
        if let Some(pd) = domains.iter().find(|pd| pd.context().as_raw() == context.as_raw()) {
            return Ok(pd.clone());
        }
        context.alloc_pd().inspect(|pd| domains.push(pd.clone()))
    }

    pub(crate) fn spin_on(&self, context: &Context) -> Duration {
        self.spin.unwrap_or(if context.capabilities().has(Features::OFFLOAD) { SPIN } else { SOFT_SPIN })
    }
}
