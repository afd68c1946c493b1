//! Waiting for clients, and deciding whom to admit.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::control::{greet, read_greeting};
use super::peer::Peer;
use super::settings::{random, spawn};
use super::shared::{Local, Remote};
use super::signal::Signal;
use super::wire::{Frame, unexpected};
use crate::error::{Error, Result, error};
use crate::util::debug_as;
use crate::util::fd::{EventFd, sleep};

/// The most clients that have not finished their greeting, and the most that wait for [`Listener::accept`].
const BACKLOG: usize = 128;
/// How long a client has for its greeting.
const GREETING_TIME: Duration = Duration::from_secs(10);

/// A TCP port on which an engine waits for clients; from [`Engine::listen`](super::Engine::listen).
///
/// A thread reads the clients' greetings, so a slow or silent client delays no other.
pub struct Listener {
    lobby: Arc<Lobby>,
    address: SocketAddr,
    thread: Option<JoinHandle<()>>,
}

struct Lobby {
    local: Arc<Local>,
    applicants: Signal<VecDeque<Applicant>>,
    stop: EventFd,
}

impl Listener {
    pub(super) fn new(local: &Arc<Local>, address: impl ToSocketAddrs) -> Result<Self> {
        local.refuse_inherited()?;
        let socket =
            TcpListener::bind(address).map_err(|cause| Error::from(cause).context("cannot listen for peers"))?;
        socket.set_nonblocking(true)?;
        let lobby = Arc::new(Lobby { local: local.clone(), applicants: Signal::default(), stop: EventFd::new()? });
        let (address, its) = (socket.local_addr()?, lobby.clone());
        Ok(Self { lobby, address, thread: Some(spawn("transfer-listen", move || its.serve(&socket))?) })
    }

    /// The address that the listener is bound to, with the port that the system chose if you gave 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for the next client. It has been told nothing yet. `None` waits for ever.
    ///
    /// # Errors
    /// [`TimedOut`](crate::ErrorKind::TimedOut).
    pub fn accept(&self, timeout: impl Into<Option<Duration>>) -> Result<Applicant> {
        self.lobby.local.refuse_inherited()?;
        let timeout = timeout.into();
        let late = || error!(TimedOut, "nobody connected to {} within {:?}", self.address, timeout.unwrap_or_default());
        self.lobby.applicants.wait(timeout, VecDeque::pop_front).ok_or_else(late)
    }

    /// The async form of [`accept`](Self::accept). Dropping the future loses nothing.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) in a forked child.
    pub async fn accept_async(&self) -> Result<Applicant> {
        self.lobby.local.refuse_inherited()?;
        Ok(self.lobby.applicants.until(VecDeque::pop_front).await)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        match self.thread.take() {
            Some(thread) if self.lobby.local.is_inherited() => std::mem::forget(thread),
            thread => {
                self.lobby.stop.set();
                thread.filter(|thread| thread.thread().id() != std::thread::current().id()).map(JoinHandle::join);
            }
        }
    }
}

debug_as!([] Listener, "Listener", |this| address: this.address);

struct Caller {
    stream: TcpStream,
    address: SocketAddr,
    input: Vec<u8>,
    deadline: Instant,
}

impl Lobby {
    fn serve(&self, socket: &TcpListener) {
        let mut callers = VecDeque::<Caller>::new();
        loop {
            let mut fds = vec![PollFd::new(&self.stop, PollFlags::IN), PollFd::new(socket, PollFlags::IN)];
            fds.extend(callers.iter().map(|caller| PollFd::new(&caller.stream, PollFlags::IN)));
            let timeout = callers.front().map(|oldest| oldest.deadline.saturating_duration_since(Instant::now()));
            let slept = sleep(&mut fds, timeout);
            if !fds[0].revents().is_empty() {
                return;
            }
            match slept.and_then(|()| Ok(socket.accept()?)) {
                Ok((stream, address)) if stream.set_nonblocking(true).is_ok() => {
                    callers.push_back(Caller {
                        stream,
                        address,
                        input: Vec::new(),
                        deadline: Instant::now() + GREETING_TIME,
                    });
                }
                // Without a free descriptor the socket stays readable.
                Err(error) if !error.is_retryable() => std::thread::sleep(Duration::from_millis(20)),
                _ => {}
            }
            callers = callers.into_iter().filter_map(|caller| self.hear(caller)).collect();
            callers.drain(..callers.len().saturating_sub(BACKLOG));
        }
    }

    /// Returns a caller that is still to be waited for.
    fn hear(&self, mut caller: Caller) -> Option<Caller> {
        let refusal = match read_greeting(&caller.stream, &mut caller.input) {
            Ok(None) => return Some(caller).filter(|caller| Instant::now() < caller.deadline),
            Ok(Some(_)) if self.applicants.with(|waiting| waiting.len()) >= BACKLOG => {
                error!(Exhausted, "{BACKLOG} clients are waiting to be accepted")
            }
            Ok(Some(Frame::Hello { engine, nics, credentials })) => {
                let remote = Remote { address: caller.address, engine, session: random(), nics };
                let applicant = Applicant { local: self.local.clone(), stream: caller.stream, remote, credentials };
                self.applicants.update(|waiting| waiting.push_back(applicant));
                return None;
            }
            Ok(Some(_)) => unexpected("its first frame is no greeting"),
            Err(error) => error,
        };
        let _ = greet(&caller.stream, &Frame::Close { reason: refusal.to_string() });
        None
    }
}

/// A client that asks for a session; from [`Listener::accept`]. Dropping it turns the client away.
///
/// An admitted peer can READ or WRITE all of every pool of the engine that has that right, whether or not you lease it
/// the pages. Give peers that must be kept apart an engine each.
#[must_use]
pub struct Applicant {
    local: Arc<Local>,
    stream: TcpStream,
    remote: Remote,
    credentials: Vec<u8>,
}

impl Applicant {
    /// The address that the client connects from.
    pub fn address(&self) -> SocketAddr {
        self.remote.address
    }

    /// What the client gave to [`Engine::connect`](super::Engine::connect). It crossed the network unencrypted.
    pub fn credentials(&self) -> &[u8] {
        &self.credentials
    }

    /// Starts the session. This does not wait for the paths, so you can lease pages and start transfers at once.
    ///
    /// # Errors
    /// [`Exhausted`](crate::ErrorKind::Exhausted) past [`max_peers`](super::EngineBuilder::max_peers), or without a
    /// thread or a file descriptor.
    pub fn admit(self) -> Result<Peer> {
        let welcome = Frame::Welcome { engine: self.local.id, session: self.remote.session, nics: self.local.infos() };
        Peer::start(&self.local, self.remote, self.stream, Some(welcome))
    }

    /// Turns the client away. Its error is [`Rejected`](crate::ErrorKind::Rejected), and has up to 1,024 bytes of
    /// `reason`.
    pub fn reject(self, reason: &str) {
        let _ = greet(&self.stream, &Frame::Close { reason: reason.to_owned() });
    }
}

debug_as!([] Applicant, "Applicant", |this| address: this.address());
