//! Making shared receive queues.

use std::sync::Arc;

use super::queue::Srq;
use super::shared::{SrqShared, slots};
use crate::completion::Fields;
use crate::cq::Cq;
use crate::device::Features;
use crate::error::{Result, error};
use crate::memory::Pd;
use crate::qp::ext::xrc::{Membership, XrcDomain};
use crate::sys;
use crate::util::Object;

/// The settings of a shared receive queue; from [`Pd::srq`].
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "ibv_srq_init_attr")]
pub struct SrqBuilder {
    pd: Pd,
    depth: u32,
    max_sge: u32,
    datagram: bool,
}

impl Pd {
    /// Starts a receive queue of `depth` requests that many queue pairs can share.
    pub fn srq(&self, depth: u32) -> SrqBuilder {
        SrqBuilder { pd: self.clone(), depth, max_sge: 1, datagram: false }
    }
}

impl SrqBuilder {
    /// The most segments in a receive; 1 by default.
    pub fn max_sge(mut self, max_sge: u32) -> Self {
        self.max_sge = max_sge;
        self
    }

    /// Makes it a queue for datagram queue pairs, rather than for connected ones.
    pub fn datagram(mut self) -> Self {
        self.datagram = true;
        self
    }

    /// Creates the queue.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::SRQ`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), with the setting and its limit.
    #[doc(alias("ibv_create_srq", "ibv_create_srq_ex", "rdma_create_srq", "rdma_create_srq_ex"))]
    pub fn build(&self) -> Result<Srq> {
        self.create(None)
    }

    /// Creates a queue in an XRC domain. It serves every peer of the domain that names its [number](Srq::xrc_number),
    /// and its receives complete on `cq`. Run on the mlx5 provider over a model, and not on a card.
    ///
    /// If it is dropped with receives posted, it goes on until `cq` is dropped too. Once such a queue has ended, a
    /// receive of another `Srq` that completes on `cq` stays unused until that `Srq` is closed.
    ///
    /// # Errors
    /// As [`build`](Self::build); [`CqTooSmall`](crate::ErrorKind::CqTooSmall);
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) with [`datagram`](Self::datagram), or another context's objects.
    #[doc(alias("ibv_create_srq_ex", "IBV_SRQT_XRC"))]
    pub fn build_xrc<F: Fields>(&self, domain: &XrcDomain, cq: &Cq<F>) -> Result<Srq> {
        self.pd.context().same_as(domain.context(), "the XRC domain")?;
        self.pd.context().same_as(cq.context(), "the completion queue")?;
        cq.shared.raw.refuse_forked("create an XRC queue on a completion queue")?;
        if self.datagram {
            return Err(error!(
                InvalidInput,
                "an Srq in an XRC domain takes no datagrams: leave out SrqBuilder::datagram"
            ));
        }
        let action = &format!("create an XRC shared receive queue of depth {}", self.depth);
        let entries = Arc::new(cq.shared.budget.reserve(self.depth, action)?);
        self.create(Some(Membership { domain: domain.clone(), cq: cq.shared.clone(), _entries: entries }))
    }

    fn create(&self, xrc: Option<Membership>) -> Result<Srq> {
        let Self { ref pd, depth, max_sge, datagram } = *self;
        let (context, header) = (pd.context(), u32::from(datagram));
        let limits = context.capabilities();
        context.require(Features::SRQ, "shared receive queues")?;
        context.within("a shared receive queue's depth", depth, 1, limits.max_srq_depth)?;
        context.within("SrqBuilder::max_sge", max_sge, 1, limits.max_srq_sge.saturating_sub(header))?;
        let ledger = slots(pd, depth, max_sge, datagram)?;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: max_sge + header, srq_limit: 0 };
        let mut attr = sys::ibv_srq_init_attr_ex {
            attr,
            comp_mask: sys::IBV_SRQ_INIT_ATTR_PD,
            pd: pd.as_raw(),
            ..Default::default()
        };
        if let Some(Membership { domain, cq, .. }) = &xrc {
            attr.comp_mask |= sys::IBV_SRQ_INIT_ATTR_TYPE | sys::IBV_SRQ_INIT_ATTR_XRCD | sys::IBV_SRQ_INIT_ATTR_CQ;
            (attr.srq_type, attr.xrcd, attr.cq) = (sys::IBV_SRQT_XRC, domain.as_raw(), cq.raw.get());
        }
        // SAFETY: everything that `attr` points to is alive. With only a domain in its mask, this is `ibv_create_srq`.
        let raw = Object::created(unsafe { sys::ibv_create_srq_ex(context.as_raw(), &mut attr) })
            .map_err(|errno| context.failed(errno, "ibv_create_srq", "create a shared receive queue"))?;
        let shared = SrqShared::new(raw, pd, (depth, datagram), xrc);
        let granted = attr.attr;
        context.within("a shared receive queue's depth", depth, 1, granted.max_wr)?;
        context.within("SrqBuilder::max_sge", max_sge, 1, granted.max_sge.saturating_sub(header))?;
        Ok(Srq::new(shared, ledger, max_sge))
    }
}
