//! The checks in which every work request succeeds.

use std::thread;

use anyhow::{Context as _, Result, anyhow, ensure};
use rdma_verbs::completion::Op;
use rdma_verbs::device::{Features, Timestamp};
use rdma_verbs::request::{Reliable, Request, Unreliable};

use super::loopback::Trial;
use super::message::{FAR, Form, MOST_SEGMENTS, Message, NEAR, compare};
use super::pair::{Pair, Shape, Wait, next};
use super::posting::Service;
use super::verdict::Verdict;
use crate::pattern;

/// Around the limits of a completion entry, a block, a BlueFlame copy and a packet.
const LENGTHS: [usize; 20] = [0, 1, 7, 8, 9, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 4095, 4096, 4097];

/// `op` at each length, from a span and from a `Buf`.
fn sweep(trial: &Trial, op: Op) -> Vec<Message> {
    let into_buf = trial.can().has(Features::READ_INTO_BUF);
    let all = LENGTHS.into_iter().flat_map(|len| [Form::Span, Form::Buf].map(|form| Message::new(op, len, form)));
    // siw can answer an empty READ wrongly.
    all.filter(|it| op != Op::Read || it.len > 0 && (into_buf || it.form != Form::Buf)).collect()
}

fn repeat<T: Service>(mut pair: Pair<T>, messages: &[Message]) -> Result<Verdict> {
    pair.trial.repeat(|| pair.run(messages)).map(|()| Verdict::Ok)
}

fn usual(trial: &Trial) -> Result<Pair<'_>> {
    Pair::new(trial, Shape::USUAL)
}

pub fn send(trial: &Trial) -> Result<Verdict> {
    repeat(usual(trial)?, &sweep(trial, Op::Send))
}

pub fn write(trial: &Trial) -> Result<Verdict> {
    repeat(usual(trial)?, &sweep(trial, Op::Write))
}

pub fn read(trial: &Trial) -> Result<Verdict> {
    repeat(usual(trial)?, &sweep(trial, Op::Read))
}

pub fn atomics(trial: &Trial) -> Result<Verdict> {
    if !trial.can().has(Features::ATOMICS) {
        return Ok(Verdict::Unsupported);
    }
    let both = |form| [Op::FetchAdd, Op::CompareSwap].map(|op| Message::new(op, 8, form));
    repeat(usual(trial)?, &[both(Form::Span), both(Form::Buf)].concat().repeat(10))
}

pub fn immediates(trial: &Trial) -> Result<Verdict> {
    if !trial.can().has(Features::IMMEDIATES) {
        return Ok(Verdict::Unsupported);
    }
    let plain = sweep(trial, Op::Send).into_iter().chain(sweep(trial, Op::Write));
    repeat(usual(trial)?, &plain.map(|it| Message { immediate: true, ..it }).collect::<Vec<_>>())
}

pub fn inline(trial: &Trial) -> Result<Verdict> {
    let pair: Pair = Pair::new(trial, Shape { wide_inline: true, ..Shape::USUAL })?;
    let most = pair.ends[NEAR].qp.max_inline().min(pair.shape.len);
    let both = |len| [Op::Send, Op::Write].map(|op| Message::new(op, len, Form::Inline));
    repeat(pair, &(0..=most).flat_map(both).collect::<Vec<_>>())
}

fn with_segments(trial: &Trial) -> Shape {
    Shape { segments: trial.can().max_sge.min(MOST_SEGMENTS), ..Shape::USUAL }
}

pub fn segments(trial: &Trial) -> Result<Verdict> {
    let (shape, mut messages) = (with_segments(trial), Vec::new());
    for (count, len) in (1..=shape.segments).flat_map(|count| [5, 32, 100, 4097].map(|len| (count, len))) {
        let ops = [Op::Send, Op::Write, Op::Read].into_iter();
        let ops = ops.filter(|&op| op != Op::Read || count <= trial.can().max_sge_rd);
        messages.extend(ops.map(|op| Message::new(op, len, Form::Spans(count))));
    }
    repeat::<Reliable>(Pair::new(trial, shape)?, &messages)
}

pub fn large(trial: &Trial) -> Result<Verdict> {
    let shape = Shape { slots: 2, len: (256 << 10) + 1, ..Shape::USUAL };
    let messages = [Op::Send, Op::Write, Op::Read].map(|op| Message::new(op, shape.len, Form::Span));
    repeat::<Reliable>(Pair::new(trial, shape)?, &messages)
}

/// `count` messages of every kind that the pair can carry. They are the same on each run.
pub fn random<T: Service>(pair: &Pair<T>, fetches: bool, count: u64) -> Vec<Message> {
    let (can, shape) = (pair.trial.can(), pair.shape);
    let most_inline = pair.ends[NEAR].qp.max_inline().min(shape.len);
    let message = |serial: u64| {
        let [op, form, segments, size, flags, low, high, _] = pattern::mix(serial ^ 1 << 63).to_le_bytes();
        let op = match op % 8 {
            0 if fetches => Op::Read,
            1 if fetches && can.has(Features::ATOMICS) => [Op::FetchAdd, Op::CompareSwap][usize::from(op / 8 % 2)],
            2..5 => Op::Write,
            _ => Op::Send,
        };
        let any = usize::from(u16::from_le_bytes([low, high]));
        let len = any % (1 + if size < 224 { shape.len.min(100) } else { shape.len });
        let spans = |most: u32| Form::Spans(1 + u32::from(segments) % most.min(shape.segments));
        let (len, form) = match (op, form % 4) {
            (Op::Send | Op::Write, 0) => (any % (most_inline + 1), Form::Inline),
            (Op::Send | Op::Write, 1) => (len, spans(can.max_sge)),
            (Op::Send | Op::Write, 2) => (len, Form::Buf),
            (Op::Send | Op::Write, _) => (len, Form::Span),
            (Op::Read, 0) => (len.max(1), spans(can.max_sge_rd)),
            (Op::Read, 1) if can.has(Features::READ_INTO_BUF) => (len.max(1), Form::Buf),
            (Op::Read, _) => (len.max(1), Form::Span),
            (_, form) => (8, if form < 2 { Form::Span } else { Form::Buf }),
        };
        let plain = Message::new(op, len, form);
        let immediate = flags & 3 == 0 && can.has(Features::IMMEDIATES);
        if plain.fetches() { plain } else { Message { immediate, signalled: flags & 4 == 0, ..plain } }
    };
    (pair.serial..pair.serial + count).map(message).collect()
}

/// Random messages, on a queue pair whose entries take one or two blocks and on one whose entries take many.
fn mix<T: Service>(trial: &Trial, fetches: bool, batched: &[bool]) -> Result<Verdict> {
    let wide = Shape { wide_inline: true, ..with_segments(trial) };
    let mut pairs: [Pair<T>; 2] = [Pair::new(trial, Shape::USUAL)?, Pair::new(trial, wide)?];
    trial.repeat(|| {
        for pair in &mut pairs {
            for &batched in batched {
                pair.batched = batched;
                pair.run(&random(pair, fetches, 120))?;
            }
        }
        Ok(())
    })?;
    Ok(Verdict::Ok)
}

pub fn rings(trial: &Trial) -> Result<Verdict> {
    mix::<Reliable>(trial, true, &[false])
}

pub fn batches(trial: &Trial) -> Result<Verdict> {
    mix::<Reliable>(trial, true, &[true])
}

pub fn unreliable(trial: &Trial) -> Result<Verdict> {
    if !trial.can().has(Features::UNRELIABLE) {
        return Ok(Verdict::Unsupported);
    }
    mix::<Unreliable>(trial, false, &[false, true])
}

/// A fenced SEND forwards the bytes that the READ before it is still fetching.
pub fn fence(trial: &Trial) -> Result<Verdict> {
    let mut pair = usual(trial)?;
    let ([near, far], len) = (&mut pair.ends, pair.shape.len);
    let (mut bytes, mut serial) = (vec![0; len], 0);
    trial.repeat(|| {
        serial += 1;
        pattern::fill(&mut bytes, serial);
        far.region.write_at(0, &bytes)?;
        let buf = far.take_buf(&[])?;
        far.qp.recv(buf, 0)?;
        let span = near.region.span(..len)?;
        near.qp.batch(|batch| {
            batch.push(Request::read(span, far.region.remote()))?;
            batch.push(Request::send(span).fence())
        })?;
        for _ in 0..2 {
            next(trial, &mut near.cq, Wait::Poll)?.status()?;
        }
        let done = next(trial, &mut far.cq, Wait::Poll)?;
        done.status()?;
        let buf = done.into_bufs().next().context("a receive has no buffer")?;
        compare("the fenced SEND", &buf, &bytes)?;
        far.bufs.push(buf);
        trial.advance(2);
        Ok(())
    })?;
    Ok(Verdict::Ok)
}

/// Takes the counters of a send queue and a receive queue past 65,536.
pub fn counters(trial: &Trial) -> Result<Verdict> {
    let mut pair: Pair = Pair::new(trial, Shape { len: 64, ..Shape::USUAL })?;
    let sends = random(&pair, false, 15).into_iter().map(|it| Message { op: Op::Send, ..it });
    let messages: Vec<_> = sends.collect();
    while pair.serial < (1 << 16) + 1000 {
        pair.batched = !pair.batched;
        pair.round(&messages)?;
        if !trial.has_time() {
            return Ok(Verdict::Unfinished);
        }
    }
    Ok(Verdict::Ok)
}

pub fn sleeping(trial: &Trial) -> Result<Verdict> {
    let mut pair: Pair = Pair::new(trial, Shape { has_channel: true, ..Shape::USUAL })?;
    pair.wait = Wait::Solicited;
    pair.round(&[Message { solicited: true, ..Message::new(Op::Send, 8, Form::Span) }])?;
    trial.repeat(|| {
        // More than four events each, since the card numbers them in two bits.
        for wait in [[Wait::Armed; 6], [Wait::Sleep; 6]].concat() {
            pair.wait = wait;
            pair.round(&random(&pair, true, 1 + pair.serial % 3))?;
        }
        Ok(())
    })?;
    Ok(Verdict::Ok)
}

pub fn timestamps(trial: &Trial) -> Result<Verdict> {
    if !trial.can().has(Features::TIMESTAMPS) {
        return Ok(Verdict::Unsupported);
    }
    let [near, far] = trial.route.0.map(|direct| {
        let cq = trial.cq(32, direct).no_channel().build_extended::<Timestamp>()?;
        anyhow::Ok((trial.loopback.pd.qp().port(trial.loopback.port).build(&cq, &cq)?, cq, 0))
    });
    let mut ends = [near?, far?];
    let _ids = trial.connect(&ends[NEAR].0, &ends[FAR].0)?;
    trial.repeat(|| {
        for _ in 0..40 {
            ends[FAR].0.recv((), 0)?;
            ends[NEAR].0.send((), 0)?;
            for (_, cq, latest) in &mut ends {
                let done = next(trial, cq, Wait::Poll)?;
                done.status()?;
                let ticks = done.fields().context("a completion has no timestamp")?.ticks();
                ensure!(ticks > *latest, "the timestamp {ticks} came after {latest}");
                *latest = ticks;
            }
            trial.advance(1);
        }
        Ok(())
    })?;
    Ok(Verdict::Ok)
}

/// Four threads post at once, each on queue pairs of its own, and from both ends.
pub fn threads(trial: &Trial) -> Result<Verdict> {
    // With this the provider aborts the process when two threads meet.
    if trial.loopback.has_direct && std::env::var_os("MLX5_SINGLE_THREADED").is_some_and(|value| value == "1") {
        return Ok(Verdict::Unsupported);
    }
    // On the direct path 32 queue pairs get a doorbell register each, and all later ones share one. Of 64 pairs, those
    // of at least two threads come later, even if only one end of each is direct.
    let each = if trial.loopback.has_direct { 16 } else { 5 };
    let shape = Shape { len: 100, slots: 4, ..Shape::USUAL };
    let mut pairs = (0..4 * each).map(|_| Pair::new(trial, shape)).collect::<Result<Vec<Pair>>>()?;
    // Bytes that reach the wrong queue pair must not look right there.
    (0..).zip(&mut pairs).for_each(|(index, pair)| pair.serial = index * 1_000_000_000);
    let work = |pairs: &mut [Pair]| {
        trial.repeat(|| {
            for _ in 0..2 {
                for pair in &mut *pairs {
                    pair.round(&random(pair, true, 3))?;
                    pair.turn();
                }
            }
            Ok(())
        })
    };
    thread::scope(|scope| {
        let workers: Vec<_> = pairs.chunks_mut(each).map(|pairs| scope.spawn(|| work(pairs))).collect();
        workers.into_iter().try_for_each(|worker| worker.join().map_err(|_| anyhow!("a thread panicked"))?)
    })?;
    pairs.into_iter().for_each(|_| trial.advance(0));
    Ok(Verdict::Ok)
}
