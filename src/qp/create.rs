//! Making a queue pair from its settings.

use std::ptr::NonNull;
use std::sync::Arc;

use super::builder::QpBuilder;
use super::capacity::Order;
use super::control::QpControl;
use super::pair::Qp;
use super::scatter_to_cqe;
use super::settings::Settings;
use super::shared::{self, Created, Parents, QpShared, RECV, SEND};
use crate::completion::Fields;
use crate::cq::Cq;
use crate::cq::shared::CqShared;
use crate::device::{Features, LinkLayer, Mtu, Protocol};
use crate::error::{Result, error};
use crate::memory::{Access, Pd};
use crate::raw::{RawCq, RawQp};
use crate::request::Transport;
use crate::sys;
use crate::util::{Object, Ownership};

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
    pub(crate) fn build_in<A: Fields, B: Fields>(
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

    pub(crate) fn has_receives(&self) -> bool {
        self.srq.is_none() && !T::XRC
    }

    /// `depths` are those of the ledgers.
    fn finish(&self, domain: *mut sys::ibv_pd, cqs: [Arc<CqShared>; 2], depths: [u32; 2]) -> Result<QpControl<T>> {
        let mut settings = self.checked()?;
        let (parents, books) = self.prepare(cqs, depths)?;
        let (created, inline) =
            Order { builder: self, domain, cqs: parents.cqs.each_ref().map(|cq| cq.raw.get()) }.fill()?;
        settings.max_inline = Some(inline);
        // SAFETY: just created from these.
        let control = QpControl::new(unsafe { QpShared::new(created, parents, settings, books) });
        control.initialise().map(|()| control)
    }

    /// The settings, held against the device's limits.
    pub(crate) fn checked(&self) -> Result<Settings> {
        let (context, mut settings) = (self.pd.context(), self.settings);
        let limits = context.capabilities();
        let needed = match T::TYPE {
            sys::IBV_QPT_UC | sys::IBV_QPT_UD => Features::UNRELIABLE,
            sys::IBV_QPT_XRC_SEND | sys::IBV_QPT_XRC_RECV => Features::XRC,
            sys::IBV_QPT_RAW_PACKET => Features::FLOW_STEERING,
            _ => Features::RELIABLE,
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
    pub(crate) fn prepare(&self, cqs: [Arc<CqShared>; 2], depths: [u32; 2]) -> Result<(Parents, shared::Books)> {
        for cq in &cqs {
            self.pd.context().same_as(&cq.context, "the completion queue")?;
            cq.raw.refuse_forked("create a queue pair on a completion queue")?;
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
        Ok((Parents { cqs, srq, pd: self.pd.clone() }, (shared::ledgers(&self.pd, T::TYPE, depths)?, reservations)))
    }

    /// Wraps a C queue pair in whatever state it is. After an error it is still the caller's.
    ///
    /// # Safety
    /// `raw` is a live queue pair of this domain and these completion queues.
    pub(crate) unsafe fn adopt(
        &self,
        (raw, ownership): (NonNull<sys::ibv_qp>, Ownership),
        cqs: [Arc<CqShared>; 2],
        with_ledgers: bool,
    ) -> Result<QpControl<T>> {
        let context = self.pd.context();
        let (attr, init) = shared::query(context, raw.as_ptr(), T::TYPE)?;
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
            max_inline: Some(if context.quirks().ignores_inline { 0 } else { cap.max_inline_data }),
            // Not every provider reports `sq_sig_all`.
            signal_all: true,
            port,
            mtu: self.pd.context().port(port)?.mtu,
            ..self.checked()?
        };
        let (parents, books) =
            self.prepare(cqs, if with_ledgers { [cap.max_send_wr, cap.max_recv_wr] } else { [0; 2] })?;
        // With `sq_sig_all`, mlx5 delivers the results of short READs in the completion queue too.
        let scatters = [matches!(kind, sys::IBV_QPT_RC | sys::IBV_QPT_UC) && scatter_to_cqe::is_on(context); 2];
        let created = Created { scatters, ..Created::plain(Object::adopt(raw, ownership)) };
        // SAFETY: the caller's promise.
        let shared = unsafe { QpShared::new(created, parents, settings, books) };
        // The drivers of iWARP cards report a READ depth of 0 whatever it is.
        let is_told = context.capabilities().protocol != Protocol::IWARP || context.quirks().announces_read_depth;
        shared.resume(attr.qp_state, is_told.then_some(attr.max_rd_atomic));
        Ok(QpControl::new(shared))
    }

    pub(crate) fn with_defaults(pd: &Pd) -> Self {
        pd.qp().with_transport()
    }
}
