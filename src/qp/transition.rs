//! Which attributes each change of a queue pair's state takes. The kernel enforces this, but only says EINVAL.

use super::attr::{QpAttr, QpState, names};
use super::settings::attributes_of;
use crate::device::{Context, Mtu};
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys::{self, *};

/// The attributes that a transition needs, and those that it allows besides, before the transport is considered.
fn rules(from: QpState, to: QpState) -> Option<(u32, u32)> {
    const LOCAL: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY;
    const PEER: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    const RESPONDER: u32 = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    const REQUESTER: u32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    const ANY_TIME: u32 = IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY | IBV_QP_MIN_RNR_TIMER;
    Some(match (from.0, to.0) {
        (IBV_QPS_RESET, IBV_QPS_INIT) => (LOCAL, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, LOCAL),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (PEER | RESPONDER, LOCAL & !IBV_QP_PORT),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | REQUESTER, ANY_TIME),
        (IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE, IBV_QPS_RTS) => (0, ANY_TIME),
        (IBV_QPS_RTS, IBV_QPS_SQD) => (0, 0),
        (IBV_QPS_SQD, IBV_QPS_SQD) => (0, LOCAL | IBV_QP_AV | RESPONDER | REQUESTER),
        _ => return None,
    })
}

pub(crate) fn check_mask(kind: u32, from: QpState, to: QpState, mask: u32) -> Result<()> {
    let refuse =
        |reason: String| Err(error!(InvalidInput, "cannot move a queue pair from {from:?} to {to:?}: {reason}"));
    let Some((needed, optional)) = rules(from, to) else {
        return refuse("the order is INIT, READY_TO_RECEIVE, READY_TO_SEND, and back only through Qp::reset".into());
    };
    let missing = needed & attributes_of(kind) & !mask;
    let extra = mask & !((needed | optional) & attributes_of(kind) | IBV_QP_STATE);
    match (missing, extra) {
        (0, 0) => Ok(()),
        (_, 0) => refuse(format!("it also needs {}", names(missing))),
        (0, _) => refuse(format!("it does not take {}", names(extra))),
        _ => refuse(format!("it also needs {}, and does not take {}", names(missing), names(extra))),
    }
}

pub(crate) fn check_values(context: &Context, port: u8, changes: &QpAttr) -> Result<()> {
    let (mask, values, limits) = (changes.mask, &changes.values, context.capabilities());
    let port = match mask {
        _ if mask & IBV_QP_PORT != 0 => values.port,
        _ if mask & IBV_QP_AV != 0 => values.path.port,
        _ => port,
    };
    let port = context.port(port)?;
    for (flag, value, most) in [
        (IBV_QP_PKEY_INDEX, values.pkey_index.into(), port.pkey_table_len.saturating_sub(1).into()),
        (IBV_QP_DEST_QPN, values.peer_qp_num, 0xff_ffff),
        (IBV_QP_SQ_PSN, values.send_psn, 0xff_ffff),
        (IBV_QP_RQ_PSN, values.recv_psn, 0xff_ffff),
        (IBV_QP_MAX_QP_RD_ATOMIC, values.read_depth.into(), limits.max_read_depth.into()),
        (IBV_QP_MAX_DEST_RD_ATOMIC, values.peer_read_depth.into(), limits.max_read_depth.into()),
        (IBV_QP_RETRY_CNT, values.retries.into(), 7),
        (IBV_QP_RNR_RETRY, values.rnr_retries.into(), 7),
    ] {
        if mask & flag != 0 {
            context.within(&names(flag), value, 0, most)?;
        }
    }
    if mask & IBV_QP_PATH_MTU != 0 && !(Mtu::B256..=port.mtu).contains(&values.mtu) {
        let (name, asked, most) = (names(IBV_QP_PATH_MTU), values.mtu.bytes(), port.mtu.bytes());
        return Err(error!(
            InvalidInput,
            "{name} cannot be {asked}: port {} of {} has {most}",
            port.number,
            context.name()
        ));
    }
    Ok(())
}

/// The device refused changes that the crate found nothing wrong with.
#[cold]
pub(crate) fn refusal(context: &Context, errno: i32, changes: &QpAttr) -> Error {
    // On RoCE the kernel looks up the peer's Ethernet address as it takes the path.
    let no_route = matches!(errno, libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH | libc::ENXIO);
    if let Some(gid) = changes.values.path.gid.filter(|_| no_route && changes.mask & sys::IBV_QP_AV != 0) {
        let (name, path, ip) = (context.name(), names(IBV_QP_AV), gid.ip());
        let message = format!(
            "cannot set the {path}: {name} cannot reach {ip} (check that it answers ping, and that gid_index names an \
             address on the same network)"
        );
        return Error::explained(ErrorKind::Unreachable, errno, message);
    }
    // mlx5's driver has no command for this move, and says only that.
    if errno == libc::EINVAL && changes.mask == IBV_QP_STATE && changes.values.state == QpState::DRAINING {
        let message = format!("{} does not support QpState::DRAINING", context.name());
        return Error::explained(ErrorKind::Unsupported, errno, message);
    }
    context.failed(errno, "ibv_modify_qp", format_args!("set a queue pair's {}", names(changes.mask)))
}
