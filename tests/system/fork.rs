//! A forked child cannot use its parent's queues.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;

#[test]
fn a_forked_child_can_neither_poll_nor_post() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let (mut srq, events) = (server.pd.srq(4).build().unwrap(), server.pd.context().events().unwrap());
        (0..2).for_each(|token| server.qp.recv(server.buf(&[0; 8]), token).unwrap());
        assert!(server.cq.wait(Duration::ZERO).unwrap().is_empty());
        client.qp.send(b"before", 0).unwrap();
        client.succeeds();
        assert!(readable(server.cq.fd().unwrap(), PATIENCE));
        // SAFETY: no other thread holds a lock, and the child leaves by `_exit`.
        let pid = unsafe { libc::fork() };
        if pid == 0 {
            let child = std::panic::AssertUnwindSafe(|| {
                let (kind, words) = (ErrorKind::InvalidInput, &["forked child"]);
                fails(client.qp.send(b"child", 0), kind, words);
                fails(client.qp.batch(|batch| batch.push(Request::send(b"child"))), kind, words);
                fails(server.qp.recv((), 0), kind, words);
                fails(srq.recv((), 0), kind, words);
                fails(events.wait(Duration::ZERO), kind, words);
                fails(server.pd.qp().build(&server.cq, &server.cq), kind, words);
                fails(srq.set_limit(1), kind, words);
                drop(server.qp);
                fails(server.cq.poll(), kind, words);
                fails(server.cq.wait(Duration::ZERO), kind, words);
            });
            // SAFETY: the call takes no pointer.
            unsafe { libc::_exit(std::panic::catch_unwind(child).is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is writable.
        assert_eq!((unsafe { libc::waitpid(pid, &mut status, 0) }, status), (pid, 0));
        client.qp.send(b"after", 0).unwrap();
        assert_eq!([bytes(&server.done()), bytes(&server.done())], [&b"before"[..], b"after"]);
    }
}
