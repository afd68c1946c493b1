//! Several requests with one doorbell.
//!
//! A batch is first written down as a list for `ibv_post_send`, so none of the program's code runs while the provider
//! holds a lock.

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::atomic::{Ordering, compiler_fence};

use super::send::{SendQueue, signalled_class};
use crate::completion::Op;
use crate::datapath::provider::{describe, emit_list};
use crate::ledger::ring::{NO_PIN, Pin, Place, Slot};
use crate::ledger::state::class;
use crate::memory::Bufs;
use crate::request::admit::{List, merge_pins, refuse};
use crate::request::request::Header;
use crate::request::{Carries, Gather, PostError, Request, Transport};
use crate::sys;
use crate::util::{debug_as, rarely};

/// The unsignalled requests that wait for a signalled one to share their slot with.
struct Group {
    slot: Slot,
    /// The end of the slot's buffers.
    end: *mut Bufs,
    pin: Pin,
    /// How many unsignalled requests are in the slots just before.
    run: u32,
    /// Where in the list the group begins, and the place that has to be signalled.
    first: *mut sys::ibv_send_wr,
    limit: *mut sys::ibv_send_wr,
    /// Of the last member.
    token: u64,
}

impl Group {
    /// # Safety
    /// The caller is the poster, and `slot` is free.
    #[inline(always)]
    unsafe fn at(slot: Slot, first: *mut sys::ibv_send_wr, run: u32, max_run: u32) -> Self {
        // SAFETY: the caller's promise.
        let end = unsafe { slot.put_bufs(Bufs::default()) };
        Self { slot, end, pin: NO_PIN, run, first, limit: first.wrapping_add((max_run - run) as usize), token: 0 }
    }

    #[inline(always)]
    fn members(&self, wr: *mut sys::ibv_send_wr) -> u32 {
        ((wr.addr() - self.first.addr()) / size_of::<sys::ibv_send_wr>()) as u32
    }
}

/// One bit for each opcode whose requests can go through `ibv_wr_*` in a row, and one for all other requests.
mod kinds {
    use crate::sys;

    pub(crate) const WRITE: u32 = 1 << sys::IBV_WR_RDMA_WRITE;
    pub(crate) const SEND: u32 = 1 << sys::IBV_WR_SEND;
    pub(crate) const READ: u32 = 1 << sys::IBV_WR_RDMA_READ;
    pub(crate) const OTHER: u32 = 1 << 31;
}

/// Collects the requests of [`SendQueue::batch`]. What they borrow must outlive `'data`, which is the whole call.
pub struct Batch<'queue, 'data, T: Transport> {
    queue: &'queue mut SendQueue<T>,
    start: Place,
    /// The step that the next request takes.
    slot: Slot,
    group: Group,
    /// The gate as the batch began. Nothing is salvaged during a batch, and its end looks at the gate again.
    key: usize,
    markers: [u64; 2],
    kinds: u32,
    /// Where the list goes on.
    wr: *mut sys::ibv_send_wr,
    sges: *mut sys::ibv_sge,
    data: PhantomData<fn(&'data ()) -> &'data ()>,
}

impl<T: Transport> SendQueue<T> {
    /// Posts all that `fill` pushes with one doorbell, which on most devices is the largest cost of a request.
    ///
    /// What was pushed is posted however `fill` ends, so after an error or a panic the earlier requests are under way.
    /// The last of them is then signalled, so that all are reported.
    ///
    /// ```no_run
    /// # use rdma_verbs::*;
    /// # fn demo(qp: &mut Qp, blocks: Vec<Buf>, remote: RemoteSlice) -> Result<()> {
    /// let count = blocks.len();
    /// qp.batch(|batch| {
    ///     for (n, block) in blocks.into_iter().enumerate() {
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
        let (wr, sges, markers) = (self.wrs.start(), self.sges.start(), self.markers);
        // SAFETY: the batch borrows `self`, which makes it the poster and holds the ledger. The slot at `head` is free.
        let (start, group) = unsafe {
            let start = Place::of(&self.ledger);
            (start, Group::at(start.slot, wr, self.run, self.max_run))
        };
        let (key, slot, data) = (start.ledger().begin_batch(), start.slot, PhantomData);
        let mut batch = Batch { queue: self, start, slot, group, key, markers, kinds: 0, wr, sges, data };
        // A `Drop` would do the same, but would keep the batch's fields out of registers.
        let filled = catch_unwind(AssertUnwindSafe(|| fill(&mut batch)));
        batch.finish(|| !matches!(filled, Ok(Ok(_))));
        filled.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// # Safety
    /// `wrs` up to before `end` describe checked requests of these `kinds`, at least one, whose slots are sealed.
    #[inline(always)]
    unsafe fn post_list(&self, end: *mut sys::ibv_send_wr, kinds: u32) {
        let (first, ex) = (self.wrs.start(), self.ex);
        // SAFETY: as in `post`.
        unsafe {
            let code = match if ex.is_null() { kinds::OTHER } else { kinds } {
                kinds::WRITE => emit_list::<{ sys::IBV_WR_RDMA_WRITE }>(ex, first, end),
                kinds::SEND => emit_list::<{ sys::IBV_WR_SEND }>(ex, first, end),
                kinds::READ => emit_list::<{ sys::IBV_WR_RDMA_READ }>(ex, first, end),
                _ => {
                    let (last, mut bad) = (end.sub(1), null_mut());
                    (*last).next = null_mut();
                    let code = (self.post_send)(self.qp, first, &mut bad);
                    // siw returns 0 when it has taken only the start of a list.
                    if code != 0 || !bad.is_null() {
                        self.give_up(code, if bad.is_null() { end } else { bad }, end, "ibv_post_send");
                    }
                    (*last).next = end;
                    return;
                }
            };
            if code != 0 {
                self.give_up_list(code, end);
            }
        }
    }

    /// [`give_up`](Self::give_up), after `ibv_wr_complete` has failed on the whole list.
    ///
    /// # Safety
    /// As there.
    #[cold]
    #[inline(never)]
    unsafe fn give_up_list(&self, code: i32, end: *mut sys::ibv_send_wr) {
        let bad = if self.control.pd().context().quirks().keeps_failed_posts { end } else { self.wrs.start() };
        // SAFETY: the caller's promise.
        unsafe { self.give_up(code, bad, end, "ibv_wr_complete") };
    }

    /// Fails the queue pair after `call` returned `code`, and refused the requests from `bad` up to before `end`.
    ///
    /// # Safety
    /// Those are in the list of the batch under way.
    #[cold]
    #[inline(never)]
    unsafe fn give_up(&self, code: i32, bad: *mut sys::ibv_send_wr, end: *mut sys::ibv_send_wr, call: &str) {
        let errno = crate::util::check(code).err().unwrap_or(libc::ENOMEM);
        // SAFETY: the list is ours and lies in one array, and a signalled request's `wr_id` is its slot's.
        unsafe {
            for wr in std::slice::from_raw_parts(bad, end.offset_from_unsigned(bad)) {
                if !self.markers.contains(&wr.wr_id) {
                    Slot::from_wr_id(wr.wr_id).demote();
                }
            }
        }
        self.control.shared().post_failed(errno, call);
    }
}

impl<'data, T: Transport> Batch<'_, 'data, T> {
    /// Checks a request and adds it.
    ///
    /// # Errors
    /// As [`SendQueue::post`]. The batch goes on without this request. If the queue pair fails during the batch, later
    /// requests may still be taken: their buffers come back in completions.
    #[inline(always)]
    pub fn push<O: 'data, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        let (Request { mut header, data, .. }, mut list) = (request, List::at(self.sges));
        let place = self.start.at(self.slot);
        // SAFETY: the batch has the poster's `&mut`. At most `depth` steps have room, and the scratch arrays have space
        // for one request more than that. The short path makes the checks of `admit`.
        unsafe {
            if let Some(buf) = data.lone().filter(|_| header.op != Op::Read) {
                let list = List { pin: header.route.pin, ..List::of(buf, false) };
                let unsignalled = header.may_go_unsignalled(&list);
                if !(unsignalled && self.wr == self.group.limit)
                    && place.has_room()
                    && buf.key() == self.key
                    && self.queue.check(&header, &list).is_ok()
                {
                    self.add(place.next, &mut header, data.into_bufs(), &list, unsignalled);
                    // Keeps the compiler from merging the end of this path with that of the other.
                    compiler_fence(Ordering::Release);
                    return Ok(());
                }
                rarely();
            }
            if let Err(fault) = self.queue.admit(place, &mut header, &data, &mut list) {
                return refuse(self.queue.explain(header.op, fault), data);
            }
            let unsignalled = header.may_go_unsignalled(&list) && self.wr != self.group.limit;
            self.add(place.next, &mut header, data.into_bufs(), &list, unsignalled);
        }
        Ok(())
    }

    /// # Safety
    /// The request has been admitted where the batch stands, and `next` is the slot after that.
    #[inline(always)]
    unsafe fn add(&mut self, next: Slot, header: &mut Header, mut bufs: Bufs, list: &List, unsignalled: bool) {
        let (wr, group) = (self.wr, &mut self.group);
        let is_plain = list.count == 1 && header.flags & sys::IBV_SEND_INLINE == 0 && !T::DATAGRAM;
        self.kinds |= if is_plain { 1 << header.opcode } else { kinds::OTHER };
        // SAFETY: the caller's promise; the group's slot has had room.
        unsafe {
            let end = bufs.end(list.lone).unwrap_or(group.end);
            std::mem::replace(&mut group.end, end).write(bufs);
            (group.pin, self.slot, self.wr) = (merge_pins(group.pin, list.pin), next, wr.add(1));
            let wr_id = if unsignalled {
                group.token = header.token;
                self.markers[header.op as usize & 1]
            } else {
                header.flags |= sys::IBV_SEND_SIGNALED;
                let class = signalled_class(group.slot, list, group.run, group.members(wr));
                group.slot.seal(class, header.op, group.pin, header.token);
                std::mem::replace(group, Group::at(next, self.wr, 0, self.queue.max_run)).slot.wr_id()
            };
            describe::<T>(wr, wr_id, header, list);
            self.sges = self.sges.add(if list.lone { 0 } else { list.count as usize });
        }
    }

    #[inline(always)]
    fn finish(self, was_cut_short: impl FnOnce() -> bool) {
        let (ledger, group, members) = (self.start.ledger(), &self.group, self.group.members(self.wr));
        self.queue.run = group.run + members;
        // SAFETY: `push` has described every request, and put its buffers in a slot that had room.
        unsafe {
            if members > 0 {
                rarely();
                let last = &mut *self.wr.sub(1);
                let op = if last.wr_id == self.queue.markers[0] { Op::Send } else { Op::Write };
                let (class, run) = if was_cut_short() {
                    (last.wr_id, last.send_flags) = (group.slot.wr_id(), last.send_flags | sys::IBV_SEND_SIGNALED);
                    self.queue.run = 0;
                    (class::AFTER_RUN, group.run)
                } else {
                    (class::UNSIGNALLED, 0)
                };
                group.slot.tally(run, members);
                group.slot.seal(class, op, group.pin, group.token);
            }
            if self.kinds != 0 {
                self.queue.post_list(self.wr, self.kinds);
            }
            ledger.commit(self.slot);
        }
        if !ledger.end_batch() {
            self.queue.control.shared().flush_again();
        }
    }
}

debug_as!([T: Transport] Batch<'_, '_, T>, "Batch", |this| qp: this.queue.number());
