//! Addressing datagrams.

use std::ptr::NonNull;
use std::sync::Arc;

use super::control::QpControl;
use crate::completion::Completion;
use crate::device::{Context, Features, Gid, GidType};
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Pd;
use crate::request::Datagram;
use crate::request::attach::Hold;
use crate::request::request::Route;
use crate::sys;
use crate::util::{Object, Ownership, c_enum, check, debug_as};

c_enum! {
    /// A limit on how fast a path is sent on.
    #[doc(alias = "ibv_rate")]
    Rate(u32) {
        /// The port's own rate.
        #[doc(alias = "IBV_RATE_MAX")]
        UNLIMITED = sys::IBV_RATE_MAX,
    }
}

impl Rate {
    /// The rate with this signalling speed, such as 40,000 or 103,125, if InfiniBand has one.
    #[doc(alias("mbps_to_ibv_rate", "mult_to_ibv_rate"))]
    pub fn from_megabits(per_second: u32) -> Option<Self> {
        // SAFETY: a pure function of any number.
        Some(Self(unsafe { sys::mbps_to_ibv_rate(per_second.try_into().ok()?) }))
            .filter(|&rate| rate != Self::UNLIMITED)
    }

    /// The signalling speed in megabits a second, unless unlimited.
    #[doc(alias("ibv_rate_to_mbps", "ibv_rate_to_mult"))]
    pub fn megabits(self) -> Option<u32> {
        // SAFETY: a pure function of any number.
        unsafe { sys::ibv_rate_to_mbps(self.0) }.try_into().ok()
    }
}

/// The way from a local port to a peer's. [`QpControl::path_to`] and [`QpControl::path_back`] work it out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_ah_attr", "ibv_global_route"))]
pub struct AhAttr {
    /// The local port.
    pub port: u8,
    /// The peer's LID, on InfiniBand.
    pub lid: u16,
    /// The peer's GID. With one, packets have a routing header, which RoCE needs.
    pub gid: Option<Gid>,
    /// The local GID; by default a connected queue pair's own, and otherwise [`Context::gid_towards`] the peer's.
    pub gid_index: Option<u8>,
    /// The service level, up to 15.
    pub service_level: u8,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// On RoCE v2, the IP header's DSCP and ECN.
    pub traffic_class: u8,
    /// 20 bits that pick among equal routes.
    #[doc(alias = "ibv_flow_label_to_udp_sport")]
    pub flow_label: u32,
    /// Which of the local port's LIDs to send from.
    pub path_bits: u8,
    /// A limit on the rate.
    pub rate: Rate,
}

impl AhAttr {
    /// The way to a peer, with a hop limit of 64 and no other options.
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

/// An address handle: a path that the device has prepared. Clones share it.
#[derive(Clone)]
#[doc(alias("ibv_ah", "ibv_destroy_ah"))]
pub struct Ah(Arc<Inner>);

struct Inner {
    raw: Object<sys::ibv_ah>,
    pd: Pd,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: a request in flight keeps its handle alive, so there is none.
        if !self.pd.context().destroy(&self.raw, |raw| unsafe { sys::ibv_destroy_ah(raw) }) {
            std::mem::forget(self.pd.clone());
        }
    }
}

impl Pd {
    /// Prepares a path for datagrams. On RoCE this looks up the peer's Ethernet address, which can take a second.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput), naming the field; [`Unreachable`](ErrorKind::Unreachable);
    /// [`Unsupported`](ErrorKind::Unsupported) on a device without datagrams.
    #[doc(alias("ibv_create_ah", "ibv_resolve_eth_l2_from_gid"))]
    pub fn create_ah(&self, path: &AhAttr) -> Result<Ah> {
        let context = self.context();
        context.require(Features::UNRELIABLE, "address handles")?;
        // SAFETY: the domain is alive.
        let raw = Object::created(unsafe { sys::ibv_create_ah(self.as_raw(), &mut path.to_c(context)?) });
        let raw = raw.map_err(|errno| match (errno, path.gid) {
            (libc::ETIMEDOUT | libc::ENXIO, Some(gid)) => {
                Error::explained(ErrorKind::Unreachable, errno, format!("{} cannot reach {}", context.name(), gid.ip()))
            }
            _ => context.failed(errno, "ibv_create_ah", format_args!("create an address handle for {path:?}")),
        })?;
        Ok(Ah(Arc::new(Inner { raw, pd: self.clone() })))
    }
}

impl Ah {
    /// Wraps a handle that C code made.
    ///
    /// # Safety
    /// `raw` is a handle of `pd`, and stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(pd: &Pd, raw: NonNull<sys::ibv_ah>, ownership: Ownership) -> Self {
        Self(Arc::new(Inner { raw: Object::adopt(raw, ownership), pd: pd.clone() }))
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_ah {
        self.0.raw.get()
    }
}

debug_as!([] Ah, "Ah", |this| device: this.0.pd.context().name());

/// A queue pair or multicast group that one local queue pair sends datagrams to; from [`QpControl::destination`].
/// It can be dropped while they are in flight.
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let mut contexts = Device::list()?.into_iter().filter_map(|device| device.open().ok());
/// # let Some(context) = contexts.find(|context| context.capabilities().has(Features::UNRELIABLE)) else { return Ok(()) };
/// let (pd, sends, mut receives) = (context.alloc_pd()?, context.cq(32).build()?, context.cq(32).build()?);
/// let builder = pd.qp().datagram();
/// let (mut sender, mut receiver) = (builder.build(&sends, &receives)?, builder.build(&sends, &receives)?);
/// // The routing header needs no room in it.
/// receiver.recv(pd.alloc(4)?.into_buf()?, 0)?;
///
/// let ah = pd.create_ah(&sender.path_to(&receiver.endpoint()?)?)?;
/// let to = sender.destination(&ah, receiver.number(), receiver.qkey())?;
/// sender.send_to(b"ping", &to, 0)?;
/// let datagram = receives.wait_one(timeout)?;
/// assert_eq!(datagram.source().map(|source| source.qp_num), Some(sender.number()));
/// assert_eq!(datagram.into_bufs().next().as_deref(), Some(&b"ping"[..]));
/// # Ok::<(), Error>(())
/// ```
pub struct Destination {
    _hold: Hold<Ah>,
    route: Route,
}

impl Destination {
    #[inline(always)]
    pub(crate) fn route(&self) -> Route {
        self.route
    }
}

debug_as!([] Destination, "Destination", |this| qp_num: this.route.qp_num, qkey: this.route.qkey);

impl QpControl<Datagram> {
    /// Names the queue pair `qp_num`, with the key `qkey`, at the far end of `ah`. It makes no system call.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a handle of another domain, or a number past 24 bits.
    pub fn destination(&self, ah: &Ah, qp_num: u32, qkey: u32) -> Result<Destination> {
        self.pd().context().within("a queue pair's number", qp_num, 0, 0xff_ffff)?;
        if ah.0.pd.key() != self.pd().key() {
            return Err(error!(InvalidInput, "the address handle is of another protection domain than the queue pair"));
        }
        let hold = self.shared().attachments.hold(ah);
        Ok(Destination {
            route: Route { ah: ah.as_raw(), qp_num, qkey, queue: hold.queue, pin: hold.pin },
            _hold: hold,
        })
    }

    /// The key that datagrams to this queue pair must carry, as it was built.
    pub fn qkey(&self) -> u32 {
        self.shared().settings.qkey
    }

    /// The way back to the sender of a datagram that this queue pair received into a [`Buf`](crate::Buf).
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for any other completion; [`Protocol`](ErrorKind::Protocol) if its
    /// routing header is damaged or names no local address, as a multicast datagram's does.
    #[doc(alias("ibv_init_ah_from_wc", "ibv_create_ah_from_wc"))]
    pub fn path_back<F>(&self, datagram: &Completion<F>) -> Result<AhAttr> {
        let Some(source) = datagram.source().filter(|_| !datagram.bufs().is_empty()) else {
            return Err(error!(InvalidInput, "the completion is not that of a datagram received into a Buf"));
        };
        let (mut grh, mut attr) = (sys::ibv_grh::default(), sys::ibv_ah_attr::default());
        let (slid, sl, dlid_path_bits) = (source.lid, source.service_level, source.path_bits);
        let mut wc = sys::ibv_wc { src_qp: source.qp_num, slid, sl, dlid_path_bits, ..Default::default() };
        if let Some(&bytes) = datagram.grh() {
            // SAFETY: the header is 40 bytes of plain numbers.
            (grh, wc.wc_flags) = (unsafe { std::mem::transmute::<[u8; 40], sys::ibv_grh>(bytes) }, sys::IBV_WC_GRH);
        }
        let (context, port) = (self.pd().context(), self.shared().settings.port);
        // SAFETY: the context is open, and the rest are local values.
        check(unsafe { sys::ibv_init_ah_from_wc(context.as_raw(), port, &mut wc, &mut grh, &mut attr) })
            .map_err(|_| error!(Protocol, "a datagram's routing header names no address of {}", context.name()))?;
        Ok(AhAttr::from_c(&attr))
    }
}
