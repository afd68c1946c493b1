//! Which local port talks to which of the peer's.

use std::cmp::Reverse;
use std::net::IpAddr;

use super::wire::NicInfo;

/// A local port and a remote one, as indices.
pub(super) type Pair = (usize, usize);

/// All the pairs of ports that are of one fabric, the likeliest first.
pub(super) struct Pairing {
    /// They use every port that has a partner at all, and each as few times as possible.
    pub(super) planned: Vec<Pair>,
    /// One of these is tried when neither of its ports has a path.
    pub(super) spare: Vec<Pair>,
}

impl Pairing {
    pub(super) fn new(local: &[NicInfo], remote: &[NicInfo]) -> Self {
        let all = (0..local.len()).flat_map(|near| (0..remote.len()).map(move |far| (near, far)));
        let mut spare: Vec<_> = all.filter(|&(near, far)| local[near].fabric == remote[far].fabric).collect();
        spare.sort_by_key(|&(near, far)| (Reverse(common_bytes(local[near].ip, remote[far].ip)), near.abs_diff(far)));
        let (mut planned, mut uses) = (Vec::new(), (vec![0; local.len()], vec![0; remote.len()]));
        for most in 0..local.len().max(remote.len()) {
            spare.retain(|&(near, far)| {
                let is_needed = uses.0[near].min(uses.1[far]) == 0 && uses.0[near].max(uses.1[far]) <= most;
                if is_needed {
                    planned.push((near, far));
                    uses.0[near] += 1;
                    uses.1[far] += 1;
                }
                !is_needed
            });
        }
        Self { planned, spare }
    }
}

/// How many leading bytes of two addresses are equal, without the part that usually names the host.
fn common_bytes(one: Option<IpAddr>, other: Option<IpAddr>) -> usize {
    let common = |one: &[u8], other: &[u8]| one.iter().zip(other).take_while(|(one, other)| one == other).count();
    match (one, other) {
        (Some(IpAddr::V4(one)), Some(IpAddr::V4(other))) => common(&one.octets()[..3], &other.octets()),
        (Some(IpAddr::V6(one)), Some(IpAddr::V6(other))) => common(&one.octets()[..8], &other.octets()),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nics(list: &[(u8, &str)]) -> Vec<NicInfo> {
        list.iter().map(|&(fabric, ip)| NicInfo { name: String::new(), fabric, ip: ip.parse().ok() }).collect()
    }

    #[test]
    fn ports_pair_by_subnet_and_then_by_position() {
        let local = nics(&[(2, "10.0.1.1"), (2, "10.0.2.1"), (1, ""), (1, "")]);
        let remote = nics(&[(2, "10.0.2.9"), (2, "10.0.1.9"), (1, ""), (1, ""), (3, "10.0.1.2")]);
        let pairing = Pairing::new(&local, &remote);
        assert_eq!(pairing.planned, [(0, 1), (1, 0), (2, 2), (3, 3)]);
        assert_eq!(pairing.spare, [(0, 0), (1, 1), (2, 3), (3, 2)]);
    }

    #[test]
    fn the_side_with_more_ports_spreads_them_evenly() {
        let pairing = Pairing::new(&nics(&[(1, ""); 2]), &nics(&[(1, ""); 4]));
        assert_eq!(pairing.planned, [(0, 0), (1, 1), (1, 2), (0, 3)]);
    }
}
