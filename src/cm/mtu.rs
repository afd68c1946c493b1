//! Connecting RoCE ports of different MTUs.
//!
//! A request names the MTU of the client's interface, and rdma_cm has no way to answer with a lower one: both ends
//! would use it, and the server's link would drop every full packet. So the server rejects such a request, with its
//! port's MTU as text that any client can show. This crate's client remembers that, and names it in its next request.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::channel::{Entry, Stage};
use super::id::Raw;
use crate::device::{Gid, LinkLayer, Mtu};
use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use crate::util::{check, lock};

/// The private data of the rejection, before the number.
const REASON: &str = "the server's port has the lower MTU ";
/// How long a lower MTU is believed, and for how many paths.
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

impl Raw {
    /// iWARP has none.
    fn path(self) -> Option<sys::ibv_sa_path_rec> {
        // SAFETY: the identifier is alive and locked, and its route has `num_paths` records.
        unsafe { (*self.get()).route.path_rec.as_ref().filter(|_| (*self.get()).route.num_paths > 0).copied() }
    }

    fn path_key(self, entry: &Entry) -> Key {
        // SAFETY: the identifier is alive and locked; the union has only this member.
        let ends = unsafe { (*self.get()).route.addr.addr.ibaddr };
        (Gid::from_c(ends.sgid), Gid::from_c(ends.dgid), entry.tos)
    }

    /// Rejects a request whose packets this port could not take.
    pub(super) fn check_mtu(self, entry: &mut Entry) -> Result<()> {
        let Some(asked) = self.path().map(|path| Mtu(path.mtu.into())) else { return Ok(()) };
        let context = self.context(entry)?;
        let port = context.port(self.port())?;
        if port.link_layer != LinkLayer::ETHERNET || asked <= port.mtu {
            return Ok(());
        }
        let (asked, most, peer) = (asked.bytes(), port.mtu.bytes(), self.describe_peer());
        let reason = format!("{REASON}{most}");
        entry.stage = Stage::Ended;
        // SAFETY: the identifier is alive and locked, and the text has that length. It fails only if the peer has gone.
        unsafe { sys::rdma_reject(self.get(), reason.as_ptr().cast(), reason.len() as u8) };
        let message = format!(
            "turned {peer} away: it asked for MTU {asked}, and port {} of {} has MTU {most} (a client of this crate \
             asks for {most} next time; for others, give both interfaces the same MTU)",
            port.number,
            context.name()
        );
        Err(Error::explained(ErrorKind::Rejected, libc::EMSGSIZE, message))
    }

    /// If `private_data` is that of such a rejection, notes the server's MTU and gives the error. Its errno is
    /// EMSGSIZE if another request would ask for less.
    pub(super) fn learn_mtu(self, entry: &Entry, private_data: &[u8]) -> Option<Error> {
        let (most, path) = (parse(private_data)?, self.path()?);
        let (asked, key) = (Mtu(path.mtu.into()), self.path_key(entry));
        let can_lower = most < asked && !entry.mtu_is_fixed;
        if can_lower {
            let mut paths = lock(&LOWERED);
            paths.retain(|(since, other, _)| *other != key && since.elapsed() < LIFETIME);
            if paths.len() == PATHS {
                paths.pop_front();
            }
            paths.push_back((Instant::now(), key, lowered(&path, most)));
        }
        let (asked, most, peer) = (asked.bytes(), most.bytes(), self.peer(entry));
        let advice = match can_lower {
            true => format!("connect again with a new CmId, which will ask for {most}"),
            false => "give both interfaces the same MTU".to_owned(),
        };
        let message = format!("{peer} rejected the MTU {asked}, as its port has MTU {most} ({advice})");
        Some(Error::detailed(ErrorKind::Rejected, can_lower.then_some(libc::EMSGSIZE), message, private_data.to_vec()))
    }

    /// Resolves the route to one with a lower MTU, if the peer has asked for that. Says whether it did.
    pub(super) fn take_lowered_path(self, entry: &mut Entry) -> bool {
        let key = self.path_key(entry);
        let known =
            lock(&LOWERED).iter().find(|(since, other, _)| *other == key && since.elapsed() < LIFETIME).copied();
        let Some((_, _, path)) = known else { return false };
        let flags = sys::IBV_PATH_FLAG_GMP | sys::IBV_PATH_FLAG_PRIMARY | sys::IBV_PATH_FLAG_BIDIRECTIONAL;
        let mut data = sys::ibv_path_data { flags, reserved: 0, path };
        let (level, option) = (sys::RDMA_OPTION_IB as i32, sys::RDMA_OPTION_IB_PATH as i32);
        // SAFETY: the identifier is alive and locked, and the value has the size given.
        let set =
            unsafe { sys::rdma_set_option(self.get(), level, option, (&raw mut data).cast(), size_of_val(&data)) };
        entry.mtu_is_fixed = check(set).is_err();
        !entry.mtu_is_fixed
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
