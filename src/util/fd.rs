//! File descriptors that exist only to become readable: eventfds, timers and epoll sets.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use super::fork::generation;
use crate::error::{Error, Result};

/// A flag that can be waited for: it is readable from [`set`](Self::set) until [`clear`](Self::clear).
#[derive(Debug)]
pub(crate) struct EventFd(OwnedFd);

impl EventFd {
    pub(crate) fn new() -> Result<Self> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        made.map(Self).map_err(|errno| Error::system(errno, "create an eventfd"))
    }

    pub(crate) fn set(&self) {
        // Fails only when the counter is full, and then the descriptor is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn clear(&self) {
        // Fails only when the flag is clear already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

/// A one-shot timerfd. It is readable from its expiry until it is asked or set again.
#[derive(Debug)]
pub(crate) struct Timer(OwnedFd, u16);

impl Timer {
    pub(crate) fn new() -> Result<Self> {
        let made = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK);
        made.map(|fd| Self(fd, generation())).map_err(|errno| Error::system(errno, "create a timer"))
    }

    /// Sets the timer to expire once, or with `None` never. A forked child leaves its parent's timer alone.
    pub(crate) fn set(&self, after: Option<Duration>) {
        if self.1 != generation() {
            return;
        }
        let never = Timespec::default();
        let after = after.and_then(|after| Timespec::try_from(after.max(Duration::from_nanos(1))).ok());
        let setting = Itimerspec { it_interval: never, it_value: after.unwrap_or(never) };
        // Fails only for a time that is out of range, which never comes.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    /// Returns true once for each expiry.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_expired(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

/// A level-triggered epoll set. It is readable while any of its members is.
#[derive(Debug)]
pub(crate) struct Epoll(OwnedFd);

impl Epoll {
    pub(crate) fn new() -> Result<Self> {
        let made = epoll::create(epoll::CreateFlags::CLOEXEC);
        made.map(Self).map_err(|errno| Error::system(errno, "create an epoll set"))
    }

    pub(crate) fn add(&self, fd: impl AsFd, key: u64) -> Result<()> {
        let added = epoll::add(&self.0, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN);
        added.map_err(|errno| Error::system(errno, "add a descriptor to an epoll set"))
    }

    pub(crate) fn remove(&self, fd: impl AsFd) {
        // Fails only if `fd` is not in the set.
        let _ = epoll::delete(&self.0, fd);
    }

    /// The keys of up to 64 members that are readable now. Repeated calls take the members in turn.
    pub(crate) fn readable(&self) -> Result<Vec<u64>> {
        let mut events = Vec::with_capacity(64);
        match epoll::wait(&self.0, rustix::buffer::spare_capacity(&mut events), Some(&Timespec::default())) {
            Ok(_) | Err(Errno::INTR) => Ok(events.iter().map(|event| { event.data }.u64()).collect()),
            Err(errno) => Err(Error::system(errno, "look at an epoll set")),
        }
    }
}

/// An event descriptor of the kernel's, joined with an [`EventFd`] for events that the crate makes up or has already
/// read. It is readable while either is.
#[derive(Debug)]
pub(crate) struct Notifier(Epoll, EventFd);

impl Notifier {
    /// Also makes `kernel` non-blocking.
    pub(crate) fn beside(kernel: BorrowedFd<'_>) -> Result<Self> {
        set_nonblocking(kernel)?;
        let (own, both) = (EventFd::new()?, Epoll::new()?);
        both.add(kernel, 0)?;
        both.add(&own, 0)?;
        Ok(Self(both, own))
    }

    pub(crate) fn set(&self) {
        self.1.set();
    }

    pub(crate) fn clear(&self) {
        self.1.clear();
    }

    /// The half that is readable only after [`set`](Self::set).
    pub(crate) fn event_fd(&self) -> BorrowedFd<'_> {
        self.1.as_fd()
    }
}

macro_rules! as_fd {
    ($($type:ty),*) => {$(
        impl AsFd for $type {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.as_fd()
            }
        }
    )*};
}
as_fd!(EventFd, Timer, Epoll, Notifier);

pub(crate) fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|errno| Error::system(errno, "make an event descriptor non-blocking"))
}

/// Sleeps until one of `fds` is ready, the timeout has passed or a signal has arrived.
pub(crate) fn sleep(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    match poll(fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(Error::system(errno, "wait for an event")),
    }
}
