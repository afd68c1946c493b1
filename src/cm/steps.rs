//! The public steps of a connection that do not wait. Their outcomes arrive as events.

use std::net::SocketAddr;
use std::time::Duration;

use super::handle::IdHandle;
use super::handshake::check_datagram_qp;
use super::id::CmId;
use super::multicast::{Membership, MulticastGroup};
use super::state::State;
use crate::device::Features;
use crate::error::{Error, Result};
use crate::qp::QpControl;
use crate::request::{Datagram, Transport};

impl CmId {
    /// Starts to find the device and the route for `address`, each of which may take `timeout`. The outcome is a
    /// [`Resolved`](crate::CmEventKind::Resolved) or [`Failed`](crate::CmEventKind::Failed) event.
    ///
    /// To choose the local address, [`bind`](Self::bind) first.
    ///
    /// # Errors
    /// Those of [`resolve`](Self::resolve) that are known at once.
    #[doc(alias("rdma_resolve_addr", "rdma_resolve_route"))]
    pub fn start_resolve(&self, address: SocketAddr, timeout: Duration) -> Result<()> {
        self.with_state(|state| state.start_resolve(address, timeout))
    }

    /// Starts to connect `qp`. The outcome is an [`Established`](crate::CmEventKind::Established) or
    /// [`Failed`](crate::CmEventKind::Failed) event.
    ///
    /// On siw this call blocks while it opens a TCP connection: for a round trip, or until TCP times out if the peer
    /// drops packets. [`connect`](Self::connect) keeps its timeout even then.
    ///
    /// # Errors
    /// Those of [`connect`](Self::connect) that are known at once.
    #[doc(alias("rdma_connect", "rdma_init_qp_attr", "rdma_establish"))]
    pub fn start_connect<T: Transport>(&self, qp: &QpControl<T>, private_data: &[u8]) -> Result<()> {
        self.start_connect_within(qp, private_data, None)
    }

    /// Like [`start_connect`](Self::start_connect), but blocks for at most `limit`.
    pub(crate) fn start_connect_within<T: Transport>(
        &self,
        qp: &QpControl<T>,
        private_data: &[u8],
        limit: Option<Duration>,
    ) -> Result<()> {
        self.with_state(|state| state.start_connect(qp.shared(), private_data, limit))
    }

    /// Starts to accept this request with `qp`. The outcome is an [`Established`](crate::CmEventKind::Established) or
    /// [`Failed`](crate::CmEventKind::Failed) event. A datagram service gets no event.
    ///
    /// # Errors
    /// Those of [`accept`](Self::accept) that are known at once.
    #[doc(alias = "rdma_accept")]
    pub fn start_accept<T: Transport>(&self, qp: &QpControl<T>, private_data: &[u8]) -> Result<()> {
        self.with_state(|state| state.start_accept(qp.shared(), private_data))
    }

    /// Rejects this request. The client gets a [`Rejected`](crate::ErrorKind::Rejected) error with `private_data`.
    ///
    /// # Errors
    /// [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) if `private_data` is longer than
    /// [`max_reject_data`](crate::Capabilities::max_reject_data).
    #[doc(alias = "rdma_reject")]
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        self.with_state(|state| state.reject(IdHandle::reject, private_data))
    }

    /// Rejects this request, and tells the client that its [`Ece`](crate::Ece) options are the reason. An
    /// rdma-core without ECE cannot give the reason, and sends a plain rejection.
    ///
    /// # Errors
    /// As [`reject`](Self::reject).
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_ece(&self, private_data: &[u8]) -> Result<()> {
        let reject = |id: &IdHandle, data: &[u8]| match id.reject_ece(data) {
            Err(libc::EOPNOTSUPP) => id.reject(data),
            outcome => outcome,
        };
        self.with_state(|state| state.reject(reject, private_data))
    }

    /// Ends the connection at once, unless it has ended already. The queue pair enters the error state, so work
    /// requests in flight complete as flushed.
    ///
    /// Both sides get a [`Disconnected`](crate::CmEventKind::Disconnected) event. On RoCE, this side's event comes only
    /// after the peer has read its own.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if there never was a connection.
    #[doc(alias = "rdma_disconnect")]
    pub fn disconnect(&self) -> Result<()> {
        self.with_state(State::disconnect)
    }

    /// Tells rdma_cm that data has arrived on a connection that is still being accepted. Call this on a
    /// [`COMMUNICATION_ESTABLISHED`](crate::DeviceEventKind::COMMUNICATION_ESTABLISHED) device event, to avoid a wait
    /// when the handshake's last packet was lost.
    ///
    /// # Errors
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) on iWARP, whose handshake loses no packets.
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) unless the request has been accepted.
    #[doc(alias = "rdma_notify")]
    pub fn notify_established(&self) -> Result<()> {
        self.context()?.require(Features::CONNECT_BY_HAND, "rdma_notify")?;
        match self.with_state(|state| state.id().notify_established()) {
            Ok(()) | Err(libc::EISCONN) => Ok(()),
            Err(errno) => Err(Error::os(errno, "rdma_notify", "establish a connection that was not accepted")),
        }
    }

    /// Starts to join a multicast group. The outcome is a [`Joined`](crate::CmEventKind::Joined) or
    /// [`Failed`](crate::CmEventKind::Failed) event.
    ///
    /// # Errors
    /// Those of [`join`](Self::join) that are known at once.
    #[doc(alias("rdma_join_multicast", "rdma_join_multicast_ex"))]
    pub fn start_join(
        &self,
        qp: &QpControl<Datagram>,
        group: impl Into<MulticastGroup>,
        membership: Membership,
    ) -> Result<()> {
        let (context, qp, group) = (self.context()?, qp.shared(), group.into());
        context.require(Features::MULTICAST, "multicast")?;
        self.with_state(|state| {
            let (groups, id) = state.groups();
            check_datagram_qp(id, qp)?;
            groups.start_join(id, context.port(id.port())?.link_layer, qp.link(), group, membership)
        })
    }

    /// Leaves a multicast group. Dropping the identifier leaves all its groups.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if the identifier has not joined `group`.
    #[doc(alias = "rdma_leave_multicast")]
    pub fn leave(&self, group: impl Into<MulticastGroup>) -> Result<()> {
        let group = group.into();
        self.with_state(|state| {
            let (groups, id) = state.groups();
            groups.leave(id, group)
        })
    }
}
