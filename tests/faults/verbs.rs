//! A program on the verbs layer, which counts its buffers when it ends.
//!
//! A short message goes as a run of SENDs. A long one is written to the peer's mailbox, read back, and announced by an
//! empty SEND. The sides take turns, so a receive is always posted.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rdma_verbs::{Access, Attached, Buf, CmId, Cq, Error, ErrorKind, Op, Protocol, Qp, RemoteSlice, Request, Result};
use rdma_verbs::{Completion, Features, Shared};

use crate::layer::{Acceptor, Limits, Talk, Talker};
use crate::script::LONGEST;
use crate::support::pair::PATIENCE;
use crate::support::path::OnPath;

const PIECE: usize = 8192;
const LONGEST_SENT: usize = 4 * PIECE;
const RECEIVES: usize = 8;
const BUFFERS: usize = RECEIVES + LONGEST / PIECE + 1;

struct Program {
    qp: Qp,
    cq: Cq,
    id: CmId,
    /// The peer writes to the first half, and READs land in the second.
    mailbox: Attached<Shared>,
    peer: Option<RemoteSlice>,
    free: Vec<Buf>,
    arrived: VecDeque<Buf>,
    /// Requests in the send queue.
    sending: usize,
    limits: Limits,
    /// This side has connected, and has not heard from the peer yet.
    is_unanswered: bool,
}

pub fn listen(address: SocketAddr, limits: Limits) -> Result<Acceptor> {
    let listener = CmId::listening(address)?;
    Ok(Box::new(move |wait| {
        let id = listener.next_request(wait)?;
        let mut program = Program::new(id, limits)?;
        program.peer = Some(RemoteSlice::from_bytes(program.id.private_data())?);
        program.id.accept(&program.qp, &program.mailbox.remote().to_bytes(), limits.handshake)?;
        Ok(program)
    }))
}

pub fn connect(address: SocketAddr, limits: Limits) -> Result<Talker> {
    let mut program = Program::new(CmId::resolved(address, limits.handshake)?, limits)?;
    let answer = match program.id.connect(&program.qp, &program.mailbox.remote().to_bytes(), limits.handshake) {
        Err(error) if error.kind() == ErrorKind::AddrInUse => return connect(address, limits),
        answer => answer?,
    };
    program.peer = Some(RemoteSlice::from_bytes(&answer.private_data)?);
    program.is_unanswered = true;
    Ok(program)
}

impl Program {
    fn new(id: CmId, limits: Limits) -> Result<Box<Self>> {
        let context = id.context()?;
        let (pd, cq) = (context.alloc_pd()?, context.test_cq(64).build()?);
        let qp = pd.qp().send_depth(32).recv_depth(RECEIVES as u32).build(&cq, &cq)?;
        let mailbox = qp.attach(&pd.alloc_shared(2 * LONGEST, Access::REMOTE_READ | Access::REMOTE_WRITE)?)?;
        let (free, arrived) = (pd.alloc(BUFFERS * PIECE)?.into_bufs(PIECE)?, VecDeque::new());
        let mut program =
            Box::new(Self { qp, cq, id, mailbox, peer: None, free, arrived, sending: 0, limits, is_unanswered: false });
        (0..RECEIVES).try_for_each(|_| program.post_receive())?;
        Ok(program)
    }

    fn patience(&self) -> Duration {
        self.limits.silence.min(self.limits.call)
    }

    fn post_receive(&mut self) -> Result<()> {
        let posted = self.qp.recv(self.free.pop().unwrap(), 0);
        posted.map_err(|refusal| {
            self.free.extend(refusal.value);
            refusal.error
        })
    }

    fn note_posted(&mut self, posted: Result<(), rdma_verbs::PostError>) -> Result<()> {
        posted.map(|()| self.sending += 1).map_err(|refusal| {
            self.free.extend(refusal.value);
            refusal.error
        })
    }

    fn take(&mut self, done: Completion) {
        if done.op() != Op::Recv {
            self.sending -= done.requests() as usize;
        }
        if done.op() == Op::Recv && done.status().is_ok() {
            self.is_unanswered = false;
            return self.arrived.extend(done.into_bufs());
        }
        for mut buf in done.into_bufs() {
            // Should the device still read it, the peer gets the wrong bytes.
            buf.fill(0xa5);
            self.free.push(buf);
        }
    }

    /// The verbs layer has no timeout for a silent peer, except that InfiniBand and RoCE give up on a request.
    fn work_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        let (start, iwarp) = (Instant::now(), self.cq.context().capabilities().protocol == Protocol::IWARP);
        while !done(self) {
            let batch: Vec<_> = self.cq.wait(Duration::from_millis(50))?.collect();
            if batch.is_empty() {
                self.id.is_disconnected()?;
                if let Some(cause) = self.qp.failure() {
                    return Err(cause);
                }
                let is_watched = !iwarp && self.sending > 0;
                if start.elapsed() > if is_watched { self.limits.call } else { self.patience() } {
                    return Err(Error::new(ErrorKind::TimedOut, "the peer has gone silent"));
                }
                // siw does not read what arrives while it is still accepting, until more comes. No message reaches
                // the mailbox's last byte.
                if iwarp && self.is_unanswered && self.sending == 0 {
                    let posted = self.qp.write(&[0][..], self.peer.unwrap().slice(2 * LONGEST - 1..)?, 0);
                    self.note_posted(posted)?;
                }
            }
            batch.into_iter().for_each(|done| self.take(done));
        }
        Ok(())
    }

    fn next_piece(&mut self, message: &mut Vec<u8>) -> Result<()> {
        self.work_until(|program| !program.arrived.is_empty())?;
        let buf = self.arrived.pop_front().unwrap();
        message.extend_from_slice(&buf);
        self.free.push(buf);
        // After a failure the next wait tells, once what has arrived is used up.
        self.post_receive().or_else(|error| if error.kind() == ErrorKind::QpFailed { Ok(()) } else { Err(error) })
    }
}

impl Talk for Program {
    fn send(&mut self, message: &[u8]) -> Result<()> {
        self.work_until(|program| program.sending == 0)?;
        let (peer, is_long) = (self.peer.unwrap(), message.len() > LONGEST_SENT);
        for (at, piece) in (0..).step_by(PIECE).zip(message.chunks(PIECE)) {
            let (mut buf, is_last) = (self.free.pop().unwrap(), at + piece.len() == message.len());
            buf.set(piece)?;
            let posted = if is_long {
                self.qp.post(Request::write(buf, peer.slice(at..)?).signalled(is_last))
            } else {
                self.qp.post(Request::send(buf).signalled(is_last))
            };
            self.note_posted(posted)?;
        }
        if is_long {
            // A late acknowledgement of the WRITEs can cut such a READ short, and only the next request shows that.
            if !self.cq.context().capabilities().has(Features::TRUE_READ_STATUS) {
                self.work_until(|program| program.sending == 0)?;
            }
            let posted = self.qp.read(self.mailbox.span(LONGEST..LONGEST + message.len())?, peer, 0);
            self.note_posted(posted)?;
            let posted = self.qp.write(&[0][..], peer.slice(2 * LONGEST - 1..)?, 0);
            self.note_posted(posted)?;
            self.work_until(|program| program.sending == 0)?;
            self.qp.failure().map_or(Ok(()), Err)?;
            let mut copy = vec![0; message.len()];
            self.mailbox.read_at(LONGEST, &mut copy)?;
            let wrong: Vec<_> = (0..copy.len()).filter(|&at| copy[at] != message[at]).collect();
            if let (Some(&first), Some(last)) = (wrong.first(), wrong.last()) {
                let (count, len, seen) = (wrong.len(), copy.len(), &copy[first..copy.len().min(first + 16)]);
                panic!("a READ of {len} bytes brought {count} wrong ones, in {first}..={last}: {seen:02x?}");
            }
            let posted = self.qp.send((), 0);
            self.note_posted(posted)?;
        }
        Ok(())
    }

    fn recv(&mut self, len: usize) -> Result<Vec<u8>> {
        let mut message = Vec::new();
        if len > LONGEST_SENT {
            self.next_piece(&mut message)?;
            message.resize(len, 0);
            self.mailbox.read_at(0, &mut message)?;
        }
        while message.len() < len {
            self.next_piece(&mut message)?;
        }
        Ok(message)
    }

    /// Stays for the peer's answer, since the request is repeated only while the identifier lives.
    fn close(self: Box<Self>) -> Result<()> {
        self.qp.failure().map_or(Ok(()), Err)?;
        self.id.disconnect()?;
        let answer = self.id.channel().wait(self.patience())?;
        answer.map(drop).ok_or_else(|| Error::new(ErrorKind::TimedOut, "the peer did not answer the disconnect"))
    }

    fn await_close(self: Box<Self>) -> Result<()> {
        self.id.wait_disconnected(self.patience())
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.qp.fail();
        while self.free.len() + self.arrived.len() < BUFFERS || self.sending > 0 {
            let done = self.cq.wait(PATIENCE).unwrap().next();
            self.take(done.expect("a failed queue pair kept a request"));
        }
        assert_eq!(self.free.len() + self.arrived.len(), BUFFERS);
        assert!(self.cq.poll().unwrap().next().is_none(), "a request completed twice");
    }
}
