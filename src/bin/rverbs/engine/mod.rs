//! Runs a test's traffic. Both ends use the same code, and a [`Plan`] says who does what.

mod active;
mod bandwidth;
mod events;
mod lane;
mod latency;
mod memory;
mod monitor;
mod plan;
mod reorder;
mod stopwatch;

use anyhow::{Result, ensure};
use rdma_verbs::memory::{RemoteSlice, Shared};
use rdma_verbs::request::Attached;

use self::active::ActiveTest;
use self::bandwidth::BandwidthTest;
pub use self::events::AnyCq;
pub use self::lane::AnyQp;
use self::lane::Lane;
use self::latency::LatencyTest;
use self::memory::TestMemory;
pub use self::monitor::Observer;
use self::monitor::RunMonitor;
pub use self::plan::{Plan, Role};
use crate::control::{Control, Message, Outcome};
use crate::cpu::Meter;
use crate::local_port::LocalPort;
use crate::spec::{Kind, Length, Op, Transport};
use crate::tally::Times;

/// What one end of a test owns.
pub struct TestResources {
    pub plan: Plan,
    pairs: Vec<AnyQp>,
    attached: Vec<[Attached<Shared>; 2]>,
    pub events: AnyCq,
    memory: TestMemory,
}

impl TestResources {
    pub fn new(local_port: &LocalPort, plan: Plan) -> Result<Self> {
        let (pd, spec) = (&local_port.pd, plan.spec);
        // Stamps time whole rounds, so checking the bytes would count, and a WRITE's arrival has no completion.
        let stamps = plan.role == Role::Client && spec.test == Kind::Latency && spec.op != Op::Write && !spec.verify;
        let depth = spec.qps * (plan.sends() + plan.receives().max(1));
        let (name, most) = (pd.context().name(), pd.context().capabilities().max_cq_depth);
        ensure!(
            depth <= most,
            "the test needs room for {depth} completions and {name} has {most}: lower --qps or --depth"
        );
        let events = AnyCq::new(pd.context(), depth, spec.sleep, stamps, local_port.direct == Some(true))?;
        Ok(Self { plan, pairs: Vec::new(), attached: Vec::new(), events, memory: TestMemory::new(pd, plan)? })
    }

    pub fn add(&mut self, pair: AnyQp) -> Result<()> {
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
        let mut test = ActiveTest { plan: *plan, lanes, events, memory, flushing: 0 };
        if plan.role == Role::Client && plan.spec.transport == Transport::Rc {
            test.greet(control)?;
        }
        Ok(match plan.spec.test {
            Kind::Latency => Engine::Latency(LatencyTest::new(test)),
            Kind::Bandwidth => Engine::Bandwidth(BandwidthTest::new(test)),
        })
    }
}

pub enum Engine<'a> {
    Latency(LatencyTest<'a>),
    Bandwidth(BandwidthTest<'a>),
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
        let mut monitor = RunMonitor::new(control, observer, length);
        let (took, received) = match self {
            Self::Latency(rounds) => (rounds.run(&mut monitor, times)?, None),
            Self::Bandwidth(bandwidth) => (bandwidth.run(&mut monitor, times)?, bandwidth.received()),
        };
        let outcome = Outcome { sent: monitor.posted, received, seconds: took.as_secs_f64(), cpu: meter.stop() };
        Ok((outcome, monitor.peer_outcome))
    }
}
