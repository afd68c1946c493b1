//! Getting rxe to report the shared receive that a queue pair was filling when it stopped.
//!
//! Linux 6.12's rxe takes a receive out of the shared queue with a message's first packet, and does not flush it. The
//! queue pair keeps it even through a reset, and completes it when it next refuses a request. So the crate connects the
//! queue pair to one of its own, which sends it a request to refuse.
//! `receives_of_connections_that_end_in_mid_message_come_back` shows it.
//!
//! An unreliable queue pair refuses only a WRITE that it has the right to take. With that right, a late packet of its
//! old peer could land after the queue pair has stopped. So its receive stays until the shared queue is closed.

use std::time::Duration;

use super::shared::{QpShared, State};
use crate::completion::Cause;
use crate::datapath::RECV;
use crate::error::Result;
use crate::memory::RemoteSlice;
use crate::sys;
use crate::util::wait::Deadline;

/// The request stays within the machine, and is answered as soon as the kernel's threads have run.
const PATIENCE: Duration = Duration::from_secs(2);

impl QpShared {
    /// Whether it is one of rxe's that may be in the middle of a shared receive.
    pub(super) fn may_hold_receive(&self, state: &State) -> bool {
        let holds = self.context().quirks().holds_shared_receive && self.kind == sys::IBV_QPT_RC;
        holds && self.srq.is_some() && state.has_received
    }

    /// The queue pair is about to be reset or destroyed, as `cause` says. If this fails, the receive stays until its
    /// queue is closed.
    pub(super) fn recover_receive(&self, state: &State, cause: Cause) {
        if self.may_hold_receive(state) {
            // A known cause is what tells the poller that the refusal is the crate's doing.
            if state.ledgers[RECV].cause() == Cause::Unknown {
                state.ledgers[RECV].close(cause);
            }
            let _ = self.refuse_a_request();
        }
    }

    fn refuse_a_request(&self) -> Result<()> {
        let (context, port) = (self.context(), self.settings.port);
        let mut cq = context.cq(2).no_channel().build()?;
        let mut sender = self.pd().qp().port(port).send_depth(1).recv_depth(1).build(&cq, &cq)?;
        let mut target = sender.endpoint()?;
        target.qp_num = self.number;
        sender.connect(&target)?;

        // Both ends have the sender's path. The queue pair gives no rights, so whoever else reaches it gains nothing.
        let (attr, _) = sender.shared().query()?;
        let attr = sys::ibv_qp_attr { qp_access_flags: 0, dest_qp_num: sender.number(), rq_psn: target.psn, ..attr };
        let local = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_ACCESS_FLAGS;
        let path = sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU | sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN;
        let responder = path | sys::IBV_QP_MAX_DEST_RD_ATOMIC | sys::IBV_QP_MIN_RNR_TIMER;
        let advance =
            |qp_state, mask| self.handle.modify(&sys::ibv_qp_attr { qp_state, ..attr }, mask | sys::IBV_QP_STATE);
        self.set_reset()
            .and_then(|()| advance(sys::IBV_QPS_INIT, local))
            .and_then(|()| advance(sys::IBV_QPS_RTR, responder))
            .map_err(|errno| context.failed(errno, "ibv_modify_qp", "recover a shared receive"))?;

        sender.write((), RemoteSlice::new(0, 0, 0)?, 0)?;
        // rxe completes the receive before it answers.
        let deadline = Deadline::after(Some(PATIENCE));
        while cq.poll()?.is_empty() && !deadline.has_passed() {
            std::thread::sleep(Duration::from_micros(50));
        }
        Ok(())
    }
}
