//! Giving the waiting slices to the paths.

use std::time::Instant;

use super::jobs::Jobs;
use super::paths::{Path, Paths};

/// What the choice of a path depends on.
#[derive(Clone, Copy)]
struct Candidate {
    /// From the two pools to their ports, added up.
    distance: u16,
    is_working: bool,
    /// The bytes in flight, if the path is up and has room.
    load: Option<usize>,
}

/// Of the nearest paths that work, the one with the least load; and whether a nearer one is down.
fn choose(paths: impl Iterator<Item = Candidate>) -> Option<(usize, bool)> {
    let (mut nearest, mut nearest_working, mut best) = (u16::MAX, u16::MAX, None);
    for (at, Candidate { distance, is_working, load }) in paths.enumerate() {
        nearest = nearest.min(distance);
        nearest_working = nearest_working.min(if is_working { distance } else { u16::MAX });
        if let Some(load) = load.filter(|&load| best.is_none_or(|best| (distance, load, at) < best)) {
            best = Some((distance, load, at));
        }
    }
    best.filter(|best| best.0 == nearest_working).map(|(distance, _, at)| (at, distance > nearest))
}

/// Posts a stripe of each job in turn, until the paths are full or nothing waits.
pub(super) fn post_waiting(paths: &mut Paths, jobs: &mut Jobs, now: Instant) {
    let load = |path: &Path| path.link().filter(|link| path.is_up() && link.has_room()).map(|link| link.bytes);
    let mut passed = 0;
    while passed < jobs.turns.len() && paths.all.iter().any(|path| load(path).is_some()) {
        let Some(key) = jobs.turns.pop_front() else { return };
        let job = &mut jobs[key];
        let (near, far) = (&job.order.keys, &job.order.offer.terms.keys);
        let distance = |path: &Path| u16::from(near[path.pair.0].distance) + u16::from(far[path.pair.1].distance);
        let chosen = choose(paths.all.iter().map(|path| Candidate {
            distance: distance(path),
            is_working: path.is_working(),
            load: load(path),
        }));
        let Some((at, is_detour)) = chosen else {
            jobs.turns.push_back(key);
            passed += 1;
            continue;
        };
        let equals = paths.all.iter().filter(|path| path.is_up() && distance(path) == distance(&paths.all[at])).count();
        let remote_nic = paths.all[at].pair.1;
        let posted = paths.all[at].link_mut().map(|link| link.post((key, job), equals, remote_nic, is_detour, now));
        if job.has_waiting() {
            jobs.turns.push_back(key);
        }
        if let Some(Err(fault)) = posted {
            paths.fail(at, fault, jobs);
        }
        passed = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_far_path_is_used_only_when_no_nearer_one_works() {
        let path = |distance, is_working, load| Candidate { distance, is_working, load };
        let far = path(3, true, Some(0));
        assert_eq!(choose([far, path(1, true, Some(9)), path(1, true, Some(5))].into_iter()), Some((2, false)));
        assert_eq!(choose([far, path(1, true, None)].into_iter()), None);
        assert_eq!(choose([far, path(1, false, None)].into_iter()), Some((0, true)));
    }
}
