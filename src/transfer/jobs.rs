//! The unfinished transfers with one peer, and which of their slices are still to be sent.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut, Range};

use super::shared::Order;
use crate::error::Error;

pub(super) struct Job {
    pub(super) order: Order,
    /// The slices that no path has. The last range goes first.
    waiting: Vec<Range<usize>>,
    /// How many slices paths have, and how many have not landed yet.
    out: usize,
    left: usize,
    /// How many paths have failed under it since it last made progress.
    pub(super) strikes: u32,
    /// Why it is being given up.
    pub(super) error: Option<Error>,
}

impl Job {
    /// Takes the next slices: at least one, and otherwise at most `count` with at most `bytes` in all.
    pub(super) fn take(&mut self, count: usize, bytes: usize) -> (Range<usize>, usize) {
        let Some(waiting) = self.waiting.last_mut() else { return (0..0, 0) };
        let (start, mut end) = (waiting.start, waiting.end.min(waiting.start + count));
        let mut total: usize = self.order.slices[start..end].iter().map(|slice| slice.len as usize).sum();
        while total > bytes && end > start + 1 {
            end -= 1;
            total -= self.order.slices[end].len as usize;
        }
        waiting.start = end;
        self.waiting.pop_if(|waiting| waiting.start == waiting.end);
        self.out += end - start;
        (start..end, total)
    }

    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}

/// A job's key stays the same for as long as a path has any of its slices.
#[derive(Default)]
pub(super) struct Jobs {
    slots: Vec<Option<Job>>,
    free: Vec<usize>,
    /// The jobs that have waiting slices. They take turns, so that a short transfer does not wait for a long one.
    pub(super) turns: VecDeque<usize>,
    /// The jobs that have landed or been given up, and of which no path has a slice.
    ended: Vec<usize>,
}

impl Jobs {
    pub(super) fn insert(&mut self, order: Order) -> usize {
        let left = order.slices.len();
        let waiting = std::iter::once(0..left).collect();
        let key = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[key] = Some(Job { order, waiting, out: 0, left, strikes: 0, error: None });
        self.turns.push_back(key);
        key
    }

    pub(super) fn keys(&self, wanted: impl Fn(&Job) -> bool) -> Vec<usize> {
        (0..self.slots.len()).filter(|&key| self.slots[key].as_ref().is_some_and(&wanted)).collect()
    }

    pub(super) fn landed(&mut self, key: usize, slices: usize) {
        let job = &mut self[key];
        (job.out, job.left, job.strikes) = (job.out - slices, job.left - slices, 0);
        if job.out == 0 && (job.left == 0 || job.error.is_some()) {
            self.ended.push(key);
        }
    }

    /// Takes back slices whose path has been stopped.
    pub(super) fn put_back(&mut self, key: usize, slices: Range<usize>) {
        let job = &mut self[key];
        job.out -= slices.len();
        if job.error.is_some() {
            let has_ended = job.out == 0;
            return self.ended.extend(has_ended.then_some(key));
        }
        let was_waiting = job.has_waiting();
        job.waiting.push(slices);
        self.turns.extend((!was_waiting).then_some(key));
    }

    /// Sends no more of a job. It ends once its slices in flight have landed or their paths have been stopped.
    pub(super) fn give_up(&mut self, key: usize, error: Error) {
        let job = &mut self[key];
        if job.error.is_none() && job.left > 0 {
            job.error = Some(error);
            job.waiting.clear();
            let has_ended = job.out == 0;
            self.ended.extend(has_ended.then_some(key));
            self.turns.retain(|&other| other != key);
        }
    }

    pub(super) fn pop_ended(&mut self) -> Option<(usize, Job)> {
        let key = self.ended.pop()?;
        self.free.push(key);
        Some((key, self.slots[key].take()?))
    }

    /// Ends every job, whatever its counts say. All paths have been stopped.
    pub(super) fn end_all(&mut self, error: &Error) {
        self.turns.clear();
        self.ended = self.keys(|_| true);
        for job in self.slots.iter_mut().flatten().filter(|job| job.left > 0) {
            job.error.get_or_insert_with(|| error.clone());
        }
    }
}

impl Index<usize> for Jobs {
    type Output = Job;

    fn index(&self, key: usize) -> &Job {
        self.slots[key].as_ref().expect("a job outlives its slices")
    }
}

impl IndexMut<usize> for Jobs {
    fn index_mut(&mut self, key: usize) -> &mut Job {
        self.slots[key].as_mut().expect("a job outlives its slices")
    }
}
