//! The other end of many conversations, in a process of its own.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rdma_verbs::Result;

use crate::isolation::test_command;
use crate::layer::{Acceptor, Case, Layer, Limits, at_once};
use crate::script::{answer, ask, script, server};
use crate::support::Child;

const ORDERS: &str = "RDMA_VERBS_PEER";

/// What the peer prints just before it sends itself the signal, and when a conversation fails.
pub const STRIKING: &str = "peer: striking";
pub const FAILED: &str = "peer: failed";

/// The peer's part in a conversation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Handshake,
    Transfer,
    Close,
}

impl Phase {
    pub const ALL: [Self; 3] = [Self::Handshake, Self::Transfer, Self::Close];

    /// How many steps each conversation takes in it: the messages, or the beginning and the end.
    pub fn steps(self) -> usize {
        if self == Self::Transfer { MESSAGES } else { 2 }
    }
}

/// The conversations start `phase` together. A `delay` after they have taken `steps` between them, the peer gets
/// `signal`. Counting steps, not time, keeps the point inside the phase on a machine of any speed.
#[derive(Clone, Copy, Debug)]
pub struct Strike {
    pub signal: i32,
    pub phase: Phase,
    pub steps: usize,
    pub delay: Duration,
}

const MESSAGES: usize = 4;

/// The messages that a peer expects.
pub fn messages() -> Vec<Vec<u8>> {
    script(MESSAGES)
}

/// Starts a peer, and waits until its servers listen. With a `strike` it holds each conversation once, all at the same
/// time. With none its servers go on for ever, and its clients take turns, each trying until it succeeds.
pub fn start(parts: &[(Case, Role)], strike: Option<Strike>) -> Child {
    let strike = strike
        .map(|it| format!("{} {:?} {} {}", it.signal, it.phase, it.steps, it.delay.as_micros()))
        .unwrap_or_default();
    let parts =
        parts.iter().map(|(case, role)| format!("\n{:?} {} {} {role:?}", case.layer, case.device, case.address));
    let mut peer = Child::spawn(test_command("peer::process").env(ORDERS, strike + &parts.collect::<String>()));
    peer.wait_for_output("peer: ready", Limits::TOLERANT.handshake);
    peer
}

fn named<T: std::fmt::Debug>(all: impl IntoIterator<Item = T>, name: &str) -> T {
    all.into_iter().find(|known| format!("{known:?}") == name).unwrap()
}

#[test]
#[ignore = "other tests start it"]
fn process() {
    let Ok(orders) = std::env::var(ORDERS) else { return };
    let mut lines = orders.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let strike = match *lines.next().unwrap() {
        [signal, phase, steps, delay] => Some(Strike {
            signal: signal.parse().unwrap(),
            phase: named(Phase::ALL, phase),
            steps: steps.parse().unwrap(),
            delay: Duration::from_micros(delay.parse().unwrap()),
        }),
        _ => None,
    };
    let part = |words: Vec<&str>| {
        let case =
            Case { layer: named(Layer::ALL, words[0]), device: words[1].into(), address: words[2].parse().unwrap() };
        let serves = named([Role::Client, Role::Server], words[3]) == Role::Server;
        let accept = serves.then(|| case.listen(Limits::TOLERANT).unwrap());
        (case, accept)
    };
    let parts: Vec<_> = lines.map(part).collect();
    println!("peer: ready");
    match strike {
        Some(strike) => be_struck(parts, strike),
        None => persist(parts),
    }
}

fn be_struck(parts: Vec<(Case, Option<Acceptor>)>, strike: Strike) {
    let (messages, together, steps) = (messages(), Barrier::new(parts.len()), AtomicUsize::new(0));
    let begin = |phase| {
        if phase == strike.phase {
            together.wait();
        }
    };
    let step = |phase| {
        if phase == strike.phase && steps.fetch_add(1, Ordering::Relaxed) + 1 == strike.steps {
            // Sleeping would let the other threads finish the phase.
            let start = Instant::now();
            while start.elapsed() < strike.delay {}
            println!("{STRIKING}");
            // SAFETY: the call takes no pointer.
            unsafe { libc::raise(strike.signal) };
        }
    };
    at_once(parts, |case, mut accept| {
        let mut converse = || -> Result<()> {
            begin(Phase::Handshake);
            step(Phase::Handshake);
            let mut talker = match &mut accept {
                Some(accept) => accept(Limits::TOLERANT.handshake)?,
                None => case.connect(Limits::TOLERANT)?,
            };
            step(Phase::Handshake);
            begin(Phase::Transfer);
            for message in messages.chunks(1) {
                (if accept.is_some() { answer } else { ask })(&mut talker, message)?;
                step(Phase::Transfer);
            }
            begin(Phase::Close);
            step(Phase::Close);
            let closed = if accept.is_some() { talker.await_close() } else { talker.close() };
            closed.map(|()| step(Phase::Close))
        };
        converse().unwrap_or_else(|error| println!("{FAILED}: {case}: {error:?}"));
    });
}

fn persist(parts: Vec<(Case, Option<Acceptor>)>) {
    let (messages, mut clients) = (&messages(), Vec::new());
    std::thread::scope(|scope| {
        for (case, accept) in parts {
            match accept {
                Some(mut accept) => drop(scope.spawn(move || {
                    loop {
                        let _ = server(&mut accept, messages);
                    }
                })),
                None => clients.push(case),
            }
        }
        for case in clients {
            let attempt = || case.connect(Limits::TOLERANT).and_then(|mut it| ask(&mut it, messages).map(|()| it));
            let pause = |_: &_| std::thread::sleep(Duration::from_millis(20));
            let _ = std::iter::repeat_with(attempt).find_map(|it| it.inspect_err(pause).ok()).unwrap().close();
        }
    });
}
