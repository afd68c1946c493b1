//! One end of a connection: both directions, and the calls that involve both.

use super::flow::{FlowControl, Phase};
use super::message::Message;
use super::payload::Payload;
use super::queue_pair::{QueuePair, Source};
use super::receiver::Receiver;
use super::sender::{Outgoing, Sender};
use super::session::Session;
use super::sizes::GRANTED_SLOTS;
use super::wire::{Frame, HEADER_LEN, Hello, Position};
use super::zero_copy::ZeroCopy;
use crate::error::Result;
use crate::util::{rarely, trace};

/// One end of a connection.
///
/// Its driver passes each completed receive to [`receive`](Self::receive), and calls [`send_due`](Self::send_due) after
/// completions. A call that cannot finish is made again after the session has `changed`. Reading keeps slots back, up
/// to a batch, and the driver [frees](Session::free_slots) them after any step but a receive that has finished.
pub struct Protocol<Q: QueuePair> {
    /// Declared first, so that the queue pair is destroyed before the memory that it uses.
    pub session: Session<Q>,
    pub sender: Sender,
    pub receiver: Receiver<Q>,
}

impl<Q: QueuePair> Protocol<Q> {
    /// `ours` describes `window` and the receives that `qp` has posted. Only the server knows the `peer`'s hello yet.
    pub fn new(qp: Q, window: Option<Q::Region>, ours: Hello, peer: Option<Hello>) -> Self {
        let granted = if ours.grows { GRANTED_SLOTS as usize } else { 0 };
        let receiver = Receiver::new(window, usize::from(ours.slots + ours.slack) + granted);
        Self { session: Session::new(qp, FlowControl::new(ours, peer)), sender: Sender::new(), receiver }
    }

    /// Gives a client the server's hello, and posts `Ready`. On iWARP the server may not send until that has arrived.
    pub fn start(&mut self, peer: Hello) -> Result<()> {
        self.session.set_peer(peer);
        self.session.send_control(Frame::Ready).map(drop)
    }

    /// Takes in a SEND, or a WRITE with an `immediate`. An error names the rule that the peer has broken, and the
    /// receive is then not posted again.
    #[inline(always)]
    pub fn receive(&mut self, buf: Q::Buf, immediate: Option<u32>) -> Result<()> {
        if immediate.is_none() && self.session.flow.receive_whole(&buf, self.session.flow.message_limit()).is_some() {
            let len = buf.len() - HEADER_LEN;
            self.receiver.push(Frame::Carried(Position::whole(len), len), buf);
        } else if immediate.is_none() && self.session.flow.receive_credit(&buf) {
            self.session.qp.repost(buf);
        } else {
            return self.receive_any(buf, immediate);
        }
        Ok(())
    }

    /// A shortcut for [`receive`](Self::receive) and then [`Receiver::recv`], while the receiver
    /// [is idle](Receiver::is_idle). It takes a SEND that is a short message, and hands any other back. Call
    /// [`Session::free_if_due`] next.
    #[inline(always)]
    pub fn recv_short(&mut self, buf: Q::Buf, into: &mut Option<Message>) -> Result<(), Q::Buf> {
        let len = buf.len().wrapping_sub(HEADER_LEN);
        let Some(has_credit) = self.session.flow.receive_whole(&buf, self.session.short_recv_limit) else {
            return Err(buf);
        };
        if has_credit && self.sender.is_due() {
            rarely();
            // The message must be returned. What is due stays so, and the next attempt reports the error.
            let _ = self.send_due();
        }
        self.receiver.take_short(&mut self.session, (buf, len), into);
        Ok(())
    }

    /// [`receive`](Self::receive), for a SEND that [`recv_short`](Self::recv_short) has handed back.
    #[inline(always)]
    pub fn receive_declined(&mut self, buf: Q::Buf) -> Result<()> {
        // Any frame with a header may have carried the credit that closed the shortcut.
        if self.session.short_recv_limit == 0 {
            self.session.note_credit();
        }
        self.receive(buf, None)
    }

    /// A shortcut for [`send`](Self::send) and [`write`](Self::write), if `data` is short and can go at once. Returns
    /// whether it has gone.
    #[inline(always)]
    pub fn send_short(&mut self, data: &impl Payload) -> bool {
        let is_sent = !self.sender.is_busy && self.session.send_short(data);
        debug_assert!(!is_sent || self.session.is_active() && !self.sender.has_ended());
        is_sent
    }

    #[inline(never)]
    fn receive_any(&mut self, buf: Q::Buf, immediate: Option<u32>) -> Result<()> {
        let flow = &mut self.session.flow;
        let frame = match immediate {
            Some(immediate) => flow.receive_immediate(immediate)?,
            None => flow.receive(&buf)?,
        };
        if frame.uses_slot() {
            self.receiver.push(frame, buf);
        } else {
            if matches!(frame, Frame::Shutdown | Frame::Close(_)) {
                trace!(debug, phase = ?flow.phase, "the peer's sending ends");
            }
            if !self.session.is_active() {
                self.session.end_messages();
            }
            self.session.qp.repost(buf);
            self.receiver.window.finish_switch(&mut self.session);
        }
        Ok(())
    }

    /// How many receive buffers are not posted.
    pub fn held(&self) -> usize {
        self.receiver.unread() + self.session.flow.kept_slots() as usize
    }

    /// Whether there are frames to post that no call is driving.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        let flow = &self.session.flow;
        flow.owes_credit() || flow.owes_switch().is_some() || self.receiver.is_due() || self.sender.is_due()
    }

    /// Posts those frames, as far as there is room.
    pub fn send_due(&mut self) -> Result<()> {
        if self.session.is_active() {
            self.session.switch()?;
            self.receiver.send_due(&mut self.session)?;
        }
        if self.session.is_stopped { Ok(()) } else { self.sender.send_due(&mut self.session) }
    }

    /// Lets time pass, so that old stalls are forgotten and an unused window shrinks.
    pub fn tick(&mut self) {
        self.session.forget_stalls();
        self.receiver.window.tick(&mut self.session);
    }

    /// Buffers the peer's messages, for a call that waits for the peer to read. Without this, two sides that both wait
    /// to send would deadlock.
    pub fn buffer_incoming(&mut self) -> Result<()> {
        let limit = self.session.flow.ours.max_message as usize;
        self.receiver.buffer_up_to(&mut self.session, limit)
    }

    /// One step of sending `message` for a call that waits. Returns whether the message is sent.
    pub fn send(&mut self, message: &mut Outgoing<impl Payload>) -> Result<bool> {
        if self.sender.send(&mut self.session, message)? { Ok(true) } else { self.buffer_incoming().map(|()| false) }
    }

    /// Takes all of `message` or none of it, and returns which.
    pub fn try_send(&mut self, message: &mut Outgoing<&[u8]>) -> Result<bool> {
        Ok(self.sender.send(&mut self.session, message)? || self.sender.defer(message))
    }

    /// Like [`send`](Self::send), for registered memory.
    pub fn send_from(&mut self, message: &mut ZeroCopy<impl Source<Q>>) -> Result<bool> {
        let is_sent = message.advance(&mut self.sender, &mut self.session)?;
        // Waiting for the device alone cannot deadlock, and is no reason to turn down the peer's offer.
        if !is_sent && !message.waits_for_device(&self.session) {
            self.buffer_incoming()?;
        }
        Ok(is_sent)
    }

    /// Posts as many bytes of a stream as it can, and returns how many. If that is none, it buffers up to `limit` bytes
    /// of the peer's: short writes use up the slots long before the window, and the user of a stream counts bytes.
    pub fn write(&mut self, data: impl Payload, limit: impl FnOnce() -> usize) -> Result<usize> {
        let left = data.left();
        let sent = self.sender.write(&mut self.session, data)?;
        // Waiting for the device alone cannot deadlock, and is no reason to copy what has come in.
        if sent == 0 && (self.sender.is_busy || self.session.flow.route(left, usize::MAX).is_none()) {
            self.receiver.buffer_up_to(&mut self.session, limit())?;
        }
        Ok(sent)
    }

    /// Has the peer told of `phase` by [`send_due`](Self::send_due), behind everything that has been sent.
    pub fn end(&mut self, phase: Phase) {
        self.sender.end(&mut self.session, phase);
    }
}
