//! Registered memory that unregistered slices are copied through.

use std::collections::VecDeque;

use super::numbered::NumberedQp;
use crate::error::Result;
use crate::memory::{Access, Shared};
use crate::net::protocol::wire::ALIGN;
use crate::qp::Qp;
use crate::request::{Attached, Span};

/// For a block that stays taken until it is [released](Arena::release).
pub const HELD: u64 = u64::MAX;

/// Blocks of up to this size are no reason to grow.
const SMALL: usize = 64;
/// How many chances to grow an arena lets pass after it has failed to.
const BACKOFF: u32 = 256;
/// Room for this many blocks is allocated once, which is enough at the default depths of the send queue.
const BLOCKS: usize = 64;

#[derive(Debug)]
struct Block {
    start: usize,
    end: usize,
    /// It is free once this many requests have completed.
    until: u64,
}

/// A ring of blocks. It has some memory from the start, so that using it never fails for lack of locked memory.
#[derive(Debug)]
pub struct Arena {
    region: Attached<Shared>,
    size: usize,
    /// The size that it grows to when it is used, if that much can be registered.
    full_size: usize,
    access: Access,
    /// How many chances to do so it has yet to let pass.
    backoff: u32,
    blocks: VecDeque<Block>,
}

fn register(qp: &Qp, size: usize, access: Access) -> Result<Attached<Shared>> {
    qp.attach(&qp.pd().alloc_shared(size, access)?)
}

impl Arena {
    /// An arena in the first `size` bytes of `region`. It grows to about `full_size`, in a new region with `access`.
    pub fn within(region: Attached<Shared>, (size, full_size): (usize, usize), access: Access) -> Self {
        let full_size = full_size.next_multiple_of(2 * ALIGN);
        Self { region, size, full_size, access, backoff: 0, blocks: VecDeque::new() }
    }

    pub fn new(qp: &Qp, (size, full_size): (usize, usize), access: Access) -> Result<Self> {
        let size = size.next_multiple_of(2 * ALIGN);
        Ok(Self::within(register(qp, size, access)?, (size, full_size), access))
    }

    /// A new arena with the same access, of about `size` bytes.
    pub fn resized(&self, qp: &Qp, size: usize) -> Result<Self> {
        Self::new(qp, (size, size), self.access)
    }

    /// How many of `len` bytes to put in one block. That is at most half of the arena, so that one block can be filled
    /// while another is in flight.
    #[inline]
    pub fn piece(&mut self, queue: &NumberedQp, len: usize) -> usize {
        if self.size < self.full_size && len > SMALL {
            self.grow(queue);
        }
        len.min(self.size / 2)
    }

    /// The longest that a piece gets.
    pub fn longest_piece(&self) -> usize {
        self.size.max(self.full_size) / 2
    }

    #[cold]
    fn grow(&mut self, queue: &NumberedQp) {
        self.reclaim(queue);
        if self.backoff > 0 {
            self.backoff -= 1;
        } else if self.blocks.is_empty() {
            match register(&queue.qp, self.full_size, self.access) {
                Ok(region) => (self.region, self.size) = (region, self.full_size),
                // What it has will do, only more slowly.
                Err(_) => self.backoff = BACKOFF,
            }
        }
    }

    #[inline]
    fn reclaim(&mut self, queue: &NumberedQp) {
        while self.blocks.front().is_some_and(|block| queue.has_completed(block.until)) {
            self.blocks.pop_front();
        }
    }

    /// The offset of `len` bytes, which are taken until `until` requests have completed; `None` while there is no room.
    pub fn take(&mut self, queue: &NumberedQp, len: usize, until: u64) -> Option<usize> {
        if self.blocks.capacity() == 0 {
            self.blocks.reserve(BLOCKS);
        }
        self.reclaim(queue);
        let len = len.max(1).next_multiple_of(ALIGN);
        let start = match (self.blocks.front(), self.blocks.back()) {
            (Some(oldest), Some(newest)) if newest.start < oldest.start => {
                Some(newest.end).filter(|start| start + len <= oldest.start)
            }
            (Some(_), Some(newest)) if newest.end + len <= self.size => Some(newest.end),
            (Some(oldest), _) => Some(0).filter(|_| len <= oldest.start),
            (None, _) => Some(0),
        };
        self.blocks.extend(start.map(|start| Block { start, end: start + len, until }));
        start
    }

    /// Frees the held block at `start` once `until` requests have completed.
    pub fn release(&mut self, start: usize, until: u64) {
        if let Some(block) = self.blocks.iter_mut().find(|block| block.start == start) {
            block.until = until;
        }
    }

    /// How many requests must complete before the newest block is free.
    pub fn busy_until(&self) -> u64 {
        self.blocks.back().map_or(0, |block| block.until)
    }

    pub fn region(&self) -> &Attached<Shared> {
        &self.region
    }

    pub fn span(&self, start: usize, len: usize) -> Result<Span<'_, Shared>> {
        self.region().span(start..start + len)
    }
}
