//! Runs a test's traffic. Both ends use the same code, and a [`Plan`] says who does what.

mod events;
mod lane;
mod latency;
mod memory;
mod plan;
mod stopwatch;
mod stream;
mod watch;

use std::time::Instant;

use anyhow::{Result, ensure};
use rdma_verbs::{Attached, Pd, RemoteSlice, Shared};

pub use self::events::Events;
use self::lane::Lane;
pub use self::lane::Pair;
use self::latency::Rounds;
use self::memory::Memory;
pub use self::plan::{Plan, Role};
use self::stream::Stream;
pub use self::watch::Observer;
use self::watch::Watch;
use crate::control::{Control, Message, Outcome};
use crate::cpu::Meter;
use crate::spec::{Kind, Length, Op, Transport};
use crate::tally::Times;

/// What one end of a test owns.
pub struct Rig {
    pub plan: Plan,
    pairs: Vec<Pair>,
    attached: Vec<[Attached<Shared>; 2]>,
    pub events: Events,
    memory: Memory,
}

impl Rig {
    pub fn new(pd: &Pd, plan: Plan) -> Result<Self> {
        let spec = plan.spec;
        // Stamps time whole rounds, so checking the bytes would count, and a WRITE's arrival has no completion.
        let stamps = plan.role == Role::Client && spec.test == Kind::Latency && spec.op != Op::Write && !spec.verify;
        let depth = spec.qps * (plan.sends() + plan.receives().max(1));
        let (name, most) = (pd.context().name(), pd.context().capabilities().max_cq_depth);
        ensure!(
            depth <= most,
            "the test needs room for {depth} completions and {name} has {most}: lower --qps or --depth"
        );
        let events = Events::new(pd.context(), depth, spec.sleep, stamps)?;
        Ok(Self { plan, pairs: Vec::new(), attached: Vec::new(), events, memory: Memory::new(pd, plan)? })
    }

    pub fn add(&mut self, pair: Pair) -> Result<()> {
        self.attached.push([pair.attach(&self.memory.outbox)?, pair.attach(&self.memory.inbox)?]);
        self.pairs.push(pair);
        Ok(())
    }

    /// Posts the receives, once every queue pair is connected, and swaps memory with the peer.
    pub fn start(&mut self, control: &mut Control) -> Result<Engine<'_>> {
        control.send(&Message::Connected { memory: self.memory.remote().to_bytes().into() })?;
        let remote = match control.recv()? {
            Message::Connected { memory } => RemoteSlice::from_bytes(&memory)?,
            other => return Err(other.instead_of("Connected")),
        };
        let Self { plan, events, memory, .. } = self;
        let ends = self.pairs.iter_mut().zip(&self.attached).enumerate();
        let lanes =
            ends.map(|(index, (pair, boxes))| Lane::new(index, pair, boxes, remote, *plan)).collect::<Result<_>>()?;
        let mut parts = Parts { plan: *plan, lanes, events, memory, flushing: 0 };
        if plan.role == Role::Client && plan.spec.transport == Transport::Rc {
            parts.greet(control)?;
        }
        Ok(match plan.spec.test {
            Kind::Latency => Engine::Latency(Rounds::new(parts)),
            Kind::Bandwidth => Engine::Bandwidth(Stream::new(parts)),
        })
    }
}

/// A rig at work.
pub struct Parts<'a> {
    plan: Plan,
    lanes: Vec<Lane<'a>>,
    events: &'a mut Events,
    memory: &'a mut Memory,
    /// Lanes whose flush has not completed.
    flushing: usize,
}

impl Parts<'_> {
    fn start_flush(&mut self) -> Result<()> {
        self.flushing = self.lanes.len();
        self.lanes.iter_mut().try_for_each(Lane::flush)
    }

    /// Proves every lane before anything is timed. On iWARP the server may not send until the client has.
    fn greet(&mut self, control: &Control) -> Result<()> {
        let began = Instant::now();
        self.start_flush()?;
        while self.flushing > 0 {
            ensure!(began.elapsed() < control.timeout, "the queue pairs connected, but nothing gets through them");
            self.events.poll(self.plan.spec.sleep, |_| {
                self.flushing = self.flushing.saturating_sub(1);
                Ok(())
            })?;
        }
        Ok(())
    }
}

pub enum Engine<'a> {
    Latency(Rounds<'a>),
    Bandwidth(Stream<'a>),
}

impl Engine<'_> {
    /// Makes one run. Returns this end's outcome, and the peer's if that has come already.
    pub fn run(
        &mut self,
        control: &mut Control,
        length: Length,
        observer: &Observer,
        times: &mut Times,
    ) -> Result<(Outcome, Option<Outcome>)> {
        let meter = Meter::start();
        let mut watch = Watch::new(control, observer, length);
        let (took, received) = match self {
            Self::Latency(rounds) => (rounds.run(&mut watch, times)?, None),
            Self::Bandwidth(stream) => (stream.run(&mut watch, times)?, stream.received()),
        };
        let outcome = Outcome { sent: watch.posted, received, seconds: took.as_secs_f64(), cpu: meter.stop() };
        Ok((outcome, watch.peer_outcome))
    }
}
