//! The state machine of one identifier. [`State`] owns the C object, and only its methods change the stage.
//!
//! ```text
//! client:    Idle -> Resolving -> Resolved -> Connecting -> Connected
//! listener:  Idle -> Listening
//! request:   Requested -> Accepting -> Connected
//! ```
//!
//! A failure, a rejection or a disconnect leads from any stage to `Ended`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::address::{CAddr, Peer};
use super::failure::{self, Attempt};
use super::handle::{ChannelHandle, Event, IdHandle, ReadDepths};
use super::handshake::{self, Step};
use super::mtu::{self, PathChoice};
use super::multicast::Groups;
use super::overdue::{self, Overdue};
use crate::device::{Context, Gid, unusable_towards};
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::{Ece, QpShared, WeakQp};
use crate::sys;
use crate::util::{tick, trace};

/// Names a [`CmId`](crate::CmId) in events. Keys are never reused, so they suit a map of connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CmKey(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Idle,
    Listening,
    Resolving,
    Resolved,
    Connecting,
    Requested,
    Accepting,
    Connected,
    Ended,
}

pub(super) struct State {
    /// Shared only with the thread of an overdue call.
    id: Arc<IdHandle>,
    key: CmKey,
    stage: Stage,
    context: Option<Context>,
    /// The address given to `start_resolve`.
    target: Option<SocketAddr>,
    /// How long resolving the route may take, once the address is resolved.
    route_timeout_ms: i32,
    path: PathChoice,
    /// The queue pair to fail when the connection ends.
    qp: Option<WeakQp>,
    /// The most that a requesting peer allows.
    offered_depths: ReadDepths,
    local_ece: Option<Ece>,
    groups: Groups,
    overdue: Option<Overdue>,
}

impl State {
    pub(super) fn new(id: IdHandle) -> Self {
        Self {
            id: Arc::new(id),
            key: CmKey(tick()),
            stage: Stage::Idle,
            context: None,
            target: None,
            route_timeout_ms: 0,
            path: PathChoice::default(),
            qp: None,
            offered_depths: ReadDepths::default(),
            local_ece: None,
            groups: Groups::default(),
            overdue: None,
        }
    }

    /// The state of a connection request that has just arrived.
    pub(super) fn requested(id: IdHandle, offered_depths: ReadDepths) -> Self {
        let mut state = Self { offered_depths, ..Self::new(id) };
        state.enter(Stage::Requested);
        state
    }

    pub(super) fn id(&self) -> &IdHandle {
        &self.id
    }

    pub(super) fn key(&self) -> CmKey {
        self.key
    }

    pub(super) fn stage(&self) -> Stage {
        self.stage
    }

    pub(super) fn groups(&mut self) -> (&mut Groups, &IdHandle) {
        (&mut self.groups, &self.id)
    }

    /// The address that was dialled, or else the one that the kernel has.
    pub(super) fn peer(&self) -> Peer {
        Peer(self.target.or_else(|| self.id.route().peer.0))
    }

    pub(super) fn context(&mut self) -> Result<Context> {
        if let Some(context) = &self.context {
            return Ok(context.clone());
        }
        let context = self.id.context().ok_or_else(|| {
            if self.stage == Stage::Requested || self.is_on_nameless_device() {
                return unusable_towards(self.id.route().local, None, "use the connection's device");
            }
            error!(NotConnected, "this CmId has no device yet: resolve an address, or bind it to that of a device")
        })??;
        Ok(self.context.insert(context).clone())
    }

    /// Whether the kernel has given it a device and librdmacm has not, as happens if the node GUID is 0.
    fn is_on_nameless_device(&self) -> bool {
        !self.id.has_device() && self.id.route().local_gid != Gid::default()
    }

    fn enter(&mut self, stage: Stage) {
        trace!(debug, id = self.key.0, local = ?self.id.route().local, peer = %self.peer(), "rdma_cm: {stage:?}");
        self.stage = stage;
    }

    fn expect(&self, stage: Stage, action: &str, advice: &str) -> Result<()> {
        if self.stage == stage {
            return Ok(());
        }
        let kind = if self.stage == Stage::Ended { ErrorKind::Disconnected } else { ErrorKind::InvalidInput };
        Err(Error::new(kind, format!("cannot {action} with a CmId that is in the stage {:?}: {advice}", self.stage)))
    }

    /// Notes that the connection is over, and fails its queue pair.
    fn end(&mut self, cause: Error) {
        if std::mem::replace(&mut self.stage, Stage::Ended) != Stage::Ended {
            trace!(debug, id = self.key.0, peer = %self.peer(), %cause, "rdma_cm: Ended");
        }
        if let Some(qp) = self.qp.take() {
            qp.fail(|| cause);
        }
    }

    /// Ends the connection because of `error`, and hands that back.
    pub(super) fn fail(&mut self, error: Error) -> Error {
        trace!(warn, id = self.key.0, stage = ?self.stage, %error, "rdma_cm: failed");
        self.end(error.clone());
        error
    }

    /// Like [`fail`](Self::fail), for a caller that stops waiting for the kernel's answer.
    pub(super) fn give_up(&mut self, error: Error) -> Error {
        self.stop_waiting();
        self.fail(error)
    }

    fn stop_waiting(&mut self) {
        if self.stage == Stage::Connecting {
            self.overdue = self.live_qp().and_then(|qp| Overdue::unanswered(&self.id, qp));
        }
    }

    fn live_qp(&self) -> Option<Arc<QpShared>> {
        self.qp.as_ref()?.upgrade()
    }

    /// The identifier, unless the kernel is still busy with an overdue request on it. The error is then of this `kind`.
    pub(super) fn exclusive(&mut self, kind: ErrorKind, action: &str) -> Result<&mut IdHandle> {
        let id = Arc::get_mut(&mut self.id).filter(|_| self.overdue.is_none());
        id.ok_or_else(|| Error::new(kind, format!("cannot {action} a CmId whose connection timed out: make a new one")))
    }

    /// Ends whatever is under way, and destroys the identifier.
    pub(super) fn close(mut self) {
        if self.stage == Stage::Requested {
            // Otherwise siw leaves the peer to time out.
            let _ = self.id.reject(&[]);
        }
        self.stop_waiting();
        std::mem::take(&mut self.groups).close(&self.id);
        self.end(error!(Disconnected, "its CmId was dropped, which ends the connection"));
        if let Some(overdue) = self.overdue {
            overdue.destroy_later(self.id);
        }
    }
}

/// The steps that the user asks for.
impl State {
    pub(super) fn set_tos(&mut self, tos: u8) -> Result<(), i32> {
        self.id.set_option(sys::RDMA_OPTION_ID, sys::RDMA_OPTION_ID_TOS, tos).map(|()| self.path.tos = Some(tos))
    }

    pub(super) fn set_local_ece(&mut self, ece: Ece) -> Result<()> {
        let failed = |errno| Error::os(errno, "rdma_set_local_ece", "set ECE options");
        let set = self.exclusive(ErrorKind::TimedOut, "set ECE options on")?.set_local_ece(&mut ece.to_c());
        set.map(|()| self.local_ece = Some(ece)).map_err(failed)
    }

    pub(super) fn migrate(&mut self, to: &Arc<ChannelHandle>) -> Result<()> {
        let moved = self.exclusive(ErrorKind::Disconnected, "migrate")?.migrate(to);
        moved.map_err(|errno| Error::os(errno, "rdma_migrate_id", "move an identifier to another channel"))
    }

    pub(super) fn bind(&self, address: SocketAddr) -> Result<()> {
        let unusable = |errno| Err(unusable_towards(Some(address), errno, format_args!("bind to {address}")));
        let was_bound = self.id.route().local.is_some();
        match self.id.bind(&mut CAddr::new(address)) {
            Ok(()) if self.is_on_nameless_device() => unusable(None),
            Ok(()) => Ok(()),
            // The kernel has bound it, and librdmacm has failed to open the device.
            Err(errno) if !was_bound && self.id.route().local.is_some() => unusable(Some(errno)),
            Err(errno) => Err(failure::unbound(&self.id, address, errno)),
        }
    }

    pub(super) fn listen(&mut self, backlog: u32) -> Result<()> {
        let local = self.id.route().local;
        let action = local.map_or_else(|| "listen on any address".into(), |local| format!("listen on {local}"));
        if !self.id.has_device() && local.is_some_and(|local| local.ip().is_loopback()) {
            return Err(failure::no_loopback(action, libc::EADDRNOTAVAIL));
        }
        self.id
            .listen(backlog.try_into().unwrap_or(i32::MAX))
            .map_err(|errno| Error::os(errno, "rdma_listen", action))?;
        self.enter(Stage::Listening);
        Ok(())
    }

    pub(super) fn start_resolve(&mut self, address: SocketAddr, timeout: Duration) -> Result<()> {
        self.expect(Stage::Idle, "resolve", "make a new one")?;
        let timeout_ms = timeout.as_millis().clamp(1, i32::MAX as u128) as i32;
        self.id.resolve_addr(address, timeout_ms).map_err(|errno| {
            trace!(warn, id = self.key.0, peer = %address, errno, "rdma_cm: cannot resolve");
            failure::unresolved(Peer(Some(address)), errno)
        })?;
        (self.target, self.route_timeout_ms) = (Some(address), timeout_ms);
        self.enter(Stage::Resolving);
        Ok(())
    }

    /// `limit` is how long the call itself may block.
    pub(super) fn start_connect(&mut self, qp: &Arc<QpShared>, data: &[u8], limit: Option<Duration>) -> Result<()> {
        self.expect(Stage::Resolved, "connect", "resolve a new one first")?;
        let (context, peer) = (self.context()?, self.id.route().peer);
        Step::Connect.check(&self.id, &context, qp, data)?;
        if !self.id.is_datagram() {
            handshake::transition(&self.id, qp, sys::IBV_QPS_INIT, None)?;
            self.qp = Some(qp.claim());
        }
        match overdue::connect_within(&self.id, qp, data, limit) {
            Ok(called) => called.map_err(|errno| self.fail(failure::unconnected(peer, errno)))?,
            Err(overdue) => {
                self.overdue = Some(overdue);
                return Err(self.fail(failure::timed_out("connect to", peer, limit)));
            }
        }
        self.enter(Stage::Connecting);
        Ok(())
    }

    pub(super) fn start_accept(&mut self, qp: &Arc<QpShared>, data: &[u8]) -> Result<()> {
        self.expect(Stage::Requested, "accept", "only a request can be accepted, once")?;
        let (context, is_datagram) = (self.context()?, self.id.is_datagram());
        Step::Accept.check(&self.id, &context, qp, data)?;
        if !is_datagram {
            if let Some((reason, error)) = mtu::objection(&self.id, &context)? {
                // It fails only if the peer has gone.
                let _ = self.id.reject(reason.as_bytes());
                return Err(self.fail(error));
            }
            self.qp = Some(qp.claim());
        }
        handshake::accept(&self.id, qp, self.offered_depths, data).map_err(|error| self.fail(error))?;
        self.enter(if is_datagram { Stage::Connected } else { Stage::Accepting });
        Ok(())
    }

    /// `call` is [`IdHandle::reject`] or [`IdHandle::reject_ece`].
    pub(super) fn reject(&mut self, call: fn(&IdHandle, &[u8]) -> Result<(), i32>, data: &[u8]) -> Result<()> {
        self.expect(Stage::Requested, "reject", "only a request can be rejected, once")?;
        let context = self.context()?;
        Step::Reject.check_data(&self.id, &context, data)?;
        self.end(error!(Rejected, "this side rejected the request"));
        call(&self.id, data).map_err(|errno| Error::os(errno, "rdma_reject", format_args!("reject {}", self.peer())))
    }

    pub(super) fn disconnect(&mut self) -> Result<()> {
        if !matches!(self.stage, Stage::Ended | Stage::Accepting) {
            self.expect(Stage::Connected, "disconnect", "drop it instead")?;
        }
        if self.stage != Stage::Ended && !self.id.is_datagram() {
            // It fails only if the peer was first.
            let _ = self.id.disconnect();
        }
        self.end(error!(Disconnected, "this side disconnected"));
        Ok(())
    }
}

/// The steps that events bring about.
impl State {
    /// Goes on to resolve the route. A multicast address has none, so it is resolved already.
    pub(super) fn on_address(&mut self) -> Result<()> {
        let peer = self.peer();
        if !self.id.has_device() {
            return Err(unusable_towards(peer.0, None, format_args!("resolve {peer}")));
        }
        if peer.0.is_some_and(|peer| peer.ip().is_multicast()) {
            self.on_route();
        } else if !self.path.use_lowered(&self.id) {
            self.id.resolve_route(self.route_timeout_ms).map_err(|errno| failure::unresolved(peer, errno))?;
        }
        Ok(())
    }

    pub(super) fn on_route(&mut self) {
        self.enter(Stage::Resolved);
    }

    /// Completes the handshake, on `ESTABLISHED` or `CONNECT_RESPONSE`.
    pub(super) fn on_answer(&mut self, event: &Event) -> Result<()> {
        if !self.id.is_datagram() {
            let gone = || error!(QpFailed, "the queue pair was dropped or reset while it was connecting");
            let qp = self.live_qp().ok_or_else(gone)?;
            if event.kind == sys::RDMA_CM_EVENT_CONNECT_RESPONSE {
                handshake::confirm(&self.id, &qp, self.local_ece)?;
            }
            qp.establish(event.read_depths.responder);
        }
        self.enter(Stage::Connected);
        Ok(())
    }

    pub(super) fn on_disconnect(&mut self) {
        self.end(error!(Disconnected, "the peer at {} disconnected, or its process ended", self.id.route().peer));
        // The peer's own `DISCONNECTED` event comes only when this side answers.
        let _ = self.id.disconnect();
    }

    /// The error that a failure event stands for.
    pub(super) fn explain(&self, event: &Event) -> Error {
        let (is_accepting, qp_num) = (self.stage == Stage::Accepting, self.live_qp().map(|qp| qp.number));
        Attempt { id: &self.id, peer: self.peer(), is_accepting, qp_num, path: &self.path }.explain(event)
    }
}
