//! The queues, regions and descriptors that a connection is made of.

use std::sync::Arc;

use super::{INLINE, SEGMENTS};
use crate::cm::CmId;
use crate::cq::Cq;
use crate::device::Features;
use crate::error::{ErrorKind, Result};
use crate::memory::{Access, Shared};
use crate::net::arena::Arena;
use crate::net::options::ConnectionOptions;
use crate::net::queue::Queue;
use crate::net::signals::Signals;
use crate::net::sizes::{self, RECEIVES, SLOT_SIZE};
use crate::net::wire::BEACON_LEN;
use crate::qp::Qp;
use crate::request::Attached;

/// What a connection needs of its device and the system.
pub struct Resources {
    pub(super) qp: Qp,
    pub(super) cq: Cq,
    pub(super) signals: Arc<Signals>,
    pub(super) window: Option<Shared>,
    pub(super) beacon: Attached<Shared>,
    pub(super) slot_size: usize,
    pub(super) staging: Arena,
    pub(super) landing: Arena,
}

impl Resources {
    /// Makes them for `id`, with every receive posted.
    pub fn new(id: &CmId, options: &ConnectionOptions) -> Result<Self> {
        let context = id.context()?;
        let (pd, limits) = (options.pd(&context)?, context.capabilities());
        let signals = Arc::new(Signals::new(context.create_channel()?, id.channel().clone())?);
        let mut cq = context.cq(Queue::DEPTH + RECEIVES).channel(&signals.completions).build()?;
        let segments = limits.max_sge.min(SEGMENTS as u32);
        let builder = pd.qp().send_depth(Queue::DEPTH).recv_depth(RECEIVES).max_send_sge(segments).port(id.port());
        let mut qp = match builder.clone().max_inline(INLINE).build(&cq, &cq) {
            Err(error) if error.kind() == ErrorKind::InlineTooLarge => builder.build(&cq, &cq)?,
            built => built?,
        };
        // Other peers could reach a window in a shared domain, so there the slots get its memory.
        let (window, slot_size) = if options.domains.is_none() {
            (Some(pd.alloc_shared(sizes::ring(options.window), Access::REMOTE_WRITE)?), SLOT_SIZE)
        } else {
            (None, sizes::slot_without_ring(options.window))
        };
        for buf in pd.alloc(RECEIVES as usize * slot_size)?.into_bufs(slot_size)? {
            qp.recv(buf, 0)?;
        }
        let staging = Arena::new(&qp, sizes::staging(options.window), Access::empty())?;
        let (beacon, landing) = beacon_and_landing(&qp, options)?;
        cq.arm()?;
        Ok(Self { qp, cq, signals, window, beacon, slot_size, staging, landing })
    }
}

/// The beacon is the end of its region. In a domain of its own the landing arena gets the rest of that, which saves a
/// page: the peer can reach nothing there but what it has itself supplied.
fn beacon_and_landing(qp: &Qp, options: &ConnectionOptions) -> Result<(Attached<Shared>, Arena)> {
    let (pd, sizes) = (qp.pd(), sizes::landing(options.window));
    let is_private = pd.context().capabilities().has(Features::READ_INTO_BUF);
    let access = if is_private { Access::empty() } else { Access::REMOTE_WRITE };
    let before = if options.domains.is_none() { sizes.0 } else { 0 };
    let beacon = qp.attach(&pd.alloc_shared(before + BEACON_LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?)?;
    let landing =
        if before > 0 { Arena::within(qp.attach(&*beacon)?, sizes, access) } else { Arena::new(qp, sizes, access)? };
    Ok((beacon, landing))
}
