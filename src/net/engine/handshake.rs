//! Opening connections, from both ends. Only `Dial::start` can block.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::device_qp::Resources;
use super::linger::OwnedSocket;
use super::operation::{Operation, Side};
use super::reactor::Engine;
use crate::cm::{CmEventKind, CmId, first_that_works, unknown_name};
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Pd;
use crate::net::options::ConnectionOptions;
use crate::net::protocol::wire::{Hello, Refusal};
use crate::util::fd::{Epoll, EventFd};
use crate::util::{lock, trace};

/// How many handshakes a listener has under way. With that many, a new one replaces the oldest.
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
        Ok(engine.has_opened()?.then_some(()))
    }
}

/// A connection that is ready to send its request.
pub struct Dial(Engine);

impl Dial {
    /// `id` is resolved. The time for connecting `began` before that.
    pub fn new(id: CmId, options: &ConnectionOptions, began: Instant) -> Result<Self> {
        let resources = Resources::new(&id, options)?;
        Ok(Self(Engine::new(id, resources, options, None, began)))
    }

    /// Whether [`start`](Self::start) may block: siw makes its TCP connection in that call.
    #[cfg(feature = "tokio")]
    pub fn blocks(&self) -> bool {
        self.0.is_iwarp()
    }

    /// Sends the request, and blocks for at most `limit`.
    pub fn start(self, limit: Option<Duration>) -> Result<OwnedSocket> {
        let (engine, session) = (&self.0, &self.0.protocol.session);
        let started = engine.id.start_connect_within(&session.qp.queue.qp, &session.flow.ours.to_bytes(), limit);
        started.map_err(|error| if error.kind() == ErrorKind::TimedOut { no_answer(engine.peer) } else { error })?;
        Ok(OwnedSocket::new(self.0))
    }
}

pub fn no_answer(peer: SocketAddr) -> Error {
    error!(TimedOut, "cannot connect to {peer}: no answer in time (see ConnectionOptions::connect_timeout)")
}

#[derive(Default)]
struct Handshakes {
    /// By their keys in the acceptor's set, which count up from 1.
    pending: BTreeMap<u64, OwnedSocket>,
    admitted: u64,
    opened: VecDeque<OwnedSocket>,
    turned_away: Option<Error>,
}

impl Handshakes {
    fn turn_away(&mut self, error: Error) {
        trace!(info, %error, "client turned away");
        self.turned_away = Some(error);
    }
}

/// A listening identifier, and the handshakes that it has begun.
pub struct Acceptor {
    handshakes: Mutex<Handshakes>,
    id: CmId,
    pub options: ConnectionOptions,
    pub local: SocketAddr,
    /// Readable until a call has found nothing left to do.
    has_work: EventFd,
    all: Epoll,
}

impl Acceptor {
    pub fn new(addresses: &[SocketAddr], options: &ConnectionOptions) -> Result<Self> {
        options.check()?;
        let listen = |address| options.new_id()?.into_listener(address);
        let (options, id) = (options.clone(), first_that_works(addresses, listen)?);
        let (has_work, all) = (EventFd::new()?, Epoll::new()?);
        all.add(&id, 0).and_then(|()| all.add(&has_work, 0))?;
        let local = id.local_addr().ok_or_else(|| unknown_name(None))?;
        Ok(Self { handshakes: Mutex::default(), id, options, local, has_work, all })
    }

    pub fn pd(&self) -> Result<Pd> {
        if !self.options.shares_domain() || self.local.ip().is_unspecified() {
            return Err(error!(
                InvalidInput,
                "a listener has a domain only with ConnectionOptions::shared_pd or pd, and the address of one device; \
                 otherwise use Connection::pd"
            ));
        }
        self.options.domain_on(&self.id.context()?)
    }

    pub fn take_error(&self) -> Option<Error> {
        lock(&self.handshakes).turned_away.take()
    }

    /// Moves every handshake on, and returns a connection if one is open.
    pub fn accept(&self) -> Result<Option<OwnedSocket>> {
        let mut handshakes = lock(&self.handshakes);
        for _ in 0..ROUNDS {
            let advanced = self.advance(&mut handshakes)?;
            if !handshakes.opened.is_empty() {
                break;
            }
            match self.id.channel().wait(Duration::ZERO)?.map(|event| event.kind) {
                Some(CmEventKind::Request(id)) => {
                    self.admit(&mut handshakes, id).inspect_err(|_| self.has_work.set())?
                }
                Some(CmEventKind::Failed(error)) => return Err(error),
                None if !advanced => {
                    self.has_work.clear();
                    return Ok(None);
                }
                _ => {}
            }
        }
        // Requests or open connections may be left, and an edge-triggered loop must hear of them anew.
        self.has_work.set();
        Ok(handshakes.opened.pop_front().inspect(OwnedSocket::opened))
    }

    /// Returns whether any handshake had something to do.
    fn advance(&self, handshakes: &mut Handshakes) -> Result<bool> {
        let mut any = false;
        let mut keys = self.all.readable()?;
        keys.dedup();
        for key in keys {
            let Some(socket) = handshakes.pending.get(&key) else { continue };
            any = true;
            let Some(outcome) = socket.serve(&mut Open)? else { continue };
            let Some(socket) = handshakes.pending.remove(&key) else { continue };
            socket.descriptors.remove_from(&self.all);
            match outcome {
                Ok(()) => handshakes.opened.push_back(socket),
                Err(error) => handshakes.turn_away(error),
            }
        }
        Ok(any)
    }

    /// Fails only for what is this side's fault.
    fn admit(&self, handshakes: &mut Handshakes, mut id: CmId) -> Result<()> {
        let hello = match Hello::parse(id.private_data()) {
            Ok(hello) => hello,
            Err(cause) => {
                let peer = id.peer_addr().map_or_else(|| "a peer".to_owned(), |peer| peer.to_string());
                handshakes.turn_away(error!(Protocol, "turned {peer} away: {cause}"));
                // It fails only if the peer has gone.
                let _ = id.reject(&Refusal::Hello.to_bytes());
                return Ok(());
            }
        };
        if handshakes.pending.len() == MAX_PENDING
            && let Some((_, oldest)) = handshakes.pending.pop_first()
        {
            oldest.descriptors.remove_from(&self.all);
            let peer = oldest.peer;
            handshakes.turn_away(error!(TimedOut, "turned {peer} away: {MAX_PENDING} handshakes are under way"));
        }
        let made = id.migrate(None).and_then(|()| Resources::new(&id, &self.options));
        let resources = made.inspect_err(|_| drop(id.reject(&Refusal::Resources.to_bytes())))?;
        let engine = Engine::new(id, resources, &self.options, Some(hello), Instant::now());
        let session = &engine.protocol.session;
        match engine.id.start_accept(&session.qp.queue.qp, &session.flow.ours.to_bytes()) {
            Ok(()) => {
                let socket = OwnedSocket::new(engine);
                handshakes.admitted += 1;
                socket.descriptors.add_to(&self.all, handshakes.admitted)?;
                handshakes.pending.insert(handshakes.admitted, socket);
            }
            Err(error) if matches!(error.kind(), ErrorKind::Exhausted | ErrorKind::DeviceFailed) => return Err(error),
            Err(error) => handshakes.turn_away(error),
        }
        Ok(())
    }
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.all.as_fd()
    }
}
