//! Where the program wants the messages that are to come.

use std::collections::VecDeque;
use std::ops::{Range, RangeBounds};

use super::engine::Engine;
use super::wire::Frame;
use super::{failure, within};
use crate::error::Result;
use crate::memory::{Access, RemoteSlice, Shared};

/// The most places that can be prepared.
const MOST: usize = 64;

/// A range of a region of the program's.
#[derive(Clone)]
pub(super) struct Place {
    pub region: Shared,
    pub range: Range<usize>,
}

impl Place {
    pub fn new(engine: &Engine, region: &Shared, range: impl RangeBounds<usize>) -> Result<Self> {
        if region.pd().as_raw() != engine.queue.qp.pd().as_raw() || !region.access().contains(Access::REMOTE_WRITE) {
            return Err(failure!(
                InvalidInput,
                "cannot receive into this region: make it with connection.pd().alloc_shared(len, Access::REMOTE_WRITE)"
            ));
        }
        Ok(Self { region: region.clone(), range: within(range, region.len())? })
    }

    /// Its first `len` bytes, if it has as many.
    pub fn first(&self, len: usize) -> Option<Self> {
        let start = self.range.start;
        (len <= self.range.len()).then(|| Self { region: self.region.clone(), range: start..start + len })
    }

    pub fn remote(&self) -> Result<RemoteSlice> {
        self.region.remote().slice(self.range.clone())
    }

    /// Whether `other` is the start of it.
    pub fn begins_with(&self, other: &Self) -> bool {
        self.shares_region(other) && self.range.start == other.range.start && self.range.end >= other.range.end
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.shares_region(other) && self.range.start.max(other.range.start) < self.range.end.min(other.range.end)
    }

    fn shares_region(&self, other: &Self) -> bool {
        self.region.as_ptr() == other.region.as_ptr()
    }
}

/// A place for each of the next messages.
#[derive(Default)]
pub(super) struct Prepared {
    /// How many messages the program has received, which is the number of the one that the first place is for.
    received: u64,
    places: VecDeque<Place>,
}

impl Prepared {
    /// For the message that comes after `earlier` others.
    pub fn place(&self, earlier: usize) -> Option<&Place> {
        self.places.get(earlier)
    }

    /// The program has received a message, in whatever way.
    #[inline(always)]
    pub fn advance(&mut self) {
        self.received += 1;
        self.places.pop_front();
    }

    /// Fails if `place` overlaps one of those after the first `skip`.
    pub fn check_apart(&self, place: &Place, skip: usize) -> Result<()> {
        let Some(other) = self.places.iter().skip(skip).find(|other| other.overlaps(place)) else { return Ok(()) };
        Err(failure!(
            InvalidInput,
            "cannot receive into {:?}: {:?} of that region is prepared for another message (receive into prepared \
             ranges in the order of prepare_recv)",
            place.range,
            other.range
        ))
    }
}

impl Engine {
    /// Adds a place for the first message that has none.
    pub(super) fn prepare_place(&mut self, place: Place) -> Result<()> {
        let earlier = self.inbox.prepared.places.len();
        if earlier == MOST {
            return Err(failure!(QueueFull, "cannot prepare for more than {MOST} messages: receive one first"));
        }
        self.inbox.prepared.check_apart(&place, 0)?;
        if let Some((_, other)) = self.inbox.occupied().find(|&(at, other)| at != earlier && other.overlaps(&place)) {
            return Err(failure!(
                InvalidInput,
                "cannot prepare {:?}: an unfinished recv_into has given {:?} of that region to another message \
                 (receive that one first)",
                place.range,
                other.range
            ));
        }
        self.inbox.prepared.places.push_back(place);
        self.invite();
        Ok(())
    }

    /// Tells the peer of as many places as it can now. A message that it has no invitation for is offered.
    pub(super) fn invite(&mut self) {
        for at in 0..self.inbox.prepared.places.len() {
            let Prepared { received, places } = &self.inbox.prepared;
            let message = received + at as u64;
            if self.flow.may_invite(message) && self.failure.is_none() && !self.ending.has_sent_close() {
                let invited = places[at].remote().and_then(|place| self.send_control(Frame::Invite(message, place)));
                // The place is prepared all the same, so the error goes to the connection.
                if let Err(error) = invited {
                    self.give_up(error);
                }
            }
        }
    }
}
