//! The poster's side of a batch: several requests go into slots, and then to the device in one call.

use std::ops::Range;

use super::poster::{Cursor, PostFailure, Poster, Record, Room, Ticket};
use super::ring::{Ledger, Owned, Slot};
use super::state::{Uses, class};
use crate::completion::Op;
use crate::memory::Bufs;
use crate::util::rarely;

/// A request in the list that a batch writes down.
pub(crate) trait Listed {
    fn id(&self) -> u64;

    /// Makes it a signalled request with this `wr_id`.
    fn signal(&mut self, id: u64);
}

/// The unsignalled requests that wait for a signalled one to share their slot with.
struct Group<W> {
    owned: Owned,
    /// The end of the slot's buffers.
    end: *mut Bufs,
    uses: Uses,
    /// How many unsignalled requests are in the slots just before.
    run: u32,
    /// Where in the list the group begins, and the place that has to be signalled.
    first: *mut W,
    limit: *mut W,
    /// That of the last member.
    token: u64,
}

impl<W> Group<W> {
    #[inline(always)]
    fn new(mut owned: Owned, first: *mut W, run: u32, max_run: u32) -> Self {
        let end = owned.bufs_ptr();
        Self { owned, end, uses: Uses::NONE, run, first, limit: first.wrapping_add((max_run - run) as usize), token: 0 }
    }

    /// How many members are before `place` in the list.
    #[inline(always)]
    fn members(&self, place: *mut W) -> u32 {
        ((place.addr() - self.first.addr()) / size_of::<W>()) as u32
    }
}

/// A batch under way. It must be [finished](Self::finish).
pub(crate) struct BatchPoster<'a, W> {
    poster: &'a mut Poster<W>,
    ledger: &'a Ledger,
    /// The step that the next request takes.
    slot: Slot,
    group: Group<W>,
    /// The ledger's key as the batch began. Nothing is reclaimed during a batch, and its end looks at the key again.
    open_key: usize,
    markers: [u64; 2],
    /// Where the list goes on.
    place: *mut W,
}

/// The step after the one that a batch's next request takes.
#[derive(Clone, Copy)]
pub(crate) struct Step(Slot);

impl<W: Listed> Poster<W> {
    /// # Safety
    /// The batch is [finished](BatchPoster::finish), even if the thread panics.
    #[inline(always)]
    pub(crate) unsafe fn batch(&mut self) -> BatchPoster<'_, W> {
        let (place, markers) = (self.list.as_mut_ptr(), self.markers);
        let Cursor { poster, ledger, slot, .. } = self.cursor();
        // SAFETY: the slot at `head` is free, and a group is published only once it has had room.
        let group = Group::new(unsafe { slot.fill(Bufs::default()) }, place, poster.run, poster.max_run);
        ledger.set_batching(true);
        BatchPoster { poster, ledger, slot, group, open_key: ledger.open_key_after_store(), markers, place }
    }
}

impl<W: Listed> BatchPoster<'_, W> {
    #[inline(always)]
    pub(crate) fn poster(&self) -> &Poster<W> {
        self.poster
    }

    #[inline(always)]
    pub(crate) fn step(&self) -> Step {
        Step(self.slot.next())
    }

    #[inline(always)]
    pub(crate) fn room(&self, step: Step) -> Room<'_> {
        Room { ledger: self.ledger, next: step.0 }
    }

    /// As [`Room::admits`], with the key kept in a register.
    #[inline(always)]
    pub(crate) fn admits(&self, step: Step, key: &usize) -> bool {
        step.0.state().is_free() && *key == self.open_key
    }

    /// As [`step`](Self::step), and in a pool it is a free one if there is any.
    #[inline(always)]
    pub(crate) fn free_step(&mut self) -> Step {
        if !self.slot.next().state().is_free() {
            rarely();
            self.poster.make_room_after(self.slot);
        }
        self.step()
    }

    /// Whether the next request may go unsignalled.
    #[inline(always)]
    pub(crate) fn may_be_quiet(&self) -> bool {
        self.place != self.group.limit
    }

    /// Puts a request in the ledger, and has `describe` write it down.
    ///
    /// # Safety
    /// `step` is the present one and has admitted a request. What `record` says is true, and it is `quiet` only if it
    /// [may be](Self::may_be_quiet).
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, step: Step, record: Record, describe: impl FnOnce(&mut W, Ticket<'_>)) {
        let (class, Record { mut bufs, token, op, uses, lone, quiet, all_signalled, .. }) = (record.class(), record);
        let (place, group, slot) = (self.place, &mut self.group, self.slot);
        // SAFETY: `end` is the empty end of a list that the group's slot owns, and the step is free. At most `depth`
        // steps have room, and the list is longer than that.
        unsafe {
            if all_signalled {
                (self.slot, self.place, group.first) = (step.0, place.add(1), place.add(1));
                slot.fill(bufs).publish(class, op, uses, token);
                return describe(&mut *place, Ticket { id: slot.id(), signalled: true, slot: &slot });
            }
            let end = bufs.end(lone).unwrap_or(group.end);
            std::mem::replace(&mut group.end, end).write(bufs);
            (group.uses, self.slot, self.place) = (group.uses.and(uses), step.0, place.add(1));
            let id = if quiet {
                group.token = token;
                self.markers[op as usize & 1]
            } else {
                let (members, first) = (group.members(place), group.owned.slot());
                let class = if group.run | members == 0 { class } else { class::AFTER_RUN };
                if class == class::AFTER_RUN {
                    first.set_counts(group.run, members + 1);
                }
                let next = Group::new(step.0.fill(Bufs::default()), self.place, 0, self.poster.max_run);
                let Group { owned, uses, .. } = std::mem::replace(group, next);
                owned.publish(class, op, uses, token);
                first.id()
            };
            describe(&mut *place, Ticket { id, signalled: !quiet, slot: &slot });
        }
    }

    /// Has `give` hand the list to the device. If the batch `was_cut_short`, its last request is signalled first.
    ///
    /// Should `give` fail, it names the first request that the device is known not to have, or the end of the list.
    /// The queue pair is then failed, and all the buffers come back in completions.
    ///
    /// # Safety
    /// `give` posts each request once, and what it says of a failure is true.
    #[inline(always)]
    pub(crate) unsafe fn finish(
        self,
        was_cut_short: bool,
        give: impl FnOnce(Range<*mut W>) -> Result<(), (PostFailure, *mut W)>,
    ) {
        let Self { poster, ledger, group, place, .. } = self;
        let members = group.members(place);
        poster.run = group.run + members;
        if members > 0 {
            rarely();
            // SAFETY: the group's last member is just before `place` in the list.
            let (last, slot) = (unsafe { &mut *place.sub(1) }, group.owned.slot());
            let op = if last.id() == poster.markers[0] { Op::Send } else { Op::Write };
            let (class, run) = if was_cut_short {
                last.signal(slot.id());
                poster.run = 0;
                (class::AFTER_RUN, group.run)
            } else {
                (class::UNSIGNALLED, 0)
            };
            slot.set_counts(run, members);
            group.owned.publish(class, op, group.uses, group.token);
        }
        if let Err((failure, refused)) = give(poster.list.as_mut_ptr()..place) {
            poster.give_up(failure, refused..place);
        }
        ledger.commit(self.slot);
        ledger.set_batching(false);
        if ledger.open_key_after_store() == 0 {
            poster.flush_again();
        }
    }
}

impl<W: Listed> Poster<W> {
    /// Fails the queue pair. The `refused` part of the list has no completions to wait for.
    #[cold]
    #[inline(never)]
    fn give_up(&self, failure: PostFailure, refused: Range<*mut W>) {
        let refused = self.list.iter().filter(|&request| refused.contains(&std::ptr::from_ref(request).cast_mut()));
        for id in refused.map(W::id).filter(|id| !self.markers.contains(id)) {
            // SAFETY: a signalled request's `wr_id` is that of a slot of this ledger.
            unsafe { Slot::from_id(id) }.mark_unsignalled();
        }
        self.qp.post_failed(failure);
    }
}
