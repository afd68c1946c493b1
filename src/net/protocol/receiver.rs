//! Putting messages together from the frames that have arrived, and handing them to the program.

use std::collections::VecDeque;

use super::aside::{Aside, Body};
use super::engine::Engine;
use super::message::{Message, Pool};
use super::places::{Place, Prepared};
use super::wire::{Frame, HEADER_LEN, Part};
use super::{failure, sizes};
use crate::error::Result;
use crate::memory::{Buf, RemoteSlice, Shared};

pub(super) struct Inbox {
    window: Option<Shared>,
    /// Data frames that the flow has checked, in their slots.
    frames: VecDeque<(Frame, Buf)>,
    /// The slot of the last frame that was read, until its receive is posted again.
    spent: Option<Buf>,
    /// The message that the frames before those began.
    partial: Option<Body>,
    /// Whole messages from before that.
    aside: Aside,
    /// How much a stream has read of the oldest message.
    read: usize,
    /// How many `recv_into`s are waiting.
    pub takers: usize,
    pub prepared: Prepared,
    /// An answer that is yet to be posted.
    pub answer: Option<Option<RemoteSlice>>,
    pool: Pool,
}

impl Inbox {
    pub fn new(window: Option<Shared>, slots: usize) -> Self {
        Self {
            window,
            frames: VecDeque::with_capacity(slots),
            spent: None,
            partial: None,
            aside: Aside::default(),
            read: 0,
            takers: 0,
            prepared: Prepared::default(),
            answer: None,
            pool: Pool::default(),
        }
    }

    #[inline]
    pub fn push(&mut self, frame: Frame, buf: Buf) {
        self.frames.push_back((frame, buf));
    }

    /// How many receives it holds.
    pub fn held(&self) -> usize {
        self.frames.len() + usize::from(self.spent.is_some())
    }

    /// Hands the oldest of the messages that were put aside to the program.
    #[inline]
    fn take_aside(&mut self) -> Option<Body> {
        self.aside.pop().inspect(|_| self.prepared.advance())
    }

    /// The places that messages are landing or lying in, each with how many messages come before its own.
    pub fn occupied(&self) -> impl Iterator<Item = (usize, &Place)> {
        self.aside.places().chain(self.partial.as_ref().and_then(Body::place).map(|place| (self.aside.len(), place)))
    }

    /// The first `len` bytes of the place that is prepared for the message in the oldest frame.
    fn prepared_place(&self, len: usize) -> Option<Place> {
        self.prepared.place(self.aside.len())?.first(len)
    }
}

impl Engine {
    /// Gives the oldest frame's slot and part of the window back to the peer. If the peer is not short of slots, the
    /// last one waits for the end of the next step, so that an answer leaves first.
    #[inline(always)]
    fn free_frame(&mut self) {
        let Some((frame, buf)) = self.inbox.frames.pop_front() else { return };
        self.changed = true;
        let is_last = self.inbox.frames.is_empty() && self.inbox.spent.is_none();
        if is_last && matches!(frame, Frame::Carried(..)) && self.flow.may_keep_slot() {
            self.inbox.spent = Some(buf);
        } else {
            self.repost(buf);
            self.flow.free(&frame);
            self.catch_up();
        }
    }

    /// Whether a slot is waiting so.
    #[inline(always)]
    pub(super) fn has_spent(&self) -> bool {
        self.inbox.spent.is_some()
    }

    /// Frees that slot. Done before another frame comes in, this makes no credit due.
    #[inline(always)]
    pub(super) fn free_spent(&mut self) {
        if let Some(buf) = self.inbox.spent.take() {
            self.repost(buf);
            self.flow.free_slot();
        }
    }

    /// Gives back the part of the oldest piece that a stream has read, so that it does not count against the writer.
    fn free_what_was_read(&mut self) {
        if let Some((Frame::Placed(part, len), _)) = self.inbox.frames.front_mut()
            && self.inbox.aside.is_empty()
        {
            let freed = self.flow.free_start(self.inbox.read);
            (part.total, *len, self.inbox.read) = (part.total - freed as u64, *len - freed, self.inbox.read - freed);
            self.catch_up();
        }
    }

    /// Fills `into` from the oldest frame's piece, `skip` bytes in.
    #[inline]
    fn copy_piece(&self, skip: usize, into: &mut [u8]) -> Result<()> {
        match (self.inbox.frames.front(), &self.inbox.window) {
            (Some((Frame::Carried(..), buf)), _) => into.copy_from_slice(&buf[HEADER_LEN + skip..][..into.len()]),
            (Some((Frame::Placed(..), _)), Some(window)) => window.read_at(self.flow.read_offset() + skip, into)?,
            _ => {}
        }
        Ok(())
    }

    /// Reads frames up to the end of a message, puts it aside, and says whether it got that far. An offer is sent to
    /// `place`, or else to the one prepared for it, if it fits.
    ///
    /// It never stops before a message because of its length: only reading on shows whether the sender has abandoned it.
    fn assemble(&mut self, place: Option<&Place>) -> Result<bool> {
        while let Some(&(frame, _)) = self.inbox.frames.front() {
            self.inbox.aside.reserve()?;
            // The flow has held every length against `max_message`, which is a `usize`.
            let last = match frame {
                Frame::Carried(part, len) | Frame::Placed(part, len) => {
                    if part.first {
                        self.inbox.partial = None;
                        self.inbox.partial = Some(Body::Heap(self.inbox.pool.take(part.total as usize)?));
                    }
                    if let Some(Body::Heap(mut heap)) = self.inbox.partial.take() {
                        let start = heap.bytes.len();
                        heap.bytes.resize(start + len, 0);
                        self.copy_piece(0, &mut heap.bytes[start..])?;
                        self.inbox.partial = Some(Body::Heap(heap));
                    }
                    part.last
                }
                Frame::Offer(total) => {
                    // Only an abandoned offer has a frame behind it.
                    let (total, abandoned) = (total as usize, self.inbox.frames.len() > 1);
                    self.inbox.partial = None;
                    let mut target = None;
                    match place.map_or_else(|| self.inbox.prepared_place(total), |place| place.first(total)) {
                        _ if abandoned => {}
                        Some(place) => {
                            (target, self.inbox.partial) = (Some(place.remote()?), Some(Body::Direct(place)))
                        }
                        None => self.inbox.partial = Some(Body::Heap(self.inbox.pool.take(total)?)),
                    }
                    self.inbox.answer = Some(target);
                    false
                }
                Frame::Landed(total) => {
                    self.inbox.partial = self.inbox.prepared_place(total as usize).map(Body::Direct);
                    true
                }
                _ => true,
            };
            self.free_frame();
            if let Some(body) = self.inbox.partial.take_if(|_| last) {
                self.inbox.aside.push(body);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Moves messages out of their slots, for a sender that cannot go on. The peer may be in the same state, and would
    /// never read if nothing were taken from it.
    pub(super) fn put_aside(&mut self) -> Result<()> {
        self.put_aside_until(self.options.max_message)
    }

    /// Likewise for a stream's writer. Short writes use the slots up long before the ring, and a program that is used
    /// to sockets expects its bytes to count, not its writes.
    pub(super) fn put_writes_aside(&mut self) -> Result<()> {
        self.put_aside_until(sizes::ring(self.options.window).saturating_add(self.inbox.read))
    }

    /// The last message may take it past `limit`.
    fn put_aside_until(&mut self, limit: usize) -> Result<()> {
        while self.inbox.takers == 0 && self.inbox.aside.bytes() < limit && self.assemble(None)? {}
        Ok(())
    }

    /// The next message, or `Some(None)` after the last.
    #[inline(always)]
    pub(super) fn next_message(&mut self) -> Result<Option<Option<Message>>> {
        let inbox = &mut self.inbox;
        match inbox.frames.front() {
            _ if inbox.partial.is_some() || !inbox.aside.is_empty() => self.next_assembled(),
            None => self.nothing(None),
            Some((Frame::Carried(Part { first: true, last: true, .. }, _), buf)) => {
                let message = inbox.pool.copy(&buf[HEADER_LEN..])?;
                inbox.prepared.advance();
                self.free_frame();
                Ok(Some(Some(message)))
            }
            Some(_) => self.next_assembled(),
        }
    }

    fn next_assembled(&mut self) -> Result<Option<Option<Message>>> {
        if self.inbox.aside.is_empty() {
            self.assemble(None)?;
        }
        if let Some(body) = self.inbox.aside.front(&self.inbox.pool)? {
            body.on_heap(&self.inbox.pool)?;
        }
        let Some(Body::Heap(heap)) = self.inbox.take_aside() else { return self.nothing(None) };
        self.changed = true;
        Ok(Some(Some(heap.into())))
    }

    /// As [`next_message`](Self::next_message), into `place`; it gives the length.
    pub(super) fn next_message_into(&mut self, place: &Place) -> Result<Option<Option<usize>>> {
        if self.inbox.aside.is_empty() && self.inbox.frames.is_empty() {
            return self.nothing(None);
        }
        // Another call may have prepared a place, or taken a message, since this one began.
        self.inbox.prepared.check_apart(place, 1)?;
        let Place { region, range } = place;
        if self.inbox.aside.is_empty() {
            self.assemble(Some(place))?;
        }
        let Some(body) = self.inbox.aside.front(&self.inbox.pool)? else { return self.nothing(None) };
        if body.len() > range.len() {
            return Err(failure!(
                MessageTooLarge,
                "cannot receive a message of {} bytes into a range of {}: it stays, for recv or a larger range",
                body.len(),
                range.len()
            ));
        }
        if !body.place().is_some_and(|landed| place.begins_with(landed)) {
            region.write_at(range.start, &body.on_heap(&self.inbox.pool)?.bytes)?;
        }
        self.changed = true;
        Ok(Some(self.inbox.take_aside().map(|body| body.len())))
    }

    /// What a receiving step gives when nothing is there.
    #[inline(always)]
    pub(super) fn nothing<T>(&mut self, at_end: T) -> Result<Option<T>> {
        Ok(self.peer_has_finished()?.then(|| {
            self.inbox.partial = None;
            at_end
        }))
    }

    /// Fills `into` as far as bytes are there, whatever messages they are in.
    #[inline]
    pub(super) fn read_bytes(&mut self, into: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < into.len() {
            let (rest, skip) = (&mut into[filled..], self.inbox.read);
            let aside = match self.inbox.aside.front(&self.inbox.pool) {
                // Once bytes have been taken, an error must wait for the next call.
                Err(_) if filled > 0 => break,
                aside => aside?,
            };
            let (len, size) = match (aside, self.inbox.frames.front()) {
                (Some(Body::Direct(_)), _) if filled > 0 => break,
                (Some(body), _) => {
                    let message = &body.on_heap(&self.inbox.pool)?.bytes;
                    let len = rest.len().min(message.len() - skip);
                    rest[..len].copy_from_slice(&message[skip..skip + len]);
                    (len, message.len())
                }
                (None, Some(&(Frame::Carried(part, size) | Frame::Placed(part, size), _)))
                    if matches!(part, Part { first: true, last: true, .. }) =>
                {
                    let len = rest.len().min(size - skip);
                    self.inbox.partial = None;
                    self.copy_piece(skip, &mut rest[..len])?;
                    (len, size)
                }
                // A message in pieces may yet be abandoned, so none of it counts until all of it is there.
                (None, Some(_)) if filled == 0 => {
                    if self.assemble(None)? {
                        continue;
                    }
                    break;
                }
                (None, _) => break,
            };
            (filled, self.inbox.read) = (filled + len, skip + len);
            if self.inbox.read == size {
                self.inbox.read = 0;
                if self.inbox.take_aside().is_none() {
                    self.inbox.prepared.advance();
                    self.free_frame();
                }
            } else {
                self.free_what_was_read();
            }
        }
        Ok(filled)
    }
}
