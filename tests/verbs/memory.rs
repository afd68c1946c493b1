//! Regions and buffers: their edges, their owners and their lifetimes.

use std::sync::atomic::Ordering;

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::watched::Watched;

#[test]
fn the_users_own_memory_is_received_into_and_handed_back_in_place() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let mine = b"........".to_vec();
        let address = mine.as_ptr();
        server.qp.recv(server.pd.register(mine).unwrap().into_buf().unwrap(), 0).unwrap();
        client.qp.send(client.pd.register(Box::<[u8]>::from(*b"boxed")).unwrap().into_buf().unwrap(), 0).unwrap();
        let region = server.done().into_bufs().next().unwrap().into_mr().unwrap();
        let region = fails(region.into_memory::<Box<[u8]>>(), ErrorKind::InvalidInput, &["Box<[u8]>"]).value;
        let mine = region.into_memory::<Vec<u8>>().unwrap();
        assert_eq!((&mine[..], mine.as_ptr()), (&b"boxed..."[..], address));
    }
}

#[test]
fn regions_of_impossible_sizes_are_refused() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        fails(pd.alloc(0), ErrorKind::InvalidInput, &["0 bytes"]);
        fails(pd.alloc_shared(usize::MAX, Access::empty()), ErrorKind::InvalidInput, &[&usize::MAX.to_string()]);
        assert_eq!(
            fails(pd.register(Vec::with_capacity(9)), ErrorKind::InvalidInput, &["0 bytes"]).value.capacity(),
            9
        );
        assert_eq!(fails(pd.alloc(5).unwrap().into_bufs(0), ErrorKind::InvalidInput, &["0 bytes"]).value.len(), 5);
    }
}

#[test]
fn buffers_divide_a_region_without_overlap() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let mut bufs = pd.mr().relaxed_ordering().alloc(10).unwrap().into_bufs(4).unwrap();
        assert!(bufs.iter().map(|buf| buf.to_vec()).eq([vec![0; 4], vec![0; 4], vec![0; 2]]));
        (1..).zip(&mut bufs).for_each(|(n, buf)| buf.fill(n));
        let mut first = fails(bufs.remove(0).into_mr(), ErrorKind::Busy, &["2 more"]).value;
        fails(first.set(b"12345"), ErrorKind::OutOfBounds, &["capacity of 4", "5 bytes"]);
        first.set_len(1).unwrap();
        let first = fails(first.split_at(4), ErrorKind::OutOfBounds, &["4 bytes at 4"]).value;
        let (head, tail) = first.split_at(3).unwrap();
        assert_eq!([head.len(), head.capacity(), tail.len(), tail.capacity()], [1, 3, 0, 1]);
        drop((bufs, head));
        assert_eq!(*tail.into_mr().unwrap(), [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]);
    }
}

#[test]
fn shared_copies_are_exact_at_every_alignment() {
    const SIZE: usize = 43;
    for device in devices() {
        let region = device.open().alloc_pd().unwrap().alloc_shared(SIZE, Access::empty()).unwrap();
        let mut model = [0; SIZE];
        for (offset, len) in (0..=SIZE).flat_map(|offset| (0..=SIZE - offset).map(move |len| (offset, len))) {
            let data = pattern(len, (offset * 7 + len) as u8);
            region.write_at(offset, &data).unwrap();
            model[offset..offset + len].copy_from_slice(&data);
            let words: Vec<_> =
                region.words().iter().flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes()).collect();
            assert_eq!((&words[..SIZE], &words[SIZE..]), (&model[..], &[0; 5][..]));
            let mut read = vec![0; len];
            region.read_at(offset, &mut read).unwrap();
            assert_eq!(read, data);
        }
        fails(region.write_at(40, &[0; 4]), ErrorKind::OutOfBounds, &["4 bytes", "offset 40", "43 bytes"]);
        fails(region.read_at(usize::MAX, &mut [0; 2]), ErrorKind::OutOfBounds, &["43 bytes"]);
    }
}

#[test]
fn a_frozen_region_feeds_many_requests_and_a_reading_peer_at_once() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let region = client.pd.register(pattern(64, 2)).unwrap();
        let region = fails(region.freeze(Access::REMOTE_WRITE), ErrorKind::InvalidInput, &["alloc_shared"]).value;
        let frozen = region.freeze(Access::REMOTE_READ).unwrap();
        let (attached, sink) = (client.qp.attach(&frozen).unwrap(), server.sink(64));
        for at in 0..4 {
            server.qp.recv(server.buf(&[0; 64]), 0).unwrap();
            client.qp.send(attached.span(at..at + 20).unwrap(), 0).unwrap();
        }
        (0..4).for_each(|at| assert_eq!(bytes(&server.done()), frozen[at..at + 20]));
        server.qp.read(sink.span(..).unwrap(), frozen.remote(), 0).unwrap();
        server.succeeds();
        assert_eq!(contents(&sink), *frozen);

        let frozen = fails(frozen.thaw(), ErrorKind::Busy, &["attached"]).value;
        (0..4).for_each(|_| client.succeeds());
        drop(attached);
        assert_eq!(*frozen.thaw().unwrap(), pattern(64, 2));
    }
}

#[test]
fn a_detached_region_lives_as_long_as_a_request_uses_it() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let (memory, freed) = Watched::new(5000);
        let attached = client.qp.attach(&client.pd.register(memory).unwrap().freeze(Access::empty()).unwrap()).unwrap();
        server.qp.recv(server.buf(&[0; 5000]), 0).unwrap();
        client.qp.send(attached.span(..).unwrap(), 0).unwrap();
        drop(attached);
        drop(client.sink(1));
        assert!(!freed(), "the send has not been polled");
        assert_eq!(bytes(&server.done()), pattern(5000, 0));
        client.succeeds();
        drop(client.sink(1));
        assert!(freed());
    }
}

#[test]
fn a_region_that_is_still_in_use_ends_with_its_queue_pair() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let (memory, freed) = Watched::new(8);
        let attached = client.qp.attach(&client.pd.register(memory).unwrap().freeze(Access::empty()).unwrap()).unwrap();
        let target = server.sink(8);
        client.qp.write(attached.span(..).unwrap(), target.remote(), 0).unwrap();
        drop(attached);
        assert!(!freed());
        drop(client.qp);
        assert!(freed());
    }
}
