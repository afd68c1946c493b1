//! Calling `rdma_connect`, and keeping a timeout where that call does not.
//!
//! siw opens its TCP connection inside the call, and nothing but a signal ends it early. Against a host that drops
//! packets it lasts two minutes, and so does destroying the identifier or the queue pair meanwhile. So a thread makes
//! the call, and is left with both if the time passes. Destroying them also waits, up to 10 s, for the answer to a
//! request that has gone out, and that too is left to a thread.

use std::ptr::NonNull;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::channel::{Entry, EventChannel, Stage};
use super::id::Raw;
use crate::device::Protocol;
use crate::qp::QpShared;
use crate::sys;
use crate::util::{Object, Ownership, check};

/// # Safety
/// The identifier is alive and used by nothing else, and the private data outlives the call.
pub(super) unsafe fn connect(id: *mut sys::rdma_cm_id, parameters: &mut sys::rdma_conn_param) -> Result<(), i32> {
    // After a signal siw starts its TCP connection over, from a port that the first attempt may still hold.
    // SAFETY: the caller's promise.
    crate::util::wait::uninterrupted(|| check(unsafe { sys::rdma_connect(id, parameters) }))
}

/// The arguments of the call, and what must outlive it.
struct Call {
    id: *mut sys::rdma_cm_id,
    parameters: sys::rdma_conn_param,
    private_data: Vec<u8>,
    _qp: Arc<QpShared>,
}

// SAFETY: librdmacm's identifiers may be used from any thread, and the parameters' pointer is replaced before use.
unsafe impl Send for Call {}

impl Call {
    fn make(mut self) -> Result<(), i32> {
        self.parameters.private_data = self.private_data.as_ptr().cast();
        // SAFETY: the promise made to `connect_within`.
        unsafe { connect(self.id, &mut self.parameters) }
    }
}

/// A request that has been given up, but that the kernel is still busy with.
pub(super) struct Overdue {
    call: Option<JoinHandle<()>>,
    qp: Arc<QpShared>,
}

/// Whether the kernel may hold on to a request of this queue pair's.
pub(super) fn may_linger(qp: &QpShared) -> bool {
    qp.context().capabilities().protocol == Protocol::IWARP
}

impl Entry {
    /// Notes that nobody waits for an answer any more. The identifier is the crate's to destroy.
    pub(super) fn stop_waiting(&mut self) {
        let qp = self.qp.as_ref().filter(|_| self.stage == Stage::Connecting).and_then(|link| link.upgrade());
        if let Some(qp) = qp.filter(|qp| may_linger(qp)) {
            self.overdue = Some(Overdue { call: None, qp });
        }
    }
}

/// Like [`connect`], for at most `limit`.
///
/// # Safety
/// The identifier is the crate's to destroy. Until an [`Overdue`] call has ended it keeps its channel, and is destroyed
/// only through that.
pub(super) unsafe fn connect_within(
    id: Raw,
    (qp, mut parameters, private_data): (&Arc<QpShared>, sys::rdma_conn_param, &[u8]),
    limit: Duration,
) -> Result<Result<(), i32>, Overdue> {
    let call = Call { id: id.get(), parameters, private_data: private_data.to_vec(), _qp: qp.clone() };
    let (sender, receiver) = mpsc::channel();
    let Ok(thread) = thread::Builder::new().name("rdma-connect".into()).spawn(move || {
        let _ = sender.send(call.make());
    }) else {
        // SAFETY: the identifier is alive and locked, and the private data is borrowed.
        return Ok(unsafe { connect(id.get(), &mut parameters) });
    };
    let Ok(called) = receiver.recv_timeout(limit) else { return Err(Overdue { call: Some(thread), qp: qp.clone() }) };
    let _ = thread.join();
    Ok(called)
}

impl Overdue {
    /// Destroys the identifier once the call has ended. Without a thread to wait for that, it is leaked.
    ///
    /// # Safety
    /// `id` is that of the call, is on `channel`, and is given up.
    pub(super) unsafe fn then_destroy(self, id: NonNull<sys::rdma_cm_id>, channel: &EventChannel) {
        let (id, channel) = (Object::adopt(id, Ownership::Owned), std::mem::ManuallyDrop::new(channel.clone()));
        let _ = thread::Builder::new().name("rdma-connect".into()).spawn(move || {
            drop(self.call.map(JoinHandle::join));
            // SAFETY: the identifier has no entry, so its events are only acknowledged, which this waits for.
            if id.destroy(|id| unsafe { sys::rdma_destroy_id(id) }) {
                drop(std::mem::ManuallyDrop::into_inner(channel));
            }
            drop(self.qp);
        });
    }
}
