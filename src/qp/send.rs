//! The posting half of a send queue.

use std::ops::Deref;
use std::ptr::null_mut;
use std::sync::Arc;

use super::control::QpControl;
use crate::completion::Op;
use crate::datapath::provider::{describe, emit, fits_wr_api, label};
use crate::device::Features;
use crate::error::Refused;
use crate::ledger::ring::{Ledger, NO_PIN, Pin, Place, Slot};
use crate::ledger::scratch::Scratch;
use crate::ledger::state::class;
use crate::request::admit::{Fault, List, Rules, Scene, merge_pins, refuse};
use crate::request::request::Header;
use crate::request::segments::sealed::Segments;
use crate::request::{Carries, Gather, PostError, Reliable, Request, Transport};
use crate::sys;
use crate::util::{check, debug_as};

pub(crate) type PostSend =
    unsafe extern "C" fn(*mut sys::ibv_qp, *mut sys::ibv_send_wr, *mut *mut sys::ibv_send_wr) -> i32;

/// The half of a queue pair that sends, writes and reads; from [`Qp::split`](crate::Qp::split). It derefs to the
/// queue pair's [`QpControl`].
pub struct SendQueue<T: Transport = Reliable> {
    pub(crate) ledger: Arc<Ledger>,
    pub(crate) qp: *mut sys::ibv_qp,
    /// Null unless `ibv_wr_*` is to be used.
    pub(crate) ex: *mut sys::ibv_qp_ex,
    pub(crate) post_send: PostSend,
    /// How many unsignalled requests have been posted since the last signalled one, and the most there may be.
    pub(crate) run: u32,
    pub(crate) max_run: u32,
    /// The `wr_id`s of unsignalled SENDs and WRITEs.
    pub(crate) markers: [u64; 2],
    rules: Rules,
    /// For a request on its own.
    wr: sys::ibv_send_wr,
    /// Where the provider names a request that it refuses; null between posts.
    pub(crate) bad: *mut sys::ibv_send_wr,
    /// For batches: a list as long as the queue is deep, and `max_sge` segments for each.
    pub(crate) wrs: Scratch<sys::ibv_send_wr>,
    pub(crate) sges: Scratch<sys::ibv_sge>,
    pub(crate) control: QpControl<T>,
}

// SAFETY: the pointers are to the queue pair, which `control` keeps alive, and to memory that `self` owns. They are
// followed only under `&mut self`.
unsafe impl<T: Transport> Send for SendQueue<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Transport> Sync for SendQueue<T> {}

impl<T: Transport> SendQueue<T> {
    pub(crate) fn new(control: QpControl<T>, ledger: Arc<Ledger>) -> Self {
        let (shared, depth) = (control.shared(), ledger.depth());
        let rules = shared.send_rules();
        // One more than the depth, for the cursor of a full batch to rest on.
        let wrs = Scratch::<sys::ibv_send_wr>::new(depth as usize + 1);
        for at in 0..depth as usize {
            // SAFETY: both elements are within the array.
            unsafe { (*wrs.start().add(at)).next = wrs.start().add(at + 1) };
        }
        Self {
            qp: shared.raw(),
            ex: if T::XRC { null_mut() } else { shared.raw_ex() },
            post_send: shared.post_send(),
            run: 0,
            markers: ledger.markers(),
            // With at most half the queue in one run, a full queue always holds a request that will be reported.
            max_run: if shared.settings.signal_all { 0 } else { depth / 2 },
            wr: sys::ibv_send_wr::default(),
            bad: null_mut(),
            wrs,
            sges: Scratch::new((depth as usize + 1) * rules.max_sge as usize),
            rules,
            ledger,
            control,
        }
    }

    /// Posts a request. Once this has returned `Ok` its buffers come back in exactly one completion.
    ///
    /// # Errors
    /// With the buffers: [`QueueFull`](crate::ErrorKind::QueueFull), the only one worth a retry;
    /// [`NotConnected`](crate::ErrorKind::NotConnected); [`QpFailed`](crate::ErrorKind::QpFailed);
    /// [`TooManySegments`](crate::ErrorKind::TooManySegments); [`InlineTooLarge`](crate::ErrorKind::InlineTooLarge);
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge); [`OutOfBounds`](crate::ErrorKind::OutOfBounds) past
    /// the remote slice; [`Unsupported`](crate::ErrorKind::Unsupported) for what the device lacks;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for memory of another domain or queue.
    #[inline(always)]
    #[doc(alias("ibv_post_send", "ibv_wr_set_sge", "ibv_wr_set_sge_list"))]
    #[doc(alias("ibv_wr_set_inline_data", "ibv_wr_set_inline_data_list"))]
    pub fn post<O, S: Gather>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        // SAFETY: `&mut self` makes this the poster, which stands at `head`, and the scratch is unused. Once the
        // request has been checked, the ledger or an attachment keeps what it names alive. Inline data is borrowed
        // until this call returns.
        unsafe {
            let (Request { mut header, data, .. }, mut list) = (request, List::at(self.sges.start()));
            let mut place = Place::of(&self.ledger);
            if let Err(fault) = self.admit(place, &mut header, &data, &mut list) {
                return refuse(self.explain(header.op, fault), data);
            }
            place.slot.put_bufs(data.into_bufs());
            let wr_id = if header.may_go_unsignalled(&list) && self.run < self.max_run {
                self.run += 1;
                place.slot.tally(0, 1);
                place.slot.seal(class::UNSIGNALLED, header.op, list.pin, header.token);
                self.markers[header.op as usize & 1]
            } else {
                header.flags |= sys::IBV_SEND_SIGNALED;
                if self.run == 0 {
                    place.slot.seal(signalled_class(place.slot, &list, 0, 0), header.op, list.pin, header.token);
                } else {
                    self.end_run(place.slot, header.op, list.pin, header.token);
                    place = Place::of(&self.ledger);
                }
                place.slot.wr_id()
            };
            if !self.ex.is_null() && fits_wr_api(&header, &list) {
                label(self.ex, wr_id, &header);
                (*self.ex).wr_start.unwrap_unchecked()(self.ex);
                emit::<T>(|| self.ex, &header, list.sges);
                let code = (*self.ex).wr_complete.unwrap_unchecked()(self.ex);
                return self.conclude(place, code, "ibv_wr_complete");
            }
            describe::<T>(&raw mut self.wr, wr_id, &header, &list);
            let code = (self.post_send)(self.qp, &raw mut self.wr, &raw mut self.bad);
            self.conclude(place, code, "ibv_post_send")
        }
    }

    /// How many requests have been posted and not yet handed back by a completion. It looks at every place in the
    /// queue, so on a fast path add up [`Completion::requests`](crate::Completion::requests) instead.
    pub fn in_flight(&self) -> u32 {
        self.ledger.busy()
    }

    /// Seals `slot` for a signalled request that follows unsignalled ones.
    ///
    /// # Safety
    /// As for [`Slot::seal`].
    #[cold]
    #[inline(never)]
    unsafe fn end_run(&mut self, slot: Slot, op: Op, pin: Pin, token: u64) {
        slot.tally(std::mem::take(&mut self.run), 1);
        // SAFETY: the caller's promise.
        unsafe { slot.seal(class::AFTER_RUN, op, pin, token) };
    }

    /// Checks a request, completes its flags, and puts its segments and all its pins in `list`.
    ///
    /// # Safety
    /// The poster stands at `place`, and `list.sges` has room for `max_sge`.
    #[inline(always)]
    pub(crate) unsafe fn admit<S: Segments>(
        &self,
        place: Place,
        header: &mut Header,
        data: &S,
        list: &mut List,
    ) -> Result<(), Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.rules.admit(place, header.op, data, list) }?;
        header.flags |= if S::INLINE && list.count > 0 { sys::IBV_SEND_INLINE } else { 0 };
        list.pin = merge_pins(list.pin, header.route.pin);
        self.check(header, list)
    }

    /// The checks that depend on the operation.
    #[inline(always)]
    pub(crate) fn check(&self, header: &Header, list: &List) -> Result<(), Fault> {
        let Header { op, opcode, remote, route, .. } = *header;
        let atomic = matches!(op, Op::CompareSwap | Op::FetchAdd);
        let needs = match opcode {
            sys::IBV_WR_SEND_WITH_IMM | sys::IBV_WR_RDMA_WRITE_WITH_IMM => Features::IMMEDIATES,
            sys::IBV_WR_SEND_WITH_INV => Features::SEND_WITH_INVALIDATE,
            _ if atomic => Features::ATOMICS,
            _ => Features::empty(),
        };
        Err(if !self.rules.features.contains(needs) {
            Fault::Lacks(needs)
        } else if T::DATAGRAM && route.queue != self.rules.queue {
            Fault::OtherQueue
        } else if T::DATAGRAM && list.len > self.rules.max_len {
            Fault::Length(list.len.into())
        } else if atomic && list.len != 8 {
            Fault::AtomicResult(list.len)
        } else if op != Op::Send && u64::from(list.len) > remote.len {
            Fault::PastRemote { len: list.len, remote: remote.len }
        } else if atomic && remote.addr % 8 != 0 {
            Fault::AtomicTarget(remote.addr)
        } else if (atomic || op == Op::Read) && !self.control.shared().can_read() {
            Fault::NoReadDepth
        } else {
            return Ok(());
        })
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn explain(&self, op: Op, fault: Fault) -> crate::Error {
        let context = self.control.pd().context();
        if let Fault::Closed = fault {
            return self.control.shared().closed(op, self.ledger.depth());
        }
        let sge_setting = ("QpBuilder", "max_send_sge", context.capabilities().max_sge);
        Scene { context, rules: &self.rules, op, depth: self.ledger.depth(), sge_setting, datagram: T::DATAGRAM }
            .explain(fault)
    }

    /// Ends a post of one request through the provider's `call`.
    ///
    /// # Safety
    /// The slot at `place` has been filled, and the provider has returned `code` and perhaps set `bad`.
    #[inline(always)]
    pub(crate) unsafe fn conclude(&mut self, place: Place, code: i32, call: &str) -> Result<(), PostError> {
        // SAFETY: the caller's promise.
        unsafe {
            if code != 0 {
                return self.recover(code, call);
            }
            place.ledger().commit(place.next);
        }
        if !place.ledger().is_still_open() {
            self.control.shared().flush_again();
        }
        Ok(())
    }

    /// Unless the provider is known to have refused the request, it may still run: it stays, and the queue pair is failed.
    ///
    /// # Safety
    /// As for [`conclude`](Self::conclude).
    #[cold]
    #[inline(never)]
    unsafe fn recover(&mut self, code: i32, call: &str) -> Result<(), PostError> {
        let (errno, slot) = (check(code).err().unwrap_or(0), self.ledger.head());
        let is_named = !std::mem::replace(&mut self.bad, null_mut()).is_null();
        // The other calls have no `bad_wr`. rxe reports a failed doorbell by them, with the request already queued.
        let is_taken_back = call != "ibv_post_send" && !self.control.pd().context().quirks().keeps_failed_posts;
        if !(is_named || is_taken_back) {
            // SAFETY: the provider has returned.
            unsafe { self.ledger.commit(slot.next()) };
            self.control.shared().post_failed(errno, call);
            return Ok(());
        }
        self.run = slot.run_before(self.run);
        let error = self.control.shared().refused(slot.state().op(), errno, call);
        // SAFETY: the slot is filled and not committed.
        Err(Refused { error, value: unsafe { slot.withdraw() } })
    }
}

impl Header {
    #[inline(always)]
    pub(crate) fn may_go_unsignalled(&self, list: &List) -> bool {
        self.flags & sys::IBV_SEND_SIGNALED == 0 && !list.must_signal
    }
}

/// The class for a signalled request in `slot`, after `run` unsignalled ones in earlier slots and `members` in this.
#[inline(always)]
pub(crate) fn signalled_class(slot: Slot, list: &List, run: u32, members: u32) -> u8 {
    if run | members != 0 {
        slot.tally(run, members + 1);
        class::AFTER_RUN
    } else if list.lone && list.pin == NO_PIN {
        class::LONE
    } else {
        class::SIGNALLED
    }
}

/// Declares the short forms of `post` in an `impl<T: Transport>` block.
macro_rules! short_forms {
    () => {
        /// Sends `data` to the peer's next receive; short for [`Request::send`].
        ///
        /// # Errors
        /// As [`post`](crate::SendQueue::post).
        #[inline(always)]
        #[doc(alias("ibv_post_send", "rdma_post_send", "rdma_post_sendv"))]
        pub fn send(&mut self, data: impl Gather, token: u64) -> Result<(), PostError>
        where
            T: Carries<$crate::op::Send>,
        {
            self.post(Request::send(data).token(token))
        }

        /// Sends a datagram; short for [`Request::send_to`].
        ///
        /// # Errors
        /// As [`post`](crate::SendQueue::post).
        #[inline(always)]
        #[doc(alias = "rdma_post_ud_send")]
        pub fn send_to<'a>(
            &mut self,
            data: impl Gather,
            to: &'a $crate::Destination,
            token: u64,
        ) -> Result<(), PostError>
        where
            T: Carries<$crate::op::SendTo<'a>>,
        {
            self.post(Request::send_to(data, to).token(token))
        }

        /// Copies `data` into the peer's memory; short for [`Request::write`].
        ///
        /// # Errors
        /// As [`post`](crate::SendQueue::post).
        #[inline(always)]
        #[doc(alias("rdma_post_write", "rdma_post_writev"))]
        pub fn write(&mut self, data: impl Gather, to: $crate::RemoteSlice, token: u64) -> Result<(), PostError>
        where
            T: Carries<$crate::op::Write>,
        {
            self.post(Request::write(data, to).token(token))
        }

        /// Fills `into` from the peer's memory; short for [`Request::read`].
        ///
        /// # Errors
        /// As [`post`](crate::SendQueue::post).
        #[inline(always)]
        #[doc(alias("rdma_post_read", "rdma_post_readv"))]
        pub fn read(
            &mut self,
            into: impl $crate::Scatter,
            from: $crate::RemoteSlice,
            token: u64,
        ) -> Result<(), PostError>
        where
            T: Carries<$crate::op::Read>,
        {
            self.post(Request::read(into, from).token(token))
        }
    };
}
pub(crate) use short_forms;

impl<T: Transport> SendQueue<T> {
    short_forms!();
}

impl<T: Transport> Deref for SendQueue<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

debug_as!([T: Transport] SendQueue<T>, "SendQueue", |this| qp: this.number(), depth: this.ledger.depth());
