//! Several requests with one doorbell.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;

use super::admit::{List, merge_pins};
use super::completion::Op;
use super::ledger::{NO_PIN, Pin, Place, Slot, class};
use super::request::Header;
use super::send::{describe, emit, fits_wr_api, rarely, signalled_class};
use super::{Carries, Gather, PostError, Request, SendQueue, Transport};
use crate::ffi::debug_as;
use crate::{Bufs, Refused, sys};

/// The unsignalled requests that wait for a signalled one to share their slot with.
struct Group {
    slot: Slot,
    /// The end of the slot's buffers.
    end: *mut Bufs,
    pin: Pin,
    /// How many more may go unsignalled, now and when the group began.
    left: u32,
    left_before: u32,
    /// Of the last member.
    op: Op,
    token: u64,
}

impl Group {
    /// # Safety
    /// The caller is the poster, and `slot` is free.
    #[inline(always)]
    unsafe fn at(slot: Slot, left: u32) -> Self {
        // SAFETY: the caller's promise.
        let end = unsafe { slot.put_bufs(Bufs::default()) };
        Self { slot, end, pin: NO_PIN, left, left_before: left, op: Op::Send, token: 0 }
    }
}

/// Collects the requests of [`SendQueue::batch`]. What they borrow must outlive `'data`, which is the whole call.
pub struct Batch<'queue, 'data, T: Transport> {
    queue: &'queue mut SendQueue<T>,
    start: Place,
    /// The step that the next request takes.
    slot: Slot,
    group: Group,
    /// Not null while requests go straight into the provider's queue, between `ibv_wr_start` and `ibv_wr_complete`.
    ///
    /// The program's code runs meanwhile, with the provider's lock on the send queue held. Only posting takes that
    /// lock in rxe and mlx5, which the `&mut` rules out, and the program never owns the batch, so it cannot forget it.
    ex: *mut sys::ibv_qp_ex,
    /// Where the list for `ibv_post_send` goes on.
    wr: *mut sys::ibv_send_wr,
    sges: *mut sys::ibv_sge,
    data: PhantomData<fn(&'data ()) -> &'data ()>,
}

impl<T: Transport> SendQueue<T> {
    /// Posts all that `fill` pushes with one doorbell, which on most devices is the largest cost of a request. If a
    /// request with several segments, none, or an atomic follows plainer ones, it may take two.
    ///
    /// What was pushed is posted however `fill` ends, so after an error the earlier requests are under way.
    ///
    /// ```no_run
    /// # use rdma_verbs::*;
    /// # fn demo(qp: &mut Qp, blocks: Vec<Buf>, remote: RemoteSlice) -> Result<()> {
    /// let count = blocks.len() as u64;
    /// qp.batch(|batch| {
    ///     for (n, block) in (0..).zip(blocks) {
    ///         batch.push(Request::write(block, remote.slice(n * 4096..)?).signalled(n + 1 == count))?;
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// That of `fill`. Should the provider refuse a request that the crate has checked, the queue pair fails, and the
    /// buffers come back in completions.
    #[inline(always)]
    #[doc(alias("ibv_wr_start", "ibv_wr_complete", "ibv_post_send"))]
    pub fn batch<'data, R>(
        &mut self,
        fill: impl FnOnce(&mut Batch<'_, 'data, T>) -> Result<R, PostError>,
    ) -> Result<R, PostError> {
        let (ex, wr, sges) = (self.ex, self.wrs.start(), self.sges.start());
        self.ledger.set_batching(true);
        // SAFETY: the batch borrows `self`, which makes it the poster and holds the ledger and the queue pair. The slot
        // at `head` is free, and `finish` ends what `wr_start` begins.
        let (start, group) = unsafe {
            if !ex.is_null() {
                (*ex).wr_start.unwrap_unchecked()(ex);
            }
            (Place::of(&self.ledger), Group::at(self.ledger.head(), self.max_run - self.run))
        };
        let mut batch = Batch { queue: self, start, slot: start.slot, group, ex, wr, sges, data: PhantomData };
        // A `Drop` would do the same, but would keep the batch's fields out of registers.
        let filled = catch_unwind(AssertUnwindSafe(|| fill(&mut batch)));
        batch.finish();
        filled.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Posts what was emitted since `ibv_wr_start`, if `any`.
    ///
    /// # Safety
    /// `ibv_wr_start` has been called, and not yet ended.
    #[inline(always)]
    unsafe fn end_emitting(&self, any: bool) {
        // SAFETY: the caller's promise.
        unsafe {
            if !any {
                return sys::ibv_wr_abort(self.ex);
            }
            let code = (*self.ex).wr_complete.unwrap_unchecked()(self.ex);
            if code != 0 {
                self.control.shared().post_failed(code, "ibv_wr_complete");
            }
        }
    }

    /// # Safety
    /// `wrs` up to before `end` describe checked requests, whose slots are sealed.
    #[inline(always)]
    unsafe fn post_list(&self, end: *mut sys::ibv_send_wr) {
        let first = self.wrs.start();
        if end == first {
            return;
        }
        // SAFETY: as in `post`.
        unsafe {
            let (last, mut bad) = (end.sub(1), null_mut());
            (*last).next = null_mut();
            let code = (self.post_send)(self.qp, first, &mut bad);
            // siw returns 0 when it has taken only the start of a list.
            if code != 0 || !bad.is_null() {
                self.give_up(code, bad);
            }
            (*last).next = end;
        }
    }

    /// Fails the queue pair after the provider returned `code`, and refused the requests from `bad` on.
    ///
    /// # Safety
    /// `bad` is null, or in the list of the batch under way.
    #[cold]
    #[inline(never)]
    unsafe fn give_up(&self, code: i32, bad: *mut sys::ibv_send_wr) {
        let errno = crate::ffi::check(code).err().unwrap_or(libc::ENOMEM);
        // SAFETY: the list is ours, and a signalled request's `wr_id` is its slot's.
        unsafe {
            for wr in std::iter::successors(bad.as_ref(), |wr| wr.next.as_ref()) {
                if !self.markers.contains(&wr.wr_id) {
                    Slot::from_wr_id(wr.wr_id).demote();
                }
            }
        }
        self.control.shared().post_failed(errno, "ibv_post_send");
    }
}

impl<'data, T: Transport> Batch<'_, 'data, T> {
    /// Checks a request and adds it.
    ///
    /// # Errors
    /// As [`SendQueue::post`]. The batch goes on without this request.
    #[inline(always)]
    pub fn push<O: 'data, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        let (Request { mut header, data, .. }, mut list) = (request, List::at(self.sges));
        let place = self.start.at(self.slot);
        // SAFETY: the batch has the poster's `&mut`. At most `depth` steps have room, and the scratch arrays have space
        // for one request more than that.
        unsafe {
            // The body of most batches gets a straight path of its own.
            if header.may_go_unsignalled(&list) && data.lone().is_some() {
                if self.group.left > 0 && self.queue.admit_quickly(place, &header, &data, &mut list) {
                    self.add(place, &mut header, data.into_bufs(), &list, true);
                    return Ok(());
                }
                rarely();
            }
            if let Err(fault) = self.queue.admit(place, &mut header, &data, &mut list) {
                return Err(Refused { error: self.queue.explain(header.op, fault), value: data.into_bufs() });
            }
            let unsignalled = header.may_go_unsignalled(&list) && self.group.left > 0;
            self.add(place, &mut header, data.into_bufs(), &list, unsignalled);
        }
        Ok(())
    }

    /// # Safety
    /// The request has been admitted at `place`, where the batch stands.
    #[inline(always)]
    unsafe fn add(&mut self, place: Place, header: &mut Header, mut bufs: Bufs, list: &List, unsignalled: bool) {
        let (queue, group) = (&*self.queue, &mut self.group);
        // SAFETY: the caller's promise; the group's slot has had room.
        unsafe {
            let end = bufs.end(list.lone).unwrap_or(group.end);
            std::mem::replace(&mut group.end, end).write(bufs);
            (group.pin, self.slot) = (merge_pins(group.pin, list.pin), place.next);
            let wr_id = if unsignalled {
                (group.left, group.op, group.token) = (group.left - 1, header.op, header.token);
                queue.markers[header.op as usize & 1]
            } else {
                header.flags |= sys::IBV_SEND_SIGNALED;
                let (run, members) = (queue.max_run - group.left_before, group.left_before - group.left);
                let class = signalled_class(group.slot, list, run, members);
                group.slot.seal(class, header.op, group.pin, header.token);
                std::mem::replace(group, Group::at(place.next, queue.max_run)).slot.wr_id()
            };
            if !self.ex.is_null() {
                if fits_wr_api(header, list) {
                    return emit::<T>(self.ex, wr_id, header, list.sges);
                }
                self.ex = null_mut();
                queue.end_emitting(place.slot != self.start.slot);
            }
            describe::<T>(self.wr, wr_id, header, list);
            self.wr = self.wr.add(1);
            self.sges = self.sges.add(if list.lone { 0 } else { list.count as usize });
        }
    }

    #[inline(always)]
    fn finish(self) {
        let (ledger, Group { slot, pin, left, left_before, op, token, .. }) = (self.start.ledger(), &self.group);
        self.queue.run = self.queue.max_run - left;
        // SAFETY: `push` has emitted or described every request, and put its buffers in a slot that had room.
        unsafe {
            if left != left_before {
                slot.tally(0, left_before - left);
                slot.seal(class::UNSIGNALLED, *op, *pin, *token);
            }
            if self.ex.is_null() {
                self.queue.post_list(self.wr);
            } else {
                self.queue.end_emitting(self.slot != self.start.slot);
            }
            ledger.commit(self.slot);
        }
        ledger.set_batching(false);
        if !ledger.is_still_open() {
            self.queue.control.shared().flush_again();
        }
    }
}

debug_as!([T: Transport] Batch<'_, '_, T>, "Batch", |this| qp: this.queue.number());
