//! The calls that receive.

use std::io::IoSliceMut;
use std::ops::RangeBounds;

use super::engine::Engine;
use super::link::{Operation, Side};
use super::message::Message;
use super::places::Place;
use crate::error::Result;
use crate::memory::Shared;

/// Takes the next message. All of its progress is the engine's, so nothing is lost if it is dropped.
pub struct Recv;

impl Operation for Recv {
    type Output = Option<Message>;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "receive from";

    #[inline(always)]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>> {
        engine.next_message()
    }
}

/// Takes the next message into a region of the program's.
pub struct RecvInto {
    place: Place,
    /// Whether it counts among the inbox's takers.
    waiting: bool,
}

impl RecvInto {
    pub fn new(engine: &Engine, region: &Shared, range: impl RangeBounds<usize>) -> Result<Self> {
        let place = Place::new(engine, region, range)?;
        engine.inbox.prepared.check_apart(&place, 1).map(|()| Self { place, waiting: false })
    }
}

impl Operation for RecvInto {
    type Output = Option<usize>;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "receive from";
    const STEPS: u32 = 1;

    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>> {
        let taken = engine.next_message_into(&self.place)?;
        if taken.is_some() {
            self.abandon(engine);
            engine.invite();
        } else if !std::mem::replace(&mut self.waiting, true) {
            engine.inbox.takers += 1;
        }
        Ok(taken)
    }

    fn abandon(&mut self, engine: &mut Engine) {
        if std::mem::take(&mut self.waiting) {
            (engine.inbox.takers, engine.changed) = (engine.inbox.takers - 1, true);
        }
    }
}

/// Names the place for a message that is to come.
pub fn prepare_recv(engine: &mut Engine, region: &Shared, range: impl RangeBounds<usize>) -> Result<()> {
    engine.prepare_place(Place::new(engine, region, range)?)
}

/// Takes the bytes that are there; none at the end of the stream.
pub struct RecvBytes<'a, 'b>(pub &'a mut [IoSliceMut<'b>]);

impl Operation for RecvBytes<'_, '_> {
    type Output = usize;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "read from";

    #[inline]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<usize>> {
        let mut total = 0;
        for into in self.0.iter_mut() {
            // Once bytes have been taken, an error must wait for the next call.
            let len = engine.read_bytes(into).or_else(|error| if total > 0 { Ok(0) } else { Err(error) })?;
            total += len;
            if len < into.len() {
                return if total > 0 { Ok(Some(total)) } else { engine.nothing(0) };
            }
        }
        Ok(Some(total))
    }
}
