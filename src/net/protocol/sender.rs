//! Sending frames, and messages and bytes from plain slices.

use std::io::IoSlice;

use super::arena::Arena;
use super::engine::{Engine, INLINE};
use super::flow::Route;
use super::link::{Operation, Side};
use super::plain::{Plain, Tail};
use super::wire::{CONTROL_LEN, Frame, HEADER_LEN, Part};
use super::{failure, ready};
use crate::error::{Error, Result};
use crate::request::Request;

pub(super) struct Outbox {
    /// Plain slices are copied here for the device to read.
    pub staging: Arena,
    has_immediates: bool,
    /// Whether a message is partly sent, so that others must wait their turn.
    pub busy: bool,
    /// The last invited message is under way until this many requests have retired.
    pub invited_until: u64,
    /// What `try_send` could not post, and how far it has come.
    backlog: Option<(Vec<u8>, Progress)>,
}

impl Outbox {
    pub fn new(staging: Arena, has_immediates: bool) -> Self {
        Self { staging, has_immediates, busy: false, invited_until: 0, backlog: None }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.backlog.is_some()
    }
}

/// How much of a message has been posted.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    pub total: usize,
    pub left: usize,
    pub begun: bool,
}

impl Progress {
    pub fn new(total: usize) -> Self {
        Self { total, left: total, begun: false }
    }

    pub fn part(&self, last: bool) -> Part {
        Part { first: !self.begun, last, total: self.total as u64 }
    }
}

impl Engine {
    /// Posts `frame` and, if it carries a piece, the start of `data`. Says whether there was room to stage it.
    #[inline]
    fn send_frame(&mut self, frame: Frame, data: &(impl Plain + ?Sized)) -> Result<bool> {
        let (head, carried) = (frame.head_len(), if let Frame::Carried(_, len) = frame { len } else { 0 });
        let mut bytes = [0; INLINE];
        if head + carried <= self.queue.qp.max_inline().min(INLINE) {
            frame.write(self.flow.send(&frame), &mut bytes);
            data.runs(carried, |at, run| {
                bytes[head + at..][..run.len()].copy_from_slice(run);
                Ok(())
            })?;
            self.queue.post(Request::send(&bytes[..head + carried]).signalled(false), false)?;
            return Ok(true);
        }
        let staging = &mut self.outbox.staging;
        let Some(start) = staging.take(&self.queue, head + carried, self.queue.posted() + 1) else { return Ok(false) };
        frame.write(self.flow.send(&frame), &mut bytes);
        staging.region().write_at(start, &bytes[..head])?;
        data.runs(carried, |at, run| staging.region().write_at(start + head + at, run))?;
        self.queue.post(Request::send(staging.span(start, head + carried)?), false).map(|()| true)
    }

    /// Posts `data` as a whole message, if it is short enough to go inline and there is room.
    #[inline(always)]
    fn send_inline(&mut self, data: &[u8]) -> Result<bool> {
        let len = HEADER_LEN + data.len();
        let fits = len <= self.queue.qp.max_inline().min(INLINE).min(self.flow.peer.slot_size);
        if !(fits && !self.outbox.busy && self.flow.has_slot() && self.queue.has_room()) {
            return Ok(false);
        }
        let (frame, mut bytes) = (Frame::Carried(Progress::new(data.len()).part(true), data.len()), [0; INLINE]);
        frame.write(self.flow.send(&frame), &mut bytes);
        bytes[HEADER_LEN..len].copy_from_slice(data);
        self.queue.post(Request::send(&bytes[..len]).signalled(false), false).map(|()| true)
    }

    /// Posts a frame that carries no piece, and says whether there was room.
    pub(super) fn send_control(&mut self, frame: Frame) -> Result<bool> {
        let is_sent = self.queue.has_control_room(1) && self.send_frame(frame, &[0u8; 0][..])?;
        if is_sent && matches!(frame, Frame::Ready | Frame::Credit | Frame::Answer(_) | Frame::Invite(..)) {
            self.queue.note_chore();
        }
        Ok(is_sent)
    }

    /// Posts as much of the start of `data` as goes in one piece, and returns its length. `part` says where a piece of
    /// a given length lies in its message.
    #[inline]
    fn send_piece(
        &mut self,
        data: &(impl Plain + ?Sized),
        most: usize,
        part: impl Fn(usize) -> Part,
    ) -> Result<Option<usize>> {
        let left = data.size().min(most);
        let route = self.flow.route(left, self.outbox.staging.piece(&self.queue, left));
        match ready!(route.filter(|_| self.queue.has_room())) {
            Route::Slot(len) => Ok(self.send_frame(Frame::Carried(part(len), len), data)?.then_some(len)),
            Route::Window(to) => {
                let (len, staging) = (to.len(), &mut self.outbox.staging);
                let (frame, mut bytes) = (Frame::Placed(part(len), len), [0; CONTROL_LEN]);
                let (head, inline) = (frame.head_len(), frame.head_len() <= self.queue.qp.max_inline());
                let immediate = part(len).immediate(len).filter(|_| self.outbox.has_immediates);
                let (staged, requests) =
                    (if inline { len } else { len + head }, if immediate.is_some() { 1 } else { 2 });
                let start = ready!(staging.take(&self.queue, staged, self.queue.posted() + requests));
                data.runs(len, |at, run| staging.region().write_at(start + at, run))?;
                if let Some(immediate) = immediate {
                    self.flow.account(&frame);
                    let write = Request::write(staging.span(start, len)?, to).immediate(immediate);
                    return self.queue.post(write, false).map(|()| Some(len));
                }
                frame.write(self.flow.send(&frame), &mut bytes);
                if inline {
                    self.queue.write_and_send(staging.span(start, len)?, to, &bytes[..head], false)?;
                } else {
                    staging.region().write_at(start + len, &bytes[..head])?;
                    let frame = staging.span(start + len, head)?;
                    self.queue.write_and_send(staging.span(start, len)?, to, frame, false)?;
                }
                Ok(Some(len))
            }
        }
    }

    /// Posts what it can of the message that ends as `data` does, and says whether that was all.
    #[inline]
    fn send_rest(&mut self, data: &[u8], progress: &mut Progress) -> Result<bool> {
        loop {
            let rest = &data[data.len() - progress.left..];
            let Some(len) = self.send_piece(rest, usize::MAX, |len| progress.part(len == rest.len()))? else {
                return Ok(false);
            };
            (progress.left, progress.begun) = (progress.left - len, true);
            if progress.left == 0 {
                return Ok(true);
            }
        }
    }

    pub(super) fn send_backlog(&mut self) -> Result<()> {
        if let Some((data, mut progress)) = self.outbox.backlog.take() {
            if self.send_rest(&data, &mut progress)? {
                self.end_turn();
            } else {
                self.outbox.backlog = Some((data, progress));
            }
        }
        Ok(())
    }

    pub(super) fn end_turn(&mut self) {
        (self.outbox.busy, self.changed) = (false, true);
    }

    /// Fails unless a message of `len` bytes may be sent.
    #[inline(always)]
    pub(super) fn may_send(&self, len: usize) -> Result<()> {
        self.check()?;
        let is_allowed = !self.ending.has_begun() && len as u64 <= self.flow.peer.max_message;
        if is_allowed { Ok(()) } else { Err(self.why_not_send(len)) }
    }

    #[cold]
    fn why_not_send(&self, len: usize) -> Error {
        let (peer, limit) = (&self.peer, self.flow.peer.max_message);
        if self.ending.has_begun() {
            return failure!(Disconnected, "cannot send to {peer}: this side has shut down sending");
        }
        failure!(
            MessageTooLarge,
            "cannot send a message of {len} bytes: {peer} takes at most {limit} (split it, or raise \
             ConnectionOptions::max_message there)"
        )
    }
}

/// Sends a plain slice as one message. It is sent if, and only if, the operation succeeds.
pub struct Send<'a> {
    data: &'a [u8],
    progress: Progress,
    /// Whether to copy what cannot be posted at once, rather than wait.
    hasty: bool,
}

impl<'a> Send<'a> {
    #[inline]
    pub fn new(data: &'a [u8]) -> Self {
        Self { data, progress: Progress::new(data.len()), hasty: false }
    }

    pub fn hasty(data: &'a [u8]) -> Self {
        Self { hasty: true, ..Self::new(data) }
    }
}

impl Operation for Send<'_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "send to";

    #[inline(always)]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        engine.may_send(self.data.len())?;
        if engine.send_inline(self.data)? { Ok(Some(())) } else { self.send_pieces(engine) }
    }

    /// The peer drops what it has of the message when the next begins.
    fn abandon(&mut self, engine: &mut Engine) {
        if self.progress.begun {
            engine.end_turn();
        }
    }
}

impl Send<'_> {
    fn send_pieces(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        let had_turn = self.progress.begun;
        if had_turn || !engine.outbox.busy {
            if engine.send_rest(self.data, &mut self.progress)? {
                if had_turn {
                    engine.end_turn();
                }
                return Ok(Some(()));
            }
            engine.outbox.busy = self.progress.begun;
        }
        if !self.hasty {
            engine.put_aside()?;
        } else if self.progress.begun {
            engine.outbox.backlog = Some((self.data[self.data.len() - self.progress.left..].to_vec(), self.progress));
            return Ok(Some(()));
        }
        Ok(None)
    }
}

/// As [`Send`], for a message in several slices.
pub struct SendVectored<'a, 'b> {
    /// The slices that are not wholly posted, and how much of the first is.
    parts: &'a [IoSlice<'b>],
    skip: usize,
    progress: Progress,
}

impl<'a, 'b> SendVectored<'a, 'b> {
    pub fn new(parts: &'a [IoSlice<'b>]) -> Self {
        Self { parts, skip: 0, progress: Progress::new(parts.size()) }
    }

    /// Posts one piece, which may span slices.
    fn piece(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        let progress = self.progress;
        let part = |len| progress.part(len == progress.left);
        let tail = Tail { parts: self.parts, skip: self.skip, left: progress.left };
        let len = ready!(engine.send_piece(&tail, usize::MAX, part)?);
        (self.progress.left, self.progress.begun, self.skip) = (progress.left - len, true, self.skip + len);
        while let Some((first, rest)) = self.parts.split_first().filter(|(first, _)| first.len() <= self.skip) {
            (self.parts, self.skip) = (rest, self.skip - first.len());
        }
        Ok(Some(()))
    }
}

impl Operation for SendVectored<'_, '_> {
    type Output = ();
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "send to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<()>> {
        engine.may_send(self.progress.total)?;
        while (self.progress.begun || !engine.outbox.busy) && self.piece(engine)?.is_some() {
            if self.progress.left == 0 {
                if engine.outbox.busy {
                    engine.end_turn();
                }
                return Ok(Some(()));
            }
            engine.outbox.busy = true;
        }
        engine.put_aside().map(|()| None)
    }

    fn abandon(&mut self, engine: &mut Engine) {
        if self.progress.begun {
            engine.end_turn();
        }
    }
}

/// Sends as many bytes as can go at once, each piece as a message.
pub struct SendBytes<'a, P: ?Sized>(pub &'a P);

#[inline]
fn send_bytes(engine: &mut Engine, data: &(impl Plain + ?Sized)) -> Result<Option<usize>> {
    engine.may_send(data.size().min(1))?;
    match data.size() {
        0 => Ok(Some(0)),
        _ if engine.outbox.busy => Ok(None),
        _ => {
            let most = engine.flow.peer.max_message.try_into().unwrap_or(usize::MAX);
            engine.send_piece(data, most, |len| Progress::new(len).part(true))
        }
    }
}

#[inline]
fn send_first_bytes(engine: &mut Engine, data: &(impl Plain + ?Sized)) -> Result<Option<usize>> {
    let sent = send_bytes(engine, data)?;
    // Waiting for the device alone cannot deadlock, and is no reason to copy what has come in.
    if sent.is_none() && (engine.outbox.busy || engine.flow.route(data.size(), usize::MAX).is_none()) {
        engine.put_writes_aside()?;
    }
    Ok(sent)
}

impl Operation for SendBytes<'_, [u8]> {
    type Output = usize;
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "write to";

    #[inline(always)]
    fn step(&mut self, engine: &mut Engine) -> Result<Option<usize>> {
        engine.may_send(self.0.len().min(1))?;
        if (1..=engine.flow.peer.max_message).contains(&(self.0.len() as u64)) && engine.send_inline(self.0)? {
            return Ok(Some(self.0.len()));
        }
        let mut sent = ready!(send_first_bytes(engine, self.0)?);
        // Bytes have been taken, so an error must wait for the next call.
        while sent < self.0.len()
            && let Ok(Some(len)) = send_bytes(engine, &self.0[sent..])
        {
            sent += len;
        }
        Ok(Some(sent))
    }
}

impl Operation for SendBytes<'_, [IoSlice<'_>]> {
    type Output = usize;
    const SIDE: Side = Side::Send;
    const ACTION: &'static str = "write to";

    fn step(&mut self, engine: &mut Engine) -> Result<Option<usize>> {
        send_first_bytes(engine, self.0)
    }
}
