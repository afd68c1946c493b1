//! A connection's options.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::protocol::wire::WINDOWS;
use crate::cm::{CmId, PortSpace};
use crate::device::{Context, Features};
use crate::error::{Result, error};
use crate::memory::Pd;
use crate::util::lock;

/// With this window, a connection that has used every kind of call stays within 256 KiB.
const WINDOW: usize = 64 << 10;
/// The least leaves room for pieces beside the reserve for control frames.
const SEND_DEPTHS: RangeInclusive<u32> = 16..=4096;
const MIN_PEER_TIMEOUT: Duration = Duration::from_millis(100);
/// Longer than a wake-up takes, or two sides that have slept once would go on waking each other.
const SPIN: Duration = Duration::from_micros(200);
/// A software device takes longer than that over one piece of a window, and a thread yields to it while it spins.
const SOFT_SPIN: Duration = Duration::from_millis(1);

/// Options for [`Connection::connect_with`](crate::Connection::connect_with) and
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
    /// `None` starts at the default, and may grow.
    pub(crate) window: Option<usize>,
    spin: Option<Duration>,
    pub(crate) connect_timeout: Duration,
    pub(crate) peer_timeout: Option<Duration>,
    pub(crate) linger: Duration,
    pub(crate) direct: bool,
    pub(crate) send_depth: Option<u32>,
    pub(crate) local_ip: Option<IpAddr>,
    pub(crate) traffic_class: Option<u8>,
    /// With `shared_pd`, a domain for each device that has been used.
    shared_domains: Option<Arc<Mutex<Vec<Pd>>>>,
    /// The domains that the user has supplied, at most one for each device.
    given_domains: Vec<Pd>,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            max_message: 64 << 20,
            window: None,
            spin: None,
            connect_timeout: Duration::from_secs(10),
            peer_timeout: Some(Duration::from_secs(10)),
            linger: Duration::from_secs(5),
            direct: false,
            send_depth: None,
            local_ip: None,
            traffic_class: None,
            shared_domains: None,
            given_domains: Vec::new(),
        }
    }
}

impl ConnectionOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the longest message that the peer may send. The default is 64 MiB.
    ///
    /// This also limits how many bytes of the peer's messages a waiting [`send`](crate::Connection::send) buffers.
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    /// Fixes how many bytes the peer can always be ahead of this side's reading, in up to 20 messages or writes.
    ///
    /// By default that is 64 KiB, and on a hardware device the window grows while the peer sends faster than it allows.
    /// Setting a window on either side turns growing off in both directions.
    ///
    /// The range is 4 KiB to 1 GiB, and about twice as much memory is registered. The guarantee holds if the peer's
    /// window is no smaller, and for at most 767 MiB. A larger window on both sides speeds up long messages from
    /// unregistered memory.
    pub fn window(mut self, bytes: usize) -> Self {
        self.window = Some(bytes);
        self
    }

    /// Sets how long a blocking call polls the device before it sleeps. `Duration::MAX` never sleeps.
    ///
    /// The default is 200 µs, or 1 ms on a software device (rxe and siw).
    pub fn spin(mut self, spin: Duration) -> Self {
        self.spin = Some(spin);
        self
    }

    /// Sets how long the handshake with one address may take, on either side. The default is 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Sets the time within which a waiting call reports a dead machine or link. The default is 10 s, and the least 100
    /// ms.
    ///
    /// The connection probes a silent peer's device twice in that time, so a peer that is only busy or slow passes.
    /// With `None` it probes nothing, and an idle connection never wakes. A peer whose process ends is reported at once
    /// either way.
    pub fn peer_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.peer_timeout = timeout.into();
        self
    }

    /// Sets how long a dropped connection may take to deliver what was sent. The default is 5 s.
    ///
    /// Delivery usually takes one round trip. If the peer's machine is silent, the drop leaves the wait to a background
    /// thread, and the process waits for that thread when it exits.
    pub fn linger(mut self, linger: Duration) -> Self {
        self.linger = linger;
        self
    }

    /// Puts all connections that are made with these options, or their clones, in one protection domain for each
    /// device.
    ///
    /// You then register a region once for all of them. By default each connection has a domain of its own.
    ///
    /// An rkey can be guessed, so every one of these peers can do whatever one of them may do to a region. For that
    /// reason such a connection has no window that peers can write to, and receives long unregistered messages in
    /// SENDs, which is slower. The peer can then be ahead by 20 messages of up to 1,008 bytes, or by one message of up
    /// to a [`window`](Self::window) and at most 24 MiB.
    pub fn shared_pd(mut self) -> Self {
        self.shared_domains.get_or_insert_default();
        self
    }

    /// Puts the connections on `pd`'s device in that protection domain, so that they can use regions that you already
    /// have.
    ///
    /// Call this once for each device; a later domain for the same device replaces the earlier one. A connection on any
    /// other device fails with [`InvalidInput`](crate::ErrorKind::InvalidInput), unless you also set
    /// [`shared_pd`](Self::shared_pd). What `shared_pd` says about trust and speed holds for this domain too.
    pub fn pd(mut self, pd: &Pd) -> Self {
        self.given_domains.retain(|other| other.context().name() != pd.context().name());
        self.given_domains.push(pd.clone());
        self
    }

    /// Sets the local address that a client connects from, and with it the device. By default the routing table
    /// decides. Connecting fails with [`NoDevice`](crate::ErrorKind::NoDevice) if no RDMA device has the address.
    ///
    /// A listener ignores this option, and uses the address that it is bound to.
    pub fn local_ip(mut self, ip: IpAddr) -> Self {
        self.local_ip = Some(ip);
        self
    }

    /// Sets the traffic class, which on RoCE v2 and iWARP is the DSCP and ECN bits of the IP header. The default is the
    /// system's.
    ///
    /// See [`CmId::set_tos`].
    #[doc(alias = "tos")]
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// Sets how many work requests can be in flight, from 16 to 4,096. The default suits the device, and is 31 to 64.
    ///
    /// A deeper queue speeds up long [lists](crate::Connection::read_list) of READs or WRITEs on a link with a long
    /// round trip. Flow control, and not this option, limits how many messages are in flight.
    pub fn send_depth(mut self, depth: u32) -> Self {
        self.send_depth = Some(depth);
        self
    }

    /// Asks for the [direct path](crate::CqBuilder::direct), on which the crate writes and reads an mlx5 card's rings
    /// itself.
    ///
    /// A short message then takes a little over half the instructions. Every call works as before, and the peer need
    /// not do the same. On any other device the connection runs on the provider. Its `Debug` output shows which path it
    /// got.
    ///
    /// **The direct path has run over a model of the card, and not on a card.** Run `rverbs selftest` on your own card
    /// before you rely on it.
    pub fn direct(mut self) -> Self {
        self.direct = true;
        self
    }

    pub(crate) fn window_size(&self) -> usize {
        self.window.unwrap_or(WINDOW)
    }

    pub(crate) fn check(&self) -> Result<()> {
        if let Some(window) = self.window.filter(|window| !WINDOWS.contains(window)) {
            return Err(error!(InvalidInput, "a connection's window cannot be {window}: use {WINDOWS:?}"));
        }
        if let Some(timeout) = self.peer_timeout.filter(|&timeout| timeout < MIN_PEER_TIMEOUT) {
            return Err(error!(InvalidInput, "peer_timeout cannot be {timeout:?}: use {MIN_PEER_TIMEOUT:?} or more"));
        }
        if let Some(depth) = self.send_depth.filter(|depth| !SEND_DEPTHS.contains(depth)) {
            return Err(error!(InvalidInput, "a connection's send_depth cannot be {depth}: use {SEND_DEPTHS:?}"));
        }
        Ok(())
    }

    /// A new identifier with the traffic class set.
    pub(crate) fn new_id(&self) -> Result<CmId> {
        let id = CmId::new(PortSpace::TCP)?;
        self.traffic_class.map_or(Ok(()), |class| id.set_tos(class)).map(|()| id)
    }

    /// A new identifier for a client, which has yet to resolve the server's address.
    pub(crate) fn client_id(&self) -> Result<CmId> {
        let id = self.new_id()?;
        let Some(ip) = self.local_ip else { return Ok(id) };
        id.bind((ip, 0))?;
        // rdma_cm binds to a loopback address though no device has it, and then picks any device.
        if ip.is_loopback() && id.context().is_err() {
            return Err(error!(NoDevice, "ConnectionOptions::local_ip is {ip}, which no RDMA device has"));
        }
        Ok(id)
    }

    /// Whether other connections may be in a connection's domain.
    pub(crate) fn shares_domain(&self) -> bool {
        self.shared_domains.is_some() || !self.given_domains.is_empty()
    }

    /// The domain for a new connection on `context`.
    pub(crate) fn domain_on(&self, context: &Context) -> Result<Pd> {
        let name = context.name();
        if let Some(pd) = self.given_domains.iter().find(|pd| pd.context().name() == name) {
            return Ok(pd.clone());
        }
        let Some(mut domains) = self.shared_domains.as_deref().map(lock) else {
            let Some(other) = self.given_domains.first() else { return context.alloc_pd() };
            return Err(error!(
                InvalidInput,
                "the connection goes through {name}, but ConnectionOptions::pd has a domain of {} (use that device's \
                 address, or see ConnectionOptions::local_ip)",
                other.context().name()
            ));
        };
        if let Some(pd) = domains.iter().find(|pd| pd.context().as_raw() == context.as_raw()) {
            return Ok(pd.clone());
        }
        context.alloc_pd().inspect(|pd| domains.push(pd.clone()))
    }

    pub(crate) fn spin_on(&self, context: &Context) -> Duration {
        self.spin.unwrap_or(if context.capabilities().has(Features::OFFLOAD) { SPIN } else { SOFT_SPIN })
    }
}
