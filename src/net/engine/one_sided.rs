//! One-sided operations: READ, WRITE and atomics.

use std::hash::{BuildHasher, RandomState};
use std::ops::{Range, RangeBounds};

use super::arena::{Arena, HELD};
use super::device_qp::{DeviceQp, SEGMENTS};
use super::operation::{Operation, Side, ready};
use super::reactor::Engine;
use super::source::{MAX_REQUEST, Registered};
use crate::device::Features;
use crate::error::{Result, error};
use crate::memory::{Access, RemoteSlice, Shared};
use crate::net::protocol::Source;
use crate::request::{Attachable, Request, Writable};
use crate::util::within;

/// The first `len` bytes of `remote`.
fn fit(action: &str, len: usize, remote: RemoteSlice) -> Result<RemoteSlice> {
    let size = remote.len();
    let refuse = |_| error!(OutOfBounds, "cannot {action} {len} bytes: the remote slice has only {size}");
    remote.slice(..len).map_err(refuse)
}

/// Whether `until` requests have succeeded. A peer that has closed still answers what was posted before.
fn outcome(engine: &mut Engine, until: u64) -> Result<Option<()>> {
    if engine.queue().has_completed(until) {
        return Ok(Some(()));
    }
    if engine.has_failed() { engine.check().map(|()| None) } else { Ok(None) }
}

/// Whether a request can be posted now.
fn may_post(engine: &mut Engine) -> Result<Option<()>> {
    engine.check().map(|()| engine.queue().has_room().then_some(()))
}

/// Waits for WRITEs to arrive. iWARP completes a WRITE when it has left, so on iWARP a probe must follow.
#[derive(Default)]
struct Arrival(Option<u64>);

impl Arrival {
    fn step(&mut self, engine: &mut Engine, mut until: u64) -> Result<Option<()>> {
        if self.0.is_none() && engine.is_iwarp() {
            ready!(may_post(engine)?);
            engine.queue().probe()?;
            until = engine.queue().posted();
        }
        outcome(engine, *self.0.get_or_insert(until))
    }
}

/// WRITEs an unregistered slice.
pub struct Write<'a> {
    data: &'a [u8],
    to: RemoteSlice,
    until: u64,
    arrival: Arrival,
}

impl<'a> Write<'a> {
    pub fn new(data: &'a [u8], to: RemoteSlice) -> Result<Self> {
        Ok(Self { data, to: fit("WRITE", data.len(), to)?, until: 0, arrival: Arrival::default() })
    }
}

impl Operation for Write<'_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "WRITE to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.data.is_empty() {
            ready!(may_post(engine)?);
            let DeviceQp { queue, staging, .. } = engine.qp();
            let (piece, rest) = self.data.split_at(staging.piece(queue, self.data.len()).min(MAX_REQUEST));
            if piece.len() <= queue.qp.max_inline() {
                queue.post(Request::write(piece, self.to), false)?;
            } else {
                let start = ready!(staging.take(queue, piece.len(), queue.posted() + 1));
                staging.region().write_at(start, piece)?;
                queue.post(Request::write(staging.span(start, piece.len())?, self.to), !rest.is_empty())?;
            }
            (self.data, self.to, self.until) = (rest, self.to.slice(piece.len()..)?, queue.posted());
        }
        self.arrival.step(engine, self.until)
    }
}

/// A range of a region, and the remote slice that it is written to or read from.
type Entry = (Range<usize>, RemoteSlice);

/// Entries that have been checked, and how far they have been posted.
struct List<R: Attachable, L> {
    region: Registered<R>,
    entries: L,
    /// The entry that is being posted, and how many of its bytes have been.
    next: (usize, usize),
}

impl<R: Attachable, L: AsRef<[Entry]>> List<R, L> {
    fn new(engine: &Engine, action: &str, region: &R, entries: L) -> Result<Self> {
        let region = Registered::new(&engine.protocol.session.qp, region, ..)?;
        for (range, remote) in entries.as_ref() {
            fit(action, within(range.clone(), region.len(), "region")?.len(), *remote)?;
        }
        Ok(Self { region, entries, next: (0, 0) })
    }

    /// Posts the entries with `post`, cut to the longest request. `None` while the send queue is full.
    fn post(
        &mut self,
        engine: &mut Engine,
        post: impl Fn(&mut Registered<R>, &mut DeviceQp, Range<usize>, RemoteSlice) -> Result<()>,
    ) -> Result<Option<()>> {
        while let Some((range, remote)) = self.entries.as_ref().get(self.next.0) {
            let (index, posted) = self.next;
            let len = (range.len() - posted).min(MAX_REQUEST);
            if len > 0 {
                ready!(may_post(engine)?);
                let start = range.start + posted;
                post(&mut self.region, engine.qp(), start..start + len, remote.slice(posted..)?)?;
            }
            self.next = if posted + len < range.len() { (index, posted + len) } else { (index + 1, 0) };
        }
        Ok(Some(()))
    }
}

/// WRITEs ranges of a region.
pub struct WriteList<R: Attachable, L>(List<R, L>, Arrival);

impl<R: Attachable, L: AsRef<[Entry]>> WriteList<R, L> {
    pub fn new(engine: &Engine, region: &R, entries: L) -> Result<Self> {
        Ok(Self(List::new(engine, "WRITE", region, entries)?, Arrival::default()))
    }
}

impl<R: Attachable> WriteList<R, [Entry; 1]> {
    pub fn one(engine: &Engine, region: &R, range: impl RangeBounds<usize>, to: RemoteSlice) -> Result<Self> {
        Self::new(engine, region, [(within(range, region.registration().len, "region")?, to)])
    }
}

impl<R: Attachable, L: AsRef<[Entry]>> Operation for WriteList<R, L> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "WRITE to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        ready!(self.0.post(engine, |region, qp, range, to| region.write(qp, range, to, None).map(drop))?);
        self.1.step(engine, self.0.region.until)
    }

    fn cancel(&mut self, engine: &mut Engine) {
        self.0.region.release(engine.qp());
    }
}

/// Only iWARP needs this right, but a program should not work on one transport and fail on another.
fn check_sink(region: &impl Attachable) -> Result<()> {
    let has_right = region.registration().access().contains(Access::REMOTE_WRITE);
    has_right
        .then_some(())
        .ok_or_else(|| error!(InvalidInput, "cannot READ into a region without Access::REMOTE_WRITE"))
}

/// READs into ranges of a region, each from a remote slice of its own.
pub struct ReadList<'a, R: Writable>(List<R, &'a [Entry]>);

impl<'a, R: Writable> ReadList<'a, R> {
    pub fn new(engine: &Engine, region: &R, entries: &'a [Entry]) -> Result<Self> {
        check_sink(region)?;
        List::new(engine, "READ", region, entries).map(Self)
    }
}

impl<R: Writable> Operation for ReadList<'_, R> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "READ from";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        ready!(self.0.post(engine, |region, qp, range, from| {
            qp.queue.read(region.span(range.clone())?, range.len(), from)?;
            region.until = qp.queue.posted();
            Ok(())
        })?);
        outcome(engine, self.0.region.until)
    }

    fn cancel(&mut self, engine: &mut Engine) {
        self.0.region.release(engine.qp());
    }
}

/// A request whose result lands in a held block of an arena.
#[derive(Clone, Copy)]
struct Pending {
    start: usize,
    len: usize,
    until: u64,
}

/// READs into an unregistered slice, through an arena, two pieces at a time.
pub struct Read<'a> {
    /// The bytes still to fill, and the bytes still to request.
    into: &'a mut [u8],
    from: RemoteSlice,
    pending: [Option<Pending>; 2],
    /// A long READ has an arena of its own, if the limit on locked memory allows: registering one takes less time than
    /// many round trips.
    own: Option<Arena>,
    has_begun: bool,
}

impl<'a> Read<'a> {
    pub fn new(into: &'a mut [u8], from: RemoteSlice) -> Result<Self> {
        Ok(Self { from: fit("READ", into.len(), from)?, into, pending: [None; 2], own: None, has_begun: false })
    }
}

impl Operation for Read<'_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "READ from";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.into.is_empty() {
            if let Some(Pending { start, len, until }) = self.pending[0]
                && outcome(engine, until)?.is_some()
            {
                let arena = self.own.as_mut().unwrap_or(&mut engine.read_arena);
                let (piece, rest) = std::mem::take(&mut self.into).split_at_mut(len);
                arena.region().read_at(start, piece)?;
                arena.release(start, 0);
                (self.into, self.pending, engine.protocol.session.changed) = (rest, [self.pending[1], None], true);
                continue;
            }
            let free = ready!(self.pending.iter().position(Option::is_none).filter(|_| !self.from.is_empty()));
            ready!(may_post(engine)?);
            if !std::mem::replace(&mut self.has_begun, true) && self.into.len() > 16 * engine.read_arena.longest_piece()
            {
                self.own = engine
                    .read_arena
                    .resized(&engine.protocol.session.qp.queue.qp, self.into.len().min(MAX_REQUEST / 2))
                    .ok();
            }
            let (queue, arena) =
                (&mut engine.protocol.session.qp.queue, self.own.as_mut().unwrap_or(&mut engine.read_arena));
            let len = arena.piece(queue, self.from.len()).min(MAX_REQUEST);
            let start = ready!(arena.take(queue, len, HELD));
            queue.read(arena.span(start, len)?, len, self.from)?;
            self.pending[free] = Some(Pending { start, len, until: queue.posted() });
            self.from = self.from.slice(len..)?;
        }
        Ok(Some(()))
    }

    fn cancel(&mut self, engine: &mut Engine) {
        let pending = self.pending.into_iter().flatten();
        match self.own.take() {
            Some(arena) => engine.queue().retain(arena, pending.last().map_or(0, |request| request.until)),
            None => pending.for_each(|request| engine.read_arena.release(request.start, request.until)),
        }
        engine.protocol.session.changed = true;
    }
}

/// READs consecutive remote bytes into ranges of a region, in as few requests as the device allows.
pub struct ReadInto {
    sink: Registered<Shared>,
    /// The ranges still to request, last first.
    ranges: Vec<Range<usize>>,
    from: RemoteSlice,
}

impl ReadInto {
    pub fn new(engine: &Engine, region: &Shared, ranges: &[Range<usize>], from: RemoteSlice) -> Result<Self> {
        check_sink(region)?;
        let ranges = ranges.iter().map(|range| within(range.clone(), region.len(), "region"));
        let mut ranges = ranges.collect::<Result<Vec<_>>>()?;
        ranges.retain(|range| !range.is_empty());
        ranges.reverse();
        let len = ranges.iter().fold(0, |sum: usize, range| sum.saturating_add(range.len()));
        Ok(Self {
            sink: Registered::new(&engine.protocol.session.qp, region, ..)?,
            ranges,
            from: fit("READ", len, from)?,
        })
    }
}

impl Operation for ReadInto {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "READ from";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.ranges.is_empty() {
            ready!(may_post(engine)?);
            let limits = engine.context().capabilities();
            let segments = SEGMENTS.min(limits.max_sge_rd.min(limits.max_sge) as usize);
            let (mut spans, mut len) = ([self.sink.span(0..0)?; SEGMENTS], 0);
            for span in &mut spans[..segments] {
                let Some(range) = self.ranges.last_mut() else { break };
                let taken = range.len().min(MAX_REQUEST - len);
                *span = self.sink.span(range.start..range.start + taken)?;
                (range.start, len) = (range.start + taken, len + taken);
                self.ranges.pop_if(|range| range.start == range.end);
            }
            engine.queue().read(spans, len, self.from)?;
            (self.from, self.sink.until) = (self.from.slice(len..)?, engine.queue().posted());
        }
        outcome(engine, self.sink.until)
    }

    fn cancel(&mut self, engine: &mut Engine) {
        self.sink.release(engine.qp());
    }
}

/// A fetch-and-add, or with an expected value a compare-and-swap.
pub struct Atomic {
    at: RemoteSlice,
    expected: Option<u64>,
    operand: u64,
    request: Option<Pending>,
    /// The random bytes that the result overwrites, on a device that can report success without writing it.
    canary: Option<[u8; 8]>,
}

impl Atomic {
    pub fn new(at: RemoteSlice, expected: Option<u64>, operand: u64) -> Self {
        Self { at, expected, operand, request: None, canary: None }
    }

    fn post(&mut self, engine: &mut Engine) -> Result<Option<Pending>> {
        ready!(may_post(engine)?);
        let (queue, arena, len) = (&mut engine.protocol.session.qp.queue, &mut engine.read_arena, size_of::<u64>());
        let context = queue.qp.pd().context();
        if !context.capabilities().has(Features::ATOMICS) {
            return Err(error!(Unsupported, "{} does not support atomics (see Features::ATOMICS)", context.name()));
        }
        let is_trusted = context.capabilities().has(Features::TRUE_READ_STATUS);
        let start = ready!(arena.take(queue, len, HELD));
        if !is_trusted {
            arena.region().write_at(start, self.canary.insert(RandomState::new().hash_one(start).to_ne_bytes()))?;
        }
        let atomic = match self.expected {
            Some(expected) => Request::compare_swap(arena.span(start, len)?, self.at, expected, self.operand),
            None => Request::fetch_add(arena.span(start, len)?, self.at, self.operand),
        };
        queue.post(atomic, true).inspect_err(|_| arena.release(start, 0))?;
        Ok(Some(Pending { start, len, until: queue.posted() }))
    }
}

impl Operation for Atomic {
    type Output = u64;
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "apply an atomic at";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<u64>> {
        if self.request.is_none() {
            self.request = self.post(engine)?;
        }
        let (request, mut old) = (ready!(self.request), [0; 8]);
        ready!(outcome(engine, request.until)?);
        engine.read_arena.region().read_at(request.start, &mut old)?;
        self.cancel(engine);
        if self.canary == Some(old) {
            return Err(error!(
                RequestFailed,
                "{} ended an atomic without its result, as it can when packets are lost or repeated: the atomic may \
                 have been applied, and the connection still works",
                engine.context().name()
            ));
        }
        Ok(Some(u64::from_ne_bytes(old)))
    }

    fn cancel(&mut self, engine: &mut Engine) {
        if let Some(request) = self.request.take() {
            engine.read_arena.release(request.start, request.until);
            engine.protocol.session.changed = true;
        }
    }
}
