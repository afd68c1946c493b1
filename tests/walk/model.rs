//! What the crate owes the program, and what each of its answers may be.
//!
//! Threads act at once, so the model learns of a request before it is posted, and of harm before it is done.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};

use rdma_verbs::{Completion, Error, ErrorKind, Op, Shared};

use crate::pool::{NOISE, address, contents};

/// Indexes into the model's lists. A queue pair gets a new one when it is reset.
pub type QpId = usize;
pub type CqId = usize;
pub type SrqId = usize;

pub const SEND: usize = 0;
pub const RECV: usize = 1;

/// How a queue pair was built.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub number: u32,
    pub cqs: [CqId; 2],
    pub depths: [u32; 2],
    pub srq: Option<SrqId>,
}

#[derive(Debug)]
pub struct Qp {
    pub shape: Shape,
    pub peer: Option<QpId>,
    /// The peer that it had before a reset, which may still be sending to its number.
    pub former_peer: Option<QpId>,
    pub connected: bool,
    /// Something was done to it or its peer that may make requests fail. Until then none may.
    pub harmed: bool,
    /// It is known to have failed or ended, so it takes no request and owes every one that it has.
    pub stopped: bool,
    /// A batch that began before it had stopped is under way, and may go on taking requests.
    pub in_batch: bool,
    /// How many halves the program still holds.
    pub halves: u8,
    /// Posted receives that no send has been meant for.
    pub credits: u32,
    /// The sends that are on their way to it, in order.
    pub incoming: VecDeque<u64>,
    /// For each queue, how many requests it has taken, and the tokens of those in flight by position.
    posted: [u64; 2],
    pub in_flight: [BTreeMap<u64, u64>; 2],
}

#[derive(Debug, Default)]
pub struct Srq {
    pub credits: u32,
    /// Where its receives can complete.
    pub cqs: BTreeSet<CqId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    Qp(QpId),
    Srq(SrqId),
}

#[derive(Debug)]
pub struct Request {
    pub owner: Owner,
    pub op: Op,
    pub signalled: bool,
    pub bufs: Vec<usize>,
    /// The offset and length in [`NOISE`] of the bytes that it moves.
    pub bytes: (usize, usize),
    /// Where a READ lands, unless that is in its buffers or has been let go of.
    pub sink: Option<Shared>,
    position: u64,
}

impl Request {
    pub fn new(owner: Owner, op: Op) -> Self {
        Self { owner, op, signalled: true, bufs: Vec::new(), bytes: (0, 0), sink: None, position: 0 }
    }

    pub fn noise(&self) -> &'static [u8] {
        &NOISE[self.bytes.0..][..self.bytes.1]
    }

    pub fn side(&self) -> usize {
        if self.op == Op::Recv { RECV } else { SEND }
    }
}

/// What was known of a queue just before a request was posted to it.
#[derive(Debug)]
pub struct Ticket {
    pub token: u64,
    stopped: bool,
    in_batch: bool,
    may_be_full: bool,
}

#[derive(Default)]
pub struct Model {
    pub qps: Vec<Qp>,
    pub srqs: Vec<Srq>,
    /// Whether the program still holds each completion queue.
    pub cqs: Vec<bool>,
    /// By token.
    pub pending: BTreeMap<u64, Request>,
    /// Messages that have not been received, by their first bytes: the token, the receiver and all the bytes.
    messages: HashMap<[u8; 8], (u64, QpId, &'static [u8])>,
    /// Sends that were reported as successful.
    pub acknowledged: HashSet<u64>,
    counter_values: HashSet<u64>,
    last_token: u64,
    /// How often each kind of thing happened.
    pub tally: BTreeMap<String, u64>,
}

impl Model {
    pub fn count(&mut self, what: impl Into<String>) {
        *self.tally.entry(what.into()).or_default() += 1;
    }

    pub fn add_qp(&mut self, shape: Shape, former_peer: Option<QpId>) -> QpId {
        if let Some(srq) = shape.srq {
            self.srqs[srq].cqs.insert(shape.cqs[RECV]);
        }
        self.qps.push(Qp {
            shape,
            peer: None,
            former_peer,
            connected: false,
            harmed: false,
            stopped: false,
            in_batch: false,
            halves: 2,
            credits: 0,
            incoming: VecDeque::new(),
            posted: [0; 2],
            in_flight: Default::default(),
        });
        self.qps.len() - 1
    }

    pub fn harm(&mut self, qp: QpId) {
        for qp in [Some(qp), self.qps[qp].peer].into_iter().flatten() {
            self.qps[qp].harmed = true;
        }
    }

    /// Makes two queue pairs each other's peer, if both are unused.
    pub fn pair(&mut self, a: QpId, b: QpId) -> bool {
        let is_unused = |qp: &Qp| !qp.harmed && qp.peer.is_none() && qp.former_peer.is_none_or(|q| self.qps[q].stopped);
        let unused = is_unused(&self.qps[a]) && is_unused(&self.qps[b]);
        if unused {
            (self.qps[a].peer, self.qps[b].peer) = (Some(b), Some(a));
        }
        unused
    }

    /// The count of spare receives that `qp` draws on.
    pub fn credits(&mut self, qp: QpId) -> &mut u32 {
        match self.qps[qp].shape.srq {
            Some(srq) => &mut self.srqs[srq].credits,
            None => &mut self.qps[qp].credits,
        }
    }

    pub fn new_token(&mut self) -> u64 {
        self.last_token += 1;
        self.last_token
    }

    /// Notes a request that is about to be posted. A send's bytes start where no other's do.
    pub fn enter(&mut self, token: u64, mut request: Request) -> Ticket {
        let mut ticket = Ticket { token, stopped: false, in_batch: false, may_be_full: true };
        if let Owner::Qp(id) = request.owner {
            let (qp, side) = (&mut self.qps[id], request.side());
            request.position = qp.posted[side];
            let oldest = qp.in_flight[side].keys().next().copied().unwrap_or(request.position);
            (ticket.stopped, ticket.may_be_full) =
                (qp.stopped, request.position - oldest >= qp.shape.depths[side].into());
            ticket.in_batch = qp.in_batch && side == SEND;
            qp.in_flight[side].insert(request.position, token);
            qp.posted[side] += 1;
            if let (Op::Send, Some(peer)) = (request.op, qp.peer) {
                self.qps[peer].incoming.push_back(token);
                self.messages.insert(*request.noise().first_chunk().unwrap(), (token, peer, request.noise()));
            }
        }
        self.pending.insert(token, request);
        ticket
    }

    pub fn accepted(&mut self, ticket: &Ticket) {
        assert!(!ticket.stopped || ticket.in_batch, "a queue pair that had failed took request {}", ticket.token);
    }

    /// Checks the reason for a refusal, and the buffers that came with it.
    pub fn refused(&mut self, ticket: &Ticket, error: &Error, bufs: &[usize]) {
        let request = self.pending.remove(&ticket.token).expect("a refused request had a completion");
        assert_eq!(bufs, request.bufs, "a refusal had other buffers than {request:?}");
        let justified = match (error.kind(), request.owner) {
            (ErrorKind::QueueFull, _) => ticket.may_be_full && !ticket.stopped,
            (ErrorKind::QpFailed, Owner::Qp(qp)) => self.qps[qp].harmed,
            (ErrorKind::NotConnected, Owner::Qp(qp)) => request.op != Op::Recv && !self.qps[qp].connected,
            _ => false,
        };
        assert!(justified, "{request:?} with {ticket:?} was refused: {error:?}");
        self.count(format!("refused as {:?}", error.kind()));
        let Owner::Qp(id) = request.owner else { return };
        let (qp, side) = (&mut self.qps[id], request.side());
        qp.in_flight[side].remove(&request.position);
        qp.posted[side] -= 1;
        if let (Op::Send, Some(peer)) = (request.op, qp.peer) {
            assert_eq!(self.qps[peer].incoming.pop_back(), Some(ticket.token), "a refused send arrived");
            self.messages.remove(request.noise().first_chunk().unwrap());
            *self.credits(peer) += 1;
        }
    }

    /// Checks a completion from `cq`. Returns the region that the device has now finished with, if any.
    pub fn completed(&mut self, cq: CqId, done: &Completion) -> Option<Shared> {
        let mut ended = self.take_ended(cq, done);
        let owed: Vec<_> = ended.iter().flat_map(|(_, request)| request.bufs.iter().copied()).collect();
        assert_eq!(Vec::from_iter(done.bufs().iter().map(address)), owed, "{done:?} does not match {ended:?}");
        let mut bufs = done.bufs().iter();
        for (token, request) in &ended {
            let bytes: Vec<_> = bufs.by_ref().take(request.bufs.len()).map(|buf| &**buf).collect();
            self.check_bytes(done, *token, request, bytes.concat());
        }
        if ended.len() > 1 {
            self.count("ended a run");
        }
        ended.pop().unwrap().1.sink
    }

    /// The requests that `done` ends, oldest first: its own, and the unsignalled ones just before it.
    fn take_ended(&mut self, cq: CqId, done: &Completion) -> Vec<(u64, Request)> {
        let last = self.pending.get(&done.token()).unwrap_or_else(|| panic!("{done:?} is not in flight"));
        assert_eq!(done.op(), last.op, "{done:?} does not match {last:?}");
        let mut tokens = vec![done.token()];
        if let Owner::Qp(id) = last.owner {
            let (qp, side) = (&mut self.qps[id], last.side());
            assert_eq!((cq, done.qp_num()), (qp.shape.cqs[side], qp.shape.number), "{done:?} is from elsewhere");
            assert!(done.status().is_ok() || qp.harmed, "{done:?} failed for no reason: {last:?} on {qp:?}");
            qp.in_flight[side].remove(&last.position);
            // A request that the crate signalled by itself has completed before this one, unless this one failed.
            for position in (0..last.position).rev() {
                let unsignalled = qp.in_flight[side].get(&position).filter(|token| !self.pending[token].signalled);
                if unsignalled.is_none() || (done.status().is_err() && tokens.len() == done.requests() as usize) {
                    break;
                }
                tokens.insert(0, qp.in_flight[side].remove(&position).unwrap());
            }
        }
        assert_eq!(done.requests() as usize, tokens.len(), "{done:?} should end {tokens:?}");
        tokens.into_iter().map(|token| (token, self.pending.remove(&token).unwrap())).collect()
    }

    /// `bytes` are those in the buffers of a request that `done` has ended.
    fn check_bytes(&mut self, done: &Completion, token: u64, request: &Request, bytes: Vec<u8>) {
        let (succeeded, has_bufs) = (done.status().is_ok(), !request.bufs.is_empty());
        match request.op {
            Op::Recv if succeeded => self.received(done, &bytes),
            Op::Recv => assert!(bytes.is_empty(), "a failed receive claims bytes"),
            Op::Send | Op::Write if has_bufs => assert!(bytes == request.noise(), "{request:?} came back changed"),
            Op::Read if succeeded && (request.sink.is_some() || has_bufs) => {
                let read = request.sink.as_ref().map_or(bytes, contents);
                assert!(read == request.noise(), "{done:?} came without its bytes: {request:?}");
            }
            Op::FetchAdd if succeeded => {
                let old = u64::from_ne_bytes(bytes.try_into().unwrap());
                assert!(old <= self.last_token && self.counter_values.insert(old), "a fetch-and-add saw {old}");
            }
            _ => {}
        }
        if succeeded && request.op == Op::Send {
            self.acknowledged.insert(token);
        }
        let shared = if matches!(request.owner, Owner::Srq(_)) { "shared " } else { "" };
        let unsignalled = if request.signalled { "" } else { "unsignalled " };
        self.count(format!("{shared}{unsignalled}{:?} {}", request.op, if succeeded { "done" } else { "failed" }));
    }

    fn received(&mut self, done: &Completion, bytes: &[u8]) {
        let message = bytes.first_chunk().and_then(|start| self.messages.remove(start));
        let (token, to, sent) = message.unwrap_or_else(|| panic!("{done:?} holds a message that is not on its way"));
        assert!(bytes == sent && done.received() == sent.len(), "message {token} arrived changed in {done:?}");
        assert_eq!(done.qp_num(), self.qps[to].shape.number, "message {token} went astray");
        assert_eq!(self.qps[to].incoming.pop_front(), Some(token), "a message overtook another");
    }
}
