//! A queue pair in memory. It does nothing by itself: the test decides when each packet arrives and is polled.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::{Rc, Weak};

use crate::error::Result;
use crate::memory::RemoteSlice;
use crate::net::protocol::payload::Payload;
use crate::net::protocol::queue_pair::{Notice, QueuePair, Region, Source};

pub type Bytes = Rc<RefCell<Vec<u8>>>;

#[derive(Clone)]
pub struct Memory {
    pub bytes: Bytes,
    rkey: u32,
}

impl Region for Memory {
    fn remote(&self) -> RemoteSlice {
        RemoteSlice::new(0, self.bytes.borrow().len(), self.rkey).unwrap()
    }

    fn is_same(&self, other: &Self) -> bool {
        self.rkey == other.rkey
    }

    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(&self.bytes.borrow()[offset..][..into.len()]);
        Ok(())
    }

    fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.bytes.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// One work request. As on a device, registered bytes are read only when it is carried out.
#[derive(Default)]
pub struct Packet {
    copied: Vec<u8>,
    registered: Option<(Bytes, Range<usize>)>,
    to: Option<RemoteSlice>,
    immediate: Option<u32>,
    staged: usize,
    is_signalled: bool,
}

#[derive(Default)]
pub struct SimulatedQp {
    pub depth: u64,
    pub max_inline: usize,
    pub has_immediates: bool,
    /// The longest piece. Staging holds two.
    pub piece: usize,
    pub staging_factor: usize,
    pub can_register: bool,
    pub slot_size: usize,
    /// How many receives are posted.
    pub receives: usize,
    kept: usize,
    /// Frames that have arrived and have not been polled, each with its immediate.
    pub arrived: VecDeque<(Vec<u8>, Option<u32>)>,
    pub in_flight: VecDeque<Packet>,
    /// Requests that have been carried out, and whose completion has not been polled.
    done: VecDeque<Packet>,
    posted: u64,
    completed: u64,
    unsignalled: u64,
    regions: Vec<Weak<RefCell<Vec<u8>>>>,
}

impl SimulatedQp {
    pub fn register(&mut self, len: usize) -> Memory {
        let bytes = Bytes::new(vec![0; len].into());
        self.regions.push(Rc::downgrade(&bytes));
        Memory { bytes, rkey: self.regions.len() as u32 - 1 }
    }

    /// Carries out the oldest request, and returns whether there was one. It is an error if the peer's device would
    /// refuse.
    pub fn deliver(&mut self, peer: &mut Self) -> Result<bool, &'static str> {
        let Some(packet) = self.in_flight.pop_front() else { return Ok(false) };
        let mut bytes = packet.copied.clone();
        if let Some((source, range)) = &packet.registered {
            bytes.extend_from_slice(&source.borrow()[range.clone()]);
        }
        if let Some(to) = packet.to {
            let region = peer.regions.get(to.rkey() as usize).and_then(Weak::upgrade).ok_or("a WRITE to no region")?;
            let (mut region, at) = (region.borrow_mut(), to.addr() as usize);
            assert!(bytes.len() <= to.len());
            region.get_mut(at..at + bytes.len()).ok_or("a WRITE beyond its region")?.copy_from_slice(&bytes);
            bytes.clear();
        }
        if packet.to.is_none() || packet.immediate.is_some() {
            peer.receives = peer.receives.checked_sub(1).ok_or("a frame found no receive")?;
            assert!(bytes.len() <= peer.slot_size, "a frame is longer than a slot");
            peer.arrived.push_back((bytes, packet.immediate));
        }
        self.done.push_back(packet);
        Ok(true)
    }

    /// Polls the oldest send completion, and returns whether there was one.
    pub fn complete(&mut self) -> bool {
        let Some(last) = self.done.iter().position(|packet| packet.is_signalled) else { return false };
        self.completed += self.done.drain(..=last).count() as u64;
        true
    }

    /// Posts all of `packets`, or none if they do not fit in staging.
    fn post<const N: usize>(&mut self, packets: [Packet; N]) -> Result<bool> {
        let staged: usize = self.in_flight.iter().chain(&self.done).chain(&packets).map(|packet| packet.staged).sum();
        if staged > 2 * (self.piece + 64) * self.staging_factor && packets.iter().any(|packet| packet.staged > 0) {
            return Ok(false);
        }
        for mut packet in packets {
            packet.is_signalled |=
                packet.staged > 0 || packet.registered.is_some() || self.unsignalled >= self.depth / 2;
            self.unsignalled = if packet.is_signalled { 0 } else { self.unsignalled + 1 };
            self.in_flight.push_back(packet);
            self.posted += 1;
        }
        assert!(self.posted - self.completed <= self.depth, "the send queue overflows");
        Ok(true)
    }

    fn frame(&self, copied: Vec<u8>) -> Packet {
        Packet { staged: if copied.len() > self.max_inline { copied.len() } else { 0 }, copied, ..Packet::default() }
    }
}

fn join(head: &[u8], data: &impl Payload, len: usize) -> Result<Vec<u8>> {
    let mut bytes = head.to_vec();
    data.copy(len, |at, run| {
        assert_eq!(head.len() + at, bytes.len());
        bytes.extend_from_slice(run);
        Ok(())
    })?;
    Ok(bytes)
}

impl QueuePair for SimulatedQp {
    type Buf = Vec<u8>;
    type Region = Memory;

    fn has_room(&self) -> bool {
        self.posted - self.completed + 6 <= self.depth
    }

    fn has_control_room(&self) -> bool {
        self.posted - self.completed < self.depth
    }

    fn has_immediates(&self) -> bool {
        self.has_immediates
    }

    fn posted(&self) -> u64 {
        self.posted
    }

    fn has_completed(&self, count: u64) -> bool {
        self.completed >= count
    }

    fn piece_len(&mut self, len: usize) -> usize {
        len.min(self.piece)
    }

    fn max_inline(&self) -> usize {
        self.max_inline
    }

    fn send(&mut self, head: &[u8], data: &impl Payload, len: usize) -> Result<bool> {
        self.post([self.frame(join(head, data, len)?)])
    }

    fn write(&mut self, data: &impl Payload, to: RemoteSlice, notice: Notice<'_>) -> Result<bool> {
        let write = Packet { copied: join(&[], data, to.len())?, to: Some(to), staged: to.len(), ..Packet::default() };
        match notice {
            Notice::Immediate(immediate) => self.post([Packet { immediate: Some(immediate), ..write }]),
            Notice::Frame(frame) => self.post([write, Packet { is_signalled: true, ..self.frame(frame.to_vec()) }]),
        }
    }

    fn mark_overhead(&mut self) {}

    fn repost(&mut self, _: Vec<u8>) {
        self.receives += 1;
    }

    fn short_body(buf: &mut Vec<u8>) -> &[u8; 64] {
        buf.resize(16 + 64, 0xee);
        buf.last_chunk().unwrap()
    }

    fn keep(&mut self, _: Vec<u8>) {
        self.kept += 1;
    }

    fn repost_kept(&mut self) {
        self.receives += std::mem::take(&mut self.kept);
    }

    fn add_receives(&mut self, count: u32) -> bool {
        self.receives += if self.can_register { count as usize } else { 0 };
        self.can_register
    }

    fn alloc_window(&mut self, len: usize) -> Option<Memory> {
        self.can_register.then(|| self.register(len))
    }

    fn scale_staging(&mut self, factor: usize) {
        self.staging_factor = factor;
    }
}

/// A registered message.
pub struct InPlace<const IMMUTABLE: bool>(pub Bytes);

impl<const IMMUTABLE: bool> Source<SimulatedQp> for InPlace<IMMUTABLE> {
    const IMMUTABLE: bool = IMMUTABLE;
    const MAX_WRITE: usize = 12_000;

    fn send(&mut self, qp: &mut SimulatedQp, head: &[u8], range: Range<usize>) -> Result<bool> {
        let registered = Some((self.0.clone(), range));
        qp.post([Packet { copied: head.to_vec(), registered, staged: head.len(), ..Packet::default() }])
    }

    fn write(
        &mut self,
        qp: &mut SimulatedQp,
        range: Range<usize>,
        to: RemoteSlice,
        frame: Option<&[u8]>,
    ) -> Result<bool> {
        let write = Packet { registered: Some((self.0.clone(), range)), to: Some(to), ..Packet::default() };
        match frame {
            Some(frame) => qp.post([write, Packet { is_signalled: true, ..qp.frame(frame.to_vec()) }]),
            None => qp.post([write]),
        }
    }
}
