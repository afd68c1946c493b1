//! Connecting without rdma_cm.

use std::net::IpAddr;

use super::attr::{QpAttr, QpState};
use super::control::QpControl;
use super::path::AhAttr;
use super::settings::attributes_of;
use crate::device::{Features, Gid, GidIdentity, Mtu};
use crate::error::{Result, error};
use crate::request::{Connected, Transport};
use crate::sys;
use crate::util::lock;

const VERSION: u8 = 1;

/// What a peer needs in order to connect to a queue pair without rdma_cm.
///
/// Each side gets its own from [`QpControl::endpoint`], sends it to the other by any means, such as TCP, and passes the
/// one that it receives to [`QpControl::connect`].
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let mut contexts = Device::list()?.into_iter().filter_map(|device| device.open().ok());
/// # let Some(context) = contexts.find(|context| context.capabilities().has(Features::CONNECT_BY_HAND)) else { return Ok(()) };
/// let (pd, mut cq) = (context.alloc_pd()?, context.cq(64).build()?);
/// let (mut near, far) = (pd.qp().build(&cq, &cq)?, pd.qp().build(&cq, &cq)?);
/// let (from_near, from_far) = (near.endpoint()?.to_bytes(), far.endpoint()?.to_bytes());
/// near.connect(&Endpoint::from_bytes(&from_far)?)?;
/// far.connect(&Endpoint::from_bytes(&from_near)?)?;
///
/// let theirs = pd.register(b"far away".to_vec())?.freeze(Access::REMOTE_READ)?;
/// near.read(pd.alloc(4)?.into_buf()?, theirs.remote().slice(4..)?, 0)?;
/// let done = cq.wait_one(timeout)?;
/// done.status()?;
/// assert_eq!(done.into_bufs().next().as_deref(), Some(&b"away"[..]));
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The queue pair's number.
    pub qp_num: u32,
    /// The packet sequence number (PSN) of the first packet that the queue pair will send. SRD has no such
    /// number, and has the queue pair's Q_Key here.
    pub psn: u32,
    /// The port's LID, which is 0 on Ethernet.
    pub lid: u16,
    /// The GID that the queue pair sends from.
    pub gid: Option<Gid>,
    /// The largest MTU that the queue pair accepts.
    pub mtu: Mtu,
    /// How many READs and atomics may be in flight in each direction.
    pub read_depth: u8,
}

impl Endpoint {
    /// The length of an encoded endpoint.
    pub const ENCODED_LEN: usize = 32;

    /// Builds the endpoint of a peer that does not use this crate. The MTU is 4096 and the READ depth is 1; set those
    /// fields if you know the peer's values.
    pub fn new(qp_num: u32, psn: u32, lid: u16, gid: Option<Gid>) -> Self {
        Self { qp_num, psn, lid, gid, mtu: Mtu::B4096, read_depth: 1 }
    }

    /// Encodes the endpoint. Numbers are big-endian, and the other bytes are zero.
    ///
    /// | Offset | Bytes | Field |
    /// |---|---|---|
    /// | 0 | 1 | the format's version, 1 |
    /// | 1 | 1 | the MTU, as an `ibv_mtu` |
    /// | 2 | 1 | the READ depth |
    /// | 4 | 4 | the queue pair's number |
    /// | 8 | 4 | the packet sequence number |
    /// | 12 | 2 | the LID |
    /// | 16 | 16 | the GID, or zeros for none |
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[..3].copy_from_slice(&[VERSION, self.mtu.0 as u8, self.read_depth]);
        bytes[4..8].copy_from_slice(&self.qp_num.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.psn.to_be_bytes());
        bytes[12..14].copy_from_slice(&self.lid.to_be_bytes());
        bytes[16..].copy_from_slice(&self.gid.unwrap_or_default().0);
        bytes
    }

    /// Decodes an endpoint from the start of `bytes`.
    ///
    /// # Errors
    /// [`Protocol`](crate::ErrorKind::Protocol) for too few bytes, another version, or a value out of range.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (&[head, gid, ..], _) = bytes.as_chunks::<16>() else {
            return Err(error!(Protocol, "an Endpoint takes {} bytes, not {}", Self::ENCODED_LEN, bytes.len()));
        };
        let [version, mtu, read_depth, _, q0, q1, q2, q3, p0, p1, p2, p3, l0, l1, _, _] = head;
        if version != VERSION {
            return Err(error!(Protocol, "not an Endpoint of version {VERSION}: its first byte is {version}"));
        }
        let (qp_num, psn, mtu) =
            (u32::from_be_bytes([q0, q1, q2, q3]), u32::from_be_bytes([p0, p1, p2, p3]), Mtu(mtu.into()));
        if q0 != 0 || p0 != 0 || !(Mtu::B256..=Mtu::B4096).contains(&mtu) {
            return Err(error!(
                Protocol,
                "an Endpoint is out of range: number {qp_num:#x}, sequence {psn:#x}, {mtu:?}"
            ));
        }
        let gid = Some(Gid(gid)).filter(|&gid| gid != Gid::default());
        Ok(Self { qp_num, psn, lid: u16::from_be_bytes([l0, l1]), gid, mtu, read_depth })
    }
}

impl<T: Transport> QpControl<T> {
    /// This queue pair's endpoint, to send to the peer.
    ///
    /// Its GID is the one at the builder's [`gid_index`](crate::QpBuilder::gid_index), or else
    /// [`Context::default_gid`](crate::Context::default_gid). A connection has one GID, chosen by whichever of
    /// `endpoint`, [`endpoint_towards`](Self::endpoint_towards), [`path_to`](Self::path_to) and
    /// [`connect`](Self::connect) you call first. The queue pair keeps that GID until [`Qp::reset`](crate::Qp::reset),
    /// even if the GID moves to another index of the port's table.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) for a connection without [`Features::CONNECT_BY_HAND`].
    /// - [`NoDevice`](crate::ErrorKind::NoDevice) if the port has no GID.
    pub fn endpoint(&self) -> Result<Endpoint> {
        self.describe(None)
    }

    /// Like [`endpoint`](Self::endpoint), with the GID that [`Context::gid_towards`](crate::Context::gid_towards) picks
    /// for `peer`. Use this on a port that is in several networks, and pass the address that you exchange endpoints
    /// with.
    ///
    /// # Errors
    /// As [`endpoint`](Self::endpoint).
    pub fn endpoint_towards(&self, peer: IpAddr) -> Result<Endpoint> {
        self.describe(Some(peer))
    }

    fn describe(&self, peer: Option<IpAddr>) -> Result<Endpoint> {
        let (context, shared) = (self.pd().context(), self.shared());
        let settings = &shared.settings;
        if !T::ADDRESSED {
            context.require(Features::CONNECT_BY_HAND, "connecting by hand; use a CmId")?;
        }
        Ok(Endpoint {
            qp_num: shared.number,
            psn: if T::SCALABLE { settings.qkey } else { shared.psn() },
            lid: context.port(settings.port)?.lid,
            gid: Some(self.own_gid(peer)?.gid),
            mtu: settings.mtu,
            read_depth: settings.read_depth,
        })
    }

    /// Whether the queue pair keeps to one GID. A datagram's source GID may vary, since no peer checks it.
    fn has_one_gid(&self) -> bool {
        !T::DATAGRAM || self.shared().settings.gid_index.is_some()
    }

    fn own_gid(&self, peer: Option<IpAddr>) -> Result<GidIdentity> {
        let shared = self.shared();
        let (psn, mut chosen) = (shared.psn(), lock(&shared.chosen_gid));
        if let Some((_, gid)) = chosen.filter(|&(made_for, _)| made_for == psn && self.has_one_gid()) {
            return Ok(gid);
        }
        let (_, gid) = self.pd().context().choose_gid(shared.settings.port, shared.settings.gid_index, peer)?;
        *chosen = Some((psn, gid));
        Ok(gid)
    }

    /// If `path` needs a local GID and names none, fills in the present index of this queue pair's GID.
    pub(crate) fn with_own_gid(&self, path: AhAttr) -> Result<AhAttr> {
        let (context, port) = (self.pd().context(), self.shared().settings.port);
        let is_open = path.gid_index.is_none() && path.port == port && self.has_one_gid();
        let Some(peer) = path.gid.filter(|_| is_open) else { return Ok(path) };
        let own = self.own_gid(Some(peer.ip()))?;
        let Some(index) = context.find_gid(port, own)? else {
            return Err(error!(
                NoDevice,
                "port {port} of {} no longer has the GID {}, which queue pair {} gave as its own (give the interface \
                 that address again, or reset the queue pair and exchange new endpoints)",
                context.name(),
                own.gid.ip(),
                self.shared().number
            ));
        };
        context.within("the path's gid_index", index, 0, u8::MAX.into())?;
        Ok(AhAttr { gid_index: Some(index as u8), ..path })
    }

    /// The path to `peer`, from this queue pair's GID, with the port and service level that the queue pair was built
    /// with.
    ///
    /// # Errors
    /// If the port cannot be queried; [`NoDevice`](crate::ErrorKind::NoDevice) if it has lost the queue pair's GID.
    pub fn path_to(&self, peer: &Endpoint) -> Result<AhAttr> {
        let settings = &self.shared().settings;
        let global = self.pd().context().port(settings.port)?.needs_gid || settings.gid_index.is_some();
        self.with_own_gid(AhAttr {
            service_level: settings.service_level,
            traffic_class: settings.traffic_class,
            ..AhAttr::new(settings.port, peer.lid, peer.gid.filter(|_| global))
        })
    }
}

impl<T: Connected> QpControl<T> {
    /// Connects to `peer`, which takes the queue pair through RTR to RTS. The connection uses the lower of the two
    /// MTUs, and the lower of the two READ depths.
    ///
    /// The peer must connect too. A message sent before it has done so is lost, or on a reliable connection is retried
    /// after the [`ack_timeout`](crate::QpBuilder::ack_timeout).
    ///
    /// # Errors
    /// - [`Unreachable`](crate::ErrorKind::Unreachable) if there is no route to the peer's GID.
    /// - As [`modify`](Self::modify), whose message names the attribute, and as [`path_to`](Self::path_to).
    #[doc(alias = "ibv_modify_qp")]
    pub fn connect(&self, peer: &Endpoint) -> Result<()> {
        let (local, settings) = (self.describe(peer.gid.map(Gid::ip))?, &self.shared().settings);
        let read_depth = local.read_depth.min(peer.read_depth);
        let receive = QpAttr::new()
            .state(QpState::READY_TO_RECEIVE)
            .path(self.path_to(peer)?)
            .mtu(local.mtu.min(peer.mtu))
            .peer_qp_num(peer.qp_num)
            .recv_psn(peer.psn)
            .peer_read_depth(read_depth)
            .rnr_delay(settings.rnr_delay);
        let send = QpAttr::new()
            .state(QpState::READY_TO_SEND)
            .send_psn(local.psn)
            .read_depth(read_depth)
            .ack_timeout(settings.ack_timeout)
            .retries(settings.retries)
            .rnr_retries(settings.rnr_retries);
        [receive, send].into_iter().try_for_each(|mut changes| {
            changes.mask &= attributes_of(T::TYPE) | sys::IBV_QP_STATE;
            self.modify(&changes)
        })
    }
}
