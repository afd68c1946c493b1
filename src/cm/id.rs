//! Identifiers: their life, addresses and channel.

use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};

use super::address::{self, CAddr, PortSpace};
use super::channel::{Entries, Entry, EventChannel, Stage};
use super::event::CmKey;
use crate::device::{Context, Gid, spare_descriptors, unusable_towards};
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::{Object, Ownership, check, debug_as, tick};

/// rdma_cm's counterpart of a socket: it listens, or connects one queue pair.
///
/// **Blocking.** A client takes [`resolved`](Self::resolved), makes a queue pair on its [`context`](Self::context), and
/// calls [`connect`](Self::connect). A server takes [`listening`](Self::listening), and for each
/// [`next_request`](Self::next_request) makes a queue pair, posts receives and calls [`accept`](Self::accept).
///
/// **Event-driven.** Make it [`with_channel`](Self::with_channel), use the `start_` methods, and read the channel.
///
/// Dropping it ends the connection and fails the queue pair, so keep it as long as that is used. While a
/// [`start_connect`](Self::start_connect) is unanswered, drop it before the queue pair, whose end siw would hold up
/// for as much as 10 s.
///
/// ```
/// # use rdma_verbs::*;
/// # let timeout = std::time::Duration::from_secs(30);
/// # let devices = std::env::var("RDMA_VERBS_DEVICES").expect("scripts/test names the devices");
/// # let ip = devices.split(['=', ',']).nth(1).unwrap();
/// fn queues(id: &CmId) -> Result<(Qp, Cq)> {
///     let context = id.context()?;
///     let cq = context.cq(32).build()?;
///     Ok((context.alloc_pd()?.qp().build(&cq, &cq)?, cq))
/// }
///
/// let listener = CmId::listening((ip, 0))?;
/// let address = listener.local_addr().expect("it is bound");
/// let client = std::thread::spawn(move || {
///     let id = CmId::resolved(address, timeout)?;
///     let (mut qp, _cq) = queues(&id)?;
///     id.connect(&qp, &[], timeout)?;
///     qp.send(b"hello", 0)?;
///     id.wait_disconnected(timeout)
/// });
///
/// let id = listener.next_request(timeout)?;
/// let (mut qp, mut cq) = queues(&id)?;
/// qp.recv(qp.pd().alloc(64)?.into_buf()?, 0)?;
/// id.accept(&qp, &[], timeout)?;
/// let done = cq.wait_one(timeout)?;
/// done.status()?;
/// assert_eq!(done.into_bufs().next().as_deref(), Some(&b"hello"[..]));
/// id.disconnect()?;
/// # client.join().unwrap()?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("rdma_cm_id", "rdma_destroy_id", "rdma_destroy_ep"))]
pub struct CmId {
    pub(super) raw: Object<sys::rdma_cm_id>,
    key: CmKey,
    private_data: Vec<u8>,
    /// Whether the channel was made for it alone, which blocking calls need.
    pub(super) own_channel: bool,
    channel: EventChannel,
}

/// A live identifier whose channel is locked.
#[derive(Clone, Copy)]
pub(super) struct Raw(*mut sys::rdma_cm_id);

impl Raw {
    /// # Safety
    /// The identifier is alive, and its channel locked, for as long as the result is used.
    pub(super) unsafe fn new(id: *mut sys::rdma_cm_id) -> Self {
        Self(id)
    }

    pub(super) fn get(self) -> *mut sys::rdma_cm_id {
        self.0
    }

    pub(super) fn is_datagram(self) -> bool {
        // SAFETY: the type's invariant.
        unsafe { (*self.0).qp_type == sys::IBV_QPT_UD }
    }

    pub(super) fn port(self) -> u8 {
        // SAFETY: the type's invariant.
        unsafe { (*self.0).port_num }
    }

    fn peer_addr(self) -> Option<SocketAddr> {
        // SAFETY: the type's invariant; the address is in a `sockaddr_storage`.
        unsafe { address::from_c(sys::rdma_get_peer_addr(self.0)) }
    }

    pub(super) fn local_addr(self) -> Option<SocketAddr> {
        // SAFETY: the type's invariant; the address is in a `sockaddr_storage`.
        unsafe { address::from_c(sys::rdma_get_local_addr(self.0)) }
    }

    /// The address that was dialled, or else the one that the kernel has.
    pub(super) fn peer(self, entry: &Entry) -> SocketAddr {
        entry.target.or_else(|| self.peer_addr()).unwrap_or(([0; 4], 0).into())
    }

    /// Whether the kernel has given it a device, and librdmacm has not, as happens if the node GUID is 0.
    fn is_on_nameless_device(self) -> bool {
        // SAFETY: the type's invariant; the union has only this member.
        self.verbs().is_none() && Gid::from_c(unsafe { (*self.0).route.addr.addr.ibaddr.sgid }) != Gid::default()
    }

    pub(super) fn describe_peer(self) -> String {
        self.peer_addr().map_or_else(|| "an unknown address".to_owned(), |address| address.to_string())
    }

    pub(super) fn context(self, entry: &mut Entry) -> Result<Context> {
        if let Some(context) = &entry.context {
            return Ok(context.clone());
        }
        let verbs = self.verbs().ok_or_else(|| {
            if entry.stage == Stage::Requested || self.is_on_nameless_device() {
                return unusable_towards(self.local_addr(), None, "use the connection's device");
            }
            error!(NotConnected, "this CmId has no device yet: resolve an address, or bind it to that of a device")
        })?;
        Ok(entry.context.insert(Context::from_cm(verbs)?).clone())
    }

    fn bind(self, address: SocketAddr) -> Result<()> {
        let (action, was_bound) = (format!("bind to {address}"), self.local_addr().is_some());
        // SAFETY: the type's invariant, and the address is whole.
        match check(unsafe { sys::rdma_bind_addr(self.0, CAddr::new(address).as_ptr()) }) {
            Ok(()) if self.is_on_nameless_device() => Err(unusable_towards(Some(address), None, action)),
            Ok(()) => Ok(()),
            // The kernel has bound it, and librdmacm has failed to open the device.
            Err(errno) if !was_bound && self.local_addr().is_some() => {
                Err(unusable_towards(Some(address), Some(errno), action))
            }
            Err(errno @ (libc::ENODEV | libc::EADDRNOTAVAIL)) => {
                spare_descriptors(0, &action)?;
                let cause = "no RDMA device has that address (`rdma link` and `ip address` show which do)";
                Err(Error::explained(ErrorKind::NoDevice, errno, format!("cannot {action}: {cause}")))
            }
            Err(libc::EINVAL) if self.is_ipoib() && self.port() == 0 => {
                Err(super::multicast::no_ipoib(libc::EINVAL, format_args!("the device of {}", address.ip())))
            }
            Err(errno) => Err(Error::os(errno, "rdma_bind_addr", action)),
        }
    }

    pub(super) fn disconnect(self) -> Result<(), i32> {
        // SAFETY: the type's invariant.
        check(unsafe { sys::rdma_disconnect(self.0) })
    }
}

impl CmId {
    /// Makes an identifier with a channel of its own, so that its calls can block.
    ///
    /// # Errors
    /// As [`EventChannel::new`].
    #[doc(alias = "rdma_create_id")]
    pub fn new(space: PortSpace) -> Result<Self> {
        let mut id = Self::with_channel(&EventChannel::new()?, space)?;
        id.own_channel = true;
        Ok(id)
    }

    /// Makes an identifier whose events go to `channel`.
    ///
    /// # Errors
    /// [`Exhausted`](ErrorKind::Exhausted) without memory.
    #[doc(alias = "rdma_create_id")]
    pub fn with_channel(channel: &EventChannel, space: PortSpace) -> Result<Self> {
        let (mut raw, mut entries) = (null_mut(), channel.entries());
        // SAFETY: the channel is alive and `raw` is writable.
        let created = check(unsafe { sys::rdma_create_id(channel.as_raw(), &mut raw, null_mut(), space.0) });
        let raw = created.and_then(|()| Object::created(raw));
        let raw =
            raw.map_err(|errno| Error::os(errno, "rdma_create_id", format_args!("make a {space:?} identifier")))?;
        Ok(Self::enter(raw, channel, &mut entries, Entry::default(), Vec::new()))
    }

    /// Takes over an identifier that C code made.
    ///
    /// # Safety
    /// `raw` is an identifier on `channel` with no queue pair and no unacknowledged event, that is new or only bound.
    /// It stays alive as [`Ownership`] says.
    pub unsafe fn from_raw(channel: &EventChannel, raw: NonNull<sys::rdma_cm_id>, ownership: Ownership) -> Self {
        Self::enter(Object::adopt(raw, ownership), channel, &mut channel.entries(), Entry::default(), Vec::new())
    }

    pub(super) fn enter(
        raw: Object<sys::rdma_cm_id>,
        channel: &EventChannel,
        entries: &mut Entries,
        entry: Entry,
        private_data: Vec<u8>,
    ) -> Self {
        let key = CmKey(tick());
        entries.insert(raw.get().addr(), Entry { key, ..entry });
        Self { raw, key, private_data, own_channel: false, channel: channel.clone() }
    }

    /// Runs `call` with the channel locked.
    pub(super) fn locked<R>(&self, call: impl FnOnce(Raw, &mut Entry) -> R) -> R {
        let mut entries = self.channel.entries();
        // SAFETY: `self` keeps the identifier alive, and the lock is held through the call.
        call(unsafe { Raw::new(self.as_raw()) }, entries.entry(self.as_raw().addr()).or_default())
    }

    /// Gives it a local address: that of an RDMA device, or the unspecified one for all of them. With port 0 the system
    /// picks one.
    ///
    /// # Errors
    /// [`NoDevice`](ErrorKind::NoDevice) if no RDMA device has the address, or its node GUID is 0;
    /// [`AddrInUse`](ErrorKind::AddrInUse); otherwise as [`Context::open`] of the device.
    #[doc(alias = "rdma_bind_addr")]
    pub fn bind(&self, address: impl ToSocketAddrs) -> Result<()> {
        address::first_that_works(address, |address| self.locked(|id, _| id.bind(address)))
    }

    /// Starts to take requests, with up to `backlog` of them waiting to be read.
    ///
    /// # Errors
    /// [`AddrInUse`](ErrorKind::AddrInUse); on iWARP also if a TCP socket has the port.
    /// [`NoDevice`](ErrorKind::NoDevice) on a loopback address such as 127.0.0.1: the kernel would let in every peer on
    /// the fabric, and none that dials that address.
    #[doc(alias = "rdma_listen")]
    pub fn listen(&self, backlog: u32) -> Result<()> {
        let address = self.local_addr().map_or_else(|| "any address".to_owned(), |address| address.to_string());
        self.locked(|id, entry| {
            if id.verbs().is_none() && id.local_addr().is_some_and(|local| local.ip().is_loopback()) {
                return Err(address::no_loopback(format_args!("listen on {address}"), libc::EADDRNOTAVAIL));
            }
            // SAFETY: the identifier is alive and locked.
            check(unsafe { sys::rdma_listen(id.get(), backlog.try_into().unwrap_or(i32::MAX)) })
                .map_err(|errno| Error::os(errno, "rdma_listen", format_args!("listen on {address}")))
                .map(|()| entry.stage = Stage::Listening)
        })
    }

    /// The device that the connection runs on. Its domain, queues and regions must be made on that device.
    ///
    /// # Errors
    /// [`NotConnected`](ErrorKind::NotConnected) before the identifier is resolved or bound to a device's address.
    #[doc(alias("rdma_get_devices", "rdma_free_devices"))]
    pub fn context(&self) -> Result<Context> {
        self.locked(Raw::context)
    }

    /// The device's port that the connection runs on; 0 before there is one.
    pub fn port(&self) -> u8 {
        self.locked(|id, _| id.port())
    }

    /// Its own address, once it has one.
    #[doc(alias("rdma_get_local_addr", "rdma_get_src_port"))]
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.locked(|id, _| id.local_addr())
    }

    /// The peer's address, once it has one.
    #[doc(alias("rdma_get_peer_addr", "rdma_get_dst_port"))]
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.locked(|id, _| id.peer_addr())
    }

    /// For a request: what the peer sent with it. InfiniBand and RoCE pad it with zeros to
    /// [`max_connect_data`](crate::Capabilities::max_connect_data), so it must carry its own length.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// What events call this identifier.
    pub fn key(&self) -> CmKey {
        self.key
    }

    /// Where its events go. Read it to learn that the peer has gone.
    pub fn channel(&self) -> &EventChannel {
        &self.channel
    }

    /// Sends its events, also those not read yet, to `channel` from now on. With `None` it gets a channel of its own,
    /// so that its calls can block.
    ///
    /// # Errors
    /// As [`EventChannel::new`]; [`Disconnected`](ErrorKind::Disconnected) after siw has timed out on connecting it.
    #[doc(alias = "rdma_migrate_id")]
    pub fn migrate(&mut self, channel: Option<&EventChannel>) -> Result<()> {
        if self.locked(|_, entry| entry.overdue.is_some()) {
            return Err(error!(Disconnected, "cannot migrate a CmId whose connection timed out: make a new one"));
        }
        let to = channel.cloned().map_or_else(EventChannel::new, Ok)?;
        if to.as_raw() != self.channel.as_raw() {
            // Two identifiers may move between the same channels in opposite directions.
            let (mut old, mut new) = if self.channel.as_raw() < to.as_raw() {
                (self.channel.entries(), to.entries())
            } else {
                let new = to.entries();
                (self.channel.entries(), new)
            };
            // SAFETY: both channels are locked, so every event read so far has been acknowledged.
            check(unsafe { sys::rdma_migrate_id(self.as_raw(), to.as_raw()) })
                .map_err(|errno| Error::os(errno, "rdma_migrate_id", "move an identifier to another channel"))?;
            new.extend(old.remove_entry(&self.as_raw().addr()));
        }
        (self.channel, self.own_channel) = (to, channel.is_none());
        Ok(())
    }

    /// The C object, valid while `self` lives. Its `qp` must stay null, and its `verbs` means nothing while it is
    /// being resolved.
    pub fn as_raw(&self) -> *mut sys::rdma_cm_id {
        self.raw.get()
    }
}

/// The descriptor of its [`channel`](Self::channel).
impl AsFd for CmId {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        if self.raw.is_inherited() {
            return;
        }
        let mut entries = self.channel.entries();
        let mut entry = entries.remove(&self.as_raw().addr()).unwrap_or_default();
        // SAFETY: the identifier is alive and locked.
        let id = unsafe { Raw::new(self.as_raw()) };
        id.guard_verbs(false);
        if entry.stage == Stage::Requested {
            // Otherwise siw leaves the peer to time out.
            // SAFETY: the identifier is alive and locked.
            unsafe { sys::rdma_reject(self.as_raw(), std::ptr::null(), 0) };
        }
        if self.raw.is_owned() {
            entry.stop_waiting();
            // `rdma_destroy_id` would leak librdmacm's record of each group.
            entry.groups.drain(..).for_each(|group| _ = group.leave(id));
        }
        entry.end(|| error!(Disconnected, "its CmId was dropped, which ends the connection"));
        entry.groups.drain(..).for_each(super::multicast::Group::detach);
        if let Some((call, raw)) = entry.overdue.take().zip(NonNull::new(self.as_raw())) {
            // SAFETY: the call is on this identifier, which is not used again.
            return unsafe { call.then_destroy(raw, &self.channel) };
        }
        // SAFETY: with the channel locked no event is unacknowledged, so this does not block.
        if !self.raw.destroy(|raw| unsafe { sys::rdma_destroy_id(raw) }) {
            std::mem::forget(self.channel.clone());
        }
    }
}

debug_as!([] CmId, "CmId", |this| key: this.key);
