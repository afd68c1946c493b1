//! The receiver's window: reading pieces from it, and replacing it as the peer's demand rises and falls.

use super::queue_pair::{QueuePair, Region};
use super::session::Session;
use super::sizes::{GRANTED_SLOTS, GROWTH_STEP, MAX_GROWTH};
use super::wire::{ALIGN, Frame, MORE_WINDOW};
use crate::error::Result;
use crate::util::trace;

pub struct Window<R> {
    /// `None` if this side takes all pieces in slots.
    region: Option<R>,
    /// Where the oldest unread piece begins.
    offset: usize,
    /// The granted window. It takes over once the peer has switched to it and the present one has been read.
    next: Option<R>,
    /// A `Grant` that has yet to be posted.
    grant: Option<Frame>,
    has_added_slots: bool,
    /// How many data frames had arrived at the last tick.
    frames_at_tick: u64,
}

impl<R: Region> Window<R> {
    pub fn new(region: Option<R>) -> Self {
        Self { region, offset: 0, next: None, grant: None, has_added_slots: false, frames_at_tick: 0 }
    }

    fn len(&self) -> usize {
        self.region.as_ref().map_or(0, |region| region.remote().len())
    }

    /// Fills `into` from the oldest piece, starting `skip` bytes in.
    pub fn read(&self, skip: usize, into: &mut [u8]) -> Result<()> {
        self.region.as_ref().map_or(Ok(()), |region| region.read_at(self.offset + skip, into))
    }

    /// Frees the oldest `len` bytes. Unless they end a piece, `len` is a multiple of [`ALIGN`].
    pub fn free<Q>(&mut self, session: &mut Session<Q>, len: usize) {
        session.flow.free_window(len);
        self.offset = (self.offset + len.next_multiple_of(ALIGN)) % self.len();
        self.finish_switch(session);
    }

    /// Goes on to the granted window, if the time for that has come.
    pub fn finish_switch<Q>(&mut self, session: &mut Session<Q>) {
        if self.next.is_some() && self.grant.is_none() && session.flow.finish_switch() {
            (self.region, self.offset) = (self.next.take(), 0);
        }
    }

    /// The peer's limit on data frames, if a `Grant` may be made now.
    fn may_grant<Q: QueuePair>(&self, session: &Session<Q>) -> Option<u64> {
        session.flow.settled_slots().filter(|_| self.next.is_none() && self.grant.is_none() && session.is_active())
    }

    /// Grants what the peer has asked for, as far as the memory can be had.
    #[cold]
    pub fn grow<Q: QueuePair<Region = R>>(&mut self, session: &mut Session<Q>, demand: u8) {
        let Some(slots) = self.may_grant(session) else { return };
        let added = if self.has_added_slots { 0 } else { GRANTED_SLOTS };
        if added > 0 && !session.qp.add_receives(added + 1) {
            return;
        }
        self.has_added_slots = true;
        if demand & MORE_WINDOW != 0 && self.len() < session.flow.ours.window_len() * MAX_GROWTH {
            self.next = session.qp.alloc_window(self.len() * GROWTH_STEP);
        }
        if added > 0 || self.next.is_some() {
            self.grant(session, slots + u64::from(added));
        }
    }

    /// Goes back to a window of the first size if no data frame has arrived since the last tick.
    pub fn tick<Q: QueuePair<Region = R>>(&mut self, session: &mut Session<Q>) {
        let (frames, first_len) = (session.flow.frames_received(), session.flow.ours.window_len());
        let is_idle = std::mem::replace(&mut self.frames_at_tick, frames) == frames;
        if let Some(slots) = self.may_grant(session).filter(|_| is_idle && self.len() > first_len) {
            self.next = session.qp.alloc_window(first_len);
            if self.next.is_some() {
                self.grant(session, slots);
            }
        }
    }

    fn grant<Q: QueuePair>(&mut self, session: &mut Session<Q>, slots: u64) {
        let window = self.next.as_ref().map(Region::remote);
        trace!(debug, slots, window = window.map_or(self.len(), |window| window.len()), "flow control resized");
        self.grant = Some(Frame::Grant(slots, window));
        // After an error the frame stays due, so the next attempt reports it.
        let _ = self.send_due(session);
    }

    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.grant.is_some()
    }

    pub fn send_due<Q: QueuePair>(&mut self, session: &mut Session<Q>) -> Result<()> {
        if let Some(grant) = self.grant
            && session.send_control(grant)?
        {
            self.grant = None;
        }
        Ok(())
    }
}
