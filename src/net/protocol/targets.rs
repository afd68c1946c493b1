//! The ranges of registered memory that messages are to be received into.

use std::collections::VecDeque;
use std::ops::Range;

use super::queue_pair::Region;
use crate::error::{Result, error};
use crate::memory::RemoteSlice;

/// The most targets that can be prepared.
const MAX_PREPARED: usize = 64;

/// A range of a region that the peer can WRITE.
#[derive(Clone)]
pub struct Target<R> {
    pub region: R,
    pub range: Range<usize>,
}

impl<R: Region> Target<R> {
    /// The first `len` bytes, if the target has as many.
    pub fn first(&self, len: usize) -> Option<Self> {
        let start = self.range.start;
        (len <= self.range.len()).then(|| Self { region: self.region.clone(), range: start..start + len })
    }

    pub fn remote(&self) -> Result<RemoteSlice> {
        self.region.remote().slice(self.range.clone())
    }

    pub fn begins_with(&self, other: &Self) -> bool {
        self.region.is_same(&other.region) && self.range.start == other.range.start && self.range.end >= other.range.end
    }

    fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.range, &other.range);
        self.region.is_same(&other.region) && ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }
}

/// A target for each of the next messages.
pub struct Prepared<R> {
    /// How many messages have been received, which is the number of the one that the first target is for.
    received: u64,
    targets: VecDeque<Target<R>>,
}

impl<R: Region> Prepared<R> {
    pub fn new() -> Self {
        Self { received: 0, targets: VecDeque::new() }
    }

    /// The target for the message that comes after `earlier` others.
    pub fn get(&self, earlier: usize) -> Option<&Target<R>> {
        self.targets.get(earlier)
    }

    /// Each target with the number of its message.
    pub fn numbered(&self) -> impl Iterator<Item = (u64, &Target<R>)> {
        (self.received..).zip(&self.targets)
    }

    /// Notes that a call has received a message, into its target or not.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.received += 1;
        if !self.targets.is_empty() {
            self.drop_first();
        }
    }

    #[cold]
    #[inline(never)]
    fn drop_first(&mut self) {
        self.targets.pop_front();
    }

    /// Adds a target for the first message that has none. `occupied` are the targets that messages are already landing
    /// or lying in, each with how many messages come before its own.
    pub fn push<'a>(
        &mut self,
        target: Target<R>,
        mut occupied: impl Iterator<Item = (usize, &'a Target<R>)>,
    ) -> Result<()>
    where
        R: 'a,
    {
        let earlier = self.targets.len();
        if earlier == MAX_PREPARED {
            return Err(error!(QueueFull, "cannot prepare for more than {MAX_PREPARED} messages: receive one first"));
        }
        self.check_apart(&target, 0)?;
        if let Some((_, other)) = occupied.find(|&(at, other)| at != earlier && other.overlaps(&target)) {
            return Err(error!(
                InvalidInput,
                "cannot prepare {:?}: an unfinished recv_into has given {:?} of that region to another message \
                 (receive that one first)",
                target.range,
                other.range
            ));
        }
        self.targets.push_back(target);
        Ok(())
    }

    /// Fails if `target` overlaps one of those after the first `skip`.
    pub fn check_apart(&self, target: &Target<R>, skip: usize) -> Result<()> {
        let Some(other) = self.targets.iter().skip(skip).find(|other| other.overlaps(target)) else { return Ok(()) };
        Err(error!(
            InvalidInput,
            "cannot receive into {:?}: {:?} of that region is prepared for another message (receive into prepared \
             ranges in the order of prepare_recv)",
            target.range,
            other.range
        ))
    }
}
