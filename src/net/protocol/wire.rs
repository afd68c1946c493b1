//! The protocol's bytes, as `docs/protocol.md` specifies them. All numbers are big-endian.

use std::ops::{Deref, RangeInclusive};

use crate::error::{Error, Result, error};
use crate::memory::RemoteSlice;

const MAGIC: [u8; 4] = *b"RDMV";
const VERSION: u8 = 1;
/// The most common kind of frame.
const CARRIED: u8 = 1;
const CREDIT: u8 = 7;
/// The flags of a piece.
const FIRST: u8 = 1;
const LAST: u8 = 2;
const WHOLE: u8 = FIRST | LAST;
/// With the growth extension, the flags by which a piece asks for more slots or a larger window.
pub const MORE_SLOTS: u8 = 4;
pub const MORE_WINDOW: u8 = 8;
const ALL_FLAGS: u8 = WHOLE | MORE_SLOTS | MORE_WINDOW;

/// A hello without its extensions.
pub const HELLO_LEN: usize = 48;
const SLACK_TAG: [u8; 2] = *b"SL";
/// Followed by the highest version of the extension that the side speaks, and a reserved byte.
const GROWTH_TAG: [u8; 2] = *b"GR";
const GROWTH_VERSION: u8 = 1;
/// The bytes that a probing READ fetches.
pub const PROBE_LEN: usize = 8;
pub const HEADER_LEN: usize = 16;
/// The longest frame that has no part of a message in it.
pub const CONTROL_LEN: usize = HEADER_LEN + RemoteSlice::ENCODED_LEN;
/// Pieces start at multiples of this in a window.
pub const ALIGN: usize = 64;
pub const SLOTS: RangeInclusive<u16> = 2..=4096;
/// The most data frames that a `Grant` may allow.
pub const MAX_GRANT: u64 = 8192;
pub const SLOT_SIZES: RangeInclusive<usize> = 64..=1 << 20;
pub const WINDOWS: RangeInclusive<usize> = 4096..=1 << 30;

/// What a side can receive. Each side sends one as the private data of the handshake.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// How many data frames may be in flight or unread.
    pub slots: u16,
    /// How many more are allowed if the peer's hello has slack too; 0 without that extension.
    pub slack: u16,
    /// Whether the side speaks the growth extension, which needs slack.
    pub grows: bool,
    /// The longest frame.
    pub slot_size: usize,
    pub max_message: u64,
    /// Where to WRITE pieces that fit no slot.
    pub window: Option<RemoteSlice>,
    /// What to READ in order to learn that everything before has arrived. Every hello has it.
    pub probe: Option<RemoteSlice>,
}

/// Why a listener turns a peer away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Hello = 1,
    Resources = 2,
}

/// Takes `N` bytes off the front. The caller has checked the length.
fn take<const N: usize>(bytes: &mut &[u8]) -> [u8; N] {
    let (head, rest) = bytes.split_first_chunk().map_or(([0; N], *bytes), |(head, rest)| (*head, rest));
    *bytes = rest;
    head
}

/// What follows the magic number and the version.
fn after_version(bytes: &[u8]) -> Result<&[u8]> {
    match bytes.strip_prefix(&MAGIC) {
        Some([VERSION, rest @ ..]) => Ok(rest),
        Some([version, ..]) => {
            Err(error!(Protocol, "it speaks version {version} of the protocol, and this side version {VERSION}"))
        }
        _ => Err(error!(
            Protocol,
            "it is not a Connection or Listener of rdma-verbs, as its private data starts with {:02x?} (to talk to a \
             plain verbs program, use CmId)",
            &bytes[..bytes.len().min(MAGIC.len())]
        )),
    }
}

fn is_valid_window(len: usize) -> bool {
    WINDOWS.contains(&len) && len.is_multiple_of(2 * ALIGN)
}

impl Hello {
    pub fn window_len(&self) -> usize {
        self.window.map_or(0, |window| window.len())
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let key_and_address = |slice: Option<RemoteSlice>| {
            let (rkey, addr) = slice.map_or((0, 0), |slice| (slice.rkey(), slice.addr()));
            [&rkey.to_be_bytes()[..], &addr.to_be_bytes()].concat()
        };
        let extensions = [SLACK_TAG, self.slack.to_be_bytes(), GROWTH_TAG, [GROWTH_VERSION, 0]];
        let extended = if self.slack == 0 { 0 } else { 2 + 2 * usize::from(self.grows) };
        let fields: [&[u8]; 9] = [
            &MAGIC,
            &[VERSION, 0],
            &self.slots.to_be_bytes(),
            &(self.slot_size as u32).to_be_bytes(),
            &self.max_message.to_be_bytes(),
            &(self.window_len() as u32).to_be_bytes(),
            &key_and_address(self.window),
            &key_and_address(self.probe),
            extensions[..extended].as_flattened(),
        ];
        fields.concat()
    }

    /// Anything else that follows the hello, such as RoCE's padding, is ignored.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let rest = &mut after_version(bytes)?;
        if bytes.len() < HELLO_LEN {
            return Err(error!(Protocol, "its hello has {} bytes, and needs {HELLO_LEN}", bytes.len()));
        }
        let ([reserved], slots) = (take(rest), u16::from_be_bytes(take(rest)));
        let (slot_size, max_message) = (u32::from_be_bytes(take(rest)) as usize, u64::from_be_bytes(take(rest)));
        let (len, rkey) = (u32::from_be_bytes(take(rest)) as usize, u32::from_be_bytes(take(rest)));
        let addr = u64::from_be_bytes(take(rest));
        let (probe_key, probe_addr) = (u32::from_be_bytes(take(rest)), u64::from_be_bytes(take(rest)));
        if reserved != 0 {
            return Err(error!(Protocol, "its hello has {reserved} in the reserved byte"));
        }
        if !SLOTS.contains(&slots) || !SLOT_SIZES.contains(&slot_size) {
            return Err(error!(
                Protocol,
                "it announces {slots} slots of {slot_size} bytes, where {SLOTS:?} of {SLOT_SIZES:?} are allowed"
            ));
        }
        let slack = if take(rest) == SLACK_TAG { u16::from_be_bytes(take(rest)) } else { 0 };
        if slack >= slots {
            return Err(error!(Protocol, "it announces a slack of {slack}, which is not below its {slots} slots"));
        }
        let grows = slack > 0 && take(rest) == GROWTH_TAG && take(rest) >= [GROWTH_VERSION];
        let window = RemoteSlice::new(addr, len, rkey).ok();
        if len > 0 && !(is_valid_window(len) && window.is_some()) {
            return Err(error!(Protocol, "it announces an impossible window of {len} bytes at {addr:#x}"));
        }
        let probe = RemoteSlice::new(probe_addr, PROBE_LEN, probe_key)
            .map_err(|_| error!(Protocol, "it announces an impossible probe target at {probe_addr:#x}"))?;
        Ok(Self { slots, slack, grows, slot_size, max_message, window: window.filter(|_| len > 0), probe: Some(probe) })
    }
}

impl Refusal {
    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, self as u8]].concat()
    }

    /// What the private data of a rejection says, if it is a listener's.
    pub fn explain(bytes: &[u8]) -> Option<Error> {
        bytes.starts_with(&MAGIC).then(|| match after_version(bytes) {
            Ok([2, ..]) => error!(Rejected, "it has run out of memory or descriptors; try again later"),
            Ok(_) => error!(Protocol, "it does not accept this side's hello"),
            Err(error) => error,
        })
    }
}

/// Where a piece lies in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub first: bool,
    pub last: bool,
    /// The length of the whole message.
    pub total: u64,
}

impl Position {
    /// The position of a piece that is a whole message.
    #[inline]
    pub fn whole(len: usize) -> Self {
        Self { first: true, last: true, total: len as u64 }
    }

    /// The immediate that stands for a `Placed` frame. The first of several pieces has none, as it must tell the total.
    #[inline]
    pub fn immediate(self, len: usize) -> Option<u32> {
        (self.last || !self.first).then_some(u32::from(self.first) << 30 | u32::from(self.last) << 31 | len as u32)
    }

    /// The piece and its length, if a message of `total` bytes is under way.
    #[inline]
    pub fn from_immediate(immediate: u32, total: u64) -> (Self, usize) {
        let (first, last, len) = (immediate & 1 << 30 != 0, immediate & 1 << 31 != 0, immediate % (1 << 30));
        (Self { first, last, total: if first { len.into() } else { total } }, len as usize)
    }
}

/// What one SEND means. The first five are data frames, which use up a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// A piece of this length follows the header.
    Carried(Position, usize),
    /// A piece of this length has been written to the window.
    Placed(Position, usize),
    /// Asks where a message of this length should be written.
    Offer(u64),
    /// The offered message has been written to the target in the answer.
    Written,
    /// A whole message of this length has been written to the target of its invitation.
    Landed(u64),
    /// The message with this number can be written to this target, with no offer.
    Invite(u64, RemoteSlice),
    /// The target for the offered message; `None` asks for pieces.
    Answer(Option<RemoteSlice>),
    Ready,
    Credit,
    Shutdown,
    /// Has the number of data frames that have arrived.
    Close(u64),
    /// A new limit on data frames, and perhaps a window to replace the present one.
    Grant(u64, Option<RemoteSlice>),
    /// Acknowledges a `Grant`. Later pieces go to its window.
    Switch,
}

/// The flow control in a header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    /// What the frame's sender has freed since the start, modulo the sizes of the fields.
    pub slots: u16,
    pub window: u32,
    /// [`MORE_SLOTS`] and [`MORE_WINDOW`]. Only a piece can carry them.
    pub demand: u8,
}

/// The six bytes of a header that hold a [`Credit`]'s counts. Most headers repeat the last, which one comparison shows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts(u64);

impl Credit {
    #[inline(always)]
    pub fn from_counts(Counts(word): Counts) -> Self {
        Self { slots: (word as u16).swap_bytes(), window: ((word >> 16) as u32).swap_bytes(), demand: 0 }
    }

    pub fn counts(self) -> Counts {
        Counts(u64::from(self.slots.swap_bytes()) | u64::from(self.window.swap_bytes()) << 16)
    }
}

/// An encoded frame, without the piece that it may carry.
pub struct Head([u8; CONTROL_LEN], usize);

impl Deref for Head {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

impl Frame {
    #[inline(always)]
    pub fn uses_slot(&self) -> bool {
        matches!(self, Self::Carried(..) | Self::Placed(..) | Self::Offer(_) | Self::Written | Self::Landed(_))
    }

    #[inline(always)]
    pub fn encode(&self, credit: Credit) -> Head {
        let flags = |at: Position| (u8::from(at.first) * FIRST) | (u8::from(at.last) * LAST) | credit.demand;
        let (kind, flags, number, target) = match *self {
            Self::Carried(position, _) => (CARRIED, flags(position), position.total, None),
            Self::Placed(position, _) => (2, flags(position), position.total, None),
            Self::Offer(total) => (3, 0, total, None),
            Self::Written => (4, 0, 0, None),
            Self::Answer(target) => (5, 0, 0, target),
            Self::Ready => (6, 0, 0, None),
            Self::Credit => (CREDIT, 0, 0, None),
            Self::Shutdown => (8, 0, 0, None),
            Self::Close(arrived) => (9, 0, arrived, None),
            Self::Invite(message, target) => (10, 0, message, Some(target)),
            Self::Landed(total) => (11, 0, total, None),
            Self::Grant(slots, window) => (12, 0, slots, window),
            Self::Switch => (13, 0, 0, None),
        };
        let (mut bytes, mut len) = ([0; CONTROL_LEN], HEADER_LEN);
        bytes[..2].copy_from_slice(&[kind, flags]);
        bytes[2..4].copy_from_slice(&credit.slots.to_be_bytes());
        bytes[4..8].copy_from_slice(&credit.window.to_be_bytes());
        bytes[8..HEADER_LEN].copy_from_slice(&number.to_be_bytes());
        if let Self::Placed(_, piece) = *self {
            len += 4;
            bytes[HEADER_LEN..len].copy_from_slice(&(piece as u32).to_be_bytes());
        } else if let Some(target) = target {
            len = CONTROL_LEN;
            bytes[HEADER_LEN..].copy_from_slice(&target.to_bytes());
        }
        Head(bytes, len)
    }

    /// Like [`parse`](Self::parse), but only for the most common frame, which carries a whole message. Returns the
    /// message's length.
    #[inline(always)]
    pub fn parse_whole(bytes: &[u8]) -> Option<(usize, Counts)> {
        let len = bytes.len().checked_sub(HEADER_LEN)?;
        parse_header(bytes, [CARRIED, WHOLE], len as u64).map(|counts| (len, counts))
    }

    /// Likewise for a `Credit`.
    #[inline(always)]
    pub fn parse_credit(bytes: &[u8]) -> Option<Counts> {
        parse_header(bytes, [CREDIT, 0], 0).filter(|_| bytes.len() == HEADER_LEN)
    }

    pub fn parse(mut bytes: &[u8]) -> Result<(Self, Credit)> {
        if bytes.len() < HEADER_LEN {
            return Err(error!(Protocol, "a frame of {} bytes is shorter than a header", bytes.len()));
        }
        let body = &mut bytes;
        let [kind, flags] = take(body);
        let (slots, window) = (u16::from_be_bytes(take(body)), u32::from_be_bytes(take(body)));
        let number = u64::from_be_bytes(take(body));
        let position = Position { first: flags & FIRST != 0, last: flags & LAST != 0, total: number };
        let target =
            |body| RemoteSlice::from_bytes(body).map_err(|cause| error!(Protocol, "it names no memory: {cause}"));
        let frame = match (kind, flags, number, body.len()) {
            (CARRIED, ..=ALL_FLAGS, _, len) => Self::Carried(position, len),
            (2, ..=ALL_FLAGS, _, 4) => Self::Placed(position, u32::from_be_bytes(take(body)) as usize),
            (3, 0, _, 0) => Self::Offer(number),
            (4, 0, 0, 0) => Self::Written,
            (5, 0, 0, 0) => Self::Answer(None),
            (5, 0, 0, RemoteSlice::ENCODED_LEN) => Self::Answer(Some(target(body)?)),
            (6, 0, 0, 0) => Self::Ready,
            (CREDIT, 0, 0, 0) => Self::Credit,
            (8, 0, 0, 0) => Self::Shutdown,
            (9, 0, _, 0) => Self::Close(number),
            (10, 0, _, RemoteSlice::ENCODED_LEN) => Self::Invite(number, target(body)?),
            (11, 0, _, 0) => Self::Landed(number),
            (12, 0, ..=MAX_GRANT, 0) => Self::Grant(number, None),
            (12, 0, ..=MAX_GRANT, RemoteSlice::ENCODED_LEN) => match target(body)? {
                window if is_valid_window(window.len()) => Self::Grant(number, Some(window)),
                window => return Err(error!(Protocol, "it granted an impossible window of {} bytes", window.len())),
            },
            (13, 0, 0, 0) => Self::Switch,
            (.., len) => {
                return Err(error!(
                    Protocol,
                    "there is no frame of kind {kind} with flags {flags:#x}, number {number} and a body of {len} bytes"
                ));
            }
        };
        Ok((frame, Credit { slots, window, demand: flags & !WHOLE }))
    }
}

/// The counts in a header that has this kind, these flags and this number.
#[inline(always)]
fn parse_header(bytes: &[u8], kind_and_flags: [u8; 2], number: u64) -> Option<Counts> {
    let header = &mut bytes.get(..HEADER_LEN)?;
    let word = u64::from_le_bytes(take(header));
    let is_it = word as u16 == u16::from_le_bytes(kind_and_flags) && u64::from_be_bytes(take(header)) == number;
    is_it.then_some(Counts(word >> 16))
}
