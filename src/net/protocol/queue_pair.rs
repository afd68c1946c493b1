//! What the protocol needs of a reliable queue pair and of registered memory.

use std::ops::{Deref, Range};

use super::message::SHORT;
use super::payload::Payload;
use crate::error::Result;
use crate::memory::RemoteSlice;

/// How the peer learns of a WRITE.
#[derive(Clone, Copy)]
pub enum Notice<'a> {
    Immediate(u32),
    /// A SEND of this frame follows the WRITE.
    Frame(&'a [u8]),
}

/// Carries frames and WRITEs to the peer, in order.
///
/// No method waits. One that posts returns `Ok(false)`, and posts nothing, while it has no memory to stage the bytes
/// in.
pub trait QueuePair {
    /// The buffer of one receive.
    type Buf: Deref<Target = [u8]>;
    type Region: Region;

    /// Whether the send queue has room for the two work requests that a piece may take.
    fn has_room(&self) -> bool;

    /// Whether it has room for one, counting the reserve that pieces leave free.
    fn has_control_room(&self) -> bool;

    fn has_immediates(&self) -> bool;

    /// How many work requests have been posted.
    fn posted(&self) -> u64;

    /// Whether the first `count` work requests have succeeded.
    fn has_completed(&self, count: u64) -> bool;

    /// How many of `len` unregistered bytes to post at once.
    fn piece_len(&mut self, len: usize) -> usize;

    /// The longest frame for which [`send`](Self::send) needs no staging memory.
    fn max_inline(&self) -> usize;

    /// Posts a SEND of `head` and the first `len` bytes of `data`.
    fn send(&mut self, head: &[u8], data: &impl Payload, len: usize) -> Result<bool>;

    /// The same, for a frame of at most [`max_inline`](Self::max_inline) bytes.
    fn send_inline(&mut self, head: &[u8], data: &impl Payload, len: usize) -> Result<()> {
        self.send(head, data, len).map(drop)
    }

    /// Posts a WRITE that fills `to` from the start of `data`.
    fn write(&mut self, data: &impl Payload, to: RemoteSlice, notice: Notice<'_>) -> Result<bool>;

    /// Marks the last work request as one that a flush need not wait for.
    fn mark_overhead(&mut self);

    /// The first bytes after a frame's header. Those past the frame's end mean nothing.
    fn short_body(buf: &mut Self::Buf) -> &[u8; SHORT];

    /// Posts again the receive of a frame that uses no slot.
    fn repost(&mut self, buf: Self::Buf);

    /// Keeps the receive of a data frame that has been read, for [`repost_kept`](Self::repost_kept).
    fn keep(&mut self, buf: Self::Buf);

    /// Posts the receives that have been kept, all at once.
    fn repost_kept(&mut self);

    /// Posts `count` more receives, if the memory for them can be had.
    fn add_receives(&mut self, count: u32) -> bool;

    /// A window of `len` bytes that will replace the present one, if the memory can be had.
    fn alloc_window(&mut self, len: usize) -> Option<Self::Region>;

    /// Fits the staging memory to a window of the peer's that is now `factor` times its first size.
    fn scale_staging(&mut self, factor: usize);
}

/// Memory that the peer can WRITE.
pub trait Region: Clone {
    fn remote(&self) -> RemoteSlice;

    fn is_same(&self, other: &Self) -> bool;

    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()>;

    fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()>;
}

/// A message in registered memory, which the device reads in place. Ranges count from the start of the message.
pub trait Source<Q> {
    /// Whether the bytes cannot change while the device reads them.
    const IMMUTABLE: bool;
    /// The most bytes in one WRITE.
    const MAX_WRITE: usize;

    /// Posts a SEND of `head` and the bytes in `range`.
    fn send(&mut self, qp: &mut Q, head: &[u8], range: Range<usize>) -> Result<bool>;

    /// Posts a WRITE of `range`, and then a SEND of `frame` if there is one.
    fn write(&mut self, qp: &mut Q, range: Range<usize>, to: RemoteSlice, frame: Option<&[u8]>) -> Result<bool>;
}
