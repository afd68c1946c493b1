//! The operations that make sure of delivery, and that end a connection in order.

use super::operation::{Operation, Side};
use super::reactor::Engine;
use crate::error::{Result, error};
use crate::net::protocol::Phase;

/// Waits until what has been sent is in the peer's memory, and the device has finished with every earlier operation.
#[derive(Default)]
pub struct Flush {
    /// How many requests must complete. It is fixed once known, so that the flush does not wait for later sends.
    until: Option<u64>,
    /// Whether the caller does not wait, and so can receive for itself.
    is_nonblocking: bool,
}

impl Flush {
    pub fn nonblocking() -> Self {
        Self { until: None, is_nonblocking: true }
    }

    fn is_delivered(&mut self, engine: &mut Engine) -> Result<bool> {
        if engine.protocol.sender.is_due() {
            return Ok(false);
        }
        if self.until.is_none() {
            let may_post = !engine.has_failed();
            self.until = engine.queue().flush(may_post)?;
        }
        Ok(self.until.is_some_and(|until| engine.queue().has_completed(until)))
    }
}

impl Operation for Flush {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "deliver everything to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        let has_backlog = engine.protocol.sender.has_backlog();
        if has_backlog && !self.is_nonblocking {
            engine.protocol.buffer_incoming()?;
        }
        match self.is_delivered(engine) {
            Ok(true) => return Ok(Some(())),
            Ok(false) => {}
            Err(error) => engine.give_up(error),
        }
        let has_closed = engine.peer_phase() == Phase::Closed;
        if engine.has_failed() {
            engine.await_stop()?;
        } else if !(has_closed && has_backlog) || engine.queue().retains_regions() {
            return Ok(None);
        }
        match has_closed {
            true if engine.protocol.session.flow.peer_closed_with_everything() && !has_backlog => Ok(Some(())),
            true => Err(error!(Disconnected, "{} closed the connection before everything had arrived", engine.peer)),
            false => engine.check().map(|()| None),
        }
    }
}

/// Tells the peer that no more messages are coming.
pub struct Shutdown;

impl Operation for Shutdown {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "shut down sending to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        engine.end(Phase::ShutDown);
        if engine.protocol.sender.has_announced_end() || engine.protocol.session.flow.peer_closed_with_everything() {
            return Ok(Some(()));
        }
        engine.check()?;
        engine.protocol.buffer_incoming().map(|()| None)
    }
}

/// Delivers what has been sent, and then the end.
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
