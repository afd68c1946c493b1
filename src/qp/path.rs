//! Paths from a local port to a remote one.

use crate::device::{Context, Gid, GidType};
use crate::error::{Result, error};
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The static rate of a path: a limit on how fast the local port sends along it.
    #[doc(alias = "ibv_rate")]
    Rate(u32) {
        /// The port's full rate.
        #[doc(alias = "IBV_RATE_MAX")]
        UNLIMITED = sys::IBV_RATE_MAX,
    }
}

/// The path from a local port to a peer's port, also called an address vector.
///
/// You rarely fill one in. [`QpControl::path_to`](crate::QpControl::path_to) works it out from the peer's endpoint, and
/// [`QpControl::path_back`](crate::QpControl::path_back) from a received datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_ah_attr", "ibv_global_route"))]
pub struct AhAttr {
    /// The local port's number.
    pub port: u8,
    /// The peer's LID, on InfiniBand.
    pub lid: u16,
    /// The peer's GID. If it is set, packets have a global routing header (GRH), which RoCE requires.
    pub gid: Option<Gid>,
    /// The index of the local GID. With `None`, a connected queue pair uses its own GID, and other paths use the one
    /// that [`Context::gid_towards`] picks for the peer.
    pub gid_index: Option<u8>,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// On RoCE v2, the IP header's DSCP and ECN.
    pub traffic_class: u8,
    /// A 20-bit label by which the network picks among routes of equal cost.
    #[doc(alias = "ibv_flow_label_to_udp_sport")]
    pub flow_label: u32,
    /// Which of the local port's LIDs to send from.
    pub path_bits: u8,
    /// A limit on the send rate.
    pub rate: Rate,
}

impl AhAttr {
    /// A path from the local `port` to a peer, with a hop limit of 64 and no other options.
    pub fn new(port: u8, lid: u16, gid: Option<Gid>) -> Self {
        Self { port, lid, gid, gid_index: None, hop_limit: 64, ..Self::from_c(&sys::ibv_ah_attr::default()) }
    }

    pub(crate) fn from_c(attr: &sys::ibv_ah_attr) -> Self {
        let global = attr.is_global != 0;
        Self {
            port: attr.port_num,
            lid: attr.dlid,
            gid: global.then_some(Gid::from_c(attr.grh.dgid)),
            gid_index: global.then_some(attr.grh.sgid_index),
            service_level: attr.sl,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            flow_label: attr.grh.flow_label,
            path_bits: attr.src_path_bits,
            rate: Rate(attr.static_rate.into()),
        }
    }

    pub(crate) fn to_c(self, context: &Context) -> Result<sys::ibv_ah_attr> {
        context.within("the path's service_level", self.service_level.into(), 0, 15)?;
        context.within("the path's flow_label", self.flow_label, 0, 0xf_ffff)?;
        let mut attr = sys::ibv_ah_attr {
            dlid: self.lid,
            sl: self.service_level,
            src_path_bits: self.path_bits,
            static_rate: self.rate.0 as u8,
            port_num: self.port,
            ..Default::default()
        };
        let name = context.name();
        let Some(gid) = self.gid else {
            if context.port(self.port)?.needs_gid {
                return Err(error!(
                    InvalidInput,
                    "the path has no gid, and {name} needs one (C programs take it with -g)"
                ));
            }
            return Ok(attr);
        };
        let (local, _) = context.choose_gid(self.port, self.gid_index, Some(gid.ip()))?;
        if local.kind == GidType::ROCE_V2 && local.gid.ip().is_ipv4() != gid.ip().is_ipv4() {
            return Err(error!(
                InvalidInput,
                "the path's gid {} and the local GID {} at index {} of {name} are of different IP versions (choose \
                 matching ones with gid_index)",
                gid.ip(),
                local.gid.ip(),
                local.index
            ));
        }
        context.within("the path's gid_index", local.index, 0, u8::MAX.into())?;
        let Self { flow_label, hop_limit, traffic_class, .. } = self;
        let sgid_index = local.index as u8;
        attr.grh = sys::ibv_global_route { dgid: gid.to_c(), flow_label, sgid_index, hop_limit, traffic_class };
        attr.is_global = 1;
        Ok(attr)
    }
}
