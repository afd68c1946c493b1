//! The part of a queue pair that its halves share: the C object, its state, and which of its queues are open.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use super::settings::{Settings, attributes_of};
use super::srq::SrqLink;
use crate::completion::Cause;
use crate::datapath::{CqShared, QpHandle, RECV, SEND};
use crate::device::{Context, Gid, GidIdentity};
use crate::error::{Error, ErrorKind, Result, error};
use crate::ledger::{Attachments, Binding, Ledger, Reservation};
use crate::memory::Pd;
use crate::request::Limits;
use crate::sys;
use crate::util::{InChild, lock, trace};

pub(crate) struct QpShared {
    /// Comes first, so that it lets go of its parents before the fields below do.
    pub(crate) handle: QpHandle,
    pub(crate) number: u32,
    /// The `IBV_QPT_*` value.
    pub(crate) kind: u32,
    pub(crate) settings: Settings,
    /// The local GID, and the first sequence number of the connection that it was chosen for. A reset changes that
    /// number, and so frees the choice.
    pub(super) chosen_gid: Mutex<Option<(u32, GidIdentity)>>,
    /// Where [`psn`](Self::psn) starts.
    psn_seed: u32,
    pub(super) can_read: Arc<AtomicBool>,
    pub(super) attachments: Arc<Attachments>,
    pub(super) state: Mutex<State>,
    pub(super) cqs: [Arc<CqShared>; 2],
    pub(super) srq: Option<SrqLink>,
}

/// What a queue pair needs besides its C object. All of it is made first, since any of it can fail.
pub(super) struct Resources {
    pub(super) cqs: [Arc<CqShared>; 2],
    pub(super) srq: Option<SrqLink>,
    pub(super) ledgers: [Arc<Ledger>; 2],
    /// The ledgers' entries in the completion queues.
    pub(super) reservations: [Reservation; 2],
}

pub(super) struct Failure {
    pub(super) cause: Cause,
    pub(super) error: Error,
    /// The device has taken the move to the error state, or has failed altogether.
    pub(super) stopped: bool,
}

pub(super) struct State {
    /// Counts resets, after which the queue pair is as good as another one.
    pub(super) epoch: u64,
    pub(super) failure: Option<Failure>,
    /// It has been ready to receive.
    pub(super) has_received: bool,
    /// It is connected, or an identifier is connecting it.
    claimed: bool,
    pub(super) ledgers: [Arc<Ledger>; 2],
    /// Closes the ledgers in a forked child.
    in_child: Option<InChild>,
    pub(super) reservations: [Reservation; 2],
    pub(super) groups: Vec<(Gid, u16)>,
    /// The windows that were lent through it, and may be open.
    pub(super) bindings: Vec<Weak<Binding>>,
}

impl State {
    /// Whether the queue pair has failed, and the device is known to run none of its requests.
    pub(super) fn is_stopped(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.stopped)
    }

    /// The queue pair has been reset.
    pub(super) fn begin_anew(&mut self, ledgers: [Arc<Ledger>; 2]) {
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
pub(super) fn ledgers(pd: &Pd, kind: u32, depths: [u32; 2]) -> Result<[Arc<Ledger>; 2]> {
    let datagrams = kind == sys::IBV_QPT_UD && depths[RECV] > 0;
    Ok([Ledger::new(depths[SEND]), Ledger::for_receives(pd, depths[RECV], datagrams, 0)?])
}

impl AsRef<QpHandle> for QpShared {
    fn as_ref(&self) -> &QpHandle {
        &self.handle
    }
}

impl QpShared {
    /// `handle` has no request outstanding, and was created on these `resources` with at least these `settings`.
    pub(super) fn new(handle: QpHandle, settings: Settings, resources: Resources) -> Arc<Self> {
        let (Resources { cqs, srq, ledgers, reservations }, number) = (resources, handle.number);
        let state = State {
            epoch: 0,
            failure: None,
            has_received: false,
            claimed: false,
            ledgers,
            in_child: None,
            reservations,
            groups: Vec::new(),
            bindings: Vec::new(),
        };
        let shared = Arc::new(Self {
            number,
            kind: handle.kind,
            handle,
            settings,
            chosen_gid: Default::default(),
            psn_seed: RandomState::new().hash_one(number) as u32,
            can_read: Arc::default(),
            attachments: Attachments::new(),
            state: Mutex::new(state),
            cqs,
            srq,
        });
        shared.context().dispatcher().watch(shared.raw().addr(), Arc::<Self>::downgrade(&shared));
        shared.adopt_ledgers();
        shared.set_reporting(true);
        trace!(debug, device = shared.context().name(), qp = number, "queue pair created");
        shared
    }

    pub(super) fn set_reporting(&self, reports: bool) {
        [SEND, RECV].into_iter().for_each(|side| self.cqs[side].set_reporting(&self.handle, side, reports));
    }

    pub(super) fn adopt_ledgers(self: &Arc<Self>) {
        let ledgers = lock(&self.state).ledgers.clone();
        for ledger in &ledgers {
            ledger.set_owner(Arc::<Self>::downgrade(self));
        }
        if let Some(link) = &self.srq {
            link.srq.add_consumer(self.number, &ledgers[RECV]);
        }
        let inherited = ledgers.clone();
        let in_child = InChild::new(move || inherited.iter().for_each(|ledger| ledger.admit(0)));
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

    pub(crate) fn pd(&self) -> &Pd {
        self.handle.pd()
    }

    pub(crate) fn context(&self) -> &Context {
        self.pd().context()
    }

    pub(crate) fn has_srq(&self) -> bool {
        self.handle.has_srq
    }

    pub(crate) fn raw(&self) -> *mut sys::ibv_qp {
        self.handle.as_ptr()
    }

    pub(super) fn send_limits(&self) -> Limits {
        let (device, Settings { max_send_sge, max_inline, mtu, .. }) = (self.context().capabilities(), self.settings);
        let max_datagram = if self.kind == sys::IBV_QPT_UD { mtu.bytes() as u32 } else { device.max_message };
        // An entry of SRD has room for one segment of a READ, whatever the device reports.
        let (max_one_sided, max_read_sge) =
            if self.kind == sys::IBV_QPT_DRIVER { (device.max_one_sided, 1) } else { (0, max_send_sge) };
        Limits {
            max_read_sge: max_read_sge.min(device.max_sge_rd),
            max_inline: max_inline.unwrap_or(0),
            max_len: max_datagram.max(max_one_sided),
            max_datagram,
            host_sources: self.kind == sys::IBV_QPT_RAW_PACKET,
            ..Limits::for_receives(self.pd(), &self.attachments, max_send_sge, false)
        }
    }

    pub(super) fn set_state(&self, qp_state: u32) -> Result<(), i32> {
        self.handle.modify(&sys::ibv_qp_attr { qp_state, ..Default::default() }, sys::IBV_QP_STATE)
    }

    /// Modifies a queue pair that has not failed, to any state but RESET and ERR. `explain` words a refusal.
    pub(crate) fn modify(&self, attr: &sys::ibv_qp_attr, mask: u32, explain: impl FnOnce(i32) -> Error) -> Result<()> {
        self.handle.object().refuse_forked("change a queue pair")?;
        let mut state = lock(&self.state);
        if let Some(Failure { error, .. }) = &state.failure {
            let message = format!("cannot change queue pair {}, which has failed: {error}", self.number);
            return Err(error.retold(ErrorKind::QpFailed, message));
        }
        if let Err(errno) = self.handle.modify(attr, mask) {
            drop(state);
            return Err(explain(errno));
        }
        state.has_received |= mask & sys::IBV_QP_STATE != 0 && attr.qp_state != sys::IBV_QPS_INIT;
        if mask & sys::IBV_QP_MAX_QP_RD_ATOMIC != 0 {
            self.can_read.store(attr.max_rd_atomic > 0, Ordering::Relaxed);
        }
        state.ledgers[RECV].admit(self.pd().key());
        drop(state);
        if mask & sys::IBV_QP_STATE != 0 {
            trace!(debug, qp = self.number, state = attr.qp_state, "queue pair changed state");
        }
        Ok(())
    }

    pub(crate) fn query(&self) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr)> {
        query(&self.handle)
    }

    /// The state that the queue pair was last given. Not every provider can be asked for it.
    pub(crate) fn last_state(&self) -> Result<u32> {
        // Other processes can change this kind.
        if self.kind == sys::IBV_QPT_XRC_RECV {
            self.query()?;
        }
        Ok(self.handle.last_state())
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
        if state.failure.is_some() || self.handle.object().is_forked() {
            return;
        }
        if admitting.contains(&SEND) {
            (state.claimed, state.has_received) = (true, true);
            read_depth.inspect(|&depth| self.can_read.store(depth > 0, Ordering::Relaxed));
        }
        admitting.iter().for_each(|&side| state.ledgers[side].admit(self.pd().key()));
    }
}

/// The attributes of a queue pair. Those that its state or transport lacks mean nothing.
pub(super) fn query(handle: &QpHandle) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr)> {
    const EVERYTHING: u32 = (sys::IBV_QP_DEST_QPN << 1) - 1;
    // EFA's driver refuses to be asked for more than the transport has.
    let mask = attributes_of(handle.kind) & EVERYTHING | sys::IBV_QP_STATE | sys::IBV_QP_CAP;
    let context = handle.pd().context();
    let (mut attr, init) =
        handle.query(mask).map_err(|errno| context.failed(errno, "ibv_query_qp", "query a queue pair"))?;
    if context.quirks().swapped_read_depths {
        std::mem::swap(&mut attr.max_rd_atomic, &mut attr.max_dest_rd_atomic);
    }
    Ok((attr, init))
}
