//! Requests arrive and complete in any order, and each keeps its own buffer and token.

use std::thread;

use rdma_verbs::*;

use crate::support::model::{self, on_efa};
use crate::support::pair::{PATIENCE, bytes, fails, pattern};
use crate::{await_held, destination, order, pair, pair_with, scalable};

#[test]
fn the_model_delivers_and_completes_out_of_order() {
    on_efa(|| {
        let [mut a, mut b] = pair();
        // The order is random, so a round can be in order by chance.
        let [mut deliveries, mut completions] = [false; 2];
        for _ in 0..20 {
            order("hold efa_0 all");
            for n in 0..8 {
                b.node.qp.recv(b.buf(&[0]), 0).unwrap();
                a.node.qp.send_to(a.buf(&[n]), &a.peer, n.into()).unwrap();
            }
            await_held(8);
            order("release efa_0 all");
            let arrived: Vec<_> = (0..8).map(|_| b.node.done()).map(|done| bytes(&done)[0]).collect();
            let completed: Vec<_> = (0..8).map(|_| a.node.done()).map(|done| (done.token(), bytes(&done)[0])).collect();
            assert!(completed.iter().all(|&(token, byte)| token == u64::from(byte)));
            deliveries |= !arrived.is_sorted();
            completions |= !completed.is_sorted();
        }
        assert!(deliveries && completions);
    });
}

#[test]
fn a_slow_request_keeps_only_its_own_place() {
    on_efa(|| {
        let [mut a, mut b] = pair_with(|builder| builder.send_depth(4));
        let source = b.shared(b"bytes", Access::REMOTE_READ);
        // It is retried until it finds a receive.
        a.node.qp.send_to(a.buf(b"slow"), &a.peer, 99).unwrap();
        for round in 0..20 {
            let pd = a.pd.clone();
            let read = || Request::read(pd.alloc(5).unwrap().into_buf().unwrap(), source.remote()).to(&a.peer);
            if round % 2 == 0 {
                (0..3).for_each(|_| a.node.qp.post(read()).unwrap());
                fails(a.node.qp.post(read()), ErrorKind::QueueFull, &[]);
            } else {
                let pushed = a.node.qp.batch(|batch| Ok((0..4).take_while(|_| batch.push(read()).is_ok()).count()));
                assert_eq!(pushed.unwrap(), 3);
            }
            (0..3).for_each(|_| assert_eq!(bytes(&a.node.done()), b"bytes"));
        }
        b.node.qp.recv(b.buf(b"...."), 0).unwrap();
        assert_eq!((a.node.done().token(), bytes(&b.node.done())), (99, b"slow".into()));
    });
}

/// Each queue is kept full, and its halves are on different threads.
#[test]
fn a_stream_loses_and_mixes_nothing() {
    const COUNT: u32 = 20_000;
    on_efa(|| {
        let [a, mut b] = pair_with(|builder| builder.send_depth(50).recv_depth(37));
        let message = |n: u32| pattern(1 + n as usize % 300, n as u8);
        let (crate::Side { node, peer }, (free, bufs)) = (a, std::sync::mpsc::channel());
        let (mut cq, (mut sender, _receiver)) = (node.cq, node.qp.split());
        node.pd.alloc(50 * 300).unwrap().into_bufs(300).unwrap().into_iter().for_each(|buf| free.send(buf).unwrap());
        thread::scope(|scope| {
            scope.spawn(move || {
                for (n, mut buf) in (0..COUNT).zip(bufs) {
                    buf.set_len(message(n).len()).unwrap();
                    buf.copy_from_slice(&message(n));
                    sender.post(Request::send_to(buf, &peer).immediate(n).token(n.into())).unwrap();
                }
                sender
            });
            scope.spawn(move || {
                for _ in 0..COUNT {
                    let done = cq.wait_one(PATIENCE).unwrap();
                    done.status().unwrap();
                    assert_eq!(bytes(&done), message(done.token() as u32));
                    let _ = free.send(done.into_bufs().next().unwrap());
                }
            });
            (0..37).for_each(|_| b.node.qp.recv(b.buf(&[0; 300]), 0).unwrap());
            let mut seen = vec![false; COUNT as usize];
            for _ in 0..COUNT {
                let done = b.node.done();
                let n = done.immediate().unwrap();
                assert!(bytes(&done) == message(n) && !std::mem::replace(&mut seen[n as usize], true));
                b.node.qp.recv(done.into_bufs(), 0).unwrap();
            }
        });
    });
}

/// Destroying the address handle would flush the request.
#[test]
fn a_destination_outlives_its_requests() {
    on_efa(|| {
        let [mut a, mut b] = [0, 1].map(|number| scalable(number, |builder| builder));
        let handles = || model::count("efa_0", None)["ah"];
        a.qp.send_to(a.buf(b"late"), &destination(&a, &b), 0).unwrap();
        assert_eq!(handles(), 1);
        b.qp.recv(b.buf(b"...."), 0).unwrap();
        a.succeeds();
        assert_eq!(bytes(&b.done()), b"late");
        drop(destination(&a, &b));
        assert_eq!(handles(), 0);
    });
}
