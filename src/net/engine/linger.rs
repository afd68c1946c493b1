//! Closing a connection that the program has dropped.
//!
//! Only the peer's answer shows that the last frames have arrived, and a dead machine gives none. So a drop waits
//! briefly, and leaves a silent peer to a thread that waits for all of them at once.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::close::Flush;
use super::link::Link;
use super::lock;
use super::signals::{Set, sleep};
use crate::error::ErrorKind;
use crate::util::at_exit;

/// How long a drop waits for the peer's device before it takes the peer for silent.
const GRACE: Duration = Duration::from_millis(200);

/// The connections that the thread waits for. It runs for as long as there are any.
struct Orphans {
    /// By their keys in the set.
    links: BTreeMap<u64, Arc<Link>>,
    /// The machines that have let the grace pass, each with the connection that it was on. Nobody waits for them again.
    silent: BTreeMap<IpAddr, u64>,
    adopted: u64,
    set: Arc<Set>,
}

static ORPHANS: Mutex<Option<Orphans>> = Mutex::new(None);
static ALL_GONE: Condvar = Condvar::new();
/// The process that has them, if it can wait for them as it exits. A forked child lacks the thread, and must not touch
/// the lock.
static PROCESS: OnceLock<Option<u32>> = OnceLock::new();

fn is_their_process() -> bool {
    PROCESS.get() == Some(&Some(std::process::id()))
}

/// The kernel would cut their connections off, with whatever is still on its way.
extern "C" fn await_orphans() {
    if is_their_process() {
        drop(ALL_GONE.wait_while(lock(&ORPHANS), |orphans| orphans.is_some()).unwrap_or_else(PoisonError::into_inner));
    }
}

fn is_silent(machine: IpAddr) -> bool {
    is_their_process() && lock(&ORPHANS).as_ref().is_some_and(|orphans| orphans.silent.contains_key(&machine))
}

/// Says whether the connection is finished with. Otherwise its descriptor becomes readable when it may be.
fn advance(link: &Link) -> bool {
    link.raised().map_or(true, |raised| link.step(&mut Flush::default(), Some(raised), None).is_some())
}

/// Gives `link` to the thread, which may fail for a lack of descriptors or threads.
fn adopt(link: Link, had_grace: bool) -> Option<()> {
    if advance(&link) {
        return Some(());
    }
    PROCESS.get_or_init(|| at_exit(await_orphans).then(std::process::id));
    let mut guard = is_their_process().then(|| lock(&ORPHANS))?;
    let orphans = match &mut *guard {
        Some(orphans) => orphans.set.add(&link, orphans.adopted).ok().map(|()| orphans)?,
        none => {
            let set = Arc::new(Set::new().ok()?);
            set.add(&link, 0).ok()?;
            let watched = set.clone();
            std::thread::Builder::new().name("rdma-linger".into()).spawn(move || serve(&watched)).ok()?;
            none.insert(Orphans { links: BTreeMap::new(), silent: BTreeMap::new(), adopted: 0, set })
        }
    };
    orphans.silent.extend(had_grace.then_some((link.peer.ip(), orphans.adopted)));
    orphans.links.insert(orphans.adopted, Arc::new(link));
    orphans.adopted += 1;
    Some(())
}

/// Each connection's own timer ends it once its linger time has passed.
fn serve(set: &Set) {
    loop {
        let readable = sleep(&mut [PollFd::new(set, PollFlags::IN)], None).and_then(|()| set.readable());
        // These fail only while the kernel is short of memory.
        for key in readable.inspect_err(|_| std::thread::sleep(GRACE)).unwrap_or_default() {
            let link = lock(&ORPHANS).as_ref().and_then(|orphans| orphans.links.get(&key).cloned());
            let Some(link) = link.filter(|link| advance(link)) else { continue };
            set.remove(&*link);
            // `link` outlives the guard, so that no drop has to wait for its destruction.
            let mut guard = lock(&ORPHANS);
            let is_last = |orphans: &mut Orphans| {
                orphans.links.remove(&key);
                orphans.silent.retain(|_, &mut other| other != key);
                orphans.links.is_empty()
            };
            if guard.take_if(is_last).is_some() {
                drop(guard);
                drop(link);
                return ALL_GONE.notify_all();
            }
        }
    }
}

impl Link {
    /// Begins to close, for a drop; a [`Flush`] does the rest. A thread that panics sends no end, so that the peer does
    /// not take what it got for everything.
    pub fn start_lingering(&self) {
        self.act(|engine| engine.start_lingering(!std::thread::panicking()));
    }

    /// Waits for at most `limit`, and says whether linger time is left and needed.
    fn linger_for(&self, limit: Duration) -> bool {
        let left = self.act(|engine| engine.linger_left()).unwrap_or_default();
        // Nobody is left to hear of another error.
        let outcome = self.run_for(Flush::default(), Some(left.min(limit)));
        left > limit && outcome.is_err_and(|error| error.kind() == ErrorKind::TimedOut)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if !self.needs_closing() {
            return;
        }
        self.start_lingering();
        let has_grace = !is_silent(self.peer.ip());
        if self.linger_for(if has_grace { GRACE } else { Duration::ZERO }) {
            // The program may use its regions again once the drop has returned, and a backlog waits for the peer's
            // program rather than its machine.
            let is_idle = self.act(|engine| !engine.queue.has_parked() && !engine.outbox.has_backlog());
            if !is_idle || adopt(self.heir(), has_grace).is_none() {
                self.linger_for(Duration::MAX);
            }
        }
    }
}
