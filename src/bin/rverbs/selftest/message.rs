//! One work request of a check: where its bytes lie, and what memory must hold before and after it.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use rdma_verbs::completion::Op;

use crate::pattern;

pub const MOST_SEGMENTS: u32 = 16;
/// The room in a slot beyond its message: a skew of up to 7, the gaps, and a guard at the end.
pub const MARGIN: usize = 64;
const GAP: usize = 3;
/// Fills the bytes of a slot that nothing may touch.
const GUARD: u8 = 0xee;

/// The end that posts a request, and the end that it goes to.
pub const NEAR: usize = 0;
pub const FAR: usize = 1;

/// The type of a request's data. Each takes another branch of the posting code.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Buf,
    Span,
    Spans(u32),
    Inline,
}

#[derive(Clone, Copy)]
pub struct Message {
    pub op: Op,
    pub len: usize,
    pub form: Form,
    pub immediate: bool,
    pub signalled: bool,
    pub solicited: bool,
}

impl Message {
    pub fn new(op: Op, len: usize, form: Form) -> Self {
        Self { op, len, form, immediate: false, signalled: true, solicited: false }
    }

    /// Whether the bytes go from the far end to the near one.
    pub fn fetches(&self) -> bool {
        !matches!(self.op, Op::Send | Op::Write)
    }

    pub fn takes_receive(&self) -> bool {
        self.op == Op::Send || self.immediate
    }

    /// Whether the bytes are in a `Buf` at this end, and not in its region.
    pub fn uses_buf(&self, end: usize) -> bool {
        self.form == Form::Buf && (end == NEAR || self.op == Op::Send)
    }
}

/// A message with its bytes and its slot, which is at the same offset in both ends' regions.
pub struct Placed {
    pub message: Message,
    pub serial: u64,
    pub payload: Vec<u8>,
    pub slot: usize,
    /// Where the payload lies in each end's region.
    pub pieces: [Vec<Range<usize>>; 2],
}

impl Placed {
    pub fn new(message: Message, serial: u64, slot: usize) -> Self {
        let Message { op, len, form, .. } = message;
        let mut payload = vec![0; len];
        pattern::fill(&mut payload, pattern::mix(serial));
        let pieces = [NEAR, FAR].map(|end| {
            let count = match form {
                _ if message.uses_buf(end) => 0,
                Form::Inline if end == NEAR => 0,
                Form::Spans(count) if end == NEAR || op == Op::Send => count as usize,
                _ => 1,
            };
            let is_atomic = matches!(op, Op::FetchAdd | Op::CompareSwap);
            let start = slot + if is_atomic { 8 } else { usize::from(pattern::mix(serial).to_le_bytes()[end] % 8) };
            // The two ends cut a message at different places, and a short one has empty segments.
            let edge = |at: usize| if end == NEAR { len * at / count } else { len * at * at / (count * count) };
            (0..count).map(|at| start + GAP * at + edge(at)..start + GAP * at + edge(at + 1)).collect()
        });
        Self { message, serial, payload, slot, pieces }
    }

    pub fn immediate(&self) -> Option<u32> {
        self.message.immediate.then(|| pattern::mix(!self.serial) as u32)
    }

    /// The word that an atomic finds.
    fn word(&self) -> u64 {
        self.payload.first_chunk().map_or(0, |bytes| u64::from_ne_bytes(*bytes))
    }

    /// What an atomic adds or swaps in.
    pub fn operand(&self) -> u64 {
        pattern::mix(!self.serial)
    }

    /// What a compare-and-swap expects, which one time in three is a bit off.
    pub fn expected(&self) -> u64 {
        self.word() ^ u64::from(self.serial.is_multiple_of(3)) << (self.serial % 64)
    }

    /// The message's bytes at this end before it is posted. At its destination every one of them is wrong.
    pub fn before(&self, end: usize) -> Vec<u8> {
        let is_source = (end == FAR) == self.message.fetches();
        self.payload.iter().map(|&byte| if is_source { byte } else { !byte }).collect()
    }

    /// The same once it has completed.
    pub fn after(&self, end: usize) -> Vec<u8> {
        match (end, self.message.op) {
            (FAR, Op::FetchAdd) => self.word().wrapping_add(self.operand()).to_ne_bytes().into(),
            (FAR, Op::CompareSwap) if self.expected() == self.word() => self.operand().to_ne_bytes().into(),
            _ => self.payload.clone(),
        }
    }

    /// This end's slot with `bytes` in its pieces, and guard bytes around them.
    pub fn image(&self, end: usize, mut bytes: &[u8]) -> Vec<u8> {
        let mut image = vec![GUARD; self.message.len + MARGIN];
        for piece in &self.pieces[end] {
            let (part, rest) = bytes.split_at(piece.len());
            image[piece.start - self.slot..piece.end - self.slot].copy_from_slice(part);
            bytes = rest;
        }
        image
    }
}

impl fmt::Display for Placed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Message { op, len, form, immediate, signalled, .. } = self.message;
        let options = [if immediate { ", immediate" } else { "" }, if signalled { "" } else { ", unsignalled" }];
        write!(f, "request {} ({op} of {len} bytes, {form:?}{})", self.serial, options.concat())
    }
}

pub fn compare(place: &str, found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    ensure!(found.len() == expected.len(), "{place} has {} bytes and should have {}", found.len(), expected.len());
    let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
    let (at, count) = (wrong[0], wrong.len());
    bail!("byte {at} of {place} is {:#04x} and should be {:#04x} ({count} wrong)", found[at], expected[at])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_that_does_not_arrive_or_lands_elsewhere_is_found() {
        for (len, count) in (1..70).flat_map(|len| (1..=MOST_SEGMENTS).map(move |count| (len, count))) {
            let placed = Placed::new(Message::new(Op::Send, len, Form::Spans(count)), len as u64, 256);
            let (before, mut after) = (placed.image(FAR, &placed.before(FAR)), placed.image(FAR, &placed.after(FAR)));
            let error = compare("it", &before, &after).unwrap_err().to_string();
            assert!(error.ends_with(&format!("({len} wrong)")), "{error}");
            assert_eq!(after.split_off(after.len() - 8), [GUARD; 8]);
        }
    }

    #[test]
    fn some_swaps_miss() {
        let swaps = (0..30).map(|serial| Placed::new(Message::new(Op::CompareSwap, 8, Form::Span), serial, 0));
        assert_eq!(swaps.filter(|swap| swap.after(FAR) == swap.before(FAR)).count(), 10);
    }
}
