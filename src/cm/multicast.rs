//! Multicast groups.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::address::{CAddr, DatagramPeer};
use super::handle::{Event, IdHandle};
use crate::device::{Gid, LinkLayer};
use crate::error::{Error, Result, error};
use crate::qp::WeakQp;
use crate::sys;
use crate::util::{tick, trace};

/// The name of a multicast group. An [`IpAddr`] and a [`Gid`] convert into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MulticastGroup {
    /// A multicast IP address, from which the kernel derives the GID.
    ///
    /// On InfiniBand, the unspecified address asks the subnet manager for a new group, which others join by its GID.
    /// That case has not been run on a device.
    Ip(IpAddr),
    /// The group's GID. On RoCE, the GID is the group's IP address. Not run on InfiniBand.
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
    /// On Ethernet the kernel reads an `AF_IB` address as IPv4, so a GID has to go as an IP address.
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

/// Whether a member of a multicast group receives the group's datagrams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Membership {
    /// The member sends and receives.
    #[doc(alias = "RDMA_MC_JOIN_FLAG_FULLMEMBER")]
    Full,
    /// The member only sends, so the group's traffic is not routed to its port.
    #[doc(alias = "RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER")]
    SendOnly,
}

struct Group {
    /// Comes back in the group's events.
    cookie: usize,
    /// In the form given to the kernel.
    address: MulticastGroup,
    link: LinkLayer,
    /// The queue pair that receives, if any.
    qp: Option<WeakQp>,
    /// The GID and LID that the queue pair has been attached to.
    attached: Option<(Gid, u16)>,
}

impl Group {
    fn detach(self) {
        if let (Some(qp), Some((gid, lid))) = (self.qp.and_then(|qp| qp.upgrade()), self.attached) {
            // The user may have detached it already.
            let _ = qp.detach_multicast(gid, lid);
        }
    }

    fn leave(self, id: &IdHandle) -> Result<()> {
        let group = self.address;
        trace!(debug, %group, "leaving a multicast group");
        self.detach();
        id.leave(&mut group.to_c())
            .map_err(|errno| Error::os(errno, "rdma_leave_multicast", format_args!("leave {group}")))
    }
}

/// The groups that one identifier has joined, or is joining.
#[derive(Default)]
pub(super) struct Groups(Vec<Group>);

impl Groups {
    fn position(&self, group: MulticastGroup) -> Option<usize> {
        self.0.iter().position(|joined| joined.address == group.on(joined.link))
    }

    pub(super) fn start_join(
        &mut self,
        id: &IdHandle,
        link: LinkLayer,
        qp: WeakQp,
        group: MulticastGroup,
        membership: Membership,
    ) -> Result<()> {
        let (group, cookie) = (group.on(link), tick() as usize);
        if !id.is_datagram() || !group.can_be_joined(link) || self.position(group).is_some() {
            return Err(error!(
                InvalidInput,
                "cannot join {group}: that takes a multicast address not yet joined, and a CmId in PortSpace::UDP"
            ));
        }
        let (flags, qp) = match membership {
            Membership::Full => (sys::RDMA_MC_JOIN_FLAG_FULLMEMBER, Some(qp)),
            Membership::SendOnly => (sys::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, None),
        };
        id.join(&mut group.to_c(), flags, cookie)
            .map_err(|errno| Error::os(errno, "rdma_join_multicast_ex", format_args!("join {group}")))?;
        self.0.push(Group { cookie, address: group, link, qp, attached: None });
        Ok(())
    }

    /// Acts on the answer to a join, unless the group has been left since. A failure concerns only that group.
    pub(super) fn finish_join(&mut self, event: &Event) -> Option<Result<DatagramPeer>> {
        let group = self.0.iter_mut().find(|group| group.cookie == event.cookie)?;
        trace!(debug, group = %group.address, status = event.status, "a multicast join was answered");
        let Some(peer) = event.datagram_peer.filter(|_| event.kind == sys::RDMA_CM_EVENT_MULTICAST_JOIN) else {
            let action = &format!("join {}", group.address);
            return Some(Err(Error::os(event.status.saturating_abs(), "rdma_join_multicast", action)));
        };
        if let (Some(qp), Some(gid)) = (group.qp.as_ref().and_then(WeakQp::upgrade), peer.path.gid) {
            if let Err(error) = qp.attach_multicast(gid, peer.path.lid) {
                return Some(Err(error));
            }
            group.attached = Some((gid, peer.path.lid));
        }
        Some(Ok(peer))
    }

    pub(super) fn leave(&mut self, id: &IdHandle, group: MulticastGroup) -> Result<()> {
        let not_joined = || error!(InvalidInput, "cannot leave {group}: this CmId has not joined it");
        let at = self.position(group).ok_or_else(not_joined)?;
        self.0.swap_remove(at).leave(id)
    }

    /// Leaves every group, since `rdma_destroy_id` would leak librdmacm's record of each. A borrowed identifier stays a
    /// member, and only the queue pairs are detached.
    pub(super) fn close(self, id: &IdHandle) {
        for group in self.0 {
            if id.is_owned() { drop(group.leave(id)) } else { group.detach() }
        }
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
            let address = MulticastGroup::from(gid).on(link).to_c();
            let bytes = &address.bytes()[..24];
            assert_eq!((&bytes[..2], &bytes[8..]), (&family.to_ne_bytes()[..], &gid.0[..]));
        }
    }

    #[test]
    fn only_a_subnet_manager_makes_up_groups() {
        let unspecified = MulticastGroup::Ip(Ipv4Addr::UNSPECIFIED.into());
        assert!(unspecified.can_be_joined(LinkLayer::INFINIBAND) && !unspecified.can_be_joined(LinkLayer::ETHERNET));
    }
}
