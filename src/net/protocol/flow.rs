//! The protocol's state: what this side may send, and whether the peer was allowed to send what it did.

use super::failure;
use super::invitations::{INVITATIONS, Invitations};
use super::wire::{ALIGN, Credit, Frame, HEADER_LEN, Hello, Part};
use crate::error::Result;
use crate::memory::RemoteSlice;

/// Receives beyond the slots, for the frames that need no credit: seven `Credit`s, since each returns a batch, of which
/// there are three in the slots and four in the window; one each of `Answer`, `Shutdown` and `Close`; and the open
/// invitations. `Ready` has been read before any `Credit` is due.
pub const SPARE_RECEIVES: u16 = 7 + 3 + INVITATIONS as u16;

/// Slots and window bytes, counted from the start of the connection.
#[derive(Clone, Copy, Debug, Default)]
struct Count {
    slots: u64,
    window: u64,
}

impl Count {
    fn since(self, earlier: Self) -> Self {
        Self { slots: self.slots - earlier.slots, window: self.window - earlier.window }
    }
}

/// What the two hellos settle for one direction.
#[derive(Clone, Copy, Debug)]
struct Terms {
    slots: u64,
    /// Either of these is enough for a `Credit` frame.
    batch: Count,
}

impl Terms {
    fn between(receiver: &Hello, sender: &Hello) -> Self {
        let (slack, batches) = if receiver.slack > 0 && sender.slack > 0 { (receiver.slack, 4) } else { (0, 2) };
        let window = receiver.window.map_or(u64::MAX, |window| window.len() as u64 / batches);
        Self {
            slots: (receiver.slots + slack).into(),
            batch: Count { slots: receiver.slots.div_ceil(2).into(), window },
        }
    }

    #[inline(always)]
    fn is_batch(&self, count: Count) -> bool {
        count.slots >= self.batch.slots || count.window >= self.batch.window
    }
}

/// The message that the peer is sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Incoming {
    None,
    Offered(u64),
    Granted,
    Pieces { total: u64, left: u64 },
}

/// How far the peer has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// It has yet to say `Ready`.
    Silent,
    Open,
    ShutDown,
    Closed,
}

/// How the next piece of a message travels.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    Slot(usize),
    Window(RemoteSlice),
}

/// Both directions of one connection.
#[derive(Debug)]
pub struct Flow {
    pub ours: Hello,
    pub peer: Hello,
    pub phase: Phase,
    sending: Terms,
    receiving: Terms,
    /// Of the peer's: what this side has used, and what has come back.
    used: Count,
    returned: Count,
    /// Of this side's: what the peer has used, what is free again, and what it has been told so.
    taken: Count,
    freed: Count,
    told: Count,
    incoming: Incoming,
    owes_answer: bool,
    /// The length of this side's offer, while it is unanswered.
    offered: Option<u64>,
    answer: Option<RemoteSlice>,
    /// For this side's messages, and for the peer's.
    outbound: Invitations,
    inbound: Invitations,
    /// How many data frames the peer had when it closed.
    had_at_close: u64,
}

fn padded(len: usize) -> u64 {
    (len as u64).next_multiple_of(ALIGN as u64)
}

impl Flow {
    /// Nothing can be sent before [`meet`](Self::meet).
    pub fn new(ours: Hello, phase: Phase) -> Self {
        let (zero, peer) = (Count::default(), Hello::default());
        Self {
            ours,
            peer,
            phase,
            sending: Terms::between(&peer, &ours),
            receiving: Terms::between(&ours, &peer),
            used: zero,
            returned: zero,
            taken: zero,
            freed: zero,
            told: zero,
            incoming: Incoming::None,
            owes_answer: false,
            offered: None,
            answer: None,
            outbound: Invitations::default(),
            inbound: Invitations::default(),
            had_at_close: 0,
        }
    }

    /// Takes in the peer's hello.
    pub fn meet(&mut self, peer: Hello) {
        (self.sending, self.receiving) = (Terms::between(&peer, &self.ours), Terms::between(&self.ours, &peer));
        self.peer = peer;
    }

    #[inline]
    pub fn has_slot(&self) -> bool {
        self.used.since(self.returned).slots < self.sending.slots
    }

    /// The way for up to `most` of the `left` bytes of a message, if the peer has room.
    #[inline]
    pub fn route(&self, left: usize, most: usize) -> Option<Route> {
        if !self.has_slot() {
            return None;
        }
        let (carried, wanted) = (self.peer.slot_size - HEADER_LEN, left.min(most));
        let Some(window) = self.peer.window.filter(|_| left > carried) else {
            return Some(Route::Slot(wanted.min(carried)));
        };
        // No more than half, since a reader that has caught up may keep anything less to itself.
        let at = (self.used.window % window.len() as u64) as usize;
        let len = wanted.min(window.len() / 2).min(window.len() - at);
        let free = window.len() as u64 - self.used.since(self.returned).window;
        window.slice(at..at + len).ok().filter(|_| padded(len) <= free).map(Route::Window)
    }

    /// Accounts for a frame that is being sent, and returns the credit that goes with it.
    #[inline(always)]
    pub fn send(&mut self, frame: &Frame) -> Credit {
        self.account(frame);
        self.told = self.freed;
        Credit { slots: self.told.slots as u16, window: self.told.window as u32 }
    }

    /// Accounts for a frame that is being sent as an immediate, which has no room for credit.
    #[inline(always)]
    pub fn account(&mut self, frame: &Frame) {
        self.used.slots += u64::from(frame.uses_slot());
        if let Frame::Carried(Part { last: true, .. }, _) | Frame::Placed(Part { last: true, .. }, _) = frame {
            self.outbound.sent_in_pieces();
        }
        match *frame {
            Frame::Placed(_, len) => self.used.window += padded(len),
            Frame::Written | Frame::Landed(_) => self.outbound.written(),
            Frame::Invite(message, place) => self.inbound.open(message, place),
            Frame::Offer(total) => self.offered = Some(total),
            Frame::Answer(target) => {
                self.owes_answer = false;
                if let Incoming::Offered(total) = self.incoming {
                    self.incoming = target.map_or(Incoming::Pieces { total, left: total }, |_| Incoming::Granted);
                }
            }
            _ => {}
        }
    }

    /// The answer to this side's last offer; `None` until it has come.
    pub fn answer(&self) -> Option<Option<RemoteSlice>> {
        self.offered.is_none().then_some(self.answer)
    }

    /// Where the peer has invited this side's next message, if one of `len` bytes fits there.
    pub fn invitation(&self, len: usize) -> Option<RemoteSlice> {
        self.outbound.place(len as u64)
    }

    /// Whether the peer's message with this number may be invited, which it may only until it begins to arrive. An
    /// unanswered offer is no beginning.
    pub fn may_invite(&self, message: u64) -> bool {
        let first = self.inbound.next() + u64::from(!matches!(self.incoming, Incoming::None | Incoming::Offered(_)));
        self.phase == Phase::Open && message >= first && self.inbound.allows(message)
    }

    /// How many data frames have arrived.
    pub fn arrived(&self) -> u64 {
        self.taken.slots
    }

    /// Whether the peer closed after everything from this side had reached it.
    pub fn peer_closed_with_everything(&self) -> bool {
        self.phase == Phase::Closed && self.had_at_close == self.used.slots
    }

    /// The oldest data frame has been read, and its receive posted again.
    #[inline(always)]
    pub fn free(&mut self, frame: &Frame) {
        self.free_slot();
        if let Frame::Placed(_, len) = *frame {
            self.freed.window += padded(len);
        }
    }

    /// As [`free`](Self::free), for a frame that has nothing in the window.
    #[inline(always)]
    pub fn free_slot(&mut self) {
        self.freed.slots += 1;
    }

    /// The first `len` bytes of the oldest piece in the window have been read. Frees what it can of them, and returns
    /// how many that is; the rest of the piece counts as the piece from now on.
    pub fn free_start(&mut self, len: usize) -> usize {
        let freed = len / ALIGN * ALIGN;
        self.freed.window += freed as u64;
        freed
    }

    /// Whether freeing one more slot would make no credit due.
    #[inline(always)]
    pub fn may_keep_slot(&self) -> bool {
        self.freed.since(self.told).slots + 1 < self.receiving.batch.slots
    }

    /// Where in the window the oldest unread piece is.
    pub fn read_offset(&self) -> usize {
        self.freed.window.checked_rem(self.ours.window_len() as u64).unwrap_or(0) as usize
    }

    #[inline(always)]
    pub fn owes_credit(&self) -> bool {
        self.receiving.is_batch(self.freed.since(self.told))
    }

    /// Checks a SEND from the peer against every rule, and accounts for it. After an error the state is of no use.
    #[inline(always)]
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Frame> {
        match Frame::parse_whole(bytes) {
            // The same rules, compiled for this one shape.
            Some((frame, credit)) => self.admit(frame, credit),
            None => self.receive_any(bytes),
        }
    }

    #[inline(never)]
    fn receive_any(&mut self, bytes: &[u8]) -> Result<Frame> {
        Frame::parse(bytes).and_then(|(frame, credit)| self.admit(frame, credit))
    }

    /// Likewise for a WRITE with an immediate.
    pub fn receive_immediate(&mut self, immediate: u32) -> Result<Frame> {
        let total = if let Incoming::Pieces { total, .. } = self.incoming { total } else { 0 };
        let (part, len) = Part::from_immediate(immediate, total);
        if part.immediate(len).is_none() {
            return Err(failure!(Protocol, "it began a message without telling its length"));
        }
        let unchanged = Credit { slots: self.returned.slots as u16, window: self.returned.window as u32 };
        self.admit(Frame::Placed(part, len), unchanged)
    }

    #[inline(always)]
    fn admit(&mut self, frame: Frame, credit: Credit) -> Result<Frame> {
        let in_turn = match (self.phase, frame) {
            (Phase::Silent, frame) => frame == Frame::Ready,
            (_, Frame::Ready) | (Phase::Closed, _) => false,
            (Phase::ShutDown, frame) => !frame.uses_slot() && frame != Frame::Shutdown,
            (Phase::Open, _) => true,
        };
        if !in_turn {
            return Err(failure!(Protocol, "it sent {frame:?} out of turn, in the phase {:?}", self.phase));
        }
        let returned = self.take_credit(credit)?;
        if frame.uses_slot() {
            if self.taken.since(self.told).slots >= self.receiving.slots {
                return Err(failure!(Protocol, "it sent more than its credit of {} frames", self.receiving.slots));
            }
            self.taken.slots += 1;
        }
        match frame {
            Frame::Carried(part, len) => self.piece(part, len)?,
            Frame::Placed(part, len) => self.place(len).and_then(|()| self.piece(part, len))?,
            Frame::Offer(_) if self.owes_answer => {
                return Err(failure!(Protocol, "it made an offer before its last one was answered"));
            }
            Frame::Offer(total) => (self.incoming, self.owes_answer) = (Incoming::Offered(self.allowed(total)?), true),
            Frame::Written if self.incoming == Incoming::Granted => self.written(),
            Frame::Landed(total) if self.inbound.place(self.allowed(total)?).is_some() => self.written(),
            Frame::Landed(total) => {
                return Err(failure!(Protocol, "it claims to have written {total} bytes that were not invited"));
            }
            Frame::Invite(message, place) if self.outbound.allows(message) => self.outbound.open(message, place),
            Frame::Invite(message, _) => {
                return Err(failure!(
                    Protocol,
                    "it invited message {message} out of order, or beyond {INVITATIONS} at once"
                ));
            }
            Frame::Written => return Err(failure!(Protocol, "it claims to have written where it was given no place")),
            Frame::Answer(target) => match self.offered.take() {
                Some(total) if target.is_none_or(|target| target.len() as u64 == total) => self.answer = target,
                Some(total) => return Err(failure!(Protocol, "it answered an offer of {total} bytes with {target:?}")),
                None => return Err(failure!(Protocol, "it answered an offer that was not made")),
            },
            Frame::Credit if self.sending.is_batch(returned) => {}
            Frame::Credit => return Err(failure!(Protocol, "it sent a credit frame for too little: {returned:?}")),
            Frame::Ready => self.phase = Phase::Open,
            Frame::Shutdown => self.phase = Phase::ShutDown,
            Frame::Close(had) if had <= self.used.slots => (self.phase, self.had_at_close) = (Phase::Closed, had),
            Frame::Close(had) => {
                return Err(failure!(Protocol, "it claims to have {had} frames, of {} sent", self.used.slots));
            }
        }
        Ok(frame)
    }

    fn written(&mut self) {
        self.incoming = Incoming::None;
        self.inbound.written();
    }

    #[inline(always)]
    fn take_credit(&mut self, credit: Credit) -> Result<Count> {
        let new = Count {
            slots: credit.slots.wrapping_sub(self.returned.slots as u16).into(),
            window: credit.window.wrapping_sub(self.returned.window as u32).into(),
        };
        let out = self.used.since(self.returned);
        if new.slots > out.slots || new.window > out.window {
            return Err(failure!(
                Protocol,
                "it returned credit for {} frames and {} bytes, when only {} and {} were out",
                new.slots,
                new.window,
                out.slots,
                out.window
            ));
        }
        self.returned = Count { slots: self.returned.slots + new.slots, window: self.returned.window + new.window };
        Ok(new)
    }

    #[inline(always)]
    fn allowed(&self, total: u64) -> Result<u64> {
        let limit = self.ours.max_message;
        if total > limit {
            return Err(failure!(Protocol, "it began a message of {total} bytes, over the limit of {limit}"));
        }
        Ok(total)
    }

    fn place(&mut self, len: usize) -> Result<()> {
        let size = self.ours.window_len() as u64;
        let (at, free) = (self.taken.window.checked_rem(size).unwrap_or(0), size - self.taken.since(self.told).window);
        if len == 0 || padded(len) > free.min(size - at) {
            return Err(failure!(Protocol, "it placed {len} bytes at {at} in a window of {size}, with {free} free"));
        }
        self.taken.window += padded(len);
        Ok(())
    }

    /// A first piece abandons whatever was under way.
    #[inline(always)]
    fn piece(&mut self, Part { first, last, total }: Part, len: usize) -> Result<()> {
        let left = match self.incoming {
            _ if first => self.allowed(total)?,
            Incoming::Pieces { total: begun, left } if begun == total => left,
            _ => return Err(failure!(Protocol, "it went on with a message of {total} bytes that it had not begun")),
        };
        self.incoming = match left.checked_sub(len as u64) {
            Some(0) if last => {
                self.inbound.sent_in_pieces();
                Incoming::None
            }
            Some(left) if !last && len > 0 => Incoming::Pieces { total, left },
            _ => {
                let piece = if last { "a last piece" } else { "a piece" };
                return Err(failure!(Protocol, "it sent {piece} of {len} bytes, with {left} of its message to come"));
            }
        };
        Ok(())
    }
}
