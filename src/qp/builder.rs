//! Choosing a queue pair's settings.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::settings::Settings;
use super::srq::{Srq, SrqShared};
use crate::device::Mtu;
use crate::memory::{Access, Pd};
use crate::request::{Datagram, RawPacket, Reliable, Scalable, Transport, Unreliable, XrcSend};
use crate::sys;
use crate::util::debug_as;

/// The settings of a queue pair, and of the connection that it will have; from [`Pd::qp`].
///
/// ```no_run
/// # use rdma_verbs::*;
/// # fn demo(pd: &Pd) -> Result<()> {
/// let cq = pd.context().cq(256).build()?;
/// let qp = pd.qp().send_depth(128).recv_depth(128).max_send_sge(3).build(&cq, &cq)?;
/// # Ok(()) }
/// ```
#[must_use]
#[doc(alias("ibv_qp_init_attr", "ibv_qp_init_attr_ex", "rdma_conn_param"))]
pub struct QpBuilder<T: Transport = Reliable> {
    pub(crate) pd: Pd,
    pub(crate) settings: Settings,
    pub(crate) srq: Option<Arc<SrqShared>>,
    /// The `IBV_QP_CREATE_*` flags.
    pub(crate) flags: u32,
    transport: PhantomData<T>,
}

impl Pd {
    /// Starts building a queue pair, which is reliable (RC) unless you choose another transport.
    pub fn qp(&self) -> QpBuilder {
        let settings = Settings {
            send_depth: 16,
            recv_depth: 16,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline: None,
            signal_all: !self.context().quirks().ordered,
            port: 1,
            pkey_index: 0,
            gid_index: None,
            mtu: Mtu::B4096,
            read_depth: self.context().capabilities().max_read_depth.min(16),
            access: Access::all(),
            ack_timeout: Duration::from_millis(500),
            retries: 6,
            rnr_delay: Duration::from_micros(640),
            rnr_retries: 7,
            service_level: 0,
            traffic_class: 0,
            qkey: sys::RDMA_UDP_QKEY,
        };
        QpBuilder { pd: self.clone(), settings, srq: None, flags: 0, transport: PhantomData }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty $(as $wrap:ident)?;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.settings.$name = $($wrap)?($name);
            self
        }
    )*};
}

impl QpBuilder<Reliable> {
    /// Makes it an unreliable connected (UC) queue pair.
    pub fn unreliable(self) -> QpBuilder<Unreliable> {
        self.with_transport()
    }

    /// Makes it a datagram (UD) queue pair, which is ready to send as soon as it is built.
    pub fn datagram(self) -> QpBuilder<Datagram> {
        self.with_transport()
    }

    /// Makes it a [scalable reliable datagram](Scalable) (SRD) queue pair of AWS's EFA, which is ready to send as soon
    /// as it is built. Needs [`Features::SCALABLE`](crate::Features::SCALABLE).
    ///
    /// Of the settings for a connection, only [`rnr_retries`](Self::rnr_retries) applies, and the oldest devices ignore
    /// that too.
    #[doc(alias("efadv_create_qp_ex", "efadv_create_driver_qp"))]
    pub fn scalable(self) -> QpBuilder<Scalable> {
        self.with_transport()
    }

    /// Makes it the sending end of an extended reliable connection (XRC), which has no receive queue. Needs
    /// [`Features::XRC`](crate::Features::XRC). Run on the mlx5 provider over a model, and not on a card.
    pub fn xrc_send(self) -> QpBuilder<XrcSend> {
        self.with_transport()
    }

    /// Makes it a raw packet queue pair, which is ready to send as soon as it is built. Needs
    /// [`Features::FLOW_STEERING`](crate::Features::FLOW_STEERING), an Ethernet port and `CAP_NET_RAW`. Not run on a
    /// device.
    pub fn raw_packet(self) -> QpBuilder<RawPacket> {
        self.with_transport()
    }

    pub(crate) fn with_transport<T: Transport>(self) -> QpBuilder<T> {
        QpBuilder { pd: self.pd, settings: self.settings, srq: self.srq, flags: self.flags, transport: PhantomData }
    }
}

impl QpBuilder<RawPacket> {
    /// Has the device take the VLAN tag out of each received frame, and report it as a [`Vlan`](crate::Vlan).
    #[doc(alias = "IBV_QP_CREATE_CVLAN_STRIPPING")]
    pub fn strip_vlan(mut self) -> Self {
        self.flags |= sys::IBV_QP_CREATE_CVLAN_STRIPPING;
        self
    }
}

impl QpBuilder<Datagram> {
    setters! {
        /// The key that a datagram must carry to be received; by default rdma_cm's, `0x0123_4567`.
        qkey: u32;
    }

    /// Keeps its own multicast datagrams from coming back to it. Building fails on a device that cannot, such as rxe.
    /// Not run on a device.
    #[doc(alias = "IBV_QP_CREATE_BLOCK_SELF_MCAST_LB")]
    pub fn block_own_multicast(mut self) -> Self {
        self.flags |= sys::IBV_QP_CREATE_BLOCK_SELF_MCAST_LB;
        self
    }
}

impl<T: Transport> QpBuilder<T> {
    /// The most bytes to send inline; by default 64, or less if the device allows no more with these depths.
    #[doc(alias = "max_inline_data")]
    pub fn max_inline(mut self, bytes: usize) -> Self {
        self.settings.max_inline = Some(bytes.try_into().unwrap_or(u32::MAX));
        self
    }

    setters! {
        /// How many sends, WRITEs and READs can be in flight; 16 by default.
        #[doc(alias = "max_send_wr")]
        send_depth: u32;
        /// How many receives can be posted; 16 by default.
        #[doc(alias = "max_recv_wr")]
        recv_depth: u32;
        /// The most segments in a send, WRITE or READ; 1 by default.
        max_send_sge: u32;
        /// The most segments in a receive; 1 by default. On mlx5, short messages arrive a little sooner with 1 and no
        /// [`srq`](Self::srq), since only then are they delivered in the completion queue.
        max_recv_sge: u32;
        /// What the peer may do to regions that allow it; everything by default.
        #[doc(alias = "qp_access_flags")]
        access: Access;
        /// How many READs and atomics can be under way in each direction; 16 by default. The lower side's is used,
        /// except that siw on the accepting side takes as many as the connecting side asks to make.
        #[doc(alias("max_rd_atomic", "initiator_depth", "responder_resources"))]
        read_depth: u8;
        /// How long to wait for an acknowledgement, rounded up to 4.096 µs times a power of two; 0.54 s by default.
        /// Devices may take up to four times as long. iWARP leaves this and the next three to TCP.
        #[doc(alias = "RDMA_OPTION_ID_ACK_TIMEOUT")]
        ack_timeout: Duration;
        /// How often to send again after that, up to 7; 6 by default, so a dead link is reported after about 3.8 s.
        /// rxe takes 7 to mean forever.
        #[doc(alias = "retry_cnt")]
        retries: u8;
        /// How long the peer waits before sending again when it found no receive here; 0.64 ms by default.
        #[doc(alias = "min_rnr_timer")]
        rnr_delay: Duration;
        /// How often to send again when the peer has no receive, up to 7, which means forever and is the default.
        #[doc(alias("rnr_retry", "rnr_retry_count"))]
        rnr_retries: u8;
        /// The port; 1 by default. A connection through rdma_cm chooses this and the next five by itself.
        port: u8;
        /// The local GID. By default one is chosen once for each connection; see
        /// [`QpControl::endpoint`](crate::QpControl::endpoint).
        #[doc(alias = "sgid_index")]
        gid_index: u8 as Some;
        /// The largest MTU to use; by default the port's. The lower side's is used.
        #[doc(alias = "path_mtu")]
        mtu: Mtu;
        /// The partition; 0 by default.
        pkey_index: u16;
        /// The service level, up to 15; 0 by default.
        service_level: u8;
        /// The traffic class, which on RoCE v2 is the IP header's DSCP and ECN; 0 by default.
        traffic_class: u8;
    }

    /// Takes receives from a shared queue, rather than from one of its own.
    pub fn srq(mut self, srq: &Srq) -> Self {
        self.srq = Some(srq.shared().clone());
        self
    }
}

impl<T: Transport> Clone for QpBuilder<T> {
    fn clone(&self) -> Self {
        Self {
            pd: self.pd.clone(),
            settings: self.settings,
            srq: self.srq.clone(),
            flags: self.flags,
            transport: PhantomData,
        }
    }
}

debug_as!([T: Transport] QpBuilder<T>, "QpBuilder", |this| transport: T::NAME, settings: this.settings);
