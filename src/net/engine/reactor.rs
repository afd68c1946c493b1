//! The engine: it feeds completions, rdma_cm's events and time to the protocol, and ends the connection if it fails.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::arena::Arena;
use super::descriptors::{Descriptors, Readable};
use super::device_qp::{DeviceQp, Resources};
use super::failure::Failure;
use super::liveness::{FIRST_RETRY, Liveness, Stage};
use super::numbered::NumberedQp;
use crate::cm::{CmEventKind, CmId};
use crate::completion::{Completion, Op, Status};
use crate::cq::Cq;
use crate::device::{self, Context};
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::Buf;
use crate::net::options::ConnectionOptions;
use crate::net::protocol::wire::{Hello, Refusal};
use crate::net::protocol::{Message, Payload, Phase, Protocol};
use crate::util::{rarely, trace};

/// How long a device may take to give back the requests of a failed queue pair. It needs no answer from the peer for
/// that.
const STOP_LIMIT: Duration = Duration::from_secs(2);
const STOP_PAUSE: Duration = Duration::from_micros(20);

/// One connection. No method waits for the peer.
pub struct Engine {
    /// Dropped first: on iWARP, destroying a queue pair whose request is unanswered blocks, and this prevents that.
    pub id: CmId,
    pub protocol: Protocol<DeviceQp>,
    cq: Cq,
    /// Whether the next completion makes an event, or has made one that nobody has seen.
    pub is_armed: bool,
    pub descriptors: Arc<Descriptors>,
    /// Where READs and atomics land on their way to the caller.
    pub read_arena: Arena,
    pub options: ConnectionOptions,
    pub peer: SocketAddr,
    liveness: Liveness,
    failure: Failure,
}

/// A completion that the loop over a batch leaves to the whole engine.
enum Fault {
    Request(Completion),
    Peer(Error),
}

impl Engine {
    /// The handshake `began` at that time. Only a server knows the `peer`'s hello yet.
    pub fn new(
        id: CmId,
        resources: Resources,
        options: &ConnectionOptions,
        peer: Option<Hello>,
        began: Instant,
    ) -> Self {
        let Resources { mut qp, cq, descriptors, window, read_arena, hello } = resources;
        qp.queue.peer_probe = peer.and_then(|peer| peer.probe);
        let engine = Self {
            peer: id.peer_addr().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()),
            id,
            protocol: Protocol::new(qp, window, hello, peer),
            cq,
            is_armed: true,
            descriptors,
            read_arena,
            options: options.clone(),
            liveness: Liveness::new(began),
            failure: Failure::default(),
        };
        engine.set_timer();
        engine
    }

    #[inline(always)]
    pub fn qp(&mut self) -> &mut DeviceQp {
        &mut self.protocol.session.qp
    }

    #[inline(always)]
    pub fn queue(&mut self) -> &mut NumberedQp {
        &mut self.qp().queue
    }

    pub fn context(&self) -> &Context {
        self.cq.context()
    }

    pub fn is_direct(&self) -> bool {
        self.cq.is_direct()
    }

    pub fn is_iwarp(&self) -> bool {
        self.context().capabilities().protocol == device::Protocol::IWARP
    }

    /// How far the peer has come towards the end.
    #[inline(always)]
    pub fn peer_phase(&self) -> Phase {
        self.protocol.session.flow.phase
    }

    /// Whether the handshake is over. It is an error if the connection failed before that.
    pub fn has_opened(&self) -> Result<bool> {
        let is_open = self.liveness.stage == Stage::Open;
        self.failure.error.clone().filter(|_| !is_open).map_or(Ok(is_open), Err)
    }

    #[inline(always)]
    pub fn has_failed(&self) -> bool {
        self.failure.error.is_some()
    }

    /// Fails unless requests can still reach the peer.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        let phase = self.peer_phase();
        if !self.has_failed() && phase < Phase::Closed { Ok(()) } else { Err(self.failure.report(self.peer, phase)) }
    }

    /// Whether the peer has said that it sends no more. Without that a failure is an error, and never the end of the
    /// data.
    #[inline(always)]
    pub fn peer_has_finished(&self) -> Result<bool> {
        match &self.failure.error {
            Some(error) if self.peer_phase() < Phase::ShutDown => Err(error.clone()),
            _ => Ok(self.peer_phase() >= Phase::ShutDown),
        }
    }

    /// Takes in one batch of completions, and sends what they call for. More may be ready, and the batch may be the
    /// rest of one that [`recv_short`](Self::recv_short) polled long ago.
    #[inline(always)]
    pub fn poll(&mut self) {
        if self.has_completions() {
            self.take_batch();
            self.send_due();
        }
    }

    /// Like [`poll`](Self::poll), but it always asks the device, so that a sender learns that the peer has closed.
    #[inline(always)]
    pub fn poll_device(&mut self) {
        match self.cq.poll() {
            Ok(batch) if batch.is_empty() => {}
            Ok(batch) if batch.is_left_over() => self.poll_past_left_over(),
            Ok(_) => {
                self.take_batch();
                self.send_due();
            }
            Err(error) => self.fail(error),
        }
    }

    #[cold]
    #[inline(never)]
    fn poll_past_left_over(&mut self) {
        self.take_batch();
        if self.has_completions() {
            self.take_batch();
        }
        self.send_due();
    }

    /// Sends `data` as a message, if it is short and can go at once.
    #[inline(always)]
    pub fn send_short(&mut self, data: &impl Payload) -> Option<()> {
        self.poll_device();
        self.protocol.send_short(data).then(|| self.protocol.session.free_slots())
    }

    /// Takes the next message straight from the completion queue, if it is short.
    #[inline(always)]
    pub fn recv_short(&mut self, into: &mut Option<Message>) -> Option<()> {
        if !self.protocol.receiver.is_idle() {
            return None;
        }
        let buf = self.cq.poll_message()?;
        self.liveness.silent_ticks = 0;
        self.protocol.recv_short(buf, into).map_err(|buf| self.receive(buf)).ok()?;
        if self.protocol.session.flow.owes_slots() {
            rarely();
            self.return_slots();
        }
        Some(())
    }

    #[inline(always)]
    fn return_slots(&mut self) {
        self.protocol.session.free_if_due();
        // A `Credit` that has found the send queue full needs the completions behind the message.
        if self.protocol.session.short_recv_limit == 0 {
            self.poll_all();
        }
    }

    #[cold]
    #[inline(never)]
    fn receive(&mut self, buf: Buf) {
        self.protocol.session.changed = true;
        if let Err(error) = self.protocol.receive_declined(buf) {
            self.on_fault(Fault::Peer(error));
        }
        self.send_due();
    }

    /// Like [`poll`](Self::poll), for all completions that are ready.
    pub fn poll_all(&mut self) {
        self.drain();
        self.send_due();
    }

    /// The number of batches is limited, so that a peer cannot keep the caller here.
    fn drain(&mut self) {
        for _ in 0..self.cq.depth() {
            if !self.has_completions() {
                break;
            }
            self.take_batch();
        }
    }

    #[inline(always)]
    fn has_completions(&mut self) -> bool {
        match self.cq.poll() {
            Ok(batch) => return !batch.is_empty(),
            Err(error) => self.fail(error),
        }
        false
    }

    #[inline(never)]
    fn take_batch(&mut self) {
        let (protocol, mut has_heard) = (&mut self.protocol, false);
        protocol.session.changed = true;
        let mut batch = match self.cq.poll() {
            Ok(batch) => batch,
            Err(error) => return self.fail(error),
        };
        let fault = loop {
            let Some(done) = batch.next() else { break None };
            if done.code() != Status::SUCCESS {
                break Some(Fault::Request(done));
            }
            if done.op() != Op::Recv {
                has_heard |= protocol.session.qp.queue.complete(done.token(), done.requests());
                continue;
            }
            has_heard = true;
            let immediate = done.written().and_then(|_| done.immediate());
            if let Some(Err(error)) = done.into_bufs().next().map(|buf| protocol.receive(buf, immediate)) {
                break Some(Fault::Peer(error));
            }
        };
        if has_heard {
            self.liveness.silent_ticks = 0;
            if self.liveness.stage != Stage::Open {
                self.open_if_ready();
            }
        }
        if let Some(fault) = fault {
            self.on_fault(fault);
        }
    }

    /// Posts the frames that no operation drives.
    #[inline(always)]
    pub fn send_due(&mut self) {
        // Nobody is waiting for these, so an error goes to the connection.
        if self.protocol.is_due()
            && let Err(error) = self.protocol.send_due()
        {
            self.give_up(error);
        }
    }

    /// Has the peer told of `phase`, behind everything that has been sent.
    pub fn end(&mut self, phase: Phase) {
        self.protocol.end(phase);
        self.send_due();
    }

    /// Acts on the timer and on the channels that are `readable`. Once the queue is armed too, no descriptor is
    /// readable.
    pub fn serve(&mut self, readable: Readable) {
        let (has_expired, was_woken) = self.descriptors.take_timer(readable);
        // The events that the crate itself makes for the completion queue come through the timer.
        let has_event = was_woken && !matches!(self.descriptors.completions.wait(Duration::ZERO), Ok(None));
        self.is_armed &= !(readable.completions || has_event);
        self.drain();
        if readable.events {
            self.read_events();
        }
        if has_expired
            && !self.has_failed()
            && let Err(error) = self.tick()
        {
            self.give_up(error);
        }
        self.send_due();
    }

    /// Makes ready to sleep. This is put off until a call has to sleep, so that its system calls do not delay a reply.
    pub fn arm(&mut self) {
        self.is_armed = true;
        if let Err(error) = self.discard_events().and_then(|()| self.cq.arm()) {
            self.fail(error);
        }
        self.poll_all();
    }

    fn discard_events(&self) -> Result<()> {
        // Arming gives one event. More come only from the crate itself, for a queue pair that has failed.
        while self.descriptors.completions.wait(Duration::ZERO)?.is_some() && self.has_failed() {}
        Ok(())
    }

    fn read_events(&mut self) {
        loop {
            let outcome = match self.id.channel().wait(Duration::ZERO).map(|event| event.map(|event| event.kind)) {
                Ok(None) => return,
                Ok(Some(CmEventKind::Established(answer))) => self.establish(&answer.private_data),
                Ok(Some(CmEventKind::Disconnected)) => {
                    self.failure.peer_left |= !self.has_failed();
                    // The peer's last frames arrived before the event, and say whether this is an orderly end.
                    self.drain();
                    self.ended();
                    Ok(())
                }
                Ok(Some(CmEventKind::Failed(error))) | Err(error) => {
                    Err(Refusal::explain(error.private_data()).map_or(error, |cause| self.cannot_connect(&cause)))
                }
                Ok(Some(_)) => Ok(()),
            };
            self.protocol.session.changed = true;
            if let Err(error) = outcome {
                self.drain();
                self.fail(error);
            }
        }
    }

    fn cannot_connect(&self, cause: &Error) -> Error {
        cause.context(format_args!("cannot connect to {}", self.peer))
    }

    fn establish(&mut self, answer: &[u8]) -> Result<()> {
        if self.queue().peer_probe.is_none() {
            let hello = Hello::parse(answer).map_err(|cause| self.cannot_connect(&cause))?;
            self.queue().peer_probe = hello.probe;
            self.protocol.start(hello)?;
            if self.is_iwarp() {
                self.liveness.stage = Stage::Probing(FIRST_RETRY);
                self.set_timer();
                return self.queue().probe();
            }
        }
        self.liveness.stage = Stage::Established;
        self.open_if_ready();
        Ok(())
    }

    #[cold]
    fn open_if_ready(&mut self) {
        if self.liveness.stage != Stage::Connecting && self.peer_phase() > Phase::Silent {
            trace!(debug, peer = %self.peer, device = self.context().name(), "connection open");
            self.liveness.stage = Stage::Open;
            self.set_timer();
        }
    }

    fn set_timer(&self) {
        self.descriptors.set_timer(self.liveness.next_tick(&self.options).filter(|_| !self.has_failed()));
    }

    fn tick(&mut self) -> Result<()> {
        let is_silent = self.liveness.tick(&self.options, self.peer)?;
        self.set_timer();
        self.protocol.tick();
        if is_silent && self.queue().has_control_room() { self.queue().probe() } else { Ok(()) }
    }

    /// Notes that the user has dropped the connection, which now fails unless it is finished within the linger time.
    /// The peer is told of the end only if that `is_orderly`.
    pub fn start_lingering(&mut self, is_orderly: bool) {
        if self.liveness.dropped.is_none() {
            trace!(debug, peer = %self.peer, is_orderly, "connection dropped");
            self.liveness.dropped = Some(Instant::now());
            self.set_timer();
            if is_orderly {
                // The last frame counts the frames that have arrived.
                self.poll_all();
                self.end(Phase::Closed);
            }
        }
    }

    pub fn linger_left(&self) -> Duration {
        self.liveness.linger_left(&self.options).unwrap_or_default()
    }

    #[cold]
    fn on_fault(&mut self, fault: Fault) {
        let done = match fault {
            Fault::Request(done) => done,
            Fault::Peer(cause) => {
                self.qp().receives -= 1;
                return self.violated(&cause);
            }
        };
        match done.op() {
            Op::Recv => self.qp().receives -= 1,
            _ => self.queue().complete_failed(done.requests()),
        }
        let is_established = self.liveness.stage != Stage::Connecting;
        if !self.has_failed() && is_established {
            // Once this side has disconnected, the event no longer tells who was first.
            self.read_events();
        }
        if self.has_failed() && !self.failure.lacks_cause {
            return;
        }
        match (done.code(), done.op()) {
            // A rejection flushes the receives too, and only its event has the reason.
            (Status::FLUSHED, _) if !is_established => {}
            // siw reports the request that was under way when the socket closed as a local error.
            (Status::FLUSHED, _) | (Status::LOCAL_OPERATION, Op::Send | Op::Write | Op::Read) => self.ended(),
            (Status::LOCAL_LENGTH | Status::LOCAL_OPERATION, Op::Recv) => {
                let size = self.protocol.session.flow.ours.slot_size;
                self.violated(&error!(Protocol, "it sent a frame of more than {size} bytes"));
            }
            _ => done.status().unwrap_or_else(|cause| self.failed_because(&cause)),
        }
    }

    /// Fails the connection for the device's first complaint, which may come after the flushes that it caused.
    fn failed_because(&mut self, cause: &Error) {
        if self.failure.is_explained_by(cause) {
            self.replace_failure(cause.context(format_args!("the connection to {} failed", self.peer)));
        }
    }

    /// This replaces an earlier failure, since a peer may break a rule and leave at once.
    fn violated(&mut self, cause: &Error) {
        if std::mem::replace(&mut self.protocol.session.flow.phase, Phase::Violated) != Phase::Violated {
            self.replace_failure(error!(Protocol, "{} broke the protocol: {cause}", self.peer));
        }
    }

    fn replace_failure(&mut self, error: Error) {
        (self.failure.error, self.failure.lacks_cause) = (None, false);
        self.fail(error);
    }

    /// Fails the connection after its queue pair has failed, or its peer has disconnected.
    #[cold]
    fn ended(&mut self) {
        if !self.has_failed() {
            self.failure.lacks_cause = true;
            self.fail(Failure::unexplained(self.peer));
        }
        // The queue pair also knows of causes that have no completion, such as a device's failure.
        let explains = |cause: &Error| {
            matches!(cause.kind(), ErrorKind::Unreachable | ErrorKind::RemoteAccess | ErrorKind::DeviceFailed)
        };
        if let Some(cause) = self.queue().qp.failure().filter(explains) {
            self.failed_because(&cause);
        }
    }

    /// Ends the connection for both sides, unless it has failed already.
    #[cold]
    pub fn fail(&mut self, error: Error) {
        if self.has_failed() {
            return;
        }
        #[cfg(feature = "tracing")]
        if self.peer_phase() == Phase::Closed || self.protocol.sender.has_ended() && self.protocol.session.is_stopped {
            trace!(debug, peer = %self.peer, "connection closed");
        } else {
            trace!(warn, peer = %self.peer, %error, "connection failed");
        }
        let session = &mut self.protocol.session;
        (self.failure.error, session.is_stopped, session.changed) = (Some(error), true, true);
        session.end_messages();
        self.set_timer();
        if self.id.disconnect().is_err() {
            self.queue().qp.fail();
        }
    }

    /// Fails the connection for the error of something that no operation waits for.
    #[cold]
    pub fn give_up(&mut self, error: Error) {
        if self.queue().qp.failure().is_some() { self.ended() } else { self.fail(error) }
    }

    /// After a failure, waits until the device has given back every request. From then on the device touches no memory
    /// for this connection, neither for those requests nor for the peer's.
    #[cold]
    pub fn await_stop(&mut self) -> Result<()> {
        let start = Instant::now();
        loop {
            self.drain();
            if self.queue().is_idle() && self.protocol.held() >= self.qp().receives {
                return Ok(());
            }
            if self.failure.is_device_stuck {
                return Err(error!(
                    DeviceFailed,
                    "{} has not stopped the connection to {} within {STOP_LIMIT:?}, and may use its regions until \
                     it is dropped",
                    self.context().name(),
                    self.peer
                ));
            }
            self.failure.is_device_stuck = start.elapsed() >= STOP_LIMIT;
            std::thread::sleep(STOP_PAUSE);
        }
    }

    /// Replaces an operation's error with the connection's, if it only says that the queue pair or the connection has
    /// ended. The completion that has the cause may still be on its way then.
    #[cold]
    pub fn explain(&mut self, error: Error) -> Error {
        if !self.has_failed() && self.queue().qp.failure().is_some() {
            self.drain();
            self.ended();
        } else if !(self.failure.lacks_cause && matches!(error.kind(), ErrorKind::Disconnected | ErrorKind::QpFailed)) {
            return error;
        }
        if !self.queue().is_idle() {
            // The connection's failure is the better error, even from a device that does not stop.
            let _ = self.await_stop();
        }
        let is_explained = !self.failure.lacks_cause && self.peer_phase() < Phase::Closed;
        self.check().err().filter(|_| is_explained || error.kind() != ErrorKind::Disconnected).unwrap_or(error)
    }
}
