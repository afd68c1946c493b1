//! The handshake's steps, each waiting for its outcome.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use super::address::{PortSpace, first_that_works};
use super::channel::Stage;
use super::event::{CmEventKind, Established};
use super::handshake::timed_out;
use super::id::CmId;
use super::redial::Redials;
use crate::error::{Result, error};
use crate::qp::QpControl;
use crate::request::Transport;
use crate::util::wait::Deadline;

/// How many requests may wait for a [`CmId::listening`]; the kernel's own limit.
const BACKLOG: u32 = 1024;

impl CmId {
    /// An identifier for a reliable connection to `address`, ready to [`connect`](Self::connect). Of a name with
    /// several addresses, the first that an RDMA device can reach is taken.
    ///
    /// # Errors
    /// As [`new`](Self::new) and [`resolve`](Self::resolve); [`InvalidInput`](crate::ErrorKind::InvalidInput) for an
    /// unknown name.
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

    /// An identifier that listens for reliable connections on `address`, even if it was in use a moment ago.
    ///
    /// # Errors
    /// As [`new`](Self::new), [`bind`](Self::bind) and [`listen`](Self::listen).
    #[doc(alias = "rdma_create_ep")]
    pub fn listening(address: impl ToSocketAddrs) -> Result<Self> {
        first_that_works(address, |address| {
            let id = Self::new(PortSpace::TCP)?;
            id.set_reuse_addr(true)?;
            id.bind(address)?;
            id.listen(BACKLOG).map(|()| id)
        })
    }

    /// Finds the device and the route for `address`. To choose the local address, [`bind`](Self::bind) first.
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if no RDMA device has a route to it, as none has to 127.0.0.1, or if
    /// the device's node GUID is 0; as [`Context::open`](crate::Context::open) if this process cannot use the device;
    /// [`Unreachable`](crate::ErrorKind::Unreachable) or [`TimedOut`](crate::ErrorKind::TimedOut) if it does not answer.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn resolve(&self, address: SocketAddr, timeout: Duration) -> Result<()> {
        self.may_block()?;
        self.start_resolve(address, timeout)?;
        self.outcome("resolve", Some(timeout), |event| matches!(event, CmEventKind::Resolved).then_some(()))
    }

    /// Connects `qp`, and returns the peer's answer. After any failure but that of an argument, the queue pair has
    /// failed and its receives come back; try again with a new one and a new identifier.
    ///
    /// siw's kernel calls have no timeout, so on iWARP a thread makes them. If the time passes, it keeps the C objects,
    /// and the queue pair's room in its completion queues, until the kernel has given up too.
    ///
    /// siw answers a request a moment before it starts to read the connection. A message that arrives in that moment is
    /// delivered only with the next bytes, so if the first gets no answer, follow it with a WRITE of no bytes.
    ///
    /// On RoCE a request asks for the MTU of this side's interface, and [`accept`](Self::accept) rejects one that its
    /// port cannot carry. The error names both MTUs, and its [`errno`](crate::Error::errno) is `EMSGSIZE`. Connect again
    /// then: for ten minutes, this process asks that peer for the lower one. [`Connection`](crate::Connection) does so
    /// by itself.
    ///
    /// # Errors
    /// [`ConnectionRefused`](crate::ErrorKind::ConnectionRefused) if nobody listens;
    /// [`Rejected`](crate::ErrorKind::Rejected), with the peer's private data; [`TimedOut`](crate::ErrorKind::TimedOut);
    /// [`Unreachable`](crate::ErrorKind::Unreachable); [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) past
    /// [`max_connect_data`](crate::Capabilities::max_connect_data); [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// for a queue pair that is on another device, of the wrong transport, or used.
    #[doc(alias("rdma_connect", "rdma_init_qp_attr", "rdma_establish"))]
    pub fn connect<T: Transport>(
        &self,
        qp: &QpControl<T>,
        private_data: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Established> {
        self.may_block()?;
        let timeout = timeout.into();
        let deadline = Deadline::after(timeout);
        self.start_connect_within(qp.shared(), private_data, timeout)?;
        self.outcome_by(deadline, "connect to", timeout, established)
    }

    /// The next peer that wants to connect, as an identifier with a channel of its own.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut); [`InvalidInput`](crate::ErrorKind::InvalidInput) unless this one listens;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without a free file descriptor, which turns that peer away.
    #[doc(alias = "rdma_get_request")]
    pub fn next_request(&self, timeout: impl Into<Option<Duration>>) -> Result<Self> {
        self.may_block()?;
        if self.locked(|_, entry| entry.stage) != Stage::Listening {
            return Err(error!(InvalidInput, "cannot take a request from a CmId that does not listen"));
        }
        let request = |event| if let CmEventKind::Request(id) = event { Some(id) } else { None };
        let timeout = timeout.into();
        let late = || error!(TimedOut, "nobody connected within {:?}", timeout.unwrap_or_default());
        let mut id = self.await_event(timeout, request)?.ok_or_else(late)?;
        id.migrate(None).map(|()| id)
    }

    /// Accepts this request with `qp`. Post receives first: the peer may send as soon as it hears.
    ///
    /// # Errors
    /// [`Disconnected`](crate::ErrorKind::Disconnected) if the peer has given up;
    /// [`Rejected`](crate::ErrorKind::Rejected) if it asked for a larger MTU than the port has; otherwise as
    /// [`connect`](Self::connect), with [`max_accept_data`](crate::Capabilities::max_accept_data).
    #[doc(alias = "rdma_accept")]
    pub fn accept<T: Transport>(
        &self,
        qp: &QpControl<T>,
        private_data: &[u8],
        timeout: impl Into<Option<Duration>>,
    ) -> Result<()> {
        self.may_block()?;
        self.start_accept(qp, private_data)?;
        if self.locked(|id, _| id.is_datagram()) {
            return Ok(());
        }
        self.outcome("accept", timeout.into(), established).map(drop)
    }

    /// Waits for the connection to end. The queue pair has then failed, so its buffers come back.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut); [`DeviceFailed`](crate::ErrorKind::DeviceFailed) if the device was
    /// removed; [`InvalidInput`](crate::ErrorKind::InvalidInput) on a shared channel.
    pub fn wait_disconnected(&self, timeout: impl Into<Option<Duration>>) -> Result<()> {
        let timeout = timeout.into();
        let late = || error!(TimedOut, "the peer did not disconnect within {:?}", timeout.unwrap_or_default());
        self.ends_within(timeout)?.then_some(()).ok_or_else(late)
    }

    /// Reads the events that are waiting, and says whether the connection has ended.
    ///
    /// # Errors
    /// As [`wait_disconnected`](Self::wait_disconnected), but for the timeout.
    pub fn is_disconnected(&self) -> Result<bool> {
        self.ends_within(Some(Duration::ZERO))
    }

    fn ends_within(&self, timeout: Option<Duration>) -> Result<bool> {
        self.may_block()?;
        let disconnected = |event| matches!(event, CmEventKind::Disconnected).then_some(());
        Ok(self.locked(|_, entry| entry.stage) == Stage::Ended || self.await_event(timeout, disconnected)?.is_some())
    }

    pub(super) fn may_block(&self) -> Result<()> {
        if self.own_channel {
            return Ok(());
        }
        Err(error!(
            InvalidInput,
            "a CmId on a shared channel cannot block, as that would take the others' events: use the start_ methods \
             and EventChannel::wait, or CmId::migrate(None)"
        ))
    }

    /// Reads events until `pick` takes one, one is a failure, or the time has passed.
    fn await_event<R>(&self, timeout: Option<Duration>, pick: impl Fn(CmEventKind) -> Option<R>) -> Result<Option<R>> {
        let deadline = Deadline::after(timeout);
        while let Some(event) = self.channel().wait(deadline.remaining())? {
            match event.kind {
                CmEventKind::Failed(error) => return Err(error),
                kind => {
                    if let Some(picked) = pick(kind) {
                        return Ok(Some(picked));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Waits for the end of a step. If it does not come in time, the identifier is given up.
    pub(super) fn outcome<R>(
        &self,
        action: &str,
        timeout: Option<Duration>,
        pick: impl Fn(CmEventKind) -> Option<R>,
    ) -> Result<R> {
        self.outcome_by(Deadline::after(timeout), action, timeout, pick)
    }

    fn outcome_by<R>(
        &self,
        deadline: Deadline,
        action: &str,
        timeout: Option<Duration>,
        pick: impl Fn(CmEventKind) -> Option<R>,
    ) -> Result<R> {
        let ended = |event| if matches!(event, CmEventKind::Disconnected) { Some(None) } else { pick(event).map(Some) };
        let picked = self.await_event(deadline.remaining(), ended)?;
        self.locked(|id, entry| {
            let peer = entry.target.map_or_else(|| id.describe_peer(), |address| address.to_string());
            let error = match picked {
                Some(Some(picked)) => return Ok(picked),
                Some(None) => error!(Disconnected, "cannot {action} {peer}: it disconnected"),
                None => timed_out(action, &peer, timeout),
            };
            if self.raw.is_owned() {
                entry.stop_waiting();
            }
            entry.end(|| error.clone());
            Err(error)
        })
    }
}

fn established(event: CmEventKind) -> Option<Established> {
    if let CmEventKind::Established(answer) = event { Some(answer) } else { None }
}
