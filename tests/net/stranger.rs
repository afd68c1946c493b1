//! A peer on the verbs layer that says whatever a test wants. Its bytes follow `docs/protocol.md`.

use std::net::SocketAddr;
use std::sync::mpsc;

use rdma_verbs::{CmId, Completion, Connection, Listener, Op, RemoteSlice, Result, Shared};

use crate::common::*;
use crate::support::pair::{End, bytes};

pub const CARRIED: u8 = 1;
pub const PLACED: u8 = 2;
pub const OFFER: u8 = 3;
pub const WRITTEN: u8 = 4;
pub const ANSWER: u8 = 5;
pub const READY: u8 = 6;
pub const CREDIT: u8 = 7;
pub const SHUTDOWN: u8 = 8;
pub const CLOSE: u8 = 9;
pub const INVITE: u8 = 10;
pub const LANDED: u8 = 11;
pub const GRANT: u8 = 12;
pub const SWITCH: u8 = 13;
pub const FIRST: u8 = 1;
pub const LAST: u8 = 2;
pub const WHOLE: u8 = FIRST | LAST;
pub const MORE_WINDOW: u8 = 8;

/// It announces slots of 256 bytes, messages of up to 1 MiB, no window, and a beacon for `knock` to fill in.
pub fn hello(version: u8, slots: u16) -> Vec<u8> {
    let sizes = [&slots.to_be_bytes()[..], &256u32.to_be_bytes(), &(1u64 << 20).to_be_bytes()].concat();
    [b"RDMV", &[version, 0][..], &sizes, &[0; 28]].concat()
}

pub fn with_slack(hello: Vec<u8>, slack: u16) -> Vec<u8> {
    [&hello[..], b"SL", &slack.to_be_bytes()].concat()
}

/// It returns no credit.
pub fn frame(kind: u8, flags: u8, number: u64, body: &[u8]) -> Vec<u8> {
    [&[kind, flags, 0, 0, 0, 0, 0, 0][..], &number.to_be_bytes(), body].concat()
}

pub struct Stranger {
    pub end: End,
    /// The other side's.
    pub hello: Vec<u8>,
    _beacon: Shared,
}

impl Stranger {
    pub fn end(id: CmId) -> End {
        let mut end = End::new(id, |builder| builder.send_depth(64));
        for buf in end.pd.alloc(16 * 256).unwrap().into_bufs(256).unwrap() {
            end.qp.recv(buf, 0).unwrap();
        }
        end
    }

    /// Gets as far as the listener's hello.
    pub fn knock(address: SocketAddr, hello: &[u8]) -> Result<Self> {
        let end = Self::end(CmId::resolved(address, PATIENCE)?);
        let (mut hello, beacon) = (hello.to_vec(), shared(&end.pd, 8));
        if let Some(place) = hello.get_mut(36..48) {
            place.copy_from_slice(&beacon.remote().to_bytes()[4..16]);
        }
        let hello = end.id.connect(&end.qp, &hello, PATIENCE)?.private_data;
        Ok(Self { end, hello, _beacon: beacon })
    }

    /// Shakes hands properly.
    pub fn join(listener: &Listener) -> (Self, Connection) {
        Self::join_with(listener, &hello(1, 8))
    }

    pub fn join_with(listener: &Listener, hello: &[u8]) -> (Self, Connection) {
        let (accepted, waiting) = mpsc::channel::<()>();
        let visit = || {
            let mut stranger = Self::knock(listener.local_addr(), hello).unwrap();
            stranger.send(&frame(READY, 0, 0, &[]));
            // siw may overlook that until more comes.
            let mut wait = BRIEF;
            while waiting.recv_timeout(wait) == Err(mpsc::RecvTimeoutError::Timeout) {
                stranger.end.qp.write(&[0][..], stranger.window(), 0).unwrap();
                wait *= 2;
            }
            stranger
        };
        let accept = move || {
            let _accepted = accepted;
            listener.accept_timeout(PATIENCE).unwrap()
        };
        let (stranger, server) = both(visit, accept);
        server.set_recv_timeout(PATIENCE);
        server.set_send_timeout(PATIENCE);
        (stranger, server)
    }

    pub fn send(&mut self, frame: &[u8]) {
        self.end.qp.send(self.end.buf(frame), 0).unwrap();
    }

    /// The next completion of that kind.
    pub fn next(&mut self, op: Op) -> Completion {
        std::iter::repeat_with(|| self.end.next()).find(|done| done.op() == op).unwrap()
    }

    pub fn receive(&mut self) -> Vec<u8> {
        bytes(&self.next(Op::Recv))
    }

    pub fn window(&self) -> RemoteSlice {
        let field = |at: std::ops::Range<usize>| self.hello[at].iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte));
        RemoteSlice::new(field(28..36), field(20..24) as usize, field(24..28) as u32).unwrap()
    }
}
