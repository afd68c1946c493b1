//! Sending a message straight from registered memory.

use std::ops::Range;

use super::flow::Route;
use super::queue_pair::{QueuePair, Source};
use super::sender::Sender;
use super::session::Session;
use super::wire::{Frame, Position};
use crate::error::Result;
use crate::memory::RemoteSlice;

/// A message longer than this is written to a target of the receiver's, which saves a copy. Without an invitation that
/// takes an offer, and so a round trip.
const OFFER_ABOVE: usize = 16 << 10;

#[derive(Clone, Copy)]
enum Stage {
    Start,
    Offered,
    /// The message goes through the slots or the window.
    Pieces,
    /// The message goes to this target, and this frame will end it.
    Writing(RemoteSlice, Frame),
    /// All bytes are posted, and this frame ends the message. It may have to wait until the device has read the bytes,
    /// so that the message counts as sent exactly when the caller can change them again.
    Ending(Frame),
}

/// A message that is being sent without a copy.
pub struct ZeroCopy<S> {
    pub source: S,
    total: usize,
    /// How many bytes have been posted.
    posted: usize,
    /// Whether an offer or a piece has been posted.
    has_begun: bool,
    stage: Stage,
    /// The device has read the posted bytes once this many work requests have completed.
    until: u64,
}

impl<S> ZeroCopy<S> {
    pub fn new(source: S, total: usize) -> Self {
        Self { source, total, posted: 0, has_begun: false, stage: Stage::Start, until: 0 }
    }

    /// Whether the message is waiting for nothing but this side's device.
    pub fn waits_for_device<Q>(&self, session: &Session<Q>) -> bool {
        matches!(self.stage, Stage::Ending(_)) && session.flow.has_slot()
    }

    /// Lets the next message begin, whether this one has been sent or is given up.
    pub fn finish<Q>(&mut self, sender: &mut Sender, session: &mut Session<Q>) {
        if !matches!(std::mem::replace(&mut self.stage, Stage::Start), Stage::Start) {
            sender.release(session);
        }
    }

    /// Posts what it can, and returns whether the message is sent. Call [`finish`](Self::finish) at the end.
    pub fn advance<Q: QueuePair>(&mut self, sender: &mut Sender, session: &mut Session<Q>) -> Result<bool>
    where
        S: Source<Q>,
    {
        let total = self.total;
        // The caller keeps a region alive for the device by an allocation, which a short message must not make.
        let may_end_early = S::IMMUTABLE && total > OFFER_ABOVE;
        while session.qp.has_room() {
            let (left, has_slot) = (total - self.posted, session.flow.has_slot());
            self.stage = match (self.stage, session.flow.invitation(total).filter(|_| total > OFFER_ABOVE)) {
                (Stage::Start, _) if sender.is_busy => break,
                // An invitation overtakes an offer, whose answer is then ignored.
                (Stage::Start | Stage::Offered, Some(to)) => Stage::Writing(to, Frame::Landed(total as u64)),
                (Stage::Start, None) if total > OFFER_ABOVE => {
                    // An abandoned offer may still be unanswered. And a peer that invited the last message will most
                    // likely have invited this one by the time that the last has arrived.
                    let may_offer = session.flow.answer().is_some() && session.qp.has_completed(sender.invited_until);
                    if !(may_offer && has_slot && session.send_control(Frame::Offer(total as u64))?) {
                        break;
                    }
                    self.has_begun = true;
                    Stage::Offered
                }
                (Stage::Start, None) => Stage::Pieces,
                (Stage::Offered, None) => match session.flow.answer() {
                    Some(target) => target.map_or(Stage::Pieces, |to| Stage::Writing(to, Frame::Written)),
                    None => break,
                },
                (Stage::Pieces, _) if left == 0 => Stage::Ending(Frame::Carried(self.position(true), 0)),
                (Stage::Pieces, _) if self.send_piece(session)? => continue,
                (Stage::Pieces, _) => break,
                (Stage::Writing(_, frame), _) if left == 0 => Stage::Ending(frame),
                (Stage::Writing(to, frame), _) => {
                    let (len, head) = (left.min(S::MAX_WRITE), session.flow.encode(&frame));
                    let (range, ends) = (self.next(len), len == left && may_end_early && has_slot);
                    if !self.source.write(&mut session.qp, range, to.slice(self.posted..)?, ends.then_some(&head))? {
                        break;
                    }
                    (self.posted, self.until) = (self.posted + len, session.qp.posted());
                    if let Frame::Landed(_) = frame {
                        sender.invited_until = self.until;
                    }
                    if ends {
                        session.flow.sent(&frame, true);
                        return Ok(true);
                    }
                    continue;
                }
                (Stage::Ending(frame), _) => {
                    let may_end = (may_end_early || session.qp.has_completed(self.until)) && has_slot;
                    return Ok(may_end && session.send_control(frame)?);
                }
            };
            sender.is_busy = true;
        }
        Ok(false)
    }

    fn next(&self, len: usize) -> Range<usize> {
        self.posted..self.posted + len
    }

    fn position(&self, last: bool) -> Position {
        Position { first: !self.has_begun, last, total: self.total as u64 }
    }

    fn send_piece<Q: QueuePair>(&mut self, session: &mut Session<Q>) -> Result<bool>
    where
        S: Source<Q>,
    {
        let (frame, len, to) = match session.flow.route(self.total - self.posted, usize::MAX) {
            Some(Route::Slot(len)) => (Frame::Carried(self.position(false), len), len, None),
            Some(Route::Window(to)) => (Frame::Placed(self.position(false), to.len()), to.len(), Some(to)),
            None => {
                session.note_stall();
                return Ok(false);
            }
        };
        let (head, range) = (session.flow.encode(&frame), self.next(len));
        let is_sent = match to {
            Some(to) => self.source.write(&mut session.qp, range, to, Some(&head))?,
            None => self.source.send(&mut session.qp, &head, range)?,
        };
        if is_sent {
            session.flow.sent(&frame, true);
            (self.posted, self.has_begun, self.until) = (self.posted + len, true, session.qp.posted());
        }
        Ok(is_sent)
    }
}
