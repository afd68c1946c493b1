//! A session with another engine.

use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::control::{Control, greet};
use super::driver::Driver;
use super::lease::{Lease, Ticket};
use super::offer::Offer;
use super::pending::check_message;
use super::settings::{MAX_OPEN, spawn};
use super::shared::{Command, Inbox, Local, Outbox, Remote, Shared};
use super::signal::Signal;
use super::stats::PathStats;
use super::wire::{Frame, Terms};
use crate::error::{Error, Refused, Result, error};
use crate::memory::pool::{Kind, Pages};
use crate::util::fd::EventFd;
use crate::util::{debug_as, lock};

/// A session with another engine; from [`Engine::connect`](super::Engine::connect) or
/// [`Applicant::admit`](super::Applicant::admit). Both ends can do the same things, from any number of threads.
///
/// Each `Peer` has a thread that moves the data, so transfers go on while your code does other work. Dropping the
/// `Peer` ends its transfers and leases with an error. The drop waits up to half a second for the other side to take
/// the last receipts.
pub struct Peer {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Peer {
    /// Starts a session on a connection whose client has been heard. A server's `welcome` goes out first.
    pub(super) fn start(local: &Arc<Local>, remote: Remote, stream: TcpStream, welcome: Option<Frame>) -> Result<Self> {
        local.refuse_inherited()?;
        let (outbox, inbox, stats) = (Mutex::default(), Signal::default(), Mutex::default());
        let shared = Arc::new(Shared { local: local.clone(), remote, outbox, doorbell: EventFd::new()?, inbox, stats });
        if let Err(error) = Self::check_room(local, |peers| *peers += 1) {
            let _ = greet(&stream, &Frame::Close { reason: error.to_string() });
            return Err(error);
        }
        // The greetings are no part of the streams whose positions the control channel counts.
        let greeted = welcome.iter().try_for_each(|welcome| greet(&stream, welcome));
        let control = greeted.and_then(|()| Control::new(stream, local.settings.patience));
        let control = control.inspect_err(|_| *lock(&local.peers) -= 1)?;
        let driver = Driver::new(shared.clone(), control, welcome.is_none());
        Ok(Self { shared, thread: Some(spawn("transfer", || driver.run())?) })
    }

    pub(super) fn check_room(local: &Local, then: impl FnOnce(&mut usize)) -> Result<()> {
        let (mut peers, most) = (lock(&local.peers), local.settings.max_peers);
        if *peers >= most {
            return Err(error!(
                Exhausted,
                "the engine has {most} peers, the most that EngineBuilder::max_peers allows"
            ));
        }
        then(&mut peers);
        Ok(())
    }

    /// Waits until the first attempts on the paths have shown whether any works.
    pub(super) fn await_paths(&self, timeout: Option<Duration>) -> Result<()> {
        let ended = self.shared.inbox.wait(timeout, |inbox| inbox.trial.clone().or(inbox.closed.clone().map(Err)));
        ended.unwrap_or_else(|| {
            let paths = self.paths();
            let state = |path: &PathStats| {
                let cause = path.last_failure.as_ref().map_or("no answer yet".into(), Error::to_string);
                format!("{} to {}: {cause}", path.local, path.remote)
            };
            match paths.iter().any(|path| path.is_up) {
                true => Ok(()),
                false => Err(error!(
                    TimedOut,
                    "no path came up in time: {}",
                    Vec::from_iter(paths.iter().map(state)).join("; ")
                )),
            }
        })
    }

    /// Leases pages to the peer for it to [pull](Offer::pull), and sends it an [`Offer`] with `message`.
    ///
    /// # Errors
    /// The error has the pages. Its kind is:
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) for no pages, those of another engine, or those of a pool
    ///   without `Access::REMOTE_READ`;
    /// - [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) for a message of more than 4,096 bytes, or more than
    ///   1,048,576 pages that are not neighbours;
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) if the peer has 4,096 leases, or 4,194,304 such pages;
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the session has ended.
    pub fn offer<K: Kind>(&self, pages: Pages<K>, message: &[u8]) -> Result<Lease<K>, Refused<Pages<K>>> {
        Lease::new(&self.shared, pages, false, message)
    }

    /// Like [`offer`](Self::offer), for the peer to [push](Offer::push) into the pages.
    ///
    /// # Errors
    /// As for [`offer`](Self::offer), except that the pool needs `Access::REMOTE_WRITE`.
    pub fn invite<K: Kind>(&self, pages: Pages<K>, message: &[u8]) -> Result<Lease<K>, Refused<Pages<K>>> {
        Lease::new(&self.shared, pages, true, message)
    }

    /// Waits for the peer's oldest offer that has not been taken. `None` waits for ever.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or [`Disconnected`](crate::ErrorKind::Disconnected) if the session has
    /// ended.
    pub fn next_offer(&self, timeout: impl Into<Option<Duration>>) -> Result<Offer> {
        self.wait(timeout.into(), "offer", take_offer).map(|terms| Offer::new(terms, &self.shared))
    }

    /// The async form of [`next_offer`](Self::next_offer). Dropping the future loses nothing.
    ///
    /// # Errors
    /// [`Disconnected`](crate::ErrorKind::Disconnected) if the session has ended.
    pub async fn next_offer_async(&self) -> Result<Offer> {
        self.until(take_offer).await.map(|terms| Offer::new(terms, &self.shared))
    }

    /// Waits for the one offer that `ticket` names, which may have overtaken it.
    ///
    /// # Errors
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the ticket is from before the peer restarted or from an
    ///   earlier session, or if this session has ended.
    /// - [`Cancelled`](crate::ErrorKind::Cancelled) if the offer has been revoked or taken.
    /// - [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn claim(&self, ticket: Ticket, timeout: impl Into<Option<Duration>>) -> Result<Offer> {
        let terms = self.wait(timeout.into(), "offer for the ticket", |inbox| self.take_claimed(inbox, ticket))?;
        Ok(Offer::new(terms, &self.shared))
    }

    /// The async form of [`claim`](Self::claim). Dropping the future loses nothing.
    ///
    /// # Errors
    /// As for [`claim`](Self::claim), except that it never times out.
    pub async fn claim_async(&self, ticket: Ticket) -> Result<Offer> {
        let terms = self.until(|inbox| self.take_claimed(inbox, ticket)).await?;
        Ok(Offer::new(terms, &self.shared))
    }

    fn take_claimed(&self, inbox: &mut Inbox, ticket: Ticket) -> Option<Result<Terms>> {
        let Remote { address, engine, session, .. } = self.shared.remote;
        if ticket.engine != engine {
            let its = ticket.engine;
            return Some(Err(error!(
                Disconnected,
                "the ticket is stale: {address} has restarted, or is another peer (the ticket is from engine {its:016x}, \
                 and {address} is engine {engine:016x})"
            )));
        }
        if ticket.session != session {
            return Some(Err(error!(Disconnected, "the ticket is stale: it is from another session with {address}")));
        }
        let found = inbox.offers.binary_search_by_key(&ticket.lease, |terms| terms.lease);
        found.ok().and_then(|at| inbox.offers.remove(at)).map(Ok).or(inbox.closed.clone().map(Err)).or_else(|| {
            let has_come = ticket.lease <= inbox.last_offer;
            has_come
                .then(|| Err(error!(Cancelled, "the ticket's offer has been revoked by {address}, or taken already")))
        })
    }

    /// Sends a short message, such as a request for pages. It goes over the control channel, and does not wait.
    ///
    /// # Errors
    /// - [`MessageTooLarge`](crate::ErrorKind::MessageTooLarge) for more than 4,096 bytes.
    /// - [`QueueFull`](crate::ErrorKind::QueueFull) if the peer has not taken the last 4,096 messages.
    /// - [`Disconnected`](crate::ErrorKind::Disconnected) if the session has ended.
    pub fn send(&self, message: &[u8]) -> Result<()> {
        check_message(message)?;
        let admit = |outbox: &mut Outbox, _: &mut Frame| {
            if outbox.unread >= MAX_OPEN {
                return Err(error!(QueueFull, "cannot send a message: the peer has not taken the last {MAX_OPEN}"));
            }
            outbox.unread += 1;
            Ok(())
        };
        self.shared.submit(Frame::Message(message.to_vec()), admit, Command::Send).map_err(|(error, _)| error)
    }

    /// Waits for the peer's next message. `None` waits for ever.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut), or [`Disconnected`](crate::ErrorKind::Disconnected) once the session
    /// has ended and all its messages have been taken.
    pub fn recv(&self, timeout: impl Into<Option<Duration>>) -> Result<Vec<u8>> {
        self.wait(timeout.into(), "message", take_message).inspect(|_| self.shared.tell(Command::Send(Frame::Credit)))
    }

    /// The async form of [`recv`](Self::recv). Dropping the future loses nothing.
    ///
    /// # Errors
    /// As for [`recv`](Self::recv), except that it never times out.
    pub async fn recv_async(&self) -> Result<Vec<u8>> {
        self.until(take_message).await.inspect(|_| self.shared.tell(Command::Send(Frame::Credit)))
    }

    fn wait<T>(
        &self,
        timeout: Option<Duration>,
        what: &str,
        take: impl FnMut(&mut Inbox) -> Option<Result<T>>,
    ) -> Result<T> {
        self.shared.local.refuse_inherited()?;
        let late =
            || Err(error!(TimedOut, "no {what} came from {} within {:?}", self.address(), timeout.unwrap_or_default()));
        self.shared.inbox.wait(timeout, take).unwrap_or_else(late)
    }

    async fn until<T>(&self, take: impl FnMut(&mut Inbox) -> Option<Result<T>>) -> Result<T> {
        self.shared.local.refuse_inherited()?;
        self.shared.inbox.until(take).await
    }

    /// The state and the counters of each path that has been tried.
    pub fn paths(&self) -> Vec<PathStats> {
        lock(&self.shared.stats).clone()
    }

    /// The other end of the TCP connection that the session began with.
    pub fn address(&self) -> SocketAddr {
        self.shared.remote.address
    }
}

fn take_offer(inbox: &mut Inbox) -> Option<Result<Terms>> {
    inbox.offers.pop_front().map(Ok).or(inbox.closed.clone().map(Err))
}

fn take_message(inbox: &mut Inbox) -> Option<Result<Vec<u8>>> {
    inbox.messages.pop_front().map(Ok).or(inbox.closed.clone().map(Err))
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.shared.tell(Command::Close);
        match self.thread.take() {
            Some(thread) if self.shared.local.is_inherited() => std::mem::forget(thread),
            // A task's waker runs on the peer's thread, and may drop the task.
            Some(thread) if thread.thread().id() != std::thread::current().id() => drop(thread.join()),
            _ => {}
        }
    }
}

debug_as!([] Peer, "Peer", |this| address: this.address());
