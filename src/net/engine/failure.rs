//! Why a connection has failed, and what its calls say from then on.

use std::time::{Duration, Instant};

use super::Engine;
use crate::completion::{Completion, Op, Status};
use crate::error::{Error, ErrorKind, Result};
use crate::net::failure;
use crate::net::flow::Phase;
use crate::net::sizes::RECEIVES;

/// How long a device may take to give back the requests of a failed queue pair. It needs no answer from the peer for that.
const STOP_LIMIT: Duration = Duration::from_secs(2);
const STOP_PAUSE: Duration = Duration::from_micros(20);

impl Engine {
    #[cold]
    pub(super) fn request_failed(&mut self, done: &Completion) {
        match done.op() {
            Op::Recv => self.dead_receives += 1,
            _ => self.queue.complete_failed(done.requests()),
        }
        if self.failure.is_none() && self.established {
            // Once this side has disconnected, the event no longer tells who was first.
            self.read_events();
        }
        let Some(error) = done.status().err().filter(|_| self.failure.is_none() || self.lacks_cause) else { return };
        match (done.code(), done.op()) {
            // A rejection flushes the receives too, and only its event has the reason.
            (Status::FLUSHED, _) if !self.established => {}
            // siw reports the request that was under way when the socket closed as a local error.
            (Status::FLUSHED, _) | (Status::LOCAL_OPERATION, Op::Send | Op::Write | Op::Read) => self.ended(),
            (Status::LOCAL_LENGTH | Status::LOCAL_OPERATION, Op::Recv) => {
                self.distrust(&failure!(Protocol, "it sent a frame of more than {} bytes", self.flow.ours.slot_size));
            }
            _ => self.failed_because(&error),
        }
    }

    /// Fails the connection for the device's first complaint, which may come after the flushes that it caused.
    fn failed_because(&mut self, cause: &Error) {
        // A peer that has left answers nothing, but its machine is not dead.
        if !(self.peer_left && cause.kind() == ErrorKind::Unreachable) {
            if std::mem::take(&mut self.lacks_cause) {
                self.failure = None;
            }
            self.fail(cause.context(format_args!("the connection to {} failed", self.peer)));
        }
    }

    /// Fails the connection after its queue pair has, or its peer has disconnected.
    #[cold]
    pub(super) fn ended(&mut self) {
        if self.failure.is_none() {
            self.lacks_cause = true;
            self.fail(failure!(
                Disconnected,
                "the connection to {} ended without being closed: the peer's process ended, it aborted the connection or \
                 gave it up, the link went down, or a device refused a READ or WRITE",
                self.peer
            ));
        }
        // The queue pair also knows of what has no completion, such as a device's failure.
        let is_telling = |cause: &Error| {
            matches!(cause.kind(), ErrorKind::Unreachable | ErrorKind::RemoteAccess | ErrorKind::DeviceFailed)
        };
        if let Some(cause) = self.queue.qp.failure().filter(|cause| self.lacks_cause && is_telling(cause)) {
            self.failed_because(&cause);
        }
    }

    #[cold]
    pub(super) fn distrust(&mut self, cause: &Error) {
        self.distrusted = true;
        // It takes the place of an earlier failure, since a peer may break a rule and leave at once.
        (self.failure, self.lacks_cause) = (None, false);
        self.fail(failure!(Protocol, "{} broke the protocol: {cause}", self.peer));
    }

    /// Ends the connection for both sides, unless it has failed already.
    #[cold]
    pub(in crate::net) fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            (self.failure, self.changed) = (Some(error), true);
            self.signals.timer.set(None);
            if self.id.disconnect().is_err() {
                self.queue.qp.fail();
            }
        }
    }

    /// Fails the connection for the error of something that no operation waits for.
    #[cold]
    pub(in crate::net) fn give_up(&mut self, error: Error) {
        if self.queue.qp.failure().is_some() { self.ended() } else { self.fail(error) }
    }

    /// After a failure, waits until the device has given back every request. From then on it touches no memory for this
    /// connection, neither for those requests nor for the peer's.
    #[cold]
    pub(in crate::net) fn await_stop(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            self.drain();
            if self.queue.is_idle() && self.dead_receives + self.inbox.held() >= RECEIVES as usize {
                return Ok(());
            }
            if self.is_stuck {
                let device = self.cq.context().name();
                return Err(failure!(
                    DeviceFailed,
                    "{device} has not stopped the connection to {} within {STOP_LIMIT:?}, and may use its regions until \
                     it is dropped",
                    self.peer
                ));
            }
            self.is_stuck = start.elapsed() >= STOP_LIMIT;
            std::thread::sleep(STOP_PAUSE);
        }
    }

    /// Turns an operation's error into the connection's, if it only says that the queue pair or the connection has
    /// ended. The completion that has the cause may still be on its way then.
    #[cold]
    pub(in crate::net) fn blame(&mut self, error: Error) -> Error {
        if self.failure.is_none() && self.queue.qp.failure().is_some() {
            self.drain();
            self.ended();
        } else if !(self.lacks_cause && matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::QpFailed)) {
            return error;
        }
        if !self.queue.is_idle() {
            // The connection's failure is the better error, even of a device that does not stop.
            let _ = self.await_stop();
        }
        let is_explained = !self.lacks_cause && self.flow.phase < Phase::Closed;
        self.check().err().filter(|_| is_explained || error.kind() != ErrorKind::Disconnected).unwrap_or(error)
    }

    /// Fails unless requests can still reach the peer.
    #[inline]
    pub(in crate::net) fn check(&self) -> Result<()> {
        if self.failure.is_none() && self.flow.phase < Phase::Closed { Ok(()) } else { Err(self.why_not()) }
    }

    #[cold]
    fn why_not(&self) -> Error {
        match &self.failure {
            Some(error) if self.flow.phase < Phase::Closed || self.distrusted => error.clone(),
            _ => failure!(Disconnected, "{} has closed the connection", self.peer),
        }
    }

    /// Whether the peer has said that it sends no more. Otherwise a failure is an error, and never the end of the data.
    #[inline]
    pub(in crate::net) fn peer_has_finished(&self) -> Result<bool> {
        match &self.failure {
            Some(error) if self.flow.phase < Phase::ShutDown || self.distrusted => Err(error.clone()),
            _ => Ok(self.flow.phase >= Phase::ShutDown),
        }
    }
}
