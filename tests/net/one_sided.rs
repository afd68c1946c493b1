//! READ, WRITE and atomics on a connection.

use rdma_verbs::{Access, ErrorKind, Features};

use crate::common::*;
use crate::support::devices;

#[test]
fn writes_and_reads_of_every_size_need_no_call_by_the_peer() {
    for device in devices() {
        let (client, server) = pair(&device);
        let (theirs, ours) = (shared(server.pd(), 1_100_003), shared(client.pd(), 1_100_003));
        let remote = theirs.remote().slice(3..).unwrap();
        for len in [0, 1, 80, 81, 8193, 70_000, 1_100_000] {
            let (first, second) = (pattern(len, 1), pattern(len + 1, 2));
            client.write(&first, remote).unwrap();
            assert!(contents(&theirs, 3..3 + len) == first, "{len} bytes");
            client.read_into(&ours, 2..2 + len, remote).unwrap();
            assert!(contents(&ours, 2..2 + len) == first, "{len} bytes");

            client.write_from(&frozen(client.pd(), &second), 1.., remote).unwrap();
            assert!(contents(&theirs, 3..3 + len) == second[1..], "{len} bytes");
            let mut copy = vec![0; len];
            client.read(&mut copy, remote).unwrap();
            assert!(copy == second[1..], "{len} bytes");
        }
        assert_eq!(contents(&theirs, 0..3), [0; 3]);
    }
}

#[test]
fn a_read_into_many_segments_fills_them_all() {
    for device in devices() {
        let (client, server) = pair(&device);
        let (bytes, theirs, ours) = (pattern(5000, 5), shared(server.pd(), 5000), shared(client.pd(), 10_000));
        theirs.write_at(0, &bytes).unwrap();
        // Unequal, out of order, some empty, and more than the send queue is deep.
        let ranges: Vec<_> = (0..100).rev().map(|n| 100 * n..100 * n + n % 7 * 9).collect();
        client.read_scattered(&ours, &ranges, theirs.remote()).unwrap();
        let (mut expected, mut source) = (vec![0; 10_000], bytes.iter());
        ranges.into_iter().flatten().for_each(|at| expected[at] = *source.next().unwrap());
        assert!(contents(&ours, 0..10_000) == expected);
    }
}

#[test]
fn atomics_count_exactly_or_are_refused_by_name() {
    for device in devices() {
        let (client, server) = pair(&device);
        if !device.has(Features::ATOMICS) {
            let word = shared(server.pd(), 8);
            fails(client.fetch_add(word.remote(), 1), ErrorKind::Unsupported, &device.name);
            fails(client.compare_swap(word.remote(), 0, 1), ErrorKind::Unsupported, "atomics");
        } else {
            let word = server.pd().alloc_shared(16, Access::all()).unwrap();
            let add = || (0..50).map(|_| client.fetch_add(word.remote(), 2).unwrap()).collect::<Vec<_>>();
            let mut seen = <[_; 2]>::from(both(add, add)).concat();
            seen.sort_unstable();
            assert!(seen.into_iter().eq((0..200).step_by(2)));
            assert_eq!(client.compare_swap(word.remote(), 199, 1).unwrap(), 200);
            assert_eq!(client.compare_swap(word.remote(), 200, 7).unwrap(), 200);
            assert_eq!(contents(&word, 0..8), 7u64.to_ne_bytes());
            fails(client.fetch_add(word.remote().slice(4..).unwrap(), 1), ErrorKind::InvalidInput, "multiple of 8");
        }
        client.send(b"still here").unwrap();
        expect(&server, b"still here");
    }
}

#[test]
fn a_range_past_the_remote_slice_is_refused_here() {
    for device in devices() {
        let (client, server) = pair(&device);
        let (theirs, ours) = (shared(server.pd(), 8), shared(client.pd(), 9));
        fails(client.write(&[1; 9], theirs.remote()), ErrorKind::OutOfBounds, "only 8");
        fails(client.read(&mut [0; 9], theirs.remote()), ErrorKind::OutOfBounds, "only 8");
        fails(client.write_from(&ours, .., theirs.remote()), ErrorKind::OutOfBounds, "only 8");
        fails(client.read_into(&ours, .., theirs.remote()), ErrorKind::OutOfBounds, "only 8");
        client.write(&[2; 8], theirs.remote()).unwrap();
        assert_eq!(contents(&theirs, 0..8), [2; 8]);
    }
}

#[test]
fn a_peer_reaches_only_what_was_lent_to_it() {
    for device in devices() {
        let listener = listen(&device, &options());
        let (friend, friends_server) = connect(&listener, &options());
        let friends = shared(friends_server.pd(), 8);
        for case in ["another's to write", "another's to read", "read-only", "dropped"] {
            let (client, server) = connect(&listener, &options());
            let read_only = server.pd().alloc_shared(8, Access::REMOTE_READ).unwrap();
            let outcome = match case {
                "another's to write" => client.write(&[1; 8], friends.remote()),
                "another's to read" => client.read(&mut [0; 8], friends.remote()),
                "read-only" => client.write(&[1; 8], read_only.remote()),
                _ => {
                    let stale = shared(server.pd(), 8).remote();
                    client.write(&[1; 8], stale)
                }
            };
            println!("{case}");
            refused(&device, outcome);
            assert_eq!([contents(&friends, 0..8), contents(&read_only, 0..8)], [[0; 8]; 2]);
            fails(server.recv(), ErrorKind::Disconnected, "a device refused a READ or WRITE");
        }
        friend.write(&[3; 8], friends.remote()).unwrap();
        assert_eq!(contents(&friends, 0..8), [3; 8]);
    }
}

#[test]
fn one_region_serves_every_connection_of_a_shared_domain() {
    for device in devices() {
        fails(listen(&device, &options()).pd(), ErrorKind::InvalidInput, "shared_pd");
        let listener = listen(&device, &options().shared_pd());
        let region = shared(&listener.pd().unwrap(), 4);
        let ((writer, _server), (reader, _other)) = (connect(&listener, &options()), connect(&listener, &options()));
        let mut copy = [0; 4];
        writer.write(b"ours", region.remote()).unwrap();
        reader.read(&mut copy, region.remote()).unwrap();
        assert_eq!(&copy, b"ours");
    }
}
