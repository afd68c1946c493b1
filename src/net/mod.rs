//! Connections that are as easy as sockets, on the crate's public safe API alone.
//!
//! `wire`, `flow` and `invitations` are the protocol, with no device in them. The `engine` runs it on a queue pair, and
//! never waits for the peer. Each call of the program's is an `Operation`, which is stepped on the engine until it is
//! done: by a thread in `blocking`, or by a task in the `tokio` module. `linger` finishes what a drop leaves.

#![forbid(unsafe_code)]

mod arena;
mod aside;
mod blocking;
pub(crate) mod close;
mod connection;
mod engine;
mod flow;
pub(crate) mod handshake;
mod inbox;
mod invitations;
mod linger;
pub(crate) mod link;
mod listener;
mod message;
mod options;
mod places;
mod plain;
mod queue;
pub(crate) mod receive;
pub(crate) mod remote;
pub(crate) mod send;
pub(crate) mod send_from;
pub(crate) mod signals;
mod sizes;
mod stream;
pub(crate) mod waiters;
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
