//! The descriptors that a connection sleeps on.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};
use rustix::io::Errno;
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime};

use super::system;
use crate::cm::EventChannel;
use crate::cq::CompletionChannel;
use crate::error::Result;

/// A descriptor that is readable from when it is rung until it is silenced.
#[derive(Debug)]
pub struct Bell(OwnedFd);

impl Bell {
    pub fn new() -> Result<Self> {
        let made = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        made.map(Self).map_err(|errno| system(errno, "create an eventfd"))
    }

    pub fn ring(&self) {
        // Fails only when the counter is full, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // Fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A descriptor that is readable from when its time has passed until it is asked or set again.
#[derive(Debug)]
pub struct Timer(OwnedFd);

impl Timer {
    pub fn new() -> Result<Self> {
        let made = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK);
        made.map(Self).map_err(|errno| system(errno, "create a timer"))
    }

    /// Sets it to expire once, or never.
    pub fn set(&self, after: Option<Duration>) {
        let never = Timespec::default();
        let after = after.and_then(|after| Timespec::try_from(after.max(Duration::from_nanos(1))).ok());
        let setting = Itimerspec { it_interval: never, it_value: after.unwrap_or(never) };
        // Fails only for a time that is out of range, which never comes.
        let _ = timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &setting);
    }

    /// True once for each expiry.
    pub fn has_expired(&self) -> bool {
        rustix::io::read(&self.0, &mut [0; 8]).is_ok()
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// One descriptor that is readable while any of several is.
#[derive(Debug)]
pub struct Set(OwnedFd);

impl Set {
    pub fn new() -> Result<Self> {
        epoll::create(epoll::CreateFlags::CLOEXEC).map(Self).map_err(|errno| system(errno, "create an epoll set"))
    }

    pub fn add(&self, fd: impl AsFd, key: u64) -> Result<()> {
        let added = epoll::add(&self.0, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN);
        added.map_err(|errno| system(errno, "add a descriptor to an epoll set"))
    }

    /// The keys of some that are readable now. Repeated calls get round to all.
    pub fn readable(&self) -> Result<Vec<u64>> {
        let mut events = Vec::with_capacity(64);
        match epoll::wait(&self.0, spare_capacity(&mut events), Some(&Timespec::default())) {
            Ok(_) | Err(Errno::INTR) => Ok(events.iter().map(|event| { event.data }.u64()).collect()),
            Err(errno) => Err(system(errno, "look at an epoll set")),
        }
    }

    pub fn remove(&self, fd: impl AsFd) {
        // Fails only if it is not in the set.
        let _ = epoll::delete(&self.0, fd);
    }
}

impl AsFd for Set {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Sleeps until one of `fds` is readable, the time has passed or a signal has come.
pub fn sleep(fds: &mut [PollFd<'_>], timeout: Option<Duration>) -> Result<()> {
    match poll(fds, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(errno) => Err(system(errno, "wait for a connection")),
    }
}

/// Which of the [`Signals`] are readable.
#[derive(Clone, Copy, Debug)]
pub struct Raised {
    pub completions: bool,
    pub events: bool,
    pub timer: bool,
}

/// Everything that can move a connection on.
#[derive(Debug)]
pub struct Signals {
    pub completions: CompletionChannel,
    events: EventChannel,
    pub timer: Timer,
    /// For the program's event loop, when one call has found what another is waiting for.
    pub bell: Bell,
    /// All four.
    pub all: Set,
}

impl Signals {
    pub fn new(completions: CompletionChannel, events: EventChannel) -> Result<Self> {
        let (timer, bell, all) = (Timer::new()?, Bell::new()?, Set::new()?);
        [completions.as_fd(), events.as_fd(), timer.as_fd(), bell.as_fd()].iter().try_for_each(|fd| all.add(fd, 0))?;
        Ok(Self { completions, events, timer, bell, all })
    }

    /// Sleeps as [`sleep`] does, on the device, the timer and `also`.
    pub fn wait(&self, also: Option<&Bell>, timeout: Option<Duration>) -> Result<Raised> {
        let fds =
            [self.completions.as_fd(), self.events.as_fd(), self.timer.as_fd(), also.unwrap_or(&self.bell).as_fd()];
        let mut fds = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        sleep(&mut fds[..3 + usize::from(also.is_some())], timeout)?;
        let [completions, events, timer, rung] = fds.map(|fd| !fd.revents().is_empty());
        if let Some(bell) = also.filter(|_| rung) {
            bell.silence();
        }
        Ok(Raised { completions, events, timer })
    }
}
