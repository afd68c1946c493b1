//! Keeping a timeout on iWARP, where the kernel's calls have none.
//!
//! siw opens its TCP connection inside `rdma_connect`, and only a signal ends that early. Against a host that drops
//! packets the call lasts two minutes, and destroying the identifier or the queue pair meanwhile blocks just as long.
//! Once the request has gone out, destroying them still waits up to 10 s for the answer. Both waits are left to
//! threads.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::handle::IdHandle;
use super::handshake::describe;
use crate::device::Protocol;
use crate::qp::QpShared;

/// A connection request that has been given up, but that the kernel is still busy with.
pub(super) struct Overdue {
    /// The thread that is still inside `rdma_connect`, if any.
    call: Option<JoinHandle<()>>,
    qp: Arc<QpShared>,
}

/// Whether the kernel may hold on to a request. A borrowed identifier cannot be left to a thread.
fn may_linger(id: &IdHandle, qp: &QpShared) -> bool {
    id.is_owned() && qp.context().capabilities().protocol == Protocol::IWARP
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Option<JoinHandle<()>> {
    thread::Builder::new().name("rdma-connect".into()).spawn(work).ok()
}

/// Calls `rdma_connect`, and waits for at most `limit` for it to return.
pub(super) fn connect_within(
    id: &Arc<IdHandle>,
    qp: &Arc<QpShared>,
    data: &[u8],
    limit: Option<Duration>,
) -> Result<Result<(), i32>, Overdue> {
    let Some(limit) = limit.filter(|_| may_linger(id, qp)) else { return Ok(id.connect(describe(qp, None), data)) };
    let ((sender, receiver), held) = (mpsc::channel(), (id.clone(), qp.clone(), data.to_vec()));
    let call = move || {
        let (id, qp, data) = &held;
        let _ = sender.send(id.connect(describe(qp, None), data));
    };
    let Some(call) = spawn(call) else { return Ok(id.connect(describe(qp, None), data)) };
    let Ok(outcome) = receiver.recv_timeout(limit) else { return Err(Overdue { call: Some(call), qp: qp.clone() }) };
    let _ = call.join();
    Ok(outcome)
}

impl Overdue {
    /// For a request that has gone out, and whose answer nobody waits for any more.
    pub(super) fn unanswered(id: &IdHandle, qp: Arc<QpShared>) -> Option<Self> {
        may_linger(id, &qp).then(|| Self { call: None, qp })
    }

    /// Has a thread destroy the identifier, and then release the queue pair.
    pub(super) fn destroy_later(self, id: Arc<IdHandle>) {
        // If no thread can be started, the identifier is leaked rather than waited for.
        let id = std::mem::ManuallyDrop::new(id);
        spawn(move || {
            drop(self.call.map(JoinHandle::join));
            drop(std::mem::ManuallyDrop::into_inner(id));
            drop(self.qp);
        });
    }
}
