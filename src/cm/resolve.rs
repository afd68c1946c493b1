//! Finding the device and the route for a peer's address.

use std::net::SocketAddr;
use std::ptr::{NonNull, null_mut};
use std::sync::LazyLock;
use std::time::Duration;

use super::address::{CAddr, no_loopback};
use super::channel::{Entry, Stage};
use super::event::CmEventKind;
use super::handshake::expect;
use super::id::{CmId, Raw};
use crate::device::{spare_descriptors, unusable_towards};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::util::{Object, Ownership, check};

/// What an identifier's `verbs` points to while its address is being resolved.
///
/// librdmacm leaves that field alone if the device's node GUID is 0, and version 44 then reads the transport through
/// it, inside `rdma_get_cm_event`. This context has a transport to read and nothing else.
static NO_DEVICE: LazyLock<Object<sys::ibv_context>> = LazyLock::new(|| {
    let device = sys::ibv_device { transport_type: sys::IBV_TRANSPORT_UNKNOWN, ..Default::default() };
    let context = sys::ibv_context { device: Box::into_raw(Box::new(device)), ..Default::default() };
    Object::adopt(NonNull::from(Box::leak(Box::new(context))), Ownership::Borrowed)
});

#[cold]
pub(super) fn unresolved(peer: SocketAddr, errno: i32) -> Error {
    if errno == libc::ENODEV
        && let Err(error) = spare_descriptors(0, format_args!("resolve {peer}"))
    {
        return error;
    }
    let (kind, cause) = match errno {
        libc::ENODEV | libc::EINVAL if peer.ip().is_loopback() || peer.ip().is_unspecified() => {
            return no_loopback(format_args!("resolve {peer}"), errno);
        }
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

impl Raw {
    /// librdmacm's context of the identifier's device.
    pub(super) fn verbs(self) -> Option<NonNull<sys::ibv_context>> {
        // SAFETY: the identifier is alive and locked.
        NonNull::new(unsafe { (*self.get()).verbs }).filter(|verbs| verbs.as_ptr() != NO_DEVICE.get())
    }

    /// Gives an identifier that has no device `NO_DEVICE`, or takes it away again.
    pub(super) fn guard_verbs(self, guard: bool) {
        if self.verbs().is_none() {
            // SAFETY: the identifier is alive and locked. librdmacm keeps its own note of which device it holds.
            unsafe { (*self.get()).verbs = if guard { NO_DEVICE.get() } else { null_mut() } };
        }
    }

    /// Goes on to resolve the route. A multicast address has none.
    pub(super) fn address_resolved(self, entry: &mut Entry) -> Result<Option<CmEventKind>> {
        let peer = self.peer(entry);
        if self.verbs().is_none() {
            return Err(unusable_towards(Some(peer), None, format_args!("resolve {peer}")));
        }
        if peer.ip().is_multicast() {
            entry.stage = Stage::Resolved;
            return Ok(Some(CmEventKind::Resolved));
        }
        if self.take_lowered_path(entry) {
            return Ok(None);
        }
        // SAFETY: the identifier is alive and locked.
        let started = check(unsafe { sys::rdma_resolve_route(self.get(), entry.route_timeout) });
        started.map(|()| None).map_err(|errno| unresolved(peer, errno))
    }
}

impl CmId {
    /// Starts to find the device and the route for `address`, which may each take `timeout`. To choose the local
    /// address, [`bind`](Self::bind) first. [`Resolved`](CmEventKind::Resolved) or [`Failed`](CmEventKind::Failed)
    /// follows.
    ///
    /// # Errors
    /// As [`resolve`](Self::resolve), for what is known at once.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn start_resolve(&self, address: SocketAddr, timeout: Duration) -> Result<()> {
        self.locked(|id, entry| {
            expect(entry, Stage::Idle, "resolve", "make a new one")?;
            let timeout = timeout.as_millis().clamp(1, i32::MAX as u128) as i32;
            // SAFETY: the identifier is alive and locked, and the address is whole.
            check(unsafe { sys::rdma_resolve_addr(id.get(), null_mut(), CAddr::new(address).as_ptr(), timeout) })
                .map_err(|errno| unresolved(address, errno))?;
            id.guard_verbs(true);
            (entry.stage, entry.target, entry.route_timeout) = (Stage::Resolving, Some(address), timeout);
            Ok(())
        })
    }
}
