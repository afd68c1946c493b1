//! Making a queue pair from its settings.

use std::sync::Arc;

use super::builder::QpBuilder;
use super::capacity::Negotiation;
use super::control::QpControl;
use super::pair::Qp;
use super::scalable::fresh_qkey;
use super::settings::Settings;
use super::shared::{self, QpShared, Resources};
use crate::completion::Fields;
use crate::cq::Cq;
use crate::datapath::{CqShared, DIRECT_SCALABLE_INLINE, Domain, Parents, QpHandle, RECV, SCALABLE_SEGMENTS, SEND};
use crate::device::{Features, LinkLayer, Mtu, Protocol};
use crate::error::{Result, error};
use crate::memory::Access;
use crate::request::Transport;
use crate::sys;

impl<T: Transport> QpBuilder<T> {
    /// Creates the queue pair. You can post receives at once, and sends once it is connected. The two completion
    /// queues can be the same one.
    ///
    /// # Errors
    /// [`CqTooSmall`](crate::ErrorKind::CqTooSmall), with both sizes; [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// or [`InlineTooLarge`](crate::ErrorKind::InlineTooLarge), with the setting and its limit;
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks the transport.
    #[doc(alias("ibv_create_qp", "ibv_create_qp_ex", "rdma_create_qp", "rdma_create_qp_ex"))]
    pub fn build<A: Fields, B: Fields>(&self, send_cq: &Cq<A>, recv_cq: &Cq<B>) -> Result<Qp<T>> {
        self.build_in(Domain::None, [send_cq.shared().clone(), recv_cq.shared().clone()])
    }

    pub(super) fn build_in(&self, domain: Domain, cqs: [Arc<CqShared>; 2]) -> Result<Qp<T>> {
        let depths = [self.settings.send_depth, if self.has_receives() { self.settings.recv_depth } else { 0 }];
        self.create(domain, cqs, depths).map(Qp::new)
    }

    pub(super) fn has_receives(&self) -> bool {
        self.srq.is_none() && !T::XRC
    }

    /// `depths` are those of the ledgers.
    pub(crate) fn create(&self, domain: Domain, cqs: [Arc<CqShared>; 2], depths: [u32; 2]) -> Result<QpControl<T>> {
        for cq in &cqs {
            if !T::DIRECT {
                cq.handle.refuse_direct(format_args!("{} queue pairs", T::NAME))?;
            } else if self.srq.is_some() {
                cq.handle.refuse_direct("shared receive queues")?;
            } else if T::SCALABLE && self.settings.max_inline > Some(DIRECT_SCALABLE_INLINE) {
                cq.handle.refuse_direct(format_args!("SRD with more than {DIRECT_SCALABLE_INLINE} bytes inline"))?;
            }
        }
        let (settings, parents) = (self.checked()?, &self.parents(&cqs, domain));
        let resources = self.resources(cqs, depths)?;
        let (mut handle, inline) = Negotiation { builder: self, parents }.run()?;
        handle.blank = T::SCALABLE.then(|| self.pd.alloc_shared(8, Access::empty())).transpose()?;
        let control =
            QpControl::new(QpShared::new(handle, Settings { max_inline: Some(inline), ..settings }, resources));
        control.initialise().map(|()| control)
    }

    pub(crate) fn parents(&self, cqs: &[Arc<CqShared>; 2], domain: Domain) -> Parents {
        let (cqs, srq) = (cqs.each_ref().map(|cq| cq.handle.clone()), self.srq.as_ref().map(|srq| srq.handle.clone()));
        Parents { cqs, srq, domain, pd: self.pd.clone() }
    }

    /// The settings, held against the device's limits.
    pub(super) fn checked(&self) -> Result<Settings> {
        let (context, mut settings) = (self.pd.context(), self.settings);
        let limits = context.capabilities();
        let needed = match T::TYPE {
            sys::IBV_QPT_UC | sys::IBV_QPT_UD => Features::UNRELIABLE,
            sys::IBV_QPT_XRC_SEND | sys::IBV_QPT_XRC_RECV => Features::XRC,
            sys::IBV_QPT_RAW_PACKET => Features::FLOW_STEERING,
            sys::IBV_QPT_DRIVER => Features::SCALABLE,
            _ => Features::RELIABLE,
        };
        if needed == Features::RELIABLE && limits.has(Features::SCALABLE) && !limits.has(needed) {
            let lack = context.lacks(needed, &format!("{} queue pairs", T::NAME));
            return Err(error!(Unsupported, "{lack}: on EFA, use QpBuilder::scalable"));
        }
        context.require(needed, &format!("{} queue pairs", T::NAME))?;
        if self.srq.is_some() && matches!(needed, Features::XRC | Features::FLOW_STEERING) {
            return Err(error!(InvalidInput, "a {} queue pair cannot take QpBuilder::srq", T::NAME));
        }
        if needed == Features::FLOW_STEERING && context.port(settings.port)?.link_layer != LinkLayer::ETHERNET {
            let (port, name) = (settings.port, context.name());
            return Err(error!(Unsupported, "raw packet queue pairs need Ethernet, and port {port} of {name} is not"));
        }
        let max_send_sge = if T::SCALABLE { limits.max_sge.min(SCALABLE_SEGMENTS as u32) } else { limits.max_sge };
        for (name, value, least, most) in [
            ("send_depth", settings.send_depth, 0, limits.max_qp_depth),
            ("recv_depth", settings.recv_depth, 0, limits.max_qp_depth),
            ("max_send_sge", settings.max_send_sge, 1, max_send_sge),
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
        if T::SCALABLE {
            settings.qkey = fresh_qkey();
        }
        Ok(settings)
    }

    /// `depths` are those of the ledgers.
    pub(super) fn resources(&self, cqs: [Arc<CqShared>; 2], depths: [u32; 2]) -> Result<Resources> {
        for cq in &cqs {
            self.pd.context().same_as(cq.context(), "the completion queue")?;
            cq.handle.raw.refuse_forked("create a queue pair on a completion queue")?;
        }
        let [send, recv] = depths;
        let action = &format!("create a queue pair with send_depth = {send} and recv_depth = {recv}");
        let reservations = if Arc::ptr_eq(&cqs[SEND], &cqs[RECV]) {
            let mut both = cqs[SEND].capacity.reserve(send.saturating_add(recv), action)?;
            [both.split_off(send), both]
        } else {
            [cqs[SEND].capacity.reserve(send, action)?, cqs[RECV].capacity.reserve(recv, action)?]
        };
        let srq = self.srq.as_ref().map(|srq| srq.link(&self.pd, &cqs[RECV], T::DATAGRAM)).transpose()?;
        Ok(Resources { cqs, srq, ledgers: shared::ledgers(&self.pd, T::TYPE, depths)?, reservations })
    }

    /// Takes over a C queue pair in whatever state it is. After an error it is C's again.
    pub(crate) fn adopt(&self, handle: QpHandle, cqs: [Arc<CqShared>; 2], with_ledgers: bool) -> Result<QpControl<T>> {
        let (attr, settings, resources) = match self.inspect(&handle, cqs, with_ledgers) {
            Ok(found) => found,
            Err(error) => {
                handle.release();
                return Err(error);
            }
        };
        let (shared, context) = (QpShared::new(handle, settings, resources), self.pd.context());
        // The drivers of iWARP cards report a READ depth of 0 whatever it is.
        let is_told = context.capabilities().protocol != Protocol::IWARP || context.quirks().announces_read_depth;
        shared.resume(attr.qp_state, is_told.then_some(attr.max_rd_atomic));
        Ok(QpControl::new(shared))
    }

    fn inspect(
        &self,
        handle: &QpHandle,
        cqs: [Arc<CqShared>; 2],
        with_ledgers: bool,
    ) -> Result<(sys::ibv_qp_attr, Settings, Resources)> {
        cqs.iter().try_for_each(|cq| cq.handle.refuse_direct("queue pairs that C code made"))?;
        // Verbs does not tell which driver's type it is, nor which operations it was made with.
        if T::SCALABLE {
            return Err(error!(Unsupported, "cannot take over an SRD queue pair: build it with QpBuilder::scalable"));
        }
        if handle.kind != T::TYPE || (with_ledgers && handle.has_srq) {
            return Err(error!(InvalidInput, "the C queue pair is not a {} one with its own receive queue", T::NAME));
        }
        let (context, (attr, init)) = (self.pd.context(), shared::query(handle)?);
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
        Ok((
            attr,
            settings,
            self.resources(cqs, if with_ledgers { [cap.max_send_wr, cap.max_recv_wr] } else { [0; 2] })?,
        ))
    }
}
