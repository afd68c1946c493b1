//! Turns rdma_cm's error numbers and failure events into errors. A cause gives the same error on every transport.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use super::address::{Peer, PortSpace};
use super::handle::{Event, IdHandle, event_name};
use super::mtu::PathChoice;
use super::redial::port_held_by_tcp;
use crate::device::{Device, no_rdma_cm, spare_descriptors, unusable_towards};
use crate::error::{Error, ErrorKind, error};
use crate::sys;

// InfiniBand's reasons for rejecting a connection.
const NOBODY_LISTENS: i32 = 8;
/// The peer's kernel has this queue pair's number in a connection that is open, or has only just ended.
const STALE_CONNECTION: i32 = 10;
/// `rdma_reject`.
const CONSUMER_DEFINED: i32 = 28;
/// `rdma_reject_ece`.
const VENDOR_OPTION: i32 = 35;
// And for a datagram service.
const SERVICE_UNSUPPORTED: i32 = 1;
const SERVICE_REJECTED: i32 = 2;

/// What an identifier was doing when a failure event came.
pub(super) struct Attempt<'a> {
    pub(super) id: &'a IdHandle,
    pub(super) peer: Peer,
    pub(super) is_accepting: bool,
    pub(super) qp_num: Option<u32>,
    pub(super) path: &'a PathChoice,
}

impl Attempt<'_> {
    #[cold]
    pub(super) fn explain(&self, event: &Event) -> Error {
        let (peer, status) = (self.peer, event.status);
        let errno = event.library_errno.unwrap_or(status.saturating_neg());
        match event.kind {
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => error!(DeviceFailed, "the RDMA device has been removed"),
            sys::RDMA_CM_EVENT_ADDR_ERROR if event.library_errno.is_some() => {
                unusable_towards(peer.0, event.library_errno, format_args!("resolve {peer}"))
            }
            sys::RDMA_CM_EVENT_ADDR_ERROR | sys::RDMA_CM_EVENT_ROUTE_ERROR => unresolved(peer, errno),
            sys::RDMA_CM_EVENT_REJECTED => self.explain_rejection(status, errno, &event.private_data),
            sys::RDMA_CM_EVENT_UNREACHABLE if self.id.is_datagram() && status == SERVICE_UNSUPPORTED => refused(peer),
            sys::RDMA_CM_EVENT_UNREACHABLE if self.id.is_datagram() && status == SERVICE_REJECTED => {
                rejected(peer, &event.private_data)
            }
            kind => {
                let name = event_name(kind);
                let cause =
                    if status < 0 { std::io::Error::from_raw_os_error(errno).to_string() } else { status.to_string() };
                let message = format!("cannot connect to {peer}: it did not complete the handshake ({name}: {cause})");
                Error::detailed(ErrorKind::Unreachable, (status < 0).then_some(errno), message, Vec::new())
            }
        }
    }

    fn explain_rejection(&self, reason: i32, errno: i32, data: &[u8]) -> Error {
        let (peer, local) = (self.peer, self.id.route().local);
        match reason {
            // On InfiniBand a loopback address resolves, and the kernel then rejects its own request.
            _ if local.is_some_and(|local| local.ip() == Ipv4Addr::LOCALHOST || local.ip() == Ipv6Addr::LOCALHOST) => {
                no_loopback(format_args!("connect to {peer}"), libc::ECONNREFUSED)
            }
            STALE_CONNECTION => {
                let qp = self.qp_num.map_or_else(|| "the queue pair".into(), |number| format!("queue pair {number}"));
                error!(
                    Rejected,
                    "{peer} rejected a stale connection: its kernel still knows {qp} from an earlier one (use a new \
                     queue pair, or drop the earlier CmId and try again after some seconds)"
                )
            }
            _ if self.is_accepting => error!(Disconnected, "{peer} gave up before the connection was established"),
            _ if reason == NOBODY_LISTENS || errno == libc::ECONNREFUSED => refused(peer),
            CONSUMER_DEFINED | ..0 => self.path.learn_mtu(self.id, peer, data).unwrap_or_else(|| rejected(peer, data)),
            VENDOR_OPTION => {
                let message =
                    format!("{peer} rejected the connection's ECE options (connect again with others, or none)");
                Error::detailed(ErrorKind::Rejected, None, message, data.to_vec())
            }
            _ => error!(Rejected, "{peer} rejected the connection with InfiniBand reason {reason}"),
        }
    }
}

fn rejected(peer: Peer, data: &[u8]) -> Error {
    // The kernel rejects in the same way when the port's listener does not match.
    let hint = match data.iter().all(|&byte| byte == 0) {
        true => {
            " and gave no reason (it may listen on that port for another address, IP version or protocol, or be unable \
             to open its device)"
        }
        false => "",
    };
    Error::detailed(ErrorKind::Rejected, None, format!("{peer} rejected the connection{hint}"), data.to_vec())
}

fn refused(peer: Peer) -> Error {
    let message = format!("cannot connect to {peer}: nobody listens there (start the server, and check the port)");
    Error::explained(ErrorKind::ConnectionRefused, libc::ECONNREFUSED, message)
}

/// The first call into librdmacm failed.
#[cold]
pub(super) fn unavailable(errno: i32, call: &str) -> Error {
    let plain = Error::os(errno, call, "use rdma_cm");
    if matches!(errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ELIBACC) {
        return plain;
    }
    Device::list().err().or_else(|| no_rdma_cm(errno)).unwrap_or(plain)
}

/// The kernel refused `rdma_bind_addr`.
#[cold]
pub(super) fn unbound(id: &IdHandle, address: SocketAddr, errno: i32) -> Error {
    let action = format!("bind to {address}");
    match errno {
        libc::ENODEV | libc::EADDRNOTAVAIL => spare_descriptors(0, &action).err().unwrap_or_else(|| {
            let cause = "no RDMA device has that address (`rdma link` and `ip address` show which do)";
            Error::explained(ErrorKind::NoDevice, errno, format!("cannot {action}: {cause}"))
        }),
        libc::EINVAL if id.port_space() == PortSpace::IPOIB && id.port() == 0 => {
            no_ipoib(errno, format_args!("the device of {}", address.ip()))
        }
        _ => Error::os(errno, "rdma_bind_addr", action),
    }
}

#[cold]
pub(super) fn unresolved(peer: Peer, errno: i32) -> Error {
    if errno == libc::ENODEV
        && let Err(error) = spare_descriptors(0, format_args!("resolve {peer}"))
    {
        return error;
    }
    let is_loopback = peer.0.is_none_or(|peer| peer.ip().is_loopback() || peer.ip().is_unspecified());
    let (kind, cause) = match errno {
        libc::ENODEV | libc::EINVAL if is_loopback => return no_loopback(format_args!("resolve {peer}"), errno),
        libc::ENODEV | libc::EADDRNOTAVAIL | libc::ENETUNREACH => (
            ErrorKind::NoDevice,
            "no RDMA device has a route to it (`ip route get` shows the interface, and `rdma link` those with a device)",
        ),
        libc::ETIMEDOUT | libc::ENXIO | libc::ENODATA | libc::EHOSTUNREACH => {
            (ErrorKind::Unreachable, "it does not answer (check that it is up, with ping)")
        }
        _ => return Error::os(errno, "rdma_resolve_addr", format_args!("resolve {peer}")),
    };
    Error::explained(kind, errno, format!("cannot resolve {peer}: {cause}"))
}

/// `rdma_connect` itself failed. siw reports the outcome of its TCP connection this way.
#[cold]
pub(super) fn unconnected(peer: Peer, errno: i32) -> Error {
    match errno {
        libc::ECONNREFUSED => refused(peer),
        libc::ETIMEDOUT => unresolved(peer, errno),
        _ => port_held_by_tcp(peer, errno)
            .unwrap_or_else(|| Error::os(errno, "rdma_connect", format_args!("connect to {peer}"))),
    }
}

/// Once the peer has left, the kernel refuses the handshake's next step as out of turn.
#[cold]
pub(super) fn gave_up(id: &IdHandle, before: &str, errno: i32) -> Error {
    Error::explained(ErrorKind::Disconnected, errno, format!("{} gave up before {before}", id.route().peer))
}

#[cold]
pub(super) fn timed_out(action: &str, peer: Peer, timeout: Option<Duration>) -> Error {
    error!(TimedOut, "cannot {action} {peer}: no answer within {:?}", timeout.unwrap_or_default())
}

/// Linux 6.12 completes no connection to a loopback address, on any transport.
#[cold]
pub(super) fn no_loopback(action: impl Display, errno: i32) -> Error {
    let message = format!(
        "cannot {action}: no RDMA device has a loopback address, and rdma_cm connects nothing through one (use the \
         address of a device, even within one machine: `rdma link` and `ip address` show them. /etc/hosts may give \
         this machine's own name a loopback address)"
    );
    Error::explained(ErrorKind::NoDevice, errno, message)
}

#[cold]
pub(super) fn no_ipoib(errno: i32, device: impl Display) -> Error {
    let message = format!(
        "{device} does not support PortSpace::IPOIB, which needs InfiniBand and an IPoIB interface that is up \
         (use PortSpace::UDP)"
    );
    Error::explained(ErrorKind::Unsupported, errno, message)
}
