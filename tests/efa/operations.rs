//! SEND, READ and WRITE on SRD move the right bytes.

use rdma_verbs::*;

use crate::support::model::on_efa;
use crate::support::pair::{bytes, contents, ended, pattern};
use crate::support::path::OnPath;
use crate::{destination, has_write, pair, pair_with, scalable};

#[test]
fn a_send_takes_every_kind_of_data() {
    on_efa(|| {
        let [mut a, mut b] = pair_with(|builder| builder.max_send_sge(2).max_recv_sge(2));
        let (pd, long) = (a.pd.clone(), pattern(8928, 1));
        let buf = |bytes: &[u8]| crate::support::pair::buf(&pd, bytes);
        let frozen = pd.register(b"frozen".to_vec()).unwrap().freeze(Access::empty()).unwrap();
        let frozen = a.qp.attach(&frozen).unwrap();
        let expected: [&[u8]; 6] = [&long, b"inline", b"in two", b"head frozen", b"", b""];
        macro_rules! requests {
            ($post:ident on $target:expr, $to:expr) => {
                $target.$post(Request::send_to(buf(&long), $to).immediate(0)).unwrap();
                $target.$post(Request::send_to(b"inline", $to).immediate(1).signalled(false)).unwrap();
                $target.$post(Request::send_to([b"in ", b"two"], $to).immediate(2)).unwrap();
                $target.$post(Request::send_to((buf(b"head "), frozen.span(..).unwrap()), $to).immediate(3)).unwrap();
                $target.$post(Request::send_to((), $to).immediate(4)).unwrap();
                $target.$post(Request::send_to(buf(b""), $to).immediate(5)).unwrap();
            };
        }
        for batched in [false, true] {
            for _ in expected {
                b.node.qp.recv([b.buf(&[0; 3]), b.buf(&[0; 9000])], 0).unwrap();
            }
            if batched {
                a.node
                    .qp
                    .batch(|batch| {
                        requests!(push on batch, &a.peer);
                        Ok(())
                    })
                    .unwrap();
            } else {
                requests!(post on a.node.qp, &a.peer);
            }
            let mut arrived: Vec<_> = (0..6).map(|_| b.node.done()).collect();
            arrived.sort_by_key(Completion::immediate);
            assert_eq!(arrived.iter().map(bytes).collect::<Vec<_>>(), expected);
            // Even the one that was to go unsignalled has its own.
            (0..6).for_each(|_| assert_eq!(a.node.done().requests(), 1));
        }
    });
}

#[test]
fn a_read_into_one_buf_is_checked_alone_and_in_a_batch() {
    on_efa(|| {
        let ([mut a, b], data) = (pair(), pattern(20_000, 3));
        let source = b.shared(&data, Access::REMOTE_READ);
        let (own, other) = (a.pd.clone(), a.pd.context().alloc_pd().unwrap());
        for in_batch in [false, true] {
            let mut read = |pd: &Pd, capacity, len| {
                let mut buf = crate::support::pair::buf(pd, &vec![0; capacity]);
                buf.set_len(len).unwrap();
                let (qp, read) = (&mut a.node.qp, Request::read(buf, source.remote()).to(&a.peer));
                let posted = if in_batch { qp.batch(|batch| batch.push(read)) } else { qp.post(read) };
                posted.map(|()| bytes(&a.node.done())).map_err(|refused| (refused.error.kind(), refused.value.count()))
            };
            // The larger capacity is more than a SEND can carry.
            for capacity in [100, 30_000] {
                assert_eq!(read(&own, capacity, 0), Ok(Vec::new()));
                assert_eq!(read(&own, capacity, 7), Ok(data[..7].to_vec()));
                assert_eq!(read(&other, capacity, 7), Err((ErrorKind::InvalidInput, 1)));
            }
            assert!(read(&own, 30_000, 20_000) == Ok(data.clone()));
            assert_eq!(read(&own, 30_000, 20_001), Err((ErrorKind::OutOfBounds, 1)));
        }
    });
}

#[test]
fn a_read_fills_a_buf_or_a_span() {
    on_efa(|| {
        let ([mut a, b], data) = (pair(), pattern(300_000, 2));
        let source = b.pd.register(data.clone()).unwrap().freeze(Access::REMOTE_READ).unwrap();
        a.node.qp.post(Request::read(a.buf(&[0; 300_000]), source.remote()).to(&a.peer).token(5)).unwrap();
        let done = a.node.done();
        assert_eq!((done.op(), done.token()), (Op::Read, 5));
        assert!(bytes(&done) == data);

        let sink = a.qp.attach(&a.pd.alloc_for_reads(1000).unwrap()).unwrap();
        let read = |at: usize| Ok::<_, Error>(Request::read(sink.span(at..at + 100)?, source.remote().slice(at..)?));
        a.node.qp.batch(|batch| (0..10).try_for_each(|n| batch.push(read(100 * n)?.to(&a.peer)))).unwrap();
        a.node.qp.post(Request::read((), source.remote()).to(&a.peer)).unwrap();
        (0..11).for_each(|_| a.node.succeeds());
        assert_eq!(contents(&sink), data[..1000]);
    });
}

#[test]
fn a_write_lands_before_its_immediate_is_reported() {
    on_efa(|| {
        let ([mut a, mut b], data) = (pair(), pattern(300_000, 3));
        if !has_write(&mut a) {
            return;
        }
        let target = b.pd.alloc_shared(data.len(), Access::REMOTE_WRITE).unwrap();
        b.node.qp.recv((), 8).unwrap();
        a.node.qp.post(Request::write(a.buf(&data), target.remote()).immediate(0x0102_0304).to(&a.peer)).unwrap();
        let notice = b.node.done();
        assert_eq!((notice.token(), notice.immediate(), notice.written()), (8, Some(0x0102_0304), Some(300_000)));
        assert!(contents(&target) == data);
        assert!(bytes(&a.node.done()) == data);

        b.node.qp.recv(b.buf(b"untouched"), 9).unwrap();
        a.node.qp.post(Request::write((), target.remote()).immediate(1).to(&a.peer)).unwrap();
        let notice = b.node.done();
        assert_eq!((notice.written(), bytes(&notice)), (Some(0), Vec::new()));
    });
}

#[test]
fn a_batch_reaches_several_peers() {
    on_efa(|| {
        let [mut a, _] = pair();
        if !has_write(&mut a) {
            return;
        }
        let mut peers = [1, 2, 3].map(|number| scalable(number, |builder| builder));
        let _ways_back = peers.each_ref().map(|peer| destination(peer, &a));
        let ways = peers.each_ref().map(|peer| destination(&a, peer));
        let targets = peers.each_ref().map(|peer| peer.shared(b"....", Access::REMOTE_READ | Access::REMOTE_WRITE));
        for with_immediate in [false, true] {
            let writes = (0..3).map(|n| {
                let write = Request::write(a.buf(&[n as u8 + u8::from(with_immediate); 4]), targets[n].remote());
                if with_immediate { write.immediate(n as u32) } else { write }.to(&ways[n])
            });
            let writes: Vec<_> = writes.collect();
            peers.iter_mut().for_each(|peer| peer.qp.recv((), 0).unwrap());
            a.node.qp.batch(|batch| writes.into_iter().try_for_each(|write| batch.push(write))).unwrap();
            ended(&mut a.node.cq, 3).iter().for_each(|done| done.status().unwrap());
            (0..3).for_each(|n| assert_eq!(contents(&targets[n]), [n as u8 + u8::from(with_immediate); 4]));
        }
        assert_eq!(peers.map(|mut peer| peer.done().immediate()), [Some(0), Some(1), Some(2)]);
    });
}

#[test]
fn an_extended_queue_reports_the_same() {
    on_efa(|| {
        let context = crate::open(0);
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(32).build_extended::<()>().unwrap());
        let mut qp = pd.qp().scalable().build(&cq, &cq).unwrap();
        let itself = qp.destination_of(&qp.endpoint().unwrap()).unwrap();
        qp.recv(pd.alloc(8).unwrap().into_buf().unwrap(), 0).unwrap();
        qp.post(Request::send_to(b"ex", &itself).immediate(4)).unwrap();
        let both = [(); 2].map(|()| crate::support::pair::next(&mut cq));
        assert!(both.iter().any(|done| (done.immediate(), bytes(done)) == (Some(4), b"ex".into())));
    });
}
