//! Asynchronous events: what a device reports outside of completions.

use std::fmt;

use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The kind of a [`DeviceEvent`]. `Display` gives rdma-core's description of it.
    #[doc(alias("ibv_event_type", "ibv_event_type_str"))]
    DeviceEventKind(u32) {
        /// A completion queue overflowed. Polling it fails from now on.
        #[doc(alias = "IBV_EVENT_CQ_ERR")]
        CQ_ERROR = sys::IBV_EVENT_CQ_ERR,
        /// A queue pair has failed.
        #[doc(alias = "IBV_EVENT_QP_FATAL")]
        QP_FATAL = sys::IBV_EVENT_QP_FATAL,
        /// A queue pair has failed because the peer sent an invalid request.
        #[doc(alias = "IBV_EVENT_QP_REQ_ERR")]
        QP_REQUEST_ERROR = sys::IBV_EVENT_QP_REQ_ERR,
        /// A queue pair has failed because the peer tried to use memory that it has no right to.
        #[doc(alias = "IBV_EVENT_QP_ACCESS_ERR")]
        QP_ACCESS_ERROR = sys::IBV_EVENT_QP_ACCESS_ERR,
        /// A queue pair that is not yet ready to send got its first packet.
        #[doc(alias = "IBV_EVENT_COMM_EST")]
        COMMUNICATION_ESTABLISHED = sys::IBV_EVENT_COMM_EST,
        /// A send queue has drained after the move to [`QpState::DRAINING`](crate::QpState::DRAINING).
        #[doc(alias = "IBV_EVENT_SQ_DRAINED")]
        SEND_QUEUE_DRAINED = sys::IBV_EVENT_SQ_DRAINED,
        /// A connection moved to its alternate path.
        #[doc(alias = "IBV_EVENT_PATH_MIG")]
        PATH_MIGRATED = sys::IBV_EVENT_PATH_MIG,
        /// A connection could not move to its alternate path.
        #[doc(alias = "IBV_EVENT_PATH_MIG_ERR")]
        PATH_MIGRATION_ERROR = sys::IBV_EVENT_PATH_MIG_ERR,
        /// The device has failed, and with it every queue pair.
        #[doc(alias = "IBV_EVENT_DEVICE_FATAL")]
        DEVICE_FATAL = sys::IBV_EVENT_DEVICE_FATAL,
        /// A port came up.
        #[doc(alias = "IBV_EVENT_PORT_ACTIVE")]
        PORT_ACTIVE = sys::IBV_EVENT_PORT_ACTIVE,
        /// A port went down.
        #[doc(alias = "IBV_EVENT_PORT_ERR")]
        PORT_ERROR = sys::IBV_EVENT_PORT_ERR,
        /// A port's LID changed.
        #[doc(alias = "IBV_EVENT_LID_CHANGE")]
        LID_CHANGED = sys::IBV_EVENT_LID_CHANGE,
        /// A port's partition keys changed.
        #[doc(alias = "IBV_EVENT_PKEY_CHANGE")]
        PKEY_CHANGED = sys::IBV_EVENT_PKEY_CHANGE,
        /// A port's subnet manager changed.
        #[doc(alias = "IBV_EVENT_SM_CHANGE")]
        SM_CHANGED = sys::IBV_EVENT_SM_CHANGE,
        /// A shared receive queue has failed.
        #[doc(alias = "IBV_EVENT_SRQ_ERR")]
        SRQ_ERROR = sys::IBV_EVENT_SRQ_ERR,
        /// A shared receive queue holds fewer receives than its limit.
        #[doc(alias = "IBV_EVENT_SRQ_LIMIT_REACHED")]
        SRQ_LIMIT_REACHED = sys::IBV_EVENT_SRQ_LIMIT_REACHED,
        /// A failed queue pair will take no more receives from its shared receive queue.
        #[doc(alias = "IBV_EVENT_QP_LAST_WQE_REACHED")]
        LAST_REQUEST_REACHED = sys::IBV_EVENT_QP_LAST_WQE_REACHED,
        /// The subnet manager asks clients to register again.
        #[doc(alias = "IBV_EVENT_CLIENT_REREGISTER")]
        CLIENT_REREGISTER = sys::IBV_EVENT_CLIENT_REREGISTER,
        /// A port's GID table changed.
        #[doc(alias = "IBV_EVENT_GID_CHANGE")]
        GID_CHANGED = sys::IBV_EVENT_GID_CHANGE,
        /// The speed of one or more ports changed. Older C headers have no name for this event.
        SPEED_CHANGED = sys::IBV_EVENT_WQ_FATAL + 1,
    }
}

impl fmt::Display for DeviceEventKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&sys::event_text(self.0))
    }
}

/// Identifies a completion queue in an event. A later queue may get the same value once this one is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(crate) usize);

/// Identifies a shared receive queue in an event. A later queue may get the same value once this one is dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SrqId(pub(crate) usize);

/// What a [`DeviceEvent`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Subject {
    /// The whole device, or an object that this crate has no type for.
    Device,
    /// The port with this number.
    Port(u8),
    /// The queue pair with this number.
    Qp(u32),
    /// A completion queue.
    Cq(CqId),
    /// A shared receive queue.
    Srq(SrqId),
}

/// An asynchronous event; from [`Context::events`](crate::Context::events). The crate has already acknowledged it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_async_event", "ibv_ack_async_event"))]
pub struct DeviceEvent {
    /// What happened.
    pub kind: DeviceEventKind,
    /// The object that it happened to.
    pub subject: Subject,
}
