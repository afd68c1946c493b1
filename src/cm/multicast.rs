//! Multicast groups.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use super::address::{CAddr, PortSpace};
use super::channel::Entry;
use super::event::{CmEventKind, DatagramPeer};
use super::id::{CmId, Raw};
use crate::device::{Features, Gid, LinkLayer};
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::{QpControl, QpShared, WeakQp};
use crate::request::Datagram;
use crate::sys;
use crate::util::{check, tick};

/// The name of a group. An [`IpAddr`] and a [`Gid`] convert into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MulticastGroup {
    /// A multicast address, from which the kernel derives the GID. On InfiniBand the unspecified address has the
    /// subnet manager make a new group, which others join by its GID; that has not been run on a device.
    Ip(IpAddr),
    /// The group's own GID. On RoCE that is its IP address. Not run on InfiniBand.
    Gid(Gid),
}

impl From<IpAddr> for MulticastGroup {
    fn from(ip: IpAddr) -> Self {
        Self::Ip(ip)
    }
}

impl From<Gid> for MulticastGroup {
    fn from(gid: Gid) -> Self {
        Self::Gid(gid)
    }
}

impl fmt::Display for MulticastGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(ip) => ip.fmt(f),
            Self::Gid(gid) => gid.fmt(f),
        }
    }
}

impl MulticastGroup {
    /// The kernel reads an address of InfiniBand's own family as IPv4 on Ethernet, so there a GID goes as an IP address.
    fn on(self, link: LinkLayer) -> Self {
        match self {
            Self::Gid(gid) if link == LinkLayer::ETHERNET => Self::Ip(gid.ip()),
            other => other,
        }
    }

    fn can_be_joined(self, link: LinkLayer) -> bool {
        match self {
            Self::Ip(ip) => ip.is_multicast() || (ip.is_unspecified() && link == LinkLayer::INFINIBAND),
            Self::Gid(gid) => gid.0[0] == 0xff,
        }
    }

    fn to_c(self) -> CAddr {
        match self {
            Self::Ip(ip) => CAddr::new(SocketAddr::new(ip, 0)),
            Self::Gid(gid) => CAddr::of_gid(gid),
        }
    }
}

/// How a group is joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Membership {
    /// To send and to receive.
    #[doc(alias = "RDMA_MC_JOIN_FLAG_FULLMEMBER")]
    Full,
    /// Only to send, which spares this port the group's traffic.
    #[doc(alias = "RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER")]
    SendOnly,
}

pub(super) struct Group {
    /// Comes back in the event.
    cookie: usize,
    /// As the kernel was told it.
    address: MulticastGroup,
    link: LinkLayer,
    /// The queue pair that receives, if any.
    qp: Option<WeakQp>,
    attached: Option<(Gid, u16)>,
}

impl Group {
    fn is(&self, group: MulticastGroup) -> bool {
        self.address == group.on(self.link)
    }

    pub(super) fn detach(self) {
        if let (Some(qp), Some((gid, lid))) = (self.qp.and_then(|link| link.upgrade()), self.attached) {
            // The program may have detached it already.
            let _ = qp.detach_multicast(gid, lid);
        }
    }

    pub(super) fn leave(self, id: Raw) -> Result<(), i32> {
        let mut address = self.address.to_c();
        self.detach();
        // SAFETY: the identifier is alive and locked, so no event of the group is unacknowledged.
        check(unsafe { sys::rdma_leave_multicast(id.get(), address.as_ptr()) })
    }
}

impl Raw {
    pub(super) fn is_ipoib(self) -> bool {
        // SAFETY: the identifier is alive and locked.
        unsafe { (*self.get()).ps == PortSpace::IPOIB.0 }
    }

    /// The key of its datagrams, or an error number.
    fn qkey(self) -> Result<u32, i32> {
        if !self.is_ipoib() {
            return Ok(sys::RDMA_UDP_QKEY);
        }
        let (mut attr, mut mask) = (sys::ibv_qp_attr { qp_state: sys::IBV_QPS_INIT, ..Default::default() }, 0);
        // SAFETY: the identifier is alive and locked, and both results are writable.
        check(unsafe { sys::rdma_init_qp_attr(self.get(), &mut attr, &mut mask) }).map(|()| attr.qkey)
    }
}

pub(super) fn no_ipoib(errno: i32, device: impl fmt::Display) -> Error {
    let message = format!(
        "{device} does not support PortSpace::IPOIB, which needs InfiniBand and an IPoIB interface that is up \
         (use PortSpace::UDP)"
    );
    Error::explained(ErrorKind::Unsupported, errno, message)
}

/// A datagram queue pair is ready before it meets its identifier, so it must have been built to match.
pub(super) fn check_datagram_qp(id: Raw, qp: &QpShared) -> Result<()> {
    let (port, qkey) = (qp.settings.port, qp.settings.qkey);
    let wanted = id.qkey().map_err(|errno| no_ipoib(errno, qp.context().name()))?;
    if port != id.port() || qkey != wanted {
        return Err(error!(
            InvalidInput,
            "rdma_cm needs a datagram queue pair on port {} with the qkey {wanted:#x}, not on port {port} with \
             {qkey:#x} (build it with QpBuilder::port(id.port()) and QpBuilder::qkey(id.qkey()?))",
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
        if let (Some(qp), Some(gid)) = (group.qp.as_ref().and_then(WeakQp::upgrade), peer.path.gid) {
            qp.attach_multicast(gid, peer.path.lid)?;
            group.attached = Some((gid, peer.path.lid));
        }
        Ok(peer)
    });
    Some(attached.map_or_else(CmEventKind::Failed, CmEventKind::Joined))
}

impl CmId {
    /// The key that a datagram queue pair needs in order to be used with this identifier. In [`PortSpace::UDP`] it is
    /// the default of [`QpBuilder::qkey`](crate::QpBuilder::qkey).
    ///
    /// # Errors
    /// As [`context`](Self::context); [`Unsupported`](ErrorKind::Unsupported) in [`PortSpace::IPOIB`] on a port that
    /// does not carry IP over InfiniBand.
    pub fn qkey(&self) -> Result<u32> {
        self.locked(|id, entry| {
            let context = id.context(entry)?;
            id.qkey().map_err(|errno| no_ipoib(errno, context.name()))
        })
    }

    /// Starts to join `group`; [`Joined`](CmEventKind::Joined) or [`Failed`](CmEventKind::Failed) follows.
    ///
    /// # Errors
    /// As [`join`](Self::join), for what is known at once.
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn start_join(
        &self,
        qp: &QpControl<Datagram>,
        group: impl Into<MulticastGroup>,
        membership: Membership,
    ) -> Result<()> {
        self.locked(|id, entry| {
            let context = id.context(entry)?;
            context.require(Features::MULTICAST, "multicast")?;
            check_datagram_qp(id, qp.shared())?;
            let link = context.port(id.port())?.link_layer;
            let group = group.into().on(link);
            if !id.is_datagram() || !group.can_be_joined(link) || entry.groups.iter().any(|joined| joined.is(group)) {
                return Err(error!(
                    InvalidInput,
                    "cannot join {group}: that takes a multicast address not yet joined, and a CmId in PortSpace::UDP"
                ));
            }
            let (mut address, cookie) = (group.to_c(), tick() as usize);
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
            entry.groups.push(Group { cookie, address: group, link, qp, attached: None });
            Ok(())
        })
    }

    /// Joins `group`, has `qp` receive its datagrams, and returns where to send them. First [`bind`](Self::bind) the
    /// identifier to a device's address, or [`resolve`](Self::resolve) the group's.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Features::MULTICAST`];
    /// [`InvalidInput`](ErrorKind::InvalidInput) for another kind of address or identifier;
    /// [`TimedOut`](ErrorKind::TimedOut).
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn join(
        &self,
        qp: &QpControl<Datagram>,
        group: impl Into<MulticastGroup>,
        membership: Membership,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<DatagramPeer> {
        self.may_block()?;
        let group = group.into();
        self.start_join(qp, group, membership)?;
        let joined = |event| if let CmEventKind::Joined(peer) = event { Some(peer) } else { None };
        self.outcome(&format!("join {group} from"), timeout.into(), joined).inspect_err(|_| drop(self.leave(group)))
    }

    /// Leaves `group`. Dropping the identifier leaves them all.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it was not joined.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave(&self, group: impl Into<MulticastGroup>) -> Result<()> {
        let group = group.into();
        self.locked(|id, entry| {
            let Some(at) = entry.groups.iter().position(|joined| joined.is(group)) else {
                return Err(error!(InvalidInput, "cannot leave {group}: this CmId has not joined it"));
            };
            let left = entry.groups.swap_remove(at).leave(id);
            left.map_err(|errno| Error::os(errno, "rdma_leave_multicast", format_args!("leave {group}")))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, Ipv6Addr};

    use super::*;

    #[test]
    fn a_gid_keeps_its_own_family_only_on_infiniband() {
        let gid = Gid("ff12:401b:ffff::1".parse::<Ipv6Addr>().unwrap().octets());
        for (link, family) in [(LinkLayer::INFINIBAND, 27), (LinkLayer::ETHERNET, libc::AF_INET6 as u16)] {
            let mut address = MulticastGroup::from(gid).on(link).to_c();
            // SAFETY: both families begin with 24 initialised bytes, and have the address at 8.
            let bytes = unsafe { address.as_ptr().cast::<[u8; 24]>().read() };
            assert_eq!((&bytes[..2], &bytes[8..]), (&family.to_ne_bytes()[..], &gid.0[..]));
        }
    }

    #[test]
    fn only_a_subnet_manager_makes_up_groups() {
        let unspecified = MulticastGroup::Ip(Ipv4Addr::UNSPECIFIED.into());
        assert!(unspecified.can_be_joined(LinkLayer::INFINIBAND) && !unspecified.can_be_joined(LinkLayer::ETHERNET));
    }
}
