//! A send queue whose requests are numbered, so that one count says how far it has come.

use super::wire::{BEACON_LEN, Hello};
use crate::device::Features;
use crate::error::Result;
use crate::memory::{RemoteSlice, Shared};
use crate::qp::Qp;
use crate::request::{Attached, Carries, Gather, Reliable, Request, Scatter, op};

/// Marks, in a token, a request whose completion shows that the peer is there.
const SIGN_OF_LIFE: u64 = 1 << 63;
/// The smallest MTU.
const ONE_PACKET: usize = 256;

#[inline]
fn token(number: u64, sign_of_life: bool) -> u64 {
    number | if sign_of_life { SIGN_OF_LIFE } else { 0 }
}

pub struct Queue {
    pub qp: Qp,
    /// The peer's confirming READs fetch its last bytes, and this side's land there. They mean nothing.
    beacon: Attached<Shared>,
    posted: u64,
    /// Every request before this one has succeeded.
    retired: u64,
    /// A bit for each later one that has: on siw a WRITE can overtake a READ.
    early: u64,
    /// How many have come back as failed.
    failed: u64,
    /// How many were the connection's own business, such as credit and probes, which nobody has to wait for.
    chores: u64,
    /// What operations that have returned have left in flight, and until how many requests have retired.
    parked: Vec<(u64, Box<dyn Send>)>,
}

impl Queue {
    /// rxe rounds one more than this up to a power of two.
    pub const DEPTH: u32 = 31;
    /// Left to the frames and probes that the engine sends by itself.
    const RESERVED: u64 = 4;

    pub fn new(qp: Qp, beacon: Attached<Shared>) -> Self {
        Self { qp, beacon, posted: 0, retired: 0, early: 0, failed: 0, chores: 0, parked: Vec::new() }
    }

    /// How many requests have been posted.
    #[inline]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    /// How many of them were for the program.
    pub fn work(&self) -> u64 {
        self.posted - self.chores
    }

    /// Takes the last request out of that count.
    pub fn note_chore(&mut self) {
        self.chores += 1;
    }

    /// Whether every request has come back, with success or not.
    pub fn is_idle(&self) -> bool {
        self.retired + u64::from(self.early.count_ones()) + self.failed >= self.posted
    }

    /// Whether the first `count` requests have succeeded.
    #[inline]
    pub fn has_retired(&self, count: u64) -> bool {
        self.retired >= count
    }

    #[inline]
    pub fn has_control_room(&self, requests: u64) -> bool {
        self.posted - self.retired + requests <= Self::DEPTH.into()
    }

    /// Whether an operation may post two more requests.
    #[inline]
    pub fn has_room(&self) -> bool {
        self.has_control_room(2 + Self::RESERVED)
    }

    #[inline]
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

    /// Posts a READ of `len` bytes, which are there once everything posted so far has retired.
    pub fn read(&mut self, into: impl Scatter, len: usize, from: RemoteSlice, peer: &Hello) -> Result<()> {
        self.post(Request::read(into, from), true)?;
        let is_trusted = len <= ONE_PACKET || self.qp.pd().context().capabilities().has(Features::TRUE_READ_STATUS);
        if is_trusted { Ok(()) } else { self.confirm(peer) }
    }

    /// Posts a READ of the `peer`'s beacon. Its device answers once everything before has arrived, whatever its program
    /// is doing.
    ///
    /// A READ of no bytes would need no beacon, but a siw that is busy sending answers one with the segment of its
    /// last request, which ends the connection (Linux 6.12; `many_tasks_on_many_threads_share_a_connection`).
    pub fn confirm(&mut self, peer: &Hello) -> Result<()> {
        let from = peer.beacon.expect("the handshake is over");
        self.qp.post(
            Request::read(self.beacon.span(self.beacon.len() - BEACON_LEN..)?, from).token(token(self.posted, true)),
        )?;
        self.posted += 1;
        self.note_chore();
        Ok(())
    }

    /// Notes the success of `requests` requests, of which the last had `token`, and says whether it is a sign of life.
    #[inline]
    pub fn complete(&mut self, token: u64, requests: u32) -> bool {
        let first = (token & !SIGN_OF_LIFE) + 1 - u64::from(requests);
        self.early |= ((1 << requests) - 1) << (first - self.retired);
        let run = self.early.trailing_ones();
        (self.retired, self.early) = (self.retired + u64::from(run), self.early >> run);
        if !self.parked.is_empty() {
            self.unpark();
        }
        token & SIGN_OF_LIFE != 0
    }

    fn unpark(&mut self) {
        let is_idle = self.is_idle();
        self.parked.retain(|&(until, _)| !is_idle && until > self.retired);
    }

    /// Notes that `requests` requests have failed or were flushed.
    #[cold]
    pub fn complete_failed(&mut self, requests: u32) {
        self.failed += u64::from(requests);
        self.unpark();
    }

    /// Keeps an attachment until `until` requests have retired or all have come back, and no longer: a peer keeps its
    /// access to a region for as long as that lives.
    pub fn park(&mut self, attachment: impl Send + 'static, until: u64) {
        if !self.has_retired(until) && !self.is_idle() {
            self.parked.push((until, Box::new(attachment)));
        }
    }

    /// Whether the device may still be using a region for an operation that has returned.
    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }
}
