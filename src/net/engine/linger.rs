//! Ending a connection, and closing one that the user has dropped.
//!
//! Only the peer's answer shows that the last frames have arrived, and a dead machine gives none. So a drop waits
//! briefly, and leaves a silent peer to one thread that waits for all such connections at once.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::close::{Flush, Shutdown};
use super::reactor::Engine;
use super::socket::Socket;
use crate::error::{Error, ErrorKind, Result, error};
use crate::util::fd::{Epoll, sleep};
use crate::util::{at_exit, lock};

/// How long a drop waits for the peer's device before it takes the peer for silent.
const GRACE: Duration = Duration::from_millis(200);

/// A socket that closes when it is dropped, if it has been handed to the user.
pub struct OwnedSocket {
    socket: Arc<Socket>,
    is_open: AtomicBool,
    process: u32,
}

impl Deref for OwnedSocket {
    type Target = Socket;

    #[inline(always)]
    fn deref(&self) -> &Socket {
        &self.socket
    }
}

impl OwnedSocket {
    pub fn new(engine: Engine) -> Self {
        Self { socket: Arc::new(Socket::new(engine)), is_open: AtomicBool::new(false), process: std::process::id() }
    }

    /// Notes that the user gets the connection.
    pub fn opened(&self) {
        self.is_open.store(true, Ordering::Relaxed);
        self.serve_event_loop(true);
    }

    /// Whether it has yet to be closed, and by this process: a forked child must leave its parent's connection alone.
    pub fn needs_closing(&self) -> bool {
        self.is_open.load(Ordering::Relaxed) && self.process == std::process::id()
    }

    /// Leaves nothing for a drop to do.
    pub fn closed(&self) {
        self.is_open.store(false, Ordering::Relaxed);
    }

    /// Disconnects after a `close` with this `outcome`, as the user may still hold the connection.
    pub fn finish_close(&self, outcome: Result<()>) -> Result<()> {
        outcome.and(self.stop(error!(Disconnected, "this side has closed the connection to {}", self.peer)))
    }

    pub fn abort(&self) -> Result<()> {
        self.stop(error!(Disconnected, "this side has aborted the connection to {}", self.peer))
    }

    /// Disconnects, and waits until the device has stopped.
    fn stop(&self, error: Error) -> Result<()> {
        self.closed();
        self.with(|engine| {
            engine.fail(error);
            engine.await_stop()
        })
    }

    /// Shuts sending down without waiting. If the frame finds no room, it goes out during a later call.
    pub fn writer_dropped(&self) {
        if self.needs_closing() && std::thread::panicking() {
            self.with(|engine| {
                engine.fail(error!(Disconnected, "the thread that wrote to {} has panicked", self.peer))
            });
        } else if self.needs_closing() {
            self.step(&mut Shutdown);
        }
    }

    /// Begins to close, for a drop; a [`Flush`] does the rest. A thread that panics sends no end, so that the peer does
    /// not take a part of the data for the whole.
    pub fn start_lingering(&self) {
        self.with(|engine| engine.start_lingering(!std::thread::panicking()));
    }

    /// Waits for at most `limit`, and returns whether linger time is left and needed.
    fn linger_for(&self, limit: Duration) -> bool {
        let left = self.with(|engine| engine.linger_left());
        // Nobody is left to hear of another error.
        let outcome = self.wait(&mut Flush::default(), Some(left.min(limit)));
        left > limit && outcome.is_err_and(|error| error.kind() == ErrorKind::TimedOut)
    }
}

impl Drop for OwnedSocket {
    fn drop(&mut self) {
        if !self.needs_closing() {
            return;
        }
        self.serve_event_loop(false);
        self.start_lingering();
        let has_grace = !is_silent(self.peer.ip());
        if self.linger_for(if has_grace { GRACE } else { Duration::ZERO }) {
            // The user may reuse regions once the drop has returned. And a backlog waits for the peer's process, which
            // is not what the thread is for.
            let is_busy = self.with(|engine| engine.queue().retains_regions() || engine.protocol.sender.has_backlog());
            if is_busy || adopt(&self.socket, has_grace).is_none() {
                self.linger_for(Duration::MAX);
            }
        }
    }
}

/// The connections that the thread waits for. It runs for as long as there are any.
struct Orphans {
    /// By their keys in the set.
    sockets: BTreeMap<u64, Arc<Socket>>,
    /// The machines that have let the grace time pass, each with the key of that connection. No drop waits for them
    /// again.
    silent: BTreeMap<IpAddr, u64>,
    next_key: u64,
    set: Arc<Epoll>,
}

static ORPHANS: Mutex<Option<Orphans>> = Mutex::new(None);
static ALL_GONE: Condvar = Condvar::new();
/// The process that has the orphans, if it can wait for them as it exits. A forked child lacks the thread, and must not
/// touch the lock.
static PROCESS: OnceLock<Option<u32>> = OnceLock::new();

fn is_their_process() -> bool {
    PROCESS.get() == Some(&Some(std::process::id()))
}

/// Runs at exit, when the kernel would cut the connections off with whatever is still in flight.
extern "C" fn await_orphans() {
    if is_their_process() {
        drop(ALL_GONE.wait_while(lock(&ORPHANS), |orphans| orphans.is_some()).unwrap_or_else(PoisonError::into_inner));
    }
}

fn is_silent(machine: IpAddr) -> bool {
    is_their_process() && lock(&ORPHANS).as_ref().is_some_and(|orphans| orphans.silent.contains_key(&machine))
}

/// Returns whether the connection is finished. Otherwise one of its descriptors becomes readable when it may be.
fn advance(socket: &Socket) -> bool {
    !matches!(socket.serve(&mut Flush::default()), Ok(None))
}

/// Gives `socket` to the thread, which may fail for lack of descriptors or threads.
fn adopt(socket: &Arc<Socket>, had_grace: bool) -> Option<()> {
    if advance(socket) {
        return Some(());
    }
    PROCESS.get_or_init(|| at_exit(await_orphans).then(std::process::id));
    let mut guard = is_their_process().then(|| lock(&ORPHANS))?;
    let orphans = match &mut *guard {
        Some(orphans) => socket.descriptors.add_to(&orphans.set, orphans.next_key).ok().map(|()| orphans)?,
        none => {
            let set = Arc::new(Epoll::new().ok()?);
            socket.descriptors.add_to(&set, 0).ok()?;
            let watched = set.clone();
            std::thread::Builder::new().name("rdma-linger".into()).spawn(move || serve(&watched)).ok()?;
            none.insert(Orphans { sockets: BTreeMap::new(), silent: BTreeMap::new(), next_key: 0, set })
        }
    };
    orphans.silent.extend(had_grace.then_some((socket.peer.ip(), orphans.next_key)));
    orphans.sockets.insert(orphans.next_key, socket.clone());
    orphans.next_key += 1;
    Some(())
}

/// Each connection's own timer ends it once its linger time has passed.
fn serve(set: &Epoll) {
    loop {
        let readable = sleep(&mut [PollFd::new(set, PollFlags::IN)], None).and_then(|()| set.readable());
        // These fail only while the kernel is short of memory.
        for key in readable.inspect_err(|_| std::thread::sleep(GRACE)).unwrap_or_default() {
            let socket = lock(&ORPHANS).as_ref().and_then(|orphans| orphans.sockets.get(&key).cloned());
            let Some(socket) = socket.filter(|socket| advance(socket)) else { continue };
            socket.descriptors.remove_from(set);
            // `socket` outlives the guard, so that no drop has to wait for its destruction.
            let mut guard = lock(&ORPHANS);
            let is_last = |orphans: &mut Orphans| {
                orphans.sockets.remove(&key);
                orphans.silent.retain(|_, &mut other| other != key);
                orphans.sockets.is_empty()
            };
            if guard.take_if(is_last).is_some() {
                drop(guard);
                drop(socket);
                return ALL_GONE.notify_all();
            }
        }
    }
}
