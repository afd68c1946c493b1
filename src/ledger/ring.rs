//! The ledger: what the device has been given, one slot for each request. `docs/design.md` has the argument.
//!
//! The slots of a queue form a ring, and a request's `wr_id` is its slot's address. There are two roles, each held by
//! one thread at a time through a `&mut`:
//!
//! - The **poster** owns the free slots. It fills the one at `head`, calls the provider, and then moves `head` on.
//! - The **poller** owns the slots that are busy and behind `head`. It empties them.
//!
//! A slot changes hands by a release store to its `state`, which the other side reads with acquire.
//!
//! The ring has one slot more than the queue is deep, and the poster moves on only to a free slot. Each request takes
//! one step. In a batch, unsignalled requests and the signalled one after them share the first of their slots; the
//! others stay free, and the poster cannot reach them again before that one has been emptied.
//!
//! An unsignalled request's `wr_id` is that of a *marker* outside the ring, so no completion can retire it but that of
//! a later signalled request.

use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock, PoisonError, Weak};

use super::scratch::Scratch;
pub(crate) use super::state::{State, class};
use super::sync::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Mutex, UnsafeCell};
use crate::completion::Op;
use crate::completion::cause::Cause;
use crate::memory::{Bufs, GRH_LEN, Shared};
use crate::qp::WeakQp;
use crate::qp::loan::Lease;
use crate::qp::srq::shared::SrqShared;
use crate::sys;

/// Names the attachment that a request uses.
pub(crate) type Pin = u32;
pub(crate) const NO_PIN: Pin = 0;
/// Stands for every attachment, in a request that uses more than one.
pub(crate) const EVERY_PIN: Pin = Pin::MAX;

/// What a busy slot holds.
pub(super) struct Load {
    pub(super) bufs: ManuallyDrop<Bufs>,
    pub(super) token: u64,
    /// Set for `LEASE`.
    pub(super) lease: Option<Arc<Lease>>,
}

#[repr(align(64))]
pub(super) struct Entry {
    pub(super) state: AtomicU64,
    pub(super) pin: AtomicU32,
    /// How many slots just before this one belong to unsignalled requests. Set for `AFTER_RUN` and `LEASE`.
    pub(super) run: AtomicU32,
    /// How many requests share this slot. Set for those classes and `UNSIGNALLED`. For a shared receive: the length of
    /// its kept list.
    pub(super) count: AtomicU32,
    pub(super) load: UnsafeCell<Load>,
    pub(super) next: Slot,
    pub(super) ledger: *const Ledger,
}

/// Points to a slot. Whoever holds one keeps its ledger alive, or knows from a completion that something else does:
/// a ledger ends only once no completion can name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Slot(pub(super) NonNull<Entry>);

// SAFETY: the module's protocol decides which thread may touch a slot's load; the rest is atomic or constant.
unsafe impl Send for Slot {}
// SAFETY: as for `Send`.
unsafe impl Sync for Slot {}

/// Where the poster stands. It holds plain copies, which the compiler can keep in registers across the provider's call.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    ledger: *const Ledger,
    pub(crate) slot: Slot,
    pub(crate) next: Slot,
}

impl Place {
    /// # Safety
    /// The ledger outlives the result.
    #[inline(always)]
    pub(crate) unsafe fn of(ledger: &Ledger) -> Self {
        let slot = ledger.head();
        Self { ledger, slot, next: slot.next() }
    }

    /// The same ledger, at `slot`.
    #[inline(always)]
    pub(crate) fn at(self, slot: Slot) -> Self {
        Self { ledger: self.ledger, slot, next: slot.next() }
    }

    #[inline(always)]
    pub(crate) fn ledger(&self) -> &Ledger {
        // SAFETY: the promise made to `of`.
        unsafe { &*self.ledger }
    }

    /// See [`Slot::has_room`].
    #[inline(always)]
    pub(crate) fn has_room(self) -> bool {
        self.next.state().is_free()
    }
}

/// Whose requests a ledger holds.
pub(crate) enum Owner {
    Qp(WeakQp),
    Srq(Weak<SrqShared>),
}

/// The slots of one work queue.
pub(crate) struct Ledger {
    /// The domain's key while requests are admitted, and zero otherwise.
    gate: AtomicUsize,
    head: AtomicPtr<Entry>,
    /// Set while the poster may have filled slots past `head`.
    batching: AtomicBool,
    /// The `ring` slots of the ring, then the markers for SEND and WRITE.
    slots: NonNull<[Entry]>,
    pub(super) ring: usize,
    /// The status of an unsignalled request that failed, until a completion has carried it. Only the poller uses it.
    pub(super) unreported: AtomicU32,
    /// Keeps a search for stranded slots apart from the poster's taking one back.
    pub(super) withdrawing: Mutex<()>,
    /// Where the routing headers of datagrams land, one place for each slot.
    headers: Option<Shared>,
    /// For a shared receive queue: each slot's segments, and how many it has room for.
    pub(super) lists: Option<(Scratch<sys::ibv_sge>, usize)>,
    /// Why the gate was closed for good, as [bits](Cause::to_bits). It outlasts the queue pair.
    cause: std::sync::atomic::AtomicU16,
    pub(crate) owner: OnceLock<Owner>,
}

// SAFETY: see `Slot`.
unsafe impl Send for Ledger {}
// SAFETY: see `Slot`.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// A ring for `depth` requests, with its gate closed. `headers` has [`GRH_LEN`] bytes for `depth + 1` slots.
    /// Each slot can [keep](Slot::keep_list) a list of `kept_sges` segments.
    pub(crate) fn new(depth: u32, headers: Option<Shared>, kept_sges: u32) -> Arc<Self> {
        Arc::new_cyclic(|ledger| {
            let count = depth as usize + 1;
            let slots = Box::into_raw(Box::<[Entry]>::new_uninit_slice(count + 2)) as *mut [Entry];
            // SAFETY: every index is within the allocation.
            let slot = |at: usize| Slot(unsafe { NonNull::new_unchecked(slots.cast::<Entry>().add(at)) });
            let markers = [Op::Send, Op::Write].map(|op| State::new(class::MARKER, op, false));
            for (at, state) in std::iter::repeat_n(State::FREE, count).chain(markers).enumerate() {
                let entry = Entry {
                    state: AtomicU64::new(state.0),
                    pin: AtomicU32::new(NO_PIN),
                    run: AtomicU32::new(0),
                    count: AtomicU32::new(0),
                    load: UnsafeCell::new(Load { bufs: ManuallyDrop::default(), token: 0, lease: None }),
                    next: slot((at + 1) % count),
                    ledger: ledger.as_ptr(),
                };
                // SAFETY: the slot is allocated and not yet initialised.
                unsafe { slot(at).0.write(entry) };
            }
            Self {
                gate: AtomicUsize::new(0),
                head: AtomicPtr::new(slots.cast()),
                slots: NonNull::slice_from_raw_parts(slot(0).0, count + 2),
                ring: count,
                batching: AtomicBool::new(false),
                unreported: AtomicU32::new(0),
                withdrawing: Mutex::new(()),
                headers,
                lists: (kept_sges > 0).then(|| (Scratch::new(count * kept_sges as usize), kept_sges as usize)),
                cause: Cause::Unknown.to_bits().into(),
                owner: OnceLock::new(),
            }
        })
    }

    pub(crate) fn depth(&self) -> u32 {
        (self.ring - 1) as u32
    }

    pub(super) fn slot(&self, at: usize) -> Slot {
        assert!(at < self.slots.len());
        // SAFETY: in bounds, as just checked.
        Slot(unsafe { self.slots.cast::<Entry>().add(at) })
    }

    pub(super) fn index_of(&self, slot: Slot) -> usize {
        (slot.0.addr().get() - self.slots.addr().get()) / size_of::<Entry>()
    }

    pub(crate) fn slots(&self) -> impl Iterator<Item = Slot> {
        (0..self.ring).map(|at| self.slot(at))
    }

    /// The `wr_id`s of unsignalled SENDs and WRITEs.
    pub(crate) fn markers(&self) -> [u64; 2] {
        [self.slot(self.ring).wr_id(), self.slot(self.ring + 1).wr_id()]
    }

    /// Keeps the status of the first unsignalled request that failed.
    pub(crate) fn note_unreported(&self, status: u32) {
        if self.unreported.load(Relaxed) == 0 {
            self.unreported.store(status, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn take_unreported(&self) -> Option<u32> {
        let status = Some(self.unreported.load(Relaxed)).filter(|&status| status != 0);
        status.inspect(|_| self.unreported.store(0, Relaxed))
    }

    /// Keeps salvage away until the batch ends, and returns the gate.
    #[inline(always)]
    pub(crate) fn begin_batch(&self) -> usize {
        self.batching.store(true, Release);
        // As in `is_still_open`.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        self.gate()
    }

    /// Ends a batch after its commit, and returns whether the gate [is still open](Self::is_still_open).
    #[inline(always)]
    pub(crate) fn end_batch(&self) -> bool {
        self.batching.store(false, Release);
        self.is_still_open()
    }

    /// Read this after [`Slot::has_room`]: a slot that was salvaged is then never filled again.
    #[inline(always)]
    pub(crate) fn gate(&self) -> usize {
        self.gate.load(Relaxed)
    }

    /// Admits requests in the domain with this key; zero admits none.
    pub(crate) fn set_gate(&self, key: usize) {
        self.gate.store(if self.depth() == 0 { 0 } else { key }, Release);
    }

    /// Admits no more requests, and has those that are flushed name `cause`.
    pub(crate) fn close(&self, cause: Cause) {
        self.cause.store(cause.to_bits(), Relaxed);
        self.set_gate(0);
    }

    pub(crate) fn cause(&self) -> Cause {
        Cause::from_bits(self.cause.load(Relaxed))
    }

    /// Where the poster stands.
    #[inline(always)]
    pub(crate) fn head(&self) -> Slot {
        // SAFETY: `head` always points to a slot.
        Slot(unsafe { NonNull::new_unchecked(self.head.load(Relaxed)) })
    }

    /// Hands the slots before `head` to the poller.
    ///
    /// # Safety
    /// The caller is the poster, has filled them, and the provider has returned from taking them.
    #[inline(always)]
    pub(crate) unsafe fn commit(&self, head: Slot) {
        self.head.store(head.0.as_ptr(), Release);
    }

    /// Whether the gate is still open after a commit. If not, whoever closed it may have missed those slots.
    #[inline(always)]
    pub(crate) fn is_still_open(&self) -> bool {
        // The other side closes the gate and makes a system call before it reads `head`.
        std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
        self.gate() != 0
    }

    /// How many requests are in flight, each of which may yet have an entry in the completion queue.
    pub(crate) fn busy(&self) -> u32 {
        let requests = |slot: Slot| match slot.state() {
            state if state.is_free() => 0,
            state if matches!(state.class(), class::UNSIGNALLED | class::AFTER_RUN) => slot.entry().count.load(Relaxed),
            _ => 1,
        };
        self.slots().map(requests).sum()
    }

    /// Whether a request in flight may use the attachment `pin`.
    pub(crate) fn uses(&self, pin: Pin) -> bool {
        self.slots().any(|slot| slot.state().is_pinned() && [pin, EVERY_PIN].contains(&slot.entry().pin.load(Acquire)))
    }

    /// The busy slots that the poller owns, oldest first; nothing during a batch. Only the poller may call this, and
    /// the poster can be anywhere.
    pub(crate) fn stranded(&self) -> Option<Vec<Slot>> {
        let _no_withdrawal = self.withdrawing.lock().unwrap_or_else(PoisonError::into_inner);
        // No slot becomes free from here on, so `head` comes to rest. While it stands still, a busy slot that is not
        // committed is part of a batch, or is the one at `head`.
        let mut head = self.head.load(Acquire);
        let was_busy = loop {
            let was_busy: Vec<bool> = self.slots().map(|slot| !slot.state().is_free()).collect();
            if self.batching.load(Acquire) {
                return None;
            }
            if std::mem::replace(&mut head, self.head.load(Acquire)) == head {
                break was_busy;
            }
        };
        // SAFETY: `head` always points to a slot.
        let head = Slot(unsafe { NonNull::new_unchecked(head) });
        let others = std::iter::successors(Some(head.next()), |slot| Some(slot.next())).take(self.ring - 1);
        Some(others.filter(|&slot| was_busy[self.index_of(slot)]).collect())
    }

    /// Empties every slot. The queue has been destroyed or reset, or it would still share the ledger.
    pub(crate) fn take_all(&mut self) -> Vec<Bufs> {
        // SAFETY: nobody else can reach the slots, and the device has stopped.
        self.slots().filter(|slot| !slot.state().is_free()).map(|slot| unsafe { slot.empty() }.0).collect()
    }

    /// The region that routing headers land in, and the place for `slot`.
    #[inline(always)]
    pub(crate) fn header(&self, slot: Slot) -> Option<(&Shared, usize)> {
        self.headers.as_ref().map(|headers| (headers, self.index_of(slot) * GRH_LEN))
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        drop(self.take_all());
        // SAFETY: the slots came from a box, and all were initialised.
        drop(unsafe { Box::from_raw(self.slots.as_ptr()) });
    }
}
