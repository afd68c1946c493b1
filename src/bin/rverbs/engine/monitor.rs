//! Checks the control connection and Ctrl-C during a run, seldom enough to stay out of the figures.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;

use crate::control::{Control, Message, Outcome};
use crate::spec::Length;

/// Between looks while messages flow. A look is a system call or two, which at a million rounds a second is one
/// disturbed round in 100,000.
const WHILE_BUSY: Duration = Duration::from_millis(100);
/// Between looks while nothing flows, which is how a run ends for the side that does not lead it.
const WHILE_IDLE: Duration = Duration::from_millis(1);
/// Between the looks of an end that spins only to keep its CPU awake.
const WHILE_SPINNING: Duration = Duration::from_millis(10);
const SPINS_PER_CLOCK_READING: u32 = 256;
const ANSWERS_PER_CLOCK_READING: u64 = 64;

/// The person at the client.
#[derive(Default)]
pub struct Observer {
    pub interrupt: Arc<AtomicBool>,
    pub bar: Option<ProgressBar>,
    /// The part of the bar that the current run fills.
    pub share: std::ops::Range<u64>,
}

impl Observer {
    #[inline]
    pub fn is_interrupted(&self) -> bool {
        self.interrupt.load(Ordering::Relaxed)
    }
}

pub struct RunMonitor<'a> {
    control: &'a mut Control,
    observer: &'a Observer,
    length: Length,
    pub began: Instant,
    /// How many messages this end has posted.
    pub posted: u64,
    /// How many the peer has, once it is done.
    pub peer_sent: Option<u64>,
    /// The server's, if it came before the client had finished.
    pub peer_outcome: Option<Outcome>,
    cut_short: bool,
    answered: bool,
    looked: Instant,
    spins: u32,
    idle_since: Option<Instant>,
}

impl<'a> RunMonitor<'a> {
    pub fn new(control: &'a mut Control, observer: &'a Observer, length: Length) -> Self {
        let began = Instant::now();
        Self {
            control,
            observer,
            length,
            began,
            posted: 0,
            peer_sent: None,
            peer_outcome: None,
            cut_short: false,
            answered: true,
            looked: began,
            spins: 0,
            idle_since: None,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.control.timeout
    }

    /// The number of messages to post, if that is how the run ends.
    pub fn count(&self) -> Option<u64> {
        if let Length::Count(count) = self.length { Some(count) } else { None }
    }

    /// Whether the time is up, or either end was interrupted.
    #[inline]
    pub fn should_stop(&self, now: Instant) -> bool {
        let time_is_up =
            matches!(self.length, Length::Nanoseconds(length) if now - self.began >= Duration::from_nanos(length));
        time_is_up || self.cut_short || self.observer.is_interrupted()
    }

    /// Notes that something has happened. Returns whether it took time to look around.
    #[inline]
    pub fn busy(&mut self, now: Instant) -> Result<bool> {
        (self.spins, self.idle_since) = (0, None);
        if now - self.looked < WHILE_BUSY {
            return Ok(false);
        }
        self.look(now).map(|()| true)
    }

    /// As [`busy`](Self::busy), for an end that has answered a round and needs no time. Long rounds have idle looks.
    #[inline]
    pub fn has_answered(&mut self) -> Result<()> {
        (self.posted, self.spins, self.idle_since) = (self.posted + 1, 0, None);
        if self.posted.is_multiple_of(ANSWERS_PER_CLOCK_READING) { self.busy(Instant::now()).map(drop) } else { Ok(()) }
    }

    /// Notes that a poll found nothing. Now and then it returns how long that has been so.
    #[inline]
    pub fn idle(&mut self, slept: bool) -> Result<Option<Duration>> {
        self.spins = self.spins.wrapping_add(1);
        if !slept && !self.spins.is_multiple_of(SPINS_PER_CLOCK_READING) {
            return Ok(None);
        }
        let now = Instant::now();
        let since = *self.idle_since.get_or_insert(now);
        if slept || now - since.max(self.looked) >= WHILE_IDLE {
            self.look(now)?;
        }
        Ok(Some(now - since))
    }

    /// For an end that has nothing to do but be read or written: sleeps, or spins, until the peer is done.
    pub fn stand_by(&mut self, spin: bool) -> Result<()> {
        loop {
            self.look(Instant::now())?;
            if self.peer_sent.is_some() {
                return Ok(());
            }
            if !spin {
                self.control.sleep(WHILE_BUSY)?;
            }
            while spin && self.looked.elapsed() < WHILE_SPINNING {
                (0..10_000).for_each(|turn| _ = std::hint::black_box(turn));
            }
        }
    }

    pub fn say_done(&mut self) -> Result<()> {
        self.control.send(&Message::Done { sent: self.posted, cut_short: self.observer.is_interrupted() })
    }

    #[cold]
    fn look(&mut self, now: Instant) -> Result<()> {
        self.looked = now;
        while let Some(message) = self.control.try_recv()? {
            self.answered = true;
            match message {
                Message::Alive => {}
                Message::Done { sent, cut_short } => (self.peer_sent, self.cut_short) = (Some(sent), cut_short),
                Message::Outcome(outcome) => self.peer_outcome = Some(outcome),
                other => return Err(other.instead_of("Done")),
            }
        }
        if let Observer { bar: Some(bar), share, .. } = self.observer {
            let part = match self.length {
                Length::Count(count) => self.posted as f64 / count as f64,
                Length::Nanoseconds(length) => (now - self.began).as_nanos() as f64 / length as f64,
            };
            bar.set_position(share.start + (part.min(1.0) * (share.end - share.start) as f64) as u64);
        }
        self.control.keep_alive(now, &mut self.answered)
    }
}
