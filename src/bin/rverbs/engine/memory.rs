//! One end's outbox and inbox, and the checking of what lands.

use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Result, ensure};
use rdma_verbs::device::Features;
use rdma_verbs::memory::{Access, Pd, RemoteSlice, Shared};

use super::plan::{Plan, Slots};
use crate::pattern;
use crate::spec::{Kind, Op};

pub struct TestMemory {
    pub outbox: Shared,
    pub inbox: Shared,
    /// Stands in for the outbox when messages go inline.
    pub inline: Vec<u8>,
    pub out_slots: Slots,
    pub in_slots: Slots,
    plan: Plan,
    /// The bytes of a message that the pattern covers. A WRITE ping-pong keeps the last for its flag.
    covered: usize,
    scratch: Vec<u8>,
}

impl TestMemory {
    pub fn new(pd: &Pd, plan: Plan) -> Result<Self> {
        let ([out_bytes, in_bytes], spec) = (plan.bytes(), plan.spec);
        let atomic = if spec.op == Op::Atomic { Access::REMOTE_ATOMIC } else { Access::empty() };
        // Some EFA devices refuse the rights for operations that they lack.
        let can = pd.context().capabilities();
        let right =
            |access, needed| if can.has(Features::SCALABLE) && !can.has(needed) { Access::empty() } else { access };
        let read = right(Access::REMOTE_READ, Features::SCALABLE_READ);
        let write = right(Access::REMOTE_WRITE, Features::SCALABLE_WRITE);
        let covered = spec.size as usize - usize::from(spec.is_ping_pong() && spec.op == Op::Write);
        let mut memory = Self {
            outbox: pd.alloc_shared(out_bytes, read | atomic)?,
            inbox: pd.alloc_shared(in_bytes, read | write)?,
            inline: vec![0; if spec.inline { out_bytes } else { 0 }],
            out_slots: plan.outbox(),
            in_slots: plan.inbox(),
            plan,
            covered,
            scratch: vec![0; if spec.verify { covered } else { 0 }],
        };
        if spec.verify && spec.op == Op::Read && plan.has_outbox() {
            for lane in 0..spec.qps as usize {
                (0..memory.out_slots.count as u64).try_for_each(|slot| memory.fill(lane, slot))?;
            }
        }
        Ok(memory)
    }

    /// What the peer reads or writes.
    pub fn remote(&self) -> RemoteSlice {
        if self.plan.spec.op.fetches() { self.outbox.remote() } else { self.inbox.remote() }
    }

    /// A stream numbers each queue pair's messages apart, and a latency test all together.
    fn key(&self, lane: usize, serial: u64) -> u64 {
        // Not from 0, whose first bytes are those of untouched memory.
        serial.wrapping_add(1) ^ if self.plan.spec.test == Kind::Bandwidth { (lane as u64) << 48 } else { 0 }
    }

    /// Puts a message's pattern in its slot of the outbox.
    pub fn fill(&mut self, lane: usize, serial: u64) -> Result<()> {
        let (offset, key) = (self.out_slots.offset(lane, serial), self.key(lane, serial));
        if self.plan.spec.inline {
            pattern::fill(&mut self.inline[offset..][..self.covered], key);
            return Ok(());
        }
        pattern::fill(&mut self.scratch, key);
        Ok(self.outbox.write_at(offset, &self.scratch)?)
    }

    /// Checks that the inbox's slot for `place` holds what message `serial` should have brought.
    pub fn check(&mut self, lane: usize, place: u64, serial: u64) -> Result<()> {
        self.inbox.read_at(self.in_slots.offset(lane, place), &mut self.scratch)?;
        match self.plan.spec.op {
            Op::Send | Op::Write => pattern::check(&self.scratch, self.key(lane, serial)),
            Op::Read => pattern::check(&self.scratch, self.key(lane, self.out_slots.index(serial) as u64)),
            Op::Atomic => {
                let found = self.scratch.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word));
                ensure!(
                    found == serial,
                    "verification failed: after {serial} additions of 1, the counter held {found}"
                );
                Ok(())
            }
        }
    }

    /// Puts this round's flag in the message.
    #[inline(always)]
    pub fn raise_flag(&mut self, round: u64, verify: bool) -> Result<()> {
        self.raise_inline_flag(round);
        if verify {
            self.outbox.write_at(self.covered, &[Flag::value(round)])?;
        } else {
            self.our_flag(round).raise();
        }
        Ok(())
    }

    /// An inline message is copied as it is posted, so its flag can be raised early.
    #[inline(always)]
    pub fn raise_inline_flag(&mut self, round: u64) {
        if let Some(last) = self.inline.get_mut(self.covered) {
            *last = Flag::value(round);
        }
    }

    #[inline(always)]
    pub fn our_flag(&self, round: u64) -> Flag<'_> {
        Flag::new(&self.outbox, self.covered, round)
    }

    #[inline(always)]
    pub fn their_flag(&self, round: u64) -> Flag<'_> {
        Flag::new(&self.inbox, self.covered, round)
    }
}

/// The last byte of a WRITE ping-pong's message, and what it holds in one round.
pub struct Flag<'a> {
    word: &'a AtomicU64,
    shift: usize,
    value: u8,
}

impl<'a> Flag<'a> {
    /// Never 0, and never the same twice running.
    #[inline(always)]
    fn value(round: u64) -> u8 {
        0x80 | round as u8
    }

    #[inline(always)]
    fn new(region: &'a Shared, offset: usize, round: u64) -> Self {
        Self { word: &region.words()[offset / 8], shift: 8 * (offset % 8), value: Self::value(round) }
    }

    /// Overwrites the bytes beside it too, since a whole word takes no compare-and-swap.
    #[inline(always)]
    pub fn raise(&self) {
        self.word.store(u64::from_ne_bytes([self.value; 8]), Ordering::Release);
    }

    /// Whether it shows within so many looks.
    #[inline(always)]
    pub fn shows(&self, looks: u32) -> bool {
        (0..looks).any(|_| (self.word.load(Ordering::Acquire).to_le() >> self.shift) as u8 == self.value)
    }
}
