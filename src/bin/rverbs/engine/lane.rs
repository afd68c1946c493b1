//! One queue pair of a test, and how its requests are built.

use std::ops::Range;

use anyhow::{Result, bail};
use rdma_verbs::device::Features;
use rdma_verbs::memory::{RemoteSlice, Shared};
use rdma_verbs::qp::{Batch, Qp};
use rdma_verbs::request::Destination;
use rdma_verbs::request::{
    Attached, Carries, Datagram, Gather, PostError, Reliable, Request, Scalable, Span, Transport, Unreliable, op,
};

use super::events::Purpose;
use super::memory::TestMemory;
use super::plan::{Plan, Slots};
use super::reorder::Reorder;
use crate::spec::{Op, Spec};

/// A queue pair whose transport is chosen at run time.
pub enum AnyQp {
    Rc(Qp<Reliable>),
    Uc(Qp<Unreliable>),
    Ud(Qp<Datagram>, Destination),
    Srd(Qp<Scalable>, Destination),
}

/// Evaluates an expression that is the same for every transport.
macro_rules! on_any {
    ($pair:expr, $qp:ident => $body:expr) => {
        match $pair {
            AnyQp::Rc($qp) => $body,
            AnyQp::Uc($qp) => $body,
            AnyQp::Ud($qp, _) => $body,
            AnyQp::Srd($qp, _) => $body,
        }
    };
}

/// Evaluates an expression that is the same whether a message's data is inline or in registered segments.
macro_rules! with_data {
    ($template:expr, $memory:expr, $serial:expr, $data:ident => $body:expr) => {
        if $template.spec.inline {
            let $data =
                &$memory.inline[$memory.out_slots.offset($template.index, $serial)..][..$template.spec.size as usize];
            $body
        } else {
            let $data = $template.segments(&$template.from, $memory.out_slots.index($serial));
            $body
        }
    };
}

/// Adds the options of a SEND or WRITE, whose types share no trait.
macro_rules! with_options {
    ($request:expr, $template:expr, $message:expr) => {{
        let request =
            $request.token(Purpose::Data.token($template.index, $message.count)).signalled($message.signalled);
        if $template.numbered { request.immediate($message.serial as u32) } else { request }
    }};
}

impl AnyQp {
    pub fn attach(&self, region: &Shared) -> Result<Attached<Shared>> {
        Ok(on_any!(self, qp => qp.attach(region))?)
    }
}

#[derive(Clone, Copy)]
struct Outgoing {
    /// Picks its slots and its pattern. A latency test numbers the messages of all lanes together.
    serial: u64,
    /// How many its lane has posted with it.
    count: u64,
    signalled: bool,
}

/// Everything about a lane's requests that does not change, worked out before the clock starts.
struct RequestTemplate<'a> {
    index: usize,
    spec: Spec,
    /// Messages carry their serial number as an immediate value, which also makes a WRITE use up a receive.
    numbered: bool,
    /// Each WRITE is followed by a SEND instead.
    noticed: bool,
    /// The segments of each slot of the outbox and of the inbox.
    from: Vec<Span<'a, Shared>>,
    into: Vec<Span<'a, Shared>>,
    /// Takes the bytes that mean nothing.
    spare: Span<'a, Shared>,
    remote: RemoteSlice,
}

pub struct Lane<'a> {
    pair: &'a mut AnyQp,
    template: RequestTemplate<'a>,
    pub posted: u64,
    pub completed: u64,
    /// Messages since the last signalled one.
    pub unsignalled: u32,
    /// Present if every message has a completion of its own, and those come in any order.
    reorder: Option<Reorder>,
}

impl<'a> Lane<'a> {
    /// Posts the lane's receives.
    pub fn new(
        index: usize,
        pair: &'a mut AnyQp,
        [outbox, inbox]: &'a [Attached<Shared>; 2],
        remote: RemoteSlice,
        plan: Plan,
    ) -> Result<Self> {
        let Spec { op, size, segments, verify, .. } = plan.spec;
        let cut = |region: &'a Attached<Shared>, present: bool, slots: Slots| {
            let edge = |piece: u32| (size * u64::from(piece) / u64::from(segments)) as usize;
            let starts = (0..if present { slots.count as u64 } else { 0 }).map(|slot| slots.offset(index, slot));
            let pieces =
                starts.flat_map(|start| (0..segments).map(move |piece| start + edge(piece)..start + edge(piece + 1)));
            pieces.map(|piece| region.span(piece)).collect::<Result<Vec<_>, _>>()
        };
        let announced = plan.is_credited() && verify && (op == Op::Write || !matches!(pair, AnyQp::Rc(_)));
        let numbered = announced && inbox.pd().context().capabilities().has(Features::IMMEDIATES);
        let template = RequestTemplate {
            index,
            spec: plan.spec,
            numbered,
            noticed: announced && !numbered,
            from: cut(outbox, plan.has_outbox(), plan.outbox())?,
            into: cut(inbox, plan.has_inbox(), plan.inbox())?,
            spare: inbox.span(inbox.len() - 8..)?,
            remote,
        };
        let reorder =
            inbox.pd().context().capabilities().has(Features::SCALABLE).then(|| Reorder::new(plan.spec.depth));
        let mut lane = Self { pair, template, posted: 0, completed: 0, unsignalled: 0, reorder };
        (0..plan.receives()).try_for_each(|number| lane.receive(plan.inbox().index(number.into())))?;
        Ok(lane)
    }

    /// How many of the lane's messages have completed without a gap, after the completion of a request with this token.
    #[inline]
    pub fn count_after(&mut self, purpose: Purpose, messages: u64) -> u64 {
        match &mut self.reorder {
            None => messages,
            Some(reorder) if purpose == Purpose::Data => reorder.finish(messages - 1),
            Some(_) => self.completed,
        }
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        (self.posted - self.completed) as u32
    }

    /// Whether a signalled message is in flight.
    #[inline]
    pub fn awaits_completion(&self) -> bool {
        self.in_flight() > self.unsignalled
    }

    /// Posts a receive for this slot of the inbox.
    #[inline]
    pub fn receive(&mut self, slot: usize) -> Result<()> {
        let template = &self.template;
        let into = if template.spec.op == Op::Send && !template.into.is_empty() {
            template.segments(&template.into, slot)
        } else {
            std::slice::from_ref(&template.spare)
        };
        Ok(on_any!(self.pair, qp => qp.recv(into, Purpose::Data.token(template.index, slot as u64)))?)
    }

    /// Makes a message of one segment ready for RC, and posts it if `cue` then gives something. Without verifying there
    /// is one slot.
    #[inline(always)]
    pub fn post_plain<T>(&mut self, op: Op, memory: &TestMemory, cue: impl FnOnce() -> Option<T>) -> Result<Option<T>> {
        let Self { pair: AnyQp::Rc(qp), template, .. } = self else {
            bail!("a plain test needs a reliable connection")
        };
        let signalled = template.signals(self.unsignalled + 1, true, false);
        let (token, remote) = (Purpose::Data.token(template.index, self.posted + 1), template.remote);
        let cued = if op == Op::Read {
            post_on_cue(qp, Request::read(template.into[0], remote).token(token), cue)
        } else if template.spec.inline {
            deliver_on_cue(qp, op, &memory.inline[..template.spec.size as usize], remote, token, signalled, cue)
        } else {
            deliver_on_cue(qp, op, template.from[0], remote, token, signalled, cue)
        }?;
        if cued.is_some() {
            (self.posted, self.unsignalled) = (self.posted + 1, (self.unsignalled + 1) * u32::from(!signalled));
        }
        Ok(cued)
    }

    /// Posts the messages with these serial numbers, with one doorbell. `ends` signals the last whatever the interval.
    #[inline]
    pub fn post(&mut self, serials: Range<u64>, ends: bool, memory: &TestMemory) -> Result<()> {
        let Self { pair, template, posted, unsignalled, .. } = self;
        let (end, op) = (serials.end, template.spec.op);
        let messages = serials.map(|serial| {
            *posted += 1;
            *unsignalled += 1;
            let signalled = template.signals(*unsignalled, serial + 1 == end, ends);
            *unsignalled *= u32::from(!signalled);
            Outgoing { serial, count: *posted, signalled }
        });
        match pair {
            AnyQp::Rc(qp) if op.fetches() => qp.batch(|batch| template.fetch(batch, messages, memory)),
            AnyQp::Rc(qp) => qp.batch(|batch| template.deliver(batch, messages, memory)),
            AnyQp::Uc(qp) => qp.batch(|batch| template.deliver(batch, messages, memory)),
            AnyQp::Ud(qp, to) => qp.batch(|batch| template.send_to(batch, to, messages, memory)),
            AnyQp::Srd(qp, to) if op == Op::Send => qp.batch(|batch| template.send_to(batch, to, messages, memory)),
            AnyQp::Srd(qp, to) => qp.batch(|batch| template.reach(batch, to, messages, memory)),
        }?;
        Ok(())
    }

    /// The first of these messages that `post` would signal.
    #[inline]
    pub fn first_signalled(&self, mut serials: Range<u64>, ends: bool) -> Option<u64> {
        let (start, end) = (serials.start, serials.end);
        serials.find(|serial| {
            self.template.signals(self.unsignalled + 1 + (serial - start) as u32, serial + 1 == end, ends)
        })
    }

    pub fn send_credit(&mut self) -> Result<()> {
        let token = Purpose::Credit.token(self.template.index, self.posted);
        match self.pair {
            AnyQp::Rc(qp) => qp.send((), token),
            AnyQp::Uc(qp) => qp.send((), token),
            AnyQp::Ud(qp, to) => qp.send_to((), to, token),
            AnyQp::Srd(qp, to) => qp.send_to((), to, token),
        }?;
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        let AnyQp::Rc(qp) = self.pair else { bail!("only a reliable connection can be flushed") };
        Ok(qp.read(
            self.template.spare,
            self.template.remote,
            Purpose::Flush.token(self.template.index, self.posted),
        )?)
    }
}

#[inline(always)]
fn post_on_cue<O, T>(
    qp: &mut Qp,
    request: Request<O, impl Gather>,
    cue: impl FnOnce() -> Option<T>,
) -> Result<Option<T>, PostError>
where
    Reliable: Carries<O>,
{
    let Some(cued) = cue() else { return Ok(None) };
    qp.post(request)?;
    Ok(Some(cued))
}

#[inline(always)]
fn deliver_on_cue<T>(
    qp: &mut Qp,
    op: Op,
    data: impl Gather,
    to: RemoteSlice,
    token: u64,
    signalled: bool,
    cue: impl FnOnce() -> Option<T>,
) -> Result<Option<T>, PostError> {
    if op == Op::Send {
        post_on_cue(qp, Request::send(data).token(token).signalled(signalled), cue)
    } else {
        post_on_cue(qp, Request::write(data, to).token(token).signalled(signalled), cue)
    }
}

impl<'a> RequestTemplate<'a> {
    /// Whether to signal the message that would make `unsignalled` in a row. Those hold their places in the queue until
    /// a signalled one completes, so they must leave room for the next batch.
    #[inline]
    fn signals(&self, unsignalled: u32, ends_batch: bool, ends_run: bool) -> bool {
        let Spec { signal, batch, depth, .. } = self.spec;
        unsignalled >= signal || ends_batch && (ends_run || unsignalled + batch > depth)
    }

    #[inline]
    fn segments<'s>(&self, all: &'s [Span<'a, Shared>], slot: usize) -> &'s [Span<'a, Shared>] {
        let count = self.spec.segments as usize;
        &all[slot * count..][..count]
    }

    #[inline]
    fn deliver<'d, T: Transport + Carries<op::Send> + Carries<op::Write>>(
        &'d self,
        batch: &mut Batch<'_, 'd, T>,
        messages: impl Iterator<Item = Outgoing>,
        memory: &'d TestMemory,
    ) -> Result<(), PostError> {
        for message in messages {
            with_data!(self, memory, message.serial, data => self.deliver_one(batch, data, message, memory))?;
            if self.noticed {
                let token = Purpose::Notice.token(self.index, message.count);
                batch.push(Request::send(self.spare).token(token).signalled(false))?;
            }
        }
        Ok(())
    }

    #[inline]
    fn deliver_one<'d, T: Transport + Carries<op::Send> + Carries<op::Write>>(
        &self,
        batch: &mut Batch<'_, 'd, T>,
        data: impl Gather + 'd,
        message: Outgoing,
        memory: &TestMemory,
    ) -> Result<(), PostError> {
        if self.spec.op == Op::Send {
            return batch.push(with_options!(Request::send(data), self, message));
        }
        let to = self.remote.slice(memory.in_slots.offset(self.index, message.serial)..)?;
        batch.push(with_options!(Request::write(data, to), self, message))
    }

    #[inline]
    fn send_to<'d, T: Carries<op::SendTo<'d>>>(
        &'d self,
        batch: &mut Batch<'_, 'd, T>,
        to: &'d Destination,
        messages: impl Iterator<Item = Outgoing>,
        memory: &'d TestMemory,
    ) -> Result<(), PostError> {
        for message in messages {
            with_data!(self, memory, message.serial, data => {
                batch.push(with_options!(Request::send_to(data, to), self, message))?;
            });
        }
        Ok(())
    }

    /// READs or WRITEs on SRD.
    #[inline]
    fn reach<'d>(
        &'d self,
        batch: &mut Batch<'_, 'd, Scalable>,
        peer: &'d Destination,
        messages: impl Iterator<Item = Outgoing>,
        memory: &TestMemory,
    ) -> Result<(), PostError> {
        let (sources, sinks) = (memory.out_slots, memory.in_slots);
        for message @ Outgoing { serial, count, .. } in messages {
            if self.spec.op == Op::Read {
                let from = self.remote.slice(sources.offset(self.index, serial)..)?;
                let read = Request::read(self.into[sinks.index(serial)], from);
                batch.push(read.token(Purpose::Data.token(self.index, count)).to(peer))?;
            } else {
                let to = self.remote.slice(sinks.offset(self.index, serial)..)?;
                batch.push(
                    with_options!(Request::write(self.from[sources.index(serial)], to), self, message).to(peer),
                )?;
            }
        }
        Ok(())
    }

    #[inline]
    fn fetch<'d>(
        &'d self,
        batch: &mut Batch<'_, 'd, Reliable>,
        messages: impl Iterator<Item = Outgoing>,
        memory: &TestMemory,
    ) -> Result<(), PostError> {
        for Outgoing { serial, count, .. } in messages {
            let token = Purpose::Data.token(self.index, count);
            let into = self.segments(&self.into, memory.in_slots.index(serial));
            let from = self.remote.slice(memory.out_slots.offset(self.index, serial)..)?;
            match self.spec.op {
                Op::Atomic => batch.push(Request::fetch_add(into, from, 1).token(token)),
                _ => batch.push(Request::read(into, from).token(token)),
            }?;
        }
        Ok(())
    }
}
