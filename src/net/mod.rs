//! Connections that are as easy as sockets, on the crate's public safe API alone.
//!
//! `wire`, `flow` and `invitations` are the protocol, with no device in them. The `engine` runs it on a queue pair, and
//! never waits for the peer. Each call of the program's is an `Operation`, which is stepped on the engine until it is
//! done: by a thread in `blocking`, or by a task in the `tokio` module. `linger` finishes what a drop leaves.

#![forbid(unsafe_code)]

#[path = "engine/arena.rs"]
mod arena;
#[path = "protocol/buffered.rs"]
mod aside;
#[path = "engine/blocking.rs"]
mod blocking;
#[path = "engine/close.rs"]
pub(crate) mod close;
mod connection;
mod engine;
#[path = "protocol/flow.rs"]
mod flow;
#[path = "engine/handshake.rs"]
pub(crate) mod handshake;
#[path = "protocol/receiver.rs"]
mod inbox;
#[path = "protocol/invitations.rs"]
mod invitations;
#[path = "engine/linger.rs"]
mod linger;
#[path = "engine/socket.rs"]
pub(crate) mod link;
mod listener;
#[path = "protocol/message.rs"]
mod message;
mod options;
#[path = "protocol/targets.rs"]
mod places;
#[path = "protocol/payload.rs"]
mod plain;
#[path = "engine/numbered.rs"]
mod queue;
#[path = "engine/messages.rs"]
pub(crate) mod receive;
#[path = "engine/one_sided.rs"]
pub(crate) mod remote;
#[path = "protocol/sender.rs"]
pub(crate) mod send;
#[path = "protocol/zero_copy.rs"]
pub(crate) mod send_from;
#[path = "engine/descriptors.rs"]
pub(crate) mod signals;
#[path = "protocol/sizes.rs"]
mod sizes;
mod stream;
#[path = "engine/waiters.rs"]
pub(crate) mod waiters;
#[path = "protocol/wire.rs"]
mod wire;

pub use connection::Connection;
pub use listener::Listener;
pub use message::Message;
pub use options::ConnectionOptions;
pub use stream::{ReadHalf, Stream, WriteHalf};

use std::ops::{Bound, Range, RangeBounds};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, ErrorKind, Result};

/// Makes an [`Error`] of a kind from a format string.
macro_rules! failure {
    ($kind:ident, $($text:tt)+) => { $crate::net::explain($crate::ErrorKind::$kind, format_args!($($text)+)) };
}

/// Keeps the making of a message out of the code that may need one.
#[cold]
#[inline(never)]
pub(crate) fn explain(kind: ErrorKind, text: std::fmt::Arguments<'_>) -> Error {
    Error::new(kind, text.to_string())
}

pub(crate) use failure;

/// Gives `None` from a step that cannot go on yet.
macro_rules! ready {
    ($option:expr) => {
        match $option {
            Some(value) => value,
            None => return Ok(None),
        }
    };
}
use ready;

/// No code of the program's runs under these locks, so a poisoned one is only passed on by a panic elsewhere.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The error of a system call that was made in order to do `action`.
#[cold]
pub(crate) fn system(cause: impl Into<std::io::Error>, action: &str) -> Error {
    let cause = Error::from(cause.into());
    let (kind, advice) = match cause.kind() {
        ErrorKind::Exhausted => (ErrorKind::Exhausted, "; see the limit on open files, `ulimit -n`"),
        ErrorKind::WouldBlock => (ErrorKind::Exhausted, "; see the limit on threads, `ulimit -u`"),
        kind => (kind, ""),
    };
    cause.retold(kind, format!("cannot {action}: {cause}{advice}"))
}

/// `range` as offsets into a region of `size` bytes.
pub(crate) fn within(range: impl RangeBounds<usize>, size: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&at) => Some(at),
        Bound::Excluded(&at) => at.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(&at) => at.checked_add(1),
        Bound::Excluded(&at) => Some(at),
        Bound::Unbounded => Some(size),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= size => Ok(start..end),
        _ => {
            let (start, end) = (start.unwrap_or(usize::MAX), end.unwrap_or(usize::MAX));
            Err(failure!(OutOfBounds, "the range {start}..{end} does not lie within the region's {size} bytes"))
        }
    }
}
