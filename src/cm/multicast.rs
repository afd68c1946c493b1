//! Multicast groups.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::address::CAddr;
use super::channel::Entry;
use super::id::Raw;
use super::{CmEventKind, CmId, DatagramPeer};
use crate::error::error;
use crate::ffi::check;
use crate::memory::tick;
use crate::queue::{Link, QpShared};
use crate::{Datagram, Error, Features, Gid, QpControl, Result, sys};

/// How a group is joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Membership {
    /// To send and to receive.
    Full,
    /// Only to send, which spares this port the group's traffic.
    SendOnly,
}

pub(super) struct Group {
    /// Comes back in the event.
    cookie: usize,
    address: IpAddr,
    /// The queue pair that receives, if any.
    qp: Option<Link>,
    attached: Option<(Gid, u16)>,
}

impl Group {
    pub(super) fn detach(self) {
        if let (Some(qp), Some((gid, lid))) = (self.qp.and_then(|link| link.upgrade()), self.attached) {
            // The program may have detached it already.
            let _ = qp.detach_multicast(gid, lid);
        }
    }
}

/// A datagram queue pair is ready before it meets its identifier, so it must have been built to match.
pub(super) fn check_datagram_qp(id: Raw, qp: &QpShared) -> Result<()> {
    let (port, qkey) = (qp.settings.port, qp.settings.qkey);
    if port != id.port() || qkey != sys::RDMA_UDP_QKEY {
        return Err(error!(
            InvalidInput,
            "rdma_cm needs a datagram queue pair on port {} with the default qkey, not on port {port} with {qkey:#x} \
             (build it with QpBuilder::port(id.port()))",
            id.port()
        ));
    }
    Ok(())
}

/// Acts on the answer to a join. A failure concerns only that group.
pub(super) fn finish(entry: &mut Entry, cookie: usize, answer: Result<DatagramPeer, i32>) -> Option<CmEventKind> {
    let group = entry.groups.iter_mut().find(|group| group.cookie == cookie)?;
    let address = group.address;
    let joined = answer.map_err(|errno| Error::os(errno, "rdma_join_multicast", format_args!("join {address}")));
    let attached = joined.and_then(|peer| {
        if let (Some(qp), Some(gid)) = (group.qp.as_ref().and_then(Link::upgrade), peer.path.gid) {
            qp.attach_multicast(gid, peer.path.lid)?;
            group.attached = Some((gid, peer.path.lid));
        }
        Ok(peer)
    });
    Some(attached.map_or_else(CmEventKind::Failed, CmEventKind::Joined))
}

impl CmId {
    /// Starts to join `group`; [`Joined`](CmEventKind::Joined) or [`Failed`](CmEventKind::Failed) follows.
    ///
    /// # Errors
    /// As [`join`](Self::join), for what is known at once.
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn start_join(&self, qp: &QpControl<Datagram>, group: IpAddr, membership: Membership) -> Result<()> {
        self.locked(|id, entry| {
            id.context(entry)?.require(Features::MULTICAST, "multicast")?;
            check_datagram_qp(id, qp.shared())?;
            if !id.is_datagram() || !group.is_multicast() || entry.groups.iter().any(|joined| joined.address == group) {
                return Err(error!(
                    InvalidInput,
                    "cannot join {group}: that takes a multicast address not yet joined, and a CmId in PortSpace::UDP"
                ));
            }
            let (mut address, cookie) = (CAddr::new(SocketAddr::new(group, 0)), tick() as usize);
            let mut attr = sys::rdma_cm_join_mc_attr_ex {
                comp_mask: sys::RDMA_CM_JOIN_MC_ATTR_ADDRESS | sys::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS,
                join_flags: match membership {
                    Membership::Full => sys::RDMA_MC_JOIN_FLAG_FULLMEMBER,
                    Membership::SendOnly => sys::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER,
                },
                addr: address.as_ptr(),
            };
            // SAFETY: the identifier is alive and locked, the address is whole, and the context is never followed.
            check(unsafe {
                sys::rdma_join_multicast_ex(id.get(), &mut attr, std::ptr::without_provenance_mut(cookie))
            })
            .map_err(|errno| Error::os(errno, "rdma_join_multicast_ex", format_args!("join {group}")))?;
            let qp = (membership == Membership::Full).then(|| qp.shared().link());
            entry.groups.push(Group { cookie, address: group, qp, attached: None });
            Ok(())
        })
    }

    /// Joins `group`, has `qp` receive its datagrams, and returns where to send them. First [`bind`](Self::bind) the
    /// identifier to a device's address, or [`resolve`](Self::resolve) the group's.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::MULTICAST`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for another kind of address or identifier;
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn join(
        &self,
        qp: &QpControl<Datagram>,
        group: IpAddr,
        membership: Membership,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<DatagramPeer> {
        self.may_block()?;
        self.start_join(qp, group, membership)?;
        let joined = |event| if let CmEventKind::Joined(peer) = event { Some(peer) } else { None };
        self.outcome(&format!("join {group} from"), timeout.into(), joined).inspect_err(|_| drop(self.leave(group)))
    }

    /// Leaves `group`. Dropping the identifier leaves them all.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it was not joined.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave(&self, group: IpAddr) -> Result<()> {
        self.locked(|id, entry| {
            let Some(at) = entry.groups.iter().position(|joined| joined.address == group) else {
                return Err(error!(InvalidInput, "cannot leave {group}: this CmId has not joined it"));
            };
            entry.groups.swap_remove(at).detach();
            // SAFETY: the identifier is alive and locked, so no event of the group is unacknowledged.
            check(unsafe { sys::rdma_leave_multicast(id.get(), CAddr::new(SocketAddr::new(group, 0)).as_ptr()) })
                .map_err(|errno| Error::os(errno, "rdma_leave_multicast", format_args!("leave {group}")))
        })
    }
}
