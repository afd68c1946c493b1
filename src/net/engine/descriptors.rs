//! The three descriptors that a connection sleeps on: its completion channel, its rdma_cm channel and a timerfd.
//!
//! The timerfd does the work of an eventfd too: setting it to expire at once wakes whoever watches it. Further
//! descriptors are made only on demand: an epoll set for an event loop, and an eventfd for a thread that cannot have
//! the timerfd.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use crate::cm::EventChannel;
use crate::cq::CompletionChannel;
use crate::device::Context;
use crate::error::Result;
use crate::util::fd::{Epoll, EventFd, Timer, sleep};
use crate::util::{lock, trace};

/// How often a waiter looks for itself if no descriptor will wake it.
pub const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Which of the two channels are readable.
#[derive(Clone, Copy, Debug)]
pub struct Readable {
    pub completions: bool,
    pub events: bool,
    /// Whether the caller is the thread that sleeps on the timerfd.
    has_timer: bool,
}

impl Readable {
    pub fn seen_by(self, sleeper: &Sleeper) -> Self {
        Self { has_timer: matches!(sleeper, Sleeper::Timer), ..self }
    }
}

/// The reasons for the timerfd to be readable, and who watches it.
#[derive(Default)]
struct TimerState {
    deadline: Option<Instant>,
    /// Whether it has been used as a waker since the engine last looked.
    is_woken: bool,
    /// Whether an event loop should make a call again.
    is_signalled: bool,
    has_event_loop: bool,
    /// Whether that loop has to make do without an epoll set, and so is woken at intervals.
    is_periodic: bool,
    has_thread: bool,
    /// The eventfds of other threads, each with whether a thread is sleeping on it.
    event_fds: Vec<(Arc<ThreadWaker>, bool)>,
}

/// The timerfd. As a waker it serves one sleeping thread, and the completion channel's own events.
struct SharedTimer {
    fd: Timer,
    state: Mutex<TimerState>,
}

impl SharedTimer {
    fn update<T>(&self, change: impl FnOnce(&mut TimerState) -> T) -> T {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        self.program(&state);
        result
    }

    fn program(&self, state: &TimerState) {
        let now = (state.is_woken || state.is_signalled && state.has_event_loop).then_some(Duration::ZERO);
        self.fd.set([now, state.time_left(), state.is_periodic.then_some(POLL_INTERVAL)].into_iter().flatten().min());
    }
}

impl TimerState {
    fn time_left(&self) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }
}

impl Wake for SharedTimer {
    fn wake(self: Arc<Self>) {
        self.update(|state| {
            state.is_woken = true;
            state.event_fds.iter().filter(|&&(_, is_used)| is_used).for_each(|(fd, _)| fd.0.set());
        });
    }
}

pub struct ThreadWaker(EventFd);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.set();
    }
}

/// How one sleeping thread is woken when another thread has changed the engine.
pub enum Sleeper {
    Timer,
    EventFd(usize, Arc<ThreadWaker>),
    /// No descriptor was left, so it wakes at intervals.
    Periodic,
}

pub struct Descriptors {
    pub completions: CompletionChannel,
    events: EventChannel,
    timer: Arc<SharedTimer>,
    /// All three in one, once an event loop has asked for that. `None` if it could not be made.
    all: OnceLock<Option<Epoll>>,
}

impl Descriptors {
    pub fn new(context: &Context, events: EventChannel) -> Result<Self> {
        let timer = Arc::new(SharedTimer { fd: Timer::new()?, state: Mutex::default() });
        Ok(Self {
            completions: context.create_channel_with(timer.clone().into())?,
            events,
            timer,
            all: OnceLock::new(),
        })
    }

    pub fn each(&self) -> [BorrowedFd<'_>; 3] {
        [self.completions.as_fd(), self.events.as_fd(), self.timer.fd.as_fd()]
    }

    /// Adds all three to `set`, or none.
    pub fn add_to(&self, set: &Epoll, key: u64) -> Result<()> {
        self.each().iter().try_for_each(|fd| set.add(fd, key)).inspect_err(|_| self.remove_from(set))
    }

    pub fn remove_from(&self, set: &Epoll) {
        self.each().iter().for_each(|fd| set.remove(fd));
    }

    /// Has the timer expire once, or with `None` never.
    pub fn set_timer(&self, after: Option<Duration>) {
        self.timer.update(|state| state.deadline = after.and_then(|after| Instant::now().checked_add(after)));
    }

    /// Makes the descriptor of an event loop readable, with a new edge, or ends that.
    pub fn signal(&self, is_signalled: bool) {
        let mut state = lock(&self.timer.state);
        state.is_signalled = is_signalled;
        if state.has_event_loop {
            self.timer.program(&state);
        }
    }

    /// Returns whether the timer has expired, and whether it has been used as a waker.
    pub fn take_timer(&self, readable: Readable) -> (bool, bool) {
        let mut state = lock(&self.timer.state);
        let (has_expired, was_woken) = (state.time_left() == Some(Duration::ZERO), state.is_woken);
        if has_expired || was_woken || state.is_periodic {
            state.deadline.take_if(|_| has_expired);
            // Another thread that is asleep on the timerfd must still find it readable.
            state.is_woken &= state.has_thread && !readable.has_timer;
            self.timer.program(&state);
        }
        (has_expired, was_woken)
    }

    /// The channels that are readable now.
    pub fn readable(&self) -> Result<Readable> {
        self.poll(None, Some(Duration::ZERO)).map(|(readable, _)| readable)
    }

    fn poll(&self, third: Option<BorrowedFd<'_>>, timeout: Option<Duration>) -> Result<(Readable, bool)> {
        let [completions, events, timer] = self.each();
        let mut fds =
            [completions, events, third.unwrap_or(timer)].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        sleep(&mut fds[..2 + usize::from(third.is_some())], timeout)?;
        let [completions, events, third] = fds.map(|fd| !fd.revents().is_empty());
        Ok((Readable { completions, events, has_timer: false }, third))
    }

    /// Gives the calling thread a way to be woken, until [`remove_sleeper`](Self::remove_sleeper).
    pub fn add_sleeper(&self) -> (Sleeper, Waker) {
        let state = &mut *lock(&self.timer.state);
        if !state.has_event_loop && !std::mem::replace(&mut state.has_thread, true) {
            return (Sleeper::Timer, self.timer.clone().into());
        }
        let index = state.event_fds.iter().position(|&(_, is_used)| !is_used).unwrap_or_else(|| {
            let index = state.event_fds.len();
            state.event_fds.extend(EventFd::new().map(|fd| (Arc::new(ThreadWaker(fd)), false)));
            index
        });
        let Some((fd, is_used)) = state.event_fds.get_mut(index) else {
            return (Sleeper::Periodic, Waker::noop().clone());
        };
        *is_used = true;
        (Sleeper::EventFd(index, fd.clone()), fd.clone().into())
    }

    pub fn remove_sleeper(&self, sleeper: Sleeper) {
        let mut state = lock(&self.timer.state);
        match sleeper {
            Sleeper::Timer => state.has_thread = false,
            Sleeper::EventFd(index, _) => state.event_fds[index].1 = false,
            Sleeper::Periodic => {}
        }
    }

    /// Sleeps until a channel is readable, the timer is due, `sleeper` is woken, `timeout` has passed or a signal
    /// comes.
    pub fn wait(&self, sleeper: &Sleeper, timeout: Option<Duration>) -> Result<Readable> {
        let (fd, limit) = match sleeper {
            Sleeper::Timer => (Some(self.timer.fd.as_fd()), None),
            Sleeper::EventFd(_, fd) => (Some(fd.0.as_fd()), lock(&self.timer.state).time_left()),
            Sleeper::Periodic => (None, Some(POLL_INTERVAL)),
        };
        let (readable, is_woken) = self.poll(fd, timeout.into_iter().chain(limit).min())?;
        if let (Sleeper::EventFd(_, fd), true) = (sleeper, is_woken) {
            fd.0.clear();
        }
        Ok(readable)
    }
}

/// One descriptor for an event loop. This cannot fail, so without a free descriptor the loop gets the timerfd alone,
/// which then expires at intervals.
impl AsFd for Descriptors {
    fn as_fd(&self) -> BorrowedFd<'_> {
        let all = self.all.get_or_init(|| {
            let all = Epoll::new().and_then(|set| self.add_to(&set, 0).map(|()| set));
            if let Err(_error) = &all {
                trace!(warn, error = %_error, "an event loop will be woken at intervals");
            }
            self.timer.update(|state| (state.has_event_loop, state.is_periodic) = (true, all.is_err()));
            all.ok()
        });
        all.as_ref().map_or(self.timer.fd.as_fd(), Epoll::as_fd)
    }
}
