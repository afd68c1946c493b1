//! The C shared receive queue.

use std::sync::Arc;

use super::cq::CqHandle;
use super::domain::XrcdHandle;
use super::mlx5dv::{Mlx5dv, scatters_to_cqe};
use crate::ledger::Attachments;
use crate::memory::Pd;
use crate::sys;
use crate::util::{Object, check};

pub(crate) struct SrqHandle {
    pub(crate) raw: Object<sys::ibv_srq>,
    /// They hold the queue's ledgers, and so all that its receives name.
    pub(crate) attachments: Arc<Attachments>,
    xrc: Option<(Arc<XrcdHandle>, Arc<CqHandle>)>,
    pub(crate) pd: Pd,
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
            (attr.srq_type, attr.xrcd, attr.cq) = (sys::IBV_SRQT_XRC, domain.raw.get(), cq.raw.get());
        }
        // SAFETY: everything that `attr` points to is alive. With only a domain in its mask, this is `ibv_create_srq`.
        let raw = Object::created(unsafe { sys::ibv_create_srq_ex(pd.context().as_raw(), &mut attr) })?;
        Ok((Self { raw, attachments: Attachments::new(), xrc, pd: pd.clone() }, attr.attr))
    }

    /// Whether the provider may copy what arrives with the processor.
    pub(in crate::datapath) fn scatters(&self) -> bool {
        scatters_to_cqe(self.pd.context()) && Mlx5dv::of(self.pd.context()).is_none()
    }

    pub(crate) fn modify(&self, mut attr: sys::ibv_srq_attr, mask: u32) -> Result<(), i32> {
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_modify_srq(self.raw.get(), &mut attr, mask as i32) })
    }

    pub(crate) fn query(&self) -> Result<sys::ibv_srq_attr, i32> {
        let mut attr = sys::ibv_srq_attr::default();
        // SAFETY: the queue is alive.
        check(unsafe { sys::ibv_query_srq(self.raw.get(), &mut attr) }).map(|()| attr)
    }

    /// The number of a queue in an XRC domain.
    pub(crate) fn number(&self) -> Option<Result<u32, i32>> {
        let mut number = 0;
        // SAFETY: the queue is alive.
        self.xrc.as_ref().map(|_| check(unsafe { sys::ibv_get_srq_num(self.raw.get(), &mut number) }).map(|()| number))
    }
}

impl Drop for SrqHandle {
    fn drop(&mut self) {
        let context = self.pd.context();
        if !self.raw.is_inherited() {
            context.dispatcher().unwatch(self.raw.get().addr());
        }
        // SAFETY: every queue pair holds this, so none is left.
        if context.destroy(&self.raw, |raw| unsafe { sys::ibv_destroy_srq(raw) }) {
            self.attachments.set_ledgers(Vec::new());
        } else {
            std::mem::forget((self.attachments.clone(), self.xrc.take(), self.pd.clone()));
        }
    }
}
