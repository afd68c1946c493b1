//! Posting a list of READs or WRITEs of pages, which share one slot of the ledger and one completion.

use super::direct::{Direct, mlx5};
use super::send::Sender;
use crate::completion::Op;
use crate::device::Features;
use crate::error::Result;
use crate::memory::RemoteSlice;
use crate::request::{AttachedPages, Gather, Header, PagePart, Reliable, Request, SgList};
use crate::sys::{self, ibv_sge};

impl Sender {
    /// The queue pair is a reliable connection.
    pub(crate) fn post_pages<const READS: bool>(
        &mut self,
        (pages, parts): (&AttachedPages, &[PagePart]),
        remote: RemoteSlice,
        token: u64,
    ) -> Result<()> {
        let Some(first) = parts.first() else { return Ok(()) };
        let read = |part: &PagePart| -> Result<_> {
            Ok(Request::read(pages.sink(part.run as usize, part.range())?, remote.slice(part.remote..)?).token(token))
        };
        let write = |part: &PagePart| -> Result<_> {
            Ok(Request::write(pages.source(part.run as usize, part.range())?, remote.slice(part.remote..)?)
                .token(token))
        };
        let posted = match READS {
            true => self.post_together::<READS, _>(read(first)?, (pages, parts), remote),
            false => self.post_together::<READS, _>(write(first)?, (pages, parts), remote),
        };
        // A batch takes what is out of the ordinary, and names what is wrong.
        posted.unwrap_or_else(|| {
            Ok(self.batch::<Reliable, _>(|batch| {
                parts.iter().zip(1..).try_for_each(|(part, count)| match READS {
                    true => batch.push(read(part)?),
                    false => batch.push(write(part)?.signalled(count == parts.len())),
                })
            })?)
        })
    }

    /// Posts all of `parts` with only the last signalled, or else none. `first` is the request for the first of them.
    ///
    /// The parts differ only in their ranges. So one takes all the checks of a request, and the rest those of a range.
    #[inline(always)]
    fn post_together<const READS: bool, O>(
        &mut self,
        first: Request<O, impl Gather>,
        (pages, parts): (&AttachedPages, &[PagePart]),
        remote: RemoteSlice,
    ) -> Option<Result<()>> {
        let Self { poster, path, checks, sges } = self;
        let (limits, Request { header, data, .. }, mut list) = (&checks.limits, first, SgList::EMPTY);
        // iWARP lets a later request overtake a READ.
        let can_share = limits.features.contains(Features::READ_INTO_BUF) && poster.may_go_unsignalled();
        let is_ordinary = can_share
            && (matches!(path.direct, Direct::Mlx5(_)) || path.provider.builds_requests())
            && limits.describe_ordinary(header.op, &data, &mut sges[..limits.max_sge as usize], &mut list)
            && limits.check::<Reliable>(&header, &list, &checks.can_read).is_ok()
            && pages.contain(parts, limits.max_ordinary_len, remote.len());
        let cursor = poster.cursor().reach(parts.len(), limits.pd_key).filter(|_| is_ordinary)?;

        let (base, lkey) = pages.address();
        let describe = move |part: &PagePart| {
            let sge = ibv_sge { addr: base + part.local as u64, length: part.len, lkey };
            (sge, RemoteSlice { addr: remote.addr + part.remote as u64, ..remote })
        };
        // SAFETY: there is room for every part, and each has been checked. The slot keeps the pages attached until the
        // last has completed, and a reliable connection of InfiniBand's kind completes in order.
        let posted = unsafe {
            cursor.post_group((header.op, list.uses, header.token), parts.len() as u32, |[marker, id]| {
                let (last, others) = parts.split_last().unwrap_unchecked();
                let (others, last) = ((marker, others.iter().map(describe)), (id, describe(last)));
                let Direct::Mlx5(direct) = &mut path.direct else {
                    return path.provider.post_group::<READS>(others, last);
                };
                write_group::<READS>(direct, others, last);
                Ok(())
            })
        };
        Some(posted)
    }
}

/// As [`ProviderSq::post_group`](super::verbs::ProviderSq::post_group), on the direct path.
///
/// # Safety
/// Each request is as [`mlx5::Sq::post`] asks, and has some bytes.
#[inline(never)]
unsafe fn write_group<const READS: bool>(
    queue: &mut mlx5::Sq,
    (marker, others): (u64, impl ExactSizeIterator<Item = (ibv_sge, RemoteSlice)>),
    (id, (sge, remote)): (u64, (ibv_sge, RemoteSlice)),
) {
    let (op, opcode) = if READS { (Op::Read, sys::IBV_WR_RDMA_READ) } else { (Op::Write, sys::IBV_WR_RDMA_WRITE) };
    // SAFETY: the caller's promise.
    unsafe {
        queue.post_with(others.len() == 0, |writer| {
            let header = |flags, remote| Header { flags, ..Header::new(op, opcode, Some(remote)) };
            let list = |sge: &ibv_sge| SgList { sges: sge, count: 1, len: sge.length, ..SgList::EMPTY };
            for (sge, remote) in others {
                writer.write(marker, &header(0, remote), &list(&sge));
            }
            writer.write(id, &header(sys::IBV_SEND_SIGNALED, remote), &list(&sge))
        });
    }
}
