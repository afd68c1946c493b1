//! The addresses of datagrams.

use std::sync::Arc;

use crate::ledger::{Attachments, Hold, Uses};
use crate::sys;
use crate::util::debug_as;

/// Where a datagram goes.
#[derive(Debug)]
pub struct Route {
    /// The exposed address of the `ibv_ah`.
    pub(crate) ah: usize,
    /// On SRD, the device's number for it.
    pub(crate) ah_number: u16,
    pub(crate) qp_num: u32,
    pub(crate) qkey: u32,
    /// The queue that the address handle is attached to, and its number there.
    pub(crate) queue: u64,
    pub(crate) uses: Uses,
}

impl Route {
    pub(super) const NONE: Self = Self { ah: 0, ah_number: 0, qp_num: 0, qkey: 0, queue: 0, uses: Uses::NONE };
}

/// A remote queue pair or multicast group that one local queue pair can send datagrams to; from
/// [`QpControl::destination`](crate::QpControl::destination), or on SRD from
/// [`QpControl::destination_of`](crate::QpControl::destination_of). You may drop it while requests to it are in flight.
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let mut contexts = Device::list()?.into_iter().filter_map(|device| device.open().ok());
/// # let Some(context) = contexts.find(|context| context.capabilities().has(Features::UNRELIABLE)) else { return Ok(()) };
/// let (pd, sends, mut receives) = (context.alloc_pd()?, context.cq(32).build()?, context.cq(32).build()?);
/// let builder = pd.qp().datagram();
/// let (mut sender, mut receiver) = (builder.build(&sends, &receives)?, builder.build(&sends, &receives)?);
/// // The routing header needs no room in it.
/// receiver.recv(pd.alloc(4)?.into_buf()?, 0)?;
///
/// let ah = pd.create_ah(&sender.path_to(&receiver.endpoint()?)?)?;
/// let to = sender.destination(&ah, receiver.number(), receiver.qkey())?;
/// sender.send_to(b"ping", &to, 0)?;
/// let datagram = receives.wait_one(timeout)?;
/// assert_eq!(datagram.source().map(|source| source.qp_num), Some(sender.number()));
/// assert_eq!(datagram.into_bufs().next().as_deref(), Some(&b"ping"[..]));
/// # Ok::<(), Error>(())
/// ```
pub struct Destination {
    _hold: Hold,
    route: Route,
}

impl Destination {
    /// Attaches `owner`, which keeps the address handle `ah` alive, to `queue`.
    pub(crate) fn new(
        queue: &Arc<Attachments>,
        (owner, ah, ah_number): (impl Send + Sync + 'static, *mut sys::ibv_ah, u16),
        qp_num: u32,
        qkey: u32,
    ) -> Self {
        let hold = queue.hold(owner);
        let route = Route { ah: ah.expose_provenance(), ah_number, qp_num, qkey, queue: hold.queue, uses: hold.uses };
        Self { _hold: hold, route }
    }

    #[inline(always)]
    pub(super) fn route(&self) -> &Route {
        &self.route
    }
}

debug_as!([] Destination, "Destination", |this| qp_num: this.route.qp_num, qkey: this.route.qkey);
