//! The ledger holds the buffers of every work request that the device has been given, until the device is known to
//! have finished with them. `docs/design.md` has the argument.
//!
//! A work queue has a ring of slots, and a request's `wr_id` is the address of its slot. Two roles share the ring, and
//! each is held by one thread at a time through a `&mut`:
//!
//! - The **poster** owns the free slots. It fills the one at `head`, gives the request to the device, and moves `head`.
//! - The **poller** owns the slots that are busy and behind `head`. It empties them.
//!
//! A slot changes hands by a release store to its state, which the other role reads with acquire. Nothing outside this
//! folder can reach a slot, so these calls are the whole protocol:
//!
//! | Call | What it does |
//! |---|---|
//! | [`Cursor::post`], [`Cursor::post_on_window`] | post one request |
//! | [`Poster::batch`], [`BatchPoster::push`], [`BatchPoster::finish`] | post several |
//! | [`Cursor::reach`], then [`Cursor::post_group`] | post several that have no buffers, in one slot |
//! | [`PoolPoster::post`] | posts to a shared receive queue, whose slots are a pool and not a ring |
//! | [`Poller::load`], then [`Completions`] | turn the device's entries into completions |
//! | [`Ledger::close`], a [`Notice`], then [`Reclaimer::flush`] | get back what a stopped queue will never report |
//!
//! The ring has one slot more than the queue is deep, and the poster moves on only to a free slot. Each request takes
//! one step round the ring. In a batch, unsignalled requests and the signalled one after them share the first of their
//! slots. The other slots stay free, and the poster cannot reach them again before the first has been emptied. A
//! group of READs or WRITEs shares its first slot in the same way.
//!
//! On EFA, requests complete in any order and are all signalled. There the ring serves as a pool: when the next slot is
//! still busy, [`Poster::make_room`] moves a free one to that place.
//!
//! An unsignalled request's `wr_id` is that of a *marker* outside the ring. So only the completion of a later
//! signalled request can hand its buffers back, and its own error completion frees nothing.

mod attachments;
mod batch;
mod binding;
mod capacity;
#[cfg(all(test, loom))]
mod interleavings;
mod poller;
mod poster;
mod reclaim;
mod ring;
mod state;
mod sync;

pub(crate) use attachments::{Attachments, Hold};
pub(crate) use batch::{BatchPoster, Listed, Step};
pub(crate) use binding::{Binding, OpenWindows};
pub(crate) use capacity::{Capacity, Reservation};
pub use poller::Completions;
pub(crate) use poller::{Abandoned, Poller};
pub(crate) use poster::{Cursor, NoRoom, PoolPoster, PostFailure, Poster, QueuePair, Record, Room, Ticket};
pub(crate) use reclaim::{Notice, Progress, Reclaimer, SharedReservation};
pub(crate) use ring::{ID_STEP, Ledger, Owner, Unclaimed};
pub(crate) use state::Uses;
