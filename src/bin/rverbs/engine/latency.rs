//! One message at a time: a ping-pong for SEND and WRITE, and post to completion for READ and atomics.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rdma_verbs::Timestamp;

use super::Parts;
use super::events::What;
use super::plan::Role;
use super::watch::Watch;
use crate::spec::{Op, Spec, Transport};
use crate::tally::Times;

/// A device may place a WRITE's bytes in any order, so after the last byte the others get this long.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// How often in a row an end looks for a WRITE's last byte, in a loop that does nothing else.
const LOOKS: u32 = 256;

/// How a wait for the peer's message ended.
enum Arrival {
    Came(Option<Timestamp>),
    PeerIsDone,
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
        match self.parts.plan.role {
            Role::Client => return self.ask(watch, times),
            Role::Server if self.parts.plan.posts => self.answer(watch)?,
            Role::Server => watch.stand_by(self.parts.plan.spec.remote_spin)?,
        }
        Ok(Duration::ZERO)
    }

    fn ask(&mut self, watch: &mut Watch, times: &mut Times) -> Result<Duration> {
        let (halves, count) = (self.parts.plan.spec.is_ping_pong(), watch.count());
        let mut previous = None;
        loop {
            self.make_room(watch)?;
            self.compose()?;
            let began = Instant::now();
            self.parts.lanes[self.turn].post_round(self.round, self.parts.memory)?;
            let arrival = self.await_message(watch)?;
            let ended = Instant::now();

            let Arrival::Came(stamp) = arrival else { bail!("the server ended the run") };
            // Two completions' stamps span a round, unless something came between the rounds.
            let time = stamp.zip(previous).map_or(ended - began, |(later, earlier)| later - earlier);
            times.saturating_record(time.as_nanos() as u64 >> u32::from(halves));
            self.verify()?;
            self.next_round()?;
            watch.posted += 1;
            if count == Some(watch.posted) || watch.should_stop(ended) {
                watch.say_done()?;
                return Ok(ended - watch.began);
            }
            previous = if watch.busy(ended)? { None } else { stamp };
        }
    }

    fn answer(&mut self, watch: &mut Watch) -> Result<()> {
        loop {
            self.make_room(watch)?;
            if let Arrival::PeerIsDone = self.await_message(watch)? {
                return Ok(());
            }
            self.verify()?;
            self.compose()?;
            self.parts.lanes[self.turn].post_round(self.round, self.parts.memory)?;
            self.next_round()?;
            watch.posted += 1;
            watch.busy(Instant::now())?;
        }
    }

    #[inline(always)]
    fn make_room(&mut self, watch: &mut Watch) -> Result<()> {
        while self.parts.lanes[self.turn].in_flight() >= self.parts.plan.spec.depth {
            if !self.poll_round()? {
                watch.idle(self.parts.plan.spec.sleep)?;
            }
        }
        Ok(())
    }

    /// Writes this round's message. The slot is free, as the peer has answered the last one.
    #[inline(always)]
    fn compose(&mut self) -> Result<()> {
        let Spec { op, verify, .. } = self.parts.plan.spec;
        if verify && !op.fetches() {
            self.parts.memory.fill(0, self.round)?;
        }
        if op == Op::Write { self.parts.memory.raise_flag(self.round) } else { Ok(()) }
    }

    #[inline(always)]
    fn await_message(&mut self, watch: &mut Watch) -> Result<Arrival> {
        let Spec { op, sleep, transport, .. } = self.parts.plan.spec;
        loop {
            if self.unclaimed > 0 {
                self.unclaimed -= 1;
                return Ok(Arrival::Came(self.stamp.take()));
            }
            // Watching memory, the queue matters only while a completion is due.
            let lane = &self.parts.lanes[self.turn];
            let due = op != Op::Write || lane.in_flight() > lane.unsignalled;
            if op == Op::Write && self.parts.memory.sees_flag(self.round, if due { 1 } else { LOOKS }) {
                return Ok(Arrival::Came(None));
            }
            if due && self.poll_round()? {
                continue;
            }
            let Some(silence) = watch.idle(sleep)? else { continue };
            if watch.peer_sent.is_some() {
                return Ok(Arrival::PeerIsDone);
            }
            if !due {
                self.poll_round()?;
            }
            ensure!(
                transport == Transport::Rc || self.parts.plan.role == Role::Server || silence < watch.timeout(),
                "no answer came in {:?}: a packet was lost, and {transport} does not send it again",
                watch.timeout()
            );
        }
    }

    /// Takes a batch of completions, and returns whether there was one.
    #[inline(always)]
    fn poll_round(&mut self) -> Result<bool> {
        let Spec { op, size, sleep, .. } = self.parts.plan.spec;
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
    fn verify(&mut self) -> Result<()> {
        if self.parts.plan.spec.verify { self.check_bytes() } else { Ok(()) }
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
