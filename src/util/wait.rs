//! Blocking on file descriptors until a deadline.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::fd::sleep;
use crate::error::Result;
use crate::sys::os;

/// The moment at which a blocking call gives up, if there is one.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline(Option<Instant>);

impl Deadline {
    pub(crate) fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub(crate) fn remaining(self) -> Option<Duration> {
        self.0.map(|at| at.saturating_duration_since(Instant::now()))
    }

    pub(crate) fn has_passed(self) -> bool {
        self.remaining() == Some(Duration::ZERO)
    }
}

/// Sleeps until one of `fds` is readable, through any signals, and returns which are: none if the deadline passed.
pub(crate) fn readable<const N: usize>(fds: [BorrowedFd<'_>; N], deadline: Deadline) -> Result<[bool; N]> {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    loop {
        sleep(&mut fds, deadline.remaining())?;
        let ready = fds.each_ref().map(|fd| !fd.revents().is_empty());
        if ready.contains(&true) || deadline.has_passed() {
            return Ok(ready);
        }
    }
}

/// Calls `next` whenever `fd` is readable, until it gives something or the time has passed.
pub(crate) fn until<T>(
    fd: BorrowedFd<'_>,
    deadline: Deadline,
    mut next: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    loop {
        let found = next()?;
        if found.is_some() || deadline.has_passed() {
            return Ok(found);
        }
        readable([fd], deadline)?;
    }
}

/// Makes a call that cannot be resumed after a signal, with signal handlers held off. An `EINTR` starts it again.
pub(crate) fn uninterrupted(mut call: impl FnMut() -> Result<(), i32>) -> Result<(), i32> {
    loop {
        let result = os::with_handlers_blocked(&mut call);
        if result != Err(libc::EINTR) {
            return result;
        }
    }
}
