//! The protocol's bytes, as `docs/protocol.md` specifies them. All numbers are big-endian.

use super::failure;
use crate::error::{Error, Result};
use crate::memory::RemoteSlice;

const MAGIC: [u8; 4] = *b"RDMV";
const VERSION: u8 = 1;
/// The commonest kind of frame, and the flags of a piece.
const CARRIED: u8 = 1;
const FIRST: u8 = 1;
const LAST: u8 = 2;
const WHOLE: u8 = FIRST | LAST;

/// A hello without its extension.
pub const HELLO_LEN: usize = 48;
/// Begins the extension.
const SLACK_TAG: [u8; 2] = *b"SL";
/// The bytes that a confirming READ fetches.
pub const BEACON_LEN: usize = 8;
pub const HEADER_LEN: usize = 16;
/// The longest frame that has no part of a message in it.
pub const CONTROL_LEN: usize = HEADER_LEN + RemoteSlice::ENCODED_LEN;
/// Pieces start at multiples of this in a window.
pub const ALIGN: usize = 64;
pub const SLOTS: std::ops::RangeInclusive<u16> = 2..=4096;
pub const SLOT_SIZES: std::ops::RangeInclusive<usize> = 64..=1 << 20;
pub const WINDOWS: std::ops::RangeInclusive<usize> = 4096..=1 << 30;

/// What each side says of itself in the handshake's private data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hello {
    /// How many data frames may be on their way to it, or unread.
    pub slots: u16,
    /// How many more it takes from a peer whose hello has slack too; 0 without the extension.
    pub slack: u16,
    /// The longest frame that it takes.
    pub slot_size: usize,
    pub max_message: u64,
    /// Where to WRITE pieces that fit no slot.
    pub window: Option<RemoteSlice>,
    /// What to READ in order to learn that everything before has arrived. Every hello has it.
    pub beacon: Option<RemoteSlice>,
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
            Err(failure!(Protocol, "it speaks version {version} of the protocol, and this side version {VERSION}"))
        }
        _ => Err(failure!(
            Protocol,
            "it is not a Connection or Listener of rdma-verbs, as its private data starts with {:02x?} (to talk to a \
             plain verbs program, use CmId)",
            &bytes[..bytes.len().min(MAGIC.len())]
        )),
    }
}

impl Hello {
    pub fn window_len(&self) -> usize {
        self.window.map_or(0, |window| window.len())
    }

    pub fn to_bytes(self) -> Vec<u8> {
        let place = |slice: Option<RemoteSlice>| {
            let (rkey, addr) = slice.map_or((0, 0), |slice| (slice.rkey(), slice.addr()));
            [&rkey.to_be_bytes()[..], &addr.to_be_bytes()].concat()
        };
        let extension = [SLACK_TAG, self.slack.to_be_bytes()];
        let fields: [&[u8]; 9] = [
            &MAGIC,
            &[VERSION, 0],
            &self.slots.to_be_bytes(),
            &(self.slot_size as u32).to_be_bytes(),
            &self.max_message.to_be_bytes(),
            &(self.window_len() as u32).to_be_bytes(),
            &place(self.window),
            &place(self.beacon),
            if self.slack > 0 { extension.as_flattened() } else { &[] },
        ];
        fields.concat()
    }

    /// Anything else that follows the hello, such as RoCE's padding, is ignored.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let rest = &mut after_version(bytes)?;
        if bytes.len() < HELLO_LEN {
            return Err(failure!(Protocol, "its hello has {} bytes, and needs {HELLO_LEN}", bytes.len()));
        }
        let ([reserved], slots) = (take(rest), u16::from_be_bytes(take(rest)));
        let (slot_size, max_message) = (u32::from_be_bytes(take(rest)) as usize, u64::from_be_bytes(take(rest)));
        let (len, rkey) = (u32::from_be_bytes(take(rest)) as usize, u32::from_be_bytes(take(rest)));
        let addr = u64::from_be_bytes(take(rest));
        let (beacon_key, beacon_addr) = (u32::from_be_bytes(take(rest)), u64::from_be_bytes(take(rest)));
        if reserved != 0 {
            return Err(failure!(Protocol, "its hello has {reserved} in the reserved byte"));
        }
        if !SLOTS.contains(&slots) || !SLOT_SIZES.contains(&slot_size) {
            return Err(failure!(
                Protocol,
                "it announces {slots} slots of {slot_size} bytes, where {SLOTS:?} of {SLOT_SIZES:?} are allowed"
            ));
        }
        let slack = if take(rest) == SLACK_TAG { u16::from_be_bytes(take(rest)) } else { 0 };
        if slack >= slots {
            return Err(failure!(Protocol, "it announces a slack of {slack}, which is not below its {slots} slots"));
        }
        let window = RemoteSlice::new(addr, len, rkey).ok();
        if len > 0 && !(WINDOWS.contains(&len) && len % (2 * ALIGN) == 0 && window.is_some()) {
            return Err(failure!(Protocol, "it announces an impossible window of {len} bytes at {addr:#x}"));
        }
        let beacon = RemoteSlice::new(beacon_addr, BEACON_LEN, beacon_key)
            .map_err(|_| failure!(Protocol, "it announces an impossible beacon at {beacon_addr:#x}"))?;
        Ok(Self { slots, slack, slot_size, max_message, window: window.filter(|_| len > 0), beacon: Some(beacon) })
    }
}

impl Refusal {
    pub fn to_bytes(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, self as u8]].concat()
    }

    /// What the private data of a rejection says, if it is a listener's.
    pub fn explain(bytes: &[u8]) -> Option<Error> {
        bytes.starts_with(&MAGIC).then(|| match after_version(bytes) {
            Ok([2, ..]) => failure!(Rejected, "it has run out of memory or descriptors; try again later"),
            Ok(_) => failure!(Protocol, "it does not accept this side's hello"),
            Err(error) => error,
        })
    }
}

/// Where a piece lies in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub first: bool,
    pub last: bool,
    /// The length of the whole message.
    pub total: u64,
}

impl Part {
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
    Carried(Part, usize),
    /// A piece of this length is in the window.
    Placed(Part, usize),
    /// A message of this length could go straight to where the program wants it.
    Offer(u64),
    /// It has.
    Written,
    /// A whole message of this length has been written to the place of its invitation.
    Landed(u64),
    /// The message with this number can be written here, with no offer.
    Invite(u64, RemoteSlice),
    /// Where an offered message should go; with `None`, in pieces.
    Answer(Option<RemoteSlice>),
    Ready,
    Credit,
    Shutdown,
    /// With the number of data frames that have arrived.
    Close(u64),
}

/// What a side has given back since the start, modulo the fields' sizes. Every frame carries it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    pub slots: u16,
    pub window: u32,
}

impl Frame {
    pub fn uses_slot(&self) -> bool {
        matches!(self, Self::Carried(..) | Self::Placed(..) | Self::Offer(_) | Self::Written | Self::Landed(_))
    }

    /// Its length, without a carried piece.
    #[inline]
    pub fn head_len(&self) -> usize {
        match self {
            Self::Placed(..) => HEADER_LEN + 4,
            Self::Answer(Some(_)) | Self::Invite(..) => CONTROL_LEN,
            _ => HEADER_LEN,
        }
    }

    /// Writes [`head_len`](Self::head_len) bytes.
    #[inline(always)]
    pub fn write(&self, credit: Credit, into: &mut [u8]) {
        let flags = |part: Part| (u8::from(part.first) * FIRST) | (u8::from(part.last) * LAST);
        let (kind, flags, number) = match *self {
            Self::Carried(part, _) => (CARRIED, flags(part), part.total),
            Self::Placed(part, len) => {
                into[HEADER_LEN..HEADER_LEN + 4].copy_from_slice(&(len as u32).to_be_bytes());
                (2, flags(part), part.total)
            }
            Self::Offer(total) => (3, 0, total),
            Self::Written => (4, 0, 0),
            Self::Answer(target) => {
                if let Some(target) = target {
                    into[HEADER_LEN..CONTROL_LEN].copy_from_slice(&target.to_bytes());
                }
                (5, 0, 0)
            }
            Self::Ready => (6, 0, 0),
            Self::Credit => (7, 0, 0),
            Self::Shutdown => (8, 0, 0),
            Self::Close(arrived) => (9, 0, arrived),
            Self::Invite(message, place) => {
                into[HEADER_LEN..CONTROL_LEN].copy_from_slice(&place.to_bytes());
                (10, 0, message)
            }
            Self::Landed(total) => (11, 0, total),
        };
        into[..2].copy_from_slice(&[kind, flags]);
        into[2..4].copy_from_slice(&credit.slots.to_be_bytes());
        into[4..8].copy_from_slice(&credit.window.to_be_bytes());
        into[8..HEADER_LEN].copy_from_slice(&number.to_be_bytes());
    }

    /// As [`parse`](Self::parse), but only for the commonest frame, which carries a whole message.
    #[inline(always)]
    pub fn parse_whole(bytes: &[u8]) -> Option<(Self, Credit)> {
        let (&[CARRIED, WHOLE, a, b, c, d, e, f, number @ ..], body) = bytes.split_first_chunk::<HEADER_LEN>()? else {
            return None;
        };
        let credit = Credit { slots: u16::from_be_bytes([a, b]), window: u32::from_be_bytes([c, d, e, f]) };
        Some((Self::Carried(Part { first: true, last: true, total: u64::from_be_bytes(number) }, body.len()), credit))
    }

    pub fn parse(mut bytes: &[u8]) -> Result<(Self, Credit)> {
        if bytes.len() < HEADER_LEN {
            return Err(failure!(Protocol, "a frame of {} bytes is shorter than a header", bytes.len()));
        }
        let body = &mut bytes;
        let [kind, flags] = take(body);
        let credit = Credit { slots: u16::from_be_bytes(take(body)), window: u32::from_be_bytes(take(body)) };
        let number = u64::from_be_bytes(take(body));
        let part = Part { first: flags & FIRST != 0, last: flags & LAST != 0, total: number };
        let place =
            |body| RemoteSlice::from_bytes(body).map_err(|error| failure!(Protocol, "it names no memory: {error}"));
        let frame = match (kind, flags, number, body.len()) {
            (CARRIED, ..=WHOLE, _, len) => Self::Carried(part, len),
            (2, ..=WHOLE, _, 4) => Self::Placed(part, u32::from_be_bytes(take(body)) as usize),
            (3, 0, _, 0) => Self::Offer(number),
            (4, 0, 0, 0) => Self::Written,
            (5, 0, 0, 0) => Self::Answer(None),
            (5, 0, 0, RemoteSlice::ENCODED_LEN) => Self::Answer(Some(place(body)?)),
            (6, 0, 0, 0) => Self::Ready,
            (7, 0, 0, 0) => Self::Credit,
            (8, 0, 0, 0) => Self::Shutdown,
            (9, 0, _, 0) => Self::Close(number),
            (10, 0, _, RemoteSlice::ENCODED_LEN) => Self::Invite(number, place(body)?),
            (11, 0, _, 0) => Self::Landed(number),
            (.., len) => {
                return Err(failure!(
                    Protocol,
                    "there is no frame of kind {kind} with flags {flags:#x}, number {number} and a body of {len} bytes"
                ));
            }
        };
        Ok((frame, credit))
    }
}
