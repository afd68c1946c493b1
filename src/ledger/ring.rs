//! The slots of one work queue, and what the owner of a slot may do with it.

use std::cell::Cell;
use std::mem::{ManuallyDrop, offset_of};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::sync::{Arc, OnceLock, PoisonError, Weak};

use super::binding::Binding;
use super::state::{State, Uses, class};
use super::sync::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize, Mutex, UnsafeCell};
use crate::completion::{Cause, Cqe, Op};
use crate::error::Result;
use crate::memory::{Access, Bufs, GRH_LEN, Pd, Shared};
use crate::sys::ibv_sge;
use crate::util::rarely;

/// The queue pair or shared receive queue whose requests a ledger holds, as the poller sees it.
pub(crate) trait Owner: Send + Sync {
    /// A request of `ledger` has failed with `entry`. A shared receive queue returns the receive ledger of the queue
    /// pair that took the request, which knows the cause.
    fn request_failed(&self, ledger: &Ledger, op: Op, entry: &mut Cqe) -> Option<Arc<Ledger>>;

    /// Posts a shared receive again.
    fn repost(&self, _: &Unclaimed) {}
}

/// A shared receive that is still in its slot, and whose completion nobody will see.
pub(crate) struct Unclaimed {
    id: u64,
    sges: Vec<ibv_sge>,
}

impl Unclaimed {
    pub(crate) fn request(&self) -> (u64, &[ibv_sge]) {
        (self.id, &self.sges)
    }
}

/// What a busy slot holds.
pub(super) struct Payload {
    pub(super) bufs: ManuallyDrop<Bufs>,
    token: u64,
    /// Set for the class `WINDOW`.
    pub(super) binding: Option<Arc<Binding>>,
}

#[repr(align(64))]
struct Entry {
    state: AtomicU64,
    uses: AtomicU32,
    /// The address handle of an SRD request. Were it part of `uses`, a request with a span would use any attachment.
    address: AtomicU32,
    /// How many slots just before this one belong to unsignalled requests. Set for `AFTER_RUN` and `WINDOW`.
    run: AtomicU32,
    /// How many requests share this slot. Set for those classes and `UNSIGNALLED`. For a shared receive, it is the
    /// length of the kept list.
    count: AtomicU32,
    payload: UnsafeCell<Payload>,
    /// Only the poster follows or changes this.
    next: Cell<Slot>,
    ledger: *const Ledger,
}

/// The `wr_id`s of a ledger's slots are in a row, this far apart.
pub(crate) const ID_STEP: usize = size_of::<Entry>();

/// The slots of one work queue.
pub(crate) struct Ledger {
    /// The protection domain's key while requests are admitted, and zero otherwise. A `Buf` has its domain's key too,
    /// so one comparison shows that the queue is open and that the buffer belongs to it.
    open_key: AtomicUsize,
    head: AtomicPtr<Entry>,
    /// Set while the poster may have filled slots past `head`.
    batching: AtomicBool,
    /// The `len` slots of the ring, then the markers for SEND, WRITE and READ.
    entries: NonNull<[Entry]>,
    len: usize,
    /// The status of an unsignalled request that failed, until a completion has carried it. Only the poller uses it.
    unreported: AtomicU32,
    /// Keeps the search for outstanding slots apart from the poster's taking one back.
    withdrawing: Mutex<()>,
    /// Where the routing headers of datagrams land, one place for each slot.
    headers: Option<Shared>,
    /// For a shared receive queue, a copy of each slot's segments, as address and as length with lkey.
    kept_lists: Box<[[std::sync::atomic::AtomicU64; 2]]>,
    /// Why the queue was closed, as [bits](Cause::to_bits). It outlasts the queue pair.
    cause: std::sync::atomic::AtomicU16,
    owner: OnceLock<Weak<dyn Owner>>,
    has_poster: std::sync::atomic::AtomicBool,
}

// SAFETY: the folder's protocol decides which thread may touch a slot's payload. The rest is atomic or constant.
unsafe impl Send for Ledger {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ledger {}

impl Ledger {
    /// A closed ring for `depth` requests.
    pub(crate) fn new(depth: u32) -> Arc<Self> {
        Self::with(depth, None, 0)
    }

    /// The same for receives. Each slot can keep a list of `kept_sges` segments, and has a place for a routing header
    /// if the receives are for `datagrams`.
    pub(crate) fn for_receives(pd: &Pd, depth: u32, datagrams: bool, kept_sges: u32) -> Result<Arc<Self>> {
        let headers = datagrams.then(|| pd.alloc_shared((depth as usize + 1) * GRH_LEN, Access::empty()));
        Ok(Self::with(depth, headers.transpose()?, kept_sges))
    }

    fn with(depth: u32, headers: Option<Shared>, kept_sges: u32) -> Arc<Self> {
        Arc::new_cyclic(|ledger| {
            let len = depth as usize + 1;
            let first = NonNull::from(Box::leak(Box::<[Entry]>::new_uninit_slice(len + 3))).cast::<Entry>();
            let markers = [Op::Send, Op::Write, Op::Read].map(|op| State::new(class::MARKER, op, false));
            for (at, state) in std::iter::repeat_n(State::FREE, len).chain(markers).enumerate() {
                let payload = Payload { bufs: ManuallyDrop::default(), token: 0, binding: None };
                // SAFETY: both indices are within the allocation, which is not initialised yet.
                unsafe {
                    first.add(at).write(Entry {
                        state: AtomicU64::new(state.0),
                        uses: AtomicU32::new(Uses::NONE.0),
                        address: AtomicU32::new(Uses::NONE.0),
                        run: AtomicU32::new(0),
                        count: AtomicU32::new(0),
                        payload: UnsafeCell::new(payload),
                        next: Cell::new(Slot(first.add((at + 1) % len))),
                        ledger: ledger.as_ptr(),
                    });
                }
            }
            Self {
                open_key: AtomicUsize::new(0),
                head: AtomicPtr::new(first.as_ptr()),
                batching: AtomicBool::new(false),
                entries: NonNull::slice_from_raw_parts(first, len + 3),
                len,
                unreported: AtomicU32::new(0),
                withdrawing: Mutex::new(()),
                headers,
                kept_lists: (0..len * kept_sges as usize).map(|_| Default::default()).collect(),
                cause: Cause::Unknown.to_bits().into(),
                owner: OnceLock::new(),
                has_poster: false.into(),
            }
        })
    }

    pub(crate) fn depth(&self) -> u32 {
        (self.len - 1) as u32
    }

    pub(crate) fn set_owner(&self, owner: Weak<dyn Owner>) {
        self.owner.get_or_init(|| owner);
    }

    /// Admits requests in the protection domain with this key. Zero admits none.
    pub(crate) fn admit(&self, key: usize) {
        self.open_key.store(if self.depth() == 0 { 0 } else { key }, Release);
    }

    /// Admits no more requests, and has those that are flushed name `cause`.
    ///
    /// The caller makes a system call before the poller hears of it, which stands in for the poster's fence.
    pub(crate) fn close(&self, cause: Cause) {
        self.cause.store(cause.to_bits(), Relaxed);
        self.admit(0);
    }

    pub(crate) fn cause(&self) -> Cause {
        Cause::from_bits(self.cause.load(Relaxed))
    }

    /// How many requests are in flight, each of which may yet have an entry in the completion queue.
    pub(crate) fn in_flight(&self) -> u32 {
        let requests = |slot: Slot| match slot.state() {
            state if state.is_free() => 0,
            state if matches!(state.class(), class::UNSIGNALLED | class::AFTER_RUN) => slot.counts().1,
            _ => 1,
        };
        self.slots().map(requests).sum()
    }

    /// Empties every slot. The queue has been destroyed or reset, or it would still share the ledger.
    pub(crate) fn take_all(&mut self) -> Vec<Bufs> {
        // SAFETY: nobody else can reach the slots, and the device has stopped.
        self.slots().filter(|slot| !slot.state().is_free()).map(|slot| unsafe { slot.claim() }.empty().0).collect()
    }

    pub(super) fn owner(&self) -> Option<Arc<dyn Owner>> {
        self.owner.get()?.upgrade()
    }

    /// Makes the caller the ledger's one poster.
    pub(super) fn appoint_poster(&self) {
        assert!(!self.has_poster.swap(true, Relaxed), "a ledger has one poster");
    }

    fn slot(&self, at: usize) -> Slot {
        assert!(at < self.entries.len());
        Slot(self.entries.cast().map_addr(|first| first.saturating_add(at * size_of::<Entry>())))
    }

    fn index_of(&self, slot: Slot) -> usize {
        (slot.0.addr().get() - self.entries.addr().get()) / size_of::<Entry>()
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.slots_in(0..self.len)
    }

    #[inline(always)]
    fn slots_in(&self, range: Range<usize>) -> impl DoubleEndedIterator<Item = Slot> {
        // SAFETY: the entries are initialised, and are only ever shared.
        let entries = unsafe { self.entries.as_ref() };
        entries[range].iter().map(|entry| Slot(entry.into()))
    }

    /// The `wr_id` of an unsignalled SEND, WRITE or READ.
    pub(super) fn marker(&self, op: Op) -> u64 {
        self.slot(self.len + op as usize).id()
    }

    /// Keeps the status of the first unsignalled request that failed.
    pub(super) fn note_unreported(&self, status: u32) {
        if self.unreported.load(Relaxed) == 0 {
            self.unreported.store(status, Relaxed);
        }
    }

    #[inline]
    pub(super) fn take_unreported(&self) -> Option<u32> {
        let status = Some(self.unreported.load(Relaxed)).filter(|&status| status != 0);
        status.inspect(|_| self.unreported.store(0, Relaxed))
    }

    /// Read this after the next slot's state, so that a slot which was reclaimed is never filled again.
    #[inline(always)]
    pub(super) fn open_key(&self) -> usize {
        self.open_key.load(Relaxed)
    }

    /// [`open_key`](Self::open_key), after a store that whoever [closes](Self::close) the queue must see if this is
    /// not zero.
    #[inline(always)]
    pub(super) fn open_key_after_store(&self) -> usize {
        compiler_fence(SeqCst);
        self.open_key()
    }

    /// While this is set, nothing is reclaimed.
    #[inline(always)]
    pub(super) fn set_batching(&self, batching: bool) {
        self.batching.store(batching, Release);
    }

    /// Where the poster stands.
    #[inline(always)]
    pub(super) fn head(&self) -> Slot {
        // SAFETY: `head` always points to a slot.
        Slot(unsafe { NonNull::new_unchecked(self.head.load(Relaxed)) })
    }

    /// Hands the slots before `head` to the poller. The poster has filled them, and the provider has returned.
    #[inline(always)]
    pub(super) fn commit(&self, head: Slot) {
        self.head.store(head.0.as_ptr(), Release);
    }

    /// Whether a request in flight may use this attachment.
    pub(super) fn uses(&self, attachment: Uses) -> bool {
        let uses = |slot: Slot| Uses(slot.entry().uses.load(Acquire));
        let address = |slot: Slot| Uses(slot.entry().address.load(Acquire));
        self.slots().any(|slot| {
            let state = slot.state();
            !state.is_free()
                && ((state.is_attached() && [attachment, Uses::ANY].contains(&uses(slot)))
                    || address(slot) == attachment)
        })
    }

    /// The busy slots that the poller owns, oldest first, or nothing during a batch. Only the poller may call this, and
    /// the poster can be anywhere.
    pub(super) fn outstanding(&self) -> Option<Vec<Slot>> {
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
        let head = self.index_of(Slot(NonNull::new(head)?));
        let others = (head + 1..self.len).chain(0..head);
        Some(others.filter(|&at| was_busy[at]).map(|at| self.slot(at)).collect())
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        drop(self.take_all());
        // SAFETY: the entries came from a box, and all were initialised.
        drop(unsafe { Box::from_raw(self.entries.as_ptr()) });
    }
}

/// Points to a slot. Whoever holds one keeps its ledger alive, or knows from a completion entry that something else
/// does: a ledger ends only once no entry can name it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slot(NonNull<Entry>);

// SAFETY: as for `Ledger`.
unsafe impl Send for Slot {}
// SAFETY: as for `Ledger`.
unsafe impl Sync for Slot {}

impl Slot {
    /// # Safety
    /// `id` came from [`id`](Self::id), and the ledger is alive as long as the result is used.
    #[inline(always)]
    pub(super) unsafe fn from_id(id: u64) -> Self {
        // SAFETY: a slot's address is not zero.
        Self(unsafe { NonNull::new_unchecked(std::ptr::with_exposed_provenance_mut(id as usize)) })
    }

    #[inline(always)]
    pub(super) fn id(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    #[inline(always)]
    fn entry(&self) -> &Entry {
        // SAFETY: the type's invariant.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    pub(super) fn ledger(&self) -> &Ledger {
        // SAFETY: the type's invariant.
        unsafe { &*self.entry().ledger }
    }

    #[inline(always)]
    pub(super) fn next(self) -> Self {
        self.entry().next.get()
    }

    /// Moves the nearest free slot of the ring to just after this one, and returns whether there was one. The busy
    /// slots keep their order, so the search passes only the requests that have been overtaken.
    ///
    /// # Safety
    /// The caller is the poster, and stands on this slot. The ring holds no unsignalled request, whose place counts.
    pub(super) unsafe fn bring_free_slot(self) -> bool {
        let mut before = self;
        while before.next() != self && !before.next().state().is_free() {
            before = before.next();
        }
        let found = before.next();
        if found != self && before != self {
            before.entry().next.set(found.next());
            found.entry().next.set(self.entry().next.replace(found));
        }
        found != self
    }

    #[inline(always)]
    pub(super) fn state(self) -> State {
        State(self.entry().state.load(Acquire))
    }

    /// The entry's `run` and `count`.
    #[inline(always)]
    pub(super) fn counts(self) -> (u32, u32) {
        (self.entry().run.load(Relaxed), self.count())
    }

    #[inline(always)]
    fn count(self) -> u32 {
        self.entry().count.load(Relaxed)
    }

    #[inline(always)]
    pub(super) fn set_counts(self, run: u32, count: u32) {
        self.entry().run.store(run, Relaxed);
        self.entry().count.store(count, Relaxed);
    }

    #[inline(always)]
    pub(super) fn set_address(self, address: Uses) {
        self.entry().address.store(address.0, Release);
    }

    /// The region that routing headers land in, and this slot's offset there.
    #[inline(always)]
    pub(super) fn routing_header(&self) -> Option<(&Shared, usize)> {
        let ledger = self.ledger();
        ledger.headers.as_ref().map(|headers| (headers, ledger.index_of(*self) * GRH_LEN))
    }

    fn kept_list(&self) -> &[[std::sync::atomic::AtomicU64; 2]] {
        let ledger = self.ledger();
        let room = ledger.kept_lists.len() / ledger.len;
        &ledger.kept_lists[ledger.index_of(*self) * room..][..room]
    }

    /// Keeps a copy of a shared receive's segments, before the device has it, so that it can be posted again.
    #[inline]
    pub(super) fn keep_list(self, sges: &[ibv_sge]) {
        for ([addr, rest], sge) in self.kept_list().iter().zip(sges) {
            addr.store(sge.addr, Relaxed);
            rest.store(u64::from(sge.lkey) << 32 | u64::from(sge.length), Relaxed);
        }
        self.entry().count.store(sges.len() as u32, Release);
    }

    /// The request whose list was [kept](Self::keep_list), if this is a shared receive.
    pub(super) fn unclaimed(self) -> Option<Unclaimed> {
        let list = Some(self.kept_list()).filter(|list| !list.is_empty())?;
        let words = list.iter().take(self.entry().count.load(Acquire) as usize);
        let words = words.map(|[addr, rest]| (addr.load(Relaxed), rest.load(Relaxed)));
        let sges = words.map(|(addr, rest)| ibv_sge { addr, length: rest as u32, lkey: (rest >> 32) as u32 });
        Some(Unclaimed { id: self.id(), sges: sges.collect() })
    }

    /// Puts `bufs` in the slot, which stays free until it is [published](Owned::publish).
    ///
    /// # Safety
    /// The caller is the poster, and the slot is free. In a ring, it is published only if the next slot is free too.
    #[inline(always)]
    pub(super) unsafe fn fill(self, bufs: Bufs) -> Owned {
        let mut owned = Owned(self);
        owned.payload(|payload| payload.bufs = ManuallyDrop::new(bufs));
        owned
    }

    /// # Safety
    /// The slot is busy and is the caller's, and the device will not use the memory of its requests again.
    #[inline(always)]
    pub(super) unsafe fn claim(self) -> Owned {
        Owned(self)
    }

    /// Notes that the slot's signalled request never reached the device, so that no completion is waited for. The
    /// poster has published it in a batch that has not ended.
    pub(super) fn mark_unsignalled(self) {
        let state = self.state();
        if state.class() != class::AFTER_RUN {
            self.set_counts(0, 1);
        }
        self.entry().state.store(State::new(class::UNSIGNALLED, state.op(), state.is_attached()).0, Release);
    }
}

/// A slot that has buffers in it, and that no other thread or device may touch.
pub(super) struct Owned(Slot);

impl Owned {
    #[inline(always)]
    pub(super) fn slot(&self) -> Slot {
        self.0
    }

    #[inline(always)]
    pub(super) fn payload<R>(&mut self, access: impl FnOnce(&mut Payload) -> R) -> R {
        // SAFETY: the type's invariant.
        self.0.entry().payload.with_mut(|payload| access(unsafe { &mut *payload }))
    }

    /// Where the buffers are, for a batch to add to them until the slot is published.
    #[inline(always)]
    pub(super) fn bufs_ptr(&mut self) -> *mut Bufs {
        self.0.entry().payload.with_mut(|payload| payload.wrapping_byte_add(offset_of!(Payload, bufs)).cast())
    }

    /// Makes the slot busy.
    #[inline(always)]
    pub(super) fn publish(mut self, class: u8, op: Op, uses: Uses, token: u64) {
        self.payload(|payload| payload.token = token);
        if uses != Uses::NONE {
            self.0.entry().uses.store(uses.0, Release);
        }
        self.0.entry().state.store(State::new(class, op, uses != Uses::NONE).0, Release);
    }

    /// The operation. Unlike an atomic load, this costs nothing when the result is not used.
    #[inline(always)]
    pub(super) fn op(&self) -> Op {
        #[cfg(all(test, loom))]
        return self.0.state().op();
        // SAFETY: only the slot's owner writes its state.
        #[cfg(not(all(test, loom)))]
        State(unsafe { self.0.entry().state.as_ptr().read() }).op()
    }

    /// Takes the buffers and the token, and frees the slot. The ledger may end as soon as this returns.
    #[inline(always)]
    pub(super) fn empty(mut self) -> (Bufs, u64) {
        // SAFETY: the buffers are not read again before the slot is filled anew.
        let taken = self.payload(|payload| (unsafe { ManuallyDrop::take(&mut payload.bufs) }, payload.token));
        self.0.entry().state.store(State::FREE.0, Release);
        taken
    }

    /// [`empty`](Self::empty), for the poster, whose request the provider has refused.
    pub(super) fn withdraw(mut self) -> Bufs {
        let slot = self.0;
        let _no_reclaiming = slot.ledger().withdrawing.lock().unwrap_or_else(PoisonError::into_inner);
        self.payload(|payload| payload.binding = None);
        self.empty().0
    }

    /// How many requests this `AFTER_RUN` slot stands for, if it holds them all and none has failed.
    #[inline(always)]
    pub(super) fn whole_run(&self) -> Option<u32> {
        let entry = self.0.entry();
        (entry.run.load(Relaxed) | self.0.ledger().unreported.load(Relaxed) == 0).then(|| entry.count.load(Relaxed))
    }

    /// Moves the buffers of the unsignalled slots before this one into it, and frees those. Returns how many requests
    /// it then stands for. The poller calls it for a slot of a send queue.
    #[inline]
    pub(super) fn absorb_run(&mut self, state: State) -> u32 {
        let slot = self.0;
        let (run, mut count) = match state.class() {
            class::AFTER_RUN | class::WINDOW => slot.counts(),
            class::UNSIGNALLED => (0, slot.counts().1),
            _ => return 1,
        };
        let ledger = slot.ledger();
        let (at, run) = (ledger.index_of(slot), run as usize);
        // Backwards, so that the oldest keeps the poster away until the end. The run may wrap round the ring's end.
        for part in [at.saturating_sub(run)..at, ledger.len - run.saturating_sub(at)..ledger.len] {
            for earlier in ledger.slots_in(part).rev() {
                if earlier.state().class() != class::UNSIGNALLED {
                    rarely();
                    continue;
                }
                count += earlier.count();
                // The queue is ordered, so the device has finished with what came before this slot.
                let bufs = Owned(earlier).empty().0;
                if !bufs.is_empty() {
                    self.payload(|payload| payload.bufs.put(bufs));
                }
            }
        }
        count
    }
}
