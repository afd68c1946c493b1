//! One completion queue for all of a test's queue pairs, and what its completions mean.

use std::time::Duration;

use anyhow::Result;
use rdma_verbs::ErrorKind;
use rdma_verbs::completion::{Completion, Fields, Op};
use rdma_verbs::cq::Cq;
use rdma_verbs::device::{Context, Features, Timestamp};

use crate::spec::MAX_QPS;

/// How long a sleeping end goes without a look at the control connection.
const NAP: Duration = Duration::from_millis(5);

/// Why a request was posted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// A message of the test, or a receive.
    Data,
    /// An empty SEND, which gives the sender more of its window.
    Credit,
    /// A SEND after a WRITE, where the device has no immediates to announce the WRITE with.
    Notice,
    /// A READ, whose completion shows that everything before it has arrived.
    Flush,
}

/// A token is the purpose, above that the lane, and above that a count of messages.
const LANE_SHIFT: u32 = 2;
const COUNT_SHIFT: u32 = LANE_SHIFT + MAX_QPS.ilog2();
const _: () = assert!(MAX_QPS.is_power_of_two());

impl Purpose {
    /// `messages` is how many the lane has posted, this one included. A completion ends the unsignalled requests before
    /// it, of whatever purpose, so it is this count that says how far the lane has got.
    #[inline]
    pub fn token(self, lane: usize, messages: u64) -> u64 {
        messages << COUNT_SHIFT | (lane as u64) << LANE_SHIFT | self as u64
    }
}

#[derive(Clone, Copy, Debug)]
pub enum EventKind {
    /// With it the lane's first `messages` have completed, or on EFA only the last of them.
    Completed { purpose: Purpose, messages: u64 },
    /// `slot` is the inbox's slot that the receive was posted for.
    Received { slot: u64, len: usize, immediate: Option<u32> },
}

#[derive(Clone, Copy, Debug)]
pub struct Event {
    pub lane: usize,
    pub kind: EventKind,
    pub stamp: Option<Timestamp>,
}

pub enum AnyCq {
    Plain(Box<Cq>),
    Stamped(Box<Cq<Timestamp>>),
}

impl AnyCq {
    /// Has timestamps if they are `wanted` and the device has them.
    pub fn new(context: &Context, depth: u32, sleep: bool, wanted: bool, direct: bool) -> Result<Self> {
        let builder = if sleep { context.cq(depth) } else { context.cq(depth).no_channel() };
        let builder = if direct { builder.direct() } else { builder };
        if wanted && context.capabilities().has(Features::TIMESTAMPS) {
            match builder.build_extended() {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                built => return Ok(Self::Stamped(Box::new(built?))),
            }
        }
        Ok(Self::Plain(Box::new(builder.build()?)))
    }

    /// Handles one batch, and returns whether there was one. A failed request is an error.
    #[inline(always)]
    pub fn poll(&mut self, sleep: bool, handle: impl FnMut(Event) -> Result<()>) -> Result<bool> {
        match self {
            Self::Plain(cq) => poll(cq, sleep, |_| None, handle),
            Self::Stamped(cq) => poll(cq, sleep, |done| done.fields().copied(), handle),
        }
    }
}

#[inline(always)]
fn poll<F: Fields>(
    cq: &mut Cq<F>,
    sleep: bool,
    stamp: impl Fn(&Completion<F>) -> Option<Timestamp>,
    mut handle: impl FnMut(Event) -> Result<()>,
) -> Result<bool> {
    let mut any = false;
    for done in if sleep { cq.wait(NAP)? } else { cq.poll()? } {
        done.status()?;
        let kind = match done.op() {
            Op::Recv => EventKind::Received {
                slot: done.token() >> COUNT_SHIFT,
                len: done.written().unwrap_or(done.received()),
                immediate: done.immediate(),
            },
            _ => EventKind::Completed {
                purpose: [Purpose::Data, Purpose::Credit, Purpose::Notice, Purpose::Flush][done.token() as usize & 3],
                messages: done.token() >> COUNT_SHIFT,
            },
        };
        handle(Event { lane: ((done.token() >> LANE_SHIFT) % MAX_QPS) as usize, kind, stamp: stamp(&done) })?;
        any = true;
    }
    Ok(any)
}
