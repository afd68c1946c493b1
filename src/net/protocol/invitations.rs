//! Targets that a receiver has named ahead of their messages.

use std::collections::VecDeque;

use crate::memory::RemoteSlice;

/// How many invitations can be open at once.
pub const INVITATIONS: usize = 4;

/// The open invitations of one direction. Both sides keep a copy, from the frames that they send and receive.
#[derive(Debug, Default)]
pub struct Invitations {
    /// How many messages are complete, which is the number of the next.
    next: u64,
    /// Each target with the number of its message, in rising order.
    open: VecDeque<(u64, RemoteSlice)>,
}

impl Invitations {
    pub fn next(&self) -> u64 {
        self.next
    }

    /// Whether the message with this number may be invited now.
    pub fn allows(&self, message: u64) -> bool {
        self.open.len() < INVITATIONS && self.open.back().is_none_or(|&(last, _)| last < message)
    }

    pub fn open(&mut self, message: u64, target: RemoteSlice) {
        self.open.push_back((message, target));
    }

    /// Where the next message can go, if it is invited and `len` bytes fit.
    pub fn target(&self, len: u64) -> Option<RemoteSlice> {
        let (_, target) = self.open.iter().find(|&&(message, _)| message == self.next)?;
        target.slice(..usize::try_from(len).ok()?).ok()
    }

    /// A message has ended with its last piece. Its invitation stays open, as the sender may not have seen it.
    #[inline(always)]
    pub fn sent_in_pieces(&mut self) {
        self.next += 1;
    }

    /// A message has been written to a target. So the sender has read the frame that named it, and every earlier one.
    pub fn written(&mut self) {
        self.next += 1;
        self.open.retain(|&(message, _)| message >= self.next);
    }
}
