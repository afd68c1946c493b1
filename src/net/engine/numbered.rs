//! A queue pair whose send requests are numbered, so that one count says how far the device has come.

use std::ops::Range;

use crate::device::Features;
use crate::error::Result;
use crate::memory::{RemoteSlice, Shared};
use crate::net::protocol::wire::PROBE_LEN;
use crate::qp::Qp;
use crate::request::{Attached, Carries, Gather, Reliable, Request, Scatter, op};

/// Marks, in a token, a request whose completion shows that the peer is alive.
const SIGN_OF_LIFE: u64 = 1 << 63;
/// The smallest MTU.
const ONE_PACKET: usize = 256;
/// The part of the send queue that is left to control frames and probes.
const RESERVED: u64 = 4;

#[inline]
fn token(number: u64, sign_of_life: bool) -> u64 {
    number | if sign_of_life { SIGN_OF_LIFE } else { 0 }
}

pub struct NumberedQp {
    pub qp: Qp,
    depth: u64,
    /// The most requests in flight that leave room for the two of a piece, and for the reserve.
    most_before_piece: u64,
    /// The peer's probes READ the last bytes of this region, and this side's probes land there. They mean nothing.
    probe_region: Attached<Shared>,
    /// What this side's probes READ, once the peer's hello has come.
    pub peer_probe: Option<RemoteSlice>,
    posted: u64,
    /// Every request before this one has succeeded.
    completed: u64,
    /// Later ones that have: on siw a WRITE can overtake a READ.
    early: Vec<Range<u64>>,
    failed: u64,
    /// How many requests a flush need not wait for, such as credit and probes.
    overhead: u64,
    /// How many of the other requests the last flush covers, and how many requests must complete for it.
    flushed: (u64, u64),
    /// The regions of calls that have returned, each kept until that many requests have completed.
    retained: Vec<(u64, Box<dyn Send>)>,
}

impl NumberedQp {
    pub fn new(qp: Qp, depth: u32, probe_region: Attached<Shared>) -> Self {
        Self {
            qp,
            depth: depth.into(),
            most_before_piece: u64::from(depth) - 2 - RESERVED,
            probe_region,
            peer_probe: None,
            posted: 0,
            completed: 0,
            early: Vec::new(),
            failed: 0,
            overhead: 0,
            flushed: (0, 0),
            retained: Vec::new(),
        }
    }

    pub fn has(&self, features: Features) -> bool {
        self.qp.pd().context().capabilities().has(features)
    }

    /// How many requests have been posted.
    #[inline]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// Marks the last request as one that a flush need not wait for.
    pub fn mark_overhead(&mut self) {
        self.overhead += 1;
    }

    /// Whether every request has come back, with success or not.
    pub fn is_idle(&self) -> bool {
        self.completed + self.early.iter().map(|run| run.end - run.start).sum::<u64>() + self.failed >= self.posted
    }

    /// Whether the first `count` requests have succeeded.
    #[inline]
    pub fn has_completed(&self, count: u64) -> bool {
        self.completed >= count
    }

    #[inline]
    pub fn has_control_room(&self) -> bool {
        self.posted - self.completed < self.depth
    }

    /// Whether an operation may post two more requests.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.posted - self.completed <= self.most_before_piece
    }

    #[inline(always)]
    pub fn post<O, S: Gather>(&mut self, request: Request<O, S>, sign_of_life: bool) -> Result<()>
    where
        Reliable: Carries<O>,
    {
        self.qp.post(request.token(token(self.posted, sign_of_life)))?;
        self.posted += 1;
        Ok(())
    }

    /// Posts a WRITE, and the frame that tells of it, with one doorbell.
    pub fn write_and_send(
        &mut self,
        data: impl Gather,
        to: RemoteSlice,
        frame: impl Gather,
        sign_of_life: bool,
    ) -> Result<()> {
        let write: Request<op::Write, _> = Request::write(data, to).token(self.posted).signalled(false);
        let send = Request::send(frame).token(token(self.posted + 1, sign_of_life));
        self.qp.batch(|batch| batch.push(write).and_then(|()| batch.push(send)))?;
        self.posted += 2;
        Ok(())
    }

    /// Posts a READ of `len` bytes, which have arrived once everything posted so far has completed.
    pub fn read(&mut self, into: impl Scatter, len: usize, from: RemoteSlice) -> Result<()> {
        self.post(Request::read(into, from), true)?;
        if len <= ONE_PACKET || self.has(Features::TRUE_READ_STATUS) { Ok(()) } else { self.probe() }
    }

    /// Posts a READ of the peer's probe target. The peer's device answers once everything before it has arrived,
    /// whatever the peer's process is doing.
    ///
    /// A READ of no bytes would need no target, but a siw that is busy sending answers one with the segment of its
    /// last request, which ends the connection (Linux 6.12; `many_tasks_on_many_threads_share_a_connection`).
    pub fn probe(&mut self) -> Result<()> {
        let from = self.peer_probe.expect("the handshake is over");
        let into = self.probe_region.span(self.probe_region.len() - PROBE_LEN..)?;
        self.qp.post(Request::read(into, from).token(token(self.posted, true)))?;
        (self.posted, self.overhead) = (self.posted + 1, self.overhead + 1);
        Ok(())
    }

    /// How many requests must complete to show that everything posted so far has reached the peer's device. That may
    /// take a new probe, so it is `None` unless the caller `may_post` and there is room.
    pub fn flush(&mut self, may_post: bool) -> Result<Option<u64>> {
        let work = self.posted - self.overhead;
        if self.flushed.0 < work {
            if !(may_post && self.has_control_room()) {
                return Ok(None);
            }
            self.probe()?;
            self.flushed = (work, self.posted);
        }
        Ok(Some(self.flushed.1))
    }

    /// Notes the success of `requests` requests, of which the last had `token`, and returns whether it is a sign of
    /// life.
    #[inline]
    pub fn complete(&mut self, token: u64, requests: u32) -> bool {
        let end = (token & !SIGN_OF_LIFE) + 1;
        let run = end - u64::from(requests)..end;
        if run.start == self.completed && self.early.is_empty() {
            self.completed = end;
        } else {
            self.complete_out_of_order(run);
        }
        if self.retains_regions() {
            self.release();
        }
        token & SIGN_OF_LIFE != 0
    }

    #[cold]
    fn complete_out_of_order(&mut self, run: Range<u64>) {
        self.early.push(run);
        while let Some(next) = self.early.iter().position(|run| run.start == self.completed) {
            self.completed = self.early.swap_remove(next).end;
        }
    }

    /// Notes that `requests` requests have failed or were flushed.
    #[cold]
    pub fn complete_failed(&mut self, requests: u32) {
        self.failed += u64::from(requests);
        self.release();
    }

    /// Keeps a region attached until `until` requests have completed or all have come back, and no longer: the peer
    /// keeps its access to a region for as long as the region lives.
    pub fn retain(&mut self, region: impl Send + 'static, until: u64) {
        if !self.has_completed(until) && !self.is_idle() {
            self.retained.push((until, Box::new(region)));
        }
    }

    #[inline(never)]
    fn release(&mut self) {
        let is_idle = self.is_idle();
        self.retained.retain(|&(until, _)| !is_idle && until > self.completed);
    }

    /// Whether the device may still be using a region for a call that has returned.
    #[inline]
    pub fn retains_regions(&self) -> bool {
        !self.retained.is_empty()
    }
}
