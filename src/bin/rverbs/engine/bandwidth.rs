//! The bandwidth test: as many messages as the link takes.
//!
//! A SEND that finds no receive breaks an iWARP connection and is dropped on UC and UD, so a receiver that handles
//! each message paces its sender: an empty SEND in return gives back a quarter of the window.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::active::ActiveTest;
use super::events::{EventKind, Purpose};
use super::monitor::RunMonitor;
use super::plan::CREDITS;
use super::reorder::Reorder;
use crate::spec::{Op, Spec, Transport};
use crate::tally::Times;

/// On UC and UD, what has not come after this much silence is taken to be lost, be it a credit or a message.
const PRESUMED_LOST: Duration = Duration::from_millis(50);
/// With `--verify` a wrong guess would overwrite bytes that are still to be checked.
const SURELY_LOST: Duration = Duration::from_secs(2);

/// A lane's flow control, in both directions.
#[derive(Clone, Default)]
struct LaneState {
    /// The serial number at which this run stops posting.
    limit: u64,
    /// Messages that the peer has room for.
    window: u32,
    /// The one message whose latency is being measured.
    probe: Option<(u64, Instant)>,
    /// On SRD, which of the peer's numbered messages have come.
    arrivals: Reorder,
    /// The serial number that the peer's next message should have.
    expected: u64,
    /// Messages handled and not yet credited.
    owed: u32,
    credits_in_flight: u32,
}

/// One end of a bandwidth test.
pub struct BandwidthTest<'a> {
    test: ActiveTest<'a>,
    states: Vec<LaneState>,
    /// In this run.
    received: u64,
}

impl<'a> BandwidthTest<'a> {
    pub fn new(test: ActiveTest<'a>) -> Self {
        let window = if test.plan.is_credited() { test.plan.window() } else { u32::MAX };
        let arrivals = Reorder::new(test.plan.window());
        Self {
            states: vec![LaneState { window, arrivals, ..LaneState::default() }; test.lanes.len()],
            test,
            received: 0,
        }
    }

    /// The messages that came in the last run, if this end sees them.
    pub fn received(&self) -> Option<u64> {
        (self.test.plan.peer_posts && self.test.plan.is_credited()).then_some(self.received)
    }

    /// Returns the time from this end's first post to its last message's arrival.
    pub fn run(&mut self, monitor: &mut RunMonitor, times: &mut Times) -> Result<Duration> {
        let plan = self.test.plan;
        let mut took = Duration::ZERO;
        self.received = 0;
        if plan.posts {
            self.send(monitor, times)?;
            took = monitor.began.elapsed();
            monitor.say_done()?;
        }
        match self.received() {
            Some(_) => self.drain(monitor, times)?,
            None if plan.peer_posts => monitor.stand_by(plan.spec.remote_spin)?,
            None => {}
        }
        Ok(took)
    }

    fn send(&mut self, monitor: &mut RunMonitor, times: &mut Times) -> Result<()> {
        let (Spec { op, transport, .. }, lanes) = (self.test.plan.spec, self.states.len() as u64);
        for (index, (state, lane)) in (0..).zip(self.states.iter_mut().zip(&self.test.lanes)) {
            let share = monitor.count().map_or(u64::MAX, |count| count / lanes + u64::from(index < count % lanes));
            state.limit = lane.posted.saturating_add(share);
        }
        let mut stopping = false;
        while self.states.iter().zip(&self.test.lanes).any(|(state, lane)| lane.completed < state.limit) {
            let posted = self.fill_queues()?;
            monitor.posted += posted;
            if self.poll(times)? || posted > 0 {
                let now = Instant::now();
                monitor.busy(now)?;
                if !stopping && monitor.should_stop(now) {
                    stopping = true;
                    self.wind_down();
                }
            } else if monitor.idle(self.test.plan.spec.sleep)?.is_some_and(|silence| self.means_loss(silence)) {
                self.states.iter_mut().for_each(|state| state.window = state.window.max(self.test.plan.window()));
            }
        }
        // On iWARP a completion means only that the bytes have reached this machine's TCP buffers.
        if transport == Transport::Rc && !op.fetches() {
            self.test.start_flush()?;
            while self.test.flushing > 0 {
                if !self.poll(times)? {
                    monitor.idle(self.test.plan.spec.sleep)?;
                }
            }
        }
        Ok(())
    }

    /// Posts no more, but for the one signalled message that completes those before it.
    fn wind_down(&mut self) {
        for (state, lane) in self.states.iter_mut().zip(&self.test.lanes) {
            state.limit = state.limit.min(lane.posted + u64::from(lane.unsignalled > 0));
        }
    }

    /// Receives until all that the peer sent has come.
    fn drain(&mut self, monitor: &mut RunMonitor, times: &mut Times) -> Result<()> {
        let mut told = None;
        while monitor.peer_sent.is_none_or(|sent| self.received < sent) {
            if self.poll(times)? {
                monitor.busy(Instant::now())?;
            } else if let Some(silence) = monitor.idle(self.test.plan.spec.sleep)?
                && monitor.peer_sent.is_some()
                && self.means_loss(silence.min(told.get_or_insert_with(Instant::now).elapsed()))
            {
                break;
            }
        }
        Ok(())
    }

    fn means_loss(&self, silence: Duration) -> bool {
        let Spec { transport, verify, .. } = self.test.plan.spec;
        !transport.is_reliable() && silence > if verify { SURELY_LOST } else { PRESUMED_LOST }
    }

    /// Posts every batch that there is room for, and returns the number of messages.
    #[inline]
    fn fill_queues(&mut self) -> Result<u64> {
        let ActiveTest { plan, lanes, memory, .. } = &mut self.test;
        let (Spec { op, depth, batch, verify, .. }, credited) = (plan.spec, plan.is_credited());
        let mut total = 0;
        for (index, (lane, state)) in lanes.iter_mut().zip(&mut self.states).enumerate() {
            loop {
                let count = (state.limit - lane.posted).min(batch.into()) as u32;
                if count == 0 || count > state.window || lane.in_flight() + count > depth {
                    break;
                }
                let serials = lane.posted..lane.posted + u64::from(count);
                if verify && !op.fetches() {
                    serials.clone().try_for_each(|serial| memory.fill(index, serial))?;
                }
                let ends = serials.end == state.limit;
                // An unsignalled message's completion waits for a later one's, and so says nothing of its own time.
                if state.probe.is_none()
                    && let Some(serial) = lane.first_signalled(serials.clone(), ends)
                {
                    state.probe = Some((serial, Instant::now()));
                }
                lane.post(serials, ends, memory)?;
                state.window -= if credited { count } else { 0 };
                total += u64::from(count);
            }
        }
        Ok(total)
    }

    /// Handles a batch of completions, and returns whether there was one.
    #[inline]
    fn poll(&mut self, times: &mut Times) -> Result<bool> {
        let ActiveTest { plan, lanes, memory, events, flushing } = &mut self.test;
        let Spec { op, transport, size, sleep, verify, .. } = plan.spec;
        events.poll(sleep, |event| {
            let (lane, state) = (&mut lanes[event.lane], &mut self.states[event.lane]);
            match event.kind {
                EventKind::Completed { purpose, messages } => {
                    let messages = lane.count_after(purpose, messages);
                    if let Some((_, posted)) = state.probe.take_if(|probe| probe.0 < messages) {
                        times.saturating_record(posted.elapsed().as_nanos() as u64);
                    }
                    if verify && op.fetches() {
                        (lane.completed..messages).try_for_each(|serial| memory.check(event.lane, serial, serial))?;
                    }
                    lane.completed = lane.completed.max(messages);
                    match purpose {
                        Purpose::Data | Purpose::Notice => return Ok(()),
                        Purpose::Credit => state.credits_in_flight -= 1,
                        Purpose::Flush => *flushing -= 1,
                    }
                }
                EventKind::Received { slot, len, immediate } => {
                    if len == 0 {
                        state.window = (state.window + plan.credit()).min(plan.window());
                    } else {
                        let is_notice = op == Op::Write && immediate.is_none();
                        ensure!(is_notice || len as u64 == size, "a message of {len} bytes came in a test of {size}");
                        let skipped = immediate.map_or(0, |number| number.wrapping_sub(state.expected as u32) as i32);
                        let serial = state.expected.wrapping_add_signed(skipped.into());
                        if verify {
                            memory.check(event.lane, if op == Op::Send { slot } else { serial }, serial)?;
                        }
                        if transport == Transport::Srd {
                            // A message that has been overtaken still needs its slot.
                            let whole = state.arrivals.finish(serial);
                            state.owed += (whole - std::mem::replace(&mut state.expected, whole)) as u32;
                        } else {
                            // Lost messages have left the window too.
                            state.owed = (state.owed + 1).saturating_add_signed(skipped).min(plan.window());
                            state.expected = serial.wrapping_add(1);
                        }
                        self.received += 1;
                    }
                    lane.receive(slot as usize)?;
                }
            }
            while state.owed >= plan.credit() && state.credits_in_flight < CREDITS {
                lane.send_credit()?;
                state.owed -= plan.credit();
                state.credits_in_flight += 1;
            }
            Ok(())
        })
    }
}
