//! Many READs or WRITEs in one call.

use std::ops::Range;

use rdma_verbs::{Access, ErrorKind, RemoteSlice};

use crate::common::*;
use crate::support::{crowd, devices};

const PAGE: usize = 1024;

fn page(number: usize) -> Range<usize> {
    number * PAGE..(number + 1) * PAGE
}

#[test]
fn scattered_pages_reach_their_places_at_any_depth() {
    for device in devices() {
        for (mut rng, options) in seeds().zip([options(), options().send_depth(16), options().send_depth(300)]) {
            let ((client, server), count) = (pair_with(&device, &options), crowd(1000));
            let (bytes, mut order) = (pattern(count * PAGE, 1), Vec::from_iter(0..count));
            rng.shuffle(&mut order);
            let (ours, theirs) = (shared(client.pd(), bytes.len()), shared(server.pd(), bytes.len()));
            let mut list: Vec<_> =
                (0..count).map(|n| (page(n), theirs.remote().slice(page(order[n])).unwrap())).collect();
            list.insert(3, (5..5, theirs.remote()));
            client.write_list(&frozen(client.pd(), &bytes), &list).unwrap();
            assert!((0..count).all(|n| contents(&theirs, page(order[n])) == bytes[page(n)]));
            client.read_list(&ours, &list).unwrap();
            assert!(contents(&ours, 0..bytes.len()) == bytes);
            client.read_list(&ours, &[]).and_then(|()| client.write_list(&ours, &[])).unwrap();
        }
    }
}

#[test]
#[cfg(feature = "tokio")]
fn a_task_moves_a_list_with_a_range_longer_than_one_request() {
    const LONG: usize = (1 << 20) + 77;
    for device in devices() {
        block_on(async {
            let ([client, server], bytes) = (task_pair(&device, &options()).await, pattern(LONG + 9, 2));
            let (ours, theirs) = (shared(client.pd(), bytes.len()), shared(server.pd(), bytes.len()));
            let list = [(9..LONG + 9, theirs.remote()), (0..9, theirs.remote().slice(LONG..).unwrap())];
            client.write_list(&frozen(client.pd(), &bytes), &list).await.unwrap();
            client.read_list(&ours, &list).await.unwrap();
            assert!(contents(&theirs, 0..LONG) == bytes[9..] && contents(&ours, 0..bytes.len()) == bytes);
        });
    }
}

#[test]
fn a_list_with_a_bad_entry_posts_nothing() {
    for device in devices() {
        let (client, server) = pair(&device);
        let (source, ours, theirs) =
            (frozen(client.pd(), &[7; 100]), shared(client.pd(), 100), shared(server.pd(), 50));
        let after_a_good_one =
            |range| -> [(Range<usize>, RemoteSlice); 2] { [(0..10, theirs.remote()), (range, theirs.remote())] };
        fails(client.write_list(&source, &after_a_good_one(90..101)), ErrorKind::OutOfBounds, "90..101");
        fails(client.write_list(&source, &after_a_good_one(0..51)), ErrorKind::OutOfBounds, "only 50");
        fails(client.read_list(&ours, &after_a_good_one(0..51)), ErrorKind::OutOfBounds, "READ 51 bytes");
        fails(client.read_list(&theirs, &[]), ErrorKind::InvalidInput, "connection.pd()");
        let private = client.pd().alloc_shared(8, Access::empty()).unwrap();
        fails(client.read_list(&private, &[]), ErrorKind::InvalidInput, "REMOTE_WRITE");
        client.flush().unwrap();
        assert_eq!(contents(&theirs, 0..50), [0; 50]);
    }
}
