//! Connecting RoCE ports of different MTUs.
//!
//! A request names the MTU of the client's interface, and rdma_cm has no way to answer with a lower one: both ends
//! would use it, and the server's link would drop every full packet. So the server rejects such a request, with its
//! port's MTU as text that any client can show. This crate's client remembers that, and names it in its next request.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::address::Peer;
use super::handle::{IdHandle, Route};
use crate::device::{Context, Gid, LinkLayer, Mtu};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::util::lock;

/// The private data of the rejection, before the number.
const REASON: &str = "the server's port has the lower MTU ";
/// How long a lower MTU is remembered, and for how many paths.
const LIFETIME: Duration = Duration::from_secs(600);
const PATHS: usize = 4096;

/// The two GIDs and the type of service, from which the kernel works out the rest of a path.
type Key = (Gid, Gid, Option<u8>);

/// The paths whose MTU has been lowered, oldest first.
static LOWERED: Mutex<VecDeque<(Instant, Key, sys::ibv_path_record)>> = Mutex::new(VecDeque::new());

/// The path as the kernel takes it back, with another MTU. Without a flow label, each connection gets its own.
fn lowered(path: &sys::ibv_sa_path_rec, mtu: Mtu) -> sys::ibv_path_record {
    const EXACTLY: u8 = 2 << 6;
    const REVERSIBLE: u8 = 1 << 7;
    sys::ibv_path_record {
        dgid: path.dgid,
        sgid: path.sgid,
        flowlabel_hoplimit: u32::from(path.hop_limit).to_be(),
        tclass: path.traffic_class,
        reversible_numpath: REVERSIBLE | 1,
        pkey: path.pkey,
        qosclass_sl: u16::from(path.sl).to_be(),
        mtu: EXACTLY | mtu.0 as u8,
        rate: EXACTLY | path.rate,
        packetlifetime: EXACTLY | path.packet_life_time,
        ..Default::default()
    }
}

fn parse(private_data: &[u8]) -> Option<Mtu> {
    let number = str::from_utf8(private_data).ok()?.strip_prefix(REASON)?.trim_end_matches('\0');
    Mtu::from_bytes(number.parse().ok()?).ok()
}

/// If a request asks for packets that this port could not take, the private data to reject it with and the error.
pub(super) fn objection(id: &IdHandle, context: &Context) -> Result<Option<(String, Error)>> {
    let Route { path: Some(path), peer, .. } = id.route() else { return Ok(None) };
    let (asked, port) = (Mtu(path.mtu.into()), context.port(id.port())?);
    if port.link_layer != LinkLayer::ETHERNET || asked <= port.mtu {
        return Ok(None);
    }
    let (asked, most) = (asked.bytes(), port.mtu.bytes());
    let message = format!(
        "turned {peer} away: it asked for MTU {asked}, and port {} of {} has MTU {most} (a client of this crate asks \
         for {most} next time; for others, give both interfaces the same MTU)",
        port.number,
        context.name()
    );
    Ok(Some((format!("{REASON}{most}"), Error::explained(ErrorKind::Rejected, libc::EMSGSIZE, message))))
}

/// What decides a client's path, besides its two ends.
#[derive(Default)]
pub(super) struct PathChoice {
    /// The type of service, if one has been set.
    pub(super) tos: Option<u8>,
    /// The kernel has refused a path with a lower MTU.
    mtu_is_fixed: bool,
}

impl PathChoice {
    fn key(&self, route: &Route) -> Key {
        (route.local_gid, route.peer_gid, self.tos)
    }

    /// If a rejection's `private_data` names the server's MTU, remembers it and returns the error. The error's errno is
    /// `EMSGSIZE` if another request would ask for less.
    pub(super) fn learn_mtu(&self, id: &IdHandle, peer: Peer, private_data: &[u8]) -> Option<Error> {
        let route = id.route();
        let (most, path, key) = (parse(private_data)?, route.path?, self.key(&route));
        let asked = Mtu(path.mtu.into());
        let can_lower = most < asked && !self.mtu_is_fixed;
        if can_lower {
            let mut paths = lock(&LOWERED);
            paths.retain(|(since, other, _)| *other != key && since.elapsed() < LIFETIME);
            if paths.len() == PATHS {
                paths.pop_front();
            }
            paths.push_back((Instant::now(), key, lowered(&path, most)));
        }
        let (asked, most) = (asked.bytes(), most.bytes());
        let advice = match can_lower {
            true => format!("connect again with a new CmId, which will ask for {most}"),
            false => "give both interfaces the same MTU".to_owned(),
        };
        let message = format!("{peer} rejected the MTU {asked}, as its port has MTU {most} ({advice})");
        Some(Error::detailed(ErrorKind::Rejected, can_lower.then_some(libc::EMSGSIZE), message, private_data.to_vec()))
    }

    /// Resolves the route to a path with a lower MTU, if the peer has asked for one. Returns whether it did.
    pub(super) fn use_lowered(&mut self, id: &IdHandle) -> bool {
        let key = self.key(&id.route());
        let known =
            lock(&LOWERED).iter().find(|(since, other, _)| *other == key && since.elapsed() < LIFETIME).copied();
        let Some((_, _, path)) = known else { return false };
        let flags = sys::IBV_PATH_FLAG_GMP | sys::IBV_PATH_FLAG_PRIMARY | sys::IBV_PATH_FLAG_BIDIRECTIONAL;
        let data = sys::ibv_path_data { flags, reserved: 0, path };
        self.mtu_is_fixed = id.set_option(sys::RDMA_OPTION_IB, sys::RDMA_OPTION_IB_PATH, data).is_err();
        !self.mtu_is_fixed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_reason_names_an_mtu() {
        assert_eq!(parse(format!("{REASON}1024\0\0\0").as_bytes()), Some(Mtu::B1024));
        for other in [format!("{REASON}1500"), format!("{REASON}1024\x1b[2J"), REASON.into(), "1024".into()] {
            assert_eq!(parse(other.as_bytes()), None, "{other}");
        }
    }
}
