//! Several requests with one doorbell.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;

use super::completion::Op;
use super::ledger::{NO_PIN, Slot};
use super::request::{Header, Route};
use super::send::{describe, emit, fits_wr_api};
use super::{Carries, Gather, PostError, Request, SendQueue, Transport};
use crate::ffi::debug_as;
use crate::{RemoteSlice, sys};

/// Collects the requests of [`SendQueue::batch`]. Inline data must outlive `'data`, since it is copied at the end.
pub struct Batch<'queue, 'data, T: Transport> {
    queue: &'queue mut SendQueue<T>,
    slot: Slot,
    run: u32,
    wr: *mut sys::ibv_send_wr,
    sges: *mut sys::ibv_sge,
    fits_wr_api: bool,
    data: PhantomData<fn(&'data ()) -> &'data ()>,
}

impl<T: Transport> SendQueue<T> {
    /// Posts all that `fill` pushes with one doorbell, which on most devices is the largest cost of a request.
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
        let (slot, run, wr, sges) = (self.ledger.head(), self.run, self.wrs.start(), self.sges.start());
        let mut batch = Batch { queue: self, slot, run, wr, sges, fits_wr_api: true, data: PhantomData };
        let filled = fill(&mut batch);
        match (ManuallyDrop::new(batch).submit(), filled) {
            (Ok(()), filled) => filled,
            (Err(refused), Ok(_)) => Err(refused),
            (Err(refused), Err(later)) => Err(PostError { value: refused.value.append(later.value), ..refused }),
        }
    }

    /// # Safety
    /// The slots from `head` to before `end` are filled, and described by `wrs` up to before `end_wr`.
    #[inline(always)]
    unsafe fn submit(&mut self, end: Slot, end_wr: *mut sys::ibv_send_wr, fits_wr_api: bool) -> Result<(), PostError> {
        let first = self.wrs.start();
        if end_wr == first {
            return Ok(());
        }
        // SAFETY: as in `post`. No code of the program's runs between `wr_start` and `wr_complete`.
        unsafe {
            if fits_wr_api && !self.ex.is_null() {
                let (ex, mut wr) = (self.ex, first);
                (*ex).wr_start.unwrap_unchecked()(ex);
                while wr != end_wr {
                    emit::<T>(ex, (*wr).wr_id, &header_of(&*wr), (*wr).sg_list);
                    wr = wr.add(1);
                }
                self.complete(end);
                return Ok(());
            }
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

/// What [`emit`] needs of a request that [`describe`] wrote.
#[inline(always)]
fn header_of(wr: &sys::ibv_send_wr) -> Header {
    // SAFETY: the unions hold plain numbers and were zeroed once; `emit` uses only the members that were written.
    let (word, rdma, ud) = unsafe { (wr.__bindgen_anon_1.imm_data, wr.wr.rdma, wr.wr.ud) };
    Header {
        op: Op::Send,
        opcode: wr.opcode,
        flags: wr.send_flags,
        word,
        remote: RemoteSlice { addr: rdma.remote_addr, len: 0, rkey: rdma.rkey },
        operands: [0; 2],
        route: Route { ah: ud.ah, qp_num: ud.remote_qpn, qkey: ud.remote_qkey, queue: 0, pin: NO_PIN },
        token: 0,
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
            let (header, list) = self.queue.enter(slot, &mut self.run, self.sges, request)?;
            describe::<T>(self.wr, slot, &header, &list);
            self.fits_wr_api &= fits_wr_api(&header, &list);
            self.wr = self.wr.add(1);
            self.sges = self.sges.add(if lone { 0 } else { list.count as usize });
        }
        self.slot = slot.next();
        Ok(())
    }

    #[inline(always)]
    fn submit(&mut self) -> Result<(), PostError> {
        self.queue.run = self.run;
        // SAFETY: `push` has filled and described exactly these.
        unsafe { self.queue.submit(self.slot, self.wr, self.fits_wr_api) }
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
