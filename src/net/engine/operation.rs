//! A public call as a state machine, and one step of it.

use super::descriptors::Readable;
use super::reactor::Engine;
use crate::error::{Error, Result};

/// Returns `Ok(None)` from a step that cannot go on yet.
macro_rules! ready {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}
pub(super) use ready;

/// The direction that an operation belongs to, for its timeout and for an event loop's wake-ups.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    Recv,
    Send,
}

pub trait Operation {
    type Output;
    const SIDE: Side;
    /// Goes between "cannot" and the peer's address in an error.
    const ACTION: &'static str;
    /// How many steps a blocking call makes between two looks at the clock. A step is pause enough: a spin-loop hint
    /// only adds latency. A call for long messages makes fewer, and so yields sooner to a software device that is
    /// moving them.
    const STEPS: u32 = 16;

    /// Goes as far as it can. `None` asks to be called again when the engine has changed.
    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>>;

    /// Whether the [`shortcut`](Self::shortcut) is worth taking the lock for.
    #[inline(always)]
    fn has_shortcut(&self) -> bool {
        false
    }

    /// Does all of the operation if that is easy, in fewer instructions than a step. `None` leaves it to the steps,
    /// which also report any error.
    #[inline(always)]
    fn shortcut(&mut self, _: &mut Engine) -> Option<Self::Output> {
        None
    }

    /// Whether a step can make progress without polling the completion queue first.
    #[inline(always)]
    fn has_input(_: &Engine) -> bool {
        false
    }

    /// Lets go of what it holds in the engine, after an error, a timeout or a cancellation.
    fn cancel(&mut self, _: &mut Engine) {}
}

/// Steps `operation` for a caller that does not sleep.
#[inline(always)]
pub fn step<O: Operation>(engine: &mut Engine, operation: &mut O) -> Option<Result<O::Output>> {
    match O::SIDE {
        _ if O::has_input(engine) => {}
        Side::Recv => engine.poll(),
        Side::Send => engine.poll_device(),
    }
    let outcome = operation.step(engine).map_err(|error| failed(engine, operation, error)).transpose();
    free_slots::<O>(engine, outcome.is_some());
    outcome
}

/// Steps `operation` after acting on `readable`. If it returns `None`, the descriptors tell of whatever happens next.
pub fn step_and_arm<O: Operation>(
    engine: &mut Engine,
    operation: &mut O,
    readable: Option<Readable>,
) -> Option<Result<O::Output>> {
    match readable {
        Some(readable) => engine.serve(readable),
        None => engine.poll_all(),
    }
    let outcome = loop {
        match operation.step(engine) {
            Ok(None) if !engine.is_armed => engine.arm(),
            outcome => break outcome.map_err(|error| failed(engine, operation, error)).transpose(),
        }
    };
    free_slots::<O>(engine, outcome.is_some());
    // This has used up the event that others sleep for, so one of them must arm the queue.
    engine.protocol.session.changed |= readable.is_some() && !engine.is_armed;
    outcome
}

#[cold]
fn failed(engine: &mut Engine, operation: &mut impl Operation, error: Error) -> Error {
    operation.cancel(engine);
    engine.explain(error)
}

/// A receive that `is_done` keeps its slots, so that a reply leaves first. Any other step frees them.
#[inline(always)]
fn free_slots<O: Operation>(engine: &mut Engine, is_done: bool) {
    if !(is_done && matches!(O::SIDE, Side::Recv)) {
        engine.protocol.session.free_slots();
    }
}
