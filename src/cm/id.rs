//! The public identifier: creating it, its addresses, its options and its channel.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};

use super::address::{PortSpace, first_that_works};
use super::channel::{EventChannel, States};
use super::handle::IdHandle;
use super::handshake;
use super::state::{CmKey, State};
use crate::device::Context;
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::Ece;
use crate::sys;
use crate::util::{Object, debug_as};

/// An rdma_cm identifier, RDMA's counterpart of a socket. It either listens, or connects one queue pair.
///
/// The [module's documentation](crate::cm) shows the steps of both sides, with an example.
///
/// Dropping a `CmId` ends its connection and moves the queue pair to the error state, so keep it for as long as you use
/// the queue pair. While a [`start_connect`](Self::start_connect) is unanswered, drop the `CmId` first: on siw,
/// dropping the queue pair first blocks for up to 10 s.
#[doc(alias("rdma_cm_id", "rdma_destroy_id", "rdma_destroy_ep"))]
pub struct CmId {
    /// Only names the C object. The [`State`] in the channel owns it.
    raw: Object<sys::rdma_cm_id>,
    key: CmKey,
    private_data: Vec<u8>,
    /// Whether the channel was made for this identifier alone, which blocking calls need.
    own_channel: bool,
    channel: EventChannel,
}

impl CmId {
    /// Creates an identifier with an event channel of its own, for the blocking calls.
    ///
    /// # Errors
    /// As [`EventChannel::new`].
    #[doc(alias = "rdma_create_id")]
    pub fn new(space: PortSpace) -> Result<Self> {
        let mut id = Self::with_channel(&EventChannel::new()?, space)?;
        id.own_channel = true;
        Ok(id)
    }

    /// Creates an identifier whose events go to `channel`. Drive it with the `start_` methods; the blocking calls
    /// refuse it.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) if memory has run out.
    #[doc(alias = "rdma_create_id")]
    pub fn with_channel(channel: &EventChannel, space: PortSpace) -> Result<Self> {
        let failed = |errno| Error::os(errno, "rdma_create_id", format_args!("make a {space:?} identifier"));
        Ok(Self::wrap(channel, channel.handle().create_id(space).map_err(failed)?))
    }

    pub(crate) fn wrap(channel: &EventChannel, id: IdHandle) -> Self {
        Self::register(channel, &mut channel.states(), State::new(id), Vec::new())
    }

    /// Puts `state` among the `states` of `channel`, where it stays until the result is dropped or migrated.
    pub(super) fn register(channel: &EventChannel, states: &mut States, state: State, private_data: Vec<u8>) -> Self {
        let (raw, key) = (state.id().borrowed(), state.key());
        states.insert(raw.get().addr(), state);
        Self { raw, key, private_data, own_channel: false, channel: channel.clone() }
    }

    /// Runs `call` with the channel's states locked.
    pub(super) fn with_state<R>(&self, call: impl FnOnce(&mut State) -> R) -> R {
        call(self.channel.states().get_mut(&self.as_raw().addr()).expect("a CmId's channel holds its state"))
    }

    pub(super) fn has_own_channel(&self) -> bool {
        self.own_channel
    }

    /// Sets the local address: that of an RDMA device, or the wildcard address for all devices. With port 0 the kernel
    /// picks a free port.
    ///
    /// # Errors
    /// - [`NoDevice`](crate::ErrorKind::NoDevice) if no RDMA device has the address, or the device's node GUID is 0.
    /// - [`AddrInUse`](crate::ErrorKind::AddrInUse) if the port is taken.
    /// - As [`Context::open`] if this process cannot use the device.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: impl ToSocketAddrs) -> Result<()> {
        first_that_works(address, |address| self.with_state(|state| state.bind(address)))
    }

    /// Starts to listen for connection requests, of which up to `backlog` can wait to be read.
    ///
    /// # Errors
    /// - [`AddrInUse`](crate::ErrorKind::AddrInUse) if another identifier has the port, or on iWARP a TCP socket.
    /// - [`NoDevice`](crate::ErrorKind::NoDevice) for a loopback address such as 127.0.0.1. The kernel would let in
    ///   every peer on the fabric, and no client that dials the loopback address.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        self.with_state(|state| state.listen(backlog))
    }

    /// The device that the connection runs on. Create its protection domain, queues and memory regions on this context.
    ///
    /// # Errors
    /// [`NotConnected`](crate::ErrorKind::NotConnected) until the identifier is resolved, or bound to a device's
    /// address.
    #[doc(alias("rdma_get_devices", "rdma_free_devices"))]
    pub fn context(&self) -> Result<Context> {
        self.with_state(State::context)
    }

    /// The number of the device's physical port that the connection runs on, or 0 until there is a device.
    pub fn port(&self) -> u8 {
        self.with_state(|state| state.id().port())
    }

    /// The local address, once the identifier is bound or resolved.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.with_state(|state| state.id().route().local)
    }

    /// The peer's address, once there is a peer.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.with_state(|state| state.id().route().peer.0)
    }

    /// The private data that the client sent with this request.
    ///
    /// InfiniBand and RoCE pad it with zeros to [`max_connect_data`](crate::Capabilities::max_connect_data), so your
    /// format must carry its own length.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The Q_Key that a datagram queue pair needs in order to work with this identifier. In [`PortSpace::UDP`] it is
    /// the default of [`QpBuilder::qkey`](crate::QpBuilder::qkey).
    ///
    /// # Errors
    /// - As [`context`](Self::context).
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) in [`PortSpace::IPOIB`], on a port without IP over InfiniBand.
    pub fn qkey(&self) -> Result<u32> {
        self.with_state(|state| state.context().and_then(|context| handshake::qkey(state.id(), &context)))
    }

    /// Sets the type of service, which on RoCE v2 and iWARP is the IP header's DSCP and ECN. Call this before you
    /// resolve or listen.
    ///
    /// # Errors
    /// If the kernel refuses the option.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_TOS"))]
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        let set = self.with_state(|state| state.set_tos(tos));
        set.map_err(|errno| Error::os(errno, "rdma_set_option", "set the type of service"))
    }

    /// Lets other identifiers bind to the same address, as long as none of them listens. Call this before you bind.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) once the identifier listens.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_REUSEADDR"))]
    pub fn set_reuse_addr(&self, reuse: bool) -> Result<()> {
        self.set_flag(sys::RDMA_OPTION_ID_REUSEADDR, reuse, "set address reuse, which comes before binding")
    }

    /// Keeps an identifier that is bound to an IPv6 address from accepting IPv4 clients.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) once the identifier listens.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_AFONLY"))]
    pub fn set_only_v6(&self, only_v6: bool) -> Result<()> {
        self.set_flag(sys::RDMA_OPTION_ID_AFONLY, only_v6, "set IPv6 only, which comes before listening")
    }

    fn set_flag(&self, option: u32, value: bool, action: &str) -> Result<()> {
        let set = self.with_state(|state| state.id().set_option(sys::RDMA_OPTION_ID, option, i32::from(value)));
        set.map_err(|errno| Error::os(errno, "rdma_set_option", action))
    }

    /// Sets the [`Ece`] options to send when connecting or accepting, normally those of
    /// [`QpControl::ece`](crate::QpControl::ece). On the client, the crate applies the server's answer to the queue
    /// pair.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `vendor_id` is 0 or longer than 24 bits.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the installed rdma-core has no ECE.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if [`connect`](Self::connect) has timed out on iWARP.
    #[doc(alias = "rdma_set_local_ece")]
    pub fn set_local_ece(&self, ece: Ece) -> Result<()> {
        if !(1..=0xff_ffff).contains(&ece.vendor_id) {
            return Err(error!(InvalidInput, "an ECE vendor_id cannot be {:#x}: it is 1 to 0xffffff", ece.vendor_id));
        }
        self.with_state(|state| state.set_local_ece(ece))
    }

    /// The [`Ece`] options that the peer sent when it connected or accepted, if any. iWARP carries none.
    #[doc(alias = "rdma_get_remote_ece")]
    pub fn remote_ece(&self) -> Option<Ece> {
        self.with_state(|state| handshake::remote_ece(state.id()))
    }

    /// The key that names this identifier in a [`CmEvent`](crate::CmEvent).
    pub fn key(&self) -> CmKey {
        self.key
    }

    /// The channel that this identifier's events go to. Read it to learn that the peer has gone.
    pub fn channel(&self) -> &EventChannel {
        &self.channel
    }

    /// Moves the identifier and its unread events to `channel`. With `None` it gets a new channel of its own, for the
    /// blocking calls.
    ///
    /// # Errors
    /// - As [`EventChannel::new`].
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if [`connect`](Self::connect) has timed out on iWARP.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&mut self, channel: Option<&EventChannel>) -> Result<()> {
        self.with_state(|state| state.exclusive(ErrorKind::Disconnected, "migrate").map(drop))?;
        let (to, address) = (channel.cloned().map_or_else(EventChannel::new, Ok)?, self.as_raw().addr());
        if to.as_raw() != self.channel.as_raw() {
            // Two identifiers may move between the same channels in opposite directions, so the locks have an order.
            let (mut old, mut new) = if self.channel.as_raw() < to.as_raw() {
                (self.channel.states(), to.states())
            } else {
                let new = to.states();
                (self.channel.states(), new)
            };
            old.get_mut(&address).map(|state| state.migrate(to.handle())).transpose()?;
            new.extend(old.remove_entry(&address));
        }
        (self.channel, self.own_channel) = (to, channel.is_none());
        Ok(())
    }

    /// The C object, valid while `self` lives. Its `qp` must stay null, and its `verbs` is a placeholder while the
    /// address is being resolved.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.get()
    }
}

/// The file descriptor of the identifier's [`channel`](Self::channel).
impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // In a forked child, the connection is the parent's, and so may be the lock.
        if !self.raw.is_inherited() {
            let mut states = self.channel.states();
            states.remove(&self.as_raw().addr()).into_iter().for_each(State::close);
        }
    }
}

debug_as!([] CmId, "CmId", |this| key: this.key);
