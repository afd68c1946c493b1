//! Whole messages that have left their slots, and wait for a receiving call.

use std::collections::VecDeque;

use super::message::{Heap, Pool};
use super::queue_pair::Region;
use super::targets::Target;
use crate::error::{Result, error};

/// A message, or the start of one, that has left its slots.
pub enum Body<R> {
    Heap(Heap),
    /// The peer writes it straight to a range of a registered region.
    Written(Target<R>),
}

impl<R: Region> Body<R> {
    pub fn len(&self) -> usize {
        match self {
            Self::Heap(heap) => heap.bytes.len(),
            Self::Written(target) => target.range.len(),
        }
    }

    /// Its bytes, which are first copied if they lie in a target.
    pub fn on_heap(&mut self, pool: &Pool) -> Result<&mut Heap> {
        match self {
            Self::Heap(heap) => Ok(heap),
            Self::Written(Target { region, range }) => {
                let mut heap = pool.take(range.len())?;
                heap.bytes.resize(range.len(), 0);
                region.read_at(range.start, &mut heap.bytes)?;
                *self = Self::Heap(heap);
                self.on_heap(pool)
            }
        }
    }

    pub fn target(&self) -> Option<&Target<R>> {
        if let Self::Written(target) = self { Some(target) } else { None }
    }
}

/// A queue of messages. Short messages are packed, so that a limit on their bytes also limits the memory.
pub struct Buffered<R> {
    /// The numbers of the oldest message and of the next to come.
    first: u64,
    end: u64,
    /// The messages that are not packed, each with its number.
    bodies: VecDeque<(u64, Body<R>)>,
    /// The others: for each, its length in one byte and then its bytes.
    packed: VecDeque<u8>,
    bytes: usize,
}

impl<R: Region> Buffered<R> {
    pub fn new() -> Self {
        Self { first: 0, end: 0, bodies: VecDeque::new(), packed: VecDeque::new(), bytes: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first == self.end
    }

    pub fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    /// The sum of the lengths. An empty message counts as one byte, so that a limit on this bounds those too.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes sure that the next [`push`](Self::push) has the memory that it needs. The queues grow by an eighth, as
    /// doubling would waste up to half of what a peer can make this side hold.
    pub fn reserve(&mut self) -> Result<()> {
        fn room<T>(queue: &mut VecDeque<T>, more: usize) -> bool {
            queue.capacity() - queue.len() >= more || queue.try_reserve_exact(more + queue.len() / 8).is_ok()
        }
        // The oldest message is never packed, and a later one needs a second entry once it is the oldest.
        let has_room = room(&mut self.bodies, 2) && (self.is_empty() || room(&mut self.packed, 1 << u8::BITS));
        if has_room {
            Ok(())
        } else {
            Err(error!(Exhausted, "cannot buffer more than {} bytes of messages", self.bytes))
        }
    }

    pub fn push(&mut self, body: Body<R>) {
        self.bytes += body.len().max(1);
        match (u8::try_from(body.len()), body) {
            (Ok(len), Body::Heap(heap)) if !self.is_empty() => {
                self.packed.push_back(len);
                self.packed.extend(&heap.bytes);
            }
            (_, body) => self.bodies.push_back((self.end, body)),
        }
        self.end += 1;
    }

    /// The oldest message.
    #[inline]
    pub fn front(&mut self, pool: &Pool) -> Result<Option<&mut Body<R>>> {
        if self.is_empty() {
            return Ok(None);
        }
        if self.bodies.front().is_none_or(|&(number, _)| number != self.first) {
            let len = usize::from(self.packed[0]);
            let mut heap = pool.take(len)?;
            heap.bytes.extend(self.packed.drain(..=len).skip(1));
            self.bodies.push_front((self.first, Body::Heap(heap)));
        }
        Ok(self.bodies.front_mut().map(|(_, body)| body))
    }

    /// Takes out the message that [`front`](Self::front) has given.
    #[inline]
    pub fn pop(&mut self) -> Option<Body<R>> {
        let (_, body) = self.bodies.pop_front()?;
        (self.first, self.bytes) = (self.first + 1, self.bytes - body.len().max(1));
        if self.is_empty() {
            self.bodies.shrink_to(16);
            self.packed.shrink_to(1024);
        }
        Some(body)
    }

    /// The targets that messages lie in, each with how many messages come before its own.
    pub fn targets(&self) -> impl Iterator<Item = (usize, &Target<R>)> {
        self.bodies.iter().filter_map(|(number, body)| Some(((number - self.first) as usize, body.target()?)))
    }
}
