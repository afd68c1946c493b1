//! The C queue pair.

use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, Mutex, MutexGuard};

use super::cq::CqHandle;
use super::domain::{Doorbell, ThreadDomainHandle, XrcdHandle};
use super::efadv;
use super::mlx5dv::{Mlx5dv, NO_SCATTER_TO_CQE, allows_blue_flame, scatters_to_cqe};
use super::srq::SrqHandle;
use crate::datapath::direct::{Direct, DirectRq, DirectSq, Ids, Layout, Rings, efa};
use crate::device::{Context, Fate, Features, Owner};
use crate::memory::{Pd, Shared};
use crate::sys;
use crate::util::{Live, Object, Ownership, calls, check, lock};

/// Indexes what a queue pair has two of.
pub(crate) const SEND: usize = 0;
pub(crate) const RECV: usize = 1;

/// Where a queue pair is, besides in its protection domain.
#[derive(Clone)]
pub(crate) enum Domain {
    None,
    Thread(Arc<ThreadDomainHandle>),
    Xrc(Arc<XrcdHandle>),
}

/// What a queue pair is made from, which must outlive it.
#[derive(Clone)]
pub(crate) struct Parents {
    pub(crate) cqs: [Arc<CqHandle>; 2],
    pub(crate) srq: Option<Arc<SrqHandle>>,
    pub(crate) domain: Domain,
    pub(crate) pd: Pd,
}

/// What to ask the provider for.
#[derive(Clone, Copy)]
pub(crate) struct QpSpec {
    /// The `IBV_QPT_*` value, and the `IBV_QP_CREATE_*` flags.
    pub(crate) kind: u32,
    pub(crate) flags: u32,
    pub(crate) cap: sys::ibv_qp_cap,
}

pub(crate) struct QpHandle {
    raw: Owner<sys::ibv_qp, Parents>,
    /// libibverbs writes the state into the C object as it modifies or queries it, and mlx5 the ECE options.
    changing: Mutex<()>,
    pub(crate) number: u32,
    pub(crate) kind: u32,
    pub(crate) has_srq: bool,
    /// It has every `ibv_wr_*` operation of its transport, and its send queue is not on the direct path.
    pub(in crate::datapath) wr_api: bool,
    /// For each queue: the provider copies what arrives with the processor.
    pub(in crate::datapath) scatters: [bool; 2],
    rings: Option<Rings>,
    /// On SRD, a request with no bytes needs a segment all the same, with a valid key. It names this region.
    pub(crate) blank: Option<Shared>,
}

/// Keeps a new queue pair from getting the number of one whose entries are still to be drained, where the provider
/// would take them for its own.
pub(crate) fn lock_numbers(context: &Context) -> Option<MutexGuard<'static, ()>> {
    static NUMBERS: Mutex<()> = Mutex::new(());
    context.quirks().stale_entries.then(|| lock(&NUMBERS))
}

impl QpHandle {
    fn new(raw: Owner<sys::ibv_qp, Parents>) -> Self {
        let (qp, changing) = (raw.as_ptr(), Mutex::new(()));
        // SAFETY: the queue pair is alive, and these fields never change.
        let (number, kind, has_srq) = unsafe { ((*qp).qp_num, (*qp).qp_type, !(*qp).srq.is_null()) };
        Self { raw, changing, number, kind, has_srq, wr_api: false, scatters: [false; 2], rings: None, blank: None }
    }

    /// The queue pair, and the capacities that it was granted.
    pub(crate) fn create(parents: &Parents, spec: QpSpec) -> Result<(Self, sys::ibv_qp_cap), i32> {
        let is_direct = parents.cqs.each_ref().map(|cq| cq.is_direct());
        if is_direct == [false; 2] {
            return Self::create_with(parents, spec, false);
        }
        let (mut handle, granted, layout) = if spec.kind == sys::IBV_QPT_DRIVER {
            let (handle, granted) = Self::create_with(parents, spec, false)?;
            let layout = efadv::qp_layout(&handle.raw).ok_or(libc::EOPNOTSUPP)?;
            let generation = efa::next_generation(handle.number);
            (handle, granted, Layout::Efa { layout, generation })
        } else {
            Self::create_on_mlx5_rings(parents.clone(), spec)?
        };
        handle.rings = Some(Rings::new(layout, spec.kind, &spec.cap, is_direct).ok_or(libc::EINVAL)?);
        handle.wr_api &= !is_direct[SEND];
        Ok((handle, granted))
    }

    fn create_on_mlx5_rings(mut parents: Parents, spec: QpSpec) -> Result<(Self, sys::ibv_qp_cap, Layout), i32> {
        let (context, mut owns_register) = (&parents.pd.context().clone(), false);
        let provider = Mlx5dv::for_direct_path(context).filter(|_| is_connected(spec.kind) && parents.srq.is_none());
        let provider = provider.ok_or(libc::EOPNOTSUPP)?;
        // The provider shares a doorbell register among queue pairs, under a lock that the direct path cannot take.
        if let Some(shared) = &parents.cqs[SEND].doorbell {
            let own = allows_blue_flame().then(|| Doorbell::for_direct_path(context, false)).flatten();
            owns_register = own.is_some();
            let domain = ThreadDomainHandle::join(&parents.pd, own.unwrap_or_else(|| shared.clone()))?;
            parents.domain = Domain::Thread(Arc::new(domain));
        }
        let (handle, granted) = Self::create_with(&parents, spec, true)?;
        // SAFETY: the queue pair is alive, and of that provider.
        let layout = unsafe { provider.qp_layout(handle.as_ptr()) }.ok_or(libc::EOPNOTSUPP)?;
        Ok((handle, granted, Layout::Mlx5 { layout, owns_register }))
    }

    fn create_with(parents: &Parents, spec: QpSpec, is_direct: bool) -> Result<(Self, sys::ibv_qp_cap), i32> {
        let (context, QpSpec { kind, flags, cap }) = (parents.pd.context(), spec);
        let mut attr = sys::ibv_qp_init_attr_ex { qp_type: kind, ..Default::default() };
        if let Domain::Xrc(domain) = &parents.domain {
            (attr.comp_mask, attr.xrcd) = (sys::IBV_QP_INIT_ATTR_XRCD, domain.as_ptr());
        } else {
            [attr.send_cq, attr.recv_cq] = parents.cqs.each_ref().map(|cq| cq.raw.get());
            attr.srq = parents.srq.as_ref().map_or(null_mut(), |srq| srq.raw.get());
            attr.pd = if let Domain::Thread(domain) = &parents.domain { domain.as_ptr() } else { parents.pd.as_raw() };
            attr.comp_mask = sys::IBV_QP_INIT_ATTR_PD | if flags == 0 { 0 } else { sys::IBV_QP_INIT_ATTR_CREATE_FLAGS };
            (attr.create_flags, attr.cap) = (flags, cap);
        }
        let scatters = is_connected(kind) && scatters_to_cqe(context);
        let is_unsafe = scatters && (parents.srq.is_some() || cap.max_recv_sge > 1);
        let unscattered = Mlx5dv::of(context).filter(|_| is_direct || is_unsafe);
        let attempt = |mut attr: sys::ibv_qp_init_attr_ex| {
            let _numbers = lock_numbers(context);
            if parents.cqs.iter().any(|cq| cq.is_spent()) {
                return Err(libc::ESTALE);
            }
            // SAFETY: `parents` holds everything that `attr` points to. With only a domain in its mask,
            // `ibv_create_qp_ex` is `ibv_create_qp`.
            let mut handle = Self::new(unsafe {
                let raw = match unscattered {
                    Some(provider) => (provider.create_qp)(context.as_raw(), &mut attr, &mut { NO_SCATTER_TO_CQE }),
                    None if kind == sys::IBV_QPT_DRIVER => efadv::create_qp(context, &mut attr)?,
                    None => sys::ibv_create_qp_ex(context.as_raw(), &mut attr),
                };
                Owner::new(raw, sys::ibv_destroy_qp, parents.clone(), context)?
            });
            handle.wr_api = attr.comp_mask & sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS != 0;
            handle.scatters[RECV] = scatters && unscattered.is_none();
            Ok((handle, attr.cap))
        };
        // Not for raw packets: with `ibv_wr_*`, a frame too short for mlx5 would fail the queue pair and not be
        // refused.
        if context.quirks().wr_api && (is_connected(kind) || kind == sys::IBV_QPT_UD) {
            let comp_mask = attr.comp_mask | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            let send_ops_flags = operations(kind, context.capabilities().features).into();
            return attempt(sys::ibv_qp_init_attr_ex { comp_mask, send_ops_flags, ..attr }).or_else(|_| attempt(attr));
        }
        attempt(attr)
    }

    /// Takes a share in the receiving queue pair `qp_num` of the parents' XRC domain.
    ///
    /// mlx5's `ibv_destroy_qp` frees a doorbell record that such a queue pair never had, and so writes to a wild
    /// address, in rdma-core 44 as in 65. So on mlx5 only the kernel is told of its end, and the provider's structure
    /// is leaked. `a_shared_domain_is_named_by_a_file_and_its_queue_pairs_by_number` shows it.
    pub(crate) fn open(parents: &Parents, qp_num: u32) -> Result<Self, i32> {
        let (context, Domain::Xrc(domain)) = (parents.pd.context(), &parents.domain) else { return Err(libc::EINVAL) };
        let destroy = match context.quirks().crashes_closing_opened_qp {
            true => Mlx5dv::of(context).and_then(|provider| provider.cmd_destroy_qp).ok_or(libc::EOPNOTSUPP)?,
            false => sys::ibv_destroy_qp,
        };
        let mut attr = sys::ibv_qp_open_attr {
            comp_mask: sys::IBV_QP_OPEN_ATTR_NUM | sys::IBV_QP_OPEN_ATTR_XRCD | sys::IBV_QP_OPEN_ATTR_TYPE,
            qp_num,
            xrcd: domain.as_ptr(),
            qp_type: sys::IBV_QPT_XRC_RECV,
            ..Default::default()
        };
        // SAFETY: the context and the domain are alive, and such a queue pair needs no other parent.
        unsafe { Owner::new(sys::ibv_open_qp(context.as_raw(), &mut attr), destroy, parents.clone(), context) }
            .map(Self::new)
    }

    /// # Safety
    /// `raw` is a queue pair of `parents`, and stays alive as its ownership says.
    pub(crate) unsafe fn adopt(parents: &Parents, raw: (NonNull<sys::ibv_qp>, Ownership)) -> Self {
        // SAFETY: the caller's promise.
        let mut handle =
            Self::new(unsafe { Owner::adopt(raw, sys::ibv_destroy_qp, parents.clone(), parents.pd.context()) });
        // With `sq_sig_all`, mlx5 delivers the results of short READs in the completion queue too.
        handle.scatters = [is_connected(handle.kind) && scatters_to_cqe(parents.pd.context()); 2];
        handle
    }

    /// Gives an adopted queue pair back to C.
    pub(crate) fn release(self) {
        self.raw.release();
    }

    pub(crate) fn object(&self) -> &Object<sys::ibv_qp> {
        &self.raw
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut sys::ibv_qp {
        self.raw.as_ptr()
    }

    pub(crate) fn pd(&self) -> &Pd {
        &self.raw.parent().pd
    }

    pub(in crate::datapath) fn completes_in_any_order(&self) -> bool {
        matches!(self.kind, sys::IBV_QPT_UD | sys::IBV_QPT_DRIVER) && !self.pd().context().quirks().ordered
    }

    /// The segment of a request with no bytes, on SRD.
    pub(in crate::datapath) fn blank_segment(&self) -> sys::ibv_sge {
        let region = self.blank.as_ref().map(Shared::registration);
        region.map_or_else(Default::default, |region| sys::ibv_sge { addr: region.addr, length: 0, lkey: region.lkey })
    }

    /// The `wr_id`s of the queue on this `side`, if that is on the direct path.
    pub(in crate::datapath) fn ids(&self, side: usize) -> Option<&Ids> {
        self.rings.as_ref()?.ids[side].as_ref()
    }

    /// The writer of a send queue on the direct path, which is new or has just been reset.
    pub(in crate::datapath) fn direct_sq(&self) -> DirectSq {
        self.rings.as_ref().map_or(Direct::No, |rings| rings.sq(self.number))
    }

    /// The same for the receive queue.
    pub(in crate::datapath) fn direct_rq(&self) -> DirectRq {
        self.rings.as_ref().map_or(Direct::No, Rings::rq)
    }

    calls! {
        fn modify_any(attr: &mut sys::ibv_qp_attr, mask: i32) = ibv_modify_qp;
        pub(crate) fn set_ece(ece: &mut sys::ibv_ece) = ibv_set_ece;
        pub(crate) fn query_ece() -> sys::ibv_ece = ibv_query_ece;
        pub(crate) fn limit_rate(attr: &mut sys::ibv_qp_rate_limit_attr) = ibv_modify_qp_rate_limit;
        pub(crate) fn attach_multicast(gid: &sys::ibv_gid, lid: u16) = ibv_attach_mcast;
        pub(crate) fn detach_multicast(gid: &sys::ibv_gid, lid: u16) = ibv_detach_mcast;
    }

    pub(crate) fn modify(&self, attr: &sys::ibv_qp_attr, mask: u32) -> Result<(), i32> {
        if self.raw.is_inherited() { Err(libc::EPERM) } else { self.modify_any(&mut { *attr }, mask as i32) }
    }

    pub(crate) fn query(&self, mask: u32) -> Result<(sys::ibv_qp_attr, sys::ibv_qp_init_attr), i32> {
        let (_alone, mut attr, mut init) = (lock(&self.changing), Default::default(), Default::default());
        // SAFETY: the queue pair is alive.
        check(unsafe { sys::ibv_query_qp(self.as_ptr(), &mut attr, mask as i32, &mut init) }).map(|()| (attr, init))
    }

    /// The state that the queue pair was last given, or found in.
    pub(crate) fn last_state(&self) -> u32 {
        let _alone = lock(&self.changing);
        // SAFETY: the queue pair is alive, and the calls that write the field are made under the lock.
        unsafe { (*self.as_ptr()).state }
    }

    pub(crate) fn has_data_in_order(&self, opcode: u32) -> bool {
        // SAFETY: the queue pair is alive.
        unsafe { sys::ibv_query_qp_data_in_order(self.as_ptr(), opcode, 0) == 1 }
    }

    /// Returns whether the device has let go of all that the queue pair was given.
    pub(crate) fn destroy(&mut self) -> bool {
        self.raw.end() != Fate::Kept
    }
}

// SAFETY: the owner's object is alive, and this is the lock that the calls on it need.
unsafe impl Live for QpHandle {
    type Object = sys::ibv_qp;

    fn with_object<R>(&self, call: impl FnOnce(*mut Self::Object) -> R) -> R {
        let _alone = lock(&self.changing);
        self.raw.with_object(call)
    }
}

fn is_connected(kind: u32) -> bool {
    matches!(kind, sys::IBV_QPT_RC | sys::IBV_QPT_UC)
}

/// Every operation that can be posted. mlx5 sizes its queue entries from this, for `ibv_post_send` too.
fn operations(kind: u32, features: Features) -> u32 {
    let when = |needed: Features, flags: u32| if features.intersects(needed) { flags } else { 0 };
    let sends = sys::IBV_QP_EX_WITH_SEND | sys::IBV_QP_EX_WITH_SEND_WITH_IMM;
    let connected = sends
        | sys::IBV_QP_EX_WITH_RDMA_WRITE
        | sys::IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | when(Features::SEND_WITH_INVALIDATE, sys::IBV_QP_EX_WITH_SEND_WITH_INV)
        | when(Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2, sys::IBV_QP_EX_WITH_BIND_MW);
    let reliable = connected
        | sys::IBV_QP_EX_WITH_RDMA_READ
        | when(Features::WINDOWS_TYPE_2, sys::IBV_QP_EX_WITH_LOCAL_INV)
        | when(Features::ATOMICS, sys::IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | sys::IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD);
    match kind {
        sys::IBV_QPT_RC => reliable,
        sys::IBV_QPT_UC => connected,
        _ => sends,
    }
}
