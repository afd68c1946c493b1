//! SEND, WRITE and READ move the right bytes, and hand their buffers back.

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;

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
        server.id.wait_disconnected(PATIENCE).unwrap();
        for token in 1..8 {
            let flushed = server.next();
            assert_eq!((flushed.op(), flushed.token()), (Op::Recv, token));
            fails(flushed.status(), ErrorKind::QpFailed, &["a receive", "the connection had ended"]);
            assert_eq!(flushed.into_bufs().count(), 1);
        }
        let refused = fails(server.qp.recv(server.buf(&[0]), 0), ErrorKind::QpFailed, &["disconnected"]);
        assert_eq!(refused.value.count(), 1);
    }
}

#[test]
fn segments_of_unequal_lengths_arrive_whole_and_in_order() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.max_send_sge(3).max_recv_sge(3));
        for parts in [[&b"a"[..], b"bcd", b"efghi"], [b"abcde", b"fgh", b"i"]] {
            server.qp.recv(server.buf(&[0; 64]), 0).unwrap();
            client.qp.send(parts.map(|part| client.buf(part)), 0).unwrap();
            assert_eq!(bytes(&server.done()), b"abcdefghi");
            assert!(client.done().bufs().iter().map(|buf| &**buf).eq(parts));

            server.qp.recv([2, 4, 50].map(|len| server.buf(&vec![0; len])), 0).unwrap();
            client.qp.send(parts, 0).unwrap();
            let scattered = server.done();
            assert_eq!(scattered.received(), 9);
            assert!(scattered.bufs().iter().map(|buf| &**buf).eq([&b"ab"[..], b"cdef", b"ghi"]));
            assert!(client.done().bufs().is_empty());

            let (target, sink) =
                (server.shared(&[b'.'; 11], Access::REMOTE_WRITE | Access::REMOTE_READ), client.sink(11));
            let parts: Vec<_> = parts.iter().map(|part| client.buf(part)).collect();
            client.qp.write(parts, target.remote().slice(1..).unwrap(), 0).unwrap();
            client.qp.read(sink.span(..).unwrap(), target.remote(), 0).unwrap();
            assert_eq!((client.done().bufs().iter().count(), client.done().op()), (3, Op::Read));
            assert_eq!(contents(&sink), b".abcdefghi.");
        }
    }
}

#[test]
fn buffers_and_spans_mix_in_one_message_and_empty_ones_do_not_count() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.max_send_sge(2).max_recv_sge(2));
        let frozen = client.pd.register(b"0123456789".to_vec()).unwrap().freeze(Access::empty()).unwrap();
        let (body, landing) = (client.qp.attach(&frozen).unwrap(), server.sink(6));
        server.qp.recv((server.buf(&[0; 4]), landing.span(1..).unwrap()), 0).unwrap();
        client.qp.send(([client.buf(b""), client.buf(b"head")], body.span(7..).unwrap()), 0).unwrap();
        let received = server.done();
        assert_eq!((received.received(), bytes(&received)), (7, b"head".to_vec()));
        assert_eq!(contents(&landing), [0, b'7', b'8', b'9', 0, 0]);
        assert_eq!(client.done().bufs().iter().count(), 2);
    }
}

#[test]
fn messages_around_packet_and_page_sizes_fill_their_receives_exactly() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        for len in [1, 2, 3, 255, 1023, 1024, 1025, 4095, 4096, 4097, 8193, 65_537] {
            let (before, rest) = server.buf(&vec![0xee; len + 6]).split_at(3).unwrap();
            let (exact, after) = rest.split_at(len).unwrap();
            server.qp.recv(exact, 0).unwrap();
            client.qp.send(client.buf(&pattern(len, 7)), 0).unwrap();
            assert!(bytes(&server.done()) == pattern(len, 7), "{len} bytes on {}", device.name);
            assert_eq!((&*before, &*after), (&[0xee; 3][..], &[0xee; 3][..]));
            client.succeeds();
        }
    }
}

#[test]
fn writes_and_reads_reach_each_edge_of_a_region_and_cross_its_pages() {
    const SIZE: usize = 2 * 4096 + 3;
    for device in devices() {
        let (mut client, server) = device.pair();
        let (target, sink) = (server.shared(&[0; SIZE], Access::REMOTE_READ | Access::REMOTE_WRITE), client.sink(SIZE));
        let mut model = vec![0; SIZE];
        for (seed, range) in (1..).zip([0..1, SIZE - 1..SIZE, 4095..4097, 1..SIZE - 1, 4096..SIZE, 0..SIZE]) {
            let (data, remote) = (pattern(range.len(), seed), target.remote());
            let remote = remote.slice(range.clone()).unwrap();
            // The allocator's memory is at no particular place in a page.
            client.qp.write(client.pd.register(data.clone()).unwrap().into_buf().unwrap(), remote, 0).unwrap();
            client.qp.read(sink.span(range.clone()).unwrap(), remote, 0).unwrap();
            (0..2).for_each(|_| client.succeeds());
            model[range.clone()].copy_from_slice(&data);
            assert!(contents(&target) == model && contents(&sink) == model, "{range:?} on {}", device.name);
        }
    }
}

#[test]
fn requests_of_no_bytes_complete() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let target = server.shared(b"kept", Access::REMOTE_READ | Access::REMOTE_WRITE);
        server.qp.recv(server.buf(b"stale"), 0).unwrap();
        server.qp.recv((), 1).unwrap();
        client.qp.send((), 0).unwrap();
        client.qp.send(b"", 1).unwrap();
        client.qp.write((), target.remote(), 2).unwrap();
        client.qp.read((), target.remote(), 3).unwrap();
        assert_eq!([(); 4].map(|()| client.done().token()), [0, 1, 2, 3]);
        for token in 0..2 {
            let done = server.done();
            assert_eq!((done.token(), done.received(), bytes(&done)), (token, 0, vec![]));
        }
        assert_eq!(contents(&target), b"kept");
    }
}

#[test]
fn an_empty_read_takes_nothing_from_the_requests_that_had_its_place() {
    for device in devices() {
        let (mut client, server) = device.pair_with(|qp| qp.send_depth(2));
        let (source, sink) = (server.shared(b"filled", Access::REMOTE_READ), client.sink(6));
        for _ in 0..8 {
            client.qp.read(sink.span(..).unwrap(), source.remote(), 0).unwrap();
            client.succeeds();
        }
        sink.write_at(0, b"mine!!").unwrap();
        client.qp.read((), source.remote(), 0).unwrap();
        client.qp.batch(|batch| batch.push(Request::read(sink.span(..0)?, source.remote()))).unwrap();
        (0..2).for_each(|_| client.succeeds());
        assert_eq!(contents(&sink), b"mine!!");
    }
}

#[test]
fn inline_data_of_every_length_is_copied_during_the_call() {
    for device in devices() {
        let most = device.open().alloc_pd().unwrap().max_inline().unwrap();
        let (mut client, mut server) = device.pair_with(|qp| qp.max_inline(most));
        let mut into = Bufs::from(server.buf(&[0; 4096]));
        for len in (1..=80).chain([most]).filter(|&len| len <= most) {
            server.qp.recv(into, 0).unwrap();
            let mut data = pattern(len, 3);
            client.qp.send(&data[..], 0).unwrap();
            data.fill(0);
            let done = server.done();
            assert_eq!(bytes(&done), pattern(len, 3));
            into = done.into_bufs();
            client.succeeds();
        }
    }
}

#[test]
fn a_hundred_thousand_unsignalled_sends_pass_a_depth_of_16() {
    const COUNT: u64 = 100_000;
    const RECEIVES: u64 = 512;
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.send_depth(16).recv_depth(RECEIVES as u32));
        for buf in server.pd.alloc(8 * RECEIVES as usize).unwrap().into_bufs(8).unwrap() {
            server.qp.recv(buf, 0).unwrap();
        }
        let (mut sent, mut retired, mut arrived) = (0u64, 0, 0u64);
        while arrived < COUNT {
            while sent < COUNT.min(arrived + RECEIVES) {
                match client.qp.post(Request::send(&sent.to_be_bytes()).token(sent).signalled(false)) {
                    Ok(()) => sent += 1,
                    Err(refused) => {
                        assert_eq!(refused.kind(), ErrorKind::QueueFull);
                        let done = client.done();
                        retired += u64::from(done.requests());
                        assert_eq!(done.token() + 1, retired);
                    }
                }
            }
            while arrived < sent {
                let done = server.done();
                assert_eq!(bytes(&done), arrived.to_be_bytes());
                server.qp.recv(done.into_bufs(), 0).unwrap();
                arrived += 1;
            }
        }
    }
}

#[test]
fn a_read_is_not_handed_back_early_by_a_later_write() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let data = pattern(1 << 20, 5);
        let (source, flag) = (server.shared(&data, Access::REMOTE_READ), server.sink(8));
        let sink = client.sink(data.len());
        client.qp.read(sink.span(..).unwrap(), source.remote(), 1).unwrap();
        client.qp.write(b"12345678", flag.remote(), 2).unwrap();
        let mut tokens = [(); 2].map(|()| {
            let done = client.done();
            assert!(done.op() == Op::Write || contents(&sink) == data, "the READ came back without its data");
            (done.token(), done.op())
        });
        tokens.sort_by_key(|&(token, _)| token);
        assert_eq!(tokens, [(1, Op::Read), (2, Op::Write)]);
    }
}

#[test]
fn a_fenced_send_carries_what_the_read_before_it_fetched() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let data = pattern(200_000, 9);
        let (source, sink) = (server.shared(&data, Access::REMOTE_READ), client.sink(data.len()));
        server.qp.recv(server.buf(&[0; 100]), 0).unwrap();
        client.qp.read(sink.span(..).unwrap(), source.remote(), 1).unwrap();
        client.qp.post(Request::send(sink.span(199_900..).unwrap()).fence().token(2)).unwrap();
        assert_eq!(bytes(&server.done()), data[199_900..]);
        assert_eq!((client.done().token(), client.done().token()), (1, 2));
    }
}

#[test]
fn a_read_scatters_or_names_max_sge_rd() {
    for device in devices() {
        let (mut client, server) = device.pair_with(|qp| qp.max_send_sge(2));
        let (source, sink) = (server.shared(b"abcde", Access::REMOTE_READ), client.sink(8));
        let posted = client.qp.read([sink.span(6..).unwrap(), sink.span(..3).unwrap()], source.remote(), 0);
        if device.open().capabilities().max_sge_rd == 1 {
            fails(posted, ErrorKind::TooManySegments, &["2 segments", "max_sge_rd = 1", &device.name]);
        } else {
            posted.unwrap();
            client.succeeds();
            assert_eq!(contents(&sink), b"cde\0\0\0ab");
        }
    }
}

#[test]
fn a_read_lands_in_a_buf_or_names_the_way_out() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let source = server.shared(b"abcde", Access::REMOTE_READ);
        let posted = client.qp.read(client.buf(b"..."), source.remote().slice(1..).unwrap(), 0);
        if device.has(Features::READ_INTO_BUF) {
            posted.unwrap();
            assert_eq!(bytes(&client.done()), b"bcd");
        } else {
            let refused = fails(posted, ErrorKind::Unsupported, &["READ_INTO_BUF", "REMOTE_WRITE", &device.name]);
            assert_eq!(refused.value.count(), 1);
        }
    }
}

#[test]
fn an_immediate_is_found_whichever_other_flags_are_set() {
    for device in devices_with(Features::IMMEDIATES) {
        let (mut client, mut server) = device.pair();
        for flags in 0..8 {
            let mut request = Request::send(b"data").immediate(0x0102_0304).signalled(flags & 1 == 0);
            request = if flags & 2 == 0 { request } else { request.solicited() };
            request = if flags & 4 == 0 { request } else { request.fence() };
            server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
            client.qp.post(request).unwrap();
            let done = server.done();
            assert_eq!((done.immediate(), done.written(), done.invalidated_key()), (Some(0x0102_0304), None, None));
            assert_eq!(bytes(&done), b"data");
        }
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        client.qp.send(b"plain", 0).unwrap();
        assert_eq!(server.done().immediate(), None);
    }
}

#[test]
fn a_write_with_immediate_claims_no_bytes_of_the_receive() {
    for device in devices_with(Features::IMMEDIATES) {
        let (mut client, mut server) = device.pair();
        let target = server.sink(4096);
        server.qp.recv(server.buf(&[9; 8]), 0).unwrap();
        client.qp.post(Request::write(client.buf(&pattern(4096, 1)), target.remote()).immediate(7)).unwrap();
        let done = server.done();
        assert_eq!((done.received(), done.written(), done.immediate()), (0, Some(4096), Some(7)));
        assert!(done.bufs().iter().map(|buf| (buf.len(), buf.capacity())).eq([(0, 8)]));
        assert_eq!(contents(&target), pattern(4096, 1));
    }
}

#[test]
fn a_batch_mixes_operations_and_segment_counts() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.max_send_sge(2));
        let (target, sink) = (server.shared(&[0; 6], Access::REMOTE_READ | Access::REMOTE_WRITE), client.sink(6));
        let (parts, last) = ([client.buf(b"a"), client.buf(b"bcd")], client.buf(b"end"));
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        let filled = client.qp.batch(|batch| {
            batch.push(Request::write(parts, target.remote()).signalled(false).token(0))?;
            batch.push(Request::write(b"ef", target.remote().slice(4..)?).signalled(false).token(1))?;
            batch.push(Request::read(sink.span(..)?, target.remote()).token(2))?;
            batch.push(Request::send(last).fence().token(3))
        });
        filled.unwrap();
        let done = [(); 2].map(|()| client.done()).map(|done| (done.token(), done.op(), done.requests(), bytes(&done)));
        assert_eq!(done, [(2, Op::Read, 3, b"abcd".to_vec()), (3, Op::Send, 1, b"end".to_vec())]);
        assert_eq!((contents(&sink), bytes(&server.done())), (b"abcdef".to_vec(), b"end".to_vec()));
    }
}

#[test]
fn a_batch_posts_what_was_pushed_before_an_error_or_a_panic() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.send_depth(4));
        (0..5).for_each(|token| server.qp.recv(server.buf(&[0]), token).unwrap());
        let bufs = [0, 1, 2, 3, 4].map(|n| client.buf(&[n]));
        let posted = client.qp.batch(|batch| bufs.into_iter().try_for_each(|buf| batch.push(Request::send(buf))));
        assert_eq!(*fails(posted, ErrorKind::QueueFull, &["4"]).value.next().unwrap(), [4]);
        for n in 0..4 {
            assert_eq!((bytes(&client.done()), bytes(&server.done())), (vec![n], vec![n]));
        }
        let panicking = std::panic::AssertUnwindSafe(|| {
            client.qp.batch::<()>(|batch| {
                batch.push(Request::send(b"!"))?;
                std::panic::resume_unwind(Box::new(()))
            })
        });
        assert!(std::panic::catch_unwind(panicking).is_err());
        assert_eq!((client.done().op(), bytes(&server.done())), (Op::Send, b"!".to_vec()));
    }
}

#[test]
fn a_region_for_reads_takes_them_and_is_open_only_where_it_must_be() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let source = server.qp.pd().alloc_shared(5, Access::REMOTE_READ).unwrap();
        source.write_at(0, b"fetch").unwrap();
        let sink = client.qp.attach(&client.qp.pd().alloc_for_reads(5).unwrap()).unwrap();
        client.qp.read(sink.span(..).unwrap(), source.remote(), 0).unwrap();
        client.cq.wait_one(PATIENCE).unwrap().status().unwrap();
        assert_eq!(contents(&sink), b"fetch");
        assert_eq!(sink.access().is_empty(), sink.pd().context().capabilities().has(Features::READ_INTO_BUF));
    }
}
