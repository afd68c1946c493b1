//! One-sided operations: READ, WRITE and atomics.

use std::any::Any;
use std::hash::{BuildHasher, RandomState};
use std::ops::{Range, RangeBounds};

use super::arena::{Arena, HELD};
use super::engine::{Engine, SEGMENTS};
use super::link::{Operation, Side};
use super::{failure, ready, within};
use crate::device::Features;
use crate::error::Result;
use crate::memory::{Access, DeviceRegion, Frozen, NullRegion, RemoteSlice, Shared};
use crate::request::{Attachable, Attached, Request, Span};

/// The most bytes in one request, so that a long transfer gives signs of life and lets others in.
pub(super) const LONGEST: usize = 1 << 20;
/// A WRITE completes on iWARP when TCP has taken it. That says something of the peer only if it cannot go on for long.
const TELLING: usize = 16 << 10;

/// A range of a region of the program's, attached for one operation.
pub(super) struct Registered<R: Attachable> {
    attached: Option<Attached<R>>,
    pub range: Range<usize>,
    /// The device is done with it once this many requests have retired.
    pub until: u64,
}

fn size(region: &dyn Any) -> usize {
    (region.downcast_ref().map(Shared::len))
        .or_else(|| region.downcast_ref().map(|frozen: &Frozen| frozen.len()))
        .or_else(|| region.downcast_ref().map(DeviceRegion::len))
        .or_else(|| region.downcast_ref().map(NullRegion::len))
        .unwrap_or(0)
}

impl<R: Attachable> Registered<R> {
    pub fn new(engine: &Engine, region: &R, range: impl RangeBounds<usize>) -> Result<Self> {
        let attached = engine.queue.qp.attach(region).map_err(|_| {
            failure!(InvalidInput, "the region is not in this connection's domain: make it with connection.pd()")
        })?;
        Ok(Self { range: within(range, size(region))?, attached: Some(attached), until: 0 })
    }

    pub fn span(&self, range: Range<usize>) -> Result<Span<'_, R>> {
        self.attached.as_ref().expect("a parked region is not used again").span(range)
    }

    /// Posts a WRITE of the start of `range`, and returns its length.
    pub fn write(&mut self, engine: &mut Engine, range: Range<usize>, to: RemoteSlice) -> Result<usize> {
        let len = range.len().min(LONGEST);
        engine.queue.post(Request::write(self.span(range.start..range.start + len)?, to), len >= TELLING)?;
        self.until = engine.queue.posted();
        Ok(len)
    }

    /// Posts a WRITE of `range`, which is no longer than [`LONGEST`], and with it the inline `frame`.
    pub fn write_and_send(
        &mut self,
        engine: &mut Engine,
        range: Range<usize>,
        to: RemoteSlice,
        frame: &[u8],
    ) -> Result<()> {
        let is_telling = range.len() >= TELLING;
        engine.queue.write_and_send(self.span(range)?, to, frame, is_telling)?;
        self.until = engine.queue.posted();
        Ok(())
    }

    pub fn park(&mut self, engine: &mut Engine) {
        engine.queue.park(self.attached.take(), self.until);
    }
}

/// The first `len` bytes of `remote`.
fn fit(action: &str, len: usize, remote: RemoteSlice) -> Result<RemoteSlice> {
    let size = remote.len();
    let refuse = |_| failure!(OutOfBounds, "cannot {action} {len} bytes: the remote slice has only {size}");
    remote.slice(..len).map_err(refuse)
}

impl Engine {
    /// Whether `until` requests have succeeded. A peer that has closed still answers what was posted before.
    fn outcome(&self, until: u64) -> Result<Option<()>> {
        match &self.failure {
            _ if self.queue.has_retired(until) => Ok(Some(())),
            Some(_) => self.check().map(|()| None),
            None => Ok(None),
        }
    }

    /// Whether a request can be posted now.
    fn may_post(&self) -> Result<Option<()>> {
        self.check().map(|()| self.queue.has_room().then_some(()))
    }
}

/// Waits for WRITEs to land. iWARP reports one when it has left, so there a READ must follow.
#[derive(Default)]
struct Landing(Option<u64>);

impl Landing {
    fn step(&mut self, engine: &mut Engine, mut until: u64) -> Result<Option<()>> {
        if self.0.is_none() && engine.is_iwarp() {
            ready!(engine.may_post()?);
            engine.queue.confirm(&engine.flow.peer)?;
            until = engine.queue.posted();
        }
        engine.outcome(*self.0.get_or_insert(until))
    }
}

/// WRITEs a plain slice.
pub struct Write<'a> {
    data: &'a [u8],
    to: RemoteSlice,
    until: u64,
    landing: Landing,
}

impl<'a> Write<'a> {
    pub fn new(data: &'a [u8], to: RemoteSlice) -> Result<Self> {
        Ok(Self { data, to: fit("WRITE", data.len(), to)?, until: 0, landing: Landing::default() })
    }
}

impl Operation for Write<'_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "WRITE to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.data.is_empty() {
            ready!(engine.may_post()?);
            let (queue, staging) = (&mut engine.queue, &mut engine.outbox.staging);
            let (piece, rest) = self.data.split_at(staging.piece(queue, self.data.len()).min(LONGEST));
            if piece.len() <= queue.qp.max_inline() {
                queue.post(Request::write(piece, self.to), false)?;
            } else {
                let start = ready!(staging.take(queue, piece.len(), queue.posted() + 1));
                staging.region().write_at(start, piece)?;
                queue.post(Request::write(staging.span(start, piece.len())?, self.to), !rest.is_empty())?;
            }
            (self.data, self.to, self.until) = (rest, self.to.slice(piece.len()..)?, queue.posted());
        }
        self.landing.step(engine, self.until)
    }
}

/// WRITEs a range of a region.
pub struct WriteFrom<R: Attachable> {
    source: Registered<R>,
    to: RemoteSlice,
    landing: Landing,
}

impl<R: Attachable> WriteFrom<R> {
    pub fn new(engine: &Engine, region: &R, range: impl RangeBounds<usize>, to: RemoteSlice) -> Result<Self> {
        let source = Registered::new(engine, region, range)?;
        Ok(Self { to: fit("WRITE", source.range.len(), to)?, source, landing: Landing::default() })
    }
}

impl<R: Attachable> Operation for WriteFrom<R> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "WRITE to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.source.range.is_empty() {
            ready!(engine.may_post()?);
            let len = self.source.write(engine, self.source.range.clone(), self.to)?;
            (self.source.range.start, self.to) = (self.source.range.start + len, self.to.slice(len..)?);
        }
        self.landing.step(engine, self.source.until)
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.source.park(engine);
    }
}

/// A request whose result lands in a held block of an arena.
#[derive(Clone, Copy)]
struct Flight {
    start: usize,
    len: usize,
    until: u64,
}

/// READs into a plain slice, through an arena, two pieces at a time.
pub struct Read<'a> {
    /// What is yet to be filled, and what is yet to be asked for.
    into: &'a mut [u8],
    from: RemoteSlice,
    flights: [Option<Flight>; 2],
    /// A long READ has an arena of its own, if the limit on locked memory allows: registering one takes less time than
    /// many round trips.
    own: Option<Arena>,
    has_begun: bool,
}

impl<'a> Read<'a> {
    pub fn new(into: &'a mut [u8], from: RemoteSlice) -> Result<Self> {
        Ok(Self { from: fit("READ", into.len(), from)?, into, flights: [None; 2], own: None, has_begun: false })
    }
}

impl Operation for Read<'_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "READ from";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.into.is_empty() {
            if let Some(Flight { start, len, until }) = self.flights[0]
                && engine.outcome(until)?.is_some()
            {
                let arena = self.own.as_mut().unwrap_or(&mut engine.landing);
                let (piece, rest) = std::mem::take(&mut self.into).split_at_mut(len);
                arena.region().read_at(start, piece)?;
                arena.release(start, 0);
                (self.into, self.flights, engine.changed) = (rest, [self.flights[1], None], true);
                continue;
            }
            let free = ready!(self.flights.iter().position(Option::is_none).filter(|_| !self.from.is_empty()));
            ready!(engine.may_post()?);
            if !std::mem::replace(&mut self.has_begun, true) && self.into.len() > 16 * engine.landing.longest_piece() {
                self.own = engine.landing.resized(&engine.queue.qp, self.into.len().min(LONGEST / 2)).ok();
            }
            let (queue, arena) = (&mut engine.queue, self.own.as_mut().unwrap_or(&mut engine.landing));
            let len = arena.piece(queue, self.from.len()).min(LONGEST);
            let start = ready!(arena.take(queue, len, HELD));
            queue.read(arena.span(start, len)?, len, self.from, &engine.flow.peer)?;
            self.flights[free] = Some(Flight { start, len, until: queue.posted() });
            self.from = self.from.slice(len..)?;
        }
        Ok(Some(()))
    }

    fn abandon(&mut self, engine: &mut Engine) {
        let flights = self.flights.into_iter().flatten();
        match self.own.take() {
            Some(arena) => engine.queue.park(arena, flights.last().map_or(0, |flight| flight.until)),
            None => flights.for_each(|flight| engine.landing.release(flight.start, flight.until)),
        }
        engine.changed = true;
    }
}

/// READs consecutive remote bytes into ranges of a region, in as few requests as the device allows.
pub struct ReadInto {
    sink: Registered<Shared>,
    /// What is yet to be asked for, last first.
    ranges: Vec<Range<usize>>,
    from: RemoteSlice,
}

impl ReadInto {
    pub fn new(engine: &Engine, region: &Shared, ranges: &[Range<usize>], from: RemoteSlice) -> Result<Self> {
        // Only iWARP needs this, but a program should not work on one transport and fail on another.
        if !region.access().contains(Access::REMOTE_WRITE) {
            return Err(failure!(InvalidInput, "cannot READ into a region without Access::REMOTE_WRITE"));
        }
        let ranges = ranges.iter().map(|range| within(range.clone(), region.len()));
        let mut ranges = ranges.collect::<Result<Vec<_>>>()?;
        ranges.retain(|range| !range.is_empty());
        ranges.reverse();
        let len = ranges.iter().fold(0, |sum: usize, range| sum.saturating_add(range.len()));
        Ok(Self { sink: Registered::new(engine, region, ..)?, ranges, from: fit("READ", len, from)? })
    }
}

impl Operation for ReadInto {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "READ from";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        while !self.ranges.is_empty() {
            ready!(engine.may_post()?);
            let limits = engine.queue.qp.pd().context().capabilities();
            let segments = SEGMENTS.min(limits.max_sge_rd.min(limits.max_sge) as usize);
            let (mut spans, mut len) = ([self.sink.span(0..0)?; SEGMENTS], 0);
            for span in &mut spans[..segments] {
                let Some(range) = self.ranges.last_mut() else { break };
                let taken = range.len().min(LONGEST - len);
                *span = self.sink.span(range.start..range.start + taken)?;
                (range.start, len) = (range.start + taken, len + taken);
                self.ranges.pop_if(|range| range.start == range.end);
            }
            engine.queue.read(spans, len, self.from, &engine.flow.peer)?;
            (self.from, self.sink.until) = (self.from.slice(len..)?, engine.queue.posted());
        }
        engine.outcome(self.sink.until)
    }

    fn abandon(&mut self, engine: &mut Engine) {
        self.sink.park(engine);
    }
}

/// A fetch-and-add, or with an expected value a compare-and-swap.
pub struct Atomic {
    at: RemoteSlice,
    expected: Option<u64>,
    operand: u64,
    flight: Option<Flight>,
    /// What the result's place was filled with, on a device that can report success and leave it so.
    blank: Option<[u8; 8]>,
}

impl Atomic {
    pub fn new(at: RemoteSlice, expected: Option<u64>, operand: u64) -> Self {
        Self { at, expected, operand, flight: None, blank: None }
    }

    fn post(&mut self, engine: &mut Engine) -> Result<Option<Flight>> {
        ready!(engine.may_post()?);
        let (queue, arena, len) = (&mut engine.queue, &mut engine.landing, size_of::<u64>());
        let context = queue.qp.pd().context();
        if !context.capabilities().has(Features::ATOMICS) {
            return Err(failure!(Unsupported, "{} does not support atomics (see Features::ATOMICS)", context.name()));
        }
        let is_trusted = context.capabilities().has(Features::TRUE_READ_STATUS);
        let start = ready!(arena.take(queue, len, HELD));
        if !is_trusted {
            arena.region().write_at(start, self.blank.insert(RandomState::new().hash_one(start).to_ne_bytes()))?;
        }
        let request = match self.expected {
            Some(expected) => Request::compare_swap(arena.span(start, len)?, self.at, expected, self.operand),
            None => Request::fetch_add(arena.span(start, len)?, self.at, self.operand),
        };
        queue.post(request, true).inspect_err(|_| arena.release(start, 0))?;
        Ok(Some(Flight { start, len, until: queue.posted() }))
    }
}

impl Operation for Atomic {
    type Output = u64;
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "apply an atomic at";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<u64>> {
        if self.flight.is_none() {
            self.flight = self.post(engine)?;
        }
        let (flight, mut old) = (ready!(self.flight), [0; 8]);
        ready!(engine.outcome(flight.until)?);
        engine.landing.region().read_at(flight.start, &mut old)?;
        self.abandon(engine);
        if self.blank == Some(old) {
            return Err(failure!(
                RequestFailed,
                "{} ended an atomic without its result, as it can when packets are lost or repeated: the atomic may \
                 have been applied, and the connection still works",
                engine.queue.qp.pd().context().name()
            ));
        }
        Ok(Some(u64::from_ne_bytes(old)))
    }

    fn abandon(&mut self, engine: &mut Engine) {
        if let Some(flight) = self.flight.take() {
            engine.landing.release(flight.start, flight.until);
            engine.changed = true;
        }
    }
}
