//! The same random work requests go through the provider and through the direct path. The entries in the rings, the
//! doorbells, the completions and the bytes that arrive must be equal.
//!
//! The provider is the oracle, so a mistake that the direct path shares with the model cannot hide. Both runs use the
//! same memory, and the model gives the second run's queue pairs the numbers of the first's.

use std::collections::BTreeMap;
use std::time::Instant;

use fastrand::Rng;
use rdma_verbs::pool::{Pool, PoolBuilder};
use rdma_verbs::{
    Access, Attached, Batch, Buf, Bufs, Carries, Completion, CompletionChannel, Connected, Cq, Gather, Op, PagePart,
    Pd, PostError, Qp, QpBuilder, Reliable, RemoteSlice, Request, Shared, Status, Unreliable, op,
};

use crate::rings::{CqRing, QpRings};
use crate::support::pair::{PATIENCE, by_hand, bytes, contents, pattern};
use crate::support::{devices, setting};

const DEPTH: u32 = 16;
const MOST_SEGMENTS: usize = 5;
const MOST_INLINE: usize = 200;
const BUF: usize = 128;
const REGION: usize = 4096;

/// The memory of both runs.
struct Stage {
    pd: Pd,
    bufs: Vec<Buf>,
    local: Shared,
    inbox: Shared,
    target: Shared,
    pool: Pool,
}

impl Stage {
    fn new(pd: Pd) -> Self {
        let shared = |access| pd.alloc_shared(REGION, access).unwrap();
        let bufs = pd.alloc(256 * BUF).unwrap().into_bufs(BUF).unwrap();
        let pool = PoolBuilder::new([&pd], BUF).alloc(DEPTH as usize).unwrap();
        Self {
            pool,
            bufs,
            local: shared(Access::empty()),
            inbox: shared(Access::empty()),
            target: shared(Access::all()),
            pd,
        }
    }

    fn restore(&mut self) {
        self.bufs.sort_by_key(|buf| buf.as_ptr());
        self.bufs.iter_mut().for_each(|buf| buf.set(&[0; BUF]).unwrap());
        [&self.local, &self.inbox, &self.target]
            .iter()
            .for_each(|region| region.write_at(0, &pattern(REGION, 9)).unwrap());
    }
}

/// Posts one request, or adds it to a batch.
trait Sink<'data, T: Connected> {
    fn take<O: 'data, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>;
}

impl<'data, T: Connected> Sink<'data, T> for Qp<T> {
    fn take<O: 'data, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        self.post(request)
    }
}

impl<'data, T: Connected> Sink<'data, T> for Batch<'_, 'data, T> {
    fn take<O: 'data, S: Gather + 'data>(&mut self, request: Request<O, S>) -> Result<(), PostError>
    where
        T: Carries<O>,
    {
        self.push(request)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
    CompareSwap,
    FetchAdd,
    // These three fail, and flush all that follows.
    WriteWithWrongKey,
    SendWithWrongInvalidate,
    SendTooLong,
}

impl Kind {
    fn needs_receive(self) -> bool {
        use Kind::*;
        matches!(self, Send | SendWithImmediate | WriteWithImmediate | SendWithWrongInvalidate | SendTooLong)
    }
}

/// What a request is made from.
struct Parts<'data> {
    random: &'data mut Rng,
    bufs: &'data mut Vec<Buf>,
    local: &'data Attached<Shared>,
    noise: &'data [u8],
    target: RemoteSlice,
}

impl<'data> Parts<'data> {
    fn len(&mut self, most: usize) -> usize {
        if self.random.u8(..8) == 0 { 0 } else { self.random.usize(1..=most) }
    }

    fn buf(&mut self, len: usize) -> Buf {
        let mut buf = self.bufs.pop().unwrap();
        buf.set(&self.noise[self.random.usize(..BUF)..][..len]).unwrap();
        buf
    }

    fn some_bufs(&mut self) -> Vec<Buf> {
        let lens: Vec<_> = (0..self.random.usize(2..=MOST_SEGMENTS)).map(|_| self.len(40)).collect();
        lens.into_iter().map(|len| self.buf(len)).collect()
    }

    /// A request's data in one of its shapes. A `plain` one is one segment.
    fn outgoing<T: Tested>(&mut self, sink: &mut impl Sink<'data, T>, kind: Kind, plain: bool, last: bool) {
        let (local, noise, len, at) = (self.local, self.noise, self.len(BUF), self.random.usize(..BUF));
        match if kind == Kind::SendTooLong { 7 } else { self.random.u8(..if plain { 2 } else { 7 }) } {
            0 => post(self.buf(len), sink, self, kind, last),
            1 => post(local.span(at..at + len).unwrap(), sink, self, kind, last),
            2 => post(self.some_bufs(), sink, self, kind, last),
            3 => post(&noise[at..][..self.len(MOST_INLINE)], sink, self, kind, last),
            4 => post([&noise[..len], &noise[at..][..self.len(MOST_INLINE - BUF)]], sink, self, kind, last),
            5 => post((self.buf(len), local.span(..at / 2).unwrap()), sink, self, kind, last),
            6 => post((), sink, self, kind, last),
            _ => post(local.span(..).unwrap(), sink, self, kind, last),
        }
    }

    fn remote(&mut self) -> RemoteSlice {
        self.target.slice(8 * self.random.usize(..256)..).unwrap()
    }
}

/// Posts a SEND or a WRITE with random options. The `last` of a step is signalled.
fn post<'data, T: Tested>(
    data: impl Gather + 'data,
    sink: &mut impl Sink<'data, T>,
    parts: &mut Parts,
    kind: Kind,
    last: bool,
) {
    let (to, word, [fence, solicited, signalled]) =
        (parts.remote(), parts.random.u32(..), [(); 3].map(|()| parts.random.bool()));
    macro_rules! with_options {
        ($request:expr) => {{
            let request = $request.token(word.into()).signalled(signalled || last);
            let request = if fence { request.fence() } else { request };
            sink.take(if solicited { request.solicited() } else { request }).unwrap()
        }};
    }
    match kind {
        Kind::SendWithImmediate => with_options!(Request::send(data).immediate(word)),
        Kind::SendWithWrongInvalidate => with_options!(Request::send(data).invalidate(0x00ab_cd01)),
        Kind::Write => with_options!(Request::write(data, to)),
        Kind::WriteWithImmediate => with_options!(Request::write(data, to).immediate(word)),
        Kind::WriteWithWrongKey => {
            with_options!(Request::write(data, RemoteSlice::new(8, REGION, 0x00ab_cd01).unwrap()))
        }
        _ => with_options!(Request::send(data)),
    }
}

trait Tested: Connected + Carries<op::Send> + Carries<op::Write> + Sized {
    const KINDS: &[Kind];
    const FAULTS: &[Kind];

    fn builder(builder: QpBuilder) -> QpBuilder<Self>;

    fn request<'data>(
        parts: &mut Parts<'data>,
        sink: &mut impl Sink<'data, Self>,
        kind: Kind,
        plain: bool,
        last: bool,
    ) {
        parts.outgoing(sink, kind, plain, last);
    }
}

impl Tested for Unreliable {
    const KINDS: &[Kind] = &[Kind::Send, Kind::SendWithImmediate, Kind::Write, Kind::WriteWithImmediate];
    const FAULTS: &[Kind] = &[];

    fn builder(builder: QpBuilder) -> QpBuilder<Self> {
        builder.unreliable()
    }
}

impl Tested for Reliable {
    const KINDS: &[Kind] = {
        use Kind::*;
        &[Send, SendWithImmediate, Write, WriteWithImmediate, Read, CompareSwap, FetchAdd]
    };
    const FAULTS: &[Kind] = &[Kind::WriteWithWrongKey, Kind::SendWithWrongInvalidate, Kind::SendTooLong];

    fn builder(builder: QpBuilder) -> QpBuilder {
        builder
    }

    fn request<'data>(
        parts: &mut Parts<'data>,
        sink: &mut impl Sink<'data, Self>,
        kind: Kind,
        plain: bool,
        last: bool,
    ) {
        let (from, len, [first, second]) = (parts.remote(), parts.len(BUF), [(); 2].map(|()| parts.random.u64(..)));
        match kind {
            Kind::Read if plain || parts.random.bool() => sink.take(Request::read(parts.buf(len), from).token(first)),
            Kind::Read => sink.take(Request::read(parts.some_bufs(), from).fence()),
            Kind::CompareSwap => sink.take(Request::compare_swap(parts.buf(8), from, first, second)),
            Kind::FetchAdd => sink.take(Request::fetch_add(parts.buf(8), from, first)),
            _ => return parts.outgoing(sink, kind, plain, last),
        }
        .unwrap();
    }
}

struct Side<T: Tested> {
    qp: Qp<T>,
    cq: Cq,
    rings: QpRings,
    cq_ring: CqRing,
    /// The doorbell records when they were last looked at.
    seen: [u32; 2],
}

/// One run, and all that it has observed.
struct Run<'a, T: Tested> {
    stage: &'a mut Stage,
    random: Rng,
    sides: [Side<T>; 2],
    channel: CompletionChannel,
    trace: Vec<String>,
    /// How often each noteworthy thing has happened.
    tally: BTreeMap<String, usize>,
}

/// Blanks what the card ignores, and the provider leaves as it was: an unused immediate, what a fetch-and-add would
/// compare with, and the padding of inline data.
fn significant(mut entry: Vec<u8>) -> Vec<u8> {
    let opcode = entry[3];
    if ![0x01, 0x09, 0x0b].contains(&opcode) {
        entry[12..16].fill(0);
    }
    if opcode == 0x12 {
        entry[40..48].fill(0);
    }
    let data = if [0x08, 0x09].contains(&opcode) { 32 } else { 16 };
    if opcode < 0x10 && entry.get(data).is_some_and(|top| top & 0x80 != 0) {
        let len = usize::from(u16::from_be_bytes([entry[data + 2], entry[data + 3]]));
        entry[data + 4 + len..].fill(0);
    }
    entry
}

impl<'a, T: Tested> Run<'a, T> {
    fn new(stage: &'a mut Stage, seed: u64, direct: bool) -> Self {
        stage.restore();
        let (context, channel) = (stage.pd.context(), stage.pd.context().create_channel().unwrap());
        let builder = T::builder(stage.pd.qp()).send_depth(DEPTH).recv_depth(DEPTH).max_inline(MOST_INLINE);
        let sides = [(); 2].map(|()| {
            let cq = context.cq(3 * DEPTH).channel(&channel);
            let cq = if direct { cq.direct() } else { cq }.build().unwrap();
            assert_eq!(cq.is_direct(), direct);
            let qp = builder.clone().max_send_sge(MOST_SEGMENTS as u32).max_recv_sge(3).build(&cq, &cq).unwrap();
            Side { rings: QpRings::of(&qp), cq_ring: CqRing::of(&cq), seen: [0; 2], qp, cq }
        });
        by_hand(&sides[0].qp, &sides[1].qp);
        drop(sides[0].rings.take_register());
        Self { stage, random: Rng::with_seed(seed), sides, channel, trace: Vec::new(), tally: BTreeMap::new() }
    }

    fn count(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    /// Notes the entries of the last post to the send queue, and what it wrote to the doorbell register.
    fn note_sends(&mut self) {
        let [_, end] = self.sides[0].rings.records();
        let (mut block, mut last) = (std::mem::replace(&mut self.sides[0].seen[1], end), Vec::new());
        if end < block {
            self.count("send counter wrapped");
        }
        while block != end {
            last = self.sides[0].rings.send_entry(block);
            let (blocks, ring) = (last.len().div_ceil(64) as u32, self.sides[0].rings.send_blocks());
            assert!(
                blocks > 0 && self.trace.len() < 1 << 20,
                "the entry at {block} is empty, or passes the record {end}"
            );
            if block % ring + blocks > ring {
                self.count("entry round the end");
            }
            self.trace.push(format!("block {block}: {:02x?}", significant(last.clone())));
            block = (block + blocks) & 0xffff;
        }
        let rung = self.sides[0].rings.take_register().into_iter().filter(|half| half.iter().any(|&byte| byte != 0));
        let [half] = &rung.collect::<Vec<_>>()[..] else { panic!("not exactly one half of the register was written") };
        let is_copy = half[8..].iter().any(|&byte| byte != 0);
        assert!(
            half.starts_with(&last[..if is_copy { last.len() } else { 8 }]),
            "{half:02x?} does not ring {last:02x?}"
        );
        self.count(if is_copy { "copied to the register" } else { "rung" });
        self.trace.push(format!("send record {end}, copied: {is_copy}"));
    }

    fn post_receive(&mut self, inbox: &Attached<Shared>) {
        let (token, bufs, Side { qp, rings, seen, .. }) =
            (self.random.u64(..), &mut self.stage.bufs, &mut self.sides[1]);
        let span = inbox.span(self.random.usize(..1024)..).unwrap();
        let span = if self.random.bool() { span } else { inbox.span(..256).unwrap() };
        match self.random.u8(..4) {
            0 => qp.recv(span, token),
            1 => qp.recv((bufs.pop().unwrap(), span), token),
            count => qp.recv(Bufs::from_iter(bufs.drain(bufs.len() - usize::from(count)..)), token),
        }
        .unwrap();
        let (index, [end, _]) = (seen[0], rings.records());
        seen[0] = end;
        self.trace.push(format!("receive {index}: {:02x?}, record {end}", rings.recv_entry(index)));
        if end < index {
            self.count("receive counter wrapped");
        }
    }

    /// Polls until this many requests have ended. Returns whether all succeeded.
    fn complete(&mut self, side: usize, mut requests: u32, noted: bool) -> bool {
        let (start, mut all) = (Instant::now(), Vec::<Completion>::new());
        while requests > 0 {
            assert!(start.elapsed() < PATIENCE, "{requests} requests never ended");
            all.extend(self.sides[side].cq.poll().unwrap().inspect(|done| requests -= done.requests()));
            std::thread::yield_now();
        }
        let succeeded = all.iter().all(|done| done.code() == Status::SUCCESS);
        for done in all.into_iter().filter(|_| noted) {
            let what = (done.op(), done.code(), done.vendor_error(), done.token(), done.requests(), done.qp_num());
            let with = (done.received(), done.written(), done.immediate(), done.invalidated_key(), done.source());
            self.trace.push(format!("{what:?} {with:?} {:02x?}", bytes(&done)));
            self.count(format!("{:?} {:?}", done.op(), done.code()));
            self.stage.bufs.extend(done.into_bufs());
        }
        succeeded
    }

    /// Posts a few requests, alone or in a batch, and waits for them.
    fn step(&mut self, may_fail: bool) {
        let random = &mut self.random;
        let (in_batch, plain, one_kind) =
            (random.bool(), random.u8(..3) == 0, random.choice(T::KINDS).copied().unwrap());
        let pick = |_| if plain { one_kind } else { random.choice(T::KINDS).copied().unwrap() };
        let mut kinds: Vec<_> = (0..Rng::with_seed(self.trace.len() as u64).usize(1..=12)).map(pick).collect();
        if let Some(&fault) = self.random.choice(T::FAULTS).filter(|_| may_fail && self.random.u8(..12) == 0) {
            let at = self.random.usize(..kinds.len());
            kinds[at] = fault;
        }
        let local = self.sides[0].qp.attach(&self.stage.local).unwrap();
        let (inbox, noise) = (self.sides[1].qp.attach(&self.stage.inbox).unwrap(), pattern(512, self.random.u8(..)));
        let receives = kinds.iter().filter(|kind| kind.needs_receive()).count() as u32;
        (0..receives).for_each(|_| self.post_receive(&inbox));

        let sleeps = self.random.u8(..8) == 0;
        if sleeps {
            self.sides[0].cq.arm().unwrap();
            self.trace.push(format!("armed with {:#x}", self.sides[0].cq_ring.records()[1]));
        }
        let total = kinds.len();
        let requests: Vec<_> = kinds.into_iter().enumerate().map(|(at, kind)| (kind, at + 1 == total)).collect();
        for some in requests.chunks(if in_batch { total } else { 1 }) {
            let (random, bufs, target) = (&mut self.random, &mut self.stage.bufs, self.stage.target.remote());
            let (mut parts, qp) = (Parts { random, bufs, local: &local, noise: &noise, target }, &mut self.sides[0].qp);
            if in_batch {
                qp.batch(|batch| {
                    some.iter().for_each(|&(kind, last)| T::request(&mut parts, batch, kind, plain, last));
                    Ok(())
                })
                .unwrap();
            } else {
                T::request(&mut parts, qp, some[0].0, plain, some[0].1);
            }
            self.note_sends();
        }
        if sleeps {
            assert_eq!(self.channel.wait(PATIENCE).unwrap(), Some(self.sides[0].cq.id()));
        }

        let succeeded = self.complete(0, total as u32, true);
        if !succeeded {
            self.sides[1].qp.fail();
        }
        self.complete(1, receives, true);
        let taken = self.sides.each_ref().map(|side| side.cq_ring.records()[0]);
        let memory = [&self.stage.inbox, &self.stage.target].map(|region| crc(&contents(region)));
        self.trace.push(format!("taken {taken:?}, memory {memory:x?}"));
        if !succeeded {
            self.reconnect();
        }
    }

    fn reconnect(&mut self) {
        for side in &mut self.sides {
            side.qp.reset().unwrap();
            assert!(side.cq.poll().unwrap().is_empty());
            side.seen = [0; 2];
        }
        while self.channel.wait(std::time::Duration::ZERO).unwrap().is_some() {}
        by_hand(&self.sides[0].qp, &self.sides[1].qp);
    }

    /// Sends empty messages until both counters are about to wrap.
    fn skip_ahead(&mut self) {
        while self.sides[0].rings.records()[1] < 0xffff - 100 {
            (0..DEPTH).for_each(|_| self.sides[1].qp.recv((), 0).unwrap());
            let mut requests = (1..=DEPTH).map(|n| Request::send(()).signalled(n == DEPTH));
            self.sides[0].qp.batch(|batch| requests.try_for_each(|request| batch.push(request))).unwrap();
            assert!(self.complete(0, DEPTH, false) && self.complete(1, DEPTH, false));
        }
        self.sides.iter_mut().for_each(|side| side.seen = side.rings.records());
        drop(self.sides[0].rings.take_register());
    }
}

impl Run<'_, Reliable> {
    /// Posts a list of READs or WRITEs of pages, and waits for it.
    fn step_with_pages(&mut self) {
        let mut pages = self.stage.pool.take_at(0..DEPTH as usize).unwrap();
        pages.iter_mut().for_each(|page| page.fill(self.random.u8(..)));
        let (pages, target, random) = (pages.into_flight(), self.stage.target.remote(), &mut self.random);
        let (count, reads, qp) = (random.usize(1..=DEPTH as usize), random.bool(), &mut self.sides[0].qp);
        let part = |n| PagePart {
            local: n * BUF,
            remote: random.usize(..REGION - BUF),
            run: 0,
            len: random.u32(1..=BUF as u32),
        };
        let (parts, attached) = (Vec::from_iter((0..count).map(part)), qp.attach_pages(&pages).unwrap());
        if reads { qp.read_pages(&attached, &parts, target, 1) } else { qp.write_pages(&attached, &parts, target, 2) }
            .unwrap();
        self.note_sends();
        assert!(self.complete(0, count as u32, true));
        drop(attached);
        let pages = Vec::from_iter(pages.into_pages::<Buf>().unwrap().iter().map(|page| crc(page)));
        self.trace.push(format!("pages {pages:x?}, target {:x}", crc(&contents(&self.stage.target))));
    }
}

fn crc(bytes: &[u8]) -> u32 {
    const CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    CRC.checksum(bytes)
}

/// Runs `script` on both paths, and checks that it has met all of `expected`.
fn compare<T: Tested>(device: usize, expected: &[&str], script: impl Fn(&mut Run<T>)) {
    let seed = setting("RDMA_VERBS_SEED").unwrap_or(1);
    let mut stage = Stage::new(devices()[device].open().alloc_pd().unwrap());
    let [(oracle, tally), (direct, _)] = [false, true].map(|direct| {
        let mut run = Run::new(&mut stage, seed, direct);
        script(&mut run);
        (run.trace, run.tally)
    });
    for (line, (provider, ours)) in oracle.iter().zip(&direct).enumerate() {
        assert!(
            provider == ours,
            "with seed {seed}, observation {line} differs\nprovider: {provider}\ndirect:   {ours}"
        );
    }
    assert_eq!(oracle.len(), direct.len());
    println!("{} observations: {tally:?}", oracle.len());
    for what in expected {
        assert!(tally.contains_key(*what), "the script never got to {what:?}, but only to {tally:?}");
    }
}

#[test]
fn reliable_requests_and_their_failures_are_the_providers() {
    let done =
        [Op::Send, Op::Recv, Op::Write, Op::Read, Op::CompareSwap, Op::FetchAdd].map(|op| format!("{op:?} SUCCESS"));
    let failed = ["Write REMOTE_ACCESS", "Recv LOCAL_LENGTH", "Send FLUSHED", "Recv FLUSHED", "Read FLUSHED"];
    let expected: Vec<_> =
        done.iter().map(String::as_str).chain(failed).chain(["copied to the register", "rung"]).collect();
    compare::<Reliable>(0, &expected, |run| (0..500).for_each(|_| run.step(true)));
}

#[test]
fn lists_of_pages_are_the_providers() {
    compare::<Reliable>(0, &["Read SUCCESS", "Write SUCCESS", "copied to the register", "rung"], |run| {
        for _ in 0..200 {
            run.step_with_pages();
            run.step(true);
        }
    });
}

#[test]
fn unreliable_requests_are_the_providers() {
    let expected = ["Send SUCCESS", "Write SUCCESS", "Recv SUCCESS", "entry round the end"];
    compare::<Unreliable>(1, &expected, |run| (0..800).for_each(|_| run.step(false)));
}

#[test]
fn the_counters_wrap_as_the_providers_do() {
    compare::<Reliable>(1, &["send counter wrapped", "receive counter wrapped", "entry round the end"], |run| {
        run.skip_ahead();
        (0..800).for_each(|_| run.step(false));
    });
}
