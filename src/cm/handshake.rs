//! The steps of setting up and ending a connection. None waits for its outcome.

use std::ptr::null;
use std::sync::Arc;
use std::time::Duration;

use super::channel::{Entry, Stage};
use super::dial;
use super::id::{CmId, Raw};
use super::resolve::unresolved;
use crate::device::Features;
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::{QpControl, QpShared, settings};
use crate::request::Transport;
use crate::sys;
use crate::util::check;

/// What fits in the messages that look up a datagram service: the request, and either answer.
const MAX_DATAGRAM_REQUEST_DATA: usize = 180;
const MAX_DATAGRAM_ANSWER_DATA: usize = 136;

/// `rdma_reject`, or its twin for ECE.
type Reject = unsafe extern "C" fn(*mut sys::rdma_cm_id, *const std::ffi::c_void, u8) -> i32;

#[cold]
pub(super) fn refused(peer: &str) -> Error {
    let message = format!("cannot connect to {peer}: nobody listens there (start the server, and check the port)");
    Error::explained(ErrorKind::ConnectionRefused, libc::ECONNREFUSED, message)
}

#[cold]
pub(super) fn timed_out(action: &str, peer: &str, timeout: Option<Duration>) -> Error {
    error!(TimedOut, "cannot {action} {peer}: no answer within {:?}", timeout.unwrap_or_default())
}

/// Once the peer has left, the kernel refuses the handshake's next step as out of turn.
#[cold]
fn gave_up(id: Raw, errno: i32) -> Error {
    let message = format!("{} gave up before the connection was established", id.describe_peer());
    Error::explained(ErrorKind::Disconnected, errno, message)
}

pub(super) fn expect(entry: &Entry, stage: Stage, action: &str, advice: &str) -> Result<()> {
    if entry.stage == stage {
        return Ok(());
    }
    let kind = if entry.stage == Stage::Ended { ErrorKind::Disconnected } else { ErrorKind::InvalidInput };
    Err(Error::new(kind, format!("cannot {action} with a CmId that is in the stage {:?}: {advice}", entry.stage)))
}

/// The length of private data that fits the message for `action`.
fn private_len(id: Raw, entry: &mut Entry, action: &str, data: &[u8]) -> Result<u8> {
    let context = id.context(entry)?;
    let limits = context.capabilities();
    let most = match (action, id.is_datagram()) {
        ("connect", true) => MAX_DATAGRAM_REQUEST_DATA,
        (_, true) => MAX_DATAGRAM_ANSWER_DATA,
        ("connect", false) => limits.max_connect_data,
        ("accept", false) => limits.max_accept_data,
        _ => limits.max_reject_data,
    };
    if data.len() > most {
        return Err(error!(
            MessageTooLarge,
            "cannot {action} with {} bytes of private data: {} allows {most} (send the rest as a message)",
            data.len(),
            context.name()
        ));
    }
    Ok(data.len() as u8)
}

/// Checks that `qp` can serve the identifier, and describes it to librdmacm.
fn parameters(id: Raw, entry: &mut Entry, action: &str, qp: &QpShared, data: &[u8]) -> Result<sys::rdma_conn_param> {
    let (private_data_len, context) = (private_len(id, entry, action, data)?, id.context(entry)?);
    let (ours, its) = (context.name(), qp.context().name());
    if ours != its {
        return Err(error!(
            InvalidInput,
            "cannot {action}: the route is through {ours}, but the queue pair is on {its} (make it on CmId::context)"
        ));
    }
    if qp.kind != if id.is_datagram() { sys::IBV_QPT_UD } else { sys::IBV_QPT_RC } {
        return Err(error!(
            InvalidInput,
            "cannot {action}: PortSpace::TCP takes a reliable queue pair, and PortSpace::UDP a datagram one"
        ));
    }
    if id.is_datagram() {
        super::multicast::check_datagram_qp(id, qp)?;
    } else if !qp.is_unconnected() {
        return Err(error!(
            InvalidInput,
            "cannot {action}: queue pair {} has been connected before, or has failed", qp.number
        ));
    }
    let settings = &qp.settings;
    Ok(sys::rdma_conn_param {
        private_data: if data.is_empty() { null() } else { data.as_ptr().cast() },
        private_data_len,
        responder_resources: settings.read_depth,
        initiator_depth: settings.read_depth,
        flow_control: 0,
        retry_count: settings.retries,
        rnr_retry_count: settings.rnr_retries,
        srq: qp.has_srq().into(),
        qp_num: qp.number,
    })
}

/// Moves `qp` to `state` with the attributes that rdma_cm has worked out, and the builder's where it set any.
/// `agreed` has the READ depths that the accepting side chose; the connecting side's come from rdma_cm.
fn advance(id: Raw, qp: &QpShared, state: u32, agreed: Option<&sys::rdma_conn_param>) -> Result<()> {
    let (mut attr, mut mask) = (sys::ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
    let (context, settings) = (qp.context(), &qp.settings);
    let action = || format!("move a queue pair to {:?} for {}", crate::QpState(state), id.describe_peer());
    // SAFETY: the identifier is alive and locked, and both results are writable.
    check(unsafe { sys::rdma_init_qp_attr(id.get(), &mut attr, &mut mask) }).map_err(|errno| match errno {
        libc::EINVAL => gave_up(id, errno),
        _ => context.failed(errno, "rdma_init_qp_attr", action()),
    })?;
    attr.qp_access_flags &= settings.access.to_c() | sys::IBV_ACCESS_LOCAL_WRITE;
    attr.min_rnr_timer = settings::rnr_delay_code(settings.rnr_delay);
    attr.timeout = settings::ack_timeout_code(settings.ack_timeout);
    (attr.retry_cnt, attr.rnr_retry) = (settings.retries, settings.rnr_retries);
    if let Some(agreed) = agreed {
        (attr.max_dest_rd_atomic, attr.max_rd_atomic) = (agreed.responder_resources, agreed.initiator_depth);
    }
    // Old kernels set bits for themselves above those that verbs knows.
    let mask = mask.cast_unsigned() & ((sys::IBV_QP_DEST_QPN << 1) - 1);
    qp.modify(&attr, mask, |errno| context.failed(errno, "ibv_modify_qp", action()))
}

fn make_ready(id: Raw, qp: &QpShared, agreed: Option<&sys::rdma_conn_param>) -> Result<()> {
    [sys::IBV_QPS_INIT, sys::IBV_QPS_RTR, sys::IBV_QPS_RTS]
        .into_iter()
        .try_for_each(|state| advance(id, qp, state, agreed))
}

/// Completes the handshake. After a `response`, on InfiniBand and RoCE, the queue pair has yet to be made ready.
pub(super) fn finish(id: Raw, entry: &mut Entry, response: bool, read_depth: u8) -> Result<()> {
    if !id.is_datagram() {
        let qp = entry.qp.as_ref().and_then(|link| link.upgrade());
        let qp = qp.ok_or_else(|| error!(QpFailed, "the queue pair was dropped or reset while it was connecting"))?;
        if response {
            id.take_up_ece(entry, &qp)?;
            make_ready(id, &qp, None)?;
            // SAFETY: the identifier is alive and locked.
            check(unsafe { sys::rdma_establish(id.get()) }).map_err(|errno| match errno {
                libc::EINVAL => gave_up(id, errno),
                _ => Error::os(errno, "rdma_establish", format_args!("connect to {}", id.describe_peer())),
            })?;
        }
        qp.establish(read_depth);
    }
    entry.stage = Stage::Connected;
    Ok(())
}

impl CmId {
    /// Starts to connect `qp`. [`Established`](crate::CmEventKind::Established) or [`Failed`](crate::CmEventKind::Failed) follows.
    ///
    /// siw opens its TCP connection inside this call, so there it blocks for a round trip, or for TCP's own timeout if
    /// the peer drops packets in silence. [`connect`](Self::connect) keeps its timeout even then.
    ///
    /// # Errors
    /// As [`connect`](Self::connect), for what is known at once.
    #[doc(alias("rdma_connect", "rdma_init_qp_attr", "rdma_establish"))]
    pub fn start_connect<T: Transport>(&self, qp: &QpControl<T>, private_data: &[u8]) -> Result<()> {
        self.start_connect_within(qp.shared(), private_data, None)
    }

    pub(super) fn start_connect_within(
        &self,
        qp: &Arc<QpShared>,
        private_data: &[u8],
        limit: Option<Duration>,
    ) -> Result<()> {
        self.locked(|id, entry| {
            expect(entry, Stage::Resolved, "connect", "resolve a new one first")?;
            let peer = id.describe_peer();
            let mut parameters = parameters(id, entry, "connect", qp, private_data)?;
            if !id.is_datagram() {
                advance(id, qp, sys::IBV_QPS_INIT, None)?;
                entry.qp = Some(qp.claim());
            }
            let may_linger = dial::may_linger(qp) && self.raw.is_owned();
            let called = match limit.filter(|_| may_linger) {
                // SAFETY: an overdue call goes in the entry, where `migrate` and `drop` look for it.
                Some(limit) => unsafe { dial::connect_within(id, (qp, parameters, private_data), limit) },
                // SAFETY: the identifier is alive and locked, and the private data outlives the call.
                None => Ok(unsafe { dial::connect(id.get(), &mut parameters) }),
            };
            let error = match called {
                Ok(Ok(())) => {
                    entry.stage = Stage::Connecting;
                    return Ok(());
                }
                Ok(Err(libc::ECONNREFUSED)) => refused(&peer),
                Ok(Err(errno @ libc::ETIMEDOUT)) => unresolved(id.peer(entry), errno),
                Ok(Err(errno)) => super::redial::port_held_by_tcp(&peer, errno)
                    .unwrap_or_else(|| Error::os(errno, "rdma_connect", format_args!("connect to {peer}"))),
                Err(overdue) => {
                    entry.overdue = Some(overdue);
                    timed_out("connect to", &peer, limit)
                }
            };
            entry.end(|| error.clone());
            Err(error)
        })
    }

    /// Starts to accept this request with `qp`. [`Established`](crate::CmEventKind::Established) or
    /// [`Failed`](crate::CmEventKind::Failed) follows, except for datagrams, where nothing does.
    ///
    /// # Errors
    /// As [`accept`](Self::accept), for what is known at once.
    #[doc(alias = "rdma_accept")]
    pub fn start_accept<T: Transport>(&self, qp: &QpControl<T>, private_data: &[u8]) -> Result<()> {
        self.locked(|id, entry| {
            expect(entry, Stage::Requested, "accept", "only a request can be accepted, once")?;
            let qp = qp.shared();
            let mut parameters = parameters(id, entry, "accept", qp, private_data)?;
            if !id.is_datagram() {
                id.check_mtu(entry)?;
            }
            let mut accept = || {
                if !id.is_datagram() {
                    entry.qp = Some(qp.claim());
                    parameters.initiator_depth = parameters.initiator_depth.min(entry.read_depths.0);
                    parameters.responder_resources = parameters.responder_resources.min(entry.read_depths.1);
                    make_ready(id, qp, Some(&parameters))?;
                }
                // SAFETY: the identifier is alive and locked, and the private data outlives the call.
                check(unsafe { sys::rdma_accept(id.get(), &mut parameters) }).map_err(|errno| match errno {
                    libc::EINVAL | libc::ECONNRESET | libc::EPIPE => {
                        let message = format!("{} gave up before it was accepted", id.describe_peer());
                        Error::explained(ErrorKind::Disconnected, errno, message)
                    }
                    _ => Error::os(errno, "rdma_accept", format_args!("accept {}", id.describe_peer())),
                })
            };
            accept().inspect_err(|error| entry.end(|| error.clone()))?;
            entry.stage = if id.is_datagram() { Stage::Connected } else { Stage::Accepting };
            Ok(())
        })
    }

    /// Turns this request away. The peer gets a [`Rejected`](ErrorKind::Rejected) error with `private_data`.
    ///
    /// # Errors
    /// [`MessageTooLarge`](ErrorKind::MessageTooLarge) past [`max_reject_data`](crate::Capabilities::max_reject_data).
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.reject_with(sys::rdma_reject, private_data)
    }

    pub(super) fn reject_with(&self, call: Reject, private_data: &[u8]) -> Result<()> {
        self.locked(|id, entry| {
            expect(entry, Stage::Requested, "reject", "only a request can be rejected, once")?;
            let len = private_len(id, entry, "reject", private_data)?;
            entry.stage = Stage::Ended;
            // SAFETY: the identifier is alive and locked, and the private data has that length.
            check(unsafe { call(id.get(), private_data.as_ptr().cast(), len) })
                .map_err(|errno| Error::os(errno, "rdma_reject", format_args!("reject {}", id.describe_peer())))
        })
    }

    /// Ends the connection at once: the queue pair fails, so requests in flight come back as flushed. Both sides get
    /// [`Disconnected`](crate::CmEventKind::Disconnected), on RoCE this one only when the peer has read its own. It does
    /// nothing if the connection has ended.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if there never was a connection.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.locked(|id, entry| {
            if !matches!(entry.stage, Stage::Ended | Stage::Accepting) {
                expect(entry, Stage::Connected, "disconnect", "drop it instead")?;
            }
            if entry.stage != Stage::Ended && !id.is_datagram() {
                // It fails only when the peer was first.
                let _ = id.disconnect();
            }
            entry.end(|| error!(Disconnected, "this side disconnected"));
            Ok(())
        })
    }

    /// Tells rdma_cm that data has arrived on a connection that is still being accepted, as after
    /// [`COMMUNICATION_ESTABLISHED`](crate::DeviceEventKind::COMMUNICATION_ESTABLISHED). That spares the wait when the
    /// handshake's last packet was lost.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) on iWARP, whose handshake loses nothing;
    /// [`InvalidInput`](ErrorKind::InvalidInput) unless the identifier has been accepted.
    #[doc(alias = "rdma_notify")]
    pub fn notify_established(&self) -> Result<()> {
        self.locked(|id, entry| {
            id.context(entry)?.require(Features::CONNECT_BY_HAND, "rdma_notify")?;
            // SAFETY: the identifier is alive and locked.
            match check(unsafe { sys::rdma_notify(id.get(), sys::IBV_EVENT_COMM_EST) }) {
                Ok(()) | Err(libc::EISCONN) => Ok(()),
                Err(errno) => Err(Error::os(errno, "rdma_notify", "establish a connection that was not accepted")),
            }
        })
    }
}
