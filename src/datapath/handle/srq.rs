//! The C shared receive queue.

use std::sync::Arc;

use super::cq::CqHandle;
use super::domain::XrcdHandle;
use super::mlx5dv::{Mlx5dv, scatters_to_cqe};
use crate::device::{Fate, Owner};
use crate::ledger::Attachments;
use crate::memory::Pd;
use crate::sys;
use crate::util::calls;

/// What a shared receive queue needs. The attachments hold its ledgers, and so all that its receives name.
#[derive(Clone)]
pub(crate) struct SrqParents {
    attachments: Arc<Attachments>,
    xrc: Option<(Arc<XrcdHandle>, Arc<CqHandle>)>,
    pd: Pd,
}

pub(crate) struct SrqHandle {
    pub(crate) raw: Owner<sys::ibv_srq, SrqParents>,
}

impl Owner<sys::ibv_srq, SrqParents> {
    calls! {
        pub(crate) fn modify(attr: &mut sys::ibv_srq_attr, mask: i32) = ibv_modify_srq;
        pub(crate) fn query() -> sys::ibv_srq_attr = ibv_query_srq;
        fn number() -> u32 = ibv_get_srq_num;
    }
}

impl SrqHandle {
    /// The queue, and what it was granted of `attr`.
    pub(crate) fn create(
        pd: &Pd,
        attr: sys::ibv_srq_attr,
        xrc: Option<(Arc<XrcdHandle>, Arc<CqHandle>)>,
    ) -> Result<(Self, sys::ibv_srq_attr), i32> {
        let comp_mask = sys::IBV_SRQ_INIT_ATTR_PD;
        let mut attr = sys::ibv_srq_init_attr_ex { attr, comp_mask, pd: pd.as_raw(), ..Default::default() };
        if let Some((domain, cq)) = &xrc {
            attr.comp_mask |= sys::IBV_SRQ_INIT_ATTR_TYPE | sys::IBV_SRQ_INIT_ATTR_XRCD | sys::IBV_SRQ_INIT_ATTR_CQ;
            (attr.srq_type, attr.xrcd, attr.cq) = (sys::IBV_SRQT_XRC, domain.as_ptr(), cq.raw.get());
        }
        let (parents, context) = (SrqParents { attachments: Attachments::new(), xrc, pd: pd.clone() }, pd.context());
        // SAFETY: `parents` holds all that `attr` points to. With only a domain in its mask, this is `ibv_create_srq`.
        let raw = unsafe {
            Owner::new(sys::ibv_create_srq_ex(context.as_raw(), &mut attr), sys::ibv_destroy_srq, parents, context)
        }?;
        Ok((Self { raw }, attr.attr))
    }

    pub(crate) fn pd(&self) -> &Pd {
        &self.raw.parent().pd
    }

    pub(crate) fn attachments(&self) -> &Arc<Attachments> {
        &self.raw.parent().attachments
    }

    /// Whether the provider may copy what arrives with the processor.
    pub(in crate::datapath) fn scatters(&self) -> bool {
        scatters_to_cqe(self.raw.context()) && Mlx5dv::of(self.raw.context()).is_none()
    }

    /// The number of a queue in an XRC domain.
    pub(crate) fn number(&self) -> Option<Result<u32, i32>> {
        self.raw.parent().xrc.as_ref().map(|_| self.raw.number())
    }
}

impl Drop for SrqHandle {
    fn drop(&mut self) {
        if !self.raw.is_inherited() {
            self.raw.context().dispatcher().unwatch(self.raw.get().addr());
        }
        if self.raw.end() != Fate::Kept {
            self.attachments().set_ledgers(Vec::new());
        }
    }
}
