//! Feeds a hello and then frames to the protocol's parser and state, between this side's own moves. It needs no device.
//!
//! Nothing may panic or overflow, what parses must encode to the same bytes, and whatever the state accepts must be
//! safe for the engine to act on: within the slots, the window, the invited targets and the limit on a message.

#![no_main]
#![allow(dead_code, reason = "the crate's private modules are compiled in whole")]

#[path = "../../src/net/protocol/flow.rs"]
mod flow;
#[path = "../../src/net/protocol/invitations.rs"]
mod invitations;
#[path = "../../src/net/protocol/wire.rs"]
mod wire;

use std::collections::{HashMap, VecDeque};

use flow::{FlowControl, Route};
use libfuzzer_sys::arbitrary::{self, Unstructured};
use rdma_verbs::{ErrorKind, RemoteSlice, Result};
use wire::{ALIGN, Frame, HEADER_LEN, HELLO_LEN, Hello, MORE_WINDOW, Position, Refusal};

/// What those files import from the rest of the crate.
mod error {
    pub use rdma_verbs::{Error, Result};

    macro_rules! error {
        ($kind:ident, $($text:tt)+) => { rdma_verbs::Error::new(rdma_verbs::ErrorKind::$kind, format!($($text)+)) };
    }
    pub(crate) use error;
}
mod memory {
    pub use rdma_verbs::RemoteSlice;
}

const SLOTS: u16 = 6;
const SLACK: u16 = 3;
const SLOT_SIZE: usize = 64;
const WINDOW: usize = 4096;
const MAX_MESSAGE: u64 = 10_000;

/// This side's reader, with books of its own.
#[derive(Default)]
struct Reader {
    unread: VecDeque<Frame>,
    /// Window bytes in `unread`.
    placed: usize,
    /// Where in the window they begin.
    offset: usize,
    /// What the message under way has room for.
    room: Option<u64>,
    /// How many messages it has read, and the length of the target for each that it has invited.
    messages: u64,
    invited: HashMap<u64, usize>,
}

impl Reader {
    fn invite(&mut self, flow: &mut FlowControl, ahead: u8, len: usize) {
        let message = self.messages + u64::from(ahead);
        if flow.may_invite(message) {
            assert!(self.invited.insert(message, len).is_none(), "a message is invited twice");
            flow.sent(&Frame::Invite(message, RemoteSlice::new(0, len, 1).unwrap()), true);
        }
    }

    fn take(&mut self, frame: Frame) {
        self.unread.push_back(frame);
        if let Frame::Placed(_, len) = frame {
            self.placed += len.next_multiple_of(ALIGN);
        }
        assert!(self.unread.len() <= (SLOTS + SLACK).into() && self.placed <= WINDOW);
    }

    /// As a stream does that stops within a piece.
    fn read_start(&mut self, flow: &mut FlowControl, most: usize) {
        if let Some(Frame::Placed(Position { first: true, last: true, total }, len)) = self.unread.front_mut() {
            let freed = most.min(*len - 1) / ALIGN * ALIGN;
            flow.free_window(freed);
            self.offset += freed;
            (*total, *len, self.placed) = (*total - freed as u64, *len - freed, self.placed - freed);
        }
    }

    fn read(&mut self, flow: &mut FlowControl, grant: bool) {
        let Some(frame) = self.unread.pop_front() else { return };
        match frame {
            Frame::Carried(position, len) | Frame::Placed(position, len) => {
                let room = if position.first { position.total } else { self.room.expect("a piece of no message") };
                let left = room.checked_sub(len as u64).expect("a piece overruns its message");
                assert!(position.total <= MAX_MESSAGE && (left == 0 || !position.last));
                self.room = (!position.last).then_some(left);
                self.messages += u64::from(position.last);
            }
            Frame::Offer(total) => {
                assert!(total <= MAX_MESSAGE);
                self.room = (!grant).then_some(total);
                flow.sent(&Frame::Answer(grant.then(|| RemoteSlice::new(0, total as usize, 1).unwrap())), true);
            }
            Frame::Landed(total) => {
                assert!(total <= MAX_MESSAGE && total <= self.invited[&self.messages] as u64);
                (self.room, self.messages) = (None, self.messages + 1);
            }
            _ => (self.room, self.messages) = (None, self.messages + 1),
        }
        if let Frame::Placed(_, len) = frame {
            assert!(self.offset + len <= WINDOW);
            self.offset = (self.offset + len.next_multiple_of(ALIGN)) % WINDOW;
            flow.free_window(len);
            self.placed -= len.next_multiple_of(ALIGN);
        }
        flow.keep_slot();
        flow.free_slots();
        if flow.owes_credit() {
            flow.sent(&Frame::Credit, true);
        }
    }
}

/// `window` is the last that the peer has named.
fn send_piece(flow: &mut FlowControl, window: Option<RemoteSlice>, left: usize) {
    let position = Position { first: true, last: false, total: left as u64 };
    let frame = match flow.route(left, usize::MAX) {
        None => return,
        Some(Route::Slot(len)) => {
            assert!(HEADER_LEN + len <= flow.peer.slot_size && len <= left);
            Frame::Carried(position, len)
        }
        Some(Route::Window(to)) => {
            let window = window.unwrap();
            assert!((1..=left).contains(&to.len()) && (to.addr() - window.addr()) as usize + to.len() <= window.len());
            Frame::Placed(position, to.len())
        }
    };
    flow.sent(&frame, true);
}

fn land(flow: &mut FlowControl, len: usize) {
    if let Some(to) = flow.invitation(len).filter(|_| flow.has_slot()) {
        assert_eq!(to.len(), len);
        flow.sent(&Frame::Landed(len as u64), true);
    }
}

fn receive(flow: &mut FlowControl, bytes: &[u8]) -> Result<Frame> {
    let (frame, credit) = Frame::parse(bytes)?;
    assert!(bytes.starts_with(&frame.encode(credit)));
    if flow.receive_whole(bytes, flow.message_limit()).is_some() {
        assert!(matches!(frame, Frame::Carried(position, len) if position == Position::whole(len)));
    } else if flow.receive_credit(bytes) {
        assert_eq!(frame, Frame::Credit);
    } else {
        assert_eq!(flow.receive(bytes)?, frame);
    }
    Ok(frame)
}

fn run(input: &mut Unstructured<'_>) -> arbitrary::Result<()> {
    let len = input.int_in_range(0..=HELLO_LEN + 8)?;
    let hello = input.bytes(len)?;
    Refusal::explain(hello);
    let window = RemoteSlice::new(0, WINDOW, 1).ok().filter(|_| len % 2 == 0);
    let ours = Hello {
        slots: SLOTS,
        slack: SLACK,
        grows: true,
        slot_size: SLOT_SIZE,
        max_message: MAX_MESSAGE,
        window,
        probe: None,
    };
    let peer = Hello::parse(hello).map_or(ours, |peer| {
        assert_eq!(Hello::parse(&peer.to_bytes()).unwrap(), peer);
        peer
    });
    let (mut flow, mut reader, mut peer_window) = (FlowControl::new(ours, Some(peer)), Reader::default(), peer.window);
    while !input.is_empty() {
        match input.arbitrary::<u8>()? {
            len @ ..80 => {
                let received = match usize::from(len) {
                    len @ ..=SLOT_SIZE => receive(&mut flow, input.bytes(len)?),
                    _ => flow.receive_immediate(input.arbitrary()?),
                };
                match received {
                    Ok(frame) if frame.uses_slot() => reader.take(frame),
                    Ok(_) => {}
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::Protocol);
                        break;
                    }
                }
            }
            ..88 => reader.read_start(&mut flow, input.arbitrary::<u16>()?.into()),
            choice @ ..160 => reader.read(&mut flow, choice % 2 == 0),
            choice @ ..192 => reader.invite(&mut flow, choice % 8, input.arbitrary::<u16>()?.into()),
            ..208 => land(&mut flow, input.arbitrary::<u16>()?.into()),
            ..212 if flow.grows() => flow.ask(MORE_WINDOW),
            ..216 => {
                if let Some(window) = flow.owes_switch() {
                    flow.sent(&Frame::Switch, true);
                    peer_window = window.or(peer_window);
                }
            }
            ..240 => send_piece(&mut flow, peer_window, input.arbitrary::<u16>()?.into()),
            _ if flow.answer().is_some() && flow.has_slot() => flow.sent(&Frame::Offer(input.arbitrary()?), true),
            _ => {}
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // It fails only when the input has run out.
    let _ = run(&mut Unstructured::new(bytes));
});
