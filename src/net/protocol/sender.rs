//! Sending messages and bytes from unregistered memory, and the end of the data.

use super::flow::Phase;
use super::payload::Payload;
use super::queue_pair::QueuePair;
use super::session::Session;
use super::wire::{Frame, Position};
use crate::error::Result;
use crate::util::trace;

/// A message that is being copied to the peer.
pub struct Outgoing<P> {
    rest: P,
    total: usize,
    /// Whether a piece has been posted.
    has_begun: bool,
}

impl<P: Payload> Outgoing<P> {
    #[inline(always)]
    pub fn new(data: P) -> Self {
        Self { total: data.left(), rest: data, has_begun: false }
    }

    #[inline(always)]
    pub fn total(&self) -> usize {
        self.total
    }

    /// The whole message, unless it has begun.
    #[inline(always)]
    pub fn untouched(&self) -> Option<&P> {
        (!self.has_begun).then_some(&self.rest)
    }

    /// Posts as many pieces as it can, and returns whether that was all.
    fn post<Q: QueuePair>(&mut self, session: &mut Session<Q>) -> Result<bool> {
        loop {
            let (first, left, total) = (!self.has_begun, self.rest.left(), self.total as u64);
            let position = |len| Position { first, last: len == left, total };
            let Some(len) = session.send_piece(&mut self.rest, usize::MAX, position)? else { return Ok(false) };
            self.has_begun = true;
            if len == left {
                return Ok(true);
            }
        }
    }
}

/// The rest of a message whose call did not wait, and how much of that is still to be posted.
struct Backlog {
    bytes: Vec<u8>,
    left: usize,
    total: usize,
}

/// The state that the sending calls of one connection share.
pub struct Sender {
    /// Whether a message is partly posted. Messages are not interleaved, so the others wait.
    pub is_busy: bool,
    /// The last invited message is in flight until this many work requests have completed.
    pub invited_until: u64,
    backlog: Option<Backlog>,
    /// The phase that this side has been asked to go to, and the one that it has told the peer of.
    wanted: Phase,
    announced: Phase,
}

impl Sender {
    pub fn new() -> Self {
        Self { is_busy: false, invited_until: 0, backlog: None, wanted: Phase::Open, announced: Phase::Open }
    }

    /// Whether this side has shut down or closed, so that it takes no more messages.
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.wanted != Phase::Open
    }

    pub fn has_announced_end(&self) -> bool {
        self.announced != Phase::Open
    }

    #[inline(always)]
    pub fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }

    /// Whether it has frames to post that no call is driving.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.has_backlog() || self.announced != self.wanted
    }

    /// Posts what it can of `message`, and returns whether that was all. Unless it was, either call this again or
    /// [`cancel`](Self::cancel) the message.
    pub fn send<Q: QueuePair>(
        &mut self,
        session: &mut Session<Q>,
        message: &mut Outgoing<impl Payload>,
    ) -> Result<bool> {
        let had_begun = message.has_begun;
        if self.is_busy && !had_begun {
            return Ok(false);
        }
        let is_sent = message.post(session)?;
        self.is_busy = message.has_begun && !is_sent;
        session.changed |= had_begun && is_sent;
        Ok(is_sent)
    }

    /// Gives `message` up. The peer drops what it has of it when the next message begins.
    pub fn cancel<Q, P>(&mut self, session: &mut Session<Q>, message: &mut Outgoing<P>) {
        if std::mem::take(&mut message.has_begun) {
            self.release(session);
        }
    }

    /// Lets the next message begin.
    pub fn release<Q>(&mut self, session: &mut Session<Q>) {
        (self.is_busy, session.changed) = (false, true);
    }

    /// Copies the rest of `message`, to post it as room appears. It does so only if the message has begun, and returns
    /// whether it has.
    pub fn defer(&mut self, message: &mut Outgoing<&[u8]>) -> bool {
        let Outgoing { rest, total, has_begun } = *message;
        if has_begun {
            (self.backlog, message.has_begun) =
                (Some(Backlog { bytes: rest.to_vec(), left: rest.len(), total }), false);
        }
        has_begun
    }

    /// Posts as many bytes of a stream as it can, each piece as a whole message, and returns how many. `data` is not
    /// empty.
    pub fn write<Q: QueuePair>(&mut self, session: &mut Session<Q>, mut data: impl Payload) -> Result<usize> {
        let (total, most) = (data.left(), session.flow.peer.max_message.try_into().unwrap_or(usize::MAX));
        if self.is_busy {
            return Ok(0);
        }
        if session.send_piece(&mut data, most, Position::whole)?.is_some() {
            // Bytes have been taken, so an error must wait for the next call.
            while data.left() > 0 && matches!(session.send_piece(&mut data, most, Position::whole), Ok(Some(_))) {}
        }
        Ok(total - data.left())
    }

    /// Has the peer told of `phase`, behind everything that has been sent.
    pub fn end<Q: QueuePair>(&mut self, session: &mut Session<Q>, phase: Phase) {
        if self.wanted < phase {
            trace!(debug, ?phase, "sending ends");
            (self.wanted, session.changed) = (phase, true);
            session.end_messages();
        }
    }

    /// Posts the backlog, and then the end.
    pub fn send_due<Q: QueuePair>(&mut self, session: &mut Session<Q>) -> Result<()> {
        if let Some(Backlog { bytes, left, total }) = self.backlog.as_mut().filter(|_| session.is_active()) {
            let mut message = Outgoing { rest: &bytes[bytes.len() - *left..], total: *total, has_begun: true };
            let is_sent = message.post(session);
            *left = message.rest.len();
            if is_sent? {
                self.backlog = None;
                self.release(session);
            }
        }
        // A peer that has closed is told too: it learns from the count whether all of its own frames arrived.
        if self.announced != self.wanted && !self.has_backlog() {
            let closes = self.wanted == Phase::Closed;
            if session.send_control(if closes {
                Frame::Close(session.flow.frames_received())
            } else {
                Frame::Shutdown
            })? {
                (self.announced, session.is_stopped, session.changed) = (self.wanted, closes, true);
            }
        }
        Ok(())
    }
}
