//! Two ends with their calls, and the books that say what each must receive.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::Range;
use std::sync::LazyLock;

use fastrand::Rng;

use super::simulated::{Bytes, InPlace, Memory, SimulatedQp};
use crate::error::Result;
use crate::memory::RemoteSlice;
use crate::net::protocol::machine::Protocol;
use crate::net::protocol::payload::Slices;
use crate::net::protocol::queue_pair::Region;
use crate::net::protocol::sender::Outgoing;
use crate::net::protocol::sizes::{self, RECEIVES, SLACK, SLOT_SIZE, SLOTS};
use crate::net::protocol::targets::Target;
use crate::net::protocol::wire::Hello;
use crate::net::protocol::zero_copy::ZeroCopy;

pub const MAX_MESSAGE: usize = 40_000;
/// How many targets can be prepared at once. One more serves a receive that has none.
const BLOCKS: usize = 6;

/// Every message is a range of these bytes.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut rng = Rng::with_seed(0);
    (0..4 * MAX_MESSAGE).map(|_| rng.u8(..)).collect()
});

/// Runs `test` with each seed, and prints the one that fails.
pub fn for_seeds(count: u64, mut test: impl FnMut(Rng)) {
    struct Seed(u64);
    impl Drop for Seed {
        fn drop(&mut self) {
            if std::thread::panicking() {
                println!("RDMA_VERBS_SEED={}", self.0);
            }
        }
    }
    let chosen = std::env::var("RDMA_VERBS_SEED").ok().map(|seeds| {
        let (first, last) = seeds.split_once("..=").unwrap_or((&seeds, &seeds));
        first.parse().unwrap()..=last.parse().unwrap()
    });
    chosen.unwrap_or(1..=count).map(Seed).for_each(|seed| test(Rng::with_seed(seed.0)));
}

/// Every order of magnitude up to `most` is as likely as any other.
pub fn any_size(rng: &mut Rng, most: usize) -> usize {
    let bound = 1 << rng.u32(..=most.next_power_of_two().ilog2());
    rng.usize(..=most.min(bound))
}

pub fn message(rng: &mut Rng, len: usize) -> &'static [u8] {
    &NOISE[rng.usize(..=NOISE.len() - len)..][..len]
}

/// What one end is like.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub window: usize,
    pub has_window: bool,
    pub has_slack: bool,
    pub grows: bool,
    /// Whether it receives bytes rather than messages.
    pub reads_bytes: bool,
}

impl Config {
    pub const DEFAULT: Self = Self { window: 4096, has_window: true, has_slack: true, grows: true, reads_bytes: false };

    pub fn any(rng: &mut Rng) -> Self {
        let [has_window, has_slack, grows, has_messages] = [(); 4].map(|()| rng.u8(..5) > 0);
        Self {
            window: [4096, 19_968, 65_536][rng.usize(..3)],
            has_window,
            has_slack,
            grows,
            reads_bytes: !has_messages,
        }
    }
}

pub enum Call {
    Send(Outgoing<&'static [u8]>),
    TrySend(Outgoing<&'static [u8]>),
    Vectored(Outgoing<Slices<'static, 'static>>),
    Frozen(ZeroCopy<InPlace<true>>),
    Shared(ZeroCopy<InPlace<false>>),
    Write,
}

impl Call {
    pub fn any(rng: &mut Rng, message: &'static [u8]) -> Self {
        let registered = || Bytes::new(message.to_vec().into());
        match rng.u8(..8) {
            0 => Self::TrySend(Outgoing::new(message)),
            1 => {
                let (head, tail) = message.split_at(rng.usize(..=message.len()));
                Self::Vectored(Outgoing::new(Slices::new(Vec::from([head, &[], tail].map(IoSlice::new)).leak())))
            }
            2 => Self::Frozen(ZeroCopy::new(InPlace(registered()), message.len())),
            3 => Self::Shared(ZeroCopy::new(InPlace(registered()), message.len())),
            _ => Self::Send(Outgoing::new(message)),
        }
    }
}

pub struct End {
    pub config: Config,
    pub protocol: Protocol<SimulatedQp>,
    /// The sending calls that are waiting, each with its message and the `changes` at its last step.
    pub calls: Vec<(Call, &'static [u8], u64)>,
    /// How often the session has changed. As in the engine, a call that waits is stepped again only after a change.
    changes: u64,
    /// What the peer has sent and this end has yet to receive.
    pub expected: VecDeque<&'static [u8]>,
    sink: Memory,
    prepared: VecDeque<Range<usize>>,
    next_block: usize,
    /// Whether a receive into a target is waiting.
    is_waiting: bool,
}

impl End {
    pub fn new(rng: &mut Rng, config: Config, peer: Option<Hello>) -> Self {
        let mut qp = SimulatedQp::default();
        (qp.depth, qp.max_inline, qp.has_immediates) =
            ([31, 64][rng.usize(..2)], [0, 80, 80][rng.usize(..3)], rng.bool());
        (qp.piece, qp.staging_factor, qp.can_register) = (config.window / 4, 1, true);
        qp.slot_size = if config.has_window { SLOT_SIZE } else { sizes::slot_without_ring(config.window) };
        // A side without slack has the 11 spare receives of the specification.
        qp.receives = if config.has_slack { RECEIVES as usize } else { usize::from(SLOTS) + 11 };
        let (window, sink) = (
            config.has_window.then(|| qp.register(sizes::ring(config.window))),
            qp.register((BLOCKS + 1) * MAX_MESSAGE),
        );
        let hello = Hello {
            slots: SLOTS,
            slack: if config.has_slack { SLACK } else { 0 },
            grows: config.grows && config.has_slack,
            slot_size: qp.slot_size,
            max_message: MAX_MESSAGE as u64,
            window: window.as_ref().map(Region::remote),
            probe: RemoteSlice::new(0, 8, 0).ok(),
        };
        let (calls, expected, prepared) = Default::default();
        let protocol = Protocol::new(qp, window, hello, peer);
        Self { config, protocol, calls, changes: 1, expected, sink, prepared, next_block: 0, is_waiting: false }
    }

    fn hello(&self) -> Hello {
        Hello::parse(&self.protocol.session.flow.ours.to_bytes()).unwrap()
    }

    pub fn qp(&mut self) -> &mut SimulatedQp {
        &mut self.protocol.session.qp
    }

    fn changes(&mut self) -> u64 {
        self.changes += u64::from(std::mem::take(&mut self.protocol.session.changed));
        self.changes
    }

    /// Polls up to `most` completions of each queue, and returns whether there were any.
    pub fn poll(&mut self, most: usize) -> Result<bool> {
        let mut any = (0..most).take_while(|_| self.qp().complete()).count() > 0;
        for _ in 0..most {
            let Some((frame, immediate)) = self.qp().arrived.pop_front() else { break };
            self.protocol.receive(frame, immediate)?;
            any = true;
        }
        self.protocol.session.changed |= any;
        if any && self.protocol.is_due() {
            self.protocol.send_due()?;
        }
        Ok(any)
    }

    /// Steps a sending call, unless nothing has changed for it, and returns what it has sent if it is done.
    fn step(&mut self, index: usize) -> Option<&'static [u8]> {
        let changes = self.changes();
        let (protocol, (call, message, seen)) = (&mut self.protocol, &mut self.calls[index]);
        if *seen == changes {
            return None;
        }
        let is_done = match call {
            Call::Send(outgoing) if outgoing.untouched().is_some_and(|data| protocol.send_short(data)) => Ok(true),
            Call::Send(outgoing) => protocol.send(outgoing),
            Call::TrySend(outgoing) => protocol.try_send(outgoing),
            Call::Vectored(outgoing) => protocol.send(outgoing),
            Call::Frozen(zero_copy) => protocol.send_from(zero_copy),
            Call::Shared(zero_copy) => protocol.send_from(zero_copy),
            Call::Write => protocol.write(*message, || MAX_MESSAGE).map(|len| {
                *message = if len > 0 { &message[..len] } else { message };
                len > 0
            }),
        };
        protocol.session.free_slots();
        self.calls[index].2 = self.changes();
        is_done.unwrap().then(|| self.finish(index, true))
    }

    /// Removes a sending call that has succeeded, or is cancelled.
    pub fn finish(&mut self, index: usize, is_sent: bool) -> &'static [u8] {
        let (Protocol { sender, session, .. }, (call, message, _)) = (&mut self.protocol, self.calls.remove(index));
        match call {
            Call::Send(mut outgoing) | Call::TrySend(mut outgoing) if !is_sent => sender.cancel(session, &mut outgoing),
            Call::Vectored(mut outgoing) if !is_sent => sender.cancel(session, &mut outgoing),
            Call::Frozen(mut zero_copy) => zero_copy.finish(sender, session),
            Call::Shared(mut zero_copy) => {
                zero_copy.finish(sender, session);
                // The caller may reuse a shared region as soon as the call has returned.
                zero_copy.source.0.borrow_mut().fill(0xee);
            }
            _ => {}
        }
        message
    }

    pub fn prepare(&mut self) {
        let start = self.next_block * MAX_MESSAGE;
        if self.prepared.len() < BLOCKS && !self.config.reads_bytes {
            let target = Target { region: self.sink.clone(), range: start..start + MAX_MESSAGE };
            self.prepared.push_back(target.range.clone());
            self.next_block = (self.next_block + 1) % BLOCKS;
            self.protocol.receiver.prepare(&mut self.protocol.session, target).unwrap();
        }
    }

    /// Starts or cancels the wait of a receive into a target.
    pub fn set_waiting(&mut self, is_waiting: bool) {
        self.protocol.session.changed |= std::mem::replace(&mut self.is_waiting, is_waiting) && !is_waiting;
        self.protocol.receiver.waiting_targets = is_waiting.into();
    }

    /// The engine's shortcut for a receive, which takes a SEND that has not been polled.
    fn take_short(&mut self) -> Option<Vec<u8>> {
        if !(self.protocol.receiver.is_idle() && matches!(self.qp().arrived.front(), Some((_, None)))) {
            return None;
        }
        let (mut message, (frame, _)) = (None, self.qp().arrived.pop_front()?);
        match self.protocol.recv_short(frame, &mut message) {
            Ok(()) => self.protocol.session.free_if_due(),
            Err(frame) => self.qp().arrived.push_front((frame, None)),
        }
        message.map(Vec::from)
    }

    /// One step of a receiving call of any kind. Returns the message, or for a stream the bytes.
    pub fn take(&mut self, rng: &mut Rng) -> Option<Vec<u8>> {
        let into_target = !self.config.reads_bytes && rng.bool();
        let short = (!self.config.reads_bytes && !into_target).then(|| self.take_short()).flatten();
        let Protocol { receiver, session, .. } = &mut self.protocol;
        let taken = if short.is_some() {
            short
        } else if self.config.reads_bytes {
            let mut bytes = vec![0; 1 + any_size(rng, MAX_MESSAGE)];
            let len = receiver.read(session, &mut bytes).unwrap();
            (len > 0).then(|| bytes[..len].to_vec())
        } else if into_target {
            let range = self.prepared.front().cloned().unwrap_or(BLOCKS * MAX_MESSAGE..(BLOCKS + 1) * MAX_MESSAGE);
            let len = receiver.recv_into(session, &Target { region: self.sink.clone(), range: range.clone() }).unwrap();
            len.map(|len| self.sink.bytes.borrow()[range][..len].to_vec())
        } else {
            let mut message = None;
            assert_eq!(receiver.recv(session, &mut message).unwrap(), message.is_some());
            message.map(Vec::from)
        };
        if taken.is_none() {
            receiver.caught_up(session);
            session.free_slots();
        } else {
            self.prepared.pop_front();
        }
        self.set_waiting(into_target && taken.is_none());
        taken
    }

    /// Like [`take`](Self::take), and checks the result against what the peer has sent. Returns whether there was any.
    pub fn receive(&mut self, rng: &mut Rng) -> bool {
        let taken = self.take(rng);
        match taken.as_deref() {
            Some(mut bytes) if self.config.reads_bytes => {
                while !bytes.is_empty() {
                    let next = self.expected.front_mut().expect("bytes that were not sent");
                    let len = next.len().min(bytes.len());
                    assert!(next[..len] == bytes[..len], "the bytes differ");
                    (*next, bytes) = (&next[len..], &bytes[len..]);
                    self.expected
                        .pop_front()
                        .filter(|rest| !rest.is_empty())
                        .inspect(|rest| self.expected.push_front(rest));
                }
            }
            Some(bytes) => {
                assert!(self.expected.pop_front().expect("a message that was not sent") == bytes, "it differs")
            }
            None => {}
        }
        taken.is_some()
    }
}

pub struct World {
    pub rng: Rng,
    pub ends: [End; 2],
}

impl World {
    /// Both ends have finished the handshake.
    pub fn new(mut rng: Rng, configs: [Config; 2]) -> Self {
        let mut client = End::new(&mut rng, configs[0], None);
        let server = End::new(&mut rng, configs[1], Some(client.hello()));
        client.protocol.start(server.hello()).unwrap();
        let mut world = Self { rng, ends: [client, server] };
        world.settle([false; 2]);
        world
    }

    pub fn any(mut rng: Rng) -> Self {
        let configs = [(); 2].map(|()| Config::any(&mut rng));
        Self::new(rng, configs)
    }

    pub fn deliver(&mut self, from: usize) -> Result<bool, &'static str> {
        let [from, to] = self.ends.get_disjoint_mut([from, 1 - from]).unwrap();
        from.qp().deliver(to.qp())
    }

    pub fn start(&mut self, side: usize, call: Call, message: &'static [u8]) {
        self.ends[side].calls.push((call, message, 0));
        self.step(side, self.ends[side].calls.len() - 1);
    }

    /// Returns whether the call is done.
    pub fn step(&mut self, side: usize, index: usize) -> bool {
        let (sent, peer) = (self.ends[side].step(index), &mut self.ends[1 - side]);
        peer.expected.extend(sent.filter(|message| !(message.is_empty() && peer.config.reads_bytes)));
        sent.is_some()
    }

    /// Makes `count` moves. The weights differ from one call to the next, so that some runs starve the reader, others
    /// the network, and so on.
    pub fn run(&mut self, count: usize) {
        let weights = [8, 8, 8, 8, 8, 2, 2, 1].map(|most| [most, 2 * most, 8 * most][self.rng.usize(..3)]);
        let largest = [64, 2000, MAX_MESSAGE, MAX_MESSAGE][self.rng.usize(..4)];
        let moves: Vec<usize> = (0..).zip(weights).flat_map(|(kind, weight)| vec![kind; weight]).collect();
        for _ in 0..count {
            let (side, rng) = (self.rng.usize(..2), &mut self.rng);
            let (end, burst) = (&mut self.ends[side], 1 + any_size(rng, 40));
            let call = rng.choice(0..end.calls.len());
            match (moves[rng.usize(..moves.len())], call) {
                (0, _) if end.calls.len() < 3 => {
                    let len = if rng.u8(..4) == 0 { rng.usize(..=largest) } else { any_size(rng, largest) };
                    let (message, is_stream) = (message(rng, len), self.ends[1 - side].config.reads_bytes);
                    let call = if is_stream && len > 0 && rng.bool() { Call::Write } else { Call::any(rng, message) };
                    self.start(side, call, message);
                }
                (1, Some(call)) => _ = self.step(side, call),
                (2, _) => (0..burst).for_each(|_| _ = self.deliver(side).unwrap()),
                (3, _) => _ = end.poll(burst).unwrap(),
                (4, _) => _ = (0..burst).all(|_| end.receive(rng)),
                (5, Some(call)) => _ = end.finish(call, false),
                (5, None) => end.set_waiting(false),
                (6, _) => end.prepare(),
                (7, _) if rng.u8(..4) == 0 => end.protocol.tick(),
                (7, _) => end.qp().can_register = rng.u8(..4) > 0,
                _ => {}
            }
        }
    }

    /// Lets everything happen that can, with a receiving call on the sides that `receive`.
    pub fn settle(&mut self, receive: [bool; 2]) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            quiet_rounds += 1;
            for (side, receives) in receive.into_iter().enumerate() {
                let mut moved = self.ends[side].poll(usize::MAX).unwrap();
                for index in (0..self.ends[side].calls.len()).rev() {
                    moved |= self.step(side, index);
                }
                while receives && self.ends[side].receive(&mut self.rng) {
                    moved = true;
                }
                while self.deliver(side).unwrap() {
                    moved = true;
                }
                quiet_rounds *= usize::from(!moved);
            }
        }
    }

    /// Has both sides receive, and checks that every call finishes and every message arrives.
    pub fn drain(&mut self) {
        self.settle([true; 2]);
        for end in &mut self.ends {
            end.set_waiting(false);
            assert!(end.calls.is_empty() && !end.protocol.sender.is_due(), "a sender waits for ever");
            assert!(end.expected.is_empty(), "a message never arrives");
        }
    }
}
