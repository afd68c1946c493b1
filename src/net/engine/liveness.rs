//! The events and ticks that open a connection, and that find out whether its peer is still there.

use std::time::{Duration, Instant};

use super::Engine;
use crate::cm::CmEventKind;
use crate::error::{Error, Result};
use crate::net::failure;
use crate::net::flow::Phase;
use crate::net::options::ConnectionOptions;
use crate::net::wire::{Frame, Hello, Refusal};

/// The timer ticks four times in the peer timeout. The second since a sign of life sends a probe, and the
/// fourth is the verdict.
const TICKS: u32 = 4;
/// How long a client on iWARP waits before it first probes again; see [`Engine::nudge`].
const FIRST_NUDGE: Duration = Duration::from_millis(10);

impl Engine {
    #[inline]
    pub(super) fn heard(&mut self) {
        self.silence = 0;
        if self.nudging.take().is_some() {
            self.start_ticking();
        }
    }

    pub(super) fn read_events(&mut self) {
        loop {
            let outcome = match self.id.channel().wait(Duration::ZERO).map(|event| event.map(|event| event.kind)) {
                Ok(None) => return,
                Ok(Some(CmEventKind::Established(answer))) => self.establish(&answer.private_data),
                Ok(Some(CmEventKind::Disconnected)) => {
                    self.peer_left |= self.failure.is_none();
                    // The peer's last frames were there before the event, and say whether this is an orderly end.
                    self.drain();
                    self.ended();
                    Ok(())
                }
                Ok(Some(CmEventKind::Failed(error))) | Err(error) => {
                    Err(Refusal::explain(error.private_data()).map_or(error, |cause| self.cannot_connect(&cause)))
                }
                Ok(Some(_)) => Ok(()),
            };
            self.changed = true;
            if let Err(error) = outcome {
                self.drain();
                self.fail(error);
            }
        }
    }

    fn establish(&mut self, answer: &[u8]) -> Result<()> {
        if self.flow.peer == Hello::default() {
            self.flow.meet(Hello::parse(answer).map_err(|cause| self.cannot_connect(&cause))?);
            // On iWARP the accepting side may not send until this has come.
            self.send_control(Frame::Ready)?;
            if self.is_iwarp() {
                self.nudge(FIRST_NUDGE)?;
            }
        }
        self.established = true;
        self.start_ticking();
        Ok(())
    }

    /// siw answers a request before it starts to read the socket, and what comes in between lies there until more
    /// does. So a client probes, at growing intervals, until it has heard something.
    fn nudge(&mut self, wait: Duration) -> Result<()> {
        self.nudging = Some(wait.saturating_mul(2));
        self.signals.timer.set(Some(wait.min(self.options.connect_timeout.saturating_sub(self.began.elapsed()))));
        self.probe()
    }

    fn probe(&mut self) -> Result<()> {
        if self.queue.has_control_room(1) { self.queue.confirm(&self.flow.peer) } else { Ok(()) }
    }

    fn cannot_connect(&self, cause: &Error) -> Error {
        cause.context(format_args!("cannot connect to {}", self.peer))
    }

    pub(super) fn start_ticking(&mut self) {
        if self.has_opened() && self.failure.is_none() {
            let tick = self.options.peer_timeout.map(|timeout| timeout / TICKS);
            self.signals.timer.set(tick.into_iter().chain(self.linger_left()).min());
        }
    }

    /// The program has dropped the connection, which fails unless it is done with within the linger time. The peer is
    /// told of the end only if it `is_orderly`.
    pub(in crate::net) fn start_lingering(&mut self, is_orderly: bool) {
        if self.dropped.is_none() {
            self.dropped = Some(Instant::now());
            self.start_ticking();
            if is_orderly {
                // The last frame counts those that have arrived.
                self.pump_all();
                self.end(Phase::Closed);
            }
        }
    }

    /// `None` until the connection is dropped.
    pub(in crate::net) fn linger_left(&self) -> Option<Duration> {
        self.dropped.map(|dropped| self.options.linger.saturating_sub(dropped.elapsed()))
    }

    /// Ticks are counted, and each sets the timer anew, so time in which nobody served the connection does not count
    /// against the peer.
    pub(super) fn tick(&mut self) -> Result<()> {
        let (peer, ConnectionOptions { connect_timeout, peer_timeout, .. }) = (self.peer, &self.options);
        if !self.has_opened() {
            return match self.nudging.filter(|_| self.began.elapsed() < *connect_timeout) {
                Some(wait) => self.nudge(wait),
                None => Err(failure!(
                    TimedOut,
                    "{peer} did not finish the handshake within {connect_timeout:?} (see ConnectionOptions::connect_timeout)"
                )),
            };
        }
        if self.linger_left() == Some(Duration::ZERO) {
            return Err(failure!(TimedOut, "cannot deliver everything to {peer} within the linger time"));
        }
        self.silence += 1;
        if self.silence >= TICKS {
            return Err(failure!(
                Unreachable,
                "{peer} has stopped answering: its machine or the link is down (see ConnectionOptions::peer_timeout, \
                 which is {:?})",
                peer_timeout.unwrap_or_default()
            ));
        }
        self.start_ticking();
        // A queue that is full at the first chance has another.
        if self.silence >= 2 { self.probe() } else { Ok(()) }
    }
}
