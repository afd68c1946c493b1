//! The part of a queue pair that its halves share: the C object, its state, and which of its queues are open.

use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::attr::QpState;
use super::failure::Failure;
use super::loan::Lease;
use super::recv::PostRecv;
use super::send::PostSend;
use super::settings::Settings;
use super::srq::shared::Seat;
use super::transition::attributes_of;
use crate::completion::cause::Cause;
use crate::cq::budget::Reservation;
use crate::cq::shared::CqShared;
use crate::device::{Context, Gid};
use crate::error::{Error, ErrorKind, Result, error};
use crate::ledger::ring::{Ledger, Owner};
use crate::memory::{Access, GRH_LEN, Pd};
use crate::request::admit::Rules;
use crate::request::attach::Attachments;
use crate::sys;
use crate::util::{InChild, Object, check, lock};

/// Indexes what a queue pair has two of.
pub(crate) const SEND: usize = 0;
pub(crate) const RECV: usize = 1;

/// A C queue pair, and what has to be known of its creation.
pub(crate) struct Created {
    pub(crate) raw: Object<sys::ibv_qp>,
    /// It has every `ibv_wr_*` operation of its transport.
    pub(crate) wr_api: bool,
    /// For each queue: the provider copies what arrives with the processor. See `scatter_to_cqe.rs`.
    pub(crate) scatters: [bool; 2],
    pub(crate) destroy: DestroyQp,
}

pub(crate) type DestroyQp = unsafe extern "C" fn(*mut sys::ibv_qp) -> i32;

impl Created {
    /// One without `ibv_wr_*` or scatter-to-CQE.
    pub(crate) fn plain(raw: Object<sys::ibv_qp>) -> Self {
        Self { raw, wr_api: false, scatters: [false; 2], destroy: sys::ibv_destroy_qp }
    }
}

pub(crate) struct QpShared {
    pub(crate) raw: Object<sys::ibv_qp>,
    wr_api: bool,
    scatters: [bool; 2],
    pub(crate) destroy: DestroyQp,
    pub(crate) number: u32,
    /// The `IBV_QPT_*` value.
    pub(crate) kind: u32,
    pub(crate) settings: Settings,
    pub(crate) chosen_gid: super::endpoint::ChosenGid,
    /// Where [`psn`](Self::psn) starts.
    psn_seed: u32,
    can_read: AtomicBool,
    pub(crate) attachments: Arc<Attachments>,
    pub(crate) state: Mutex<State>,
    pub(crate) parents: Parents,
}

/// What must outlive the C object.
#[derive(Clone)]
pub(crate) struct Parents {
    pub(crate) cqs: [Arc<CqShared>; 2],
    /// The shared receive queue, and its place in the completion queue.
    pub(crate) srq: Option<Arc<Seat>>,
    pub(crate) pd: Pd,
}

/// The ledgers of a queue pair, and their entries in its completion queues.
pub(crate) type Books = ([Arc<Ledger>; 2], [Reservation; 2]);

pub(crate) struct State {
    /// Counts resets, after which the queue pair is as good as another one.
    pub(crate) epoch: u64,
    pub(crate) failure: Option<Failure>,
    /// It has been ready to receive.
    pub(crate) has_received: bool,
    /// It is connected, or an identifier is connecting it.
    claimed: bool,
    pub(crate) ledgers: [Arc<Ledger>; 2],
    /// Closes their gates in a forked child.
    in_child: Option<InChild>,
    pub(crate) reservations: [Reservation; 2],
    pub(crate) groups: Vec<(Gid, u16)>,
    /// The windows that were lent through it, and may be open.
    pub(crate) leases: Vec<Weak<Lease>>,
}

impl State {
    /// Whether the queue pair has failed, and the device is known to run none of its requests.
    pub(crate) fn is_stopped(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.stopped)
    }

    /// The queue pair has been reset.
    pub(crate) fn begin_anew(&mut self, ledgers: [Arc<Ledger>; 2]) {
        (self.epoch, self.ledgers, self.failure) = (self.epoch + 1, ledgers, None);
        (self.claimed, self.has_received) = (false, false);
    }
}

/// Names a queue pair until it is reset, without keeping it alive.
#[derive(Clone)]
pub(crate) struct WeakQp {
    pub(crate) qp: Weak<QpShared>,
    pub(crate) epoch: u64,
}

impl WeakQp {
    pub(crate) fn upgrade(&self) -> Option<Arc<QpShared>> {
        self.qp.upgrade().filter(|qp| lock(&qp.state).epoch == self.epoch)
    }
}

/// Closed ledgers of these depths.
pub(crate) fn ledgers(pd: &Pd, kind: u32, depths: [u32; 2]) -> Result<[Arc<Ledger>; 2]> {
    let datagrams = kind == sys::IBV_QPT_UD && depths[RECV] > 0;
    Ok([Ledger::new(depths[SEND], None, 0), receive_ledger(pd, depths[RECV], datagrams, 0)?])
}

/// Each slot can keep a list of `kept_sges` segments.
pub(crate) fn receive_ledger(pd: &Pd, depth: u32, datagrams: bool, kept_sges: u32) -> Result<Arc<Ledger>> {
    let headers = datagrams.then(|| pd.alloc_shared((depth as usize + 1) * GRH_LEN, Access::empty()));
    Ok(Ledger::new(depth, headers.transpose()?, kept_sges))
}

impl QpShared {
    /// # Safety
    /// `raw` is a live queue pair of `parents` with no request outstanding, created with at least `settings`.
    pub(crate) unsafe fn new(
        Created { raw, wr_api, scatters, destroy }: Created,
        parents: Parents,
        settings: Settings,
        (ledgers, reservations): Books,
    ) -> Arc<Self> {
        // SAFETY: the caller's promise.
        let (number, kind) = unsafe { ((*raw.get()).qp_num, (*raw.get()).qp_type) };
        let state = State {
            epoch: 0,
            failure: None,
            has_received: false,
            claimed: false,
            ledgers,
            in_child: None,
            reservations,
            groups: Vec::new(),
            leases: Vec::new(),
        };
        let shared = Arc::new(Self {
            raw,
            wr_api,
            scatters,
            destroy,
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

    pub(crate) fn adopt_ledgers(self: &Arc<Self>) {
        let (link, ledgers) = (self.link(), lock(&self.state).ledgers.clone());
        for ledger in &ledgers {
            ledger.owner.get_or_init(|| Owner::Qp(link.clone()));
        }
        if let Some(seat) = &self.parents.srq {
            seat.enrol(self.number, &ledgers[RECV]);
        }
        let gates = ledgers.clone();
        let in_child = InChild::new(move || gates.iter().for_each(|ledger| ledger.set_gate(0)));
        let _earlier = lock(&self.state).in_child.replace(in_child);
        self.can_read.store(self.settings.read_depth > 0, Ordering::Relaxed);
        self.attachments.set_ledgers(ledgers.into());
    }

    pub(crate) fn link(self: &Arc<Self>) -> WeakQp {
        WeakQp { qp: Arc::downgrade(self), epoch: lock(&self.state).epoch }
    }

    /// The first packet sequence number, when connecting by hand. Each reset moves it far, so that late packets of one
    /// connection do not fit the next.
    pub(crate) fn psn(&self) -> u32 {
        /// The 24 bits' range, divided by the golden ratio.
        const STRIDE: u32 = 0x9e_3779;
        self.psn_seed.wrapping_add((lock(&self.state).epoch as u32).wrapping_mul(STRIDE)) & 0xff_ffff
    }

    pub(crate) fn is_unconnected(&self) -> bool {
        let state = lock(&self.state);
        !state.claimed && state.failure.is_none()
    }

    /// Notes that an identifier is connecting it.
    pub(crate) fn claim(self: &Arc<Self>) -> WeakQp {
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
    pub(crate) fn raw(&self) -> *mut sys::ibv_qp {
        self.raw.get()
    }

    pub(crate) fn raw_ex(&self) -> *mut sys::ibv_qp_ex {
        // SAFETY: the queue pair is alive.
        if self.wr_api { unsafe { sys::ibv_qp_to_qp_ex(self.raw()) } } else { null_mut() }
    }

    /// The provider's function, which the header's `ibv_post_send` looks up on every call.
    pub(crate) fn post_send(&self) -> PostSend {
        // SAFETY: the table is filled when the context is opened.
        unsafe { (*self.context().as_raw()).ops.post_send }.unwrap_or(sys::ibv_post_send)
    }

    pub(crate) fn post_recv(&self) -> PostRecv {
        // SAFETY: as in `post_send`.
        unsafe { (*self.context().as_raw()).ops.post_recv }.unwrap_or(sys::ibv_post_recv)
    }

    pub(crate) fn send_rules(&self) -> Rules {
        let (limits, Settings { max_send_sge, max_inline, mtu, .. }) = (self.context().capabilities(), self.settings);
        Rules {
            max_read_sge: max_send_sge.min(limits.max_sge_rd),
            max_inline: max_inline.unwrap_or(0),
            max_len: if self.kind == sys::IBV_QPT_UD { mtu.bytes() as u32 } else { limits.max_message },
            host_sources: self.kind == sys::IBV_QPT_RAW_PACKET,
            ..Rules::for_receives(&self.parents.pd, &self.attachments, max_send_sge, self.scatters[SEND])
        }
    }

    pub(crate) fn recv_rules(&self) -> Rules {
        Rules::for_receives(&self.parents.pd, &self.attachments, self.settings.max_recv_sge, self.scatters[RECV])
    }

    #[inline]
    pub(crate) fn can_read(&self) -> bool {
        self.can_read.load(Ordering::Relaxed)
    }

    pub(crate) fn set_state(&self, qp_state: u32) -> Result<(), i32> {
        self.modify_raw(&sys::ibv_qp_attr { qp_state, ..Default::default() }, sys::IBV_QP_STATE)
    }

    pub(crate) fn modify_raw(&self, attr: &sys::ibv_qp_attr, mask: u32) -> Result<(), i32> {
        if self.raw.is_inherited() {
            return Err(libc::EPERM);
        }
        // SAFETY: the queue pair is alive.
        check(unsafe { sys::ibv_modify_qp(self.raw(), &mut { *attr }, mask as i32) })
    }

    /// Modifies a queue pair that has not failed, to any state but RESET and ERR. `explain` words a refusal.
    pub(crate) fn modify(&self, attr: &sys::ibv_qp_attr, mask: u32, explain: impl FnOnce(i32) -> Error) -> Result<()> {
        self.raw.refuse_forked("change a queue pair")?;
        let mut state = lock(&self.state);
        if let Some(Failure { error, .. }) = &state.failure {
            let message = format!("cannot change queue pair {}, which has failed: {error}", self.number);
            return Err(error.retold(ErrorKind::QpFailed, message));
        }
        self.modify_raw(attr, mask).map_err(explain)?;
        state.has_received |= mask & sys::IBV_QP_STATE != 0 && attr.qp_state != sys::IBV_QPS_INIT;
        if mask & sys::IBV_QP_MAX_QP_RD_ATOMIC != 0 {
            self.can_read.store(attr.max_rd_atomic > 0, Ordering::Relaxed);
        }
        state.ledgers[RECV].set_gate(self.parents.pd.key());
        Ok(())
    }

    pub(crate) fn query(&self) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr)> {
        // libibverbs writes the state into the C object.
        let _alone = lock(&self.state);
        query(self.context(), self.raw(), self.kind)
    }

    /// The state that the queue pair was last given. Not every provider can be asked for it.
    pub(crate) fn last_state(&self) -> Result<QpState> {
        // Other processes can change this kind.
        if self.kind == sys::IBV_QPT_XRC_RECV {
            self.query()?;
        }
        let _alone = lock(&self.state);
        // SAFETY: the queue pair is alive, and the calls that write the field are made under the lock.
        Ok(QpState(unsafe { (*self.raw()).state }))
    }

    /// Admits sends from now on. The queue pair is ready to send.
    pub(crate) fn open(&self) {
        self.resume(sys::IBV_QPS_RTS, None);
    }

    /// As [`open`](Self::open), on the event from rdma_cm that has this `responder_resources`.
    pub(crate) fn establish(&self, read_depth: u8) {
        self.resume(sys::IBV_QPS_RTS, self.context().quirks().announces_read_depth.then_some(read_depth));
    }

    /// Admits what a queue pair in this state takes. Without a `read_depth`, the one that the crate has set holds.
    pub(crate) fn resume(&self, qp_state: u32, read_depth: Option<u8>) {
        let admitting: &[usize] = match qp_state {
            sys::IBV_QPS_RESET => return,
            sys::IBV_QPS_INIT | sys::IBV_QPS_RTR => &[RECV],
            sys::IBV_QPS_RTS | sys::IBV_QPS_SQD => &[SEND, RECV],
            _ => return self.fail(Cause::Unknown, || error!(QpFailed, "it was in the error state")),
        };
        let mut state = lock(&self.state);
        if state.failure.is_some() || self.raw.is_forked() {
            return;
        }
        if admitting.contains(&SEND) {
            (state.claimed, state.has_received) = (true, true);
            read_depth.inspect(|&depth| self.can_read.store(depth > 0, Ordering::Relaxed));
        }
        admitting.iter().for_each(|&side| state.ledgers[side].set_gate(self.parents.pd.key()));
    }
}

/// The attributes of a queue pair of this `kind`; those that its state or transport lacks mean nothing.
pub(crate) fn query(
    context: &Context,
    raw: *mut sys::ibv_qp,
    kind: u32,
) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr)> {
    const EVERYTHING: u32 = (sys::IBV_QP_DEST_QPN << 1) - 1;
    // EFA's driver refuses to be asked for more than the transport has.
    let mask = attributes_of(kind) & EVERYTHING | sys::IBV_QP_STATE | sys::IBV_QP_CAP;
    let (mut attr, mut init) = (sys::ibv_qp_attr::default(), Default::default());
    // SAFETY: callers pass a live queue pair, and both results are writable.
    check(unsafe { sys::ibv_query_qp(raw, &mut attr, mask as i32, &mut init) })
        .map_err(|errno| context.failed(errno, "ibv_query_qp", "query a queue pair"))?;
    if context.quirks().swapped_read_depths {
        std::mem::swap(&mut attr.max_rd_atomic, &mut attr.max_dest_rd_atomic);
    }
    Ok((attr, init))
}
