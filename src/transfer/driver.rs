//! The thread that serves one peer. It owns the control channel, the paths, and the pages of all that is unfinished.

use std::collections::HashMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::control::{Control, await_backup, call_backup};
use super::jobs::{Job, Jobs};
use super::paths::{Path, Paths};
use super::schedule::post_waiting;
use super::settings::{MAX_OPEN, MAX_OPEN_RUNS, random, spawn};
use super::shared::{Command, Leased, Order, Shared, hand_back};
use super::wire::{Frame, Report, Terms, unexpected};
use crate::error::{Error, ErrorKind, Result, error};
use crate::util::fd::sleep;
use crate::util::{lock, trace};

/// While completions keep coming, the control channel is looked at this often.
const GLANCE: Duration = Duration::from_micros(500);
/// How long the peer's frames may keep the commands and the paths waiting. Each `Dial` costs a queue pair.
const TURN: Duration = Duration::from_millis(2);
/// How long connecting waits for the other paths once one is up.
const STRAGGLERS: Duration = Duration::from_millis(500);
/// How long a closing session waits for the peer to take its last frames.
const LINGER: Duration = Duration::from_millis(500);

pub(super) struct Driver {
    shared: Arc<Shared>,
    is_client: bool,
    control: Control,
    /// The frames that have arrived and wait for their turn, and the error that came after them.
    frames: std::vec::IntoIter<Frame>,
    lost: Option<Error>,
    paths: Paths,
    jobs: Jobs,
    leases: HashMap<u64, Leased>,
    /// The peer's offers that have been neither released nor revoked, with the number of their runs; and the sum of
    /// those.
    offers: HashMap<u64, usize>,
    offered_runs: usize,
    /// Since when no path has been up, or since when one has.
    outage: Result<Instant, Instant>,
    is_on_trial: bool,
    /// When to look for a second control connection; `None` while a thread is making one.
    next_backup: Option<Instant>,
    ending: Option<Error>,
    /// Always empty, and kept for its capacity.
    fds: Vec<PollFd<'static>>,
}

impl Driver {
    pub(super) fn new(shared: Arc<Shared>, control: Control, is_client: bool) -> Self {
        Self {
            paths: Paths::new(shared.clone(), is_client),
            shared,
            is_client,
            control,
            frames: Default::default(),
            lost: None,
            jobs: Jobs::default(),
            leases: HashMap::new(),
            offers: HashMap::new(),
            offered_runs: 0,
            outage: Err(Instant::now()),
            is_on_trial: is_client,
            next_backup: Some(Instant::now()),
            ending: None,
            fds: Vec::new(),
        }
    }

    pub(super) fn run(mut self) {
        let Err(error) = self.serve();
        self.ending = Some(error);
    }

    fn serve(&mut self) -> Result<std::convert::Infallible> {
        let spin = self.shared.local.settings.spin;
        let (mut glanced, mut worked) = (Instant::now(), Instant::now());
        loop {
            let now = Instant::now();
            let mut is_busy = self.obey()? | self.paths.reap(false, &mut self.jobs);
            worked = if is_busy { now } else { worked };
            is_busy = is_busy || now < worked + spin || self.paths.reap(true, &mut self.jobs);
            post_waiting(&mut self.paths, &mut self.jobs, now);
            self.finish_jobs();
            self.flush()?;
            if is_busy && now < glanced + GLANCE {
                continue;
            }
            let wake = self.tend(now)?;
            self.listen(if is_busy { Duration::ZERO } else { wake.saturating_duration_since(Instant::now()) })?;
            glanced = Instant::now();
        }
    }

    fn send(&mut self, frame: &Frame) {
        // A path's `Down` must reach the peer before the end of any transfer that used the path.
        self.paths.outgoing.drain(..).for_each(|frame| self.control.send(&frame));
        self.control.send(frame);
    }

    fn flush(&mut self) -> Result<()> {
        self.paths.outgoing.drain(..).for_each(|frame| self.control.send(&frame));
        self.control.flush()?;
        self.paths.unstoppable.clone().map_or(Ok(()), Err)
    }

    /// Does what time has made due, and returns when to come again.
    fn tend(&mut self, now: Instant) -> Result<Instant> {
        let mut wake = self.paths.tend(now, &mut self.jobs);
        self.outage = match (self.outage, self.paths.all.iter().any(Path::is_up)) {
            (Err(_), true) => Ok(now),
            (Ok(_), false) => Err(now),
            (same, _) => same,
        };
        if let Err(since) = self.outage {
            let limit = since + self.shared.local.settings.patience;
            if now < limit {
                wake = wake.min(limit);
            } else if !self.jobs.turns.is_empty() {
                let error = self.paths.none_left();
                self.give_up(|_| true, &error);
            }
        }
        if self.is_on_trial {
            wake = wake.min(self.judge_trial(now));
        }
        self.arrange_backup(now);
        // A path that has just failed leaves slices for the others, and may have ended a transfer.
        post_waiting(&mut self.paths, &mut self.jobs, now);
        self.finish_jobs();
        self.flush().map(|()| wake)
    }

    /// Tells the thread that is connecting once the first attempts have shown enough.
    fn judge_trial(&mut self, now: Instant) -> Instant {
        let (limit, is_settled) = match self.outage {
            Ok(since) => (since + STRAGGLERS, self.paths.all.iter().all(|path| path.is_up() || path.is_down())),
            Err(since) => (since + self.shared.local.settings.patience, self.paths.have_all_failed()),
        };
        if is_settled || now >= limit {
            let trial = self.outage.map(drop).map_err(|_| self.paths.none_left());
            self.shared.inbox.update(|inbox| inbox.trial = Some(trial));
            self.is_on_trial = false;
        }
        limit
    }

    /// Deals with the peer's frames for one turn. If none is left over, it first sleeps for up to `timeout`.
    fn listen(&mut self, timeout: Duration) -> Result<()> {
        if self.frames.len() == 0 {
            self.receive(timeout)?;
        }
        let limit = Instant::now() + TURN;
        while let Some(frame) = self.frames.next() {
            self.on_frame(frame)?;
            if self.frames.len() > 0 && Instant::now() >= limit {
                return Ok(());
            }
        }
        self.frames = Default::default();
        self.lost.take().map_or(Ok(()), Err)
    }

    fn receive(&mut self, timeout: Duration) -> Result<()> {
        let mut fds = recycle(std::mem::take(&mut self.fds));
        fds.push(PollFd::new(&self.shared.doorbell, PollFlags::IN));
        self.control.watch(&mut fds);
        let sockets = 1..fds.len();
        let queues = self.paths.all.iter().filter_map(|path| path.link()?.channel.fd());
        fds.extend(queues.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)));
        sleep(&mut fds, Some(timeout))?;
        if !fds[0].revents().is_empty() {
            self.shared.doorbell.clear();
        }
        let is_quiet = !sockets.is_empty() && fds[sockets].iter().all(|fd| fd.revents().is_empty());
        self.fds = recycle(fds);
        if !is_quiet {
            let mut frames = Vec::new();
            self.lost = self.control.receive(&mut frames).err();
            self.frames = frames.into_iter();
        }
        Ok(())
    }

    /// Carries out the handles' commands, and returns whether there were any.
    fn obey(&mut self) -> Result<bool> {
        let commands = self.shared.take_commands();
        let (any, mut closes, mut revoked) = (!commands.is_empty(), false, Vec::new());
        for command in commands {
            match command {
                Command::Transfer(order) => self.begin(order),
                Command::Cancel(ending, error) => {
                    self.give_up(|job| Arc::as_ptr(&job.order.ending) == ending.as_ptr(), &error)
                }
                Command::Lease(terms, leased) => {
                    self.leases.insert(terms.lease, leased);
                    self.send(&Frame::Offer(terms));
                }
                Command::Revoke(lease, error) => {
                    if let Some(leased) = self.leases.remove(&lease) {
                        self.send(&Frame::Revoke { lease });
                        revoked.push((leased, error));
                    }
                }
                Command::Release(lease, report) => {
                    if self.forget_offer(lease) {
                        self.send(&Frame::Release { lease, report });
                    }
                }
                Command::Send(frame) => self.send(&frame),
                Command::Connected(at, attempt, channel) => {
                    self.paths.on_connected(at, attempt, *channel, &mut self.jobs)
                }
                Command::Backup(stream) => {
                    let pause = match stream.map(|stream| self.control.add(stream)) {
                        Some(Ok(())) => Duration::from_secs(1),
                        _ => self.shared.local.settings.patience,
                    };
                    self.next_backup = Some(Instant::now() + pause);
                }
                Command::Close => closes = true,
            }
        }
        if !revoked.is_empty() {
            self.paths.cut(&mut self.jobs);
            revoked.into_iter().for_each(|(leased, error)| self.end_lease(leased, Err(error)));
        }
        if closes { Err(error!(Disconnected, "the Peer was dropped")) } else { Ok(any) }
    }

    fn on_frame(&mut self, frame: Frame) -> Result<()> {
        match frame {
            Frame::Dial { attempt, address } => self.paths.on_dial(attempt, address, &mut self.jobs)?,
            Frame::Up { attempt } => self.paths.on_up(attempt, &mut self.jobs),
            Frame::Down { attempt, failure } => self.paths.on_down(attempt, failure, &mut self.jobs)?,
            Frame::Offer(terms) => self.on_offer(terms)?,
            Frame::Release { lease, report } => self.on_release(lease, report),
            Frame::Revoke { lease } => {
                self.forget_offer(lease);
                self.shared.inbox.with(|inbox| inbox.offers.retain(|terms| terms.lease != lease));
                self.give_up(|job| job.order.offer.terms.lease == lease, &self.revoked());
                // The cut that follows may have looked like a failure.
                self.jobs.keys(|job| job.strikes > 0).into_iter().for_each(|key| self.jobs[key].strikes = 0);
            }
            Frame::Message(_) if self.shared.inbox.with(|inbox| inbox.messages.len()) >= MAX_OPEN => {
                return Err(unexpected("it sent more messages than may be unread"));
            }
            Frame::Message(message) => self.shared.inbox.update(|inbox| inbox.messages.push_back(message)),
            Frame::Credit => {
                let unread = &mut lock(&self.shared.outbox).unread;
                *unread = unread.saturating_sub(1);
            }
            Frame::Backup { nic, port, token } => self.on_backup(nic.into(), port, token),
            Frame::Close { reason } => return Err(error!(Disconnected, "the peer closed it: {reason}")),
            Frame::Hello { .. } | Frame::Welcome { .. } => return Err(unexpected("it sent a second greeting")),
            Frame::Optional => {}
        }
        Ok(())
    }

    fn on_offer(&mut self, terms: Terms) -> Result<()> {
        self.offered_runs += terms.runs.len();
        if self.offers.insert(terms.lease, terms.runs.len()).is_some()
            || terms.keys.len() != self.shared.remote.nics.len()
        {
            return Err(unexpected("an offer has a number that is in use, or not one key for each port"));
        }
        if self.offers.len() > MAX_OPEN || self.offered_runs > MAX_OPEN_RUNS {
            return Err(unexpected("it made more offers than may be open"));
        }
        self.shared.inbox.update(|inbox| {
            if terms.lease <= std::mem::replace(&mut inbox.last_offer, terms.lease) {
                return Err(unexpected("the numbers of its offers do not rise"));
            }
            inbox.offers.push_back(terms);
            Ok(())
        })
    }

    fn forget_offer(&mut self, lease: u64) -> bool {
        self.offers.remove(&lease).map(|runs| self.offered_runs -= runs).is_some()
    }

    fn revoked(&self) -> Error {
        error!(Cancelled, "{} has taken the pages of its offer back", self.shared.remote.address)
    }

    fn on_release(&mut self, lease: u64, report: Report) {
        let Some(leased) = self.leases.remove(&lease) else { return };
        let Some(failure) = &report.failure else { return self.end_lease(leased, Ok(report)) };
        // A peer that has failed may have left a WRITE on its way. A late READ harms nobody.
        if leased.writable {
            self.paths.cut(&mut self.jobs);
        }
        self.end_lease(leased, Err(error!(Cancelled, "{} did not finish: {failure}", self.shared.remote.address)));
    }

    fn end_lease(&self, Leased { pages, ending, .. }: Leased, result: Result<Report>) {
        let mut outbox = lock(&self.shared.outbox);
        (outbox.leases, outbox.runs) = (outbox.leases - 1, outbox.runs - pages.runs().len());
        drop(outbox);
        let outcome = match &self.paths.unstoppable {
            None => (Some(pages), result),
            Some(error) => {
                std::mem::forget(pages);
                (None, Err(error.context("the pages are leaked, since the peer may still reach them")))
            }
        };
        hand_back(ending, outcome);
    }

    fn begin(&mut self, order: Order) {
        let is_open = self.offers.contains_key(&order.offer.terms.lease);
        let key = self.jobs.insert(order);
        if !is_open {
            self.jobs.give_up(key, self.revoked());
        }
    }

    fn give_up(&mut self, which: impl Fn(&Job) -> bool, error: &Error) {
        self.jobs.keys(which).into_iter().for_each(|key| self.jobs.give_up(key, error.clone()));
    }

    /// Hands back the pages of the transfers that have ended.
    fn finish_jobs(&mut self) {
        self.paths.unpark_given_up(&mut self.jobs);
        while let Some((key, job)) = self.jobs.pop_ended() {
            self.paths.all.iter_mut().filter_map(Path::link_mut).for_each(|link| link.detach(key));
            let Order { pages, bytes, offer, ending, .. } = job.order;
            let mut outbox = lock(&self.shared.outbox);
            (outbox.transfers, outbox.bytes) = (outbox.transfers - 1, outbox.bytes - bytes);
            drop(outbox);
            match (&job.error, &mut *lock(&offer.report)) {
                (Some(error), report) => _ = report.failure.get_or_insert_with(|| error.to_string()),
                (None, report) => report.bytes = report.bytes.saturating_add(bytes as u64),
            }
            // This queues the release before your code can drop the `Peer`.
            drop(offer);
            hand_back(ending, (Some(pages), job.error.map_or(Ok(()), Err)));
        }
    }

    /// Has the client open a second control connection, over a working path that the first does not use.
    fn arrange_backup(&mut self, now: Instant) {
        if self.is_client || self.control.connections() != 1 || self.next_backup.is_none_or(|next| now < next) {
            return;
        }
        let (nics, used) = (&self.shared.local.nics, self.control.local_ips());
        if used.iter().any(|&ip| ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST) {
            return self.next_backup = None;
        }
        let mut up = self.paths.all.iter().filter(|path| path.is_up()).map(|path| path.pair.0).peekable();
        let has_any = up.peek().is_some();
        let Some((nic, ip)) = up.find_map(|nic| Some((nic, nics[nic].info.ip.filter(|ip| !used.contains(ip))?))) else {
            return self.next_backup = Some(now + if has_any { Duration::from_millis(10) } else { Duration::ZERO });
        };
        let (shared, token) = (self.shared.clone(), random());
        let listening = TcpListener::bind((ip, 0)).map_err(Error::from).and_then(|listener| {
            let (port, limit) = (listener.local_addr()?.port(), shared.local.settings.path_timeout);
            spawn("transfer-dial", move || shared.tell(Command::Backup(await_backup(&listener, token, limit))))?;
            Ok(port)
        });
        self.next_backup = listening.is_err().then(|| now + self.shared.local.settings.patience);
        if let Ok(port) = listening {
            self.send(&Frame::Backup { nic: nic as u8, port, token });
        }
    }

    fn on_backup(&mut self, nic: usize, port: u16, token: u64) {
        // The address is one that a READ has reached, so the peer cannot send this side to a third party.
        if let Some(ip) = self.shared.remote.nics.get(nic).and_then(|nic| nic.ip)
            && self.paths.all.iter().any(|path| path.reached == Some(ip))
            && self.is_client
            && self.control.connections() < 3
            && self.next_backup.is_some()
        {
            let (shared, limit) = (self.shared.clone(), self.shared.local.settings.path_timeout);
            let call = move || shared.tell(Command::Backup(call_backup(SocketAddr::new(ip, port), token, limit)));
            self.next_backup = spawn("transfer-dial", call).err().map(|_| Instant::now());
        }
    }
}

/// Empties a list, and keeps its allocation for other borrows.
fn recycle<'a>(fds: Vec<PollFd<'_>>) -> Vec<PollFd<'a>> {
    fds.into_iter().map_while(|_| None).collect()
}

/// Ends the session, also after a panic. The queue pairs go first, and only then does anybody get pages back.
impl Drop for Driver {
    fn drop(&mut self) {
        let cause = self.ending.take().unwrap_or_else(|| error!(Other, "the engine's thread has stopped"));
        let error = cause.context(format_args!("the session with {} has ended", self.shared.remote.address));
        trace!(debug, %error, "transfer: session ended");
        self.paths.close();
        for command in self.shared.close(&error) {
            match command {
                Command::Transfer(order) => drop(self.jobs.insert(order)),
                Command::Lease(terms, leased) => drop(self.leases.insert(terms.lease, leased)),
                _ => {}
            }
        }
        *lock(&self.shared.local.peers) -= 1;
        self.shared.inbox.update(|inbox| {
            inbox.offers.clear();
            inbox.closed = Some(error.clone());
        });
        self.jobs.end_all(&error);
        self.finish_jobs();
        std::mem::take(&mut self.leases).into_values().for_each(|leased| self.end_lease(leased, Err(error.clone())));
        let was_dropped = cause.kind() == ErrorKind::Disconnected;
        self.send(&Frame::Close { reason: if was_dropped { "it has finished".to_owned() } else { cause.to_string() } });
        self.control.close(LINGER);
    }
}
