//! One message at a time: a ping-pong for SEND and WRITE, and post to completion for READ and atomics.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rdma_verbs::Timestamp;

use super::Parts;
use super::events::What;
use super::plan::Role;
use super::stopwatch::{Reading, Stopwatch};
use super::watch::Watch;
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
trait Known {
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

macro_rules! known {
    ($($name:ident = $plain:expr;)*) => {$(
        struct $name;

        impl Known for $name {
            const PLAIN: Option<Op> = $plain;
        }
    )*};
}

known! {
    Sends = Some(Op::Send);
    Writes = Some(Op::Write);
    Reads = Some(Op::Read);
    Other = None;
}

/// One end of a latency test. The rounds go round the lanes.
pub struct Rounds<'a> {
    parts: Parts<'a>,
    round: u64,
    turn: usize,
    /// Messages that a poll has found and no round has taken yet, and the last one's timestamp.
    unclaimed: u32,
    stamp: Option<Timestamp>,
}

impl<'a> Rounds<'a> {
    pub fn new(parts: Parts<'a>) -> Self {
        Self { parts, round: 0, turn: 0, unclaimed: 0, stamp: None }
    }

    /// Returns the time that the client took.
    pub fn run(&mut self, watch: &mut Watch, times: &mut Times) -> Result<Duration> {
        let Spec { op, transport, segments, verify, sleep, .. } = self.parts.plan.spec;
        match (op, transport == Transport::Rc && segments == 1 && !verify && !sleep) {
            (Op::Send, true) => self.play::<Sends>(watch, times),
            (Op::Write, true) => self.play::<Writes>(watch, times),
            (Op::Read, true) => self.play::<Reads>(watch, times),
            _ => self.play::<Other>(watch, times),
        }
    }

    fn play<K: Known>(&mut self, watch: &mut Watch, times: &mut Times) -> Result<Duration> {
        match self.parts.plan.role {
            Role::Client => return self.ask::<K>(watch, times),
            Role::Server if self.parts.plan.posts => self.answer::<K>(watch)?,
            Role::Server => watch.stand_by(self.parts.plan.spec.remote_spin)?,
        }
        Ok(Duration::ZERO)
    }

    #[inline(never)]
    fn ask<K: Known>(&mut self, watch: &mut Watch, times: &mut Times) -> Result<Duration> {
        let (halves, count) = (self.parts.plan.spec.is_ping_pong(), watch.count());
        let (stopwatch, mut previous) = (Stopwatch::start(), None);
        loop {
            self.make_room(watch)?;
            self.compose::<K>()?;
            let began = self.post::<K, _>(Reading::now)?;
            let arrival = self.await_message::<K>(watch)?;
            let ended = Reading::now();

            let Arrival::Came(stamp) = arrival else { bail!("the server ended the run") };
            // Two completions' stamps span a round, unless something came between the rounds.
            let time = stamp.zip(previous).map_or(ended.since(began), |(later, earlier)| later - earlier);
            times.saturating_record(time.as_nanos() as u64 >> u32::from(halves));
            self.verify::<K>()?;
            self.next_round()?;
            watch.posted += 1;
            let ended = stopwatch.instant(ended);
            if count == Some(watch.posted) || watch.should_stop(ended) {
                watch.say_done()?;
                return Ok(ended - watch.began);
            }
            previous = if watch.busy(ended)? { None } else { stamp };
        }
    }

    #[inline(never)]
    fn answer<K: Known>(&mut self, watch: &mut Watch) -> Result<()> {
        loop {
            self.make_room(watch)?;
            if !(K::PLAIN == Some(Op::Write) && self.answer_at_once()?) {
                if let Arrival::PeerIsDone = self.await_message::<K>(watch)? {
                    return Ok(());
                }
                self.verify::<K>()?;
                self.compose::<K>()?;
                self.post::<K, _>(|| ())?;
            }
            self.next_round()?;
            watch.has_answered()?;
        }
    }

    /// Makes a WRITE ready, and posts it the moment that the peer's shows. Returns false if that is long in coming.
    #[inline(never)]
    fn answer_at_once(&mut self) -> Result<bool> {
        if self.parts.lanes[self.turn].awaits_completion() {
            self.reap()?;
        }
        let Parts { lanes, memory, .. } = &mut self.parts;
        memory.raise_inline_flag(self.round);
        let (theirs, ours) = (memory.their_flag(self.round), memory.our_flag(self.round));
        let cue = || theirs.shows(READY_LOOKS).then(|| ours.raise());
        Ok(lanes[self.turn].post_plain(Op::Write, memory, cue)?.is_some())
    }

    #[inline(always)]
    fn make_room(&mut self, watch: &mut Watch) -> Result<()> {
        while self.parts.lanes[self.turn].in_flight() >= self.parts.plan.spec.depth {
            if !self.reap()? {
                watch.idle(self.parts.plan.spec.sleep)?;
            }
        }
        Ok(())
    }

    /// Writes this round's message. The slot is free, as the peer has answered the last one.
    #[inline(always)]
    fn compose<K: Known>(&mut self) -> Result<()> {
        let Spec { op, verify, .. } = K::spec(self.parts.plan.spec);
        if verify && !op.fetches() {
            self.parts.memory.fill(0, self.round)?;
        }
        if op == Op::Write { self.parts.memory.raise_flag(self.round, verify) } else { Ok(()) }
    }

    /// Posts this round's message, and returns what `first` gave just before.
    #[inline(always)]
    fn post<K: Known, T>(&mut self, first: impl FnOnce() -> T) -> Result<T> {
        let (lane, memory) = (&mut self.parts.lanes[self.turn], &*self.parts.memory);
        if let Some(op) = K::PLAIN {
            return Ok(lane.post_plain(op, memory, || Some(first()))?.expect("the cue always comes"));
        }
        let given = first();
        lane.post(self.round..self.round + 1, false, memory).map(|()| given)
    }

    #[inline(always)]
    fn await_message<K: Known>(&mut self, watch: &mut Watch) -> Result<Arrival> {
        let Spec { op, sleep, transport, .. } = K::spec(self.parts.plan.spec);
        loop {
            if self.unclaimed > 0 {
                self.unclaimed -= 1;
                return Ok(Arrival::Came(self.stamp.take()));
            }
            // Watching memory, the queue matters only while a completion is due.
            let due = op != Op::Write || self.parts.lanes[self.turn].awaits_completion();
            if op == Op::Write && self.parts.memory.their_flag(self.round).shows(if due { 1 } else { LOOKS }) {
                return Ok(Arrival::Came(None));
            }
            if due && if op == Op::Write { self.reap()? } else { self.poll_round::<K>()? } {
                continue;
            }
            let Some(silence) = watch.idle(sleep)? else { continue };
            if watch.peer_sent.is_some() {
                return Ok(Arrival::PeerIsDone);
            }
            if !due {
                self.reap()?;
            }
            ensure!(
                transport == Transport::Rc || self.parts.plan.role == Role::Server || silence < watch.timeout(),
                "no answer came in {:?}: a packet was lost, and {transport} does not send it again",
                watch.timeout()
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
    fn poll_round<K: Known>(&mut self) -> Result<bool> {
        let Spec { op, size, sleep, .. } = K::spec(self.parts.plan.spec);
        self.parts.events.poll(sleep, |event| {
            match event.what {
                What::Completed { messages, .. } => self.parts.lanes[event.lane].completed = messages,
                What::Received { len, .. } => {
                    ensure!(len as u64 == size, "a message of {len} bytes came in a test of {size}")
                }
            }
            if op.fetches() || matches!(event.what, What::Received { .. }) {
                (self.unclaimed, self.stamp) = (self.unclaimed + 1, event.stamp);
            }
            Ok(())
        })
    }

    #[inline(always)]
    fn verify<K: Known>(&mut self) -> Result<()> {
        if K::spec(self.parts.plan.spec).verify { self.check_bytes() } else { Ok(()) }
    }

    #[inline(never)]
    fn check_bytes(&mut self) -> Result<()> {
        let began = Instant::now();
        loop {
            let last_try = self.parts.plan.spec.op != Op::Write || began.elapsed() > STRAGGLERS;
            let checked = self.parts.memory.check(0, self.round, self.round);
            if checked.is_ok() || last_try {
                return checked;
            }
        }
    }

    /// The housekeeping, which is kept out of the time of a round.
    #[inline(always)]
    fn next_round(&mut self) -> Result<()> {
        if self.parts.plan.spec.op == Op::Send {
            self.parts.lanes[self.turn].receive(self.parts.memory.in_slots)?;
        }
        self.round += 1;
        self.turn = if self.turn + 1 == self.parts.lanes.len() { 0 } else { self.turn + 1 };
        Ok(())
    }
}
