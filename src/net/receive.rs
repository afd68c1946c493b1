//! Putting messages together from the frames that have arrived, and handing them to the program.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::ops::{Range, RangeBounds};

use super::engine::Engine;
use super::link::{Operation, Side};
use super::message::{Heap, Pool};
use super::wire::{Frame, HEADER_LEN, Part};
use super::{Message, failure, within};
use crate::{Access, Buf, RemoteSlice, Result, Shared};

/// What a message that is put aside counts for beyond its length, so that empty ones are bounded too.
const OVERHEAD: usize = 64;

/// A range of a region of the program's.
#[derive(Clone)]
struct Place {
    region: Shared,
    range: Range<usize>,
}

/// A message, or the start of one, that has left its slots.
enum Body {
    Heap(Heap),
    /// The peer writes it straight to where a `recv_into` wanted it.
    Direct(Place),
}

pub(super) struct Inbox {
    window: Option<Shared>,
    /// Data frames that the flow has checked, in their slots.
    frames: VecDeque<(Frame, Buf)>,
    /// The message that the frames before those began.
    partial: Option<Body>,
    /// Whole messages from before that, and what they count for.
    aside: VecDeque<Message>,
    aside_bytes: usize,
    /// How much a stream has read of the oldest message.
    read: usize,
    /// How many `recv_into`s are waiting.
    takers: usize,
    /// An answer that is yet to be posted.
    pub answer: Option<Option<RemoteSlice>>,
    pool: Pool,
}

impl Inbox {
    pub fn new(window: Option<Shared>, slots: usize) -> Self {
        let (frames, aside, pool) = (VecDeque::with_capacity(slots), VecDeque::new(), Pool::default());
        Self { window, frames, partial: None, aside, aside_bytes: 0, read: 0, takers: 0, answer: None, pool }
    }

    #[inline]
    pub fn push(&mut self, frame: Frame, buf: Buf) {
        self.frames.push_back((frame, buf));
    }

    fn set_aside(&mut self, message: Message) {
        self.aside_bytes += message.len() + OVERHEAD;
        self.aside.push_back(message);
    }

    #[inline]
    fn take_aside(&mut self) -> Option<Message> {
        let message = self.aside.pop_front()?;
        self.aside_bytes -= message.len() + OVERHEAD;
        if self.aside.is_empty() {
            self.aside.shrink_to(16);
        }
        Some(message)
    }

    fn on_heap(&self, body: Body) -> Result<Message> {
        match body {
            Body::Heap(heap) => Ok(heap.into()),
            Body::Direct(Place { region, range }) => {
                let mut heap = self.pool.take(range.len())?;
                heap.bytes.resize(range.len(), 0);
                region.read_at(range.start, &mut heap.bytes).map(|()| heap.into())
            }
        }
    }
}

impl Engine {
    /// Gives the oldest frame's slot and part of the window back to the peer.
    #[inline(always)]
    fn free_frame(&mut self) {
        if let Some((frame, buf)) = self.inbox.frames.pop_front() {
            self.repost(buf);
            self.flow.free(&frame);
            self.changed = true;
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

    /// Reads frames up to the end of a message. It stops before a message that is longer than `most`. An offer is sent
    /// to `place`, which must then hold `most` bytes.
    fn assemble(&mut self, most: usize, place: Option<&Place>) -> Result<Option<Body>> {
        while let Some(&(frame, _)) = self.inbox.frames.front() {
            // The flow has held every length against `max_message`, which is a `usize`.
            let last = match frame {
                Frame::Carried(part, len) | Frame::Placed(part, len) => {
                    if part.first {
                        self.inbox.partial = None;
                        if part.total as usize > most {
                            break;
                        }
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
                    match place {
                        _ if abandoned => {}
                        _ if total > most => break,
                        Some(Place { region, range }) => {
                            let range = range.start..range.start + total;
                            target = Some(region.remote().slice(range.clone())?);
                            self.inbox.partial = Some(Body::Direct(Place { region: region.clone(), range }));
                        }
                        None => self.inbox.partial = Some(Body::Heap(self.inbox.pool.take(total)?)),
                    }
                    self.inbox.answer = Some(target);
                    false
                }
                _ => true,
            };
            self.free_frame();
            if last {
                return Ok(self.inbox.partial.take());
            }
        }
        Ok(None)
    }

    /// Moves messages to the heap, up to the limit, for a sender that cannot go on. The peer may be in the same state,
    /// and would never read if nothing were taken from it.
    pub(super) fn put_aside(&mut self) -> Result<()> {
        self.put_aside_up_to(self.options.max_message)
    }

    /// For a stream's writer that cannot go on. Short writes use the slots up long before the window, and a program
    /// that is used to sockets expects its bytes to count, not its writes.
    pub(super) fn put_short_writes_aside(&mut self) -> Result<()> {
        let crowded = 2 * self.inbox.frames.len() > self.flow.ours.slots.into();
        if crowded { self.put_aside_up_to(self.options.window) } else { Ok(()) }
    }

    fn put_aside_up_to(&mut self, limit: usize) -> Result<()> {
        while self.inbox.takers == 0 && !self.inbox.frames.is_empty() {
            let Some(most) = limit.checked_sub(self.inbox.aside_bytes) else { break };
            let Some(body) = self.assemble(most, None)? else { break };
            let message = self.inbox.on_heap(body)?;
            self.inbox.set_aside(message);
        }
        Ok(())
    }

    /// A step of [`Recv`], for a message of any kind.
    fn next_message(&mut self) -> Result<Option<Option<Message>>> {
        if let Some(message) = self.inbox.take_aside() {
            self.changed = true;
            return Ok(Some(Some(message)));
        }
        match self.assemble(usize::MAX, None)? {
            Some(body) => Ok(Some(Some(self.inbox.on_heap(body)?))),
            None => self.nothing(None),
        }
    }

    /// What a receiving step gives when nothing is there.
    #[inline(always)]
    fn nothing<T>(&mut self, at_end: T) -> Result<Option<T>> {
        Ok(self.peer_has_finished()?.then(|| {
            self.inbox.partial = None;
            at_end
        }))
    }

    /// Fills `into` as far as bytes are there, whatever messages they are in.
    #[inline]
    fn read_bytes(&mut self, into: &mut [u8]) -> Result<usize> {
        let mut filled = 0;
        while filled < into.len() {
            let (rest, skip) = (&mut into[filled..], self.inbox.read);
            let (len, size) = match (self.inbox.aside.front(), self.inbox.frames.front()) {
                (Some(message), _) => {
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
                    let Some(body) = self.assemble(usize::MAX, None)? else { break };
                    let message = self.inbox.on_heap(body)?;
                    self.inbox.set_aside(message);
                    continue;
                }
                (None, _) => break,
            };
            (filled, self.inbox.read) = (filled + len, skip + len);
            if self.inbox.read == size {
                self.inbox.read = 0;
                if self.inbox.take_aside().is_none() {
                    self.free_frame();
                }
            }
        }
        Ok(filled)
    }
}

/// Takes the next message. All of its progress is the engine's, so nothing is lost if it is dropped.
pub struct Recv;

impl Operation for Recv {
    type Output = Option<Message>;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "receive from";

    #[inline(always)]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>> {
        let inbox = &mut engine.inbox;
        match inbox.frames.front() {
            _ if inbox.partial.is_some() || !inbox.aside.is_empty() => engine.next_message(),
            None => engine.nothing(None),
            Some((Frame::Carried(Part { first: true, last: true, .. }, _), buf)) => {
                let message = inbox.pool.copy(&buf[HEADER_LEN..])?;
                engine.free_frame();
                Ok(Some(Some(message)))
            }
            Some(_) => engine.next_message(),
        }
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
        if region.pd().as_raw() != engine.queue.qp.pd().as_raw() || !region.access().contains(Access::REMOTE_WRITE) {
            return Err(failure!(
                InvalidInput,
                "cannot receive into this region: make it with connection.pd().alloc_shared(len, Access::REMOTE_WRITE)"
            ));
        }
        Ok(Self { place: Place { region: region.clone(), range: within(range, region.len())? }, waiting: false })
    }

    fn take(&self, engine: &mut Engine) -> Result<Option<Option<usize>>> {
        let Place { region, range } = &self.place;
        if engine.inbox.aside.is_empty() {
            match engine.assemble(range.len(), Some(&self.place))? {
                Some(Body::Direct(landed))
                    if (landed.region.as_ptr(), landed.range.start) == (region.as_ptr(), range.start)
                        && landed.range.end <= range.end =>
                {
                    return Ok(Some(Some(landed.range.len())));
                }
                Some(body) => {
                    let message = engine.inbox.on_heap(body)?;
                    engine.inbox.set_aside(message);
                }
                None => {}
            }
        }
        let len = match (engine.inbox.aside.front(), engine.inbox.frames.front()) {
            (Some(message), _) if message.len() <= range.len() => {
                region.write_at(range.start, message)?;
                engine.changed = true;
                return Ok(Some(engine.inbox.take_aside().map(|message| message.len())));
            }
            (Some(message), _) => message.len() as u64,
            (_, Some(&(Frame::Carried(Part { total, .. }, _) | Frame::Placed(Part { total, .. }, _), _))) => total,
            (_, Some(&(Frame::Offer(total), _))) => total,
            _ => return engine.nothing(None),
        };
        Err(failure!(
            MessageTooLarge,
            "cannot receive a message of {len} bytes into a range of {}: it stays, for recv or a larger range",
            range.len()
        ))
    }
}

impl Operation for RecvInto {
    type Output = Option<usize>;
    const SIDE: Side = Side::Recv;
    const ACTION: &'static str = "receive from";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<Self::Output>> {
        let taken = self.take(engine)?;
        if taken.is_some() {
            self.abandon(engine);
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
