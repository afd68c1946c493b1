//! Posting frames and accounting for them, which the sender and the receiver both do.

use super::flow::{FlowControl, Phase, Route};
use super::message::SHORT;
use super::payload::Payload;
use super::queue_pair::{Notice, QueuePair};
use super::sizes::ASKING_RECEIVES;
use super::wire::{Frame, HEADER_LEN, Hello, MORE_SLOTS, MORE_WINDOW, Position};
use crate::error::Result;

/// A sender asks for more once this many pieces have had to wait.
const STALLS: u32 = 4;

/// The pieces that have had to wait since this side last asked for more, or since the last tick.
#[derive(Default)]
struct Stalls {
    count: u32,
    demand: u8,
    /// The number of the last one, so that a piece counts once however often it is tried.
    frame: u64,
}

/// A queue pair and its flow control.
pub struct Session<Q> {
    pub qp: Q,
    pub flow: FlowControl,
    /// Whether something has happened that another call may be waiting for.
    pub changed: bool,
    /// Whether this side has posted its last frame, because it has closed or the connection has failed.
    pub is_stopped: bool,
    /// Messages shorter than this go inline, in one frame. It is zero once [no message may go](Self::end_messages).
    short_limit: usize,
    /// Messages shorter than this may be received by the shortcut. It is zero while a `Credit` waits for room in the
    /// send queue, since the shortcut would not look at the completions that make that room.
    pub short_recv_limit: usize,
    stalls: Stalls,
}

impl<Q: QueuePair> Session<Q> {
    pub fn new(qp: Q, flow: FlowControl) -> Self {
        let mut session = Self {
            qp,
            flow,
            changed: false,
            is_stopped: false,
            short_limit: 0,
            short_recv_limit: 0,
            stalls: Stalls::default(),
        };
        session.set_peer(session.flow.peer);
        session
    }

    pub fn set_peer(&mut self, peer: Hello) {
        let longest_frame = self.qp.max_inline().min(peer.slot_size);
        let limit = (longest_frame + 1).saturating_sub(HEADER_LEN) as u64;
        self.short_limit = limit.min(peer.max_message.saturating_add(1)) as usize;
        self.flow.set_peer(peer);
        self.note_credit();
        // On iWARP the server's `Close` can arrive before its hello has been read.
        if !self.is_active() {
            self.end_messages();
        }
    }

    /// Notes that either side has ended the connection, or that this side has shut down. It spares
    /// [`send_short`](Self::send_short) a test for each.
    pub fn end_messages(&mut self) {
        self.short_limit = 0;
    }

    /// Whether frames other than `Close` still have a sender and a reader.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        !self.is_stopped && self.flow.phase < Phase::Closed
    }

    /// Posts a frame that has no bytes of a message, and returns whether there was room.
    pub fn send_control(&mut self, frame: Frame) -> Result<bool> {
        let is_sent = self.qp.has_control_room() && self.qp.send(&self.flow.encode(&frame), &&[][..], 0)?;
        if is_sent {
            self.flow.sent(&frame, true);
            if !frame.uses_slot() && !matches!(frame, Frame::Shutdown | Frame::Close(_)) {
                self.qp.mark_overhead();
            }
        }
        Ok(is_sent)
    }

    /// Posts `data` as a whole message if it can go inline now, and returns whether it has. An error is left for the
    /// next attempt to meet.
    #[inline(always)]
    pub fn send_short(&mut self, data: &impl Payload) -> bool {
        let len = data.left();
        let frame = Frame::Carried(Position::whole(len), len);
        let is_sent = len <= SHORT
            && len < self.short_limit
            && self.flow.has_slot()
            && self.qp.has_room()
            && self.qp.send_inline(&self.flow.encode(&frame), data, len).is_ok();
        if is_sent {
            self.flow.sent(&frame, true);
        }
        is_sent
    }

    fn send_carried(&mut self, data: &impl Payload, position: Position, len: usize) -> Result<bool> {
        let frame = Frame::Carried(position, len);
        let is_sent = self.qp.send(&self.flow.encode(&frame), data, len)?;
        if is_sent {
            self.flow.sent(&frame, true);
        }
        Ok(is_sent)
    }

    /// Posts one piece of at most `most` bytes from the start of `data`, and returns its length. `position` says where
    /// a piece of a given length lies in its message.
    pub fn send_piece(
        &mut self,
        data: &mut impl Payload,
        most: usize,
        position: impl Fn(usize) -> Position,
    ) -> Result<Option<usize>> {
        let left = data.left().min(most);
        let sent = match self.flow.route(left, self.qp.piece_len(left)) {
            Some(_) if !self.qp.has_room() => return Ok(None),
            Some(Route::Slot(len)) => self.send_carried(data, position(len), len)?.then_some(len),
            Some(Route::Window(to)) => {
                let (len, position) = (to.len(), position(to.len()));
                let frame = Frame::Placed(position, len);
                let immediate = self.flow.immediate(position, len).filter(|_| self.qp.has_immediates());
                let head = self.flow.encode(&frame);
                self.qp.write(data, to, immediate.map_or(Notice::Frame(&head), Notice::Immediate))?.then(|| {
                    self.flow.sent(&frame, immediate.is_none());
                    len
                })
            }
            None => None,
        };
        match sent {
            Some(len) => data.advance(len),
            None => self.note_stall(),
        }
        Ok(sent)
    }

    /// Notes that a piece has to wait for credit, or for staging memory, which grows with the peer's window.
    pub fn note_stall(&mut self) {
        let Self { stalls, flow, qp, .. } = self;
        if flow.grows() && std::mem::replace(&mut stalls.frame, flow.frames_sent()) != flow.frames_sent() {
            stalls.count += 1;
            stalls.demand |= if flow.has_slot() { MORE_WINDOW } else { MORE_SLOTS };
            if stalls.count == STALLS {
                if flow.has_asked() || qp.add_receives(ASKING_RECEIVES) {
                    flow.ask(stalls.demand);
                }
                self.forget_stalls();
            }
        }
    }

    pub fn forget_stalls(&mut self) {
        (self.stalls.count, self.stalls.demand) = (0, 0);
    }

    /// Takes back the slot of a data frame that has been read. Call [`free_if_due`](Self::free_if_due) next.
    ///
    /// Slots are freed together, because a provider posts many receives in one call for much less than one by one.
    #[inline(always)]
    pub fn keep_slot(&mut self, buf: Q::Buf) {
        self.qp.keep(buf);
        self.flow.keep_slot();
        self.changed = true;
    }

    /// Frees the slots and posts a `Credit`, if they make a batch. An error leaves the `Credit` due, so the next
    /// attempt reports it.
    #[inline(always)]
    pub fn free_if_due(&mut self) {
        if self.flow.owes_slots() {
            self.free_batch();
        }
    }

    #[inline(never)]
    fn free_batch(&mut self) {
        self.repost();
        // What holds for a short message holds for a `Credit`, which is shorter.
        let is_easy = self.short_limit > 0 && self.short_recv_limit > 0 && self.qp.has_control_room();
        if is_easy && self.qp.send_inline(&self.flow.encode(&Frame::Credit), &&[][..], 0).is_ok() {
            self.flow.sent(&Frame::Credit, true);
            self.qp.mark_overhead();
        } else {
            let _ = self.return_credit();
        }
    }

    /// Frees the slots that have been read, so that the next frame returns their credit. That makes no `Credit` due.
    #[inline(always)]
    pub fn free_slots(&mut self) {
        if self.flow.kept_slots() > 0 {
            self.free_slots_now();
        }
    }

    #[inline(never)]
    fn free_slots_now(&mut self) {
        self.repost();
    }

    #[inline(always)]
    fn repost(&mut self) {
        self.qp.repost_kept();
        self.flow.free_slots();
    }

    /// Posts a `Credit` if one is due.
    #[inline(never)]
    pub fn return_credit(&mut self) -> Result<()> {
        let sent =
            if self.flow.owes_credit() && self.is_active() { self.send_control(Frame::Credit) } else { Ok(false) };
        self.note_credit();
        sent.map(drop)
    }

    /// Opens or closes the shortcut for receives, by whether a `Credit` is due.
    pub fn note_credit(&mut self) {
        self.short_recv_limit = if self.flow.owes_credit() { 0 } else { self.flow.message_limit().min(SHORT + 1) };
    }

    /// Acknowledges the peer's `Grant`, if there is one.
    pub fn switch(&mut self) -> Result<()> {
        if let Some(window) = self.flow.owes_switch()
            && self.send_control(Frame::Switch)?
        {
            self.changed = true;
            if let Some(window) = window {
                self.qp.scale_staging(window.len() / self.flow.peer.window_len());
            }
        }
        Ok(())
    }
}
