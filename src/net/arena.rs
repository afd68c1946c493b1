//! Registered memory that plain slices pass through.

use std::collections::VecDeque;

use super::queue::Queue;
use super::wire::ALIGN;
use crate::{Access, Attached, Result, Shared, Span};

/// For a block that stays taken until it is [released](Arena::release).
pub const HELD: u64 = u64::MAX;

#[derive(Debug)]
struct Block {
    start: usize,
    end: usize,
    /// It is free once this many requests have retired.
    until: u64,
}

/// A ring of blocks, registered on first use.
#[derive(Debug)]
pub struct Arena {
    region: Option<Attached<Shared>>,
    size: usize,
    access: Access,
    blocks: VecDeque<Block>,
}

impl Arena {
    pub fn new(size: usize, access: Access) -> Self {
        Self { region: None, size: size.next_multiple_of(2 * ALIGN), access, blocks: VecDeque::new() }
    }

    /// A new one like it, of about `size` bytes.
    pub fn resized(&self, size: usize) -> Self {
        Self::new(size, self.access)
    }

    /// The largest block to ask for, so that one can be filled while another is in flight.
    pub fn largest(&self) -> usize {
        self.size / 2
    }

    /// The offset of `len` bytes, which are taken until `until` requests have retired; `None` while there is no room.
    pub fn take(&mut self, queue: &Queue, len: usize, until: u64) -> Result<Option<usize>> {
        if self.region.is_none() {
            self.region = Some(queue.qp.attach(&queue.qp.pd().alloc_shared(self.size, self.access)?)?);
            self.blocks.reserve(Queue::DEPTH as usize);
        }
        while self.blocks.front().is_some_and(|block| queue.has_retired(block.until)) {
            self.blocks.pop_front();
        }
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
        Ok(start)
    }

    /// Frees the held block at `start` once `until` requests have retired.
    pub fn release(&mut self, start: usize, until: u64) {
        if let Some(block) = self.blocks.iter_mut().find(|block| block.start == start) {
            block.until = until;
        }
    }

    pub fn region(&self) -> &Attached<Shared> {
        self.region.as_ref().expect("a block has been taken")
    }

    pub fn span(&self, start: usize, len: usize) -> Result<Span<'_, Shared>> {
        self.region().span(start..start + len)
    }
}
