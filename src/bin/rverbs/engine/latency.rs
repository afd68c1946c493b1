//! One message at a time: a ping-pong for SEND and WRITE, and post to completion for READ and atomics.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rdma_verbs::device::Timestamp;

use super::active::ActiveTest;
use super::events::EventKind;
use super::monitor::RunMonitor;
use super::plan::Role;
use super::stopwatch::{Reading, Stopwatch};
use crate::spec::{Op, Spec, Transport};
use crate::tally::Times;

/// A device may place a WRITE's bytes in any order, so after the last byte the others get this long.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// How often in a row an end looks for a WRITE's last byte, in a loop that does nothing else.
const LOOKS: u32 = 256;
/// The same for a server that has its answer ready.
const READY_LOOKS: u32 = 1 << 16;

/// How a wait for the peer's message ended.
enum Arrival {
    Came(Option<Timestamp>),
    PeerIsDone,
}

/// What is known of a test when its loop is compiled. All of a round is in the figure, so the usual tests each get a
/// loop with nothing else in it.
trait Specialization {
    /// The operation of a test on RC that polls, has one segment and does not verify.
    const PLAIN: Option<Op>;

    #[inline(always)]
    fn spec(spec: Spec) -> Spec {
        Self::PLAIN.map_or(spec, |op| Spec {
            op,
            transport: Transport::Rc,
            segments: 1,
            verify: false,
            sleep: false,
            ..spec
        })
    }
}

macro_rules! specializations {
    ($($name:ident = $plain:expr;)*) => {$(
        struct $name;

        impl Specialization for $name {
            const PLAIN: Option<Op> = $plain;
        }
    )*};
}

specializations! {
    Sends = Some(Op::Send);
    Writes = Some(Op::Write);
    Reads = Some(Op::Read);
    Other = None;
}

/// One end of a latency test. The rounds go round the lanes.
pub struct LatencyTest<'a> {
    test: ActiveTest<'a>,
    round: u64,
    turn: usize,
    /// Messages that a poll has found and no round has taken yet, and the last one's timestamp.
    unclaimed: u32,
    stamp: Option<Timestamp>,
}

impl<'a> LatencyTest<'a> {
    pub fn new(test: ActiveTest<'a>) -> Self {
        Self { test, round: 0, turn: 0, unclaimed: 0, stamp: None }
    }

    /// Returns the time that the client took.
    pub fn run(&mut self, monitor: &mut RunMonitor, times: &mut Times) -> Result<Duration> {
        let Spec { op, transport, segments, verify, sleep, .. } = self.test.plan.spec;
        match (op, transport == Transport::Rc && segments == 1 && !verify && !sleep) {
            (Op::Send, true) => self.play::<Sends>(monitor, times),
            (Op::Write, true) => self.play::<Writes>(monitor, times),
            (Op::Read, true) => self.play::<Reads>(monitor, times),
            _ => self.play::<Other>(monitor, times),
        }
    }

    fn play<K: Specialization>(&mut self, monitor: &mut RunMonitor, times: &mut Times) -> Result<Duration> {
        match self.test.plan.role {
            Role::Client => return self.ask::<K>(monitor, times),
            Role::Server if self.test.plan.posts => self.answer::<K>(monitor)?,
            Role::Server => monitor.stand_by(self.test.plan.spec.remote_spin)?,
        }
        Ok(Duration::ZERO)
    }

    #[inline(never)]
    fn ask<K: Specialization>(&mut self, monitor: &mut RunMonitor, times: &mut Times) -> Result<Duration> {
        let (halves, count) = (self.test.plan.spec.is_ping_pong(), monitor.count());
        let (stopwatch, mut previous) = (Stopwatch::start(), None);
        loop {
            self.make_room(monitor)?;
            self.compose::<K>()?;
            let began = self.post::<K, _>(Reading::now)?;
            let arrival = self.await_message::<K>(monitor)?;
            let ended = Reading::now();

            let Arrival::Came(stamp) = arrival else { bail!("the server ended the run") };
            // Two completions' stamps span a round, unless something came between the rounds.
            let time = stamp.zip(previous).map_or(ended.since(began), |(later, earlier)| later - earlier);
            times.saturating_record(time.as_nanos() as u64 >> u32::from(halves));
            self.verify::<K>()?;
            self.next_round()?;
            monitor.posted += 1;
            let ended = stopwatch.instant(ended);
            if count == Some(monitor.posted) || monitor.should_stop(ended) {
                monitor.say_done()?;
                return Ok(ended - monitor.began);
            }
            previous = if monitor.busy(ended)? { None } else { stamp };
        }
    }

    #[inline(never)]
    fn answer<K: Specialization>(&mut self, monitor: &mut RunMonitor) -> Result<()> {
        loop {
            self.make_room(monitor)?;
            if !(K::PLAIN == Some(Op::Write) && self.answer_at_once()?) {
                if let Arrival::PeerIsDone = self.await_message::<K>(monitor)? {
                    return Ok(());
                }
                self.verify::<K>()?;
                self.compose::<K>()?;
                self.post::<K, _>(|| ())?;
            }
            self.next_round()?;
            monitor.has_answered()?;
        }
    }

    /// Makes a WRITE ready, and posts it the moment that the peer's shows. Returns false if that is long in coming.
    #[inline(never)]
    fn answer_at_once(&mut self) -> Result<bool> {
        if self.test.lanes[self.turn].awaits_completion() {
            self.reap()?;
        }
        let ActiveTest { lanes, memory, .. } = &mut self.test;
        memory.raise_inline_flag(self.round);
        let (theirs, ours) = (memory.their_flag(self.round), memory.our_flag(self.round));
        let cue = || theirs.shows(READY_LOOKS).then(|| ours.raise());
        Ok(lanes[self.turn].post_plain(Op::Write, memory, cue)?.is_some())
    }

    #[inline(always)]
    fn make_room(&mut self, monitor: &mut RunMonitor) -> Result<()> {
        while self.test.lanes[self.turn].in_flight() >= self.test.plan.spec.depth {
            if !self.reap()? {
                monitor.idle(self.test.plan.spec.sleep)?;
            }
        }
        Ok(())
    }

    /// Writes this round's message. The slot is free, as the peer has answered the last one.
    #[inline(always)]
    fn compose<K: Specialization>(&mut self) -> Result<()> {
        let Spec { op, verify, .. } = K::spec(self.test.plan.spec);
        if verify && !op.fetches() {
            self.test.memory.fill(0, self.round)?;
        }
        if op == Op::Write { self.test.memory.raise_flag(self.round, verify) } else { Ok(()) }
    }

    /// Posts this round's message, and returns what `first` gave just before.
    #[inline(always)]
    fn post<K: Specialization, T>(&mut self, first: impl FnOnce() -> T) -> Result<T> {
        let (lane, memory) = (&mut self.test.lanes[self.turn], &*self.test.memory);
        if let Some(op) = K::PLAIN {
            return Ok(lane.post_plain(op, memory, || Some(first()))?.expect("the cue always comes"));
        }
        let given = first();
        lane.post(self.round..self.round + 1, false, memory).map(|()| given)
    }

    #[inline(always)]
    fn await_message<K: Specialization>(&mut self, monitor: &mut RunMonitor) -> Result<Arrival> {
        let Spec { op, sleep, transport, .. } = K::spec(self.test.plan.spec);
        loop {
            if self.unclaimed > 0 {
                self.unclaimed -= 1;
                return Ok(Arrival::Came(self.stamp.take()));
            }
            // Watching memory, the queue matters only while a completion is due.
            let due = op != Op::Write || self.test.lanes[self.turn].awaits_completion();
            if op == Op::Write && self.test.memory.their_flag(self.round).shows(if due { 1 } else { LOOKS }) {
                return Ok(Arrival::Came(None));
            }
            if due && if op == Op::Write { self.reap()? } else { self.poll_round::<K>()? } {
                continue;
            }
            let Some(silence) = monitor.idle(sleep)? else { continue };
            if monitor.peer_sent.is_some() {
                return Ok(Arrival::PeerIsDone);
            }
            if !due {
                self.reap()?;
            }
            ensure!(
                transport.is_reliable() || self.test.plan.role == Role::Server || silence < monitor.timeout(),
                "no answer came in {:?}: a packet was lost, and {transport} does not send it again",
                monitor.timeout()
            );
        }
    }

    /// As [`poll_round`](Self::poll_round), where no arrival waits on it.
    #[inline(never)]
    fn reap(&mut self) -> Result<bool> {
        self.poll_round::<Other>()
    }

    /// Takes a batch of completions, and returns whether there was one.
    #[inline(always)]
    fn poll_round<K: Specialization>(&mut self) -> Result<bool> {
        let Spec { op, size, sleep, .. } = K::spec(self.test.plan.spec);
        self.test.events.poll(sleep, |event| {
            match event.kind {
                EventKind::Completed { purpose, messages } => {
                    let lane = &mut self.test.lanes[event.lane];
                    lane.completed = if K::PLAIN.is_some() { messages } else { lane.count_after(purpose, messages) };
                }
                EventKind::Received { len, .. } => {
                    ensure!(len as u64 == size, "a message of {len} bytes came in a test of {size}")
                }
            }
            if op.fetches() || matches!(event.kind, EventKind::Received { .. }) {
                (self.unclaimed, self.stamp) = (self.unclaimed + 1, event.stamp);
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn verify<K: Specialization>(&mut self) -> Result<()> {
        if K::spec(self.test.plan.spec).verify { self.check_bytes() } else { Ok(()) }
    }

    #[inline(never)]
    fn check_bytes(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            let last_try = self.test.plan.spec.op != Op::Write || began.elapsed() > STRAGGLERS;
            let checked = self.test.memory.check(0, self.round, self.round);
            if checked.is_ok() || last_try {
                return checked;
            }
        }
    }

    /// The housekeeping, which is kept out of the time of a round.
    #[inline(always)]
    fn next_round(&mut self) -> Result<()> {
        if self.test.plan.spec.op == Op::Send {
            self.test.lanes[self.turn].receive(0)?;
        }
        self.round += 1;
        self.turn = if self.turn + 1 == self.test.lanes.len() { 0 } else { self.turn + 1 };
        Ok(())
    }
}
