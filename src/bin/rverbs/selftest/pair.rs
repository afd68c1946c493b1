//! Two connected queue pairs, and a round of messages between them in which everything is verified.

use std::fmt::Debug;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::cm::CmId;
use rdma_verbs::completion::{Completion, Fields, Op};
use rdma_verbs::cq::Cq;
use rdma_verbs::device::Features;
use rdma_verbs::memory::{Access, Buf, Shared};
use rdma_verbs::qp::Qp;
use rdma_verbs::request::{Attached, Reliable};
use rustix::event::{PollFd, PollFlags};

use super::loopback::{Patience, Trial};
use super::message::{FAR, Form, MARGIN, Message, NEAR, Placed, compare};
use super::posting::{Data, Service, post};

/// The sizes of a pair's queues and memory.
#[derive(Clone, Copy)]
pub struct Shape {
    pub depth: u32,
    /// One more than the most messages in a round, since a round may need a SEND to close it.
    pub slots: usize,
    /// Of the longest message.
    pub len: usize,
    pub segments: u32,
    /// Asks for more inline data than the default, where the device has that.
    pub wide_inline: bool,
    pub has_channel: bool,
}

impl Shape {
    /// The rings are short, so they wrap every few rounds. With one segment, mlx5 delivers a short message inside its
    /// completion entry.
    pub const USUAL: Self =
        Self { depth: 16, slots: 16, len: 5000, segments: 1, wide_inline: false, has_channel: false };

    /// The offset of a slot in a region. The one after the last is spare.
    pub fn slot(&self, index: usize) -> usize {
        index * (self.len + MARGIN).next_multiple_of(64)
    }
}

/// How a round waits for its completions.
#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Poll,
    /// Arms after posting, so that the completions race with it.
    Sleep,
    /// Arms before posting, and requires the event.
    Armed,
    /// The same, but the far end asks for solicited messages only.
    Solicited,
}

pub struct End<T: Service> {
    pub qp: Qp<T>,
    pub cq: Cq,
    pub region: Attached<Shared>,
    pub bufs: Vec<Buf>,
}

impl<T: Service> End<T> {
    fn new(trial: &Trial, shape: Shape, direct: bool) -> Result<Self> {
        // A reset needs room for its flushed requests, beside that for both work queues.
        let (pd, cq) = (&trial.loopback.pd, trial.cq(3 * shape.depth, direct));
        let cq = if shape.has_channel { cq } else { cq.no_channel() }.build()?;
        ensure!(cq.is_direct() == direct, "a completion queue is not on the path that was asked for");
        let builder = pd.qp().port(trial.loopback.port).send_depth(shape.depth).recv_depth(shape.depth);
        let builder = T::choose(builder.max_send_sge(shape.segments).max_recv_sge(shape.segments));
        // Twice what BlueFlame copies on most cards.
        let wide = shape.wide_inline.then(|| builder.clone().max_inline(512).build(&cq, &cq).ok()).flatten();
        let qp = wide.map_or_else(|| builder.build(&cq, &cq), Ok)?;
        let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, trial.can().has(Features::ATOMICS));
        let region = qp.attach(&pd.alloc_shared(shape.slot(shape.slots + 1), access)?)?;
        let bufs = pd.alloc(shape.slot(shape.slots))?.into_bufs(shape.slot(1))?;
        Ok(Self { qp, cq, region, bufs })
    }

    pub fn take_buf(&mut self, bytes: &[u8]) -> Result<Buf> {
        let mut buf = self.bufs.pop().context("a buffer has not come back")?;
        buf.set(bytes)?;
        Ok(buf)
    }

    fn post_receive(&mut self, it: &Placed) -> Result<()> {
        if it.message.uses_buf(FAR) {
            let buf = self.take_buf(&it.before(FAR))?;
            return Ok(self.qp.recv(buf, it.serial)?);
        }
        let spans = it.pieces[FAR].iter().map(|piece| self.region.span(piece.clone()));
        Ok(match (it.message.op, &spans.collect::<Result<Vec<_>, _>>()?[..]) {
            (Op::Write, _) => self.qp.recv((), it.serial),
            (_, &[span]) => self.qp.recv(span, it.serial),
            (_, spans) => self.qp.recv(spans, it.serial),
        }?)
    }
}

pub struct Pair<'a, T: Service = Reliable> {
    pub trial: &'a Trial,
    pub shape: Shape,
    pub ends: [End<T>; 2],
    pub wait: Wait,
    /// Whether a round is posted with one doorbell.
    pub batched: bool,
    /// Of the next message. It is the token too.
    pub serial: u64,
    _ids: Vec<CmId>,
}

impl<'a, T: Service> Pair<'a, T> {
    pub fn new(trial: &'a Trial, shape: Shape) -> Result<Self> {
        let [near, far] = trial.route.0.map(|direct| End::new(trial, shape, direct));
        let ends = [near?, far?];
        let _ids = trial.connect(&ends[NEAR].qp, &ends[FAR].qp)?;
        Ok(Self { trial, shape, ends, wait: Wait::Poll, batched: false, serial: 0, _ids })
    }

    /// Has the other end post from now on.
    pub fn turn(&mut self) {
        self.ends.swap(NEAR, FAR);
    }

    /// Posts `messages` in rounds of every length, from one message to a full queue.
    pub fn run(&mut self, mut messages: &[Message]) -> Result<()> {
        while !messages.is_empty() {
            let count = 1 + crate::pattern::mix(self.serial) as usize % (self.shape.slots - 1);
            let (round, rest) = messages.split_at(count.min(messages.len()));
            self.round(round)?;
            messages = rest;
        }
        Ok(())
    }

    /// Posts `messages`, and verifies their completions and the memory of both ends.
    pub fn round(&mut self, messages: &[Message]) -> Result<()> {
        // Only a receive's completion proves that the WRITEs before it have landed.
        let is_closed = messages.last().is_some_and(|last| last.op == Op::Send && last.signalled);
        let closing = (!is_closed).then(|| Message::new(Op::Send, 8, Form::Span));
        let numbered = messages.iter().copied().chain(closing).enumerate();
        let place = |(index, message)| Placed::new(message, self.serial + index as u64, self.shape.slot(index));
        let round: Vec<_> = numbered.map(place).collect();
        self.serial += round.len() as u64;

        for it in &round {
            for (side, end) in self.ends.iter().enumerate() {
                end.region.write_at(it.slot, &it.image(side, &it.before(side)))?;
            }
            if it.message.takes_receive() {
                self.ends[FAR].post_receive(it).with_context(|| format!("the receive for {it}"))?;
            }
        }
        self.arm()?;
        self.post(&round)?;
        self.reap_requests(&round)?;
        self.reap_receives(&round)?;
        for (side, end) in self.ends.iter_mut().enumerate() {
            for it in &round {
                let expected = it.image(side, &it.after(side));
                let mut found = vec![0; expected.len()];
                end.region.read_at(it.slot, &mut found)?;
                compare(["the local slot", "the remote slot"][side], &found, &expected)
                    .with_context(|| it.to_string())?;
            }
            ensure!(end.bufs.len() == self.shape.slots, "a buffer has not come back");
            let surplus = end.cq.poll()?.next();
            ensure!(surplus.is_none(), "a completion came for nothing: {surplus:?}");
        }
        self.trial.advance(round.len());
        Ok(())
    }

    fn arm(&mut self) -> Result<()> {
        for (side, end) in self.ends.iter_mut().enumerate() {
            match self.wait {
                Wait::Solicited if side == FAR => end.cq.arm_solicited()?,
                Wait::Armed | Wait::Solicited => {
                    ensure!(end.cq.wait(Duration::ZERO)?.next().is_none(), "a completion came for nothing");
                }
                Wait::Poll | Wait::Sleep => {}
            }
        }
        Ok(())
    }

    fn post(&mut self, round: &[Placed]) -> Result<()> {
        let [near, far] = &mut self.ends;
        let with_buf = round.iter().filter(|it| it.message.uses_buf(NEAR));
        let mut bufs = with_buf.map(|it| near.take_buf(&it.before(NEAR))).collect::<Result<Vec<_>>>()?.into_iter();
        let mut requests = Vec::new();
        for it in round {
            let spans = it.pieces[NEAR].iter().map(|piece| near.region.span(piece.clone()));
            let spans = spans.collect::<Result<Vec<_>, _>>()?;
            let data = match it.message.form {
                Form::Buf => Data::Buf(bufs.next().context("a message has no buffer")?),
                Form::Span => Data::Span(spans[0]),
                Form::Spans(_) => Data::Spans(spans),
                Form::Inline => Data::Inline(&it.payload),
            };
            requests.push((it, data));
        }
        let (mut requests, remote) = (requests.into_iter(), far.region.remote());
        if self.batched {
            let posted = near.qp.batch(|batch| requests.try_for_each(|(it, data)| post(batch, it, data, remote)));
            return posted.with_context(|| format!("posting the batch that starts with {}", round[0]));
        }
        requests
            .try_for_each(|(it, data)| post(&mut near.qp, it, data, remote).with_context(|| format!("posting {it}")))
    }

    fn reap_requests(&mut self, round: &[Placed]) -> Result<()> {
        let (trial, end) = (self.trial, &mut self.ends[NEAR]);
        await_event(trial, &end.cq, self.wait).with_context(|| round[0].to_string())?;
        let mut pending: Vec<_> = round.iter().collect();
        while let Some(oldest) = pending.first() {
            let done = next(trial, &mut end.cq, self.wait).with_context(|| oldest.to_string())?;
            let Some(index) = pending.iter().position(|it| it.serial == done.token()) else {
                anyhow::bail!("while {oldest} was due, a completion came for nothing: {done:?}");
            };
            // A completion also ends the unsignalled requests before it. On iWARP it can overtake an earlier READ.
            let first = if trial.is_iwarp() { (index + 1).saturating_sub(done.requests() as usize) } else { 0 };
            let ended: Vec<_> = pending.drain(first..=index).collect();
            let (it, earlier) = ended.split_last().context("a completion ended no request")?;
            let check = || {
                done.status()?;
                ensure!(earlier.iter().all(|it| !it.message.signalled), "it completed before an earlier request");
                same("the operation", done.op(), it.message.op)?;
                same("the queue pair", done.qp_num(), end.qp.number())?;
                same("the number of requests", done.requests() as usize, ended.len())?;
                let owners = ended.iter().filter(|it| it.message.uses_buf(NEAR));
                same("the number of buffers", done.bufs().iter().count(), owners.count())?;
                let own = done.bufs().iter().last().filter(|_| it.message.fetches() && it.message.uses_buf(NEAR));
                own.map_or(Ok(()), |buf| compare("the buffer", buf, &it.payload))
            };
            check().with_context(|| it.to_string())?;
            end.bufs.extend(done.into_bufs());
        }
        Ok(())
    }

    fn reap_receives(&mut self, round: &[Placed]) -> Result<()> {
        let (trial, end) = (self.trial, &mut self.ends[FAR]);
        await_event(trial, &end.cq, self.wait).with_context(|| format!("the receives from {} on", round[0]))?;
        for it in round.iter().filter(|it| it.message.takes_receive()) {
            let mut check = || {
                let (done, Message { op, len, .. }) = (next(trial, &mut end.cq, self.wait)?, it.message);
                done.status()?;
                same("the token", done.token(), it.serial)?;
                same("the operation", done.op(), Op::Recv)?;
                same("the queue pair", done.qp_num(), end.qp.number())?;
                same("the length received", done.received(), if op == Op::Send { len } else { 0 })?;
                same("the length written", done.written(), (op == Op::Write).then_some(len))?;
                same("the immediate value", done.immediate(), it.immediate())?;
                done.bufs().iter().try_for_each(|buf| compare("the buffer", buf, &it.payload))?;
                end.bufs.extend(done.into_bufs());
                anyhow::Ok(())
            };
            check().with_context(|| format!("the receive for {it}"))?;
        }
        Ok(())
    }
}

pub fn same<V: PartialEq + Debug>(what: &str, found: V, expected: V) -> Result<()> {
    ensure!(found == expected, "{what} is {found:?} and should be {expected:?}");
    Ok(())
}

/// The next completion, which may be a failure.
pub fn next<F: Fields>(trial: &Trial, cq: &mut Cq<F>, wait: Wait) -> Result<Completion<F>> {
    if wait != Wait::Poll {
        let began = Instant::now();
        let done = cq.wait_one(trial.timeout)?;
        // A sleeper that nothing wakes still finds the completion when its time is up.
        ensure!(began.elapsed() < trial.timeout, "the completion raised no event in {:?}", trial.timeout);
        return Ok(done);
    }
    let mut patience = Patience::new(trial.timeout);
    loop {
        match cq.poll()?.next() {
            Some(done) => return Ok(done),
            None => patience.note(true)?,
        }
    }
}

/// Waits for the event of a queue that was armed before the post.
fn await_event(trial: &Trial, cq: &Cq, wait: Wait) -> Result<()> {
    let Some(fd) = cq.fd().filter(|_| matches!(wait, Wait::Armed | Wait::Solicited)) else { return Ok(()) };
    let (mut fds, limit) = ([PollFd::new(&fd, PollFlags::IN)], trial.timeout.try_into()?);
    let ready = rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&limit)))?;
    ensure!(ready == 1, "the armed queue raised no event in {:?}", trial.timeout);
    Ok(())
}
