//! Querying and modifying a queue pair.

use super::attr::{QpAttr, QpInfo, QpState};
use super::control::QpControl;
use super::{settings, transition};
use crate::device::Features;
use crate::error::{Result, error};
use crate::request::Transport;
use crate::sys;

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
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on iWARP and EFA, and for [`QpState::DRAINING`] on mlx5;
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
        let advice = if T::ADDRESSED { "build a new one" } else { "use a CmId" };
        self.pd().context().require(Features::CONNECT_BY_HAND, &format!("changing a queue pair by hand; {advice}"))?;
        if self.failure().is_none() {
            let from = QpState(self.shared().last_state()?);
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
