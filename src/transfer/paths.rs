//! The life of the paths to one peer: connecting, trying, stopping and connecting again.
//!
//! ```text
//! client                      server
//!   Dial  ------------------>
//!         <------------------ Dial
//!         <------------------ Up     its queue pair is connected
//!   READs the server's beacon
//!   Up    ------------------>        both sides may now use the path
//! ```
//!
//! Either side ends an attempt by destroying its queue pair and sending `Down`, and the other then does the same. Only
//! the client begins one. A side that sends a frame before `Up` thus knows that the peer has read it before using the
//! path.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::channel::{Channel, Half, check_port};
use super::jobs::{Job, Jobs};
use super::link::{Fault, Link};
use super::nic::BEACON_LEN;
use super::pairing::{Pair, Pairing};
use super::settings::{Settings, spawn};
use super::shared::{Command, Shared};
use super::stats::PathStats;
use super::wire::{Attempt, Frame, NicInfo, unexpected};
use crate::error::{Error, Result, error};
use crate::util::{lock, trace};

/// The wait before a failed path is tried again doubles from the first of these to the second.
const RETRY: [Duration; 2] = [Duration::from_millis(10), Duration::from_secs(2)];
/// A transfer is given up when so many paths have failed under it with no progress in between.
const MAX_STRIKES: u32 = 40;
/// How long a link may be silent before its port is asked whether it is down.
const SUSPICION: Duration = Duration::from_millis(100);

enum Stage {
    Down,
    /// The client waits for the server's address.
    Dialling(Box<Half>),
    /// Both addresses are known, and the thread of an earlier attempt has not ended yet.
    Queued(Box<Half>, Vec<u8>),
    Connecting,
    Trying(Box<Link>),
    Up(Box<Link>),
}

pub(super) struct Path {
    pub(super) pair: Pair,
    /// It is connected again whenever it is down. Any other is a spare.
    is_planned: bool,
    stage: Stage,
    attempt: u32,
    has_thread: bool,
    server_is_up: bool,
    /// When the stage began, and how long a path that is down waits from then.
    since: Instant,
    pause: Duration,
    was_cut: bool,
    /// The IP address that the path led to when it was last up.
    pub(super) reached: Option<IpAddr>,
}

/// Slices of a push whose path this side has stopped. Their WRITEs can land until the peer has stopped it too: over a
/// later push, or on siw with the newer bytes of reused pages. So they are not sent again, and the push cannot succeed.
struct Parked {
    attempt: Attempt,
    since: Instant,
    job: usize,
    slices: Range<usize>,
}

impl Path {
    pub(super) fn link(&self) -> Option<&Link> {
        if let Stage::Trying(link) | Stage::Up(link) = &self.stage { Some(link) } else { None }
    }

    pub(super) fn link_mut(&mut self) -> Option<&mut Link> {
        if let Stage::Trying(link) | Stage::Up(link) = &mut self.stage { Some(link) } else { None }
    }

    pub(super) fn is_up(&self) -> bool {
        matches!(self.stage, Stage::Up(_))
    }

    pub(super) fn is_down(&self) -> bool {
        matches!(self.stage, Stage::Down)
    }

    /// Whether it is up, or about to be again after a cut.
    pub(super) fn is_working(&self) -> bool {
        self.is_up() || self.was_cut
    }
}

pub(super) struct Paths {
    shared: Arc<Shared>,
    is_client: bool,
    /// Those that have been dialled, in the order of `Shared::stats`.
    pub(super) all: Vec<Path>,
    untried: Vec<Pair>,
    parked: Vec<Parked>,
    pub(super) outgoing: Vec<Frame>,
    /// A queue pair could not be destroyed, so the peer may reach local memory for ever.
    pub(super) unstoppable: Option<Error>,
}

impl Paths {
    pub(super) fn new(shared: Arc<Shared>, is_client: bool) -> Self {
        let Pairing { planned, spare } = Pairing::new(&shared.local.infos(), &shared.remote.nics);
        let (all, parked, outgoing) = (Vec::new(), Vec::new(), Vec::new());
        let mut paths = Self { shared, is_client, all, untried: spare, parked, outgoing, unstoppable: None };
        if is_client {
            planned.into_iter().for_each(|pair| _ = paths.add(pair, true));
        } else {
            paths.untried.extend(planned);
        }
        paths
    }

    fn add(&mut self, pair: Pair, is_planned: bool) -> usize {
        let (local, remote) = (&self.shared.local.nics[pair.0].info, &self.shared.remote.nics[pair.1]);
        let stats = PathStats { local: local.name.clone(), remote: remote.name.clone(), ..PathStats::default() };
        lock(&self.shared.stats).push(stats);
        self.untried.retain(|&other| other != pair);
        let (stage, since, pause) = (Stage::Down, Instant::now(), Duration::ZERO);
        let (attempt, has_thread, server_is_up, was_cut, reached) = (0, false, false, false, None);
        let path = Path { pair, is_planned, stage, attempt, has_thread, server_is_up, since, pause, was_cut, reached };
        self.all.push(path);
        self.all.len() - 1
    }

    fn attempt(&self, at: usize) -> Attempt {
        let Path { pair: (local, remote), attempt: number, .. } = self.all[at];
        let (client_nic, server_nic) = if self.is_client { (local, remote) } else { (remote, local) };
        Attempt { client_nic: client_nic as u8, server_nic: server_nic as u8, number }
    }

    /// The path that a frame is about, unless the frame's attempt has ended.
    fn find(&self, attempt: Attempt) -> Option<usize> {
        (0..self.all.len()).find(|&at| self.attempt(at) == attempt && !self.all[at].is_down())
    }

    fn enter(&mut self, at: usize, stage: Stage) -> Stage {
        lock(&self.shared.stats)[at].is_up = matches!(stage, Stage::Up(_));
        self.all[at].since = Instant::now();
        std::mem::replace(&mut self.all[at].stage, stage)
    }

    /// Makes this side's queue pair, and tells the peer its address.
    fn dial(&mut self, at: usize, jobs: &mut Jobs) {
        let (local, pair) = (&self.shared.local, self.all[at].pair);
        self.all[at].server_is_up = false;
        match Half::new(&local.nics[pair.0], &self.shared.remote.nics[pair.1], self.is_client, &local.settings) {
            Ok((half, address)) => {
                self.enter(at, Stage::Dialling(Box::new(half)));
                self.outgoing.push(Frame::Dial { attempt: self.attempt(at), address });
            }
            Err(error) => self.fail(at, error.into(), jobs),
        }
    }

    pub(super) fn on_dial(&mut self, attempt: Attempt, address: Vec<u8>, jobs: &mut Jobs) -> Result<()> {
        if !self.is_client {
            let at = self.named_by_client(attempt)?;
            if !self.all[at].is_down() {
                return Err(unexpected("it dialled a path that was not down"));
            }
            self.all[at].attempt = attempt.number;
            self.dial(at, jobs);
        }
        if let Some(at) = self.find(attempt) {
            self.all[at].stage = match std::mem::replace(&mut self.all[at].stage, Stage::Down) {
                Stage::Dialling(half) => Stage::Queued(half, address),
                other => other,
            };
            self.start_thread(at, jobs);
        }
        Ok(())
    }

    /// Connecting can wait for the network, so it has a thread of its own. A path has one at a time.
    fn start_thread(&mut self, at: usize, jobs: &mut Jobs) {
        if !self.all[at].has_thread
            && matches!(self.all[at].stage, Stage::Queued(..))
            && let Stage::Queued(half, address) = self.enter(at, Stage::Connecting)
        {
            let (shared, attempt) = (self.shared.clone(), self.all[at].attempt);
            let connect = move || shared.tell(Command::Connected(at, attempt, Box::new(half.connect(&address))));
            match spawn("transfer-dial", connect) {
                Ok(_) => self.all[at].has_thread = true,
                Err(error) => self.fail(at, error.into(), jobs),
            }
        }
    }

    pub(super) fn on_connected(&mut self, at: usize, attempt: u32, channel: Result<Channel>, jobs: &mut Jobs) {
        self.all[at].has_thread = false;
        if self.all[at].attempt != attempt || !matches!(self.all[at].stage, Stage::Connecting) {
            return self.start_thread(at, jobs);
        }
        match channel.and_then(|channel| Link::new(channel, &self.shared.local.settings)) {
            Ok(link) => drop(self.enter(at, Stage::Trying(Box::new(link)))),
            Err(error) => return self.fail(at, error.into(), jobs),
        }
        if !self.is_client {
            self.outgoing.push(Frame::Up { attempt: self.attempt(at) });
        }
        self.begin_trial(at, jobs);
    }

    pub(super) fn on_up(&mut self, attempt: Attempt, jobs: &mut Jobs) {
        match self.find(attempt) {
            Some(at) if self.is_client => {
                self.all[at].server_is_up = true;
                self.begin_trial(at, jobs);
            }
            Some(at) => self.raise(at),
            None => {}
        }
    }

    fn begin_trial(&mut self, at: usize, jobs: &mut Jobs) {
        if let Path { server_is_up: true, stage: Stage::Trying(link), .. } = &mut self.all[at]
            && let Err(error) = link.probe(BEACON_LEN, Instant::now())
        {
            self.fail(at, error.into(), jobs);
        }
    }

    fn raise(&mut self, at: usize) {
        let stage = match std::mem::replace(&mut self.all[at].stage, Stage::Down) {
            Stage::Trying(link) => Stage::Up(link),
            other => other,
        };
        self.enter(at, stage);
        self.all[at].was_cut = false;
        self.all[at].reached = self.all[at].link().and_then(|link| link.channel.peer_ip);
        trace!(debug, peer = %self.shared.remote.address, path = self.name(at), "transfer: path is up");
    }

    pub(super) fn on_down(&mut self, attempt: Attempt, failure: Option<String>, jobs: &mut Jobs) -> Result<()> {
        let mut at = self.find(attempt);
        self.outgoing.extend(at.map(|_| Frame::Down { attempt, failure: None }));
        if at.is_none() && !self.is_client && failure.is_some() {
            // The client could not even dial. Transfers must not wait for that path, and their errors name the cause.
            let named = self.named_by_client(attempt)?;
            at = Some(named).filter(|&at| self.all[at].is_down() && self.all[at].attempt != attempt.number);
        }
        if let Some(at) = at {
            self.stop(at, failure.map(|text| error!(Unreachable, "the peer reports: {text}").into()), jobs);
        }
        self.unpark(jobs, |parked, _| parked.attempt == attempt);
        Ok(())
    }

    fn unpark(&mut self, jobs: &mut Jobs, wanted: impl Fn(&Parked, &Job) -> bool) {
        let freed = Vec::from_iter(self.parked.extract_if(.., |parked| wanted(parked, &jobs[parked.job])));
        freed.into_iter().for_each(|parked| jobs.put_back(parked.job, parked.slices));
    }

    /// A push that has been given up need not wait for the peer, which stops every path when it hears of the failure.
    pub(super) fn unpark_given_up(&mut self, jobs: &mut Jobs) {
        if !self.parked.is_empty() {
            self.unpark(jobs, |_, job| job.error.is_some());
        }
    }

    /// The server learns of a path from the client's first frame about it.
    fn named_by_client(&mut self, attempt: Attempt) -> Result<usize> {
        let pair = (attempt.server_nic.into(), attempt.client_nic.into());
        match self.all.iter().position(|path| path.pair == pair) {
            Some(at) => Ok(at),
            None if self.untried.contains(&pair) => Ok(self.add(pair, false)),
            None => Err(unexpected("it named a path that does not exist")),
        }
    }

    pub(super) fn fail(&mut self, at: usize, fault: Fault, jobs: &mut Jobs) {
        self.outgoing.push(Frame::Down { attempt: self.attempt(at), failure: Some(fault.error.to_string()) });
        self.stop(at, Some(fault), jobs);
    }

    /// Stops every path that the peer may be using. They are connected again at once, and no transfer fails by it.
    pub(super) fn cut(&mut self, jobs: &mut Jobs) {
        for at in 0..self.all.len() {
            // The server uses a path only after the client's `Up`.
            if self.all[at].is_up() || (self.all[at].link().is_some() && !self.is_client) {
                self.outgoing.push(Frame::Down { attempt: self.attempt(at), failure: None });
                self.stop(at, None, jobs);
            }
        }
    }

    /// Stops every path for good.
    pub(super) fn close(&mut self) {
        for at in 0..self.all.len() {
            self.take_down(at);
        }
        self.parked.clear();
    }

    /// Destroys a path's queue pair, and returns the slices that it had.
    fn take_down(&mut self, at: usize) -> Vec<(usize, Range<usize>)> {
        let (Stage::Trying(link) | Stage::Up(link)) = self.enter(at, Stage::Down) else { return Vec::new() };
        let (stopped, unfinished) = link.stop();
        self.unstoppable = self.unstoppable.take().or(stopped.err());
        unfinished
    }

    fn stop(&mut self, at: usize, fault: Option<Fault>, jobs: &mut Jobs) {
        let (was_up, lasted) = (self.all[at].is_up(), self.all[at].since.elapsed());
        let mut unfinished = self.take_down(at);
        if let Some(Fault { error, culprit }) = &fault {
            trace!(warn, peer = %self.shared.remote.address, path = self.name(at), %error, "transfer: path failed");
            if let Some(key) = *culprit {
                jobs.give_up(key, error.context(format_args!("the transfer failed on {}", self.name(at))));
            }
            unfinished.sort_by_key(|(key, _)| *key);
            for key in unfinished.chunk_by(|one, other| one.0 == other.0).map(|stripes| stripes[0].0) {
                jobs[key].strikes += 1;
                if jobs[key].strikes >= MAX_STRIKES {
                    let tried =
                        format!("{MAX_STRIKES} paths in a row failed under the transfer, last {}", self.name(at));
                    jobs.give_up(key, error.context(tried));
                }
            }
        }
        let (attempt, since, mut retries) = (self.attempt(at), Instant::now(), 0);
        for (job, slices) in unfinished {
            retries += if jobs[job].error.is_none() { slices.len() as u64 } else { 0 };
            if jobs[job].order.offer.terms.writable {
                self.parked.push(Parked { attempt, since, job, slices });
            } else {
                jobs.put_back(job, slices);
            }
        }
        let (path, stats) = (&mut self.all[at], &mut lock(&self.shared.stats)[at]);
        stats.retries += retries;
        path.was_cut = fault.is_none();
        match fault {
            Some(fault) => {
                // A path that fails again soon after its trial backs off like one that never passed it.
                let pause = if was_up && lasted > RETRY[1] { Duration::ZERO } else { path.pause * 2 };
                path.pause = pause.clamp(RETRY[0], if was_up { RETRY[0] * 10 } else { RETRY[1] });
                (stats.failovers, stats.last_failure) = (stats.failovers + u64::from(was_up), Some(fault.error));
            }
            None => (path.pause, stats.cuts) = (Duration::ZERO, stats.cuts + u64::from(was_up)),
        }
    }

    /// Takes the completions of every link, and returns whether there were any.
    pub(super) fn reap(&mut self, arm: bool, jobs: &mut Jobs) -> bool {
        let mut any = false;
        for at in 0..self.all.len() {
            let is_on_trial = self.is_client && !self.all[at].is_up();
            let Some(link) = self.all[at].link_mut() else { continue };
            match link.reap(arm, jobs, (&self.shared.stats, at)) {
                Ok(false) => continue,
                Ok(true) if is_on_trial && link.has_answered => {
                    self.raise(at);
                    self.outgoing.push(Frame::Up { attempt: self.attempt(at) });
                }
                Ok(true) => {}
                Err(fault) => self.fail(at, fault, jobs),
            }
            any = true;
        }
        any
    }

    /// Does what is due, and returns when to come again. Completions must have been taken since `now`.
    pub(super) fn tend(&mut self, now: Instant, jobs: &mut Jobs) -> Instant {
        let Settings { path_timeout: timeout, patience, .. } = self.shared.local.settings;
        for parked in self.parked.iter().filter(|parked| now >= parked.since + patience) {
            let address = self.shared.remote.address;
            let error =
                error!(Unreachable, "a path has stopped, and {address} has not confirmed that for {patience:?}");
            jobs.give_up(parked.job, error);
        }
        for at in 0..self.all.len() {
            if let Err(error) = self.check(at, now, timeout) {
                self.fail(at, error.into(), jobs);
            }
        }
        let is_due = |path: &Path| path.is_down() && now >= path.since + path.pause;
        if self.is_client {
            let is_wanted = |path: &Path| is_due(path) && (path.is_planned || path.was_cut);
            for at in Vec::from_iter((0..self.all.len()).filter(|&at| is_wanted(&self.all[at]))) {
                self.redial(at, jobs);
            }
            self.try_spares(is_due, jobs);
        }
        let next = self.all.iter().map(|path| match &path.stage {
            Stage::Down if self.is_client && !is_due(path) => path.since + path.pause,
            Stage::Up(link) if link.is_busy() => now + SUSPICION,
            _ => now + timeout / 2,
        });
        next.fold(now + timeout / 2, Instant::min)
    }

    fn redial(&mut self, at: usize, jobs: &mut Jobs) {
        self.all[at].attempt = self.all[at].attempt.wrapping_add(1);
        self.dial(at, jobs);
    }

    /// Dials spare pairs of which neither port has a path, or one under way that has not failed before.
    fn try_spares(&mut self, is_due: impl Fn(&Path) -> bool, jobs: &mut Jobs) {
        while self.all.iter().any(|path| path.is_planned && !path.is_working()) {
            let has_promise = |path: &&Path| match path.is_planned {
                true => path.is_working() || path.pause.is_zero(),
                false => !path.is_down(),
            };
            let taken = Vec::from_iter(self.all.iter().filter(has_promise).map(|path| path.pair));
            let is_free = |pair: &Pair| taken.iter().all(|other| other.0 != pair.0 && other.1 != pair.1);
            let is_spare = |path: &Path| !path.is_planned && is_due(path) && is_free(&path.pair);
            let at = match self.untried.iter().copied().find(is_free) {
                Some(pair) => self.add(pair, false),
                None => {
                    match (0..self.all.len()).filter(|&at| is_spare(&self.all[at])).min_by_key(|&at| self.all[at].since)
                    {
                        Some(at) => at,
                        None => return,
                    }
                }
            };
            self.redial(at, jobs);
        }
    }

    /// Probes a path that is idle, and fails one that is silent.
    fn check(&mut self, at: usize, now: Instant, timeout: Duration) -> Result<()> {
        let Path { stage, since, pair, was_cut, .. } = &mut self.all[at];
        match stage {
            // The client may have seen a failure instead of the cut, and need not dial a spare again.
            Stage::Down if !self.is_client && now >= *since + timeout => {
                *was_cut = false;
                Ok(())
            }
            Stage::Trying(link) | Stage::Up(link) if link.is_busy() => {
                match now.saturating_duration_since(link.heard) {
                    silence if silence >= timeout => Err(error!(Unreachable, "no request completed for {timeout:?}")),
                    silence if silence >= SUSPICION => check_port(&self.shared.local.nics[pair.0]),
                    _ => Ok(()),
                }
            }
            Stage::Up(link) if now >= link.heard + timeout / 2 => link.probe(8, now),
            Stage::Down | Stage::Up(_) => Ok(()),
            _ if now >= *since + timeout * 3 => Err(error!(TimedOut, "connecting took more than {:?}", timeout * 3)),
            _ => Ok(()),
        }
    }

    /// Whether every pair of ports has been tried, and has failed.
    pub(super) fn have_all_failed(&self) -> bool {
        self.untried.is_empty() && self.all.iter().all(|path| !path.is_working() && !path.pause.is_zero())
    }

    fn name(&self, at: usize) -> String {
        let (local, remote) = self.all[at].pair;
        format!("{} to {}", self.shared.local.nics[local].info.name, self.shared.remote.nics[remote].name)
    }

    /// The error for when no path is up. It names each with its cause.
    pub(super) fn none_left(&self) -> Error {
        let (stats, address) = (lock(&self.shared.stats).clone(), self.shared.remote.address);
        if stats.is_empty() {
            let names = |nics: &[NicInfo]| Vec::from_iter(nics.iter().map(|nic| &*nic.name)).join(", ");
            let (own, its) = (names(&self.shared.local.infos()), names(&self.shared.remote.nics));
            return error!(
                Unreachable,
                "no path to {address} works: no port here ({own}) has reached one there ({its})"
            );
        }
        let cause =
            |stats: &PathStats| stats.last_failure.as_ref().map_or("not connected yet".into(), Error::to_string);
        let causes = Vec::from_iter((0..stats.len()).map(|at| format!("{}: {}", self.name(at), cause(&stats[at]))));
        error!(Unreachable, "no path to {address} works: {}", causes.join("; "))
    }
}
