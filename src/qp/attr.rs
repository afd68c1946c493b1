//! A queue pair's states and attributes.

use std::time::Duration;

use super::path::AhAttr;
use super::settings;
use crate::device::Mtu;
use crate::memory::Access;
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The state of a queue pair.
    #[doc(alias = "ibv_qp_state")]
    QpState(u32) {
        /// The queue pair takes no work requests.
        #[doc(alias = "IBV_QPS_RESET")]
        RESET = sys::IBV_QPS_RESET,
        /// The queue pair takes receives. A connected queue pair is built in this state.
        #[doc(alias = "IBV_QPS_INIT")]
        INIT = sys::IBV_QPS_INIT,
        /// The queue pair receives messages.
        #[doc(alias("RTR", "IBV_QPS_RTR"))]
        READY_TO_RECEIVE = sys::IBV_QPS_RTR,
        /// The queue pair receives and sends.
        #[doc(alias("RTS", "IBV_QPS_RTS"))]
        READY_TO_SEND = sys::IBV_QPS_RTS,
        /// The queue pair finishes the sends that have begun, and holds the rest back.
        #[doc(alias("SQD", "IBV_QPS_SQD"))]
        DRAINING = sys::IBV_QPS_SQD,
        /// A send has failed on an unreliable queue pair.
        #[doc(alias = "IBV_QPS_SQE")]
        SEND_ERROR = sys::IBV_QPS_SQE,
        /// The queue pair has failed.
        #[doc(alias = "IBV_QPS_ERR")]
        ERROR = sys::IBV_QPS_ERR,
    }
}

/// The changes for one call to [`QpControl::modify`](crate::QpControl::modify). You need none of this to connect, which
/// [`QpControl::connect`](crate::QpControl::connect) and a [`CmId`](crate::CmId) do for you.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[doc(alias("ibv_qp_attr", "ibv_qp_attr_mask"))]
pub struct QpAttr {
    pub(crate) mask: u32,
    pub(crate) values: QpInfo,
    pub(super) notify_when_drained: bool,
}

/// A queue pair's attributes. Those that its state or transport does not have mean nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_attr")]
pub struct QpInfo {
    /// The queue pair's state.
    pub state: QpState,
    /// Whether sends are still under way in [`QpState::DRAINING`].
    pub draining: bool,
    /// The local port.
    pub port: u8,
    /// The index of the partition key.
    pub pkey_index: u16,
    /// The Q_Key of a datagram queue pair.
    pub qkey: u32,
    /// What the peer may do.
    pub access: Access,
    /// The way to the peer.
    pub path: AhAttr,
    /// The path's MTU.
    pub mtu: Mtu,
    /// The peer's queue pair.
    pub peer_qp_num: u32,
    /// The next packet sequence number to send.
    pub send_psn: u32,
    /// The next packet sequence number expected.
    pub recv_psn: u32,
    /// READs and atomics that this side can have under way.
    pub read_depth: u8,
    /// READs and atomics that the peer can have under way.
    pub peer_read_depth: u8,
    /// See [`QpBuilder::ack_timeout`](crate::QpBuilder::ack_timeout).
    pub ack_timeout: Duration,
    /// See [`QpBuilder::retries`](crate::QpBuilder::retries).
    pub retries: u8,
    /// See [`QpBuilder::rnr_delay`](crate::QpBuilder::rnr_delay).
    pub rnr_delay: Duration,
    /// See [`QpBuilder::rnr_retries`](crate::QpBuilder::rnr_retries).
    pub rnr_retries: u8,
}

impl QpInfo {
    pub(super) fn from_c(attr: &sys::ibv_qp_attr) -> Self {
        Self {
            state: QpState(attr.qp_state),
            draining: attr.sq_draining != 0,
            port: attr.port_num,
            pkey_index: attr.pkey_index,
            qkey: attr.qkey,
            access: Access::from_bits_truncate(attr.qp_access_flags),
            path: AhAttr::from_c(&attr.ah_attr),
            mtu: Mtu(attr.path_mtu),
            peer_qp_num: attr.dest_qp_num,
            send_psn: attr.sq_psn,
            recv_psn: attr.rq_psn,
            read_depth: attr.max_rd_atomic,
            peer_read_depth: attr.max_dest_rd_atomic,
            ack_timeout: settings::ack_timeout(attr.timeout),
            retries: attr.retry_cnt,
            rnr_delay: settings::rnr_delay(attr.min_rnr_timer),
            rnr_retries: attr.rnr_retry,
        }
    }
}

impl Default for QpInfo {
    fn default() -> Self {
        Self::from_c(&sys::ibv_qp_attr::default())
    }
}

macro_rules! attributes {
    ($($name:ident: $type:ty = $flag:ident,)*) => {
        impl QpAttr {
            $(
                #[doc = concat!("Sets [`QpInfo::", stringify!($name), "`]; `", stringify!($flag), "` in C.")]
                pub fn $name(mut self, $name: $type) -> Self {
                    (self.mask, self.values.$name) = (self.mask | sys::$flag, $name);
                    self
                }
            )*
        }

        /// The setters for the bits of `mask`, with their C names.
        pub(crate) fn names(mask: u32) -> String {
            let all = [$((sys::$flag, concat!(stringify!($name), " (", stringify!($flag), ")")),)*];
            all.into_iter().filter(|(flag, _)| mask & flag != 0).map(|(_, name)| name).collect::<Vec<_>>().join(", ")
        }
    };
}

attributes! {
    state: QpState = IBV_QP_STATE,
    port: u8 = IBV_QP_PORT,
    pkey_index: u16 = IBV_QP_PKEY_INDEX,
    qkey: u32 = IBV_QP_QKEY,
    access: Access = IBV_QP_ACCESS_FLAGS,
    path: AhAttr = IBV_QP_AV,
    mtu: Mtu = IBV_QP_PATH_MTU,
    peer_qp_num: u32 = IBV_QP_DEST_QPN,
    send_psn: u32 = IBV_QP_SQ_PSN,
    recv_psn: u32 = IBV_QP_RQ_PSN,
    read_depth: u8 = IBV_QP_MAX_QP_RD_ATOMIC,
    peer_read_depth: u8 = IBV_QP_MAX_DEST_RD_ATOMIC,
    ack_timeout: Duration = IBV_QP_TIMEOUT,
    retries: u8 = IBV_QP_RETRY_CNT,
    rnr_delay: Duration = IBV_QP_MIN_RNR_TIMER,
    rnr_retries: u8 = IBV_QP_RNR_RETRY,
}

impl QpAttr {
    /// No changes yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// With the move to [`QpState::DRAINING`], asks for a device event once the sends under way have finished.
    pub fn notify_when_drained(mut self) -> Self {
        self.notify_when_drained = true;
        self
    }
}
