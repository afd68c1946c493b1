//! Sending a message from registered memory.

use std::any::TypeId;
use std::ops::{Range, RangeBounds};

use super::engine::Engine;
use super::flow::Route;
use super::link::{Operation, Side};
use super::ready;
use super::remote::{LONGEST, Registered};
use super::send::Progress;
use super::wire::{CONTROL_LEN, Frame, HEADER_LEN};
use crate::error::Result;
use crate::memory::{Frozen, RemoteSlice};
use crate::request::{Attachable, Request};

/// A registered message longer than this goes to a place of the receiver's, which saves a copy. Without an
/// invitation that takes an offer, and so a round trip.
const OFFER_ABOVE: usize = 16 << 10;

#[derive(Clone, Copy)]
enum Stage {
    Start,
    Offered,
    Pieces,
    /// With the frame that will tell of it.
    Direct(RemoteSlice, Frame),
    /// All bytes are posted. The frame that ends the message may have to wait for them to be done, so that the message
    /// is sent just when the program can change them again.
    Ending(Frame),
}

/// Sends a range of a region as one message, without copying it. It is sent if, and only if, the operation succeeds.
pub struct SendFrom<R: Attachable> {
    source: Registered<R>,
    progress: Progress,
    stage: Stage,
}

impl<R: Attachable> SendFrom<R> {
    pub fn new(engine: &Engine, region: &R, range: impl RangeBounds<usize>) -> Result<Self> {
        let source = Registered::new(engine, region, range)?;
        Ok(Self { progress: Progress::new(source.range.len()), source, stage: Stage::Start })
    }

    fn next(&self, len: usize) -> Range<usize> {
        let start = self.source.range.end - self.progress.left;
        start..start + len
    }

    /// Posts one piece from where it is.
    fn piece(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        let (part, mut bytes) = (self.progress.part(false), [0; CONTROL_LEN]);
        let route = ready!(engine.flow.route(self.progress.left, usize::MAX));
        let staging = &mut engine.outbox.staging;
        let (frame, len, requests) = match route {
            Route::Slot(len) => (Frame::Carried(part, len), len, 1),
            Route::Window(to) => (Frame::Placed(part, to.len()), to.len(), 2),
        };
        let start = ready!(staging.take(&engine.queue, CONTROL_LEN, engine.queue.posted() + requests));
        frame.write(engine.flow.send(&frame), &mut bytes);
        staging.region().write_at(start, &bytes)?;
        let data = self.source.span(self.next(len))?;
        match route {
            Route::Slot(_) => engine.queue.post(Request::send((staging.span(start, HEADER_LEN)?, data)), false)?,
            Route::Window(to) => {
                engine.queue.write_and_send(data, to, staging.span(start, frame.head_len())?, false)?
            }
        }
        (self.progress.left, self.progress.begun) = (self.progress.left - len, true);
        self.source.until = engine.queue.posted();
        Ok(Some(()))
    }

    /// Says whether there was one. It overtakes an offer, whose answer then counts for nothing.
    fn accept_invitation(&mut self, engine: &mut Engine) -> bool {
        let total = self.progress.total;
        let Some(to) = engine.flow.invitation(total).filter(|_| total > OFFER_ABOVE) else { return false };
        (engine.outbox.busy, self.stage) = (true, Stage::Direct(to, Frame::Landed(total as u64)));
        true
    }

    /// Whether the message may end while the device still reads it. Keeping a region attached takes an allocation,
    /// which a short message must not.
    fn may_keep(&self) -> bool {
        TypeId::of::<R>() == TypeId::of::<Frozen>() && self.progress.total > OFFER_ABOVE
    }

    /// Posts the next WRITE to the receiver's place, and says whether `frame` went with it to end the message.
    fn write(&mut self, engine: &mut Engine, place: RemoteSlice, frame: Frame) -> Result<bool> {
        let Progress { total, left, .. } = self.progress;
        let (rest, to, head) = (self.next(left), place.slice(total - left..)?, frame.head_len());
        let ends = left <= LONGEST && self.may_keep() && engine.flow.has_slot() && head <= engine.queue.qp.max_inline();
        if ends {
            let mut bytes = [0; CONTROL_LEN];
            frame.write(engine.flow.send(&frame), &mut bytes);
            self.source.write_and_send(engine, rest, to, &bytes[..head])?;
        } else {
            self.progress.left -= self.source.write(engine, rest, to)?;
        }
        if let Frame::Landed(_) = frame {
            engine.outbox.invited_until = self.source.until;
        }
        Ok(ends)
    }

    fn let_go(&mut self, engine: &mut Engine) {
        engine.end_turn();
        self.source.park(engine);
    }

    fn advance(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while engine.queue.has_room() {
            let Progress { total, left, .. } = self.progress;
            let stage = self.stage;
            match stage {
                Stage::Start if engine.outbox.busy => break,
                Stage::Start | Stage::Offered if self.accept_invitation(engine) => {}
                Stage::Start if total > OFFER_ABOVE => {
                    // An abandoned offer may still be unanswered. And a peer that invited the last message will most
                    // likely invite this one, by the time that the last has arrived.
                    let may_offer = engine.flow.answer().is_some()
                        && engine.flow.has_slot()
                        && engine.queue.has_retired(engine.outbox.invited_until);
                    ready!((may_offer && engine.send_control(Frame::Offer(total as u64))?).then_some(()));
                    (engine.outbox.busy, self.progress.begun, self.stage) = (true, true, Stage::Offered);
                }
                Stage::Start => (engine.outbox.busy, self.stage) = (true, Stage::Pieces),
                Stage::Offered => {
                    self.stage =
                        ready!(engine.flow.answer()).map_or(Stage::Pieces, |to| Stage::Direct(to, Frame::Written));
                }
                Stage::Pieces if left > 0 => ready!(self.piece(engine)?),
                Stage::Pieces => self.stage = Stage::Ending(Frame::Carried(self.progress.part(true), 0)),
                Stage::Direct(to, frame) if left > 0 => {
                    if self.write(engine, to, frame)? {
                        self.let_go(engine);
                        return Ok(Some(()));
                    }
                }
                Stage::Direct(_, frame) => self.stage = Stage::Ending(frame),
                Stage::Ending(frame) => {
                    let may_end =
                        (self.may_keep() || engine.queue.has_retired(self.source.until)) && engine.flow.has_slot();
                    return Ok((may_end && engine.send_control(frame)?).then(|| self.let_go(engine)));
                }
            }
        }
        Ok(None)
    }
}

impl<R: Attachable> Operation for SendFrom<R> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "send to";
    const STEPS: u32 = 1;

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        engine.may_send(self.progress.total)?;
        let sent = self.advance(engine)?;
        // Waiting for the device alone cannot deadlock, and is no reason to turn down the peer's offer.
        if sent.is_none() && !(matches!(self.stage, Stage::Ending(..)) && engine.flow.has_slot()) {
            engine.put_aside()?;
        }
        Ok(sent)
    }

    fn abandon(&mut self, engine: &mut Engine) {
        if !matches!(self.stage, Stage::Start) {
            self.let_go(engine);
        }
    }
}
