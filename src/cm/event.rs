//! Reading events: each one moves an identifier's state on, and most are then reported.

use std::os::fd::AsFd;
use std::time::Duration;

use super::address::DatagramPeer;
use super::channel::EventChannel;
use super::handle::Event;
use super::id::CmId;
use super::state::{CmKey, Stage, State};
use crate::error::{Error, Result};
use crate::sys;
use crate::util::wait::{self, Deadline};

/// The peer's answer to a connection request.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Established {
    /// The private data that the server accepted with. It is empty on the server's own side.
    ///
    /// InfiniBand and RoCE pad it with zeros to [`max_accept_data`](crate::Capabilities::max_accept_data), so your
    /// format must carry its own length.
    pub private_data: Vec<u8>,
    /// In the UDP port space, where to send datagrams to reach the server.
    pub datagram_peer: Option<DatagramPeer>,
}

/// An event from [`EventChannel::wait`]. The crate has already acknowledged it, and updated the queue pair.
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias = "rdma_cm_event")]
pub struct CmEvent {
    /// The [`key`](CmId::key) of the identifier that the event is for. For a request, that is the listener.
    pub id: CmKey,
    /// What happened.
    pub kind: CmEventKind,
}

/// What happened to a [`CmId`].
#[derive(Debug)]
#[non_exhaustive]
#[doc(alias("rdma_cm_event_type", "rdma_event_str"))]
pub enum CmEventKind {
    /// The address and the route are resolved. Create a queue pair on [`CmId::context`], and connect it.
    #[doc(alias("RDMA_CM_EVENT_ADDR_RESOLVED", "RDMA_CM_EVENT_ROUTE_RESOLVED"))]
    Resolved,
    /// A client wants to connect. Accept or reject the new identifier, whose events go to the listener's channel.
    /// Dropping it rejects the client.
    #[doc(alias = "RDMA_CM_EVENT_CONNECT_REQUEST")]
    Request(CmId),
    /// The queue pair is connected, and you can post sends.
    #[doc(alias("RDMA_CM_EVENT_ESTABLISHED", "RDMA_CM_EVENT_CONNECT_RESPONSE"))]
    Established(Established),
    /// The connection has ended. The queue pair is in the error state, so its work requests complete as flushed and
    /// return their buffers.
    #[doc(alias = "RDMA_CM_EVENT_DISCONNECTED")]
    Disconnected,
    /// Resolving, connecting or joining has failed, or the device has been removed.
    #[doc(alias("RDMA_CM_EVENT_REJECTED", "RDMA_CM_EVENT_UNREACHABLE", "RDMA_CM_EVENT_DEVICE_REMOVAL"))]
    Failed(Error),
    /// A multicast group has been joined.
    #[doc(alias = "RDMA_CM_EVENT_MULTICAST_JOIN")]
    Joined(DatagramPeer),
    /// The hardware address of the local interface has changed, as after a bond's failover, or that of the next hop
    /// has. The connection goes on for as long as its packets arrive.
    #[doc(alias = "RDMA_CM_EVENT_ADDR_CHANGE")]
    AddressChanged,
}

impl EventChannel {
    /// Returns the next event, or `None` once `timeout` has passed. A timeout of `Duration::ZERO` does not wait, and
    /// one of `None` waits forever.
    ///
    /// Reading an event also acts on it: this call makes a connecting queue pair ready to send, and moves the queue
    /// pair of an ended connection to the error state.
    ///
    /// # Errors
    /// Only if the channel itself fails. A failed connection is an event.
    #[doc(alias("rdma_get_cm_event", "rdma_ack_cm_event"))]
    pub fn wait(&self, timeout: impl Into<Option<Duration>>) -> Result<Option<CmEvent>> {
        wait::until(self.as_fd(), Deadline::after(timeout.into()), || self.next())
    }

    fn next(&self) -> Result<Option<CmEvent>> {
        let mut states = self.states();
        loop {
            let mut event = match self.handle().next_event() {
                Ok(event) => event,
                Err(libc::EAGAIN) => return Ok(None),
                Err(libc::EINTR) => continue,
                Err(errno) => return Err(Error::os(errno, "rdma_get_cm_event", "read a connection event")),
            };
            // An identifier has no state if C code made it, or if it is being destroyed.
            let Some(state) = states.get_mut(&event.id) else { continue };
            let id = state.key();
            let kind = match event.request.take() {
                Some(request) => {
                    let state = State::requested(request, event.read_depths);
                    Some(CmEventKind::Request(CmId::register(self, &mut states, state, event.private_data)))
                }
                None => apply(event, state).unwrap_or_else(|error| Some(CmEventKind::Failed(state.fail(error)))),
            };
            if let Some(kind) = kind {
                return Ok(Some(CmEvent { id, kind }));
            }
        }
    }
}

/// Acts on `event`, and returns what to report. An error ends the connection.
fn apply(event: Event, state: &mut State) -> Result<Option<CmEventKind>> {
    let stage = state.stage();
    Ok(match event.kind {
        sys::RDMA_CM_EVENT_ADDR_RESOLVED => {
            state.on_address()?;
            (state.stage() == Stage::Resolved).then_some(CmEventKind::Resolved)
        }
        sys::RDMA_CM_EVENT_ROUTE_RESOLVED if event.status == 0 => {
            state.on_route();
            Some(CmEventKind::Resolved)
        }
        sys::RDMA_CM_EVENT_CONNECT_RESPONSE | sys::RDMA_CM_EVENT_ESTABLISHED if event.status == 0 => {
            if stage == Stage::Ended {
                return Ok(None);
            }
            state.on_answer(&event)?;
            // iWARP can hand the accepting side the request's data again.
            let private_data = if stage == Stage::Accepting { Vec::new() } else { event.private_data };
            Some(CmEventKind::Established(Established { private_data, datagram_peer: event.datagram_peer }))
        }
        sys::RDMA_CM_EVENT_DISCONNECTED => {
            state.on_disconnect();
            Some(CmEventKind::Disconnected)
        }
        sys::RDMA_CM_EVENT_MULTICAST_JOIN | sys::RDMA_CM_EVENT_MULTICAST_ERROR => {
            let answer = state.groups().0.finish_join(&event);
            answer.map(|answer| answer.map_or_else(CmEventKind::Failed, CmEventKind::Joined))
        }
        sys::RDMA_CM_EVENT_ADDR_CHANGE => Some(CmEventKind::AddressChanged),
        // On RoCE the kernel also says this whenever the next hop's neighbour entry differs, even for an instant. The
        // queue pair keeps its path, and fails by itself if that has stopped working.
        sys::RDMA_CM_EVENT_UNREACHABLE if !matches!(stage, Stage::Connecting | Stage::Accepting) => {
            (stage != Stage::Ended).then_some(CmEventKind::AddressChanged)
        }
        sys::RDMA_CM_EVENT_ADDR_ERROR..=sys::RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(state.explain(&event)),
        _ => None,
    })
}
