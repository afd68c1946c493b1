//! Why a connection has failed, and what its calls say from then on.

use super::Engine;
use crate::net::failure;
use crate::net::flow::Phase;
use crate::{Completion, Error, ErrorKind, Op, Result, Status};

impl Engine {
    #[cold]
    pub(super) fn request_failed(&mut self, done: &Completion) {
        let (Err(error), None) = (done.status(), &self.failure) else { return };
        match (done.code(), done.op()) {
            // A rejection flushes the receives too, and only its event has the reason.
            (Status::FLUSHED, _) if !self.established => {}
            // siw reports the request that was under way when the socket closed as a local error.
            (Status::FLUSHED, _) | (Status::LOCAL_OPERATION, Op::Send | Op::Write | Op::Read) => {
                self.fail(self.ended());
            }
            (Status::LOCAL_LENGTH | Status::LOCAL_OPERATION, Op::Recv) => {
                self.distrust(&failure!(Protocol, "it sent a frame of more than {} bytes", self.flow.ours.slot_size));
            }
            _ => self.fail(Error::new(error.kind(), format!("the connection to {} failed: {error}", self.peer))),
        }
    }

    #[cold]
    pub(super) fn ended(&self) -> Error {
        // An unsignalled request that got no answer has no completion of its own, and the flushes may come first.
        if let Some(cause) = self.queue.qp.failure().filter(|cause| cause.kind() == ErrorKind::Unreachable) {
            return failure!(Unreachable, "the connection to {} failed: {cause}", self.peer);
        }
        failure!(
            Disconnected,
            "the connection to {} ended without being closed: the peer's process ended, it gave the connection up, \
             the link went down, or a device refused a READ or WRITE",
            self.peer
        )
    }

    #[cold]
    pub(super) fn distrust(&mut self, cause: &Error) {
        self.distrusted = true;
        // It takes the place of an earlier failure, since a peer may break a rule and leave at once.
        self.failure = None;
        self.fail(failure!(Protocol, "{} broke the protocol: {cause}", self.peer));
    }

    /// Ends the connection for both sides, unless it has failed already.
    #[cold]
    pub(in crate::net) fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            (self.failure, self.changed) = (Some(error), true);
            self.signals.set_timer(None);
            if self.id.disconnect().is_err() {
                self.queue.qp.fail();
            }
        }
    }

    /// Turns an operation's error into the connection's, if it only says that the queue pair has failed.
    #[cold]
    pub(in crate::net) fn blame(&mut self, error: Error) -> Error {
        if self.failure.is_none() && self.queue.qp.failure().is_some() {
            self.drain();
            self.fail(self.ended());
            return self.check().err().unwrap_or(error);
        }
        error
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
