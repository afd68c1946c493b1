//! Making sure that what was sent has arrived, and ending a connection in order.

use super::engine::Engine;
use super::failure;
use super::flow::Phase;
use super::link::{Operation, Side};
use super::wire::Frame;
use crate::error::Result;

/// How far this side has come towards the end.
#[derive(Default)]
pub(super) struct Ending {
    /// The phase that the program has asked for, and the one that the peer has been told of.
    wanted: Option<Phase>,
    announced: Option<Phase>,
    /// How much of the queue's work the last confirming READ covers, and how many requests must retire for it.
    confirming: (u64, u64),
}

impl Ending {
    #[inline]
    pub fn has_begun(&self) -> bool {
        self.wanted.is_some()
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.announced < self.wanted
    }

    pub fn has_sent_close(&self) -> bool {
        self.announced == Some(Phase::Closed)
    }
}

impl Engine {
    /// Asks for the peer to be told of `phase`, behind what has been sent.
    pub(super) fn end(&mut self, phase: Phase) {
        if self.ending.wanted < Some(phase) {
            (self.ending.wanted, self.changed) = (Some(phase), true);
            self.catch_up();
        }
    }

    /// A peer that has closed is told too: it learns from the count whether everything of its own arrived.
    pub(super) fn send_ending(&mut self) -> Result<()> {
        if self.ending.is_due() && !self.outbox.has_backlog() {
            let closing = self.ending.wanted == Some(Phase::Closed);
            if self.send_control(if closing { Frame::Close(self.flow.arrived()) } else { Frame::Shutdown })? {
                (self.ending.announced, self.changed) = (self.ending.wanted, true);
            }
        }
        Ok(())
    }

    /// Whether everything that was posted up to now, by whatever operation, is done and has reached the peer's device.
    /// Otherwise it sees to it that this becomes known.
    /// `target` keeps an operation from waiting for what others send later.
    fn confirm(&mut self, target: &mut Option<u64>) -> Result<bool> {
        if self.outbox.has_backlog() || self.ending.is_due() {
            return Ok(false);
        }
        let sent = self.queue.work();
        if let Some(until) = *target {
            return Ok(self.queue.has_retired(until));
        }
        if self.ending.confirming.0 < sent {
            if self.failure.is_some() || !self.queue.has_control_room(1) {
                return Ok(false);
            }
            self.queue.confirm(&self.flow.peer)?;
            self.ending.confirming = (sent, self.queue.posted());
        }
        Ok(self.queue.has_retired(*target.insert(self.ending.confirming.1)))
    }

    /// Waits for [`confirm`](Self::confirm), or for the end of the connection.
    fn delivered(&mut self, target: &mut Option<u64>) -> Result<Option<()>> {
        match self.confirm(target) {
            Ok(true) => return Ok(Some(())),
            Ok(false) => {}
            Err(error) => self.give_up(error),
        }
        let closed = self.flow.phase == Phase::Closed;
        let is_hopeless = closed && self.outbox.has_backlog() && !self.queue.has_parked();
        if self.failure.is_none() && !is_hopeless {
            return Ok(None);
        }
        if self.failure.is_some() {
            self.await_stop()?;
        }
        match closed {
            true if self.flow.peer_closed_with_everything() && !self.outbox.has_backlog() => Ok(Some(())),
            true => Err(failure!(Disconnected, "{} closed the connection before everything had arrived", self.peer)),
            false => self.check().map(|()| None),
        }
    }
}

/// Waits until what has been sent is in the peer's memory, and the device has finished with every earlier operation.
#[derive(Default)]
pub struct Flush {
    target: Option<u64>,
    hasty: bool,
}

impl Flush {
    /// For a caller that does not wait, and so can read by itself.
    pub fn hasty() -> Self {
        Self { target: None, hasty: true }
    }
}

impl Operation for Flush {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "deliver everything to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        if engine.outbox.has_backlog() && !self.hasty {
            engine.put_aside()?;
        }
        engine.delivered(&mut self.target)
    }
}

/// Tells the peer that no more is coming.
pub struct Shutdown;

impl Operation for Shutdown {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "shut down sending to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        engine.end(Phase::ShutDown);
        if engine.ending.announced.is_some() || engine.flow.peer_closed_with_everything() {
            return Ok(Some(()));
        }
        engine.check()?;
        engine.put_aside().map(|()| None)
    }
}

/// Delivers what has been sent, and the end.
#[derive(Default)]
pub struct Close(Flush);

impl Operation for Close {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "deliver everything to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        engine.end(Phase::Closed);
        self.0.step(engine)
    }
}
