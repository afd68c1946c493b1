//! Cutting a transfer into the slices that become work requests.

use std::ops::Range;

use super::settings::MAX_SLICES;
use crate::error::{Result, error};
use crate::request::PagePart;

/// A part of a transfer; for [`Offer::pull_ranges`](super::Offer::pull_ranges) and
/// [`push_ranges`](super::Offer::push_ranges). The offsets count through a list's pages as if they were one buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where the part starts in your pages.
    pub local: usize,
    /// Where it starts in the offer.
    pub remote: usize,
    /// Its length in bytes.
    pub len: usize,
}

type Run = Range<usize>;

/// A list of runs, and the sum of their lengths.
pub(super) type List<'a> = (&'a [Run], usize);

/// The slices of `extents`, none longer than `most`, and their bytes in all. With the remote list comes whether its
/// runs are known to be all of one length.
pub(super) fn slices(
    local: List<'_>,
    (remote, is_remote_even): (List<'_>, bool),
    extents: &[Extent],
    most: usize,
) -> Result<(Vec<PagePart>, usize)> {
    let (mut merged, mut total) = (Vec::<Extent>::with_capacity(extents.len()), 0usize);
    for &extent in extents {
        let fits = |start: usize, size: usize| start <= size && extent.len <= size - start;
        if !fits(extent.local, local.1) || !fits(extent.remote, remote.1) {
            return Err(error!(
                OutOfBounds,
                "cannot move {} bytes between offset {} of the pages, which have {}, and offset {} of the offer, which \
                 has {}",
                extent.len,
                extent.local,
                local.1,
                extent.remote,
                remote.1
            ));
        }
        total = total.saturating_add(extent.len);
        match merged.last_mut() {
            Some(last) if (last.local + last.len, last.remote + last.len) == (extent.local, extent.remote) => {
                last.len += extent.len;
            }
            _ if extent.len > 0 => merged.push(extent),
            _ => {}
        }
    }
    if total == 0 {
        return Err(error!(InvalidInput, "a transfer needs at least one byte"));
    }
    let mut slices = Vec::with_capacity((total / most).max(merged.len()).max(local.0.len()).min(1 << 20));
    let (mut near, mut far) = (Finder { runs: local.0, ends: Vec::new() }, Finder { runs: remote.0, ends: Vec::new() });
    for extent in merged {
        if slices.len() + extent.len / most > MAX_SLICES {
            return Err(error!(
                Exhausted,
                "a transfer can have {MAX_SLICES} slices, and this one needs more: split it, or raise \
                 EngineBuilder::slice_size"
            ));
        }
        if !(is_remote_even && pair_off(&mut slices, (local.0, remote.0), extent, most)) {
            cut(&mut slices, (local.0, near.find(extent.local)), (remote.0, far.find(extent.remote)), extent.len, most);
        }
    }
    Ok((slices, total))
}

/// Adds the slices of `left` bytes, which start in each list at this run and this offset in the pool.
#[inline(never)]
fn cut(
    slices: &mut Vec<PagePart>,
    (local, (mut run, mut from)): (&[Run], (usize, usize)),
    (remote, (mut far_run, mut to)): (&[Run], (usize, usize)),
    mut left: usize,
    most: usize,
) {
    let (mut from_end, mut to_end) = (local[run].end, remote[far_run].end);
    loop {
        let len = (from_end - from).min(to_end - to).min(left).min(most);
        slices.push(PagePart { local: from, remote: to, run: run as u32, len: len as u32 });
        (from, to, left) = (from + len, to + len, left - len);
        if left == 0 {
            return;
        }
        if from == from_end {
            run += 1;
            (from, from_end) = (local[run].start, local[run].end);
        }
        if to == to_end {
            far_run += 1;
            (to, to_end) = (remote[far_run].start, remote[far_run].end);
        }
    }
}

/// A quicker [`cut`], for an `extent` from the start of two lists of scattered pages of one size. Those of `remote`
/// are. Returns whether it was that.
#[inline(never)]
fn pair_off(slices: &mut Vec<PagePart>, (local, remote): (&[Run], &[Run]), extent: Extent, most: usize) -> bool {
    let (size, count) = (remote[0].len(), extent.len / remote[0].len());
    let (Some(local), Some(remote)) = (local.get(..count), remote.get(..count)) else { return false };
    // With no early exit, the compiler can look at several runs at once.
    let is_even = |runs: &[Run]| runs.iter().fold(0, |odd, run| odd | ((run.end - run.start) ^ size)) == 0;
    let is_whole = (extent.local, extent.remote, extent.len % size) == (0, 0, 0);
    if !(is_whole && size <= most && is_even(local)) {
        return false;
    }
    let (pairs, len) = (local.iter().zip(remote).enumerate(), size as u32);
    slices.extend(pairs.map(move |(run, (near, far))| PagePart {
        local: near.start,
        remote: far.start,
        run: run as u32,
        len,
    }));
    true
}

/// Finds offsets in a list of runs.
struct Finder<'a> {
    runs: &'a [Range<usize>],
    /// Where each run ends in the list. A transfer of a whole list never needs it.
    ends: Vec<usize>,
}

impl Finder<'_> {
    /// The run that holds the list's byte at `offset`, and that byte's offset in the pool.
    fn find(&mut self, offset: usize) -> (usize, usize) {
        if offset < self.runs[0].len() {
            return (0, self.runs[0].start + offset);
        }
        if self.ends.is_empty() {
            let mut end = 0;
            self.ends.extend(self.runs.iter().map(|run| {
                end += run.len();
                end
            }));
        }
        let run = self.ends.partition_point(|&end| end <= offset);
        (run, self.runs[run].end - (self.ends[run] - offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_name_exactly_the_bytes_of_their_extents() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let sizes = random.choice([1..30, 4..6, 7..8]).unwrap();
            let mut list =
                || Vec::from_iter((0..random.usize(1..6)).map(|n| n * 100..n * 100 + random.usize(sizes.clone())));
            let (local, remote) = (list(), list());
            let [near, far] = [&local, &remote].map(|runs| Vec::from_iter(runs.iter().cloned().flatten()));
            let extents = [random.bool(), false, false].map(|from_start| {
                let [local, remote] = [&near, &far].map(|list| if from_start { 0 } else { random.usize(..list.len()) });
                Extent { local, remote, len: random.usize(1..=(near.len() - local).min(far.len() - remote)) }
            });
            let is_even = remote.iter().all(|run| run.len() == remote[0].len());
            let (slices, total) = slices((&local, near.len()), ((&remote, far.len()), is_even), &extents, 7).unwrap();
            assert!(slices.iter().all(|slice| slice.len <= 7 && local[slice.run as usize].contains(&slice.local)));
            let moved = slices.iter().flat_map(|slice| (slice.local..).zip(slice.remote..).take(slice.len as usize));
            let pairs = |it: &Extent| Vec::from_iter((0..it.len).map(|n| (near[it.local + n], far[it.remote + n])));
            let wanted = Vec::from_iter(extents.iter().flat_map(pairs));
            assert_eq!((total, Vec::from_iter(moved)), (wanted.len(), wanted));
        }
    }
}
