//! What a peer's handles share with its thread.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, Weak};

use super::channel::Channel;
use super::nic::Nic;
use super::settings::Settings;
use super::signal::{Signal, contain};
use super::stats::PathStats;
use super::wire::{Frame, Key, NicInfo, Report, Terms};
use crate::error::{Error, Result, error};
use crate::memory::pool::InFlight;
use crate::request::PagePart;
use crate::util::fd::EventFd;
use crate::util::lock;

/// An engine's own side, which all its peers share.
pub(super) struct Local {
    /// Differs for each engine, so it tells the runs of a program apart.
    pub(super) id: u64,
    pub(super) nics: Vec<Nic>,
    pub(super) settings: Settings,
    pub(super) peers: Mutex<usize>,
    process: u32,
}

impl Local {
    pub(super) fn new(id: u64, nics: Vec<Nic>, settings: Settings) -> Self {
        Self { id, nics, settings, peers: Mutex::new(0), process: std::process::id() }
    }

    pub(super) fn infos(&self) -> Vec<NicInfo> {
        self.nics.iter().map(|nic| nic.info.clone()).collect()
    }

    /// A forked child has none of the engine's threads.
    pub(super) fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    pub(super) fn refuse_inherited(&self) -> Result<()> {
        match self.is_inherited() {
            true => Err(error!(InvalidInput, "a forked child cannot use its parent's transfer engine")),
            false => Ok(()),
        }
    }

    /// How each port reaches `pages`.
    pub(super) fn keys(&self, pages: &InFlight) -> Result<Vec<Key>> {
        let key = |nic: &Nic| match pages.pool_in(&nic.pd) {
            Some((pool, distance)) => Ok(Key { addr: pool.addr(), rkey: pool.rkey(), distance }),
            None if pages.runs().is_empty() => Err(error!(InvalidInput, "the list has no pages")),
            None => Err(error!(InvalidInput, "the pages are not of this engine: make their pool with Engine::pool")),
        };
        self.nics.iter().map(key).collect()
    }
}

/// What the greeting said of the other side.
pub(super) struct Remote {
    pub(super) address: SocketAddr,
    pub(super) engine: u64,
    pub(super) session: u64,
    pub(super) nics: Vec<NicInfo>,
}

/// Where a transfer or a lease leaves its pages and its result. Pages that are `None` have been leaked.
pub(super) type Ending<T> = Signal<Option<(Option<InFlight>, Result<T>)>>;

/// If nobody waits for the pages any more, this drops them, and with them perhaps the application's memory.
pub(super) fn hand_back<T>(ending: Arc<Ending<T>>, outcome: (Option<InFlight>, Result<T>)) {
    ending.update(|ending| *ending = Some(outcome));
    contain(|| drop(ending));
}

/// A transfer, as it is handed to the thread.
pub(super) struct Order {
    pub(super) pages: InFlight,
    pub(super) keys: Vec<Key>,
    pub(super) slices: Vec<PagePart>,
    pub(super) bytes: usize,
    pub(super) offer: Arc<Claim>,
    pub(super) ending: Arc<Ending<()>>,
}

/// A lease, as it is handed to the thread.
pub(super) struct Leased {
    pub(super) pages: InFlight,
    pub(super) writable: bool,
    pub(super) ending: Arc<Ending<Report>>,
}

pub(super) enum Command {
    Transfer(Order),
    /// The reference is weak, so that dropping a command drops no pages.
    Cancel(Weak<Ending<()>>, Error),
    Lease(Terms, Leased),
    Revoke(u64, Error),
    Release(u64, Report),
    Send(Frame),
    /// From the thread that connected this attempt of this path.
    Connected(usize, u32, Box<Result<Channel>>),
    /// From the thread that made a second control connection, or failed to.
    Backup(Option<TcpStream>),
    Close,
}

/// The commands that wait for the thread, and what counts against the limits.
#[derive(Default)]
pub(super) struct Outbox {
    commands: Vec<Command>,
    closed: Option<Error>,
    pub(super) transfers: usize,
    pub(super) bytes: usize,
    pub(super) leases: usize,
    pub(super) runs: usize,
    pub(super) last_lease: u64,
    pub(super) unread: usize,
}

/// What has come from the peer.
#[derive(Default)]
pub(super) struct Inbox {
    pub(super) offers: VecDeque<Terms>,
    pub(super) last_offer: u64,
    pub(super) messages: VecDeque<Vec<u8>>,
    /// How the first attempts on the paths went.
    pub(super) trial: Option<Result<()>>,
    pub(super) closed: Option<Error>,
}

pub(super) struct Shared {
    pub(super) local: Arc<Local>,
    pub(super) remote: Remote,
    pub(super) outbox: Mutex<Outbox>,
    pub(super) doorbell: EventFd,
    pub(super) inbox: Signal<Inbox>,
    pub(super) stats: Mutex<Vec<PathStats>>,
}

impl Shared {
    /// Gives `value` to the thread as the command that `admit` makes of it, unless `admit` refuses or the session has
    /// ended.
    pub(super) fn submit<T>(
        &self,
        value: T,
        admit: impl FnOnce(&mut Outbox, &mut T) -> Result<()>,
        command: impl FnOnce(T) -> Command,
    ) -> Result<(), (Error, T)> {
        if let Err(error) = self.local.refuse_inherited() {
            return Err((error, value));
        }
        let (mut value, mut outbox) = (value, lock(&self.outbox));
        if let Err(error) = outbox.closed.clone().map_or_else(|| admit(&mut outbox, &mut value), Err) {
            return Err((error, value));
        }
        outbox.commands.push(command(value));
        let is_first = outbox.commands.len() == 1;
        drop(outbox);
        if is_first {
            self.doorbell.set();
        }
        Ok(())
    }

    /// Gives the thread a command that means nothing once the session has ended.
    pub(super) fn tell(&self, command: Command) {
        let _ = self.submit(command, |_, _| Ok(()), |command| command);
    }

    pub(super) fn take_commands(&self) -> Vec<Command> {
        std::mem::take(&mut lock(&self.outbox).commands)
    }

    /// Refuses all further commands, and returns those that were left.
    pub(super) fn close(&self, error: &Error) -> Vec<Command> {
        let mut outbox = lock(&self.outbox);
        outbox.closed = Some(error.clone());
        std::mem::take(&mut outbox.commands)
    }
}

/// A peer's offer in this side's hands. Its end tells the peer that no transfer uses the pages any more.
pub(super) struct Claim {
    pub(super) terms: Terms,
    pub(super) report: Mutex<Report>,
    pub(super) shared: Arc<Shared>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut report = std::mem::take(&mut *lock(&self.report));
        if report.bytes == 0 {
            report.failure.get_or_insert_with(|| "it dropped the offer without a transfer".to_owned());
        }
        self.shared.tell(Command::Release(self.terms.lease, report));
    }
}
