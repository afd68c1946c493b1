//! Extended reliable connections: one connection reaches every shared receive queue in the peer's XRC domain.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use crate::completion::Fields;
use crate::cq::Cq;
use crate::datapath::{CqShared, Domain, Parents, QpHandle, QpSpec, XrcdHandle};
use crate::device::{Context, Features};
use crate::error::Result;
use crate::qp::builder::QpBuilder;
use crate::qp::control::QpControl;
use crate::qp::shared::QpShared;
use crate::qp::srq::{Srq, SrqBuilder};
use crate::request::XrcRecv;
use crate::sys;
use crate::util::debug_as;

/// Ties receiving queue pairs to the shared receive queues that their peers can name; from [`Context::xrc_domain`].
/// Clones share it. Run on the mlx5 provider over a model, and not on a card.
#[derive(Clone)]
#[doc(alias("ibv_xrcd", "ibv_close_xrcd"))]
pub struct XrcDomain {
    handle: Arc<XrcdHandle>,
    /// Stands where other queue pairs have their completion queues. Nothing reports to it.
    no_cq: Arc<CqShared>,
}

impl Context {
    /// Makes an XRC domain for this process alone. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::XRC`].
    #[doc(alias = "ibv_open_xrcd")]
    pub fn xrc_domain(&self) -> Result<XrcDomain> {
        self.open_xrc_domain(-1)
    }

    /// Opens the XRC domain of all processes that name the same `file`, and makes it if this is the first. Run on the
    /// mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// As [`xrc_domain`](Self::xrc_domain).
    #[doc(alias = "ibv_open_xrcd")]
    pub fn shared_xrc_domain(&self, file: impl AsFd) -> Result<XrcDomain> {
        self.open_xrc_domain(file.as_fd().as_raw_fd())
    }

    fn open_xrc_domain(&self, fd: i32) -> Result<XrcDomain> {
        self.require(Features::XRC, "XRC")?;
        let no_cq = self.cq(1).no_channel().create(None)?;
        let handle =
            XrcdHandle::open(self, fd).map_err(|errno| self.failed(errno, "ibv_open_xrcd", "open an XRC domain"))?;
        Ok(XrcDomain { handle: Arc::new(handle), no_cq })
    }
}

impl XrcDomain {
    /// The device that the domain is on.
    pub fn context(&self) -> &Context {
        self.handle.context()
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_xrcd {
        self.handle.as_ptr()
    }
}

debug_as!([] XrcDomain, "XrcDomain", |this| device: this.context().name());

impl SrqBuilder {
    /// Creates a queue in an XRC domain. It serves every peer of the domain that names its [number](Srq::xrc_number),
    /// and its receives complete on `cq`. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// If it is dropped with receives posted, it goes on until `cq` is dropped too. Once such a queue has ended, a
    /// receive of another `Srq` that completes on `cq` stays unused until that `Srq` is closed.
    ///
    /// # Errors
    /// As [`build`](Self::build); [`CqTooSmall`](crate::ErrorKind::CqTooSmall);
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with [`datagram`](Self::datagram), or another context's
    /// objects.
    #[doc(alias("ibv_create_srq_ex", "IBV_SRQT_XRC"))]
    pub fn build_xrc<F: Fields>(&self, domain: &XrcDomain, cq: &Cq<F>) -> Result<Srq> {
        self.create(Some((&domain.handle, cq.shared())))
    }
}

impl QpBuilder {
    /// Creates the receiving end of an XRC connection, to [`connect`](QpControl::connect) to a peer's
    /// [`XrcSend`](crate::XrcSend). It has no queues: messages go to the [`Srq`](crate::SrqBuilder::build_xrc) that
    /// they name. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a setting out of range, or a domain of another context.
    #[doc(alias("ibv_create_qp_ex", "IBV_QP_INIT_ATTR_XRCD"))]
    pub fn build_xrc_recv(&self, domain: &XrcDomain) -> Result<QpControl<XrcRecv>> {
        let spec = QpSpec { kind: sys::IBV_QPT_XRC_RECV, flags: 0, cap: Default::default() };
        let control = self.xrc_recv(domain, |parents| {
            let explain =
                |errno| domain.context().failed(errno, "ibv_create_qp_ex", "create a receiving XRC queue pair");
            QpHandle::create(parents, spec).map(|(handle, _)| handle).map_err(explain)
        })?;
        control.initialise().map(|()| control)
    }

    /// Takes a share in the receiving queue pair `qp_num`, which another process may have made, and leaves its state as
    /// it is. It lives until the last share is dropped. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// On mlx5 each share leaks under a kilobyte of memory, since the provider crashes if it is asked to free that.
    ///
    /// # Errors
    /// As [`build_xrc_recv`](Self::build_xrc_recv), and if the domain has no such queue pair.
    #[doc(alias = "ibv_open_qp")]
    pub fn open_xrc_recv(&self, domain: &XrcDomain, qp_num: u32) -> Result<QpControl<XrcRecv>> {
        self.xrc_recv(domain, |parents| {
            let action = &format!("find queue pair {qp_num} in an XRC domain");
            QpHandle::open(parents, qp_num).map_err(|errno| domain.context().failed(errno, "ibv_open_qp", action))
        })
    }

    fn xrc_recv(
        &self,
        domain: &XrcDomain,
        create: impl FnOnce(&Parents) -> Result<QpHandle>,
    ) -> Result<QpControl<XrcRecv>> {
        self.pd.context().same_as(domain.context(), "the XRC domain")?;
        let (builder, cqs) = (self.clone().with_transport::<XrcRecv>(), [domain.no_cq.clone(), domain.no_cq.clone()]);
        let (settings, parents) = (builder.checked()?, builder.parents(&cqs, Domain::Xrc(domain.handle.clone())));
        let resources = builder.resources(cqs, [0; 2])?;
        Ok(QpControl::new(QpShared::new(create(&parents)?, settings, resources)))
    }
}
