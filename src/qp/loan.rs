//! Lending a buffer to a peer through a memory window.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::shared::QpShared;
use crate::datapath::{RECV, Sender};
use crate::error::{Refused, Result, error};
use crate::ledger::Binding;
use crate::memory::{Access, Buf, Mw, MwType, RemoteSlice};
use crate::util::{debug_as, lock};

/// A [`Buf`] that a peer can read or write through a memory window; from [`SendQueue::lend`](crate::SendQueue::lend).
///
/// Send the peer [`remote`](Self::remote). When the peer has finished, [`reclaim`](Self::reclaim) closes the window and
/// gives you the buffer back. Dropping the loan closes the window too, and frees the buffer once every work request on
/// the window has completed.
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let mut contexts = Device::list()?.into_iter().filter_map(|device| device.open().ok());
/// # let Some(context) = contexts.find(|context| context.capabilities().has(Features::WINDOWS_TYPE_2 | Features::CONNECT_BY_HAND)) else { return Ok(()) };
/// # let (pd, mut cq) = (context.alloc_pd()?, context.cq(64).build()?);
/// # let (mut qp, mut peer) = (pd.qp().build(&cq, &cq)?, pd.qp().build(&cq, &cq)?);
/// # qp.connect(&peer.endpoint()?)?;
/// # peer.connect(&qp.endpoint()?)?;
/// let mut finish = || cq.wait_one(timeout)?.status();
/// let loan = qp.lend(pd.alloc_mw(MwType::Two)?, pd.alloc(6)?.into_buf()?, Access::REMOTE_WRITE, 0)?;
/// finish()?;
/// peer.write(b"filled", loan.remote(), 0)?;
/// finish()?;
/// qp.recall(&loan, 0)?;
/// finish()?;
/// let (buf, window) = loan.reclaim()?;
/// assert!(*buf == *b"filled" && window.is_some());
/// # Ok::<(), Error>(())
/// ```
#[must_use]
pub struct Loan(pub(super) Arc<Binding>);

impl Loan {
    pub(super) fn new(
        (sender, qp): (&mut Sender, &QpShared),
        parts: (Mw, Buf),
        access: Access,
        token: u64,
    ) -> Result<Self, Refused<(Mw, Buf)>> {
        if let Err(error) = qp.cqs.iter().try_for_each(|cq| cq.handle.refuse_direct("memory windows")) {
            return Err(Refused { error, value: parts });
        }
        let binding = sender.bind(parts, access, token, &qp.cqs[RECV].windows)?;
        if binding.kind == MwType::Two {
            qp.cqs[RECV].watch_window(&binding);
        }
        let bindings = &mut lock(&qp.state).bindings;
        bindings.retain(|binding| binding.strong_count() > 0);
        bindings.push(Arc::downgrade(&binding));
        Ok(Self(binding))
    }

    /// The address, length and rkey that the peer needs. You can send them in the very next work request, without
    /// waiting for the loan's completion.
    pub fn remote(&self) -> RemoteSlice {
        self.0.remote
    }

    /// Takes the buffer back, with no copy. The peer can no longer reach it.
    ///
    /// You get the window back too, for the next loan, if it is known to be closed. That is so once you have polled the
    /// completion of a [`recall`](crate::SendQueue::recall), or of the peer's
    /// [invalidating](crate::Request::invalidate) SEND. Otherwise this call deallocates the window, which takes a
    /// system call.
    ///
    /// # Errors
    /// [`Busy`](crate::ErrorKind::Busy) until you have polled the completions of `lend` and of any `recall`.
    pub fn reclaim(self) -> Result<(Buf, Option<Mw>), Refused<Self>> {
        // Only the loan can start a request, so the count cannot rise for one.
        if Arc::strong_count(&self.0) > 1 {
            let error = error!(Busy, "cannot reclaim a loan before its lend and recall have completed: poll for them");
            return Err(Refused { error, value: self });
        }
        fence(Ordering::Acquire);
        let Some((window, buf)) = self.0.release() else {
            let error = error!(Busy, "cannot reclaim a loan: the device keeps its window open");
            return Err(Refused { error, value: self });
        };
        Ok((buf, Some(window).filter(|window| !window.as_raw().is_null())))
    }
}

debug_as!([] Loan, "Loan", |this| remote: this.remote());
