//! Dropping or resetting a queue pair loses no completion, and no receive of a shared queue.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{TestDevice, devices};

/// Ends the connection of `qp`. Returns it if it is still alive.
type Ending = fn(Qp) -> Option<Qp>;

fn endings(device: &TestDevice) -> Vec<Ending> {
    let reset: Ending = |mut qp| qp.reset().map(|()| Some(qp)).unwrap();
    [(|_| None) as Ending].into_iter().chain(device.has(Features::CONNECT_BY_HAND).then_some(reset)).collect()
}

/// Sends `message`, and waits until its completion is in `cq` without polling that.
fn deliver<F: Fields>(from: &mut Node, message: &[u8], cq: &mut Cq<F>) {
    assert!(cq.wait(Duration::ZERO).unwrap().is_empty());
    from.qp.send(from.buf(message), 0).unwrap();
    from.succeeds();
    assert!(readable(cq.fd().unwrap(), PATIENCE));
}

/// A shared queue of `DEPTH` receives, all posted.
struct Pool {
    srq: Srq,
    cq: Cq,
    pd: Pd,
}

const DEPTH: u64 = 4;

impl Pool {
    fn new(device: &TestDevice, len: usize) -> Self {
        let pd = device.open().alloc_pd().unwrap();
        let (mut srq, cq) = (pd.srq(DEPTH as u32).build().unwrap(), pd.context().test_cq(64).build().unwrap());
        (0..DEPTH).for_each(|token| srq.recv(buf(&pd, &vec![0; len]), token).unwrap());
        Self { srq, cq, pd }
    }

    fn server(&self) -> Qp {
        self.pd.qp().srq(&self.srq).build(&self.cq, &self.cq).unwrap()
    }

    /// Shows that every receive is still in the queue, by using them all up.
    fn assert_whole(mut self, device: &TestDevice) {
        let (mut client, server) = (node(self.pd.context(), |qp| qp), self.server());
        let _ids = device.link(&client.qp, &server);
        let mut tokens = Vec::new();
        for n in 0..DEPTH as u8 {
            client.qp.send(&[n; 3], 0).unwrap();
            let done = next(&mut self.cq);
            assert_eq!(bytes(&done), [n; 3]);
            tokens.push(done.token());
        }
        tokens.sort_unstable();
        assert!(tokens.into_iter().eq(0..DEPTH));
    }
}

#[test]
fn a_delivered_message_outlasts_its_queue_pair() {
    for device in devices() {
        // mlx5 delivers the short one in the completion queue.
        for (end, len) in endings(&device).into_iter().flat_map(|end| [(end, 5), (end, 500)]) {
            let [mut client, mut server] = [(); 2].map(|()| node(&device.open(), |qp| qp));
            let (_ids, sink) = (device.link(&client.qp, &server.qp), server.sink(len));
            server.qp.recv(sink.span(..).unwrap(), 0).unwrap();
            server.qp.recv(server.buf(b"unused"), 1).unwrap();
            deliver(&mut client, &pattern(len, 1), &mut server.cq);
            let _kept = end(server.qp);
            let all = ended(&mut server.cq, 2);
            let all: Vec<_> = all.iter().map(|done| (done.token(), done.code(), done.received())).collect();
            assert_eq!(all, [(0, Status::SUCCESS, len), (1, Status::FLUSHED, 0)]);
            assert_eq!(contents(&sink), pattern(len, 1));
        }
    }
}

#[test]
fn receives_of_connections_that_end_with_a_message_unpolled_come_back() {
    for device in devices_with(Features::SRQ) {
        for end in endings(&device) {
            let mut pool = Pool::new(&device, 8);
            for n in 0..=DEPTH as u8 {
                let (mut client, server) = (node(pool.pd.context(), |qp| qp), pool.server());
                let _ids = device.link(&client.qp, &server);
                deliver(&mut client, &[n; 5], &mut pool.cq);
                let _kept = end(server);
                let done = next(&mut pool.cq);
                assert_eq!((done.code(), bytes(&done)), (Status::SUCCESS, vec![n; 5]));
                let token = done.token();
                pool.srq.recv(done.into_bufs(), token).unwrap();
            }
            pool.assert_whole(&device);
        }
    }
}

#[test]
fn receives_of_connections_that_end_in_mid_message_come_back() {
    const HALF: usize = 16 << 10;
    for device in devices_with(Features::SRQ | Features::CONNECT_BY_HAND) {
        for end in endings(&device) {
            let mut pool = Pool::new(&device, 2 * HALF);
            let (cq, source) = (pool.pd.context().test_cq(64).build_raw().unwrap(), buf(&pool.pd, &[7; HALF]));
            for _ in 0..=DEPTH {
                let (client, server) = (pool.pd.qp().max_send_sge(2).build_raw(&cq, &cq).unwrap(), pool.server());
                by_hand(&client, &server);
                // The sender finds that the second half has a wrong key only when it gets there.
                // SAFETY: the region is alive.
                let (addr, lkey) = (source.as_ptr() as u64, unsafe { (*source.as_raw()).lkey });
                let mut halves = [lkey, !lkey].map(|lkey| sys::ibv_sge { addr, length: HALF as u32, lkey });
                let (sg_list, opcode) = (halves.as_mut_ptr(), sys::IBV_WR_SEND);
                let mut wr = sys::ibv_send_wr { sg_list, num_sge: 2, opcode, ..Default::default() };
                // SAFETY: `source` outlives the queue pair, and nothing writes to it.
                unsafe { client.post_send(&mut wr) }.unwrap();
                let mut entry = [std::mem::MaybeUninit::uninit()];
                // SAFETY: no field of the entry is read.
                eventually("the send fails", || !unsafe { cq.poll(&mut entry) }.unwrap().is_empty());
                // A card may look at every key before it sends anything.
                if !device.has(Features::OFFLOAD) {
                    let first = client.endpoint().unwrap().psn;
                    eventually("the message begins", || server.query().unwrap().recv_psn != first);
                }

                let _kept = end(server);
                for done in pool.cq.poll().unwrap() {
                    fails(done.status(), ErrorKind::QpFailed, &["a receive", "the queue pair was"]);
                    let token = done.token();
                    pool.srq.recv(done.into_bufs(), token).unwrap();
                }
            }
            pool.assert_whole(&device);
        }
    }
}

#[test]
fn receives_that_complete_on_a_dropped_queue_go_back_to_their_shared_queue() {
    for device in devices_with(Features::SRQ) {
        let pool = Pool::new(&device, 8);
        for round in 0..6 {
            let (mut client, mut cq) =
                (node(pool.pd.context(), |qp| qp), pool.pd.context().test_cq(32).build().unwrap());
            let server = pool.pd.qp().srq(&pool.srq).build(&cq, &cq).unwrap();
            let _ids = device.link(&client.qp, &server);
            deliver(&mut client, b"unseen", &mut cq);
            match round % 3 {
                0 => drop((server, cq)),
                1 => drop((cq, server)),
                _ => {
                    assert!(!cq.poll().unwrap().is_empty());
                    drop((cq, server));
                }
            }
        }
        pool.assert_whole(&device);
    }
}

/// Each of the other queue pairs takes entries out of the completion queue as it ends.
#[test]
fn messages_keep_their_order_while_other_queue_pairs_end() {
    const MESSAGES: u32 = 1500;
    for device in devices() {
        let [mut client, mut server] = [(); 2].map(|()| node(&device.open(), |qp| qp.recv_depth(64)));
        let _ids = device.link(&client.qp, &server.qp);
        (0..64).for_each(|_| server.qp.recv(server.buf(&[0; 4]), 0).unwrap());
        let other = || {
            let mut qp = server.pd.qp().send_depth(1).recv_depth(1).build(&server.cq, &server.cq).unwrap();
            qp.recv((), 1).map(|()| qp).unwrap()
        };
        let others: Vec<_> = std::iter::repeat_with(other).take(30).collect();
        let (ask, asked) = std::sync::mpsc::channel();
        let finished = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                others.into_iter().zip(asked).for_each(drop);
                finished.store(true, Ordering::Release);
            });
            let (ask, mut sent, mut received, mut flushed) = (ask, 0u32, 0u32, 0);
            while received < MESSAGES || flushed < 30 || !finished.load(Ordering::Acquire) {
                client.cq.poll().unwrap().for_each(|done| done.status().unwrap());
                while sent < MESSAGES.min(received + 16) && client.qp.send(&sent.to_be_bytes(), 0).is_ok() {
                    sent += 1;
                    if sent % (MESSAGES / 30) == 1 {
                        ask.send(()).unwrap();
                    }
                }
                for done in server.cq.poll().unwrap() {
                    if done.token() == 1 {
                        flushed += 1;
                        continue;
                    }
                    assert_eq!(bytes(&done), received.to_be_bytes());
                    received += 1;
                    server.qp.recv(done.into_bufs(), 0).unwrap();
                }
                std::thread::yield_now();
            }
        });
    }
}

#[test]
fn a_reset_closes_windows_of_both_types() {
    for device in devices_with(Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2 | Features::CONNECT_BY_HAND) {
        for kind in [MwType::One, MwType::Two] {
            let [mut lender, mut first, mut second] = [(); 3].map(|()| node(&device.open(), |qp| qp));
            by_hand(&lender.qp, &first.qp);
            let window = lender.pd.alloc_mw(kind).unwrap();
            let loan = lender.qp.lend(window, lender.buf(b"...."), Access::REMOTE_WRITE, 0).unwrap();
            lender.succeeds();
            first.qp.write(b"open", loan.remote(), 0).unwrap();
            first.succeeds();

            lender.qp.reset().unwrap();
            by_hand(&lender.qp, &second.qp);
            second.qp.write(b"shut", loan.remote(), 0).unwrap();
            fails(second.next().status(), ErrorKind::RemoteAccess, &["a WRITE", "key"]);
            assert_eq!(*loan.reclaim().unwrap().0, *b"open");
        }
    }
}
