//! The conversation between a client and its server, over TCP or over a queue pair of its own.

mod message;
mod rdma;
mod tcp;
mod wire;

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use rustix::event::{PollFd, PollFlags};

pub use self::message::{Message, Offer, Outcome, Preferences};
pub use self::rdma::{RdmaWire, greeting, ticket};
pub use self::tcp::TcpWire;
use self::wire::Wire;
use crate::units::printable;

/// How often each end of a run shows that it is alive.
pub const HEARTBEAT: Duration = Duration::from_millis(500);

/// Registering gigabytes takes this many times longer than any other step.
const SETUP_PATIENCE: u32 = 6;

/// When an unanswered greeting is followed up, in milliseconds. They are few enough to fit in the peer's receives.
const NUDGES: [u64; 5] = [50, 200, 800, 3200, 8000];

pub struct Control {
    wire: Box<dyn Wire>,
    /// How long the peer may be silent.
    pub timeout: Duration,
    said: Instant,
    heard: Instant,
}

impl Control {
    pub fn new(wire: impl Wire + 'static, timeout: Duration) -> Self {
        let now = Instant::now();
        Self { wire: Box::new(wire), timeout, said: now, heard: now }
    }

    pub fn send(&mut self, message: &Message) -> Result<()> {
        self.said = Instant::now();
        let sent = self.wire.send(&message.encode()?);
        sent.map_err(|error| self.explain(error))
    }

    /// The next message, if it has come. The peer's `Failed` is an error.
    pub fn try_recv(&mut self) -> Result<Option<Message>> {
        let Some(frame) = self.wire.try_recv()? else { return Ok(None) };
        self.heard = Instant::now();
        match Message::decode(&frame)? {
            Message::Failed(reason) => bail!(Refusal(printable(&reason))),
            message => Ok(Some(message)),
        }
    }

    pub fn recv(&mut self) -> Result<Message> {
        self.recv_within(self.timeout)
    }

    /// Waits for a message that the peer sends after registering or releasing memory.
    pub fn recv_patiently(&mut self) -> Result<Message> {
        self.recv_within(self.timeout * SETUP_PATIENCE)
    }

    /// Sends a connection's first message, and waits for the answer.
    ///
    /// siw (Linux 6.12) accepts a connection a moment before it reads from it, and what arrives in between lies unread
    /// until more does. So silence is met with a sign of life.
    pub fn greet(&mut self, hello: &Message) -> Result<Message> {
        self.send(hello)?;
        let (began, limit) = (Instant::now(), self.timeout);
        for time in NUDGES.into_iter().map(Duration::from_millis).filter(|&time| time < limit) {
            match self.recv_by(began + time)? {
                Some(answer) => return Ok(answer),
                None => self.send(&Message::Alive)?,
            }
        }
        self.recv_by(began + limit)?.ok_or_else(|| silence(limit))
    }

    fn recv_within(&mut self, limit: Duration) -> Result<Message> {
        self.recv_by(Instant::now() + limit)?.ok_or_else(|| silence(limit))
    }

    fn recv_by(&mut self, deadline: Instant) -> Result<Option<Message>> {
        loop {
            // The clock is read before the look, so that a pause of this process is not taken for the peer's silence.
            let left = deadline.saturating_duration_since(Instant::now());
            match self.try_recv()? {
                None | Some(Message::Alive) if left.is_zero() => return Ok(None),
                None => self.sleep(left)?,
                Some(Message::Alive) => {}
                message => return Ok(message),
            }
        }
    }

    /// Sleeps until there may be a message, a signal comes, or `limit` has passed.
    pub fn sleep(&self, limit: Duration) -> Result<()> {
        let mut fds = self.wire.fds().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        match rustix::event::poll(&mut fds, Some(&limit.try_into()?)) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Sends a heartbeat when one is due, and fails when the peer's have stopped.
    ///
    /// A heartbeat waits for a sign of life since the last one, so they cannot pile up at a stopped peer.
    pub fn keep_alive(&mut self, now: Instant, answered: &mut bool) -> Result<()> {
        ensure!(now.duration_since(self.heard) < self.timeout, silence(self.timeout));
        if *answered && now.duration_since(self.said) >= HEARTBEAT {
            *answered = false;
            self.send(&Message::Alive)?;
        }
        Ok(())
    }

    /// A peer that gives up says why and then closes. Prefers its reason to that symptom.
    fn explain(&mut self, symptom: anyhow::Error) -> anyhow::Error {
        (0..8).find_map(|_| self.try_recv().err()).filter(anyhow::Error::is::<Refusal>).unwrap_or(symptom)
    }

    /// Tells the peer why this end is leaving. The peer may have failed first, so its reason is added if it has one.
    pub fn fail(&mut self, error: anyhow::Error) -> anyhow::Error {
        if error.is::<Refusal>() {
            return error;
        }
        match self.leave(&Message::Failed(format!("{error:#}").chars().take(400).collect())) {
            Some(refusal) => anyhow!("{error:#}; {refusal}"),
            None => error,
        }
    }

    /// Says the last word. Closing could discard it, so this waits a moment for the peer to close first.
    pub fn leave(&mut self, word: &Message) -> Option<anyhow::Error> {
        let end = self.send(word).err().or_else(|| (0..8).find_map(|_| self.recv_within(HEARTBEAT).err()));
        end.filter(anyhow::Error::is::<Refusal>)
    }
}

fn silence(time: Duration) -> anyhow::Error {
    anyhow!("the peer said nothing for {time:?}")
}

/// The peer's reason for giving up.
#[derive(Debug)]
struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the other end reports: {}", self.0)
    }
}
