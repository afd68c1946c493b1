//! What one end does in a test, and the memory and queues that takes.

use crate::spec::{Kind, Op, Spec};

/// Slots start on cache lines of their own.
const ALIGN: usize = 64;
/// Room for credits in both queues. A window is at most four credits.
pub const CREDITS: u32 = 8;
/// A ping-pong needs one receive. The rest let it be replaced after the answer has left.
const PING_PONG_RECEIVES: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Client,
    Server,
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub spec: Spec,
    pub role: Role,
    /// This end posts the test's messages.
    pub posts: bool,
    /// The peer does.
    pub peer_posts: bool,
}

/// The slots of one region. Without `--verify` nobody looks at the bytes, so every message uses the same slot.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    /// For each queue pair.
    pub count: usize,
    stride: usize,
    /// From one queue pair's slots to the next's; 0 when they share them.
    lane_stride: usize,
}

impl Slots {
    #[inline]
    pub fn index(&self, serial: u64) -> usize {
        if self.count == 1 { 0 } else { (serial % self.count as u64) as usize }
    }

    #[inline]
    pub fn offset(&self, lane: usize, serial: u64) -> usize {
        lane * self.lane_stride + self.index(serial) * self.stride
    }

    fn bytes(&self, lanes: usize) -> usize {
        (lanes - 1) * self.lane_stride + self.count * self.stride
    }
}

impl Plan {
    /// `spec` has passed its check.
    pub fn new(spec: Spec, role: Role) -> Self {
        let (both, client) = (spec.both || spec.is_ping_pong(), role == Role::Client);
        Self { spec, role, posts: both || client, peer_posts: both || !client }
    }

    /// Whether the receiver handles each message of a stream, and so paces the sender with credits.
    pub fn is_credited(&self) -> bool {
        let Spec { test, op, verify, .. } = self.spec;
        test == Kind::Bandwidth && (op == Op::Send || op == Op::Write && verify)
    }

    /// How far the sender may run ahead of the receiver.
    pub fn window(&self) -> u32 {
        2 * self.spec.depth
    }

    /// The messages that one credit stands for.
    pub fn credit(&self) -> u32 {
        self.spec.depth.div_ceil(2)
    }

    pub fn receives(&self) -> u32 {
        match self.is_credited() {
            true if self.peer_posts => self.window() + CREDITS,
            true => CREDITS,
            false if self.spec.op == Op::Send => PING_PONG_RECEIVES,
            false => 0,
        }
    }

    /// The crate signals by itself when half of a queue has gone unsignalled, so there is room for twice the interval.
    pub fn sends(&self) -> u32 {
        let Spec { op, depth, signal, verify, .. } = self.spec;
        let with_notice = if op == Op::Write && verify { 2 } else { 1 };
        CREDITS + 2 + if self.posts { with_notice * depth.max(2 * signal) } else { 0 }
    }

    /// Where data is taken from, at either end.
    pub fn outbox(&self) -> Slots {
        self.slots(match self.spec.op {
            Op::Atomic => 1,
            // One more than the slots it lands in, so that each READ brings other bytes than the one it replaces.
            Op::Read => self.in_flight() + 1,
            Op::Send | Op::Write => self.in_flight(),
        })
    }

    /// Where data lands, at either end.
    pub fn inbox(&self) -> Slots {
        self.slots(match self.spec.op {
            Op::Send if self.is_credited() => self.window() + CREDITS,
            Op::Write if self.is_credited() => self.window(),
            _ => self.in_flight(),
        })
    }

    pub fn has_outbox(&self) -> bool {
        if self.spec.op.fetches() { self.peer_posts } else { self.posts }
    }

    pub fn has_inbox(&self) -> bool {
        if self.spec.op.fetches() { self.posts } else { self.peer_posts }
    }

    /// The sizes of this end's outbox and inbox. Each ends with a spare cache line, for what is not test data.
    pub fn bytes(&self) -> [usize; 2] {
        let boxes = [(self.has_outbox(), self.outbox()), (self.has_inbox(), self.inbox())];
        boxes.map(|(has, slots)| ALIGN + if has { slots.bytes(self.spec.qps as usize) } else { 0 })
    }

    /// All that this end allocates for data: those two, and the copies that it verifies in and sends inline from.
    pub fn memory(&self) -> u64 {
        let [outbox, inbox] = self.bytes().map(|bytes| bytes as u64);
        outbox + inbox + if self.spec.verify { self.spec.size } else { 0 } + if self.spec.inline { outbox } else { 0 }
    }

    fn in_flight(&self) -> u32 {
        if self.spec.test == Kind::Latency { 1 } else { self.spec.depth }
    }

    fn slots(&self, verified: u32) -> Slots {
        let Spec { test, size, verify, .. } = self.spec;
        let (count, stride) = (if verify { verified as usize } else { 1 }, (size as usize).next_multiple_of(ALIGN));
        Slots { count, stride, lane_stride: if verify && test == Kind::Bandwidth { count * stride } else { 0 } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::tests::PLAIN;

    #[test]
    fn a_whole_window_of_credits_fits_at_every_depth() {
        for depth in 1..=4096 {
            let plan = Plan::new(Spec { op: Op::Send, depth, ..PLAIN }, Role::Client);
            assert!(plan.window() / plan.credit() <= CREDITS / 2);
            // A full batch can be posted while the receiver owes just under one credit.
            assert!(plan.window() - (plan.credit() - 1) >= depth);
        }
    }

    #[test]
    fn only_verifying_needs_a_slot_for_each_message() {
        let bytes = |verify, role| Plan::new(Spec { size: 100, qps: 3, verify, ..PLAIN }, role).bytes();
        assert_eq!(bytes(false, Role::Client), [128 + 64, 64]);
        assert_eq!(bytes(true, Role::Client), [3 * 16 * 128 + 64, 64]);
        assert_eq!(bytes(true, Role::Server), [64, 3 * 32 * 128 + 64]);
    }
}
