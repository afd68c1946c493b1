//! Control frames as SENDs on a connection of their own, so that rdma_cm clients need no TCP.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rdma_verbs::cm::CmId;
use rdma_verbs::completion::Op;
use rdma_verbs::cq::Cq;
use rdma_verbs::memory::{Buf, Pd};
use rdma_verbs::qp::Qp;

use super::message::{MAGIC, MAX_FRAME};
use super::wire::Wire;
use crate::units::printable;

/// The ends take turns, and no turn has more than a few frames.
const DEPTH: u32 = 8;

/// The private data of a connection request: the magic number, then a test's ticket, or 0 for a control connection.
pub fn greeting(ticket: u64) -> Vec<u8> {
    [&MAGIC[..], &ticket.to_be_bytes()].concat()
}

pub fn ticket(greeting: &[u8]) -> Option<u64> {
    greeting.strip_prefix(&MAGIC)?.first_chunk().map(|bytes| u64::from_be_bytes(*bytes))
}

pub struct RdmaWire {
    id: CmId,
    qp: Qp,
    cq: Cq,
    free: Vec<Buf>,
    unread: VecDeque<Buf>,
    broken: Option<rdma_verbs::Error>,
}

impl RdmaWire {
    fn new(id: CmId, pd: &Pd) -> Result<Self> {
        let cq = pd.context().cq(2 * DEPTH).build()?;
        let mut qp = pd.qp().send_depth(DEPTH).recv_depth(DEPTH).build(&cq, &cq)?;
        let mut free = pd.alloc(2 * DEPTH as usize * MAX_FRAME)?.into_bufs(MAX_FRAME)?;
        free.drain(DEPTH as usize..).try_for_each(|buf| qp.recv(buf, 0))?;
        Ok(Self { id, qp, cq, free, unread: VecDeque::new(), broken: None })
    }

    pub fn connect(id: CmId, pd: &Pd, timeout: Duration) -> Result<Self> {
        let wire = Self::new(id, pd)?;
        match wire.id.connect(&wire.qp, &greeting(0), timeout) {
            // The crate's own errors explain a rejection that has no reason, or is for the MTU.
            Err(error) if error.errno().is_none() && error.private_data().iter().any(|&byte| byte != 0) => {
                let reason = String::from_utf8_lossy(error.private_data());
                bail!("the server turned this client away: {}", printable(reason.trim_end_matches('\0')))
            }
            connected => connected?,
        };
        Ok(wire)
    }

    pub fn accept(id: CmId, pd: &Pd, timeout: Duration) -> Result<Self> {
        let wire = Self::new(id, pd)?;
        wire.id.accept(&wire.qp, &[], timeout)?;
        Ok(wire)
    }

    /// Sorts the completions that are ready. The queue is left armed.
    fn reap(&mut self) -> Result<()> {
        loop {
            let mut any = false;
            for done in self.cq.wait(Duration::ZERO)? {
                any = true;
                match (done.status(), done.op()) {
                    (Err(error), _) => drop(self.broken.get_or_insert(error)),
                    (Ok(()), Op::Recv) => self.unread.extend(done.into_bufs()),
                    (Ok(()), _) => self.free.extend(done.into_bufs()),
                }
            }
            if !any {
                return Ok(());
            }
        }
    }
}

impl Wire for RdmaWire {
    fn send(&mut self, frame: &[u8]) -> Result<()> {
        if self.free.is_empty() {
            self.reap()?;
        }
        let mut buf = self.free.pop().context("the peer takes no more control messages")?;
        buf.set(frame)?;
        self.qp.send(buf, 0).context("the peer went away")
    }

    fn try_recv(&mut self) -> Result<Option<Vec<u8>>> {
        // In this order, what the peer said before it left is read first.
        let ended = self.unread.is_empty() && self.id.is_disconnected()?;
        self.reap()?;
        let Some(buf) = self.unread.pop_front() else {
            return match self.broken.clone() {
                Some(error) if !ended => Err(error).context("the peer went away"),
                _ => {
                    ensure!(!ended, "the peer went away");
                    Ok(None)
                }
            };
        };
        let frame = buf.to_vec();
        if let Err(refused) = self.qp.recv(buf, 0) {
            self.broken.get_or_insert(refused.error);
        }
        Ok(Some(frame))
    }

    fn fds(&self) -> [BorrowedFd<'_>; 2] {
        [self.id.as_fd(), self.cq.fd().unwrap_or(self.id.as_fd())]
    }
}
