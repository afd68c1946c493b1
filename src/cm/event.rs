//! Connection events: what they mean, and what the crate does about them.

use std::ptr::NonNull;

use super::address::{is_localhost, no_loopback};
use super::channel::{Entries, Entry, EventChannel, Stage};
use super::id::{CmId, Raw};
use super::resolve::unresolved;
use super::{handshake, multicast};
use crate::device::unusable_towards;
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::AhAttr;
use crate::sys;
use crate::util::{Object, Ownership, string};

/// The InfiniBand reasons for a rejection: no such service, and the program's own choice.
const NOBODY_LISTENS: i32 = 8;
const BY_THE_PROGRAM: i32 = 28;
/// The peer's kernel has this queue pair's number in a connection that is open, or has only just ended.
const STALE_CONNECTION: i32 = 10;
/// The reason of `rdma_reject_ece`.
const OVER_ECE: i32 = 35;
/// The same two for datagram services.
const SERVICE_UNSUPPORTED: i32 = 1;
const SERVICE_REJECTED: i32 = 2;

/// Tells identifiers apart. No two ever have the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CmKey(pub(super) u64);

/// Where to send datagrams for a service or a multicast group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "rdma_ud_param")]
pub struct DatagramPeer {
    /// For [`Pd::create_ah`](crate::Pd::create_ah).
    pub path: AhAttr,
    /// For [`QpControl::destination`](crate::QpControl::destination).
    pub qp_num: u32,
    /// Likewise.
    pub qkey: u32,
}

/// The peer's answer to a request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Established {
    /// What the peer accepted with; empty on the accepting side. InfiniBand and RoCE pad it with zeros to
    /// [`max_accept_data`](crate::Capabilities::max_accept_data), so it must carry its own length.
    pub private_data: Vec<u8>,
    /// In the UDP port space, the peer's queue pair.
    pub datagram_peer: Option<DatagramPeer>,
}

/// An event, already acknowledged and acted on.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "rdma_cm_event")]
pub struct CmEvent {
    /// Whose it is; for a request, the listener's.
    pub id: CmKey,
    /// What happened.
    pub kind: CmEventKind,
}

/// What happened to an identifier.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias("rdma_cm_event_type", "rdma_event_str"))]
pub enum CmEventKind {
    /// The address and the route are resolved: make a queue pair on [`CmId::context`], and connect.
    #[doc(alias("RDMA_CM_EVENT_ADDR_RESOLVED", "RDMA_CM_EVENT_ROUTE_RESOLVED"))]
    Resolved,
    /// A peer wants to connect. Accept or reject the new identifier, which is on the listener's channel; dropping it
    /// turns the peer away.
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
    Request(CmId),
    /// The queue pair is connected, and takes sends.
    #[doc(alias("RDMA_CM_EVENT_ESTABLISHED", "RDMA_CM_EVENT_CONNECT_RESPONSE"))]
    Established(Established),
    /// The connection has ended, and the queue pair has been failed, so its buffers come back.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    Disconnected,
    /// Resolving, connecting or joining has failed, or the device is gone.
    #[doc(alias("RDMA_CM_EVENT_REJECTED", "RDMA_CM_EVENT_UNREACHABLE", "RDMA_CM_EVENT_DEVICE_REMOVAL"))]
    Failed(Error),
    /// A multicast group has been joined.
    #[doc(alias = "RDMA_CM_EVENT_MULTICAST_JOIN")]
    Joined(DatagramPeer),
    /// The interface that the connection runs over has another hardware address, as after a bond's failover, or the
    /// next hop towards the peer has. The connection goes on for as long as its packets arrive.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_CHANGE")]
    AddressChanged,
}

/// An event's contents, which outlive its acknowledgement.
pub(super) struct Copied {
    kind: u32,
    status: i32,
    /// Why librdmacm failed at its own part, if it did. It then puts -1 in the status.
    library_errno: Option<i32>,
    id: *mut sys::rdma_cm_id,
    listener: *mut sys::rdma_cm_id,
    private_data: Vec<u8>,
    read_depths: (u8, u8),
    datagram_peer: Option<DatagramPeer>,
    /// The context that a group was joined with.
    group: usize,
}

impl Copied {
    /// # Safety
    /// `event` has not been acknowledged. `errno` is what reading it left.
    pub(super) unsafe fn of(event: &sys::rdma_cm_event, errno: i32) -> Self {
        let multicast = matches!(event.event, sys::RDMA_CM_EVENT_MULTICAST_JOIN | sys::RDMA_CM_EVENT_MULTICAST_ERROR);
        // SAFETY: the event is zeroed and then filled. Both members of the union begin with the private data, whose
        // pointer is the group's context in a multicast event.
        unsafe {
            let (conn, ud) = (event.param.conn, event.param.ud);
            let has_data = !multicast && !conn.private_data.is_null();
            let data =
                has_data.then(|| std::slice::from_raw_parts(conn.private_data.cast(), conn.private_data_len.into()));
            let peer = DatagramPeer { path: AhAttr::from_c(&ud.ah_attr), qp_num: ud.qp_num, qkey: ud.qkey };
            Self {
                kind: event.event,
                status: event.status,
                library_errno: Some(errno).filter(|&errno| event.status == -1 && errno != 0),
                id: event.id,
                listener: event.listen_id,
                private_data: data.unwrap_or_default().to_vec(),
                read_depths: (conn.initiator_depth, conn.responder_resources),
                datagram_peer: ((*event.id).qp_type == sys::IBV_QPT_UD).then_some(peer),
                group: conn.private_data.addr(),
            }
        }
    }

    /// Does what the event asks for, and returns what the program should hear of it.
    ///
    /// # Safety
    /// The event is from `channel`, whose `entries` have been locked since it was read.
    pub(super) unsafe fn act(self, channel: &EventChannel, entries: &mut Entries) -> Option<CmEvent> {
        if self.kind == sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            // SAFETY: the caller's promise.
            return unsafe { self.admit(channel, entries) };
        }
        let entry = entries.get_mut(&self.id.addr())?;
        // SAFETY: an identifier is alive while it has an entry, and the lock is held.
        let id = unsafe { Raw::new(self.id) };
        id.guard_verbs(false);
        let kind = self.advance(id, entry).unwrap_or_else(|error| {
            entry.end(|| error.clone());
            Some(CmEventKind::Failed(error))
        })?;
        Some(CmEvent { id: entry.key, kind })
    }

    /// # Safety
    /// As for [`act`](Self::act). The event is a request, so its identifier is new and ours.
    unsafe fn admit(self, channel: &EventChannel, entries: &mut Entries) -> Option<CmEvent> {
        let raw = Object::adopt(NonNull::new(self.id)?, Ownership::Owned);
        let Some(listener) = entries.get(&self.listener.addr()).map(|entry| entry.key) else {
            // SAFETY: nothing else knows of the identifier.
            raw.destroy(|raw| unsafe { sys::rdma_destroy_id(raw) });
            return None;
        };
        let entry = Entry { stage: Stage::Requested, read_depths: self.read_depths, ..Entry::default() };
        let id = CmId::enter(raw, channel, entries, entry, self.private_data);
        Some(CmEvent { id: listener, kind: CmEventKind::Request(id) })
    }

    fn advance(self, id: Raw, entry: &mut Entry) -> Result<Option<CmEventKind>> {
        Ok(Some(match self.kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED => return id.address_resolved(entry),
            sys::RDMA_CM_EVENT_ROUTE_RESOLVED if self.status == 0 => {
                entry.stage = Stage::Resolved;
                CmEventKind::Resolved
            }
            sys::RDMA_CM_EVENT_CONNECT_RESPONSE | sys::RDMA_CM_EVENT_ESTABLISHED if self.status == 0 => {
                if entry.stage == Stage::Ended {
                    return Ok(None);
                }
                // iWARP can hand the accepting side the request's data again.
                let private_data = if entry.stage == Stage::Accepting { Vec::new() } else { self.private_data };
                handshake::finish(id, entry, self.kind == sys::RDMA_CM_EVENT_CONNECT_RESPONSE, self.read_depths.1)?;
                CmEventKind::Established(Established { private_data, datagram_peer: self.datagram_peer })
            }
            sys::RDMA_CM_EVENT_DISCONNECTED => {
                entry.end(|| {
                    error!(Disconnected, "the peer at {} disconnected, or its process ended", id.describe_peer())
                });
                // The peer hears of the end only when this side answers.
                let _ = id.disconnect();
                CmEventKind::Disconnected
            }
            sys::RDMA_CM_EVENT_MULTICAST_JOIN | sys::RDMA_CM_EVENT_MULTICAST_ERROR => {
                let joined = self.datagram_peer.filter(|_| self.kind == sys::RDMA_CM_EVENT_MULTICAST_JOIN);
                return Ok(multicast::finish(entry, self.group, joined.ok_or(self.status.saturating_abs())));
            }
            sys::RDMA_CM_EVENT_ADDR_CHANGE => CmEventKind::AddressChanged,
            // On RoCE the kernel also says this whenever the next hop's neighbour entry differs, be it for an instant.
            // The queue pair keeps its path, and fails by itself if that has stopped working.
            sys::RDMA_CM_EVENT_UNREACHABLE if !matches!(entry.stage, Stage::Connecting | Stage::Accepting) => {
                return Ok((entry.stage != Stage::Ended).then_some(CmEventKind::AddressChanged));
            }
            sys::RDMA_CM_EVENT_ADDR_ERROR..=sys::RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(self.failure(id, entry)),
            _ => return Ok(None),
        }))
    }

    /// The same error for the same cause, whatever the transport calls it.
    #[cold]
    fn failure(self, id: Raw, entry: &Entry) -> Error {
        let peer = entry.target.map_or_else(|| id.describe_peer(), |address| address.to_string());
        let (errno, datagram) =
            (self.library_errno.unwrap_or(self.status.saturating_neg()), self.datagram_peer.is_some());
        let rejected = || {
            // The kernel rejects in the same way when the port's listener does not match.
            let hint = match self.private_data.iter().all(|&byte| byte == 0) {
                true => {
                    " and gave no reason (it may listen on that port for another address, IP version or protocol, or \
                     be unable to open its device)"
                }
                false => "",
            };
            let message = format!("{peer} rejected the connection{hint}");
            Error::detailed(ErrorKind::Rejected, None, message, self.private_data.clone())
        };
        match (self.kind, self.status) {
            (sys::RDMA_CM_EVENT_DEVICE_REMOVAL, _) => error!(DeviceFailed, "the RDMA device has been removed"),
            (sys::RDMA_CM_EVENT_ADDR_ERROR, _) if self.library_errno.is_some() => {
                unusable_towards(entry.target, self.library_errno, format_args!("resolve {peer}"))
            }
            (sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR, _) => unresolved(id.peer(entry), errno),
            // On InfiniBand a loopback address resolves, and the kernel then rejects its own request.
            (sys::RDMA_CM_EVENT_REJECTED, _) if id.local_addr().is_some_and(is_localhost) => {
                no_loopback(format_args!("connect to {peer}"), libc::ECONNREFUSED)
            }
            (sys::RDMA_CM_EVENT_REJECTED, STALE_CONNECTION) => {
                let qp = entry.qp.as_ref().and_then(|link| link.upgrade());
                let qp = qp.map_or_else(|| "the queue pair".to_owned(), |qp| format!("queue pair {}", qp.number));
                error!(
                    Rejected,
                    "{peer} rejected a stale connection: its kernel still knows {qp} from an earlier one (use a new \
                     queue pair, or drop the earlier CmId and try again after some seconds)"
                )
            }
            (sys::RDMA_CM_EVENT_REJECTED, _) if entry.stage == Stage::Accepting => {
                error!(Disconnected, "{peer} gave up before the connection was established")
            }
            (sys::RDMA_CM_EVENT_REJECTED, NOBODY_LISTENS) => handshake::refused(&peer),
            (sys::RDMA_CM_EVENT_REJECTED, _) if errno == libc::ECONNREFUSED => handshake::refused(&peer),
            (sys::RDMA_CM_EVENT_REJECTED, BY_THE_PROGRAM | ..0) => {
                id.learn_mtu(entry, &self.private_data).unwrap_or_else(rejected)
            }
            (sys::RDMA_CM_EVENT_REJECTED, OVER_ECE) => {
                let message =
                    format!("{peer} rejected the connection's ECE options (connect again with others, or none)");
                Error::detailed(ErrorKind::Rejected, None, message, self.private_data.clone())
            }
            (sys::RDMA_CM_EVENT_REJECTED, reason) => {
                error!(Rejected, "{peer} rejected the connection with InfiniBand reason {reason}")
            }
            (sys::RDMA_CM_EVENT_UNREACHABLE, SERVICE_UNSUPPORTED) if datagram => handshake::refused(&peer),
            (sys::RDMA_CM_EVENT_UNREACHABLE, SERVICE_REJECTED) if datagram => rejected(),
            (kind, status) => {
                // SAFETY: the function returns a static string for any value.
                let name = unsafe { string(sys::rdma_event_str(kind)) };
                let cause =
                    if status < 0 { std::io::Error::from_raw_os_error(errno).to_string() } else { status.to_string() };
                let message = format!("cannot connect to {peer}: it did not complete the handshake ({name}: {cause})");
                Error::detailed(ErrorKind::Unreachable, (status < 0).then_some(errno), message, Vec::new())
            }
        }
    }
}

impl Entry {
    /// Notes that the connection is over, and fails its queue pair.
    pub(super) fn end(&mut self, cause: impl FnOnce() -> Error) {
        self.stage = Stage::Ended;
        if let Some(qp) = self.qp.take() {
            qp.fail(cause);
        }
    }
}
