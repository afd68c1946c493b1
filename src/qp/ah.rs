//! Address handles, for sending datagrams.

use std::sync::Arc;

use super::control::QpControl;
use super::handle::{self, AhHandle};
use super::path::{AhAttr, Rate};
use crate::completion::Completion;
use crate::device::Features;
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Pd;
use crate::request::{Datagram, Destination};
use crate::sys;
use crate::util::debug_as;

impl Rate {
    /// The rate with this signalling speed in Mb/s, such as 40,000 or 103,125, if InfiniBand defines one.
    ///
    /// libibverbs has the table of rates. Where the feature `dlopen` cannot load it, both conversions give `None`.
    #[doc(alias("mbps_to_ibv_rate", "mult_to_ibv_rate"))]
    pub fn from_megabits(per_second: u32) -> Option<Self> {
        Some(Self(handle::rate_of_megabits(per_second.try_into().ok()?))).filter(|&rate| rate != Self::UNLIMITED)
    }

    /// The signalling speed in Mb/s, or `None` if the rate is unlimited.
    #[doc(alias("ibv_rate_to_mbps", "ibv_rate_to_mult"))]
    pub fn megabits(self) -> Option<u32> {
        handle::megabits_of_rate(self.0).try_into().ok()
    }
}

/// An address handle: a path that the device has prepared for sending datagrams.
///
/// Create one with [`Pd::create_ah`], and pass it to [`QpControl::destination`]. Clones refer to the same handle.
#[derive(Clone)]
#[doc(alias("ibv_ah", "ibv_destroy_ah"))]
pub struct Ah(pub(super) Arc<AhHandle>);

impl Pd {
    /// Creates an address handle for `path`. On RoCE this looks up the peer's MAC address, which can take a second.
    ///
    /// # Errors
    /// - [`InvalidInput`](ErrorKind::InvalidInput) for a wrong field of `path`, which the message names.
    /// - [`Unreachable`](ErrorKind::Unreachable) if the peer does not answer the lookup.
    /// - [`Unsupported`](ErrorKind::Unsupported) on a device without datagrams.
    #[doc(alias("ibv_create_ah", "ibv_resolve_eth_l2_from_gid"))]
    pub fn create_ah(&self, path: &AhAttr) -> Result<Ah> {
        let context = self.context();
        context.require(Features::UNRELIABLE, "address handles")?;
        AhHandle::create(self, path.to_c(context)?).map(Ah::wrap).map_err(|errno| match (errno, path.gid) {
            (libc::ETIMEDOUT | libc::ENXIO, Some(gid)) => {
                Error::explained(ErrorKind::Unreachable, errno, format!("{} cannot reach {}", context.name(), gid.ip()))
            }
            (libc::EINVAL, Some(gid)) if context.quirks().own_link_layer => {
                let cause = "it is not an EFA device's address, or that device is in another availability zone";
                Error::explained(ErrorKind::Unreachable, errno, format!("{} refuses {gid}: {cause}", context.name()))
            }
            _ => context.failed(errno, "ibv_create_ah", format_args!("create an address handle for {path:?}")),
        })
    }
}

impl Ah {
    pub(crate) fn wrap(handle: AhHandle) -> Self {
        Self(Arc::new(handle))
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_ah {
        self.0.as_ptr()
    }
}

debug_as!([] Ah, "Ah", |this| device: this.0.context().name());

impl QpControl<Datagram> {
    /// Combines an address handle with a remote queue pair's number and Q_Key, for sending datagrams from this queue
    /// pair. This makes no system call.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if `ah` is of another protection domain, or `qp_num` is longer than
    /// 24 bits, or on EFA 16.
    pub fn destination(&self, ah: &Ah, qp_num: u32, qkey: u32) -> Result<Destination> {
        let context = self.pd().context();
        context.within("a queue pair's number", qp_num, 0, context.quirks().max_qp_number)?;
        if ah.0.parent().key() != self.pd().key() {
            return Err(error!(InvalidInput, "the address handle is of another protection domain than the queue pair"));
        }
        Ok(Destination::new(&self.shared().attachments, (ah.clone(), ah.as_raw(), 0), qp_num, qkey))
    }

    /// The Q_Key that this queue pair was built with. Datagrams to it must carry that key.
    pub fn qkey(&self) -> u32 {
        self.shared().settings.qkey
    }

    /// The path back to the sender of a datagram that this queue pair received into a [`Buf`](crate::Buf).
    ///
    /// # Errors
    /// - [`InvalidInput`](ErrorKind::InvalidInput) for any other kind of completion.
    /// - [`Protocol`](ErrorKind::Protocol) if the routing header is damaged, or if its destination is not a local
    ///   address, as with a multicast datagram.
    /// - [`Unsupported`](ErrorKind::Unsupported) on EFA, whose datagrams have no routing header.
    #[doc(alias("ibv_init_ah_from_wc", "ibv_create_ah_from_wc"))]
    pub fn path_back<F>(&self, datagram: &Completion<F>) -> Result<AhAttr> {
        let Some(source) = datagram.source().filter(|_| !datagram.bufs().is_empty()) else {
            return Err(error!(InvalidInput, "the completion is not that of a datagram received into a Buf"));
        };
        let (slid, sl, dlid_path_bits) = (source.lid, source.service_level, source.path_bits);
        let wc = sys::ibv_wc { src_qp: source.qp_num, slid, sl, dlid_path_bits, ..Default::default() };
        let context = self.pd().context();
        if context.quirks().own_link_layer {
            let name = context.name();
            return Err(error!(Unsupported, "{name} does not report a sender's GID: put its Endpoint in the datagram"));
        }
        let attr = handle::reply_path(context, self.shared().settings.port, wc, datagram.grh())
            .map_err(|_| error!(Protocol, "a datagram's routing header names no address of {}", context.name()))?;
        Ok(AhAttr::from_c(&attr))
    }
}
