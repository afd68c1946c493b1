//! One connection's queues and state, and how completions, events and time move them on. Nothing here waits.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arena::Arena;
use super::close::Ending;
use super::flow::{Flow, Phase, SPARE_RECEIVES};
use super::queue::Queue;
use super::receive::Inbox;
use super::send::Outbox;
use super::signals::{Raised, Signals};
use super::wire::{ALIGN, BEACON_LEN, Frame, HEADER_LEN, Hello, Refusal, SLOT_SIZES};
use super::{ConnectionOptions, failure};
use crate::{
    Access, Attached, Buf, CmEventKind, CmId, Completion, Cq, Error, ErrorKind, Features, Op, Protocol, Qp, Result,
    Shared, Status,
};

const SLOTS: u16 = 24;
const SLOT_SIZE: usize = 1024;
const RECEIVES: u32 = (SLOTS + SPARE_RECEIVES) as u32;
/// A header and 64 bytes, which is all that siw takes.
pub const INLINE: usize = HEADER_LEN + 64;
/// The most segments in one request.
pub const SEGMENTS: usize = 3;
/// The timer ticks four times in the peer timeout. The second since a sign of life sends a probe, and the
/// fourth is the verdict.
const TICKS: u32 = 4;
/// How long a client on iWARP waits before it first probes again; see [`Engine::nudge`].
const FIRST_NUDGE: Duration = Duration::from_millis(10);

/// What a connection needs of its device and the system.
pub struct Resources {
    qp: Qp,
    cq: Cq,
    signals: Arc<Signals>,
    window: Option<Shared>,
    beacon: Attached<Shared>,
    slot_size: usize,
}

impl Resources {
    /// Makes them for `id`, with every receive posted.
    pub fn new(id: &CmId, options: &ConnectionOptions) -> Result<Self> {
        let context = id.context()?;
        let (pd, limits) = (options.pd(&context)?, context.capabilities());
        let signals = Arc::new(Signals::new(context.create_channel()?, id.channel().clone())?);
        let mut cq = context.cq(Queue::DEPTH + RECEIVES).channel(&signals.completions).build()?;
        let segments = limits.max_sge.min(SEGMENTS as u32);
        let builder = pd.qp().send_depth(Queue::DEPTH).recv_depth(RECEIVES).max_send_sge(segments).port(id.port());
        let mut qp = match builder.clone().max_inline(INLINE as u32).build(&cq, &cq) {
            Err(error) if error.kind() == ErrorKind::InlineTooLarge => builder.build(&cq, &cq)?,
            built => built?,
        };
        // Other peers could reach a window in a shared domain, so there the slots get its memory.
        let (window, slot_size) = if options.domains.is_none() {
            (Some(pd.alloc_shared(options.window, Access::REMOTE_WRITE)?), SLOT_SIZE)
        } else {
            (None, (SLOT_SIZE + options.window / RECEIVES as usize / ALIGN * ALIGN).min(*SLOT_SIZES.end()))
        };
        let beacon = qp.attach(&pd.alloc_shared(BEACON_LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?)?;
        for buf in pd.alloc(RECEIVES as usize * slot_size)?.into_bufs(slot_size)? {
            qp.recv(buf, 0)?;
        }
        cq.arm()?;
        Ok(Self { qp, cq, signals, window, beacon, slot_size })
    }
}

pub struct Engine {
    /// Dropped first: on iWARP, destroying a queue pair whose request is unanswered blocks, and this sees to that.
    pub(super) id: CmId,
    pub(super) queue: Queue,
    cq: Cq,
    pub(super) signals: Arc<Signals>,
    pub(super) options: ConnectionOptions,
    pub(super) peer: SocketAddr,
    pub(super) flow: Flow,
    pub(super) inbox: Inbox,
    pub(super) outbox: Outbox,
    /// Where READs and atomics land on their way to the program.
    pub(super) landing: Arena,
    pub(super) ending: Ending,
    /// Why nothing more can be sent. What arrived before can still be read.
    pub(super) failure: Option<Error>,
    /// Whether something has happened that another operation may be waiting for.
    pub(super) changed: bool,
    /// Whether the next completion makes an event, or has made one that nobody has seen.
    pub(super) armed: bool,
    /// When the handshake began.
    began: Instant,
    established: bool,
    /// While a client on iWARP has yet to hear anything: how long it waits after its next probe.
    nudging: Option<Duration>,
    /// Once the peer has broken a rule, nothing that it sent afterwards counts.
    distrusted: bool,
    /// Ticks since the last sign of life.
    silence: u32,
}

impl Engine {
    /// The accepting side knows the `peer`'s hello from the start.
    pub fn new(
        id: CmId,
        resources: Resources,
        options: &ConnectionOptions,
        peer: Option<Hello>,
        began: Instant,
    ) -> Self {
        let Resources { qp, cq, signals, window, beacon, slot_size } = resources;
        let limits = cq.context().capabilities();
        signals.set_timer(Some(options.connect_timeout.saturating_sub(began.elapsed())));

        let max_message = options.max_message as u64;
        let lent = window.as_ref().map(Shared::remote);
        let ours = Hello { slots: SLOTS, slot_size, max_message, window: lent, beacon: Some(beacon.remote()) };
        let mut flow = Flow::new(ours, if peer.is_some() { Phase::Silent } else { Phase::Open });
        flow.peer = peer.unwrap_or_default();
        let landing = if limits.has(Features::READ_INTO_BUF) { Access::empty() } else { Access::REMOTE_WRITE };
        let has_immediates = limits.has(Features::IMMEDIATES);
        Self {
            queue: Queue::new(qp, beacon),
            cq,
            peer: id.peer_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
            id,
            signals,
            options: options.clone(),
            flow,
            inbox: Inbox::new(window, SLOTS.into()),
            outbox: Outbox::new(Arena::new(options.window / 2, Access::empty()), has_immediates),
            landing: Arena::new(options.window / 8, landing),
            ending: Ending::default(),
            failure: None,
            changed: false,
            armed: true,
            began,
            established: false,
            nudging: None,
            distrusted: false,
            silence: 0,
        }
    }

    pub(super) fn is_iwarp(&self) -> bool {
        self.cq.context().capabilities().protocol == Protocol::IWARP
    }

    /// Whether the handshake is over, whatever has happened since.
    pub(super) fn has_opened(&self) -> bool {
        self.established && self.nudging.is_none() && self.flow.phase > Phase::Silent
    }

    /// Takes in one batch of completions, and sends what they call for. More may be ready.
    #[inline(always)]
    pub(super) fn pump(&mut self) {
        if self.take_batch() {
            self.catch_up();
        }
    }

    /// As [`pump`](Self::pump), for all that are ready.
    pub(super) fn pump_all(&mut self) {
        self.drain();
        self.catch_up();
    }

    /// Takes in all that are ready. The batches are few, so a peer cannot keep it here.
    fn drain(&mut self) {
        for _ in 0..Queue::DEPTH + RECEIVES {
            if !self.take_batch() {
                break;
            }
        }
    }

    /// Says whether there was a batch.
    #[inline(always)]
    fn take_batch(&mut self) -> bool {
        loop {
            let (done, was_last) = match self.cq.poll() {
                Ok(batch) if batch.is_empty() => return false,
                Ok(mut batch) => (batch.next(), batch.is_empty()),
                Err(error) => {
                    self.fail(error);
                    return false;
                }
            };
            if let Some(done) = done {
                self.complete(done);
            }
            if was_last {
                return true;
            }
        }
    }

    #[inline(always)]
    fn complete(&mut self, done: Completion) {
        self.changed = true;
        if done.code() != Status::SUCCESS {
            return self.request_failed(&done);
        }
        if done.op() != Op::Recv {
            if self.queue.complete(done.token(), done.requests()) {
                self.heard();
            }
            return;
        }
        self.heard();
        let placed = done.written().and(done.immediate());
        let Some(buf) = done.into_bufs().next().filter(|_| !self.distrusted) else { return };
        let frame = match placed {
            Some(immediate) => self.flow.receive_immediate(immediate),
            None => self.flow.receive(&buf),
        };
        match frame {
            Ok(frame) if frame.uses_slot() => self.inbox.push(frame, buf),
            Ok(frame) => {
                self.repost(buf);
                if frame == Frame::Ready {
                    self.start_ticking();
                }
            }
            Err(error) => self.distrust(&error),
        }
    }

    #[inline]
    fn heard(&mut self) {
        self.silence = 0;
        if self.nudging.take().is_some() {
            self.start_ticking();
        }
    }

    #[inline(always)]
    pub(super) fn repost(&mut self, buf: Buf) {
        // It is refused only by a queue pair that has failed, and a completion or an event tells of that.
        let _ = self.queue.qp.recv(buf, 0);
    }

    /// Sends what needs no operation to drive it.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) {
        let is_due = self.flow.owes_credit() || self.inbox.answer.is_some() || self.outbox.has_backlog();
        if (is_due || self.ending.is_due()) && self.has_opened() && self.failure.is_none() {
            // Nobody is waiting for these, so the error goes to the connection.
            if let Err(error) = self.send_what_is_due() {
                self.fail(error);
            }
        }
    }

    fn send_what_is_due(&mut self) -> Result<()> {
        if !self.ending.has_sent_close() && self.flow.phase < Phase::Closed {
            if let Some(target) = self.inbox.answer
                && self.send_control(Frame::Answer(target))?
            {
                self.inbox.answer = None;
            }
            self.send_backlog()?;
            if self.flow.owes_credit() {
                self.send_control(Frame::Credit)?;
            }
        }
        self.send_ending()
    }

    /// Acts on the descriptors that are readable. Once the queue is armed too, they are no longer so.
    pub(super) fn serve(&mut self, raised: Raised) {
        self.armed &= !raised.completions;
        self.drain();
        if raised.events {
            self.read_events();
        }
        if raised.timer
            && self.signals.timer_expired()
            && self.failure.is_none()
            && let Err(error) = self.tick()
        {
            let error = self.blame(error);
            self.fail(error);
        }
        self.catch_up();
    }

    /// Makes ready to sleep. It is put off until then, so that its system calls do not delay a reply.
    pub(super) fn arm(&mut self) {
        self.armed = true;
        if let Err(error) = self.discard_events().and_then(|()| self.cq.arm()) {
            self.fail(error);
        }
        self.pump_all();
    }

    fn discard_events(&self) -> Result<()> {
        // Arming gives one event. More come only from the crate itself, for a queue pair that has failed.
        while self.signals.completions.wait(Duration::ZERO)?.is_some() && self.failure.is_some() {}
        Ok(())
    }

    fn read_events(&mut self) {
        loop {
            let outcome = match self.id.channel().wait(Duration::ZERO).map(|event| event.map(|event| event.kind)) {
                Ok(None) => return,
                Ok(Some(CmEventKind::Established(answer))) => self.establish(&answer.private_data),
                Ok(Some(CmEventKind::Disconnected)) => Err(self.ended()),
                Ok(Some(CmEventKind::Failed(error))) | Err(error) => {
                    Err(Refusal::explain(error.private_data()).map_or(error, |cause| self.cannot_connect(&cause)))
                }
                Ok(Some(_)) => Ok(()),
            };
            self.changed = true;
            if let Err(error) = outcome {
                // The peer's last frames were there before the event, and say whether this is an orderly end.
                self.drain();
                self.fail(error);
            }
        }
    }

    fn establish(&mut self, answer: &[u8]) -> Result<()> {
        if self.flow.peer == Hello::default() {
            self.flow.peer = Hello::parse(answer).map_err(|cause| self.cannot_connect(&cause))?;
            // On iWARP the accepting side may not send until this has come.
            self.send_control(Frame::Ready)?;
            if self.is_iwarp() {
                self.nudge(FIRST_NUDGE)?;
            }
        }
        self.established = true;
        self.start_ticking();
        Ok(())
    }

    /// siw answers a request before it starts to read the socket, and what comes in between lies there until more
    /// does. So a client probes, at growing intervals, until it has heard something.
    fn nudge(&mut self, wait: Duration) -> Result<()> {
        self.nudging = Some(wait.saturating_mul(2));
        self.signals.set_timer(Some(wait.min(self.options.connect_timeout.saturating_sub(self.began.elapsed()))));
        self.probe()
    }

    fn probe(&mut self) -> Result<()> {
        if self.queue.has_control_room(1) { self.queue.confirm(&self.flow.peer) } else { Ok(()) }
    }

    fn cannot_connect(&self, cause: &Error) -> Error {
        Error::new(cause.kind(), format!("cannot connect to {}: {cause}", self.peer))
    }

    fn start_ticking(&mut self) {
        if self.has_opened() && self.failure.is_none() {
            self.signals.set_timer(self.options.peer_timeout.map(|timeout| timeout / TICKS));
        }
    }

    /// Ticks are counted, and each sets the timer anew, so time in which nobody served the connection does not count
    /// against the peer.
    fn tick(&mut self) -> Result<()> {
        let (peer, ConnectionOptions { connect_timeout, peer_timeout, .. }) = (self.peer, &self.options);
        if !self.has_opened() {
            return match self.nudging.filter(|_| self.began.elapsed() < *connect_timeout) {
                Some(wait) => self.nudge(wait),
                None => Err(failure!(TimedOut, "{peer} did not finish the handshake within {connect_timeout:?}")),
            };
        }
        self.silence += 1;
        if self.silence >= TICKS {
            return Err(failure!(
                Unreachable,
                "{peer} has stopped answering: its machine or the link is down (see ConnectionOptions::peer_timeout, \
                 which is {:?})",
                peer_timeout.unwrap_or_default()
            ));
        }
        self.start_ticking();
        // A queue that is full at the first chance has another.
        if self.silence >= 2 { self.probe() } else { Ok(()) }
    }

    #[cold]
    fn request_failed(&mut self, done: &Completion) {
        let (Err(error), None) = (done.status(), &self.failure) else { return };
        match (done.code(), done.op()) {
            // A rejection flushes the receives too, and only its event has the reason.
            (Status::FLUSHED, _) if !self.established => {}
            // siw reports the request that was under way when the socket closed as a local error.
            (Status::FLUSHED, _) | (Status::LOCAL_OPERATION, Op::Send | Op::Write | Op::Read) => {
                self.fail(self.ended());
            }
            (Status::LOCAL_LENGTH | Status::LOCAL_OPERATION, Op::Recv) => {
                self.distrust(&failure!(Protocol, "it sent a frame of more than {} bytes", self.flow.ours.slot_size));
            }
            _ => self.fail(Error::new(error.kind(), format!("the connection to {} failed: {error}", self.peer))),
        }
    }

    #[cold]
    fn ended(&self) -> Error {
        // An unsignalled request that got no answer has no completion of its own, and the flushes may come first.
        if let Some(cause) = self.queue.qp.failure().filter(|cause| cause.kind() == ErrorKind::Unreachable) {
            return failure!(Unreachable, "the connection to {} failed: {cause}", self.peer);
        }
        failure!(
            Disconnected,
            "the connection to {} ended without being closed: the peer's process ended, it gave the connection up, \
             the link went down, or a device refused a READ or WRITE",
            self.peer
        )
    }

    #[cold]
    fn distrust(&mut self, cause: &Error) {
        self.distrusted = true;
        // It takes the place of an earlier failure, since a peer may break a rule and leave at once.
        self.failure = None;
        self.fail(failure!(Protocol, "{} broke the protocol: {cause}", self.peer));
    }

    /// Ends the connection for both sides, unless it has failed already.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        if self.failure.is_none() {
            (self.failure, self.changed) = (Some(error), true);
            self.signals.set_timer(None);
            if self.id.disconnect().is_err() {
                self.queue.qp.fail();
            }
        }
    }

    /// Turns an operation's error into the connection's, if it only says that the queue pair has failed.
    #[cold]
    pub(super) fn blame(&mut self, error: Error) -> Error {
        if self.failure.is_none() && self.queue.qp.failure().is_some() {
            self.drain();
            self.fail(self.ended());
            return self.check().err().unwrap_or(error);
        }
        error
    }

    /// Fails unless requests can still reach the peer.
    #[inline]
    pub(super) fn check(&self) -> Result<()> {
        if self.failure.is_none() && self.flow.phase < Phase::Closed { Ok(()) } else { Err(self.why_not()) }
    }

    #[cold]
    fn why_not(&self) -> Error {
        match &self.failure {
            Some(error) if self.flow.phase < Phase::Closed || self.distrusted => error.clone(),
            _ => failure!(Disconnected, "{} has closed the connection", self.peer),
        }
    }

    /// Whether the peer has said that it sends no more. Otherwise a failure is an error, and never the end of the data.
    #[inline]
    pub(super) fn peer_has_finished(&self) -> Result<bool> {
        match &self.failure {
            Some(error) if self.flow.phase < Phase::ShutDown || self.distrusted => Err(error.clone()),
            _ => Ok(self.flow.phase >= Phase::ShutDown),
        }
    }
}
