//! Awkward orders of events, in which the crate must still keep its promises.

use std::sync::atomic::Ordering;
use std::time::Duration;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;

#[test]
fn a_read_under_way_sees_nothing_that_is_written_after_a_thaw() {
    const LEN: usize = 8 << 20;
    for device in devices() {
        for own_memory in [false, true] {
            let (mut reader, owner) = device.pair();
            let mut mr =
                if own_memory { owner.pd.register(vec![0; LEN]).unwrap() } else { owner.pd.alloc(LEN).unwrap() };
            mr[..8].fill(1);
            mr[LEN - 8..].fill(2);
            let (address, sink, frozen) = (mr.as_ptr(), reader.sink(LEN), mr.freeze(Access::REMOTE_READ).unwrap());
            let word = |at: usize| sink.words()[at / 8].load(Ordering::Relaxed).to_ne_bytes();
            reader.qp.read(sink.span(..).unwrap(), frozen.remote(), 0).unwrap();
            eventually("the READ begins", || word(0) == [1; 8]);

            let mut mr = frozen.thaw().unwrap();
            assert_eq!((mr[0], mr[LEN - 1]), (1, 2));
            mr[LEN - 8..].copy_from_slice(b"a secret");
            // A device may as well break the READ off.
            drop(reader.next());
            assert!([[0; 8], [2; 8]].contains(&word(LEN - 8)), "{} read {:?}", device.name, word(LEN - 8));
            if own_memory {
                let memory: Vec<u8> = mr.into_memory().unwrap();
                assert_eq!((memory.as_ptr(), &memory[LEN - 8..]), (address, &b"a secret"[..]));
            }
        }
    }
}

/// rxe's kernel driver follows a null pointer when a closed window of type 2 is closed again.
#[test]
fn a_window_is_not_closed_twice() {
    for device in devices_with(Features::WINDOWS_TYPE_2 | Features::SEND_WITH_INVALIDATE) {
        let (mut borrower, mut lender) = device.pair();
        let (mut window, mut buf) = (lender.pd.alloc_mw(MwType::Two).unwrap(), lender.buf(b"...."));
        for (by_peer, word) in [(false, b"ours"), (true, b"peer")] {
            let loan = lender.qp.lend(window, buf, Access::REMOTE_WRITE, 0).unwrap();
            lender.succeeds();
            borrower.qp.write(word, loan.remote(), 0).unwrap();
            borrower.succeeds();
            if by_peer {
                lender.qp.recv(lender.buf(&[0; 4]), 0).unwrap();
                borrower.qp.post(Request::send(b"done").invalidate(loan.remote().rkey())).unwrap();
            } else {
                lender.qp.recall(&loan, 0).unwrap();
                fails(lender.qp.recall(&loan, 0), ErrorKind::InvalidInput, &["already"]);
            }
            lender.succeeds();
            fails(lender.qp.recall(&loan, 0), ErrorKind::InvalidInput, &["already"]);
            let back = loan.reclaim().unwrap();
            (buf, window) = (back.0, back.1.expect("a window that is known to be closed is kept"));
            assert_eq!(*buf, *word);
        }
    }
}

#[test]
fn a_batch_survives_a_failure_a_poll_and_a_panic_inside_it() {
    for device in devices() {
        let (End { qp, mut cq, pd, id: _id }, peer) = device.pair();
        let target = peer.shared(&[0; 8], Access::REMOTE_WRITE);
        let (mut send, recv) = qp.split();
        let mut bufs = pd.alloc(5 * 8).unwrap().into_bufs(8).unwrap();
        let mut posted: Vec<_> = bufs.iter().map(|buf| buf.as_ptr()).collect();
        let mut write = |signalled| Request::write(bufs.pop().unwrap(), target.remote()).signalled(signalled);
        send.post(write(false)).unwrap();
        let (mut back, mut requests) = (Bufs::default(), 0);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            send.batch::<()>(|batch| {
                batch.push(write(false))?;
                batch.push(write(true))?;
                batch.push(write(true))?;
                batch.push(write(false))?;
                recv.fail();
                for _ in 0..3 {
                    for done in cq.poll()? {
                        requests += done.requests();
                        back.put(done.into_bufs());
                    }
                }
                std::panic::resume_unwind(Box::new(()))
            })
        }));
        assert!(outcome.is_err());
        ended(&mut cq, 5 - requests).into_iter().for_each(|done| back.put(done.into_bufs()));
        drop((send, recv));
        assert!(cq.wait(Duration::ZERO).unwrap().next().is_none());
        let mut returned: Vec<_> = back.iter().map(|buf| buf.as_ptr()).collect();
        posted.sort();
        returned.sort();
        assert_eq!(returned, posted);
    }
}
