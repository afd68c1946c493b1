//! Putting messages together from the frames that have arrived, and handing them to the receiving calls.
//!
//! Reading makes credit and answers due, and they are posted at once. An error in posting one is ignored here, because
//! a call that has taken a message must return it. The frame stays due, so the next attempt reports the error.

use super::buffered::{Body, Buffered};
use super::fifo::Fifo;
use super::message::{Message, Pool, SHORT};
use super::queue_pair::{QueuePair, Region};
use super::session::Session;
use super::targets::{Prepared, Target};
use super::window::Window;
use super::wire::{ALIGN, Frame, HEADER_LEN, Position};
use crate::error::{Result, error};
use crate::memory::RemoteSlice;

/// The state that the receiving calls of one connection share. All progress is here, so a cancelled call loses nothing.
pub struct Receiver<Q: QueuePair> {
    /// Data frames that flow control has accepted, in their slots.
    frames: Fifo<(Frame, Q::Buf)>,
    pub window: Window<Q::Region>,
    /// The message that earlier frames began.
    partial: Option<Body<Q::Region>>,
    /// Whole messages from before that one.
    buffered: Buffered<Q::Region>,
    /// How much of the oldest message a stream has read.
    read: usize,
    /// How many calls are waiting to receive into a target.
    pub waiting_targets: usize,
    pub prepared: Prepared<Q::Region>,
    /// An answer that has yet to be posted.
    answer: Option<Option<RemoteSlice>>,
    pool: Pool,
}

impl<Q: QueuePair> Receiver<Q> {
    pub fn new(window: Option<Q::Region>, slots: usize) -> Self {
        Self {
            frames: Fifo::new(slots),
            window: Window::new(window),
            partial: None,
            buffered: Buffered::new(),
            read: 0,
            waiting_targets: 0,
            prepared: Prepared::new(),
            answer: None,
            pool: Pool::default(),
        }
    }

    #[inline(always)]
    pub fn push(&mut self, frame: Frame, buf: Q::Buf) {
        self.frames.push_back((frame, buf));
    }

    #[inline(always)]
    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    /// Whether the next message has yet to begin.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.frames.is_empty() && self.buffered.is_empty() && self.partial.is_none()
    }

    /// How many frames are unread.
    pub fn unread(&self) -> usize {
        self.frames.len()
    }

    /// Frees the oldest frame's part of the window, and its slot. That of a `Carried` is kept until a batch is due.
    fn free_frame(&mut self, session: &mut Session<Q>) {
        let Some((frame, buf)) = self.frames.pop_front() else { return };
        if let Frame::Placed(_, len) = frame {
            self.window.free(session, len);
        }
        session.keep_slot(buf);
        session.free_if_due();
        if !matches!(frame, Frame::Carried(..)) {
            session.free_slots();
            let _ = self.send_due(session);
        }
    }

    /// Makes a message of the next frame, which is short and whole, and is not among `frames` any more.
    #[inline(always)]
    pub fn take_short(
        &mut self,
        session: &mut Session<Q>,
        (mut buf, len): (Q::Buf, usize),
        into: &mut Option<Message>,
    ) {
        self.prepared.advance();
        Message::put_short(into, Q::short_body(&mut buf), len);
        session.keep_slot(buf);
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.answer.is_some() || self.window.is_due()
    }

    /// Posts the answer, the grant and the credit that are due.
    pub fn send_due(&mut self, session: &mut Session<Q>) -> Result<()> {
        if session.is_active() {
            if let Some(target) = self.answer
                && session.send_control(Frame::Answer(target))?
            {
                self.answer = None;
            }
            self.window.send_due(session)?;
        }
        session.return_credit()
    }

    /// Fills `into` from the oldest frame's piece, starting `skip` bytes in.
    #[inline]
    fn copy_piece(&self, skip: usize, into: &mut [u8]) -> Result<()> {
        match self.frames.front() {
            Some((Frame::Carried(..), buf)) => into.copy_from_slice(&buf[HEADER_LEN + skip..][..into.len()]),
            _ => self.window.read(skip, into)?,
        }
        Ok(())
    }

    /// Reads frames up to the end of a message, buffers it, and returns whether it got that far. An offer is answered
    /// with `target`, or else with the prepared one, if the message fits.
    ///
    /// It never stops before a message because of its length: only reading on shows whether the sender has abandoned
    /// it.
    fn assemble(&mut self, session: &mut Session<Q>, target: Option<&Target<Q::Region>>) -> Result<bool> {
        while let Some(&(frame, _)) = self.frames.front() {
            self.buffered.reserve()?;
            let prepared = self.prepared.get(self.buffered.len());
            // Flow control has checked every length against `max_message`, which is a `usize`.
            let is_last = match frame {
                Frame::Carried(position, len) | Frame::Placed(position, len) => {
                    if position.first {
                        self.partial = None;
                        self.partial = Some(Body::Heap(self.pool.take(position.total as usize)?));
                    }
                    if let Some(Body::Heap(mut heap)) = self.partial.take() {
                        let start = heap.bytes.len();
                        heap.bytes.resize(start + len, 0);
                        self.copy_piece(0, &mut heap.bytes[start..])?;
                        self.partial = Some(Body::Heap(heap));
                    }
                    position.last
                }
                Frame::Offer(total) => {
                    self.partial = None;
                    self.partial = match target.or(prepared).and_then(|target| target.first(total as usize)) {
                        // Only an abandoned offer has a frame behind it.
                        _ if self.frames.len() > 1 => None,
                        Some(target) => Some(Body::Written(target)),
                        None => Some(Body::Heap(self.pool.take(total as usize)?)),
                    };
                    self.answer = Some(self.partial.as_ref().and_then(Body::target).map(Target::remote).transpose()?);
                    false
                }
                Frame::Landed(total) => {
                    self.partial = prepared.and_then(|target| target.first(total as usize)).map(Body::Written);
                    true
                }
                _ => true,
            };
            self.free_frame(session);
            if let Some(body) = self.partial.take_if(|_| is_last) {
                self.buffered.push(body);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves messages from their slots to the heap, until `limit` bytes are unread there. A sender that cannot go on
    /// calls this: the peer may be waiting to send too, and then neither would ever read.
    pub fn buffer_up_to(&mut self, session: &mut Session<Q>, limit: usize) -> Result<()> {
        let limit = limit.saturating_add(self.read);
        while self.waiting_targets == 0 && self.buffered.bytes() < limit && self.assemble(session, None)? {}
        Ok(())
    }

    fn pop_buffered(&mut self, session: &mut Session<Q>) -> Option<Body<Q::Region>> {
        let body = self.buffered.pop()?;
        self.prepared.advance();
        session.changed = true;
        Some(body)
    }

    /// Notes that a receiving call has found nothing. Only such a reader gains from a sender that is further ahead, so
    /// this is when the peer's demand is granted.
    #[inline(always)]
    pub fn caught_up(&mut self, session: &mut Session<Q>) {
        let demand = session.flow.take_demand();
        if demand != 0 {
            self.window.grow(session, demand);
        }
    }

    /// Drops what has arrived of a message that the peer's end has abandoned.
    pub fn drop_partial(&mut self) {
        self.partial = None;
    }

    /// Puts the next message in `into`, which is empty, if all of the message has arrived. Returns whether it has.
    #[inline(always)]
    pub fn recv(&mut self, session: &mut Session<Q>, into: &mut Option<Message>) -> Result<bool> {
        if self.buffered.is_empty() && self.partial.is_none() {
            let is_short = |(frame, _): &mut (Frame, _)| {
                matches!(frame, Frame::Carried(Position { first: true, last: true, .. }, ..=SHORT))
            };
            if let Some((_, buf)) = self.frames.pop_front_if(is_short) {
                let len = buf.len() - HEADER_LEN;
                self.take_short(session, (buf, len), into);
                session.free_if_due();
                return Ok(true);
            }
            if self.frames.is_empty() {
                return Ok(false);
            }
        }
        *into = self.recv_on_heap(session)?;
        Ok(into.is_some())
    }

    #[inline(never)]
    fn recv_on_heap(&mut self, session: &mut Session<Q>) -> Result<Option<Message>> {
        if self.buffered.is_empty() {
            if let Some((Frame::Carried(Position { first: true, last: true, .. }, len), buf)) = self.frames.front() {
                let mut heap = self.pool.take(*len)?;
                heap.bytes.extend_from_slice(&buf[HEADER_LEN..]);
                self.partial = None;
                self.prepared.advance();
                self.free_frame(session);
                return Ok(Some(heap.into_message()));
            }
            self.assemble(session, None)?;
        }
        if let Some(body) = self.buffered.front(&self.pool)? {
            body.on_heap(&self.pool)?;
        }
        Ok(if let Some(Body::Heap(heap)) = self.pop_buffered(session) { Some(heap.into_message()) } else { None })
    }

    /// Like [`recv`](Self::recv), into the start of `target`. It returns the message's length.
    pub fn recv_into(&mut self, session: &mut Session<Q>, target: &Target<Q::Region>) -> Result<Option<usize>> {
        if self.buffered.is_empty() && self.frames.is_empty() {
            return Ok(None);
        }
        // Another call may have prepared a target, or taken a message, since this one began.
        self.prepared.check_apart(target, 1)?;
        if self.buffered.is_empty() {
            self.assemble(session, Some(target))?;
        }
        let Some(body) = self.buffered.front(&self.pool)? else { return Ok(None) };
        let (len, room) = (body.len(), target.range.len());
        if len > room {
            return Err(error!(
                MessageTooLarge,
                "cannot receive a message of {len} bytes into a range of {room}: it stays, for recv or a larger range"
            ));
        }
        if !body.target().is_some_and(|written| target.begins_with(written)) {
            target.region.write_at(target.range.start, &body.on_heap(&self.pool)?.bytes)?;
        }
        self.pop_buffered(session);
        self.invite(session);
        Ok(Some(len))
    }

    /// Adds a target for the first message that has none.
    pub fn prepare(&mut self, session: &mut Session<Q>, target: Target<Q::Region>) -> Result<()> {
        let landing = self.partial.as_ref().and_then(Body::target).map(|target| (self.buffered.len(), target));
        self.prepared.push(target, self.buffered.targets().chain(landing))?;
        self.invite(session);
        Ok(())
    }

    /// Tells the peer of as many prepared targets as it can now. The peer offers a message that it has no invitation
    /// for.
    fn invite(&mut self, session: &mut Session<Q>) {
        for (message, target) in self.prepared.numbered() {
            if session.flow.may_invite(message) && session.is_active() {
                let _ = target.remote().and_then(|target| session.send_control(Frame::Invite(message, target)));
            }
        }
    }

    /// Fills `into` with the bytes that have arrived, whatever messages they are in, and returns how many that was.
    #[inline]
    pub fn read(&mut self, session: &mut Session<Q>, into: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < into.len() {
            let (rest, skip) = (&mut into[filled..], self.read);
            let buffered = match self.buffered.front(&self.pool) {
                // Once bytes have been taken, an error must wait for the next call.
                Err(_) if filled > 0 => break,
                buffered => buffered?,
            };
            let (len, size) = match (buffered, self.frames.front()) {
                (Some(Body::Written(_)), _) if filled > 0 => break,
                (Some(body), _) => {
                    let message = &body.on_heap(&self.pool)?.bytes;
                    let len = rest.len().min(message.len() - skip);
                    rest[..len].copy_from_slice(&message[skip..skip + len]);
                    (len, message.len())
                }
                (None, Some(&(Frame::Carried(at, size) | Frame::Placed(at, size), _))) if at.first && at.last => {
                    let len = rest.len().min(size - skip);
                    self.partial = None;
                    self.copy_piece(skip, &mut rest[..len])?;
                    (len, size)
                }
                // A message in pieces may yet be abandoned, so none of it counts until all of it has arrived.
                (None, Some(_)) if filled == 0 => match self.assemble(session, None)? {
                    true => continue,
                    false => break,
                },
                (None, _) => break,
            };
            (filled, self.read) = (filled + len, skip + len);
            if self.read < size {
                self.free_what_was_read(session);
            } else {
                self.read = 0;
                if self.pop_buffered(session).is_none() {
                    self.prepared.advance();
                    self.free_frame(session);
                }
            }
        }
        Ok(filled)
    }

    /// Frees the start of a piece in the window that a stream has read, so that it does not count against the writer.
    /// The rest of the piece stands for the piece from now on.
    fn free_what_was_read(&mut self, session: &mut Session<Q>) {
        if let Some((Frame::Placed(position, len), _)) = self.frames.front_mut().filter(|_| self.buffered.is_empty()) {
            let freed = self.read / ALIGN * ALIGN;
            (position.total, *len, self.read) = (position.total - freed as u64, *len - freed, self.read - freed);
            self.window.free(session, freed);
            let _ = session.return_credit();
        }
    }
}
