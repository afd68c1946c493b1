//! Everything about a queue pair but posting.

use std::marker::PhantomData;
use std::sync::Arc;

use super::attr::{QpAttr, QpState};
use super::shared::QpShared;
use crate::completion::{Cause, Op};
use crate::device::{Features, Gid};
use crate::error::{Error, Result, error};
use crate::memory::Pd;
use crate::request::{Attachable, Attached, Datagram, Reliable, Transport};
use crate::sys;
use crate::util::{debug_as, lock};

/// Everything about a queue pair but posting: connecting, inspecting and stopping it.
///
/// [`Qp`](crate::Qp), its halves and [`RawQp`](crate::RawQp) deref to it.
pub struct QpControl<T: Transport = Reliable> {
    shared: Arc<QpShared>,
    transport: PhantomData<T>,
}

impl<T: Transport> QpControl<T> {
    pub(crate) fn new(shared: Arc<QpShared>) -> Self {
        Self { shared, transport: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn shared(&self) -> &Arc<QpShared> {
        &self.shared
    }

    /// Takes a queue pair from RESET as far as it can go without a peer.
    pub(crate) fn initialise(&self) -> Result<()> {
        let settings = &self.shared.settings;
        if T::TYPE == sys::IBV_QPT_RAW_PACKET {
            self.apply(&QpAttr::new().state(QpState::INIT).port(settings.port))?;
            self.apply(&QpAttr::new().state(QpState::READY_TO_RECEIVE))?;
            return self.apply(&QpAttr::new().state(QpState::READY_TO_SEND));
        }
        let init = QpAttr::new().state(QpState::INIT).port(settings.port).pkey_index(settings.pkey_index);
        if !T::ADDRESSED {
            return self.apply(&init.access(settings.access));
        }
        self.apply(&init.qkey(settings.qkey))?;
        self.apply(&QpAttr::new().state(QpState::READY_TO_RECEIVE))?;
        let ready = QpAttr::new().state(QpState::READY_TO_SEND).send_psn(self.shared.psn());
        let retries = T::SCALABLE && !self.pd().context().quirks().fixed_rnr_retries;
        self.apply(&if retries { ready.rnr_retries(settings.rnr_retries) } else { ready })
    }

    /// The queue pair's number (QPN), by which peers and completions name it.
    #[doc(alias = "qp_num")]
    pub fn number(&self) -> u32 {
        self.shared.number
    }

    /// The protection domain that the queue pair is in.
    pub fn pd(&self) -> &Pd {
        self.shared.pd()
    }

    /// The longest `&[u8]` that you can post, which is sent inline.
    pub fn max_inline(&self) -> usize {
        self.shared.settings.max_inline.unwrap_or(0) as usize
    }

    /// Lets requests on this queue pair name [`Span`](crate::Span)s of a [`Frozen`](crate::Frozen) or
    /// [`Shared`](crate::Shared) region. It makes no system call. You need no attachment to let a peer
    /// reach a region.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a region of another domain.
    pub fn attach<R: Attachable>(&self, region: &R) -> Result<Attached<R>> {
        Attached::new(&self.shared.attachments, self.pd(), region)
    }

    /// Moves the queue pair to the error state. Every work request in flight then completes, most of them as flushed,
    /// and later posts are refused. EFA may keep the requests until you drop the queue pair.
    #[doc(alias("IBV_QPS_ERR", "drain", "flush"))]
    pub fn fail(&self) {
        self.shared.fail(Cause::Stopped, || error!(QpFailed, "the program stopped it"));
    }

    /// The first cause of the queue pair's failure, or `None` if it is not known to have failed.
    ///
    /// The crate learns of a failure from a completion, a connection event or a device event. While it has seen only
    /// flushed requests, the error says that the cause is not known yet.
    pub fn failure(&self) -> Option<Error> {
        self.shared.failure()
    }

    /// Whether the bytes of one `op` land in local memory in order, so that seeing the last byte proves that all have
    /// arrived. That can be true only for [`Op::Send`], [`Op::Write`] and [`Op::Read`], and never holds in a region
    /// with relaxed ordering.
    #[doc(alias = "ibv_query_qp_data_in_order")]
    pub fn data_in_order(&self, op: Op) -> bool {
        let opcode = match op {
            Op::Send => sys::IBV_WR_SEND,
            Op::Write => sys::IBV_WR_RDMA_WRITE,
            Op::Read => sys::IBV_WR_RDMA_READ,
            _ => return false,
        };
        self.shared.handle.has_data_in_order(opcode)
    }

    /// The C object, valid while `self` lives. C code must not post to it or reset it, unless it is a
    /// [`RawQp`](crate::RawQp). On the [direct path](crate::CqBuilder::direct) that includes `ibv_bind_mw` and
    /// `ibv_wr_*`, since the provider's record of the rings is stale. Querying and modifying it work as usual.
    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.shared.raw()
    }
}

impl QpControl<Datagram> {
    /// Receives the datagrams of a multicast group too, until it leaves or is dropped. This does not tell the network;
    /// [`CmId::join`](crate::CmId::join) does both.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `gid` is a multicast address.
    #[doc(alias = "ibv_attach_mcast")]
    pub fn attach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.shared.attach_multicast(gid, lid)
    }

    /// Undoes [`attach_multicast`](Self::attach_multicast).
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it is not in the group.
    #[doc(alias = "ibv_detach_mcast")]
    pub fn detach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.shared.detach_multicast(gid, lid)
    }
}

impl QpShared {
    pub(crate) fn attach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        self.context().require(Features::MULTICAST, "multicast")?;
        if !gid.ip().is_multicast() {
            return Err(error!(InvalidInput, "{gid} is not a multicast address"));
        }
        let groups = &mut lock(&self.state).groups;
        if !groups.contains(&(gid, lid)) {
            self.handle
                .attach_multicast(&gid.to_c(), lid)
                .map_err(|errno| self.context().failed(errno, "ibv_attach_mcast", format_args!("join {gid}")))?;
            groups.push((gid, lid));
        }
        Ok(())
    }

    pub(crate) fn detach_multicast(&self, gid: Gid, lid: u16) -> Result<()> {
        let groups = &mut lock(&self.state).groups;
        let Some(at) = groups.iter().position(|&group| group == (gid, lid)) else {
            return Err(error!(InvalidInput, "queue pair {} is not in the group {gid}", self.number));
        };
        self.handle
            .detach_multicast(&gid.to_c(), lid)
            .map_err(|errno| self.context().failed(errno, "ibv_detach_mcast", format_args!("leave {gid}")))?;
        groups.swap_remove(at);
        Ok(())
    }
}

debug_as!([T: Transport] QpControl<T>, "QpControl", |this| number: this.number(), transport: T::NAME);
