//! SEND, WRITE and READ move the right bytes, and hand their buffers back.

use rdma_verbs::{Access, ErrorKind, Op, Request};

use crate::support::devices;
use crate::support::pair::{PATIENCE, pattern};

#[test]
fn send_write_and_read_move_their_bytes() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        server.qp.recv(server.buf(&[0; 100]), 1).unwrap();
        client.qp.send(client.buf(b"hello"), 2).unwrap();
        let received = server.done();
        assert_eq!((received.op(), received.token(), received.received()), (Op::Recv, 1, 5));
        assert_eq!(&*received.into_bufs().next().unwrap(), b"hello");
        assert_eq!(client.done().token(), 2);

        let bytes = pattern(100_000, 1);
        let target = server.pd.alloc_shared(bytes.len(), Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        let sink = client.qp.attach(&client.pd.alloc_shared(bytes.len(), Access::REMOTE_WRITE).unwrap()).unwrap();
        client.qp.write(client.buf(&bytes), target.remote(), 3).unwrap();
        client.qp.read(sink.span(..).unwrap(), target.remote(), 4).unwrap();
        assert_eq!((client.done().op(), client.done().op()), (Op::Write, Op::Read));
        let mut read = vec![0; bytes.len()];
        sink.read_at(0, &mut read).unwrap();
        assert!(read == bytes, "{}", device.name);
    }
}

#[test]
fn a_batch_of_unsignalled_sends_completes_in_order() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        for token in 0..8 {
            server.qp.recv(server.buf(&[0; 4]), token).unwrap();
        }
        let bufs: Vec<_> = (0..8).map(|n| client.buf(&[n; 3])).collect();
        let push_all = |batch: &mut rdma_verbs::Batch<_>| {
            (0..).zip(bufs).try_for_each(|(n, buf)| batch.push(Request::send(buf).token(n).signalled(n == 7)))
        };
        client.qp.batch(push_all).unwrap();
        let sent = client.done();
        assert_eq!((sent.token(), sent.requests(), sent.bufs().iter().count()), (7, 8, 8));
        for (n, buf) in (0..).zip(sent.into_bufs()) {
            let received = server.done();
            assert_eq!((received.token(), &*buf), (u64::from(n), &[n; 3][..]));
            assert_eq!(&*received.into_bufs().next().unwrap(), [n; 3]);
        }
    }
}

#[test]
fn a_disconnect_returns_every_buffer() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        for token in 0..8 {
            server.qp.recv(server.buf(&[0; 4]), token).unwrap();
        }
        client.qp.post(Request::send(client.buf(b"last")).signalled(false).token(9)).unwrap();
        assert_eq!(server.done().token(), 0);
        client.id.disconnect().unwrap();
        assert_eq!(&*client.next().into_bufs().next().unwrap(), b"last");
        assert!(server.id.wait_disconnected(PATIENCE).unwrap());
        for token in 1..8 {
            let flushed = server.next();
            assert_eq!((flushed.op(), flushed.token()), (Op::Recv, token));
            assert_eq!(flushed.status().unwrap_err().kind(), ErrorKind::QpFailed);
            assert_eq!(flushed.into_bufs().count(), 1);
        }
        let refused = server.qp.recv(server.buf(&[0]), 0).unwrap_err();
        assert_eq!((refused.kind(), refused.value.count()), (ErrorKind::QpFailed, 1));
    }
}
