//! A queue pair's failure: stopping the device, keeping the first cause, and telling the pollers.

use std::sync::Arc;

use super::attr::QpState;
use super::shared::{Failure, QpShared, State, WeakQp};
use crate::completion::{Cause, Cqe, Op, Status};
use crate::device::{DeviceEventKind, Protocol, Watcher};
use crate::error::{Error, ErrorKind, error};
use crate::ledger::{Ledger, Notice, Owner, PostFailure, Progress, QueuePair};
use crate::provider::efa_status;
use crate::sys;
use crate::util::{lock, trace};

impl WeakQp {
    /// Fails the queue pair because its connection has ended.
    pub(crate) fn fail(&self, error: impl FnOnce() -> Error) {
        if let Some(qp) = self.qp.upgrade() {
            qp.fail_if(|state| state.epoch == self.epoch, Cause::Connection, error);
        }
    }
}

impl Owner for QpShared {
    fn request_failed(&self, ledger: &Ledger, op: Op, entry: &mut Cqe) -> Option<Arc<Ledger>> {
        // A reset gives the queue pair new ledgers.
        let is_current = |state: &State| state.ledgers.iter().any(|current| std::ptr::eq(&**current, ledger));
        if self.context().quirks().vague_statuses {
            entry.status = efa_status(entry.status, entry.vendor_error);
        }
        let status = Status(entry.status);
        // Any peer can send a datagram that is too long, so that must not stop a queue pair which the device keeps
        // going.
        let is_long_datagram = (self.kind, op, status) == (sys::IBV_QPT_UD, Op::Recv, Status::LOCAL_LENGTH);
        // SRD is specified to go on after whatever the peer or the network does. After a local error the device is
        // asked.
        let is_scalable = self.kind == sys::IBV_QPT_DRIVER;
        let is_local = matches!(
            status,
            Status::LOCAL_LENGTH | Status::LOCAL_OPERATION | Status::LOCAL_PROTECTION | Status::GENERAL
        );
        let is_working = || self.device_state() == Some(QpState::READY_TO_SEND);
        if status == Status::FLUSHED {
            self.fail_if(is_current, Cause::Unknown, || unexplained(self));
        } else if !((is_scalable && !is_local) || ((is_scalable || is_long_datagram) && is_working())) {
            self.fail_if(is_current, Cause::Request(status), || status.error(op, entry.qp_num, entry.vendor_error));
        }
        None
    }
}

fn unexplained(qp: &QpShared) -> Error {
    error!(
        QpFailed,
        "{} stopped queue pair {} and has given no reason yet (most likely the connection ended, the peer broke access \
         rights, or a request failed whose completion is still to be polled)",
        qp.context().name(),
        qp.number
    )
}

impl QpShared {
    pub(crate) fn fail(&self, cause: Cause, error: impl FnOnce() -> Error) {
        self.fail_if(|_| true, cause, error);
    }

    /// Does nothing unless the failure `is_current`, which one from before a reset is not. `error` is called before the
    /// queues are closed, so it must run none of the application's code, which rules out tracing.
    fn fail_if(&self, is_current: impl FnOnce(&State) -> bool, cause: Cause, error: impl FnOnce() -> Error) {
        if self.handle.object().is_forked() {
            return;
        }
        let mut state = lock(&self.state);
        if !is_current(&state) {
            return;
        }
        let stopped = state.is_stopped();
        let is_news =
            state.failure.as_ref().is_none_or(|first| first.cause == Cause::Unknown && cause.explains_a_flush());
        let news = is_news.then(error);
        if let Some(error) = news.clone() {
            state.failure = Some(Failure { cause, error, stopped });
            state.ledgers.iter().for_each(|ledger| ledger.close(cause));
        }
        let may_be_removed = !stopped && self.flush(&mut state) == Err(libc::EIO);
        drop(state);
        // A subscriber may panic or ask for the failure, so it hears only now.
        match (news, cause) {
            (Some(_error), Cause::Request(_) | Cause::Event(_) | Cause::Post) => {
                trace!(warn, qp = self.number, error = %_error, "queue pair failed")
            }
            (Some(_error), _) => trace!(debug, qp = self.number, error = %_error, "queue pair stopped"),
            (None, _) => {}
        }
        if may_be_removed {
            self.context().notice_removal();
        }
    }

    /// Moves a queue pair that has failed to the error state, and tells the pollers.
    ///
    /// After an error the device may go on. The next failure tries again, and so does dropping the queue pair.
    fn flush(&self, state: &mut State) -> Result<(), i32> {
        let (context, Some(failure)) = (self.context(), &mut state.failure) else { return Ok(()) };
        // A device that has failed writes no more entries, though mlx5's driver still accepts the move.
        let is_dead = context.dispatcher().has_failed();
        self.set_state(sys::IBV_QPS_ERR).or_else(|errno| if is_dead { Ok(()) } else { Err(errno) })?;
        failure.stopped = true;
        let flushes = !(is_dead || context.quirks().stops_without_flushing);
        let progress = if flushes { Progress::Flushing } else { Progress::Stopped };
        for (ledger, cq) in state.ledgers.iter().zip(&self.cqs).filter(|(ledger, _)| ledger.depth() > 0) {
            cq.notify(Notice { progress, ledger: ledger.clone(), qp_num: self.number, _reservation: None, _srq: None });
        }
        Ok(())
    }

    fn device_state(&self) -> Option<QpState> {
        self.query().ok().map(|(attr, _)| QpState(attr.qp_state))
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        let known = || lock(&self.state).failure.as_ref().map(|failure| (failure.cause, failure.error.clone()));
        let (cause, error) = known()?;
        if cause != Cause::Unknown {
            return Some(error);
        }
        // A card reports a peer's fault by an event alone.
        self.context().read_events();
        known().map(|(_, error)| error)
    }

    fn has_failed(&self, op: Op, cause: &Error) -> Error {
        cause.retold(ErrorKind::QpFailed, format!("cannot post {op}: queue pair {} has failed: {cause}", self.number))
    }
}

impl QueuePair for QpShared {
    /// For a request that was posted as the queue pair failed. Neither siw nor, for a receive, rxe flushes it, and only
    /// a notice brings back an unsignalled one. A batch finds the queue closed before the connection too.
    fn flush_again(&self) {
        if !self.handle.object().is_forked() {
            let _ = self.flush(&mut lock(&self.state));
        }
    }

    fn post_failed(&self, PostFailure { errno, call, .. }: PostFailure) {
        let name = self.context().name();
        self.fail(Cause::Post, || Error::os(errno, call, format_args!("post a request on {name}")));
        self.flush_again();
    }

    /// cxgb4's and erdma's providers refuse whatever is posted once the peer has closed the connection, with a bare
    /// error number.
    fn refused(&self, op: Op, PostFailure { errno, call, .. }: PostFailure) -> Error {
        let is_iwarp = self.context().capabilities().protocol == Protocol::IWARP;
        match self.device_state() {
            Some(QpState::ERROR | QpState::SEND_ERROR) => self.fail(Cause::Unknown, || unexplained(self)),
            // This is what iWARP calls a connection that is closing.
            Some(QpState::DRAINING) if is_iwarp => self.fail(Cause::Unknown, || unexplained(self)),
            _ => {}
        }
        match self.failure() {
            Some(cause) => self.has_failed(op, &cause),
            None => self.context().failed(errno, call, format_args!("post {op}")),
        }
    }

    fn closed(&self, op: Op, depth: u32) -> Error {
        if let Err(error) = self.handle.object().refuse_forked(format_args!("post {op}")) {
            return error;
        }
        match (op, self.failure()) {
            (Op::Recv, _) if self.has_srq() => {
                error!(InvalidInput, "cannot post a receive: this queue pair takes them from its Srq; post it there")
            }
            _ if depth == 0 => error!(InvalidInput, "cannot post {op}: that queue was created with a depth of 0"),
            (_, Some(cause)) => self.has_failed(op, &cause),
            (_, None) => error!(
                NotConnected,
                "cannot post {op}: queue pair {} is not connected yet (connect it with QpControl::connect or a CmId, \
                 and with events wait for Established)",
                self.number
            ),
        }
    }
}

impl Watcher for QpShared {
    fn failed(&self, event: DeviceEventKind) {
        let name = self.context().name();
        if event != DeviceEventKind::DEVICE_FATAL {
            return self.fail(Cause::Event(event), || error!(QpFailed, "{name} reported: {event}"));
        }
        self.fail(Cause::Event(event), || error!(DeviceFailed, "{name} has failed, or was removed"));
        // It may have failed earlier, and its pollers may be waiting for flushes that will not come now.
        self.flush_again();
    }
}
