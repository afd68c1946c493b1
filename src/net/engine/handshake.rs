//! Opening connections, from both ends. Only `Dial::start` can block.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::engine::Resources;
use super::link::{Link, Operation, Side};
use super::options::ConnectionOptions;
use super::signals::{Bell, Set};
use super::wire::{Hello, Refusal};
use super::{failure, lock, system};
use crate::cm::{CmEventKind, CmId};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Pd;

/// How many handshakes a listener has under way. With that many, a new one takes the place of the oldest.
/// It is the kernel's backlog, so that no burst of honest clients pushes its own members out.
const MAX_PENDING: usize = 1024;
/// How many requests one call takes in before it lets its caller do something else.
const ROUNDS: usize = 8;

/// Waits for the end of the handshake.
pub struct Open;

impl Operation for Open {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "connect to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        match &engine.failure {
            _ if engine.has_opened() => Ok(Some(())),
            Some(error) => Err(error.clone()),
            None => Ok(None),
        }
    }
}

/// A connection that is ready to send its request.
pub struct Dial(Engine);

impl Dial {
    /// `id` is resolved, which `began` the time allowed.
    pub fn new(id: CmId, options: &ConnectionOptions, began: Instant) -> Result<Self> {
        let resources = Resources::new(&id, options)?;
        Ok(Self(Engine::new(id, resources, options, None, began)))
    }

    /// Whether [`start`](Self::start) may block: siw makes its TCP connection in there.
    pub fn blocks(&self) -> bool {
        self.0.is_iwarp()
    }

    pub fn start(self) -> Result<Link> {
        let engine = self.0;
        engine.id.start_connect(&engine.queue.qp, &engine.flow.ours.to_bytes())?;
        Ok(Link::new(engine))
    }

    /// The kernel takes minutes to give up on a host that drops packets, and cannot be told otherwise. So a thread
    /// makes the call, and is left behind to clean up if the time passes.
    pub fn start_within(self, timeout: Duration) -> Result<Link> {
        if !self.blocks() {
            return self.start();
        }
        let (peer, (sender, receiver)) = (self.0.peer, mpsc::channel());
        let thread =
            std::thread::Builder::new().name("rdma-connect".into()).spawn(move || drop(sender.send(self.start())));
        let thread = thread.map_err(|error| system(error, "start a thread to connect"))?;
        let started = receiver.recv_timeout(timeout).map_err(|_| no_answer(peer))?;
        drop(thread.join());
        started
    }
}

/// How often a client dials again.
pub const REDIALS: usize = 16;

/// rdma_cm picks a port without asking TCP, where on siw an earlier connection may still hold it. That fails at once.
/// And a server on RoCE may ask for a lower MTU, which the next request has.
pub fn needs_redial<T>(dialled: &Result<T>) -> bool {
    dialled.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse || error.errno() == Some(libc::EMSGSIZE))
}

pub fn no_answer(peer: SocketAddr) -> Error {
    failure!(TimedOut, "cannot connect to {peer}: no answer in time (see ConnectionOptions::connect_timeout)")
}

/// The error for a name whose lookup failed, or gave no address.
pub fn unknown_name(cause: Option<std::io::Error>) -> Error {
    crate::cm::unknown_name(cause)
}

#[derive(Default)]
struct Lobby {
    /// By their keys in the acceptor's set, which count up from 1.
    pending: BTreeMap<u64, Link>,
    admitted: u64,
    opened: VecDeque<Link>,
    turned_away: Option<Error>,
}

/// A listening identifier, and the handshakes that it has begun.
pub struct Acceptor {
    lobby: Mutex<Lobby>,
    id: CmId,
    pub options: ConnectionOptions,
    pub local: SocketAddr,
    /// Rings until a call has found nothing left to do.
    bell: Bell,
    all: Set,
}

impl Acceptor {
    pub fn new(addresses: &[SocketAddr], options: &ConnectionOptions) -> Result<Self> {
        let (options, id) = (options.checked()?, CmId::listening(addresses)?);
        let (bell, all) = (Bell::new()?, Set::new()?);
        all.add(&id, 0).and_then(|()| all.add(&bell, 0))?;
        let local = id.local_addr().ok_or_else(|| unknown_name(None))?;
        Ok(Self { lobby: Mutex::default(), id, options, local, bell, all })
    }

    pub fn pd(&self) -> Result<Pd> {
        if self.options.domains.is_none() || self.local.ip().is_unspecified() {
            return Err(failure!(
                InvalidInput,
                "a listener has a domain only with ConnectionOptions::shared_pd and the address of one device; \
                 otherwise use Connection::pd"
            ));
        }
        self.options.pd(&self.id.context()?)
    }

    pub fn take_error(&self) -> Option<Error> {
        lock(&self.lobby).turned_away.take()
    }

    /// Moves every handshake on, and returns a connection if one is open.
    pub fn accept(&self) -> Result<Option<Link>> {
        let mut lobby = lock(&self.lobby);
        for _ in 0..ROUNDS {
            let advanced = self.advance(&mut lobby)?;
            if !lobby.opened.is_empty() {
                break;
            }
            match self.id.channel().wait(Duration::ZERO)?.map(|event| event.kind) {
                Some(CmEventKind::Request(id)) => self.admit(&mut lobby, id).inspect_err(|_| self.bell.ring())?,
                Some(CmEventKind::Failed(error)) => return Err(error),
                None if !advanced => {
                    self.bell.silence();
                    return Ok(None);
                }
                _ => {}
            }
        }
        // Requests or open connections may be left, and an edge-triggered loop must hear of them anew.
        self.bell.ring();
        Ok(lobby.opened.pop_front().inspect(Link::opened))
    }

    /// Says whether any handshake had something to do.
    fn advance(&self, lobby: &mut Lobby) -> Result<bool> {
        let mut any = false;
        for key in self.all.readable()? {
            let Some(link) = lobby.pending.get(&key) else { continue };
            any = true;
            let Some(outcome) = link.step(&mut Open, Some(link.raised()?), None) else { continue };
            let Some(link) = lobby.pending.remove(&key) else { continue };
            self.all.remove(&link);
            match outcome {
                Ok(()) => lobby.opened.push_back(link),
                Err(error) => lobby.turned_away = Some(error),
            }
        }
        Ok(any)
    }

    /// Fails only for what is this side's fault.
    fn admit(&self, lobby: &mut Lobby, mut id: CmId) -> Result<()> {
        let hello = match Hello::parse(id.private_data()) {
            Ok(hello) => hello,
            Err(cause) => {
                let peer = id.peer_addr().map_or_else(|| "a peer".to_owned(), |peer| peer.to_string());
                lobby.turned_away = Some(failure!(Protocol, "turned {peer} away: {cause}"));
                // It fails only if the peer has gone.
                let _ = id.reject(&Refusal::Hello.to_bytes());
                return Ok(());
            }
        };
        if lobby.pending.len() == MAX_PENDING
            && let Some((_, oldest)) = lobby.pending.pop_first()
        {
            self.all.remove(&oldest);
            let peer = oldest.peer;
            lobby.turned_away = Some(failure!(TimedOut, "turned {peer} away: {MAX_PENDING} handshakes are under way"));
        }
        let made = id.migrate(None).and_then(|()| Resources::new(&id, &self.options));
        let resources = made.inspect_err(|_| drop(id.reject(&Refusal::Resources.to_bytes())))?;
        let engine = Engine::new(id, resources, &self.options, Some(hello), Instant::now());
        match engine.id.start_accept(&engine.queue.qp, &engine.flow.ours.to_bytes()) {
            Ok(()) => {
                let link = Link::new(engine);
                lobby.admitted += 1;
                self.all.add(&link, lobby.admitted)?;
                lobby.pending.insert(lobby.admitted, link);
            }
            Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::DeviceFailed) => return Err(error),
            Err(error) => lobby.turned_away = Some(error),
        }
        Ok(())
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}
