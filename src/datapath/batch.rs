//! Posting several work requests with one doorbell.
//!
//! A batch is written down first and posted afterwards, so none of the application's code runs while the provider
//! holds a lock.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{Ordering, compiler_fence};

use super::list::post_list;
use super::send::{Checks, Sender, inline_flag, may_be_quiet, record, refuse, suits_transport, with_route};
use super::verbs::{WorkRequest, kinds};
use crate::ledger::{BatchPoster, Step};
use crate::memory::Bufs;
use crate::request::{Carries, Gather, Header, PostError, Request, SgList, Transport, lone};
use crate::sys;
use crate::util::{debug_as, rarely};

/// Collects the work requests of one call to [`SendQueue::batch`](crate::SendQueue::batch).
///
/// The requests are posted when that call's closure returns, so whatever they borrow must outlive `'data`.
pub struct Batch<'queue, 'data, T: Transport> {
    poster: BatchPoster<'queue, WorkRequest>,
    checks: &'queue Checks,
    kinds: u32,
    /// Where the next request's segments go.
    sges: *mut sys::ibv_sge,
    data: PhantomData<fn(&'data ()) -> &'data T>,
}

impl Sender {
    /// `T` is the queue pair's transport.
    #[inline(always)]
    pub(crate) fn batch<'data, T: Transport, R>(
        &mut self,
        fill: impl FnOnce(&mut Batch<'_, 'data, T>) -> Result<R, PostError>,
    ) -> Result<R, PostError> {
        let Self { poster, path, checks, sges } = self;
        // SAFETY: the batch is finished below, even after a panic.
        let poster = unsafe { poster.batch() };
        let mut batch = Batch { poster, checks, kinds: 0, sges: sges.as_mut_ptr(), data: PhantomData };
        // A `Drop` would do the same, but would keep the batch's fields out of registers.
        // So would dropping the outcome, should the rest of this function panic.
        let filled = ManuallyDrop::new(catch_unwind(AssertUnwindSafe(|| fill(&mut batch))));
        let Batch { poster, kinds, .. } = batch;
        // SAFETY: `push` has checked each request, and the ledger or an attachment keeps what it names alive. Inline
        // data and destinations are borrowed for `'data`.
        unsafe {
            poster.finish(
                !matches!(*filled, Ok(Ok(_))),
                #[inline(always)]
                |requests| post_list::<T>(path, requests, kinds),
            );
        }
        ManuallyDrop::into_inner(filled).unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<'data, T: Transport> Batch<'_, 'data, T> {
    /// Checks a work request, and adds it to the batch.
    ///
    /// # Errors
    /// Those of [`SendQueue::post`](crate::SendQueue::post). The batch goes on without this request. If the queue pair
    /// fails during the batch, later requests may still be accepted, and their buffers come back in completions.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push<O: 'data, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        let Request { header, data, op } = request;
        let (mut header, mut list) = (header.routed::<T, O>(&op), SgList::EMPTY);
        let (step, checks) = (self.poster.step(), self.checks);
        // SAFETY: the short path makes the checks of `admit`. At most `depth` requests are admitted, and `sges` has
        // room for the segments of one more than that.
        unsafe {
            let sges = self.sges;
            let scratch = || std::slice::from_raw_parts_mut(sges, checks.limits.max_sge as usize);
            let key = if let Some(buf) = lone::<T>(header.op, &data) {
                list = SgList::of(buf, false);
                Some(buf.key())
            } else {
                checks.limits.describe_ordinary(header.op, &data, scratch(), &mut list).then_some(&checks.limits.pd_key)
            };
            list.uses = with_route::<T>(list.uses, &header);
            let quiet = !T::SCALABLE && may_be_quiet(&header, &list);
            if (!quiet || self.poster.may_be_quiet())
                && suits_transport::<T, S>(header.op, &list)
                && key.is_some_and(|key| self.poster.admits(step, key))
                && checks.limits.check::<T>(&header, &list, &checks.can_read).is_ok()
            {
                header.flags |= inline_flag::<S>(&list);
                self.add(step, &mut header, data.into_bufs(), &list, quiet);
                // Keeps the compiler from merging the end of this path with that of the other.
                compiler_fence(Ordering::Release);
                return Ok(());
            }
            rarely();
            let step = if T::ADDRESSED { self.poster.free_step() } else { step };
            let room = self.poster.room(step);
            if let Err(violation) = checks.admit::<T, S>(room, (&mut header, &data), scratch(), &mut list) {
                return refuse(checks.explain(self.poster.poster(), header.op, violation), data);
            }
            let quiet = !T::SCALABLE && may_be_quiet(&header, &list) && self.poster.may_be_quiet();
            self.add(step, &mut header, data.into_bufs(), &list, quiet);
        }
        Ok(())
    }

    /// # Safety
    /// As for [`BatchPoster::push`].
    #[inline(always)]
    unsafe fn add(&mut self, step: Step, header: &mut Header, bufs: Bufs, list: &SgList, quiet: bool) {
        let is_plain = list.count == 1 && header.flags & sys::IBV_SEND_INLINE == 0 && !T::DATAGRAM;
        self.kinds |= if is_plain { 1 << header.opcode } else { kinds::OTHER };
        self.sges = self.sges.wrapping_add(if list.lone { 0 } else { list.count as usize });
        header.flags |= if quiet { 0 } else { sys::IBV_SEND_SIGNALED };
        // SAFETY: the caller's promise.
        unsafe {
            self.poster.push(
                step,
                record::<T>(header, bufs, list, quiet),
                #[inline(always)]
                |request, ticket| {
                    if T::SCALABLE {
                        ticket.note_address(header.route.uses);
                        return request.describe_scalable(ticket.id, header, list);
                    }
                    request.describe::<T>(ticket.id, header, list);
                },
            );
        }
    }
}

debug_as!([T: Transport] Batch<'_, '_, T>, "Batch", |this| depth: this.poster.poster().ledger().depth());
