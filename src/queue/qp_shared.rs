//! The part of a queue pair that its halves share: its life from creation through failure to destruction.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::admit::Rules;
use super::attach::Attachments;
use super::budget::Reservation;
use super::completion::Op;
use super::cq_shared::{CqShared, Fate, Notice};
use super::ledger::Ledger;
use super::loan::Lease;
use super::recv::PostRecv;
use super::send::PostSend;
use super::settings::Settings;
use crate::device::Watcher;
use crate::error::error;
use crate::ffi::{Object, check, lock};
use crate::memory::GRH_LEN;
use crate::{Access, Context, DeviceEventKind, Error, Gid, Pd, Result, sys};

/// Indexes what a queue pair has two of.
pub(super) const SEND: usize = 0;
pub(super) const RECV: usize = 1;

pub(crate) struct QpShared {
    raw: Object<sys::ibv_qp>,
    wr_api: bool,
    pub(crate) number: u32,
    /// The `IBV_QPT_*` value.
    pub(crate) kind: u32,
    pub(crate) settings: Settings,
    pub(super) chosen_gid: super::endpoint::ChosenGid,
    /// Where [`psn`](Self::psn) starts.
    psn_seed: u32,
    can_read: AtomicBool,
    pub(super) attachments: Arc<Attachments>,
    pub(super) state: Mutex<State>,
    pub(super) parents: Parents,
}

/// What must outlive the C object.
#[derive(Clone)]
pub(super) struct Parents {
    pub(super) cqs: [Arc<CqShared>; 2],
    /// The shared receive queue, and its place in the completion queue.
    pub(super) srq: Option<Arc<dyn Any + Send + Sync>>,
    pub(super) pd: Pd,
}

/// The ledgers of a queue pair, and their entries in its completion queues.
pub(super) type Books = ([Arc<Ledger>; 2], [Reservation; 2]);

pub(super) struct State {
    /// Counts resets, after which the queue pair is as good as another one.
    epoch: u64,
    failure: Option<Error>,
    /// It is connected, or an identifier is connecting it.
    claimed: bool,
    pub(super) ledgers: [Arc<Ledger>; 2],
    reservations: [Reservation; 2],
    pub(super) groups: Vec<(Gid, u16)>,
    /// The windows of type 2 that may be bound to it.
    pub(super) leases: Vec<Weak<Lease>>,
}

/// Names a queue pair until it is reset, without keeping it alive.
#[derive(Clone)]
pub(crate) struct Link {
    qp: Weak<QpShared>,
    epoch: u64,
}

impl Link {
    pub(crate) fn upgrade(&self) -> Option<Arc<QpShared>> {
        self.qp.upgrade().filter(|qp| lock(&qp.state).epoch == self.epoch)
    }

    pub(crate) fn fail(&self, cause: impl FnOnce() -> Error) {
        if let Some(qp) = self.qp.upgrade() {
            let mut state = lock(&qp.state);
            if state.epoch == self.epoch {
                qp.fail_locked(&mut state, cause);
            }
        }
    }
}

/// Closed ledgers of these depths.
pub(super) fn ledgers(pd: &Pd, kind: u32, depths: [u32; 2]) -> Result<[Arc<Ledger>; 2]> {
    let datagrams = kind == sys::IBV_QPT_UD && depths[RECV] > 0;
    Ok([Ledger::new(depths[SEND], None), receive_ledger(pd, depths[RECV], datagrams)?])
}

pub(super) fn receive_ledger(pd: &Pd, depth: u32, datagrams: bool) -> Result<Arc<Ledger>> {
    let headers = datagrams.then(|| pd.alloc_shared((depth as usize + 1) * GRH_LEN, Access::empty()));
    Ok(Ledger::new(depth, headers.transpose()?))
}

impl QpShared {
    /// # Safety
    /// `raw` is a live queue pair of `parents` with no request outstanding, created with at least `settings`, and with
    /// every `ibv_wr_*` operation of its transport if `wr_api`.
    pub(super) unsafe fn new(
        (raw, wr_api): (Object<sys::ibv_qp>, bool),
        parents: Parents,
        settings: Settings,
        (ledgers, reservations): Books,
    ) -> Arc<Self> {
        // SAFETY: the caller's promise.
        let (number, kind) = unsafe { ((*raw.get()).qp_num, (*raw.get()).qp_type) };
        let state = State {
            epoch: 0,
            failure: None,
            claimed: false,
            ledgers,
            reservations,
            groups: Vec::new(),
            leases: Vec::new(),
        };
        let shared = Arc::new(Self {
            raw,
            wr_api,
            number,
            kind,
            settings,
            chosen_gid: Default::default(),
            psn_seed: RandomState::new().hash_one(number) as u32,
            can_read: AtomicBool::new(false),
            attachments: Attachments::new(),
            state: Mutex::new(state),
            parents,
        });
        shared.context().hub().watch(shared.raw().addr(), Arc::<Self>::downgrade(&shared));
        shared.adopt_ledgers();
        shared
    }

    fn adopt_ledgers(self: &Arc<Self>) {
        let (link, ledgers) = (self.link(), lock(&self.state).ledgers.clone());
        for ledger in &ledgers {
            ledger.owner.get_or_init(|| link.clone());
        }
        self.attachments.set_ledgers(ledgers.into());
    }

    pub(crate) fn link(self: &Arc<Self>) -> Link {
        Link { qp: Arc::downgrade(self), epoch: lock(&self.state).epoch }
    }

    /// The first packet sequence number, when connecting by hand. Each reset moves it far, so that late packets of one
    /// connection do not fit the next.
    pub(super) fn psn(&self) -> u32 {
        /// The 24 bits' range, divided by the golden ratio.
        const STRIDE: u32 = 0x9e_3779;
        self.psn_seed.wrapping_add((lock(&self.state).epoch as u32).wrapping_mul(STRIDE)) & 0xff_ffff
    }

    pub(crate) fn is_unconnected(&self) -> bool {
        let state = lock(&self.state);
        !state.claimed && state.failure.is_none()
    }

    /// Notes that an identifier is connecting it.
    pub(crate) fn claim(self: &Arc<Self>) -> Link {
        lock(&self.state).claimed = true;
        self.link()
    }

    pub(crate) fn context(&self) -> &Context {
        self.parents.pd.context()
    }

    pub(crate) fn has_srq(&self) -> bool {
        // SAFETY: the queue pair is alive, and the field never changes.
        !unsafe { (*self.raw()).srq }.is_null()
    }

    #[inline]
    pub(super) fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.get()
    }

    pub(super) fn raw_ex(&self) -> *mut sys::ibv_qp_ex {
        // SAFETY: the queue pair is alive.
        if self.wr_api { unsafe { sys::ibv_qp_to_qp_ex(self.raw()) } } else { null_mut() }
    }

    /// The provider's function, which the header's `ibv_post_send` looks up on every call.
    pub(super) fn post_send(&self) -> PostSend {
        // SAFETY: the table is filled when the context is opened.
        unsafe { (*self.context().as_raw()).ops.post_send }.unwrap_or(sys::ibv_post_send)
    }

    pub(super) fn post_recv(&self) -> PostRecv {
        // SAFETY: as in `post_send`.
        unsafe { (*self.context().as_raw()).ops.post_recv }.unwrap_or(sys::ibv_post_recv)
    }

    pub(super) fn send_rules(&self) -> Rules {
        let (limits, Settings { max_send_sge, max_inline, mtu, .. }) = (self.context().capabilities(), self.settings);
        Rules {
            max_read_sge: max_send_sge.min(limits.max_sge_rd),
            max_inline: max_inline.unwrap_or(0),
            max_len: if self.kind == sys::IBV_QPT_UD { mtu.bytes() as u32 } else { limits.max_message },
            host_only: self.kind == sys::IBV_QPT_RAW_PACKET,
            ..Rules::for_receives(&self.parents.pd, &self.attachments, max_send_sge)
        }
    }

    pub(super) fn recv_rules(&self) -> Rules {
        let rules = Rules::for_receives(&self.parents.pd, &self.attachments, self.settings.max_recv_sge);
        Rules { host_only: rules.host_only && matches!(self.kind, sys::IBV_QPT_RC | sys::IBV_QPT_UC), ..rules }
    }

    #[inline]
    pub(super) fn can_read(&self) -> bool {
        self.can_read.load(Ordering::Relaxed)
    }

    /// For a request that was posted as the queue pair failed. Neither siw nor, for a receive, rxe flushes it, and only
    /// a notice brings back an unsignalled one.
    #[cold]
    #[inline(never)]
    pub(super) fn flush_again(&self) {
        // A batch finds the gate closed before the connection too.
        if let state @ State { failure: Some(_), .. } = &*lock(&self.state) {
            self.flush(state);
        }
    }

    /// The provider failed a post without saying that it had not taken the request.
    #[cold]
    #[inline(never)]
    pub(super) fn post_failed(&self, code: i32, call: &str) {
        let errno = check(code).err().unwrap_or(0);
        self.fail(|| self.context().failed(errno, call, "post a request"));
        self.flush_again();
    }

    pub(crate) fn fail(&self, cause: impl FnOnce() -> Error) {
        self.fail_locked(&mut lock(&self.state), cause);
    }

    fn fail_locked(&self, state: &mut State, cause: impl FnOnce() -> Error) {
        if state.failure.is_none() {
            state.failure = Some(cause());
            state.ledgers.iter().for_each(|ledger| ledger.set_gate(0));
            self.flush(state);
        }
    }

    fn flush(&self, state: &State) {
        let fate: fn(Arc<Ledger>) -> Fate = match self.set_state(sys::IBV_QPS_ERR) {
            Ok(()) if !self.context().quirks().stops_without_flushing => Fate::Flushing,
            Ok(()) | Err(libc::EIO) => Fate::Stopped,
            // The device may go on; the buffers come back when the queue pair is destroyed.
            Err(_) => return,
        };
        for (ledger, cq) in state.ledgers.iter().zip(&self.parents.cqs).filter(|(ledger, _)| ledger.depth() > 0) {
            cq.notify(Notice { fate: fate(ledger.clone()), qp_num: self.number, _keep: None });
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        lock(&self.state).failure.clone()
    }

    /// Why a queue of this `depth` admits no request.
    #[cold]
    pub(super) fn closed(&self, op: Op, depth: u32) -> Error {
        match (op, self.failure()) {
            (Op::Recv, _) if self.has_srq() => {
                error!(InvalidInput, "cannot post a receive: this queue pair takes them from its Srq; post it there")
            }
            _ if depth == 0 => error!(InvalidInput, "cannot post {op}: that queue was created with a depth of 0"),
            (_, Some(cause)) => error!(QpFailed, "cannot post {op}: queue pair {} has failed: {cause}", self.number),
            (_, None) => error!(
                NotConnected,
                "cannot post {op}: queue pair {} is not connected yet (connect it with QpControl::connect or a CmId, \
                 and with events wait for Established)",
                self.number
            ),
        }
    }

    fn set_state(&self, qp_state: u32) -> Result<(), i32> {
        self.modify_raw(&sys::ibv_qp_attr { qp_state, ..Default::default() }, sys::IBV_QP_STATE)
    }

    fn modify_raw(&self, attr: &sys::ibv_qp_attr, mask: u32) -> Result<(), i32> {
        if self.raw.is_inherited() {
            return Err(libc::EPERM);
        }
        // SAFETY: the queue pair is alive.
        check(unsafe { sys::ibv_modify_qp(self.raw(), &mut { *attr }, mask as i32) })
    }

    /// Modifies a queue pair that has not failed, to any state but RESET and ERR. `explain` words a refusal.
    pub(crate) fn modify(&self, attr: &sys::ibv_qp_attr, mask: u32, explain: impl FnOnce(i32) -> Error) -> Result<()> {
        let state = lock(&self.state);
        if let Some(cause) = &state.failure {
            return Err(error!(QpFailed, "cannot change queue pair {}, which has failed: {cause}", self.number));
        }
        self.modify_raw(attr, mask).map_err(explain)?;
        state.ledgers[RECV].set_gate(self.parents.pd.key());
        Ok(())
    }

    pub(crate) fn query(&self) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr)> {
        query(self.context(), self.raw())
    }

    /// Admits sends from now on. The queue pair is ready to send.
    pub(crate) fn open(&self) -> Result<()> {
        let (attr, _) = self.query()?;
        // iWARP drivers do not all report their state.
        self.resume(&sys::ibv_qp_attr { qp_state: sys::IBV_QPS_RTS, ..attr });
        Ok(())
    }

    /// Admits what a queue pair with these attributes takes.
    pub(super) fn resume(&self, attr: &sys::ibv_qp_attr) {
        let mut state = lock(&self.state);
        let admitting: &[usize] = match attr.qp_state {
            _ if state.failure.is_some() => &[],
            sys::IBV_QPS_RESET => &[],
            sys::IBV_QPS_INIT | sys::IBV_QPS_RTR => &[RECV],
            sys::IBV_QPS_RTS | sys::IBV_QPS_SQD => &[SEND, RECV],
            _ => return self.fail_locked(&mut state, || error!(QpFailed, "it was in the error state")),
        };
        state.claimed |= admitting.contains(&SEND);
        self.can_read.store(attr.max_rd_atomic > 0, Ordering::Relaxed);
        admitting.iter().for_each(|&side| state.ledgers[side].set_gate(self.parents.pd.key()));
    }

    /// Closes the windows that are bound to the queue pair: some devices cannot destroy or reset it before.
    ///
    /// Dropping the result can run the program's code.
    fn revoke_leases(&self) -> Vec<Arc<Lease>> {
        let leases: Vec<_> = std::mem::take(&mut lock(&self.state).leases).iter().filter_map(Weak::upgrade).collect();
        if !leases.is_empty() {
            // A binding that is still queued must not run once its window's key is free for another.
            self.fail(|| error!(QpFailed, "it was dropped"));
            leases.iter().for_each(|lease| lease.revoke());
        }
        leases
    }

    /// Takes the queue pair to RESET, and gives it new ledgers. Nobody may be posting.
    pub(super) fn reset(self: &Arc<Self>) -> Result<()> {
        self.fail(|| error!(QpFailed, "it is being reset"));
        drop(self.revoke_leases());
        let mut state = lock(&self.state);
        let fresh = ledgers(&self.parents.pd, self.kind, state.ledgers.each_ref().map(|ledger| ledger.depth()))?;
        let reserve = |side: usize| {
            let action = format_args!("reset a queue pair before its flushed requests have been polled");
            self.parents.cqs[side].budget.reserve(state.ledgers[side].busy(), action)
        };
        let reservations = [reserve(SEND)?, reserve(RECV)?];
        for _ in 0..if self.context().quirks().may_undo_reset { 2 } else { 1 } {
            self.set_state(sys::IBV_QPS_RESET)
                .map_err(|errno| self.context().failed(errno, "ibv_modify_qp", "reset a queue pair"))?;
        }
        let old = std::mem::replace(&mut state.ledgers, fresh);
        (state.epoch, state.failure, state.claimed) = (state.epoch + 1, None, false);
        drop(state);
        self.hand_over(old, reservations, true);
        self.adopt_ledgers();
        Ok(())
    }

    /// Leaves ledgers that the device has let go of to the pollers, since completions may still name their slots.
    fn hand_over(&self, ledgers: [Arc<Ledger>; 2], reservations: [Reservation; 2], failed: bool) {
        for ((ledger, reservation), cq) in ledgers.into_iter().zip(reservations).zip(&self.parents.cqs) {
            // Without a failure every completion retires its slot, so none is left if all are free.
            if ledger.depth() > 0 && (failed || ledger.busy() > 0) {
                cq.notify(Notice {
                    fate: Fate::Stopped(ledger),
                    qp_num: self.number,
                    _keep: Some(Box::new(reservation)),
                });
            }
        }
    }
}

/// The queue pair's attributes; those that its state or transport lacks mean nothing.
pub(super) fn query(context: &Context, raw: *mut sys::ibv_qp) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr)> {
    const EVERYTHING: u32 = (sys::IBV_QP_DEST_QPN << 1) - 1;
    let (mut attr, mut init) = (sys::ibv_qp_attr::default(), Default::default());
    // SAFETY: callers pass a live queue pair, and both results are writable.
    check(unsafe { sys::ibv_query_qp(raw, &mut attr, EVERYTHING as i32, &mut init) })
        .map_err(|errno| context.failed(errno, "ibv_query_qp", "query a queue pair"))?;
    if context.quirks().swapped_read_depths {
        std::mem::swap(&mut attr.max_rd_atomic, &mut attr.max_dest_rd_atomic);
    }
    Ok((attr, init))
}

impl Watcher for QpShared {
    fn failed(&self, event: DeviceEventKind) {
        self.fail(|| match event {
            DeviceEventKind::DEVICE_FATAL => error!(DeviceFailed, "{} has failed", self.context().name()),
            _ => error!(QpFailed, "{} reported: {event}", self.context().name()),
        });
    }
}

impl Drop for QpShared {
    fn drop(&mut self) {
        if self.raw.is_inherited() {
            return;
        }
        self.context().hub().unwatch(self.raw().addr());
        // Kept to the end, so that a panic in a `Memory`'s drop cannot skip the destruction.
        let _leases = self.revoke_leases();
        let mut state = lock(&self.state);
        for (gid, lid) in state.groups.drain(..) {
            // SAFETY: the queue pair is alive. If this fails so does the destruction, which is handled.
            unsafe { sys::ibv_detach_mcast(self.raw(), &gid.to_c(), lid) };
        }
        let ledgers = state.ledgers.clone();
        // SAFETY: both halves and every other user hold this, so none is left.
        if !self.raw.destroy(|raw| unsafe { sys::ibv_destroy_qp(raw) }) {
            let reservations = state.reservations.each_mut().map(|all| all.split_off(u32::MAX));
            return std::mem::forget((ledgers, reservations, self.attachments.clone(), self.parents.clone()));
        }
        let reservations = [SEND, RECV].map(|side| state.reservations[side].split_off(ledgers[side].busy()));
        self.hand_over(ledgers, reservations, state.failure.is_some());
        if let Some(srq) = self.parents.srq.clone() {
            self.parents.cqs[RECV].notify(Notice { fate: Fate::Left, qp_num: self.number, _keep: Some(Box::new(srq)) });
        }
        drop(state);
        self.attachments.set_ledgers(Vec::new());
    }
}
