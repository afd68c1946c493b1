//! The operations that send and receive messages and bytes. The protocol does the work, and these add the engine's
//! errors.

use std::io::{IoSlice, IoSliceMut};
use std::ops::RangeBounds;

use super::operation::{Operation, Side};
use super::reactor::Engine;
use super::sink::Sink;
use super::source::Registered;
use crate::error::{Error, Result, error};
use crate::memory::{Access, Shared};
use crate::net::protocol::{Message, Outgoing, Payload, Protocol, SHORT, Slices, Target, ZeroCopy, sizes};
use crate::request::Attachable;
use crate::util::within;

/// Fails unless a message of `len` bytes may be sent.
#[inline(always)]
fn may_send(engine: &Engine, len: usize) -> Result<()> {
    engine.check()?;
    let Protocol { session, sender, .. } = &engine.protocol;
    if !sender.has_ended() && len as u64 <= session.flow.peer.max_message { Ok(()) } else { Err(refuse(engine, len)) }
}

#[cold]
fn refuse(engine: &Engine, len: usize) -> Error {
    let (peer, limit) = (engine.peer, engine.protocol.session.flow.peer.max_message);
    if engine.protocol.sender.has_ended() {
        return error!(Disconnected, "cannot send to {peer}: this side has shut down sending");
    }
    error!(
        MessageTooLarge,
        "cannot send a message of {len} bytes: {peer} takes at most {limit} (split it, or raise \
         ConnectionOptions::max_message there)"
    )
}

/// Sends unregistered bytes as one message. The message is sent if, and only if, the operation succeeds.
pub struct Send<P>(Outgoing<P>);

impl<'a> Send<&'a [u8]> {
    #[inline(always)]
    pub fn new(data: &'a [u8]) -> Self {
        Self(Outgoing::new(data))
    }
}

impl<'a, 'b> Send<Slices<'a, 'b>> {
    pub fn vectored(slices: &'a [IoSlice<'b>]) -> Self {
        Self(Outgoing::new(Slices::new(slices)))
    }
}

impl<P: Payload> Operation for Send<P> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "send to";

    #[inline(always)]
    fn has_shortcut(&self) -> bool {
        self.0.total() <= SHORT
    }

    #[inline(always)]
    fn shortcut(&mut self, engine: &mut Engine) -> Option<()> {
        engine.send_short(self.0.untouched()?)
    }

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        may_send(engine, self.0.total())?;
        Ok(engine.protocol.send(&mut self.0)?.then_some(()))
    }

    fn cancel(&mut self, engine: &mut Engine) {
        engine.protocol.sender.cancel(&mut engine.protocol.session, &mut self.0);
    }
}

/// Like [`Send`], but once the message has begun it copies the rest rather than wait.
pub struct TrySend<'a>(pub Send<&'a [u8]>);

impl Operation for TrySend<'_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "send to";

    #[inline(always)]
    fn has_shortcut(&self) -> bool {
        self.0.has_shortcut()
    }

    #[inline(always)]
    fn shortcut(&mut self, engine: &mut Engine) -> Option<()> {
        self.0.shortcut(engine)
    }

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        may_send(engine, self.0.0.total())?;
        Ok(engine.protocol.try_send(&mut self.0.0)?.then_some(()))
    }

    fn cancel(&mut self, engine: &mut Engine) {
        self.0.cancel(engine);
    }
}

/// Like [`Send`], for a range of a region, without a copy.
pub struct SendFrom<R: Attachable>(ZeroCopy<Registered<R>>);

impl<R: Attachable> SendFrom<R> {
    pub fn new(engine: &Engine, region: &R, range: impl RangeBounds<usize>) -> Result<Self> {
        let source = Registered::new(&engine.protocol.session.qp, region, range)?;
        let len = source.len();
        Ok(Self(ZeroCopy::new(source, len)))
    }
}

impl<R: Attachable> Operation for SendFrom<R> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "send to";
    const STEPS: u32 = 1;

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        may_send(engine, self.0.source.len())?;
        Ok(engine.protocol.send_from(&mut self.0)?.then(|| self.cancel(engine)))
    }

    fn cancel(&mut self, engine: &mut Engine) {
        self.0.finish(&mut engine.protocol.sender, &mut engine.protocol.session);
        self.0.source.release(engine.qp());
    }
}

/// Sends as many bytes of a stream as can go at once.
pub struct SendBytes<P>(pub P);

impl<'a, 'b> SendBytes<Slices<'a, 'b>> {
    pub fn vectored(slices: &'a [IoSlice<'b>]) -> Self {
        Self(Slices::new(slices))
    }
}

impl<P: Payload + Copy> Operation for SendBytes<P> {
    type Output = usize;
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "write to";

    #[inline(always)]
    fn has_shortcut(&self) -> bool {
        (1..=SHORT).contains(&self.0.left())
    }

    #[inline(always)]
    fn shortcut(&mut self, engine: &mut Engine) -> Option<usize> {
        engine.send_short(&self.0).map(|()| self.0.left())
    }

    fn step(&mut self, engine: &mut Engine) -> Result<Option<usize>> {
        may_send(engine, self.0.left().min(1))?;
        if self.0.left() == 0 {
            return Ok(Some(0));
        }
        let sent = engine.protocol.write(self.0, || sizes::ring(engine.options.window_size()))?;
        Ok((sent > 0).then_some(sent))
    }
}

/// For a receiving step that has found nothing: `Some` at the end of the data, and `None` to wait.
#[inline(always)]
fn at_end(engine: &mut Engine) -> Result<Option<()>> {
    let has_finished = engine.peer_has_finished()?;
    let Protocol { session, receiver, .. } = &mut engine.protocol;
    if has_finished {
        receiver.drop_partial()
    } else {
        receiver.caught_up(session)
    }
    Ok(has_finished.then_some(()))
}

/// A reader that has frames need not poll, as long as the send queue has room for the credit that reading makes due.
#[inline(always)]
fn has_frames(engine: &Engine) -> bool {
    engine.protocol.receiver.has_frames() && engine.protocol.session.qp.queue.has_room()
}

/// Puts the next message in an empty `Option`, which stays empty at the end of the data.
pub struct Recv<'a>(pub &'a mut Option<Message>);

impl Operation for Recv<'_> {
    type Output = ();
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "receive from";

    #[inline(always)]
    fn has_shortcut(&self) -> bool {
        true
    }

    #[inline(always)]
    fn shortcut(&mut self, engine: &mut Engine) -> Option<()> {
        engine.recv_short(self.0)
    }

    #[inline(always)]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        if engine.protocol.receiver.recv(&mut engine.protocol.session, self.0)? { Ok(Some(())) } else { at_end(engine) }
    }

    #[inline(always)]
    fn has_input(engine: &Engine) -> bool {
        has_frames(engine)
    }
}

fn target(engine: &Engine, region: Sink, range: impl RangeBounds<usize>) -> Result<Target<Sink>> {
    let (pd, registration) = (engine.protocol.session.qp.queue.qp.pd(), region.registration());
    if registration.pd.as_raw() != pd.as_raw() || !registration.access().contains(Access::REMOTE_WRITE) {
        return Err(error!(
            InvalidInput,
            "cannot receive into this region: register it in connection.pd(), with Access::REMOTE_WRITE"
        ));
    }
    Ok(Target { range: within(range, registration.len, "region")?, region })
}

/// Names the target for a message that is to come.
pub fn prepare_recv(engine: &mut Engine, region: &Shared, range: impl RangeBounds<usize>) -> Result<()> {
    let target = target(engine, region.into(), range)?;
    engine.protocol.receiver.prepare(&mut engine.protocol.session, target)
}

/// Takes the next message into one of the user's regions.
pub struct RecvInto {
    target: Target<Sink>,
    /// Whether the receiver counts it among its waiting targets.
    is_waiting: bool,
}

impl RecvInto {
    pub fn new(engine: &Engine, region: impl Into<Sink>, range: impl RangeBounds<usize>) -> Result<Self> {
        let target = target(engine, region.into(), range)?;
        engine.protocol.receiver.prepared.check_apart(&target, 1).map(|()| Self { target, is_waiting: false })
    }
}

impl Operation for RecvInto {
    type Output = Option<usize>;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "receive from";
    const STEPS: u32 = 1;

    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>> {
        let taken = match engine.protocol.receiver.recv_into(&mut engine.protocol.session, &self.target)? {
            None => at_end(engine)?.map(|()| None),
            len => Some(len),
        };
        if taken.is_some() {
            self.cancel(engine);
        } else if !std::mem::replace(&mut self.is_waiting, true) {
            engine.protocol.receiver.waiting_targets += 1;
        }
        Ok(taken)
    }

    fn cancel(&mut self, engine: &mut Engine) {
        if std::mem::take(&mut self.is_waiting) {
            engine.protocol.receiver.waiting_targets -= 1;
            engine.protocol.session.changed = true;
        }
    }
}

/// Takes the bytes of a stream that have arrived; none at its end.
pub struct RecvBytes<'a, 'b>(pub &'a mut [IoSliceMut<'b>]);

impl Operation for RecvBytes<'_, '_> {
    type Output = usize;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "read from";

    #[inline]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<usize>> {
        let mut total = 0;
        for into in self.0.iter_mut() {
            let read = engine.protocol.receiver.read(&mut engine.protocol.session, into);
            // Once bytes have been taken, an error must wait for the next call.
            let len = read.or_else(|error| if total > 0 { Ok(0) } else { Err(error) })?;
            total += len;
            if len < into.len() {
                return if total > 0 { Ok(Some(total)) } else { Ok(at_end(engine)?.map(|()| 0)) };
            }
        }
        Ok(Some(total))
    }
}
