//! The two halves of a queue pair.

use std::ops::Deref;

use super::control::QpControl;
use super::posting::{receiving, sending};
use crate::datapath::{RECV, Receiver, SEND, Sender};
use crate::request::{Reliable, Transport};
use crate::util::{debug_as, lock};

/// The half of a queue pair that sends, writes and reads; from [`Qp::split`](crate::Qp::split). It derefs to the
/// queue pair's [`QpControl`].
pub struct SendQueue<T: Transport = Reliable> {
    pub(super) sender: Sender,
    pub(super) control: QpControl<T>,
}

sending!(SendQueue);

impl<T: Transport> SendQueue<T> {
    pub(super) fn new(control: QpControl<T>) -> Self {
        let qp = control.shared();
        let (ledger, limits) = (lock(&qp.state).ledgers[SEND].clone(), (qp.send_limits(), qp.can_read.clone()));
        Self { sender: Sender::new(qp.clone(), ledger, limits, qp.settings.signal_all), control }
    }
}

impl<T: Transport> Deref for SendQueue<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

debug_as!([T: Transport] SendQueue<T>, "SendQueue", |this| qp: this.number(), depth: this.sender.ledger().depth());

/// The half of a queue pair that receives; from [`Qp::split`](crate::Qp::split). It derefs to the queue pair's
/// [`QpControl`].
pub struct RecvQueue<T: Transport = Reliable> {
    pub(super) receiver: Receiver,
    control: QpControl<T>,
}

receiving!(RecvQueue);

impl<T: Transport> RecvQueue<T> {
    pub(super) fn new(control: QpControl<T>) -> Self {
        let qp = control.shared();
        let ledger = lock(&qp.state).ledgers[RECV].clone();
        Self { receiver: Receiver::new(qp.clone(), ledger, &qp.attachments, qp.settings.max_recv_sge), control }
    }
}

impl<T: Transport> Deref for RecvQueue<T> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}

debug_as!([T: Transport] RecvQueue<T>, "RecvQueue", |this| qp: this.number(), depth: this.receiver.ledger().depth());
