//! Making shared receive queues.

use std::sync::Arc;

use super::queue::Srq;
use super::shared::SrqShared;
use crate::datapath::{CqShared, SrqHandle, XrcdHandle};
use crate::device::Features;
use crate::error::{Result, error};
use crate::memory::Pd;
use crate::sys;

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
    /// Starts building a shared receive queue (SRQ) that holds `depth` receives.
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

    pub(crate) fn create(&self, xrc: Option<(&Arc<XrcdHandle>, &Arc<CqShared>)>) -> Result<Srq> {
        let Self { ref pd, depth, max_sge, datagram } = *self;
        let (context, header) = (pd.context(), u32::from(datagram));
        let limits = context.capabilities();
        context.require(Features::SRQ, "shared receive queues")?;
        let reservation = xrc.map(|(domain, cq)| {
            cq.handle.refuse_direct("shared receive queues")?;
            context.same_as(domain.context(), "the XRC domain")?;
            context.same_as(cq.context(), "the completion queue")?;
            cq.handle.raw.refuse_forked("create an XRC queue on a completion queue")?;
            if datagram {
                return Err(error!(
                    InvalidInput,
                    "an Srq in an XRC domain takes no datagrams: leave out SrqBuilder::datagram"
                ));
            }
            let action = &format!("create an XRC shared receive queue of depth {depth}");
            Ok((cq.clone(), cq.capacity.reserve(depth, action)?))
        });
        let reservation = reservation.transpose()?;
        context.within("a shared receive queue's depth", depth, 1, limits.max_srq_depth)?;
        context.within("SrqBuilder::max_sge", max_sge, 1, limits.max_srq_sge.saturating_sub(header))?;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: max_sge + header, srq_limit: 0 };
        let (handle, granted) =
            SrqHandle::create(pd, attr, xrc.map(|(domain, cq)| (domain.clone(), cq.handle.clone())))
                .map_err(|errno| context.failed(errno, "ibv_create_srq", "create a shared receive queue"))?;
        context.within("a shared receive queue's depth", depth, 1, granted.max_wr)?;
        context.within("SrqBuilder::max_sge", max_sge, 1, granted.max_sge.saturating_sub(header))?;
        let shared = SrqShared { handle: Arc::new(handle), datagram, state: Default::default(), xrc: reservation };
        Srq::new(Arc::new(shared), depth, max_sge)
    }
}
