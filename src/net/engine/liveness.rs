//! The timeouts of a connection: of its handshake, of a silent peer, and of its closing after a drop.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use crate::error::{Result, error};
use crate::net::options::ConnectionOptions;

/// The timer ticks four times in the peer timeout. The second tick since a sign of life sends a probe, and the fourth
/// fails the connection.
const TICKS: u32 = 4;
/// How long a client on iWARP waits before it repeats its first probe.
pub const FIRST_RETRY: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// rdma_cm has yet to establish the connection.
    Connecting,
    /// A server is waiting for `Ready`.
    Established,
    /// A client on iWARP is waiting for any sign of life, and waits this long after its next probe. siw accepts a
    /// request before it starts to read the socket, and overlooks what arrives in between until more does.
    Probing(Duration),
    /// The handshake is over, whatever has happened since.
    Open,
}

pub struct Liveness {
    pub stage: Stage,
    /// Ticks since the last sign of life.
    pub silent_ticks: u32,
    /// When the handshake began.
    began: Instant,
    /// When the user dropped the connection.
    pub dropped: Option<Instant>,
}

impl Liveness {
    pub fn new(began: Instant) -> Self {
        Self { stage: Stage::Connecting, silent_ticks: 0, began, dropped: None }
    }

    pub fn connect_time_left(&self, options: &ConnectionOptions) -> Duration {
        options.connect_timeout.saturating_sub(self.began.elapsed())
    }

    /// `None` until the connection is dropped.
    pub fn linger_left(&self, options: &ConnectionOptions) -> Option<Duration> {
        self.dropped.map(|dropped| options.linger.saturating_sub(dropped.elapsed()))
    }

    /// The time until the next tick, if there is to be one.
    pub fn next_tick(&self, options: &ConnectionOptions) -> Option<Duration> {
        match self.stage {
            Stage::Connecting | Stage::Established => Some(self.connect_time_left(options)),
            Stage::Probing(wait) => Some(wait.min(self.connect_time_left(options))),
            Stage::Open => {
                options.peer_timeout.map(|timeout| timeout / TICKS).into_iter().chain(self.linger_left(options)).min()
            }
        }
    }

    /// Fails if a time has run out, and otherwise returns whether to probe the peer. It counts ticks and not time, so a
    /// period in which no call served the connection does not count against the peer.
    pub fn tick(&mut self, options: &ConnectionOptions, peer: SocketAddr) -> Result<bool> {
        match self.stage {
            Stage::Open => self.silent_ticks += 1,
            Stage::Probing(wait) if !self.connect_time_left(options).is_zero() => {
                self.stage = Stage::Probing(wait.saturating_mul(2));
                return Ok(true);
            }
            _ => {
                return Err(error!(
                    TimedOut,
                    "{peer} did not finish the handshake within {:?} (see ConnectionOptions::connect_timeout)",
                    options.connect_timeout
                ));
            }
        }
        if self.linger_left(options) == Some(Duration::ZERO) {
            return Err(error!(TimedOut, "cannot deliver everything to {peer} within the linger time"));
        }
        if self.silent_ticks >= TICKS {
            return Err(error!(
                Unreachable,
                "{peer} has stopped answering: its machine or the link is down (see ConnectionOptions::peer_timeout, \
                 which is {:?})",
                options.peer_timeout.unwrap_or_default()
            ));
        }
        // The third tick probes too, in case the send queue was full at the second.
        Ok(self.silent_ticks >= 2)
    }
}
