//! The sizes that let a sender always be as far ahead of the reader as the documentation promises.
//!
//! Credit returns in batches, and a reader may stop just short of one. So the slots and the window's ring hold that
//! allowance plus a batch.

use super::flow::SPARE_RECEIVES;
use super::wire::{ALIGN, HEADER_LEN, SLOT_SIZES, WINDOWS};

/// How many messages the peer can be ahead.
const MESSAGES: u16 = 20;
/// A piece is at most this fraction of the sender's window.
const PIECES: u16 = 4;
/// The frames that those messages take if they fill a window. Besides one each, they are cut where a piece is full, at
/// the end of the ring, and where a stream's reader has stopped.
const FRAMES: u16 = MESSAGES + (PIECES - 1) + 2;
/// What the hello announces. A batch of credit is half of the slots.
pub const SLOTS: u16 = 20;
pub const SLACK: u16 = FRAMES + (SLOTS / 2 - 1) - SLOTS;
pub const RECEIVES: u32 = (SLOTS + SLACK + SPARE_RECEIVES) as u32;
pub const SLOT_SIZE: usize = 1024;
/// The receives that a side adds before it first asks for more: for one `Grant`, and for the `Credit`s of two windows.
pub const ASKING_RECEIVES: u32 = 8;
/// The most receives of a connection that grows.
pub const MAX_RECEIVES: u32 = 128;
/// The slots that a side adds with its first `Grant`. It adds one more receive, for the `Switch`.
pub const GRANTED_SLOTS: u32 = MAX_RECEIVES - RECEIVES - ASKING_RECEIVES - 1;
/// Each `Grant` multiplies the window by the first of these, until it is the second times its first size.
pub const GROWTH_STEP: usize = 4;
pub const MAX_GROWTH: usize = 16;
/// Registration counts whole pages, of at least this size.
const PAGE: usize = 4096;

/// The ring for a `window`. Each piece is padded, and a batch of credit is a quarter of the ring.
pub fn ring(window: usize) -> usize {
    let needed = window + usize::from(FRAMES + 1) * ALIGN;
    (needed + needed.div_ceil(3)).next_multiple_of(PAGE).min(*WINDOWS.end())
}

/// Without a ring, the slots hold the `window`.
pub fn slot_without_ring(window: usize) -> usize {
    (HEADER_LEN + window.div_ceil(FRAMES.into())).next_multiple_of(ALIGN).clamp(SLOT_SIZE, *SLOT_SIZES.end())
}

/// The arena that plain slices are sent from, at first and at its full size, which holds two pieces.
pub fn staging(window: usize) -> (usize, usize) {
    (PAGE, 2 * window.div_ceil(PIECES.into()))
}

/// Likewise the arena that READs into plain slices pass through. At first it leaves room in its page for the probe
/// target.
pub fn read_arena(window: usize) -> (usize, usize) {
    (PAGE - 2 * ALIGN, (window / 16).saturating_sub(2 * ALIGN))
}
