//! Making a queue pair from its settings.

use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::cq_shared::CqShared;
use super::qp_shared::{self, Parents, QpShared, RECV, SEND};
use super::settings::Settings;
use super::{Cq, Fields, Qp, QpBuilder, QpControl, RawCq, RawQp, Transport};
use crate::error::error;
use crate::ffi::Object;
use crate::{Access, Error, ErrorKind, Features, LinkLayer, Mtu, Ownership, Pd, Result, sys};

const DEFAULT_INLINE: u32 = 64;

impl Pd {
    /// The most that [`QpBuilder::max_inline`] can be. Devices do not report it, so the first call finds it by trial.
    ///
    /// # Errors
    /// If no queue pair can be created.
    pub fn max_inline(&self) -> Result<usize> {
        self.find_max_inline().map(|most| most as usize)
    }

    fn find_max_inline(&self) -> Result<u32> {
        let cache = self.context().max_inline_cache();
        if let Some(&known) = cache.get() {
            return Ok(known);
        }
        let (cq, builder) = (self.context().cq(2).no_channel().build_raw()?, self.qp().send_depth(1).recv_depth(1));
        let attempt = |inline| {
            let created = builder.create(self.as_raw(), [cq.as_raw(); 2], inline);
            // SAFETY: the queue pair was just made, and nothing else knows of it.
            created.map(|(raw, _)| raw.destroy(|raw| unsafe { sys::ibv_destroy_qp(raw) }))
        };
        attempt(0).map_err(|errno| self.context().failed(errno, "ibv_create_qp", "create a queue pair"))?;
        let (mut works, mut fails) = (0, 4096);
        while fails - works > 1 {
            let middle = (works + fails) / 2;
            *(if attempt(middle).is_ok() { &mut works } else { &mut fails }) = middle;
        }
        Ok(*cache.get_or_init(|| works))
    }
}

impl<T: Transport> QpBuilder<T> {
    /// Creates the queue pair. Receives can be posted at once, and sends once it is connected. The two completion
    /// queues can be the same.
    ///
    /// # Errors
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall), with both sizes; [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// or [`InlineTooLarge`](crate::ErrorKind::InlineTooLarge), with the setting and its limit;
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks the transport.
    #[doc(alias("ibv_create_qp", "ibv_create_qp_ex", "rdma_create_qp", "rdma_create_qp_ex"))]
    pub fn build<A: Fields, B: Fields>(&self, send_cq: &Cq<A>, recv_cq: &Cq<B>) -> Result<Qp<T>> {
        self.build_in(self.pd.as_raw(), send_cq, recv_cq)
    }

    /// `domain` is the builder's protection domain, or a parent domain of it that the builder's `Pd` keeps alive.
    pub(super) fn build_in<A: Fields, B: Fields>(
        &self,
        domain: *mut sys::ibv_pd,
        send_cq: &Cq<A>,
        recv_cq: &Cq<B>,
    ) -> Result<Qp<T>> {
        let depths = [self.settings.send_depth, if self.has_receives() { self.settings.recv_depth } else { 0 }];
        self.finish(domain, [send_cq.shared.clone(), recv_cq.shared.clone()], depths).map(Qp::new)
    }

    /// Creates a queue pair for `unsafe` posting, with your own `wr_id`s and pointers.
    ///
    /// # Errors
    /// As [`build`](Self::build), except that the completion queues' depths are not checked;
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with an [`srq`](Self::srq).
    #[doc(alias = "ibv_create_qp")]
    pub fn build_raw(&self, send_cq: &RawCq, recv_cq: &RawCq) -> Result<RawQp<T>> {
        if self.srq.is_some() {
            return Err(error!(InvalidInput, "a RawQp cannot use an Srq, whose receives must complete on a Cq"));
        }
        self.finish(self.pd.as_raw(), [send_cq.shared.clone(), recv_cq.shared.clone()], [0; 2]).map(RawQp::new)
    }

    fn has_receives(&self) -> bool {
        self.srq.is_none() && !T::XRC
    }

    /// `depths` are those of the ledgers.
    fn finish(&self, domain: *mut sys::ibv_pd, cqs: [Arc<CqShared>; 2], depths: [u32; 2]) -> Result<QpControl<T>> {
        let mut settings = self.checked()?;
        let (parents, books) = self.prepare(cqs, depths)?;
        let raw_cqs = parents.cqs.each_ref().map(|cq| cq.raw.get());
        let mut inline = settings.max_inline.unwrap_or(DEFAULT_INLINE);
        let mut created = self.create(domain, raw_cqs, inline);
        if created.is_err()
            && let Some(most) = self.pd.find_max_inline().ok().filter(|&most| most < inline)
        {
            if settings.max_inline.is_some() {
                let name = self.pd.context().name();
                return Err(error!(InlineTooLarge, "QpBuilder::max_inline cannot be {inline}: {name} allows {most}"));
            }
            (inline, created) = (most, self.create(domain, raw_cqs, most));
        }
        settings.max_inline = Some(inline);
        let created = created.map_err(|errno| {
            if (T::TYPE, errno) == (sys::IBV_QPT_RAW_PACKET, libc::EPERM) {
                let message = "a raw packet queue pair needs CAP_NET_RAW (`setcap cap_net_raw+ep PROGRAM`, or root)";
                return Error::explained(ErrorKind::PermissionDenied, errno, message.into());
            }
            if self.flags != 0 && matches!(errno, libc::EOPNOTSUPP | libc::EINVAL) {
                let option = if T::DATAGRAM { "block_own_multicast" } else { "strip_vlan" };
                let message = format!("{} does not support QpBuilder::{option}", self.pd.context().name());
                return Error::explained(ErrorKind::Unsupported, errno, message);
            }
            let Settings { send_depth, recv_depth, max_send_sge, .. } = settings;
            let action = &format!(
                "create a {} queue pair with depths {send_depth} and {recv_depth}, {max_send_sge} segments a send and \
                 {inline} bytes inline",
                T::NAME
            );
            self.pd.context().failed(errno, "ibv_create_qp", action)
        })?;
        // SAFETY: just created from these.
        let control = QpControl::new(unsafe { QpShared::new(created, parents, settings, books) });
        control.initialise().map(|()| control)
    }

    /// The settings, held against the device's limits.
    pub(super) fn checked(&self) -> Result<Settings> {
        let (context, mut settings) = (self.pd.context(), self.settings);
        let limits = context.capabilities();
        let needed = match T::TYPE {
            sys::IBV_QPT_UC | sys::IBV_QPT_UD => Features::UNRELIABLE,
            sys::IBV_QPT_XRC_SEND | sys::IBV_QPT_XRC_RECV => Features::XRC,
            sys::IBV_QPT_RAW_PACKET => Features::FLOW_STEERING,
            _ => Features::empty(),
        };
        context.require(needed, &format!("{} queue pairs", T::NAME))?;
        if self.srq.is_some() && matches!(needed, Features::XRC | Features::FLOW_STEERING) {
            return Err(error!(InvalidInput, "a {} queue pair cannot take QpBuilder::srq", T::NAME));
        }
        if needed == Features::FLOW_STEERING && context.port(settings.port)?.link_layer != LinkLayer::ETHERNET {
            let (port, name) = (settings.port, context.name());
            return Err(error!(Unsupported, "raw packet queue pairs need Ethernet, and port {port} of {name} is not"));
        }
        for (name, value, least, most) in [
            ("send_depth", settings.send_depth, 0, limits.max_qp_depth),
            ("recv_depth", settings.recv_depth, 0, limits.max_qp_depth),
            ("max_send_sge", settings.max_send_sge, 1, limits.max_sge),
            ("max_recv_sge", settings.max_recv_sge, 1, limits.max_sge.saturating_sub(T::DATAGRAM.into())),
            ("read_depth", settings.read_depth.into(), 0, limits.max_read_depth.into()),
            ("retries", settings.retries.into(), 0, 7),
            ("rnr_retries", settings.rnr_retries.into(), 0, 7),
            ("service_level", settings.service_level.into(), 0, 15),
            ("mtu", settings.mtu.0, Mtu::B256.0, Mtu::B4096.0),
        ] {
            context.within(&format!("QpBuilder::{name}"), value, least, most)?;
        }
        settings.mtu = settings.mtu.min(context.port(settings.port)?.mtu);
        if settings.gid_index.is_some() {
            context.gid_or_default(settings.port, settings.gid_index)?;
        }
        if !limits.has(Features::ATOMICS) {
            settings.access -= Access::REMOTE_ATOMIC;
        }
        if T::TYPE == sys::IBV_QPT_UC {
            settings.access &= Access::REMOTE_WRITE;
        }
        Ok(settings)
    }

    /// Everything that can fail before the C object exists.
    pub(super) fn prepare(&self, cqs: [Arc<CqShared>; 2], depths: [u32; 2]) -> Result<(Parents, qp_shared::Books)> {
        for cq in &cqs {
            self.pd.context().same_as(&cq.context, "the completion queue")?;
        }
        let [send, recv] = depths;
        let action = &format!("create a queue pair with send_depth = {send} and recv_depth = {recv}");
        let reservations = if Arc::ptr_eq(&cqs[SEND], &cqs[RECV]) {
            let mut both = cqs[SEND].budget.reserve(send.saturating_add(recv), action)?;
            [both.split_off(send), both]
        } else {
            [cqs[SEND].budget.reserve(send, action)?, cqs[RECV].budget.reserve(recv, action)?]
        };
        let srq = self.srq.as_ref().map(|srq| srq.join(&self.pd, &cqs[RECV], T::DATAGRAM)).transpose()?;
        Ok((Parents { cqs, srq, pd: self.pd.clone() }, (qp_shared::ledgers(&self.pd, T::TYPE, depths)?, reservations)))
    }

    /// The C object, and whether it has `ibv_wr_*`.
    fn create(
        &self,
        domain: *mut sys::ibv_pd,
        cqs: [*mut sys::ibv_cq; 2],
        inline: u32,
    ) -> Result<(Object<sys::ibv_qp>, bool), i32> {
        let (context, settings) = (self.pd.context(), &self.settings);
        let own_receives = u32::from(self.has_receives());
        let mut attr = sys::ibv_qp_init_attr_ex {
            send_cq: cqs[SEND],
            recv_cq: cqs[RECV],
            srq: self.srq.as_ref().map_or(null_mut(), |srq| srq.raw()),
            // siw takes no depth of 0.
            cap: sys::ibv_qp_cap {
                max_send_wr: settings.send_depth.max(1),
                max_recv_wr: own_receives * settings.recv_depth.max(1),
                max_send_sge: settings.max_send_sge,
                max_recv_sge: own_receives * (settings.max_recv_sge + u32::from(T::DATAGRAM)),
                max_inline_data: inline,
            },
            qp_type: T::TYPE,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD | if self.flags == 0 { 0 } else { sys::IBV_QP_INIT_ATTR_CREATE_FLAGS },
            create_flags: self.flags,
            pd: domain,
            ..Default::default()
        };
        // With `ibv_wr_*`, a frame too short for mlx5 would fail the queue pair rather than be refused.
        if context.quirks().wr_api && !T::XRC && T::TYPE != sys::IBV_QPT_RAW_PACKET {
            let comp_mask = attr.comp_mask | sys::IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
            let send_ops_flags = operations(T::TYPE, context.capabilities().features).into();
            let mut attr = sys::ibv_qp_init_attr_ex { comp_mask, send_ops_flags, ..attr };
            // SAFETY: everything that `attr` points to is alive.
            if let Ok(raw) = Object::created(unsafe { sys::ibv_create_qp_ex(context.as_raw(), &mut attr) }) {
                return Ok((raw, true));
            }
        }
        // SAFETY: as above. With only a domain in its mask, this is `ibv_create_qp`.
        Object::created(unsafe { sys::ibv_create_qp_ex(context.as_raw(), &mut attr) }).map(|raw| (raw, false))
    }

    /// Wraps a C queue pair in whatever state it is. After an error it is still the caller's.
    ///
    /// # Safety
    /// `raw` is a live queue pair of this domain and these completion queues.
    pub(super) unsafe fn adopt(
        &self,
        (raw, ownership): (NonNull<sys::ibv_qp>, Ownership),
        cqs: [Arc<CqShared>; 2],
        with_ledgers: bool,
    ) -> Result<QpControl<T>> {
        let (attr, init) = qp_shared::query(self.pd.context(), raw.as_ptr())?;
        // SAFETY: the caller's promise.
        let (kind, srq) = unsafe { ((*raw.as_ptr()).qp_type, (*raw.as_ptr()).srq) };
        if kind != T::TYPE || (with_ledgers && !srq.is_null()) {
            return Err(error!(InvalidInput, "the C queue pair is not a {} one with its own receive queue", T::NAME));
        }
        let (cap, port) = (init.cap, attr.port_num.max(1));
        let settings = Settings {
            send_depth: cap.max_send_wr,
            recv_depth: cap.max_recv_wr,
            max_send_sge: cap.max_send_sge.max(1),
            max_recv_sge: cap.max_recv_sge.saturating_sub(T::DATAGRAM.into()).max(1),
            max_inline: Some(cap.max_inline_data),
            // Not every provider reports `sq_sig_all`.
            signal_all: true,
            port,
            mtu: self.pd.context().port(port)?.mtu,
            ..self.checked()?
        };
        let (parents, books) =
            self.prepare(cqs, if with_ledgers { [cap.max_send_wr, cap.max_recv_wr] } else { [0; 2] })?;
        // SAFETY: the caller's promise.
        let shared = unsafe { QpShared::new((Object::adopt(raw, ownership), false), parents, settings, books) };
        shared.resume(&attr);
        Ok(QpControl::new(shared))
    }

    pub(super) fn with_defaults(pd: &Pd) -> Self {
        pd.qp().with_transport()
    }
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
