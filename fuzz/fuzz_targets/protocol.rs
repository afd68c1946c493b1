//! Feeds a hello and then frames to the protocol's parser and state, between this side's own moves. It needs no device.
//!
//! Nothing may panic or overflow, what parses must encode to the same bytes, and whatever the state accepts must be safe
//! for the engine to act on: within the slots, the window, the invited places and the limit on a message.

#![no_main]
#![allow(dead_code, reason = "the crate's private modules are compiled in whole")]

#[path = "../../src/net/flow.rs"]
mod flow;
#[path = "../../src/net/invitations.rs"]
mod invitations;
#[path = "../../src/net/wire.rs"]
mod wire;

use std::collections::{HashMap, VecDeque};

use flow::{Flow, Phase, Route};
use libfuzzer_sys::arbitrary::{self, Unstructured};
use rdma_verbs::{Error, ErrorKind, RemoteSlice, Result};
use wire::{ALIGN, CONTROL_LEN, Frame, HEADER_LEN, HELLO_LEN, Hello, Part, Refusal};

macro_rules! failure {
    ($kind:ident, $($text:tt)+) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($text)+)) };
}
use failure;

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
    /// What the message under way has room for.
    room: Option<u64>,
    /// How many messages it has read, and the length of the place for each that it has invited.
    messages: u64,
    invited: HashMap<u64, usize>,
}

impl Reader {
    fn invite(&mut self, flow: &mut Flow, ahead: u8, len: usize) {
        let message = self.messages + u64::from(ahead);
        if flow.may_invite(message) {
            assert!(self.invited.insert(message, len).is_none(), "a message is invited twice");
            flow.send(&Frame::Invite(message, RemoteSlice::new(0, len, 1).unwrap()));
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
    fn read_start(&mut self, flow: &mut Flow, most: usize) {
        if let Some(Frame::Placed(Part { first: true, last: true, total }, len)) = self.unread.front_mut() {
            let freed = flow.free_start(most.min(*len - 1));
            (*total, *len, self.placed) = (*total - freed as u64, *len - freed, self.placed - freed);
        }
    }

    fn read(&mut self, flow: &mut Flow, grant: bool) {
        let Some(frame) = self.unread.pop_front() else { return };
        match frame {
            Frame::Carried(part, len) | Frame::Placed(part, len) => {
                let room = if part.first { part.total } else { self.room.expect("a piece of no message") };
                let left = room.checked_sub(len as u64).expect("a piece overruns its message");
                assert!(part.total <= MAX_MESSAGE && (left == 0 || !part.last));
                self.room = (!part.last).then_some(left);
                self.messages += u64::from(part.last);
            }
            Frame::Offer(total) => {
                assert!(total <= MAX_MESSAGE);
                self.room = (!grant).then_some(total);
                flow.send(&Frame::Answer(grant.then(|| RemoteSlice::new(0, total as usize, 1).unwrap())));
            }
            Frame::Landed(total) => {
                assert!(total <= MAX_MESSAGE && total <= self.invited[&self.messages] as u64);
                (self.room, self.messages) = (None, self.messages + 1);
            }
            _ => (self.room, self.messages) = (None, self.messages + 1),
        }
        if let Frame::Placed(_, len) = frame {
            assert!(flow.read_offset() + len <= WINDOW);
            self.placed -= len.next_multiple_of(ALIGN);
        }
        flow.free(&frame);
        if flow.owes_credit() {
            flow.send(&Frame::Credit);
        }
    }
}

fn send_piece(flow: &mut Flow, left: usize) {
    let part = Part { first: true, last: false, total: left as u64 };
    let frame = match flow.route(left, usize::MAX) {
        None => return,
        Some(Route::Slot(len)) => {
            assert!(HEADER_LEN + len <= flow.peer.slot_size && len <= left);
            Frame::Carried(part, len)
        }
        Some(Route::Window(to)) => {
            let window = flow.peer.window.unwrap();
            assert!((1..=left).contains(&to.len()) && (to.addr() - window.addr()) as usize + to.len() <= window.len());
            Frame::Placed(part, to.len())
        }
    };
    flow.send(&frame);
}

fn land(flow: &mut Flow, len: usize) {
    if let Some(to) = flow.invitation(len).filter(|_| flow.has_slot()) {
        assert_eq!(to.len(), len);
        flow.send(&Frame::Landed(len as u64));
    }
}

fn receive(flow: &mut Flow, bytes: &[u8]) -> Result<Frame> {
    let (frame, credit) = Frame::parse(bytes)?;
    let mut again = [0; CONTROL_LEN];
    frame.write(credit, &mut again);
    assert_eq!(again[..frame.head_len()], bytes[..frame.head_len()]);
    flow.receive(bytes)
}

fn run(input: &mut Unstructured<'_>) -> arbitrary::Result<()> {
    let len = input.int_in_range(0..=HELLO_LEN + 8)?;
    let hello = input.bytes(len)?;
    Refusal::explain(hello);
    let window = RemoteSlice::new(0, WINDOW, 1).ok().filter(|_| len % 2 == 0);
    let ours =
        Hello { slots: SLOTS, slack: SLACK, slot_size: SLOT_SIZE, max_message: MAX_MESSAGE, window, beacon: None };
    let (mut flow, mut reader) = (Flow::new(ours, Phase::Silent), Reader::default());
    flow.meet(Hello::parse(hello).map_or(ours, |peer| {
        assert_eq!(Hello::parse(&peer.to_bytes()).unwrap(), peer);
        peer
    }));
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
            ..240 => send_piece(&mut flow, input.arbitrary::<u16>()?.into()),
            _ if flow.answer().is_some() && flow.has_slot() => drop(flow.send(&Frame::Offer(input.arbitrary()?))),
            _ => {}
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // It fails only when the input has run out.
    let _ = run(&mut Unstructured::new(bytes));
});
