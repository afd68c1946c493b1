//! Querying and modifying a queue pair's attributes.

use std::time::Duration;

use super::ah::AhAttr;
use super::control::QpControl;
use super::{settings, transition};
use crate::device::{Features, Mtu};
use crate::error::{Result, error};
use crate::memory::Access;
use crate::request::Transport;
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The state of a queue pair.
    #[doc(alias = "ibv_qp_state")]
    QpState(u32) {
        /// It takes no requests.
        #[doc(alias = "IBV_QPS_RESET")]
        RESET = sys::IBV_QPS_RESET,
        /// It takes receives. A connected queue pair is built in this state.
        #[doc(alias = "IBV_QPS_INIT")]
        INIT = sys::IBV_QPS_INIT,
        /// It receives.
        #[doc(alias("RTR", "IBV_QPS_RTR"))]
        READY_TO_RECEIVE = sys::IBV_QPS_RTR,
        /// It receives and sends.
        #[doc(alias("RTS", "IBV_QPS_RTS"))]
        READY_TO_SEND = sys::IBV_QPS_RTS,
        /// It finishes the sends that have begun, and holds the rest back.
        #[doc(alias("SQD", "IBV_QPS_SQD"))]
        DRAINING = sys::IBV_QPS_SQD,
        /// A send has failed on an unreliable queue pair.
        #[doc(alias = "IBV_QPS_SQE")]
        SEND_ERROR = sys::IBV_QPS_SQE,
        /// It has failed.
        #[doc(alias = "IBV_QPS_ERR")]
        ERROR = sys::IBV_QPS_ERR,
    }
}

/// Changes for [`QpControl::modify`]. Connecting needs none of this: see [`QpControl::connect`].
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
#[doc(alias("ibv_qp_attr", "ibv_qp_attr_mask"))]
pub struct QpAttr {
    pub(crate) mask: u32,
    pub(crate) values: QpInfo,
    notify_when_drained: bool,
}

/// A queue pair's attributes. Those that its state or transport does not have mean nothing.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_attr")]
pub struct QpInfo {
    /// Its state.
    pub state: QpState,
    /// Whether sends are still under way in [`QpState::DRAINING`].
    pub draining: bool,
    /// Its port.
    pub port: u8,
    /// Its partition.
    pub pkey_index: u16,
    /// The key of its datagrams.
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
    /// READs and atomics that it can have under way.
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
    fn from_c(attr: &sys::ibv_qp_attr) -> Self {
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

impl<T: Transport> QpControl<T> {
    /// Asks the device for the queue pair's state and attributes.
    ///
    /// # Errors
    /// If the device has failed.
    #[doc(alias = "ibv_query_qp")]
    pub fn query(&self) -> Result<QpInfo> {
        self.shared().query().map(|(attr, _)| QpInfo::from_c(&attr))
    }

    /// Changes the state, attributes, or both. [`QpState::ERROR`] does what [`fail`](Self::fail) does. Sends
    /// that were held back while [`QpState::DRAINING`] go out on rxe only with the next post.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming the attributes that are missing, not allowed in this
    /// transition, or out of range, and for [`QpState::RESET`], which is [`Qp::reset`](crate::Qp::reset);
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on iWARP, and for [`QpState::DRAINING`] on mlx5;
    /// [`QpFailed`](crate::ErrorKind::QpFailed).
    #[doc(alias = "ibv_modify_qp")]
    pub fn modify(&self, changes: &QpAttr) -> Result<()> {
        let target = (changes.mask & sys::IBV_QP_STATE != 0).then_some(changes.values.state);
        match target {
            Some(QpState::ERROR) => {
                self.fail();
                return Ok(());
            }
            Some(QpState::RESET) => return Err(error!(InvalidInput, "to reset a queue pair, call Qp::reset")),
            _ => {}
        }
        self.pd().context().require(Features::CONNECT_BY_HAND, "changing a queue pair by hand; use a CmId")?;
        if self.failure().is_none() {
            let from = self.shared().last_state()?;
            transition::check_mask(T::TYPE, from, target.unwrap_or(from), changes.mask)?;
        }
        self.apply(changes)
    }

    /// Makes changes whose transition is known to be allowed.
    pub(crate) fn apply(&self, changes: &QpAttr) -> Result<()> {
        let (context, QpAttr { mask, values, notify_when_drained }) = (self.pd().context(), changes);
        transition::check_values(context, self.shared().settings.port, changes)?;
        let attr = sys::ibv_qp_attr {
            qp_state: values.state.0,
            port_num: values.port,
            pkey_index: values.pkey_index,
            qkey: values.qkey,
            qp_access_flags: values.access.to_c(),
            ah_attr: if mask & sys::IBV_QP_AV == 0 {
                Default::default()
            } else {
                self.with_own_gid(values.path)?.to_c(context)?
            },
            path_mtu: values.mtu.0,
            dest_qp_num: values.peer_qp_num,
            sq_psn: values.send_psn,
            rq_psn: values.recv_psn,
            max_rd_atomic: values.read_depth,
            max_dest_rd_atomic: values.peer_read_depth,
            timeout: settings::ack_timeout_code(values.ack_timeout),
            retry_cnt: values.retries,
            min_rnr_timer: settings::rnr_delay_code(values.rnr_delay),
            rnr_retry: values.rnr_retries,
            en_sqd_async_notify: (*notify_when_drained).into(),
            ..Default::default()
        };
        let notify = if *notify_when_drained { sys::IBV_QP_EN_SQD_ASYNC_NOTIFY } else { 0 };
        self.shared().modify(&attr, mask | notify, |errno| transition::refusal(context, errno, changes))?;
        if mask & sys::IBV_QP_STATE != 0 && values.state == QpState::READY_TO_SEND {
            self.shared().open();
        }
        Ok(())
    }
}
