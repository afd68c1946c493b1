//! The public steps of a connection that wait for their outcome.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::address::{DatagramPeer, PortSpace, first_that_works};
use super::event::{CmEventKind, Established};
use super::failure::timed_out;
use super::id::CmId;
use super::multicast::{Membership, MulticastGroup};
use super::redial::Redials;
use super::state::Stage;
use crate::error::{Result, error};
use crate::qp::QpControl;
use crate::request::{Datagram, Transport};
use crate::util::wait::Deadline;

/// How many requests may wait for a [`CmId::listening`]. This is the kernel's own limit.
const BACKLOG: u32 = 1024;

impl CmId {
    /// Creates a client's identifier for a reliable connection to `address`, ready to [`connect`](Self::connect).
    ///
    /// If a name has several addresses, the first that an RDMA device can reach is used.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for an unknown name.
    /// - As [`new`](Self::new) and [`resolve`](Self::resolve).
    #[doc(alias = "rdma_create_ep")]
    pub fn resolved(address: impl ToSocketAddrs, timeout: Duration) -> Result<Self> {
        first_that_works(address, |address| {
            let mut redials = Redials::default();
            loop {
                let id = Self::new(PortSpace::TCP)?;
                id.resolve(address, timeout)?;
                if !redials.again_from(&id.context()?, id.local_addr()) {
                    return Ok(id);
                }
            }
        })
    }

    /// Creates a server's identifier that listens for reliable connections on `address`. It sets address reuse, so a
    /// server can restart at once.
    ///
    /// # Errors
    /// As [`new`](Self::new), [`bind`](Self::bind) and [`listen`](Self::listen).
    #[doc(alias = "rdma_create_ep")]
    pub fn listening(address: impl ToSocketAddrs) -> Result<Self> {
        first_that_works(address, |address| Self::new(PortSpace::TCP)?.into_listener(address))
    }

    /// Makes a new identifier listen on `address`.
    pub(crate) fn into_listener(self, address: SocketAddr) -> Result<Self> {
        self.set_reuse_addr(true)?;
        self.bind(address)?;
        self.listen(BACKLOG).map(|()| self)
    }

    /// Finds the device and the route for `address`. To choose the local address, [`bind`](Self::bind) first.
    ///
    /// # Errors
    /// - [`NoDevice`](crate::ErrorKind::NoDevice) if no RDMA device has a route to the address (none has one to
    ///   127.0.0.1), or if the device's node GUID is 0.
    /// - [`Unreachable`](crate::ErrorKind::Unreachable) or [`TimedOut`](crate::ErrorKind::TimedOut) if the host does
    ///   not answer.
    /// - As [`Context::open`](crate::Context::open) if this process cannot use the device.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(&self, address: SocketAddr, timeout: Duration) -> Result<()> {
        let resolved = |event| matches!(event, CmEventKind::Resolved).then_some(());
        self.run("resolve", Some(timeout), || self.start_resolve(address, timeout), resolved)
    }

    /// Connects `qp` to the resolved address, and returns the server's answer.
    ///
    /// After any error but a wrong argument, the queue pair has failed and its receives complete as flushed. To try
    /// again, use a new queue pair and a new identifier.
    ///
    /// # On RoCE
    /// The request asks for the MTU of the client's interface, and [`accept`](Self::accept) rejects it if the server's
    /// port has a lower one. The error then names both MTUs, and its [`errno`](crate::Error::errno) is `EMSGSIZE`.
    /// Connect again: for ten minutes, this process asks that server for the lower MTU.
    /// [`Connection`](crate::Connection) does this for you.
    ///
    /// # On iWARP
    /// siw's kernel calls have no timeout, so a thread makes them. After a timeout, that thread keeps the C objects,
    /// and the queue pair's room in its completion queues, until the kernel has given up too.
    ///
    /// A siw server answers the request a moment before it starts to read the connection. A message that arrives in
    /// that moment is delivered only when more bytes follow. If your first message gets no reply, post a WRITE of zero
    /// bytes.
    ///
    /// # Errors
    /// - [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nobody listens.
    /// - [`Rejected`](crate::ErrorKind::Rejected), with the server's [`private_data`](crate::Error::private_data).
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) or [`Unreachable`](crate::ErrorKind::Unreachable).
    /// - [`AddrInUse`](crate::ErrorKind::AddrInUse) on iWARP, if TCP holds the local port. Try again.
    /// - [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if `private_data` is longer than
    ///   [`max_connect_data`](crate::Capabilities::max_connect_data).
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `qp` is on another device, has the wrong transport, or has
    ///   been connected before.
    #[doc(alias("rdma_connect", "rdma_init_qp_attr", "rdma_establish"))]
    pub fn connect<T: Transport>(
        &self,
        qp: &QpControl<T>,
        private_data: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Established> {
        let timeout = timeout.into();
        self.run("connect to", timeout, || self.start_connect_within(qp, private_data, timeout), established)
    }

    /// Waits for the next client, and returns its request as an identifier with a channel of its own.
    /// [`accept`](Self::accept) or [`reject`](Self::reject) it.
    ///
    /// # Errors
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if no client comes.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) unless this identifier listens.
    /// - [`Exhausted`](crate::ErrorKind::Exhausted) if no file descriptor is free. That client is rejected.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self, timeout: impl Into<Option<Duration>>) -> Result<Self> {
        self.may_block()?;
        if self.with_state(|state| state.stage()) != Stage::Listening {
            return Err(error!(InvalidInput, "cannot take a request from a CmId that does not listen"));
        }
        let request = |event| if let CmEventKind::Request(id) = event { Some(id) } else { None };
        let timeout = timeout.into();
        let late = || error!(TimedOut, "nobody connected within {:?}", timeout.unwrap_or_default());
        let mut id = self.await_event(Deadline::after(timeout), request)?.ok_or_else(late)?;
        id.migrate(None).map(|()| id)
    }

    /// Accepts this request with `qp`. Post receives first, because the client may send as soon as it has the answer.
    ///
    /// # Errors
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the client has given up.
    /// - [`Rejected`](crate::ErrorKind::Rejected) if the client asked for a larger MTU than the port has.
    /// - Otherwise as [`connect`](Self::connect), with [`max_accept_data`](crate::Capabilities::max_accept_data) as the
    ///   limit on `private_data`.
    #[doc(alias = "rdma_accept")]
    pub fn accept<T: Transport>(
        &self,
        qp: &QpControl<T>,
        private_data: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<()> {
        let start = || self.start_accept(qp, private_data);
        if self.with_state(|state| state.id().is_datagram()) {
            return self.may_block().and_then(|()| start());
        }
        self.run("accept", timeout.into(), start, established).map(drop)
    }

    /// Joins a multicast group, attaches `qp` to it if `membership` is full, and returns where to send datagrams.
    ///
    /// First [`bind`](Self::bind) the identifier to a device's address, or [`resolve`](Self::resolve) the group's.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::MULTICAST`](crate::Features::MULTICAST).
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if `group` is not a multicast address or is joined already,
    ///   or if the identifier is not for datagrams.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut).
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn join(
        &self,
        qp: &QpControl<Datagram>,
        group: impl Into<MulticastGroup>,
        membership: Membership,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<DatagramPeer> {
        let group = group.into();
        self.may_block()?;
        self.start_join(qp, group, membership)?;
        let joined = |event| if let CmEventKind::Joined(peer) = event { Some(peer) } else { None };
        let outcome = self.run(&format!("join {group} from"), timeout.into(), || Ok(()), joined);
        outcome.inspect_err(|_| drop(self.leave(group)))
    }

    /// Waits for the connection to end. The queue pair is then in the error state, so its buffers come back.
    ///
    /// # Errors
    /// - [`TimedOut`](crate::ErrorKind::TimedOut) if the connection is still open.
    /// - [`DeviceFailed`](crate::ErrorKind::DeviceFailed) if the device was removed.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) on a shared channel.
    pub fn wait_disconnected(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let timeout = timeout.into();
        let late = || error!(TimedOut, "the peer did not disconnect within {:?}", timeout.unwrap_or_default());
        self.ends_within(timeout)?.then_some(()).ok_or_else(late)
    }

    /// Reads any waiting events without blocking, and returns whether the connection has ended.
    ///
    /// # Errors
    /// As [`wait_disconnected`](Self::wait_disconnected), except that it never times out.
    pub fn is_disconnected(&self) -> Result<bool> {
        self.ends_within(Some(Duration::ZERO))
    }

    fn ends_within(&self, timeout: Option<Duration>) -> Result<bool> {
        self.may_block()?;
        let disconnected = |event| matches!(event, CmEventKind::Disconnected).then_some(());
        let has_ended = self.with_state(|state| state.stage()) == Stage::Ended;
        Ok(has_ended || self.await_event(Deadline::after(timeout), disconnected)?.is_some())
    }

    fn may_block(&self) -> Result<()> {
        if self.has_own_channel() {
            return Ok(());
        }
        Err(error!(
            InvalidInput,
            "a CmId on a shared channel cannot block, as that would take the others' events: use the start_ methods \
             and EventChannel::wait, or CmId::migrate(None)"
        ))
    }

    /// Reads events until `pick` takes one, one is a failure, or the time has passed.
    fn await_event<R>(&self, deadline: Deadline, pick: impl Fn(CmEventKind) -> Option<R>) -> Result<Option<R>> {
        while let Some(event) = self.channel().wait(deadline.remaining())? {
            if let CmEventKind::Failed(error) = event.kind {
                return Err(error);
            }
            if let Some(picked) = pick(event.kind) {
                return Ok(Some(picked));
            }
        }
        Ok(None)
    }

    /// Starts a step, and waits for the event that `pick` takes. If that does not come, the identifier is given up.
    fn run<R>(
        &self,
        action: &str,
        timeout: Option<Duration>,
        start: impl FnOnce() -> Result<()>,
        pick: impl Fn(CmEventKind) -> Option<R>,
    ) -> Result<R> {
        self.may_block()?;
        let deadline = Deadline::after(timeout);
        start()?;
        let ended = |event| if matches!(event, CmEventKind::Disconnected) { Some(None) } else { pick(event).map(Some) };
        let peer = || self.with_state(|state| state.peer());
        let error = match self.await_event(deadline, ended)? {
            Some(Some(picked)) => return Ok(picked),
            Some(None) => error!(Disconnected, "cannot {action} {}: it disconnected", peer()),
            None => timed_out(action, peer(), timeout),
        };
        Err(self.with_state(|state| state.give_up(error)))
    }
}

fn established(event: CmEventKind) -> Option<Established> {
    if let CmEventKind::Established(answer) = event { Some(answer) } else { None }
}
