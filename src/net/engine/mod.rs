//! One connection's queues and state, and how completions, events and time move them on. Nothing here waits for
//! the peer.

#[path = "failure.rs"]
mod fault;
#[path = "liveness.rs"]
mod life;
#[path = "device_qp.rs"]
mod resources;

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use resources::Resources;

use super::arena::Arena;
use super::close::Ending;
use super::flow::{Flow, Phase};
use super::inbox::Inbox;
use super::options::ConnectionOptions;
use super::queue::Queue;
use super::send::Outbox;
use super::signals::{Raised, Signals};
use super::sizes::{RECEIVES, SLACK, SLOTS};
use super::wire::{BEACON_LEN, Frame, HEADER_LEN, Hello};
use crate::cm::CmId;
use crate::completion::{Completion, Op, Status};
use crate::cq::Cq;
use crate::device::{Features, Protocol};
use crate::error::{Error, Result};
use crate::memory::{Buf, Shared};

/// A header and 64 bytes, which is all that siw takes.
pub const INLINE: usize = HEADER_LEN + 64;
/// The most segments in one request.
pub const SEGMENTS: usize = 3;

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
    /// Whether `failure` only says that the connection has ended, so that a cause may yet take its place.
    lacks_cause: bool,
    /// Whether the peer disconnected before this side did.
    peer_left: bool,
    /// How many receives are neither posted nor in the inbox, as the connection has failed.
    dead_receives: usize,
    /// Whether the device has been waited for in vain, which is not done twice.
    is_stuck: bool,
    /// When the program dropped the connection.
    dropped: Option<Instant>,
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
        let Resources { qp, cq, signals, window, beacon, slot_size, staging, landing } = resources;
        let limits = cq.context().capabilities();
        signals.timer.set(Some(options.connect_timeout.saturating_sub(began.elapsed())));

        let max_message = options.max_message as u64;
        let lent = window.as_ref().map(Shared::remote);
        let ours = Hello {
            slots: SLOTS,
            slack: SLACK,
            slot_size,
            max_message,
            window: lent,
            beacon: beacon.remote().slice(beacon.len() - BEACON_LEN..).ok(),
        };
        let mut flow = Flow::new(ours, if peer.is_some() { Phase::Silent } else { Phase::Open });
        flow.meet(peer.unwrap_or_default());
        let has_immediates = limits.has(Features::IMMEDIATES);
        Self {
            queue: Queue::new(qp, beacon),
            cq,
            peer: id.peer_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
            id,
            signals,
            options: options.clone(),
            flow,
            inbox: Inbox::new(window, (SLOTS + SLACK).into()),
            outbox: Outbox::new(staging, has_immediates),
            landing,
            ending: Ending::default(),
            failure: None,
            changed: false,
            armed: true,
            began,
            established: false,
            nudging: None,
            distrusted: false,
            lacks_cause: false,
            peer_left: false,
            dead_receives: 0,
            is_stuck: false,
            dropped: None,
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
        self.free_spent();
        let placed = done.written().and(done.immediate());
        let Some(buf) = done.into_bufs().next().filter(|_| !self.distrusted) else { return self.dead_receives += 1 };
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
            Err(error) => {
                self.dead_receives += 1;
                self.distrust(&error);
            }
        }
    }

    #[inline(always)]
    pub(super) fn repost(&mut self, buf: Buf) {
        // It is refused only by a queue pair that has failed, and a completion or an event tells of that.
        if self.queue.qp.recv(buf, 0).is_err() {
            self.dead_receives += 1;
        }
    }

    /// Sends what needs no operation to drive it.
    #[inline(always)]
    pub(super) fn catch_up(&mut self) {
        let is_due = self.flow.owes_credit() || self.inbox.answer.is_some() || self.outbox.has_backlog();
        if (is_due || self.ending.is_due()) && self.has_opened() && self.failure.is_none() {
            // Nobody is waiting for these, so the error goes to the connection.
            if let Err(error) = self.send_what_is_due() {
                self.give_up(error);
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
            && self.signals.timer.has_expired()
            && self.failure.is_none()
            && let Err(error) = self.tick()
        {
            self.give_up(error);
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
}
