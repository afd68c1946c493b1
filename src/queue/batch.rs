//! Several requests with one doorbell.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use super::completion::Op;
use super::ledger::{Place, Slot};
use super::send::{describe, emit, fits_wr_api};
use super::{Carries, Gather, PostError, Request, SendQueue, Transport};
use crate::ffi::debug_as;
use crate::sys;

/// Collects the requests of [`SendQueue::batch`]. Inline data must outlive `'data`, since it may be copied at the end.
pub struct Batch<'queue, 'data, T: Transport> {
    queue: &'queue mut SendQueue<T>,
    start: Place,
    slot: Slot,
    run: u32,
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
    /// That of `fill`. Should the provider refuse a request that the crate has checked, the error has the buffers of
    /// that one and of all after it.
    #[inline(always)]
    #[doc(alias("ibv_wr_start", "ibv_wr_complete", "ibv_post_send"))]
    pub fn batch<'data, R>(
        &mut self,
        fill: impl FnOnce(&mut Batch<'_, 'data, T>) -> Result<R, PostError>,
    ) -> Result<R, PostError> {
        // SAFETY: the batch borrows `self`, which holds the ledger.
        let start = unsafe { Place::of(&self.ledger) };
        let (slot, run, ex, wr, sges) = (start.slot, self.run, self.ex, self.wrs.start(), self.sges.start());
        if !ex.is_null() {
            // SAFETY: the queue pair is alive, and the batch ends what this starts.
            unsafe { (*ex).wr_start.unwrap_unchecked()(ex) };
        }
        let mut batch = Batch { queue: self, start, slot, run, ex, wr, sges, data: PhantomData };
        let filled = fill(&mut batch);
        match (ManuallyDrop::new(batch).submit(), filled) {
            (Ok(()), filled) => filled,
            (Err(refused), Ok(_)) => Err(refused),
            (Err(refused), Err(later)) => Err(PostError { value: refused.value.append(later.value), ..refused }),
        }
    }

    /// Ends what `ibv_wr_start` began.
    ///
    /// # Safety
    /// The requests in the slots from `head` to before `end` have been emitted since.
    #[inline(always)]
    unsafe fn end_emitting(&mut self, end: Slot) {
        // SAFETY: the caller's promise.
        unsafe {
            if end == self.ledger.head() {
                sys::ibv_wr_abort(self.ex)
            } else {
                self.complete(self.ex, &self.ledger, end)
            }
        }
    }

    /// # Safety
    /// The slots from `head` to before `end` are filled, and described by `wrs` up to before `end_wr`.
    #[inline(always)]
    unsafe fn post_list(&mut self, end: Slot, end_wr: *mut sys::ibv_send_wr) -> Result<(), PostError> {
        let first = self.wrs.start();
        if end_wr == first {
            return Ok(());
        }
        // SAFETY: as in `post`.
        unsafe {
            let (last, mut bad) = (end_wr.sub(1), null_mut());
            (*last).next = null_mut();
            let code = (self.post_send)(self.qp, first, &mut bad);
            (*last).next = end_wr;
            // siw returns 0 when it has taken only the start of a list.
            if code != 0 || !bad.is_null() {
                return self.recover(code, bad.as_ref().map_or(end, |bad| Slot::from_wr_id(bad.wr_id)), end);
            }
            self.commit(end);
        }
        Ok(())
    }
}

impl<'data, T: Transport> Batch<'_, 'data, T> {
    /// Checks a request and adds it.
    ///
    /// # Errors
    /// As [`SendQueue::post`]. The batch goes on without this request.
    #[inline(always)]
    pub fn push<O, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        let (slot, lone) = (self.slot, request.data.lone().is_some() && request.header.op != Op::Read);
        // SAFETY: the batch has the poster's `&mut`. At most `depth` slots have room, and the scratch arrays have
        // space for one request more than that.
        unsafe {
            let place = self.start.at(slot);
            let (header, list) = self.queue.enter(place, &mut self.run, self.sges, request)?;
            self.slot = place.next;
            if !self.ex.is_null() {
                if fits_wr_api(&header, &list) {
                    emit::<T>(self.ex, slot.wr_id(), &header, list.sges);
                    return Ok(());
                }
                self.ex = null_mut();
                self.queue.end_emitting(slot);
            }
            describe::<T>(self.wr, slot, &header, &list);
            self.wr = self.wr.add(1);
            self.sges = self.sges.add(if lone { 0 } else { list.count as usize });
        }
        Ok(())
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), PostError> {
        self.queue.run = self.run;
        // SAFETY: `push` has filled exactly these slots, and emitted or described them.
        unsafe {
            if self.ex.is_null() {
                return self.queue.post_list(self.slot, self.wr);
            }
            self.queue.end_emitting(self.slot);
        }
        Ok(())
    }
}

/// Runs only when the closure panics.
impl<T: Transport> Drop for Batch<'_, '_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        let _ = self.submit();
    }
}

debug_as!([T: Transport] Batch<'_, '_, T>, "Batch", |this| qp: this.queue.number());
