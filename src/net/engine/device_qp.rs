//! The protocol's queue pair, on a device.

use std::sync::Arc;

use super::arena::Arena;
use super::budget::Reservation;
use super::descriptors::Descriptors;
use super::numbered::NumberedQp;
use super::sink::Sink;
use crate::cm::CmId;
use crate::cq::Cq;
use crate::device::Features;
use crate::error::{ErrorKind, Result};
use crate::memory::{Access, Buf, Bufs, RemoteSlice, Shared};
use crate::net::options::ConnectionOptions;
use crate::net::protocol::sizes::{self, MAX_GROWTH, MAX_RECEIVES, RECEIVES, SLACK, SLOT_SIZE, SLOTS};
use crate::net::protocol::wire::{HEADER_LEN, Hello, PROBE_LEN};
use crate::net::protocol::{Notice, Payload, QueuePair, SHORT};
use crate::qp::Qp;
use crate::request::{Attached, Gather, Request};
use crate::util::copy_short;

/// A header and 64 bytes, which is all that siw takes inline.
const INLINE: usize = HEADER_LEN + SHORT;
/// The most segments in one request.
pub const SEGMENTS: usize = 3;
/// The longest piece from a staging arena that has grown. A longer one would keep the receiver waiting for its first
/// bytes.
const GROWN_PIECE: usize = 64 << 10;

pub struct DeviceQp {
    pub queue: NumberedQp,
    /// Unregistered bytes are copied here for the device to read.
    pub staging: Arena,
    /// The full size of `staging` for a window that has not grown.
    staging_size: usize,
    max_inline: usize,
    has_immediates: bool,
    slot_size: usize,
    /// The length of this side's first window.
    window_len: usize,
    /// How many receive buffers are posted or held by the protocol. None is left once a failed queue pair has stopped.
    pub receives: usize,
    /// Receives that have been read, and have yet to be posted again.
    kept: Bufs,
    /// Where an inline frame is put together.
    frame: [u8; INLINE],
    /// What growing has registered for receives, the window and staging.
    grown: [Reservation; 3],
}

/// What a connection takes from its device and from the system.
pub struct Resources {
    pub qp: DeviceQp,
    pub cq: Cq,
    pub descriptors: Arc<Descriptors>,
    pub window: Option<Sink>,
    pub read_arena: Arena,
    pub hello: Hello,
}

impl Resources {
    /// Makes them for `id`, with every receive posted and the completion queue armed.
    pub fn new(id: &CmId, options: &ConnectionOptions) -> Result<Self> {
        let pd = options.domain_on(&id.context()?)?;
        let (context, limits) = (pd.context(), pd.context().capabilities());
        let depth = options.send_depth.unwrap_or(context.quirks().connection_depth);
        // A software device is never fast enough to need more than the first sizes.
        let grows = options.window.is_none() && limits.has(Features::OFFLOAD);
        let (size, max_receives) = (options.window_size(), if grows { MAX_RECEIVES } else { RECEIVES });

        let descriptors = Arc::new(Descriptors::new(context, id.channel().clone())?);
        let cq = context.cq(depth + max_receives).channel(&descriptors.completions);
        let mut cq = if options.direct { cq.direct() } else { cq }.build()?;
        let segments = limits.max_sge.min(SEGMENTS as u32);
        let builder = pd.qp().send_depth(depth).recv_depth(max_receives).max_send_sge(segments).port(id.port());
        let mut qp = match builder.clone().max_inline(INLINE).build(&cq, &cq) {
            Err(error) if error.kind() == ErrorKind::InlineTooLarge => builder.build(&cq, &cq)?,
            built => built?,
        };
        // Other peers could reach a window in a shared domain, so in that case the slots get its memory.
        let (window, slot_size) = match options.shares_domain() {
            false => (Some(pd.alloc_shared(sizes::ring(size), Access::REMOTE_WRITE)?), SLOT_SIZE),
            true => (None, sizes::slot_without_ring(size)),
        };
        for buf in pd.alloc(RECEIVES as usize * slot_size)?.into_bufs(slot_size)? {
            qp.recv(buf, 0)?;
        }
        let staging = Arena::new(&qp, sizes::staging(size), Access::empty())?;
        let (probe, read_arena) = probe_and_read_arena(&qp, options)?;
        cq.arm()?;
        let hello = Hello {
            slots: SLOTS,
            slack: SLACK,
            grows,
            slot_size,
            max_message: options.max_message as u64,
            window: window.as_ref().map(Shared::remote),
            probe: probe.remote().slice(probe.len() - PROBE_LEN..).ok(),
        };
        let qp = DeviceQp {
            max_inline: qp.max_inline().min(INLINE),
            queue: NumberedQp::new(qp, depth, probe),
            staging,
            staging_size: sizes::staging(size).1,
            has_immediates: limits.has(Features::IMMEDIATES),
            slot_size,
            window_len: hello.window_len(),
            receives: RECEIVES as usize,
            kept: Bufs::default(),
            frame: [0; INLINE],
            grown: Default::default(),
        };
        Ok(Self { qp, cq, descriptors, window: window.map(Sink::Host), read_arena, hello })
    }
}

/// The probe target is the end of its region. In a private domain the arena for READs gets the rest of that region,
/// which saves a page: the peer can reach nothing in it but bytes that it has supplied itself.
fn probe_and_read_arena(qp: &Qp, options: &ConnectionOptions) -> Result<(Attached<Shared>, Arena)> {
    let (pd, sizes) = (qp.pd(), sizes::read_arena(options.window_size()));
    let is_private = pd.context().capabilities().has(Features::READ_INTO_BUF);
    let access = if is_private { Access::empty() } else { Access::REMOTE_WRITE };
    let before = if options.shares_domain() { 0 } else { sizes.0 };
    let probe = qp.attach(&pd.alloc_shared(before + PROBE_LEN, Access::REMOTE_READ | Access::REMOTE_WRITE)?)?;
    let arena =
        if before > 0 { Arena::within(qp.attach(&*probe)?, sizes, access) } else { Arena::new(qp, sizes, access)? };
    Ok((probe, arena))
}

impl DeviceQp {
    /// Copies the first `len` bytes of `data` between `before` and `after` in the staging arena, where they stay until
    /// `requests` more work requests have completed. Returns the offset, or `None` while there is no room.
    pub fn stage(
        &mut self,
        [before, after]: [&[u8]; 2],
        data: &impl Payload,
        len: usize,
        requests: u64,
    ) -> Result<Option<usize>> {
        let (size, until) = (before.len() + len + after.len(), self.queue.posted() + requests);
        let Some(start) = self.staging.take(&self.queue, size, until) else { return Ok(None) };
        let write = |at, bytes: &[u8]| {
            if bytes.is_empty() { Ok(()) } else { self.staging.region().write_at(start + at, bytes) }
        };
        write(0, before)?;
        data.copy(len, |at, run| write(before.len() + at, run))?;
        write(before.len() + len, after).map(|()| Some(start))
    }

    /// Posts a WRITE of registered `data` and a SEND of `frame`, and returns whether there was room to stage the frame.
    pub fn write_and_send(
        &mut self,
        data: impl Gather,
        to: RemoteSlice,
        frame: &[u8],
        sign_of_life: bool,
    ) -> Result<bool> {
        if frame.len() <= self.max_inline {
            return self.queue.write_and_send(data, to, frame, sign_of_life).map(|()| true);
        }
        let Some(start) = self.stage([&[], &[]], &frame, frame.len(), 2)? else { return Ok(false) };
        self.queue.write_and_send(data, to, self.staging.span(start, frame.len())?, sign_of_life).map(|()| true)
    }

    /// For the receives that a list does not take, such as those of 4 KiB or more on siw.
    #[cold]
    #[inline(never)]
    fn repost_singly(&mut self, bufs: Bufs) {
        bufs.for_each(|buf| self.repost(buf));
    }

    #[inline(never)]
    fn send_staged(&mut self, head: &[u8], data: &impl Payload, len: usize) -> Result<bool> {
        let Some(start) = self.stage([head, &[]], data, len, 1)? else { return Ok(false) };
        self.queue.post(Request::send(self.staging.span(start, head.len() + len)?), false).map(|()| true)
    }
}

impl QueuePair for DeviceQp {
    type Buf = Buf;
    type Region = Sink;

    #[inline(always)]
    fn has_room(&self) -> bool {
        self.queue.has_room()
    }

    #[inline]
    fn has_control_room(&self) -> bool {
        self.queue.has_control_room()
    }

    #[inline]
    fn has_immediates(&self) -> bool {
        self.has_immediates
    }

    #[inline]
    fn posted(&self) -> u64 {
        self.queue.posted()
    }

    #[inline]
    fn has_completed(&self, count: u64) -> bool {
        self.queue.has_completed(count)
    }

    #[inline]
    fn piece_len(&mut self, len: usize) -> usize {
        self.staging.piece(&self.queue, len).min(GROWN_PIECE.max(self.staging_size / 2))
    }

    fn max_inline(&self) -> usize {
        self.max_inline
    }

    #[inline(always)]
    fn send(&mut self, head: &[u8], data: &impl Payload, len: usize) -> Result<bool> {
        if head.len() + len > self.max_inline {
            return self.send_staged(head, data, len);
        }
        self.send_inline(head, data, len).map(|()| true)
    }

    #[inline(always)]
    fn send_inline(&mut self, head: &[u8], data: &impl Payload, len: usize) -> Result<()> {
        let bytes = &mut self.frame[..head.len() + len];
        bytes[..head.len()].copy_from_slice(head);
        data.copy(len, |at, run| {
            copy_short(&mut bytes[head.len() + at..][..run.len()], run);
            Ok(())
        })?;
        self.queue.post(Request::send(&*bytes).signalled(false), false)
    }

    fn write(&mut self, data: &impl Payload, to: RemoteSlice, notice: Notice<'_>) -> Result<bool> {
        let (staged_frame, requests): (&[u8], _) = match notice {
            Notice::Immediate(_) => (&[], 1),
            Notice::Frame(frame) => (if frame.len() > self.max_inline { frame } else { &[] }, 2),
        };
        let Some(start) = self.stage([&[], staged_frame], data, to.len(), requests)? else { return Ok(false) };
        let (queue, piece) = (&mut self.queue, self.staging.span(start, to.len())?);
        match notice {
            Notice::Immediate(immediate) => queue.post(Request::write(piece, to).immediate(immediate), false),
            Notice::Frame(frame) if staged_frame.is_empty() => queue.write_and_send(piece, to, frame, false),
            Notice::Frame(frame) => {
                queue.write_and_send(piece, to, self.staging.span(start + to.len(), frame.len())?, false)
            }
        }
        .map(|()| true)
    }

    #[inline]
    fn mark_overhead(&mut self) {
        self.queue.mark_overhead();
    }

    #[inline(always)]
    fn repost(&mut self, buf: Buf) {
        // Only a queue pair that has failed refuses it, and a completion or an event tells of that.
        if self.queue.qp.recv(buf, 0).is_err() {
            self.receives -= 1;
        }
    }

    /// A copy of a fixed length is the quickest, and every slot is longer than this.
    #[inline(always)]
    fn short_body(buf: &mut Buf) -> &[u8; SHORT] {
        assert!(buf.capacity() >= INLINE && buf.set_len(INLINE).is_ok());
        buf[HEADER_LEN..].first_chunk().expect("it has that length")
    }

    #[inline(always)]
    fn keep(&mut self, buf: Buf) {
        self.kept.put_one(buf);
    }

    #[inline(always)]
    fn repost_kept(&mut self) {
        let rest = self.queue.qp.recv_each(std::mem::take(&mut self.kept));
        if !rest.is_empty() {
            self.repost_singly(rest);
        }
    }

    fn add_receives(&mut self, count: u32) -> bool {
        let (len, reservation) = (count as usize * self.slot_size, &mut self.grown[0]);
        let register = || self.queue.qp.pd().alloc(len).ok()?.into_bufs(self.slot_size).ok();
        let Some(bufs) = reservation.resize(reservation.bytes() + len, register) else { return false };
        self.receives += count as usize;
        bufs.into_iter().for_each(|buf| self.repost(buf));
        true
    }

    fn alloc_window(&mut self, len: usize) -> Option<Sink> {
        self.grown[1]
            .resize(len - self.window_len, || self.queue.qp.pd().alloc_shared(len, Access::REMOTE_WRITE).ok())
            .map(Sink::Host)
    }

    fn scale_staging(&mut self, factor: usize) {
        let size = self.staging_size * factor.min(MAX_GROWTH);
        let register = || self.staging.resized(&self.queue.qp, size).ok();
        if let Some(arena) = self.grown[2].resize(size - self.staging_size, register) {
            let until = self.staging.busy_until();
            self.queue.retain(std::mem::replace(&mut self.staging, arena), until);
        }
    }
}
