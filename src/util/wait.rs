//! Sleeping on file descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;

use crate::error::{Error, Result};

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

/// Sleeps until one of `fds` is readable, through any signals, and says which are. None is once the time has passed.
pub(crate) fn readable<const N: usize>(fds: [BorrowedFd<'_>; N], deadline: Deadline) -> Result<[bool; N]> {
    let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
    loop {
        let timeout = deadline.remaining().and_then(|left| Timespec::try_from(left).ok());
        match poll(&mut fds, timeout.as_ref()) {
            Ok(_) => return Ok(fds.map(|fd| !fd.revents().is_empty())),
            Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::os(errno.raw_os_error(), "poll", "wait for an event")),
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

/// Makes a call that cannot be resumed, with the signals that have handlers held back from this thread. Those that kill
/// or stop the process still do so at once.
pub(crate) fn uninterrupted(mut call: impl FnMut() -> Result<(), i32>) -> Result<(), i32> {
    loop {
        // SAFETY: zeros are valid for all three structures, which the calls fill. The thread's mask is put back.
        let result = unsafe {
            let (mut handled, mut usual, mut action): (_, _, libc::sigaction) = std::mem::zeroed();
            libc::sigemptyset(&mut handled);
            for signal in 1..=libc::SIGRTMAX() {
                if libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction != libc::SIG_DFL {
                    libc::sigaddset(&mut handled, signal);
                }
            }
            libc::pthread_sigmask(libc::SIG_BLOCK, &handled, &mut usual);
            let result = call();
            libc::pthread_sigmask(libc::SIG_SETMASK, &usual, std::ptr::null_mut());
            result
        };
        if result != Err(libc::EINTR) {
            return result;
        }
    }
}

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true)
        .map_err(|errno| Error::os(errno.raw_os_error(), "ioctl", "make an event descriptor non-blocking"))
}

/// One descriptor that is readable when a descriptor of the kernel's is, or when the crate has rung.
#[derive(Debug)]
pub(crate) struct Bell {
    either: OwnedFd,
    rung: OwnedFd,
}

impl Bell {
    /// Also makes `kernel` non-blocking.
    pub(crate) fn beside(kernel: BorrowedFd<'_>) -> Result<Self> {
        set_nonblocking(kernel)?;
        let make = || {
            let rung = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let either = epoll::create(epoll::CreateFlags::CLOEXEC)?;
            for fd in [kernel, rung.as_fd()] {
                epoll::add(&either, fd, epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
            }
            Ok(Self { either, rung })
        };
        make().map_err(|errno: Errno| {
            Error::os(errno.raw_os_error(), "eventfd or epoll", "create a descriptor to wait on")
        })
    }

    pub(crate) fn ring(&self) {
        // Fails only when the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.rung, &1u64.to_ne_bytes());
    }

    pub(crate) fn silence(&self) {
        // Fails only when it is silent already.
        let _ = rustix::io::read(&self.rung, &mut [0; 8]);
    }

    /// Readable only when rung.
    pub(crate) fn rung(&self) -> BorrowedFd<'_> {
        self.rung.as_fd()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.either.as_fd()
    }
}
