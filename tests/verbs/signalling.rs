//! An unsignalled request ends with the next signalled one.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;

#[test]
fn unsignalled_buffers_wait_for_the_next_signalled_request_and_keep_their_order() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let target = server.sink(5);
        let write = |end: &End, at: u8| {
            Request::write(end.buf(&[at + 1]), target.remote().slice(usize::from(at)..).unwrap()).token(at.into())
        };
        let [first, second, third, fourth, last] = [0, 1, 2, 3, 4].map(|at| write(&client, at).signalled(at == 4));
        client.qp.post(first).unwrap();
        client.qp.batch(|batch| batch.push(second).and_then(|()| batch.push(third))).unwrap();
        client.qp.post(fourth).unwrap();
        eventually("the WRITEs land", || contents(&target) == [1, 2, 3, 4, 0]);
        assert!(client.cq.wait(Duration::ZERO).unwrap().is_empty());
        client.qp.post(last).unwrap();
        let done = client.done();
        assert_eq!((done.token(), done.requests(), bytes(&done)), (4, 5, vec![1, 2, 3, 4, 5]));
    }
}

#[test]
fn a_request_is_signalled_once_half_the_depth_has_gone_unsignalled() {
    for device in devices() {
        for (depth, run) in [(1, 1), (2, 2), (7, 4), (16, 9)] {
            let (mut client, server) = device.pair_with(|qp| qp.send_depth(depth));
            let target = server.sink(1);
            let write = |token| Request::write(b"x", target.remote()).token(token).signalled(false);
            for batched in [false, true, false, true] {
                if batched {
                    client.qp.batch(|batch| (1..=run).try_for_each(|token| batch.push(write(token)))).unwrap();
                } else {
                    (1..=run).for_each(|token| client.qp.post(write(token)).unwrap());
                }
                let done = client.done();
                assert_eq!((done.token(), u64::from(done.requests())), (run, run), "at a depth of {depth}");
            }
        }
    }
}

#[test]
fn siw_signals_requests_from_4_kib_on() {
    for device in devices().into_iter().filter(|device| device.name.starts_with("siw")) {
        let (mut client, server) = device.pair();
        let target = server.sink(4096);
        for len in [4095, 4096] {
            client.qp.post(Request::write(client.buf(&pattern(len, 1)), target.remote()).signalled(false)).unwrap();
        }
        assert!(client.done().bufs().iter().map(|buf| buf.len()).eq([4095, 4096]));
    }
}

#[test]
fn a_failed_unsignalled_request_is_reported_with_none_after_it() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let (mut client, server) = device.pair();
        let closed = server.shared(b"kept", Access::REMOTE_READ);
        client.qp.post(Request::write(client.buf(b"lost"), closed.remote()).signalled(false).token(7)).unwrap();
        let done = client.next();
        fails(done.status(), ErrorKind::RemoteAccess, &["WRITE"]);
        assert_eq!((done.token(), bytes(&done), contents(&closed)), (7, b"lost".to_vec(), b"kept".to_vec()));
    }
}

#[test]
fn unsignalled_buffers_come_with_an_atomic_or_a_loan() {
    for device in devices_with(Features::ATOMICS | Features::WINDOWS_TYPE_2) {
        let (mut client, server) = device.pair();
        let target = server.shared(&[0; 8], Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let write = |end: &End| Request::write(end.buf(b"12345678"), target.remote()).signalled(false);
        client.qp.post(write(&client)).unwrap();
        client.qp.post(Request::fetch_add(client.buf(&[0; 8]), target.remote(), 1)).unwrap();
        let done = client.done();
        assert_eq!((done.op(), done.requests(), bytes(&done)), (Op::FetchAdd, 2, b"1234567812345678".to_vec()));

        client.qp.post(write(&client)).unwrap();
        let window = client.pd.alloc_mw(MwType::Two).unwrap();
        let loan = client.qp.lend(window, client.buf(b"lent"), Access::REMOTE_READ, 0).unwrap();
        let done = client.done();
        assert_eq!((done.op(), done.requests(), bytes(&done)), (Op::Lend, 2, b"12345678".to_vec()));
        assert_eq!(&*loan.reclaim().unwrap().0, b"lent");
    }
}

#[test]
fn unsignalled_datagrams_keep_their_address_handle() {
    for device in devices_with(Features::UNRELIABLE) {
        let [mut a, mut b] = [(); 2].map(|()| node(&device.open(), |qp| qp.datagram()));
        for n in 0..3 {
            let ah = a.pd.create_ah(&a.qp.path_to(&b.qp.endpoint().unwrap()).unwrap()).unwrap();
            let to = a.qp.destination(&ah, b.qp.number(), b.qp.qkey()).unwrap();
            b.qp.recv(b.buf(&[9]), 0).unwrap();
            a.qp.post(Request::send_to(a.buf(&[n]), &to).signalled(n == 2)).unwrap();
        }
        (0..3).for_each(|n| assert_eq!(bytes(&b.done()), [n]));
        assert_eq!(bytes(&a.done()), [0, 1, 2]);
    }
}

#[test]
fn unsignalled_requests_with_none_after_them_come_back_when_the_queue_pair_ends() {
    for device in devices() {
        for dropped in [false, true] {
            let (mut client, server) = device.pair();
            let target = server.sink(1);
            let [a, b, c] = [1, 2, 3].map(|n| Request::write(client.buf(&[n]), target.remote()).signalled(false));
            client.qp.post(a).unwrap();
            client.qp.batch(|batch| batch.push(b).and_then(|()| batch.push(c))).unwrap();
            eventually("the WRITEs land", || contents(&target) == [3]);
            let _kept = (!dropped).then_some(client.qp).inspect(|qp| qp.fail());
            let back = ended(&mut client.cq, 3);
            assert!(back.iter().all(|done| done.code() == Status::FLUSHED), "{back:?}");
            assert_eq!(back.iter().flat_map(bytes).collect::<Vec<_>>(), [1, 2, 3]);
            assert!(client.cq.poll().unwrap().next().is_none());
        }
    }
}

/// The device's entry for a failed unsignalled request yields no completion, which must not pass for an empty queue.
#[test]
fn polling_until_nothing_comes_gets_back_every_buffer_of_a_dropped_queue_pair() {
    for device in devices() {
        for signalled_before in [false, true] {
            let (mut client, server) = device.pair();
            let target = server.sink(1);
            let nowhere = RemoteSlice::new(8, 1, target.remote().rkey()).unwrap();
            client.qp.post(Request::write(client.buf(&[1]), target.remote()).signalled(signalled_before)).unwrap();
            client.qp.post(Request::write(client.buf(&[2]), nowhere).signalled(false)).unwrap();
            eventually("the WRITE is refused", || {
                client.qp.query().unwrap().state == QpState::ERROR || client.id.is_disconnected().unwrap()
            });
            drop(client.qp);
            let mut back = Vec::new();
            while let Some(done) = client.cq.poll().unwrap().next() {
                back.extend(bytes(&done));
            }
            assert_eq!(back, [1, 2], "on {}", device.name);
        }
    }
}

/// Request `n` WRITEs its number to word `n` of the peer, or is a READ.
struct Mix {
    random: fastrand::Rng,
    free: Vec<Buf>,
    /// For each request that has been posted: how many buffers it has, until it has ended.
    held: Vec<Option<usize>>,
    expected: Vec<u8>,
}

impl Mix {
    fn push<'a>(
        &mut self,
        batch: &mut Batch<'_, 'a, Reliable>,
        sink: &'a Attached<Shared>,
        to: RemoteSlice,
    ) -> Result<(), PostError> {
        let (token, segments) = (self.held.len() as u64, self.random.usize(..3));
        let (to, word) = (to.slice(4 * token as usize..)?, (token as u32).to_be_bytes());
        if segments == 0 {
            batch.push(Request::read(sink.span(..)?, to).token(token))?;
        } else {
            let mut bufs = self.free.split_off(self.free.len() - segments);
            bufs.iter_mut().zip(word.chunks(4 / segments)).for_each(|(buf, part)| buf.set(part).unwrap());
            batch.push(Request::write(bufs, to).token(token).signalled(self.random.u8(..5) == 0))?;
        }
        self.held.push(Some(segments));
        self.expected.extend(if segments == 0 { [0; 4] } else { word });
        Ok(())
    }

    fn retire(&mut self, done: Completion) {
        let last = done.token() as usize;
        let mut expected = Vec::new();
        for token in last + 1 - done.requests() as usize..=last {
            if self.held[token].take().expect("a request ended twice") > 0 {
                expected.extend((token as u32).to_be_bytes());
            }
        }
        assert_eq!(bytes(&done), expected);
        // Were the device still to read them, the peer would get this.
        for mut buf in done.into_bufs() {
            buf.fill(0xff);
            self.free.push(buf);
        }
    }
}

#[test]
fn any_mix_of_signalling_batches_and_reads_never_stalls_and_ends_each_request_once() {
    const COUNT: usize = 400;
    for device in devices() {
        for depth in [1, 2, 3, 8, 33] {
            let (mut client, server) = device.pair_with(|qp| qp.send_depth(depth).max_send_sge(2));
            let target = server.shared(&[0; 4 * (COUNT + 16)], Access::REMOTE_READ | Access::REMOTE_WRITE);
            let (sink, free) = (client.sink(4), client.pd.alloc(4 * 70).unwrap().into_bufs(4).unwrap());
            let random = fastrand::Rng::with_seed(depth.into());
            let mut mix = Mix { random, free, held: Vec::new(), expected: Vec::new() };
            while mix.held.len() < COUNT {
                let size = mix.random.u8(1..8);
                let pushed =
                    client.qp.batch(|batch| (0..size).try_for_each(|_| mix.push(batch, &sink, target.remote())));
                if let Err(refused) = pushed {
                    assert_eq!(refused.kind(), ErrorKind::QueueFull);
                    mix.free.extend(refused.value);
                    mix.retire(client.done());
                }
            }
            let last = mix.held.len() as u64;
            while client.qp.read(sink.span(..).unwrap(), target.remote(), last).is_err() {
                mix.retire(client.done());
            }
            mix.held.push(Some(0));
            while mix.held.iter().any(Option::is_some) {
                mix.retire(client.done());
            }
            assert!(mix.free.len() == 70 && contents(&target).starts_with(&mix.expected), "at a depth of {depth}");
        }
    }
}

#[test]
fn a_batch_that_is_cut_short_signals_its_last_request() {
    for device in devices() {
        let (mut client, server) = device.pair_with(|qp| qp.send_depth(16));
        let target = server.sink(20);
        let write =
            |at: u64| Request::write(b"x", target.remote().slice(at as usize..).unwrap()).token(at).signalled(false);
        client.qp.post(write(0)).unwrap();
        let posted = client.qp.batch(|batch| (1..20).try_for_each(|at| batch.push(write(at))));
        fails(posted, ErrorKind::QueueFull, &["send queue is full"]);
        assert_eq!(client.qp.in_flight(), 16);
        let ended = [(); 2].map(|()| client.cq.wait_one(PATIENCE).unwrap()).map(|done| (done.token(), done.requests()));
        assert_eq!((ended, client.qp.in_flight()), ([(8, 9), (15, 7)], 0));
        eventually("the WRITEs land", || contents(&target) == *b"xxxxxxxxxxxxxxxx\0\0\0\0");
        fails(client.cq.wait_one(Duration::from_millis(1)), ErrorKind::TimedOut, &["1ms"]);
    }
}
