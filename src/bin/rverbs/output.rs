//! Standard output and standard error, whose readers may leave at any time.

use std::fmt::Display;
use std::io::{ErrorKind, Write, stderr, stdout};

use rustix::event::{PollFd, PollFlags, Timespec};

/// What shells report for a program that wrote to a closed pipe.
pub const READER_LEFT: u8 = 141;

/// Writes a line to standard error, if anyone still reads that.
pub fn note(line: impl Display) {
    let _ = stderr().write_all(format!("{line}\n").as_bytes());
}

/// Whether `error` only says that the reader of standard output has had enough, as `head` does.
pub fn reader_left(error: &anyhow::Error) -> bool {
    let out = stdout();
    let mut fds = [PollFd::new(&out, PollFlags::empty())];
    // A control connection can break in the same way.
    error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        && rustix::event::poll(&mut fds, Some(&Timespec::default())) == Ok(1)
}
