//! The queue pair's part in a handshake: checking that it fits the identifier, and taking it through its states.

use super::address::PortSpace;
use super::failure::{gave_up, no_ipoib};
use super::handle::{IdHandle, ReadDepths};
use crate::device::Context;
use crate::error::{Error, ErrorKind, Result, error};
use crate::qp::{Ece, QpShared, QpState, settings};
use crate::sys;

/// The private data that fits in the messages that look up a datagram service: the request, and either answer.
const MAX_DATAGRAM_REQUEST_DATA: usize = 180;
const MAX_DATAGRAM_ANSWER_DATA: usize = 136;

/// A message of the handshake.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Connect,
    Accept,
    Reject,
}

impl Step {
    fn verb(self) -> &'static str {
        match self {
            Self::Connect => "connect",
            Self::Accept => "accept",
            Self::Reject => "reject",
        }
    }

    /// Checks that `data` fits in this message.
    pub(super) fn check_data(self, id: &IdHandle, context: &Context, data: &[u8]) -> Result<()> {
        let most = match (self, id.is_datagram()) {
            (Self::Connect, true) => MAX_DATAGRAM_REQUEST_DATA,
            (_, true) => MAX_DATAGRAM_ANSWER_DATA,
            (Self::Connect, false) => context.capabilities().max_connect_data,
            (Self::Accept, false) => context.capabilities().max_accept_data,
            (Self::Reject, false) => context.capabilities().max_reject_data,
        };
        if data.len() <= most {
            return Ok(());
        }
        let (action, len, name) = (self.verb(), data.len(), context.name());
        Err(error!(
            MessageTooLarge,
            "cannot {action} with {len} bytes of private data: {name} allows {most} (send the rest as a message)"
        ))
    }

    /// Checks that `qp` and `data` can go in this message.
    pub(super) fn check(self, id: &IdHandle, context: &Context, qp: &QpShared, data: &[u8]) -> Result<()> {
        self.check_data(id, context, data)?;
        let refuse = |cause: &str| Err(error!(InvalidInput, "cannot {}: {cause}", self.verb()));
        let (ours, its) = (context.name(), qp.context().name());
        if ours != its {
            return refuse(&format!(
                "the route is through {ours}, but the queue pair is on {its} (make it on CmId::context)"
            ));
        }
        if qp.kind != if id.is_datagram() { sys::IBV_QPT_UD } else { sys::IBV_QPT_RC } {
            return refuse("PortSpace::TCP takes a reliable queue pair, and PortSpace::UDP a datagram one");
        }
        if id.is_datagram() {
            check_datagram_qp(id, qp)?;
        } else if !qp.is_unconnected() {
            return refuse(&format!("queue pair {} has been connected before, or has failed", qp.number));
        }
        Ok(())
    }
}

/// Describes `qp` to the peer. Its READ depths are the builder's, unless the peer has `offered` less.
pub(super) fn describe(qp: &QpShared, offered: Option<ReadDepths>) -> sys::rdma_conn_param {
    let settings = &qp.settings;
    sys::rdma_conn_param {
        initiator_depth: settings.read_depth.min(offered.map_or(u8::MAX, |depths| depths.initiator)),
        responder_resources: settings.read_depth.min(offered.map_or(u8::MAX, |depths| depths.responder)),
        retry_count: settings.retries,
        rnr_retry_count: settings.rnr_retries,
        srq: qp.has_srq().into(),
        qp_num: qp.number,
        ..Default::default()
    }
}

/// The Q_Key of the identifier's datagrams.
pub(super) fn qkey(id: &IdHandle, context: &Context) -> Result<u32> {
    if id.port_space() != PortSpace::IPOIB {
        return Ok(sys::RDMA_UDP_QKEY);
    }
    let mut attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_INIT, ..Default::default() };
    id.init_qp_attr(&mut attr, &mut 0).map(|()| attr.qkey).map_err(|errno| no_ipoib(errno, context.name()))
}

/// A datagram queue pair is ready before it meets its identifier, so it must have been built to match.
pub(super) fn check_datagram_qp(id: &IdHandle, qp: &QpShared) -> Result<()> {
    let (wanted, port, qkey) = (qkey(id, qp.context())?, qp.settings.port, qp.settings.qkey);
    if port != id.port() || qkey != wanted {
        return Err(error!(
            InvalidInput,
            "rdma_cm needs a datagram queue pair on port {} with the qkey {wanted:#x}, not on port {port} with \
             {qkey:#x} (build it with QpBuilder::port(id.port()) and QpBuilder::qkey(id.qkey()?))",
            id.port()
        ));
    }
    Ok(())
}

/// Moves `qp` to `state`, with the path that rdma_cm has worked out and the builder's rights, timeouts and retries.
/// The server's READ depths are those of its `answer`; the client's come from rdma_cm.
pub(super) fn transition(
    id: &IdHandle,
    qp: &QpShared,
    state: u32,
    answer: Option<&sys::rdma_conn_param>,
) -> Result<()> {
    let (mut attr, mut mask) = (sys::ibv_qp_attr { qp_state: state, ..Default::default() }, 0);
    let (context, settings) = (qp.context(), &qp.settings);
    let action = || format!("move a queue pair to {:?} for {}", QpState::from_raw(state), id.route().peer);
    id.init_qp_attr(&mut attr, &mut mask).map_err(|errno| match errno {
        libc::EINVAL => gave_up(id, "the connection was established", errno),
        _ => context.failed(errno, "rdma_init_qp_attr", action()),
    })?;
    attr.qp_access_flags &= settings.access.to_c() | sys::IBV_ACCESS_LOCAL_WRITE;
    attr.min_rnr_timer = settings::rnr_delay_code(settings.rnr_delay);
    attr.timeout = settings::ack_timeout_code(settings.ack_timeout);
    (attr.retry_cnt, attr.rnr_retry) = (settings.retries, settings.rnr_retries);
    if let Some(answer) = answer {
        (attr.max_dest_rd_atomic, attr.max_rd_atomic) = (answer.responder_resources, answer.initiator_depth);
    }
    // Old kernels set bits for themselves above those that verbs knows.
    let mask = mask.cast_unsigned() & ((sys::IBV_QP_DEST_QPN << 1) - 1);
    qp.modify(&attr, mask, |errno| context.failed(errno, "ibv_modify_qp", action()))
}

/// Takes `qp` through INIT and RTR to RTS.
fn make_ready(id: &IdHandle, qp: &QpShared, answer: Option<&sys::rdma_conn_param>) -> Result<()> {
    let states = [sys::IBV_QPS_INIT, sys::IBV_QPS_RTR, sys::IBV_QPS_RTS];
    states.into_iter().try_for_each(|state| transition(id, qp, state, answer))
}

/// Makes `qp` ready, and answers the request that has `offered` these depths.
pub(super) fn accept(id: &IdHandle, qp: &QpShared, offered: ReadDepths, data: &[u8]) -> Result<()> {
    let answer = describe(qp, Some(offered));
    if !id.is_datagram() {
        make_ready(id, qp, Some(&answer))?;
    }
    id.accept(answer, data).map_err(|errno| match errno {
        libc::EINVAL | libc::ECONNRESET | libc::EPIPE => gave_up(id, "it was accepted", errno),
        _ => Error::os(errno, "rdma_accept", format_args!("accept {}", id.route().peer)),
    })
}

/// The client's last step on InfiniBand and RoCE: makes `qp` ready, and confirms the server's response.
pub(super) fn confirm(id: &IdHandle, qp: &QpShared, ece_offer: Option<Ece>) -> Result<()> {
    if let Some(offer) = ece_offer {
        // A server that did not understand the offer has agreed to no options.
        let answer = remote_ece(id).filter(|answer| answer.vendor_id == offer.vendor_id);
        let taken = qp.set_ece(answer.unwrap_or(Ece { options: 0, ..offer }));
        taken.or_else(|error| if error.kind() == ErrorKind::Unsupported { Ok(()) } else { Err(error) })?;
    }
    make_ready(id, qp, None)?;
    id.establish().map_err(|errno| match errno {
        libc::EINVAL => gave_up(id, "the connection was established", errno),
        _ => Error::os(errno, "rdma_establish", format_args!("connect to {}", id.route().peer)),
    })
}

pub(super) fn remote_ece(id: &IdHandle) -> Option<Ece> {
    let mut ece = sys::ibv_ece::default();
    id.get_remote_ece(&mut ece).ok()?;
    (ece.vendor_id != 0).then(|| Ece::from_c(ece))
}
