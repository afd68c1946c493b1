//! The direct path on EFA, with the provider as its oracle. Under an older rdma-core these run on the provider twice.

use std::ffi::c_void;

use fastrand::Rng;
use rdma_verbs::*;

use crate::support::model::on_efa;
use crate::support::pair::{End, Node, bytes, contents, ended, fails, next, pattern};
use crate::{destination, has_rings, open, order};

/// The least that the model's send ring has. It is twice what one doorbell may announce.
const DEPTH: u32 = 32;
const REGION: usize = 200_000;

/// A queue pair with each of its queues on the path that is asked for. The node's completion queue is the send queue's.
fn end(pd: &Pd, direct: [bool; 2]) -> (Node<Scalable>, Cq) {
    let [sends, receives] = direct.map(|direct| {
        let builder = pd.context().cq(DEPTH);
        let cq = if direct { builder.direct() } else { builder }.build().unwrap();
        assert_eq!(cq.is_direct(), direct && has_rings());
        cq
    });
    let builder = pd.qp().send_depth(DEPTH).recv_depth(DEPTH).max_send_sge(2).max_recv_sge(2).rnr_retries(0);
    (End { qp: builder.scalable().build(&sends, &receives).unwrap(), cq: sends, pd: pd.clone(), id: () }, receives)
}

/// `struct efadv_wq_attr`.
#[repr(C)]
struct Ring {
    optional: u64,
    start: *const u8,
    stride: u32,
    entries: u32,
    doorbell: *const u32,
    rest: [u32; 2],
}

/// The doorbells and the bytes of both rings, without the identifiers, which each path chooses in its own way.
fn rings(qp: &Qp<Scalable>) -> Option<[(u32, Vec<u8>); 2]> {
    // SAFETY: the function has this type, and fills two `Ring`s, of which zeros are a value. The model's rings and
    // doorbells are ordinary memory, which only this thread writes.
    has_rings().then(|| unsafe {
        let library = libc::dlopen(c"libefa.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let query: unsafe extern "C" fn(*mut c_void, *mut Ring, *mut Ring, u32) -> i32 =
            std::mem::transmute(libc::dlsym(library, c"efadv_query_qp_wqs".as_ptr()));
        let (mut send, mut recv) = std::mem::zeroed();
        assert_eq!(query(qp.as_raw().cast(), &mut send, &mut recv, size_of::<Ring>() as u32), 0);
        [(send, 0), (recv, 8)].map(|(ring, identifier)| {
            let mut all = std::slice::from_raw_parts(ring.start, (ring.entries * ring.stride) as usize).to_vec();
            all.chunks_mut(ring.stride as usize).for_each(|entry| entry[identifier..][..2].fill(0));
            (*ring.doorbell, all)
        })
    })
}

/// All that a program can see of a completion.
fn seen(done: &Completion) -> impl PartialEq + std::fmt::Debug + use<> {
    let outcome = (done.token(), done.op(), done.code(), done.vendor_error(), done.requests());
    (outcome, done.received(), done.written(), done.immediate(), bytes(done))
}

/// What both runs share. The second queue pair gets the number of the first.
struct Stage {
    pd: Pd,
    local: Shared,
    bufs: Vec<Buf>,
    peer: Node<Scalable>,
    peer_receives: Cq,
    target: Shared,
}

impl Stage {
    fn new() -> Self {
        let (pd, (peer, peer_receives)) = (open(0).alloc_pd().unwrap(), end(&open(1).alloc_pd().unwrap(), [false; 2]));
        let writes = pd.context().capabilities().has(Features::SCALABLE_WRITE);
        let access = Access::REMOTE_READ | if writes { Access::REMOTE_WRITE } else { Access::empty() };
        let [local, target] = [&pd, &peer.pd].map(|pd| pd.alloc_shared(REGION, access).unwrap());
        let bufs = pd.alloc(64 * (DEPTH as usize + 1)).unwrap().into_bufs(64).unwrap();
        Self { pd, local, bufs, peer, peer_receives, target }
    }

    fn buf(&mut self, len: usize) -> Buf {
        let mut buf = self.bufs.pop().unwrap();
        buf.set(&pattern(len, len as u8)).unwrap();
        buf
    }

    /// Plays a seeded script, and returns what could be seen after each round, and every status.
    fn play(&mut self, direct: [bool; 2]) -> (Vec<impl PartialEq + std::fmt::Debug + use<>>, Vec<Status>) {
        let ((mut own, mut receives), mut random) = (end(&self.pd, direct), Rng::with_seed(7));
        let (to, back) = (destination(&own, &self.peer), destination(&self.peer, &own));
        let (local, mut rounds, mut statuses) = (own.qp.attach(&self.local).unwrap(), Vec::new(), Vec::new());
        let writes = self.local.access().contains(Access::REMOTE_WRITE);
        [&self.local, &self.target].iter().for_each(|region| region.write_at(0, &pattern(REGION, 9)).unwrap());
        for round in 0..120 {
            self.bufs.sort_by_key(|buf| buf.as_ptr());
            // A batch of one kind has a loop of its own.
            let (count, only) = ([1, 1, 3, 17, DEPTH][round % 5], random.bool().then(|| random.u8(..9)));
            let kinds = Vec::from_iter((0..count).map(|_| only.unwrap_or_else(|| random.u8(..9))));
            let kinds = Vec::from_iter(kinds.into_iter().map(|kind| if writes { kind } else { kind % 7 }));
            let sends = kinds.iter().filter(|kind| matches!(kind, 0..4 | 8)).count();
            (0..sends).for_each(|_| self.peer.qp.recv(self.peer.buf(&[0; 200]), 0).unwrap());
            let text = pattern(32, round as u8);
            macro_rules! post_all {
                ($post:ident on $target:expr) => {
                    for (&kind, token) in kinds.iter().zip(0..) {
                        // Each request has a part of its own in both regions.
                        let (at, len, word) = (64 * token as usize, random.usize(..=64), random.u32(..));
                        let (span, remote) = (local.span(at..at + len)?, self.target.remote().slice(at..)?);
                        let wrong = RemoteSlice::new(remote.addr(), 64, remote.rkey() ^ 0xabc_000)?;
                        match kind {
                            0 => $target.$post(Request::send_to(self.buf(len), &to).token(token)),
                            1 => {
                                $target.$post(Request::send_to((self.buf(len), span), &to).immediate(word).token(token))
                            }
                            2 => $target.$post(Request::send_to(&text[..len / 2], &to).token(token)),
                            3 => $target.$post(Request::send_to([&text[..3], &text[3..][..len / 3]], &to).token(token)),
                            4 => $target.$post(Request::read(self.buf(len), remote).to(&to).token(token)),
                            5 => $target.$post(Request::read(span, remote).to(&to).token(token)),
                            6 => $target.$post(Request::read(self.buf(len), wrong).to(&to).token(token)),
                            7 => $target.$post(Request::write(self.buf(len), remote).to(&to).token(token)),
                            _ => $target.$post(Request::write(span, remote).immediate(word).to(&to).token(token)),
                        }?;
                    }
                };
            }
            let mut post = || -> Result<(), PostError> {
                if round % 2 == 0 {
                    post_all!(post on own.qp);
                    return Ok(());
                }
                own.qp.batch(|batch| {
                    post_all!(push on batch);
                    Ok(())
                })
            };
            post().unwrap();
            let mut done = ended(&mut own.cq, count);
            done.sort_by_key(Completion::token);
            let mut arrived = Vec::from_iter(
                (0..sends)
                    .map(|_| next(&mut self.peer_receives))
                    .map(|done| (done.immediate(), done.written(), bytes(&done))),
            );
            arrived.sort();

            // One message the other way, which may be too long for its receive, or a long WRITE.
            let (room, len) = (random.usize(..100), random.usize(..150));
            match round % 4 {
                0 => own.qp.recv(self.buf(0), 99),
                1 => own.qp.recv((self.buf(0), local.span(4096..4096 + room).unwrap()), 99),
                2 => own.qp.recv(local.span(100_000..).unwrap(), 99),
                _ => own.qp.recv((), 99),
            }
            .unwrap();
            let (peer, word) = (&mut self.peer, random.u32(..));
            match random.u8(..3) {
                0 if writes => {
                    let write = Request::write(peer.buf(&pattern(1000 * len, 1)), self.local.remote()).immediate(word);
                    peer.qp.post(write.to(&back))
                }
                1 => peer.qp.post(Request::send_to(peer.buf(&pattern(len, 2)), &back).immediate(word)),
                _ => peer.qp.send_to(peer.buf(&pattern(len, 3)), &back, 0),
            }
            .unwrap();
            done.push(next(&mut receives));
            drop(peer.next());

            statuses.extend(done.iter().map(Completion::code));
            rounds.push((rings(&own.qp), Vec::from_iter(done.iter().map(seen)), arrived));
            self.bufs.extend(done.into_iter().flat_map(Completion::into_bufs));
        }
        (rounds, statuses)
    }
}

#[test]
fn entries_doorbells_completions_and_bytes_are_the_providers() {
    on_efa(|| {
        let mut stage = Stage::new();
        let (expected, statuses) = stage.play([false; 2]);
        let memory = [&stage.local, &stage.target].map(contents);
        for status in [Status::SUCCESS, Status::REMOTE_ACCESS, Status::LOCAL_LENGTH] {
            assert!(statuses.contains(&status), "{status:?}");
        }
        for direct in [[true, true], [true, false], [false, true]] {
            for (round, (found, expected)) in stage.play(direct).0.iter().zip(&expected).enumerate() {
                assert_eq!(found, expected, "round {round} with {direct:?}");
            }
            assert!([&stage.local, &stage.target].map(contents) == memory);
        }
    });
}

/// Each message takes two entries of the receive ring, and comes with a READ.
#[test]
fn messages_stay_whole_past_the_wrap_of_the_16_bit_counters() {
    on_efa(|| {
        let (mut own, mut receives) = end(&open(0).alloc_pd().unwrap(), [true; 2]);
        let (itself, source) = (destination(&own, &own), own.shared(b"read", Access::REMOTE_READ));
        let mut free: Bufs = own.pd.alloc(4 * 48).unwrap().into_bufs(4).unwrap().into_iter().collect();
        for first in (0..33_000u64).step_by(16) {
            let messages = Vec::from_iter((first..first + 16).map(u64::to_be_bytes));
            (0..16).for_each(|_| own.qp.recv([free.next().unwrap(), free.next().unwrap()], 0).unwrap());
            let posted = own.qp.batch(|batch| {
                messages.iter().zip(first as u32..).try_for_each(|(message, number)| {
                    batch.push(Request::send_to(message, &itself).immediate(number))?;
                    batch.push(Request::read(free.next().unwrap(), source.remote()).to(&itself))
                })
            });
            posted.unwrap();
            for done in ended(&mut own.cq, 32).into_iter().chain(ended(&mut receives, 16)) {
                done.status().unwrap();
                match done.immediate() {
                    Some(number) => assert_eq!(bytes(&done), u64::from(number).to_be_bytes()),
                    None => assert!(done.op() == Op::Send || bytes(&done) == b"read"),
                }
                free.put(done.into_bufs());
            }
        }
    });
}

/// A ledger has one slot more than its queue is deep, and the second round uses that too.
#[test]
fn full_queues_of_the_least_and_the_greatest_depth_keep_each_request_apart() {
    on_efa(|| {
        let pd = open(0).alloc_pd().unwrap();
        for depth in [1, 2, DEPTH, pd.context().capabilities().max_qp_depth] {
            let [mut sends, mut receives] = [(); 2].map(|()| pd.context().cq(depth).direct().build().unwrap());
            let [mut sender, mut receiver] = [(depth, 0), (0, depth)].map(|(send, recv)| {
                pd.qp().send_depth(send).recv_depth(recv).scalable().build(&sends, &receives).unwrap()
            });
            let to = sender.destination_of(&receiver.endpoint().unwrap()).unwrap();
            let back = receiver.destination_of(&sender.endpoint().unwrap()).unwrap();
            fails(sender.recv((), 0), ErrorKind::InvalidInput, &["depth of 0"]);
            fails(receiver.send_to((), &back, 0), ErrorKind::InvalidInput, &["depth of 0"]);
            for _ in 0..3 {
                let messages = Vec::from_iter((0..u64::from(depth)).map(u64::to_be_bytes));
                for (buf, token) in pd.alloc(8 * depth as usize).unwrap().into_bufs(8).unwrap().into_iter().zip(0..) {
                    receiver.recv(buf, token).unwrap();
                }
                let mut requests = messages.iter().zip(0..).map(|(bytes, at)| Request::send_to(bytes, &to).token(at));
                sender.batch(|batch| requests.try_for_each(|request| batch.push(request))).unwrap();
                fails(receiver.recv((), 0), ErrorKind::QueueFull, &[]);
                fails(sender.send_to((), &to, 0), ErrorKind::QueueFull, &[]);
                let [mut sent, mut arrived] = [&mut sends, &mut receives].map(|cq| ended(cq, depth));
                for all in [&mut sent, &mut arrived] {
                    all.sort_by_key(Completion::token);
                    assert!(all.iter().map(Completion::token).eq(0..depth.into()), "{depth}");
                }
                // The device fills the receives in order, but with any message.
                let mut arrived = Vec::from_iter(arrived.iter().map(bytes));
                arrived.sort();
                assert!(arrived == messages, "{depth}");
            }
        }
    });
}

#[test]
fn every_code_of_the_card_has_the_providers_status() {
    on_efa(|| {
        let pd = open(0).alloc_pd().unwrap();
        for code in 1..=20 {
            order(&format!("set efa_0 status {code}"));
            let [expected, found] = [false, true].map(|direct| {
                let (mut own, _receives) = end(&pd, [direct; 2]);
                order("set efa_0 timeouts 1");
                own.qp.send_to(own.buf(b"lost"), &destination(&own, &own), 0).unwrap();
                let done = own.next();
                (done.code(), done.vendor_error(), bytes(&done), own.qp.failure().is_some())
            });
            assert_eq!((found.1, &found), (code, &expected));
        }
    });
}

#[test]
fn a_forked_child_reaches_no_ring() {
    on_efa(|| {
        let (mut own, mut receives) = end(&open(0).alloc_pd().unwrap(), [true; 2]);
        let itself = destination(&own, &own);
        own.qp.recv(own.buf(b"......"), 0).unwrap();
        let before = rings(&own.qp);
        // SAFETY: no other thread holds a lock that the child needs, and the child never returns.
        let status = unsafe {
            let (child, mut status) = (libc::fork(), -1);
            if child == 0 {
                let batched = own.qp.batch(|batch| batch.push(Request::send_to(b"child", &itself)));
                let posts = [batched, own.qp.send_to(b"child", &itself, 0), own.qp.recv((), 0)];
                let is_refused =
                    posts.iter().all(Result::is_err) && receives.poll().is_err() && receives.arm().is_err();
                drop((own, receives, itself));
                libc::_exit(i32::from(!is_refused));
            }
            libc::waitpid(child, &mut status, 0);
            status
        };
        assert_eq!((status, rings(&own.qp)), (0, before));
        own.qp.send_to(b"parent", &itself, 0).unwrap();
        assert_eq!(bytes(&next(&mut receives)), b"parent");
    });
}

#[test]
fn the_first_generation_stays_on_the_provider() {
    on_efa(|| {
        order("set efa_0 generation first");
        let (pd, context) = (open(0).alloc_pd().unwrap(), open(1));
        assert_eq!(context.cq(1).direct().build().unwrap().is_direct(), has_rings());
        let mut cq = pd.context().cq(64).direct().build().unwrap();
        let mut qp = pd.qp().scalable().build(&cq, &cq).unwrap();
        qp.recv(pd.alloc(8).unwrap().into_buf().unwrap(), 0).unwrap();
        qp.send_to(b"first", &qp.destination_of(&qp.endpoint().unwrap()).unwrap(), 1).unwrap();
        assert!(!cq.is_direct() && ended(&mut cq, 2).iter().any(|done| bytes(done) == b"first"));
    });
}

#[test]
fn datagrams_and_long_entries_are_refused() {
    on_efa(|| {
        let pd = open(0).alloc_pd().unwrap();
        let cq = pd.context().cq(64).direct().build().unwrap();
        fails(pd.qp().datagram().build(&cq, &cq), ErrorKind::Unsupported, &["direct path", "(UD)"]);
        let long = pd.qp().max_inline(33).scalable().build(&cq, &cq);
        fails(long, ErrorKind::Unsupported, &["direct path", "more than 32 bytes inline"]);
    });
}
