//! A device's physical ports.

use super::context::Context;
use crate::error::{Result, error};
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// Whether a port can carry traffic.
    #[doc(alias("ibv_port_state", "ibv_port_state_str"))]
    PortState(u32) {
        /// The link is down.
        #[doc(alias = "IBV_PORT_DOWN")]
        DOWN = sys::IBV_PORT_DOWN,
        /// The link is up, but no subnet manager has configured it.
        #[doc(alias = "IBV_PORT_INIT")]
        INIT = sys::IBV_PORT_INIT,
        /// The subnet manager has configured the port, but not yet activated it.
        #[doc(alias = "IBV_PORT_ARMED")]
        ARMED = sys::IBV_PORT_ARMED,
        /// The port can carry traffic.
        #[doc(alias = "IBV_PORT_ACTIVE")]
        ACTIVE = sys::IBV_PORT_ACTIVE,
        /// The port is active, with a link error that may pass.
        #[doc(alias = "IBV_PORT_ACTIVE_DEFER")]
        ACTIVE_DEFER = sys::IBV_PORT_ACTIVE_DEFER,
    }
}

c_enum! {
    /// The kind of network that a port is on.
    LinkLayer(u8) {
        /// InfiniBand.
        #[doc(alias = "IBV_LINK_LAYER_INFINIBAND")]
        INFINIBAND = sys::IBV_LINK_LAYER_INFINIBAND,
        /// Ethernet: RoCE or iWARP.
        #[doc(alias = "IBV_LINK_LAYER_ETHERNET")]
        ETHERNET = sys::IBV_LINK_LAYER_ETHERNET,
        /// AWS's Elastic Fabric Adapter. A port has one GID, and neither a LID nor an IP address.
        #[doc(alias = "IBV_LINK_LAYER_UNSPECIFIED")]
        EFA = sys::IBV_LINK_LAYER_UNSPECIFIED,
    }
}

c_enum! {
    /// The largest payload of one packet.
    #[doc(alias = "ibv_mtu")]
    Mtu(u32) {
        /// 256 bytes.
        #[doc(alias = "IBV_MTU_256")]
        B256 = sys::IBV_MTU_256,
        /// 512 bytes.
        #[doc(alias = "IBV_MTU_512")]
        B512 = sys::IBV_MTU_512,
        /// 1024 bytes.
        #[doc(alias = "IBV_MTU_1024")]
        B1024 = sys::IBV_MTU_1024,
        /// 2048 bytes.
        #[doc(alias = "IBV_MTU_2048")]
        B2048 = sys::IBV_MTU_2048,
        /// 4096 bytes.
        #[doc(alias = "IBV_MTU_4096")]
        B4096 = sys::IBV_MTU_4096,
    }
}

impl Mtu {
    /// Converts a size in bytes.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `bytes` is 256, 512, 1024, 2048 or 4096.
    pub fn from_bytes(bytes: usize) -> Result<Self> {
        let found = (Self::B256.0..=Self::B4096.0).map(Self).find(|mtu| mtu.bytes() == bytes);
        found.ok_or_else(|| error!(InvalidInput, "{bytes} is not an MTU: use 256, 512, 1024, 2048 or 4096"))
    }

    /// The size in bytes.
    pub fn bytes(self) -> usize {
        128 << self.0.min(16)
    }
}

/// A snapshot of a port's state; from [`Context::port`].
#[derive(Clone, Debug)]
#[non_exhaustive]
#[doc(alias = "ibv_port_attr")]
pub struct Port {
    /// The port's number, from 1.
    pub number: u8,
    /// Whether the port can carry traffic.
    pub state: PortState,
    /// InfiniBand or Ethernet.
    pub link_layer: LinkLayer,
    /// The MTU in use.
    pub mtu: Mtu,
    /// The largest MTU that the port could use.
    pub max_mtu: Mtu,
    /// The port's local identifier (LID), its address on an InfiniBand subnet. It is 0 on Ethernet.
    pub lid: u16,
    /// The subnet manager's LID. It is 0 on Ethernet.
    pub sm_lid: u16,
    /// The link's rate, if the driver reports one that this crate knows.
    ///
    /// This is the effective rate, which counts all links of a bond, if rdma-core and the driver can report that.
    /// Otherwise it is the nominal rate.
    #[doc(alias = "ibv_query_port_speed")]
    pub megabits_per_second: Option<u32>,
    /// The size of the port's GID table, empty entries included.
    pub gid_table_len: u32,
    /// The size of the port's partition key table.
    pub pkey_table_len: u16,
    /// Whether every packet needs a global routing header, so that a peer must be addressed by its GID.
    pub needs_gid: bool,
}

/// Width and speed are each one bit, whose position picks from these tables.
fn nominal_rate(attr: &sys::ibv_port_attr) -> Option<u32> {
    let speed = u32::from(attr.active_speed);
    #[cfg(rdma_core_has = "active_speed_ex")]
    let speed = if attr.active_speed_ex == 0 { speed } else { attr.active_speed_ex };
    let lanes = [1, 4, 8, 12, 2].get(attr.active_width.trailing_zeros() as usize)?;
    let lane = [2500, 5000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    Some(lanes * lane.get(speed.trailing_zeros() as usize)?)
}

impl Context {
    fn effective_rate(&self, port: u8) -> Option<u32> {
        u32::try_from(self.handle().query_port_speed(port.into()).ok()?).ok()?.checked_mul(100).filter(|&rate| rate > 0)
    }

    /// Queries a port. Ports are numbered from 1.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the device has no such port.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        self.within("the port number", number.into(), 1, self.capabilities().ports.into())?;
        let attr = (self.handle().query_port(number))
            .map_err(|errno| self.failed(errno, "ibv_query_port", format_args!("query port {number}")))?;
        // Old InfiniBand drivers leave the link layer unspecified.
        let link_layer = match LinkLayer(attr.link_layer) {
            LinkLayer::EFA if !self.quirks().own_link_layer => LinkLayer::INFINIBAND,
            reported => reported,
        };
        Ok(Port {
            number,
            state: PortState(attr.state),
            link_layer,
            mtu: Mtu(attr.active_mtu),
            max_mtu: Mtu(attr.max_mtu.max(attr.active_mtu)),
            lid: attr.lid,
            sm_lid: attr.sm_lid,
            megabits_per_second: self.effective_rate(number).or_else(|| nominal_rate(&attr)),
            gid_table_len: attr.gid_tbl_len.max(0).unsigned_abs(),
            pkey_table_len: attr.pkey_tbl_len,
            needs_gid: matches!(link_layer, LinkLayer::ETHERNET | LinkLayer::EFA)
                || u32::from(attr.flags) & sys::IBV_QPF_GRH_REQUIRED != 0,
        })
    }

    /// Queries every port.
    ///
    /// # Errors
    /// [`DeviceFailed`](crate::ErrorKind::DeviceFailed) if the device has failed.
    pub fn ports(&self) -> Result<Vec<Port>> {
        (1..=self.capabilities().ports).map(|number| self.port(number)).collect()
    }

    /// Reads a port's partition keys, in the order of their indexes. iWARP has none.
    ///
    /// # Errors
    /// The same as for [`port`](Self::port).
    #[doc(alias("ibv_query_pkey", "ibv_get_pkey_index"))]
    pub fn pkeys(&self, port: u8) -> Result<Vec<u16>> {
        let query = |index: u16| {
            (self.handle().query_pkey(port, index.into()).map(u16::from_be))
                .map_err(|errno| self.failed(errno, "ibv_query_pkey", format_args!("read partition key {index}")))
        };
        (0..self.port(port)?.pkey_table_len).map(query).collect()
    }
}
