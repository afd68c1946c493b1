//! A port that talks to itself, and the conditions that one check runs under.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow, ensure};
use rdma_verbs::cm::CmId;
use rdma_verbs::cq::CqBuilder;
use rdma_verbs::device::{Capabilities, Context, Features, Port, Protocol};
use rdma_verbs::memory::Pd;
use rdma_verbs::qp::QpControl;
use rdma_verbs::request::Connected;

use crate::{local_port, netdev};

pub struct Loopback {
    pub pd: Pd,
    pub port: u8,
    pub has_direct: bool,
    /// On the port's own address, if the device connects only through rdma_cm.
    listener: Option<CmId>,
}

impl Loopback {
    /// The error says why the port cannot be checked.
    pub fn open(context: &Context, port: &Port) -> Result<Self> {
        let can = context.capabilities();
        ensure!(can.has(Features::RELIABLE), "it has no RC queue pairs, which the checks need");
        ensure!(local_port::is_active(port), "the port is {:?}", port.state);
        let listener = if can.has(Features::CONNECT_BY_HAND) {
            context.default_gid(port.number)?;
            None
        } else {
            let addresses = netdev::port_addresses(context, port.number)?;
            let own = addresses.into_iter().min_by_key(|own| (netdev::is_link_local(own.ip()), own.is_ipv6()));
            Some(CmId::listening(own.context("the port has no IP address")?)?)
        };
        let has_direct = local_port::has_direct_path(context)?;
        Ok(Self { pd: context.alloc_pd()?, port: port.number, has_direct, listener })
    }

    pub fn routes(&self) -> &'static [Route] {
        if self.has_direct { &Route::ALL } else { &Route::ALL[..1] }
    }
}

/// Whether the end that posts the requests is on the direct path, and whether the end that they go to is.
#[derive(Clone, Copy, PartialEq)]
pub struct Route(pub [bool; 2]);

impl Route {
    pub const PROVIDER: Self = Self([false, false]);
    pub const DIRECT: Self = Self([true, true]);
    const ALL: [Self; 4] = [Self::PROVIDER, Self::DIRECT, Self([false, true]), Self([true, false])];

    pub fn name(self) -> &'static str {
        match self.0 {
            [false, false] => "provider",
            [true, true] => "direct",
            [false, true] => "provider to direct",
            [true, false] => "direct to provider",
        }
    }
}

/// What a check has done so far. A check that stops adding to it has hung.
#[derive(Default)]
pub struct Progress {
    pub steps: AtomicU64,
    /// Work requests whose results have been verified.
    pub requests: AtomicU64,
}

/// One check on one route.
#[derive(Clone)]
pub struct Trial {
    pub loopback: Arc<Loopback>,
    pub route: Route,
    /// When its share of the time is used up.
    pub until: Instant,
    /// The longest wait for the device.
    pub timeout: Duration,
    pub progress: Arc<Progress>,
}

impl Trial {
    pub fn can(&self) -> &Capabilities {
        self.loopback.pd.context().capabilities()
    }

    /// iWARP completes requests out of order, and ends a connection where InfiniBand would retry or report an error.
    pub fn is_iwarp(&self) -> bool {
        self.can().protocol == Protocol::IWARP
    }

    pub fn has_time(&self) -> bool {
        Instant::now() < self.until
    }

    /// Runs `pass` once, and then again while there is time.
    pub fn repeat(&self, mut pass: impl FnMut() -> Result<()>) -> Result<()> {
        pass()?;
        while self.has_time() {
            pass()?;
        }
        Ok(())
    }

    /// Shows that the check is alive, and has verified so many more work requests.
    pub fn advance(&self, requests: usize) {
        self.progress.steps.fetch_add(1, Relaxed);
        self.progress.requests.fetch_add(requests as u64, Relaxed);
    }

    pub fn cq(&self, depth: u32, direct: bool) -> CqBuilder {
        let builder = self.loopback.pd.context().cq(depth);
        if direct { builder.direct() } else { builder }
    }

    /// Connects two queue pairs of the port to each other. The identifiers must outlive the connection.
    pub fn connect<T: Connected>(&self, near: &QpControl<T>, far: &QpControl<T>) -> Result<Vec<CmId>> {
        self.advance(0);
        let Some(listener) = &self.loopback.listener else {
            let endpoints = [near.endpoint()?, far.endpoint()?];
            near.connect(&endpoints[1])?;
            far.connect(&endpoints[0])?;
            return Ok(Vec::new());
        };
        let own = listener.local_addr().context("the listener has no address")?;
        let client = CmId::resolved(own, self.timeout)?;
        let accept = || {
            let request = listener.next_request(self.timeout)?;
            ensure!(request.peer_addr().map(|peer| peer.ip()) == Some(own.ip()), "another machine connected to {own}");
            request.accept(far, &[], self.timeout)?;
            Ok(request)
        };
        let (connected, accepted) = thread::scope(|scope| {
            let accepting = scope.spawn(accept);
            (client.connect(near, &[], self.timeout), accepting.join())
        });
        connected?;
        Ok(vec![client, accepted.map_err(|_| anyhow!("accepting panicked"))??])
    }

    /// Runs `check` on a thread of its own, which is left behind if it hangs inside a call.
    pub fn watch<R: Send + 'static>(&self, check: impl FnOnce(&Self) -> Result<R> + Send + 'static) -> Result<R> {
        use std::sync::mpsc::{RecvTimeoutError, channel};
        let ((sender, result), trial) = (channel(), self.clone());
        thread::Builder::new().spawn(move || drop(sender.send(check(&trial))))?;
        // A check's own waits end sooner, and say what they waited for.
        let limit = self.timeout.saturating_mul(2);
        loop {
            let steps = self.progress.steps.load(Relaxed);
            match result.recv_timeout(limit) {
                Ok(result) => return result,
                Err(RecvTimeoutError::Disconnected) => return Err(anyhow!("the check panicked")),
                Err(RecvTimeoutError::Timeout) => {
                    ensure!(self.progress.steps.load(Relaxed) > steps, "hung: a call has not returned in {limit:?}");
                }
            }
        }
    }
}

/// Counts empty polls. A soft device may need this processor, so it yields now and then.
pub struct Patience {
    limit: Duration,
    polls: u32,
    since: Option<Instant>,
}

impl Patience {
    pub fn new(limit: Duration) -> Self {
        Self { limit, polls: 0, since: None }
    }

    /// Call it after each poll. It fails once the polls have been empty for the whole limit.
    #[inline]
    pub fn note(&mut self, was_empty: bool) -> Result<()> {
        if !was_empty {
            (self.polls, self.since) = (0, None);
            return Ok(());
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(256) {
            let waited = self.since.get_or_insert_with(Instant::now).elapsed();
            ensure!(waited < self.limit, "no completion came in {:?}", self.limit);
            thread::yield_now();
        }
        Ok(())
    }
}
