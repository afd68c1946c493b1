//! Flow control and the order of frames: what this side may send, and whether the peer was allowed to send what it did.

use super::invitations::{INVITATIONS, Invitations};
use super::wire::{ALIGN, Counts, Credit, Frame, HEADER_LEN, Head, Hello, Position};
use crate::error::{Result, error};
use crate::memory::RemoteSlice;

/// Receives beyond the slots, for the frames that need no credit: seven `Credit`s, since each returns a batch, of which
/// there are three in the slots and four in the window; one each of `Answer`, `Shutdown` and `Close`; and the open
/// invitations. `Ready` has been read before any `Credit` is due.
pub const SPARE_RECEIVES: u16 = 7 + 3 + INVITATIONS as u16;

/// Slots and window bytes.
#[derive(Clone, Copy, Debug, Default)]
struct Count {
    slots: u64,
    window: u64,
}

impl Count {
    #[inline(always)]
    fn since(self, earlier: Self) -> Self {
        Self { slots: self.slots - earlier.slots, window: self.window - earlier.window }
    }

    #[inline(always)]
    fn reaches(self, batch: Self) -> bool {
        self.slots >= batch.slots || self.window >= batch.window
    }
}

/// The limit on data frames in one direction, and the least that makes a `Credit` frame due.
fn negotiate(receiver: &Hello, sender: &Hello) -> (u64, Count) {
    let (slack, batches) = if receiver.slack > 0 && sender.slack > 0 { (receiver.slack, 4) } else { (0, 2) };
    let window = receiver.window.map_or(u64::MAX, |window| window.len() as u64 / batches);
    ((receiver.slots + slack).into(), Count { slots: receiver.slots.div_ceil(2).into(), window })
}

fn padded(len: usize) -> u64 {
    (len as u64).next_multiple_of(ALIGN as u64)
}

/// A window as a ring. Window bytes are counted from the start of the connection, and this ring began at `base`.
#[derive(Clone, Copy, Debug, Default)]
struct Ring {
    len: u64,
    base: u64,
}

impl Ring {
    /// The offset of the next piece, and how many bytes are free.
    fn space(self, used: u64, returned: u64) -> (u64, u64) {
        ((used - self.base).checked_rem(self.len).unwrap_or(0), self.len - (used - returned.max(self.base)))
    }
}

/// How far one side has come towards the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The peer has broken a rule, so no later frame counts, and neither does an earlier end of the data.
    Violated,
    /// The client has yet to send `Ready`.
    Silent,
    Open,
    ShutDown,
    Closed,
}

/// How the next piece of a message travels.
#[derive(Clone, Copy, Debug)]
pub enum Route {
    /// In a SEND, with this length.
    Slot(usize),
    Window(RemoteSlice),
}

/// The message that the peer is sending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Incoming {
    #[default]
    None,
    Offered(u64),
    /// The answer to its offer had a target.
    Writing,
    Pieces {
        total: u64,
        left: u64,
    },
}

/// The direction from this side to the peer.
#[derive(Debug, Default)]
struct Outbound {
    max_slots: u64,
    /// The smallest batch that the peer can have.
    batch: Count,
    window: Option<RemoteSlice>,
    ring: Ring,
    /// What this side has used, and what the peer has given back.
    used: Count,
    returned: Count,
    /// `returned`, as a header has it.
    last_counts: Counts,
    /// The length of this side's offer, while it is unanswered.
    offered: Option<u64>,
    answer: Option<RemoteSlice>,
    invitations: Invitations,
    /// How many data frames the peer had when it closed.
    had_at_close: u64,
    /// The flags for the next piece, and whether any have been set yet.
    demand: u8,
    has_asked: bool,
    /// The window of a `Grant` that this side has yet to acknowledge.
    grant: Option<Option<RemoteSlice>>,
}

/// The direction from the peer to this side.
#[derive(Debug, Default)]
struct Inbound {
    max_slots: u64,
    batch: Count,
    ring: Ring,
    /// What the peer has used, what is free again, and how much of that the peer has been told of.
    used: Count,
    freed: Count,
    told: Count,
    /// How many data frames have been read.
    read_slots: u64,
    message: Incoming,
    owes_answer: bool,
    invitations: Invitations,
    /// The flags of the peer's pieces since they were last taken.
    demand: u8,
    /// The window of a `Grant` that the peer has yet to acknowledge.
    grant: Option<Option<RemoteSlice>>,
}

/// The counts and rules of both directions.
#[derive(Debug)]
pub struct FlowControl {
    pub ours: Hello,
    pub peer: Hello,
    /// The peer's phase.
    pub phase: Phase,
    tx: Outbound,
    rx: Inbound,
}

impl FlowControl {
    /// The server knows the `peer`'s hello from the start. A client calls [`set_peer`](Self::set_peer) before it sends.
    pub fn new(ours: Hello, peer: Option<Hello>) -> Self {
        let phase = if peer.is_some() { Phase::Silent } else { Phase::Open };
        let mut flow = Self { ours, peer: Hello::default(), phase, tx: Outbound::default(), rx: Inbound::default() };
        flow.rx.ring.len = ours.window_len() as u64;
        flow.set_peer(peer.unwrap_or_default());
        flow
    }

    pub fn set_peer(&mut self, peer: Hello) {
        (self.tx.max_slots, self.tx.batch) = negotiate(&peer, &self.ours);
        (self.rx.max_slots, self.rx.batch) = negotiate(&self.ours, &peer);
        (self.peer, self.tx.window, self.tx.ring.len) = (peer, peer.window, peer.window_len() as u64);
    }

    /// Whether both sides speak the growth extension.
    pub fn grows(&self) -> bool {
        self.ours.grows && self.peer.grows
    }

    #[inline(always)]
    pub fn has_slot(&self) -> bool {
        self.tx.used.since(self.tx.returned).slots < self.tx.max_slots
    }

    /// The way for up to `most` of the `left` bytes of a message, if the peer has room.
    #[inline]
    pub fn route(&self, left: usize, most: usize) -> Option<Route> {
        if !self.has_slot() {
            return None;
        }
        let (carried, wanted) = (self.peer.slot_size - HEADER_LEN, left.min(most));
        let Some(window) = self.tx.window.filter(|_| left > carried) else {
            return Some(Route::Slot(wanted.min(carried)));
        };
        let (at, free) = self.tx.ring.space(self.tx.used.window, self.tx.returned.window);
        // No more than half, since a reader that has caught up returns no credit for less than that.
        let (at, len) = (at as usize, wanted.min(window.len() / 2).min(window.len() - at as usize));
        window.slice(at..at + len).ok().filter(|_| padded(len) <= free).map(Route::Window)
    }

    /// Encodes `frame` with all the credit that is due. Call [`sent`](Self::sent) once it is posted.
    #[inline(always)]
    pub fn encode(&self, frame: &Frame) -> Head {
        let Count { slots, window } = self.rx.freed;
        frame.encode(Credit { slots: slots as u16, window: window as u32, demand: self.tx.demand })
    }

    /// The immediate that can stand for a `Placed` frame, unless the piece has to carry a demand.
    pub fn immediate(&self, position: Position, len: usize) -> Option<u32> {
        position.immediate(len).filter(|_| self.tx.demand == 0)
    }

    /// Accounts for a frame that has been posted. An immediate has no header, and so returns no credit.
    #[inline(always)]
    pub fn sent(&mut self, frame: &Frame, has_header: bool) {
        let Self { tx, rx, .. } = self;
        if has_header {
            rx.told = rx.freed;
        }
        tx.used.slots += u64::from(frame.uses_slot());
        match *frame {
            Frame::Carried(position, len) | Frame::Placed(position, len) => {
                tx.demand = 0;
                tx.used.window += if let Frame::Placed(..) = frame { padded(len) } else { 0 };
                if position.last {
                    tx.invitations.sent_in_pieces();
                }
            }
            Frame::Written | Frame::Landed(_) => tx.invitations.written(),
            Frame::Invite(message, target) => rx.invitations.open(message, target),
            Frame::Offer(total) => tx.offered = Some(total),
            Frame::Answer(target) => {
                rx.owes_answer = false;
                if let Incoming::Offered(total) = rx.message {
                    rx.message = target.map_or(Incoming::Pieces { total, left: total }, |_| Incoming::Writing);
                }
            }
            Frame::Grant(slots, window) => {
                // Batches rise with the limits, so that the `Credit`s in flight stay as few.
                if slots > rx.max_slots {
                    (rx.max_slots, rx.batch.slots) = (slots, slots.div_ceil(3));
                }
                rx.batch.window = rx.batch.window.max(window.map_or(0, |window| window.len() as u64 / 4));
                rx.grant = Some(window);
            }
            Frame::Switch => {
                if let Some(window) = tx.grant.take().flatten() {
                    (tx.window, tx.ring) = (Some(window), Ring { len: window.len() as u64, base: tx.used.window });
                }
            }
            Frame::Ready | Frame::Credit | Frame::Shutdown | Frame::Close(_) => {}
        }
    }

    /// The answer to this side's last offer; `None` until it has come.
    pub fn answer(&self) -> Option<Option<RemoteSlice>> {
        self.tx.offered.is_none().then_some(self.tx.answer)
    }

    /// The target that the peer has invited this side's next message to, if `len` bytes fit.
    pub fn invitation(&self, len: usize) -> Option<RemoteSlice> {
        self.tx.invitations.target(len as u64)
    }

    /// Whether the peer's message with this number may be invited. That ends when it begins to arrive, and an
    /// unanswered offer is not yet a beginning.
    pub fn may_invite(&self, message: u64) -> bool {
        let has_begun = !matches!(self.rx.message, Incoming::None | Incoming::Offered(_));
        let first = self.rx.invitations.next() + u64::from(has_begun);
        self.phase == Phase::Open && message >= first && self.rx.invitations.allows(message)
    }

    /// How many data frames this side has sent.
    pub fn frames_sent(&self) -> u64 {
        self.tx.used.slots
    }

    /// How many data frames have arrived.
    pub fn frames_received(&self) -> u64 {
        self.rx.used.slots
    }

    /// Whether the peer closed after everything from this side had reached it.
    pub fn peer_closed_with_everything(&self) -> bool {
        self.phase == Phase::Closed && self.tx.had_at_close == self.tx.used.slots
    }

    /// The oldest data frame has been read.
    #[inline(always)]
    pub fn keep_slot(&mut self) {
        self.rx.read_slots += 1;
    }

    /// How many slots have been read and not yet freed.
    #[inline(always)]
    pub fn kept_slots(&self) -> u64 {
        self.rx.read_slots - self.rx.freed.slots
    }

    /// Their receives have been posted again.
    #[inline(always)]
    pub fn free_slots(&mut self) {
        self.rx.freed.slots = self.rx.read_slots;
    }

    /// The oldest `len` bytes of the window have been read. Unless they end a piece, `len` is a multiple of [`ALIGN`].
    pub fn free_window(&mut self, len: usize) {
        self.rx.freed.window += padded(len);
    }

    /// Whether a batch of slots has been read, and the peer has not been told.
    #[inline(always)]
    pub fn owes_slots(&self) -> bool {
        self.rx.read_slots - self.rx.told.slots >= self.rx.batch.slots
    }

    #[inline(always)]
    pub fn owes_credit(&self) -> bool {
        self.rx.freed.since(self.rx.told).reaches(self.rx.batch)
    }

    /// Has the next piece ask for more, with these flags.
    pub fn ask(&mut self, demand: u8) {
        (self.tx.demand, self.tx.has_asked) = (self.tx.demand | demand, true);
    }

    pub fn has_asked(&self) -> bool {
        self.tx.has_asked
    }

    /// The window of a `Grant` that needs its `Switch`.
    #[inline(always)]
    pub fn owes_switch(&self) -> Option<Option<RemoteSlice>> {
        self.tx.grant
    }

    /// What the peer has asked for since the last call.
    #[inline(always)]
    pub fn take_demand(&mut self) -> u8 {
        std::mem::take(&mut self.rx.demand)
    }

    /// The peer's limit on data frames, unless a `Grant` is unacknowledged.
    pub fn settled_slots(&self) -> Option<u64> {
        self.rx.grant.is_none().then_some(self.rx.max_slots)
    }

    /// Whether the peer has switched to the granted window, and all of the former one has been read. If so, the batch
    /// follows the new window from now on.
    pub fn finish_switch(&mut self) -> bool {
        let is_drained = self.rx.grant.is_none() && self.rx.freed.window == self.rx.ring.base;
        if is_drained {
            self.rx.batch.window = self.rx.ring.len / 4;
        }
        is_drained
    }

    /// Checks a SEND from the peer against every rule, and accounts for it. After an error the counts are of no use.
    pub fn receive(&mut self, bytes: &[u8]) -> Result<Frame> {
        let (frame, credit) = Frame::parse(bytes)?;
        self.admit(frame, credit).map(|()| frame)
    }

    /// Does the same for a WRITE with an immediate.
    pub fn receive_immediate(&mut self, immediate: u32) -> Result<Frame> {
        let total = if let Incoming::Pieces { total, .. } = self.rx.message { total } else { 0 };
        let (position, len) = Position::from_immediate(immediate, total);
        if position.immediate(len).is_none() {
            return Err(error!(Protocol, "it began a message without telling its length"));
        }
        let (frame, Count { slots, window }) = (Frame::Placed(position, len), self.tx.returned);
        self.admit(frame, Credit { slots: slots as u16, window: window as u32, demand: 0 }).map(|()| frame)
    }

    /// A shortcut for [`receive`](Self::receive): accepts `bytes` if they are a whole message that breaks no rule and
    /// is shorter than `limit`, and returns whether they have brought credit. Otherwise it changes nothing. The limit
    /// is at most [`message_limit`](Self::message_limit).
    #[inline(always)]
    pub fn receive_whole(&mut self, bytes: &[u8], limit: usize) -> Option<bool> {
        let (len, counts) = Frame::parse_whole(bytes)?;
        if self.phase != Phase::Open || !self.peer_has_slot() || len >= limit {
            return None;
        }
        let has_credit = counts != self.tx.last_counts;
        if has_credit {
            self.add_credit(self.new_credit(Credit::from_counts(counts)).ok()?);
            self.tx.last_counts = counts;
        }
        self.rx.used.slots += 1;
        self.rx.message = Incoming::None;
        self.rx.invitations.sent_in_pieces();
        Some(has_credit)
    }

    /// The peer's messages must be shorter than this.
    #[inline(always)]
    pub fn message_limit(&self) -> usize {
        (self.ours.max_message as usize).saturating_add(1)
    }

    /// Like [`receive_whole`](Self::receive_whole), for a `Credit`. Returns whether it has accepted `bytes`.
    #[inline(always)]
    pub fn receive_credit(&mut self, bytes: &[u8]) -> bool {
        let Some(counts) = Frame::parse_credit(bytes).filter(|_| self.phase == Phase::Open) else { return false };
        let Some(new) = self.new_credit(Credit::from_counts(counts)).ok().filter(|new| new.reaches(self.tx.batch))
        else {
            return false;
        };
        self.add_credit(new);
        self.tx.last_counts = counts;
        true
    }

    #[inline(always)]
    fn peer_has_slot(&self) -> bool {
        self.rx.used.since(self.rx.told).slots < self.rx.max_slots
    }

    /// What `credit` adds to the credit so far. That is an error if it is more than is out.
    #[inline(always)]
    fn new_credit(&self, credit: Credit) -> Result<Count, Count> {
        let (returned, out) = (self.tx.returned, self.tx.used.since(self.tx.returned));
        let new = Count {
            slots: credit.slots.wrapping_sub(returned.slots as u16).into(),
            window: credit.window.wrapping_sub(returned.window as u32).into(),
        };
        if new.slots <= out.slots && new.window <= out.window { Ok(new) } else { Err(new) }
    }

    #[inline(always)]
    fn add_credit(&mut self, new: Count) {
        self.tx.returned.slots += new.slots;
        self.tx.returned.window += new.window;
    }

    fn admit(&mut self, frame: Frame, credit: Credit) -> Result<()> {
        let in_turn = match (self.phase, frame) {
            (Phase::Silent, frame) => frame == Frame::Ready,
            (_, Frame::Ready) | (Phase::Closed | Phase::Violated, _) => false,
            (Phase::ShutDown, frame) => !frame.uses_slot() && frame != Frame::Shutdown,
            (Phase::Open, _) => true,
        };
        if !in_turn {
            return Err(error!(Protocol, "it sent {frame:?} out of turn, in the phase {:?}", self.phase));
        }
        let returned = self.new_credit(credit).map_err(|Count { slots, window }| {
            let out = self.tx.used.since(self.tx.returned);
            error!(
                Protocol,
                "it returned credit for {slots} frames and {window} bytes, when only {} and {} were out",
                out.slots,
                out.window
            )
        })?;
        self.add_credit(returned);
        self.tx.last_counts = credit.counts();
        if credit.demand != 0 && !self.grows() {
            return Err(error!(Protocol, "it set the flags {:#x}, which the hellos do not allow", credit.demand));
        }
        if frame.uses_slot() && !self.peer_has_slot() {
            return Err(error!(Protocol, "it sent more than its credit of {} frames", self.rx.max_slots));
        }
        self.rx.demand |= credit.demand;
        self.rx.used.slots += u64::from(frame.uses_slot());
        let Self { tx, rx, .. } = self;
        let limit = self.ours.max_message;
        match frame {
            Frame::Carried(Position { first: true, total, .. }, _)
            | Frame::Placed(Position { first: true, total, .. }, _)
            | Frame::Offer(total)
            | Frame::Landed(total)
                if total > limit =>
            {
                // A piece that cannot be in the window is named as such, whatever its message is.
                if let Frame::Placed(_, len) = frame {
                    rx.place(len)?;
                }
                return Err(error!(Protocol, "it began a message of {total} bytes, over the limit of {limit}"));
            }
            Frame::Carried(position, len) => rx.piece(position, len)?,
            Frame::Placed(position, len) => rx.place(len).and_then(|()| rx.piece(position, len))?,
            Frame::Offer(_) if rx.owes_answer => {
                return Err(error!(Protocol, "it made an offer before its last one was answered"));
            }
            Frame::Offer(total) => (rx.message, rx.owes_answer) = (Incoming::Offered(total), true),
            Frame::Written if rx.message == Incoming::Writing => rx.written(),
            Frame::Written => return Err(error!(Protocol, "it claims to have written where it was given no place")),
            Frame::Landed(total) if rx.invitations.target(total).is_some() => rx.written(),
            Frame::Landed(total) => {
                return Err(error!(Protocol, "it claims to have written {total} bytes that were not invited"));
            }
            Frame::Invite(message, target) if tx.invitations.allows(message) => tx.invitations.open(message, target),
            Frame::Invite(message, _) => {
                return Err(error!(
                    Protocol,
                    "it invited message {message} out of order, or beyond {INVITATIONS} at once"
                ));
            }
            Frame::Answer(target) => match tx.offered.take() {
                Some(total) if target.is_none_or(|target| target.len() as u64 == total) => tx.answer = target,
                Some(total) => return Err(error!(Protocol, "it answered an offer of {total} bytes with {target:?}")),
                None => return Err(error!(Protocol, "it answered an offer that was not made")),
            },
            Frame::Credit if returned.reaches(tx.batch) => {}
            Frame::Credit => return Err(error!(Protocol, "it sent a credit frame for too little: {returned:?}")),
            Frame::Grant(..) if !tx.has_asked || tx.grant.is_some() => {
                return Err(error!(Protocol, "it sent a grant unasked, or before its last one was acknowledged"));
            }
            Frame::Grant(slots, window) => {
                let is_window_allowed = |new: RemoteSlice| self.peer.window.is_some_and(|old| new.len() >= old.len());
                if slots < tx.max_slots || !window.is_none_or(is_window_allowed) {
                    return Err(error!(Protocol, "it granted too little: {slots} frames and the window {window:?}"));
                }
                (tx.max_slots, tx.grant) = (slots, Some(window));
            }
            Frame::Switch => match rx.grant.take() {
                Some(Some(window)) => rx.ring = Ring { len: window.len() as u64, base: rx.used.window },
                Some(None) => {}
                None => return Err(error!(Protocol, "it acknowledged a grant that was not made")),
            },
            Frame::Ready => self.phase = Phase::Open,
            Frame::Shutdown => self.phase = Phase::ShutDown,
            Frame::Close(had) if had <= tx.used.slots => (self.phase, tx.had_at_close) = (Phase::Closed, had),
            Frame::Close(had) => {
                return Err(error!(Protocol, "it claims to have {had} frames, of {} sent", tx.used.slots));
            }
        }
        Ok(())
    }
}

impl Inbound {
    fn written(&mut self) {
        self.message = Incoming::None;
        self.invitations.written();
    }

    fn place(&mut self, len: usize) -> Result<()> {
        let (size, (at, free)) = (self.ring.len, self.ring.space(self.used.window, self.told.window));
        if len == 0 || padded(len) > free.min(size - at) {
            return Err(error!(Protocol, "it placed {len} bytes at {at} in a window of {size}, with {free} free"));
        }
        self.used.window += padded(len);
        Ok(())
    }

    /// A first piece abandons whatever message was under way.
    fn piece(&mut self, Position { first, last, total }: Position, len: usize) -> Result<()> {
        let left = match self.message {
            _ if first => total,
            Incoming::Pieces { total: begun, left } if begun == total => left,
            _ => return Err(error!(Protocol, "it went on with a message of {total} bytes that it had not begun")),
        };
        self.message = match left.checked_sub(len as u64) {
            Some(0) if last => {
                self.invitations.sent_in_pieces();
                Incoming::None
            }
            Some(left) if !last && len > 0 => Incoming::Pieces { total, left },
            _ => {
                let piece = if last { "a last piece" } else { "a piece" };
                return Err(error!(Protocol, "it sent {piece} of {len} bytes, with {left} of its message to come"));
            }
        };
        Ok(())
    }
}
