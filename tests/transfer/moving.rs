//! Pulls and pushes that go well.

use std::sync::Arc;

use rdma_verbs::transfer::*;
use rdma_verbs::{Access, Features};

use crate::common::*;
use crate::support::pair::{PATIENCE, pattern};
use crate::support::{devices, example, run};

fn reads_in_place(side: &Side) -> bool {
    side.engine.domains().all(|pd| pd.context().capabilities().has(Features::READ_INTO_BUF))
}

#[test]
fn scattered_pages_arrive_in_order_in_both_directions_and_a_list_can_be_used_again() {
    for [a, b] in sessions(700) {
        for (from, to) in [(&a, &b), (&b, &a)] {
            let (mut source, mut sink) = (scattered(&from.pool, 600), to.pool.take_at((0..600).rev()).unwrap());
            for seed in 1..3 {
                let lease = from.peer.offer(filled(source, seed), b"layer 7").unwrap();
                let offer = to.peer.next_offer(PATIENCE).unwrap();
                assert_eq!((offer.len(), offer.message(), offer.is_writable()), (600 * PAGE, &b"layer 7"[..], false));
                offer.set_reply(b"got it").unwrap();
                sink = offer.pull(sink).unwrap().wait(PATIENCE).unwrap();
                assert_filled(&sink, seed);
                let (back, receipt) = lease.wait(PATIENCE).unwrap();
                assert_eq!((receipt.bytes, &receipt.message[..]), (600 * PAGE as u64, &b"got it"[..]));
                source = back;
            }
            let [path] = &to.peer.paths()[..] else { panic!() };
            assert_eq!((path.bytes, path.slices, path.retries), (1200 * PAGE as u64, 1200, 0));
            assert_eq!(path.copied_bytes, if reads_in_place(to) { 0 } else { path.bytes });
            assert!(!path.latency.is_zero() && path.latency <= path.max_latency);
        }
    }
}

#[test]
fn neighbours_are_merged_and_long_runs_are_sliced() {
    for [a, b] in sessions_with(64, |builder| builder.slice_size(16 * PAGE)) {
        pull(&a, &b, 40, 1);
        assert_eq!(total(&b, |path| path.slices), 3);
    }
}

#[test]
fn ranges_of_read_only_bytes_go_to_pages_of_another_size() {
    let weights: Arc<[u8]> = pattern(100_001, 3).into();
    for [a, b] in sessions(1) {
        let source = a.engine.pool(7000).access(Access::REMOTE_READ).register_read_only(weights.clone()).unwrap();
        let sink = b.engine.pool(1000).register(vec![0; 200_000]).unwrap();
        // A read-only page can be in several leases.
        let leases = [(); 2].map(|()| a.peer.offer(source.take(15).unwrap(), b"").unwrap());
        let whole = b.peer.next_offer(PATIENCE).unwrap().pull(scattered(&sink, 101)).unwrap().wait(PATIENCE).unwrap();
        assert!(whole.iter().flat_map(|page| page.iter()).take(100_001).eq(weights.iter()));
        drop(whole);

        let offer = b.peer.next_offer(PATIENCE).unwrap();
        let ranges = [Extent { local: 990, remote: 99_000, len: 1001 }, Extent { local: 3, remote: 6999, len: 2 }];
        let mut pages = sink.take_at([5, 1]).unwrap();
        pages.iter_mut().for_each(|page| page.fill(0));
        for range in ranges {
            pages = offer.clone().pull_ranges(pages, &[range]).unwrap().wait(PATIENCE).unwrap();
        }
        let mut wanted = vec![0; 2000];
        ranges.iter().for_each(|it| wanted[it.local..][..it.len].copy_from_slice(&weights[it.remote..][..it.len]));
        assert!([&pages[0][..], &pages[1][..]].concat() == wanted);
        assert!(!leases[1].is_finished());
        drop(offer);
        assert_eq!(leases.map(|lease| lease.wait(PATIENCE).unwrap().1.bytes), [100_001, 1003]);
    }
}

#[test]
fn a_push_has_landed_when_its_lease_ends() {
    for [a, b] in sessions(300) {
        let shared = b.engine.pool(PAGE).access(Access::REMOTE_WRITE).alloc_shared(400).unwrap();
        let lease = b.peer.invite(scattered(&shared, 300), b"").unwrap();
        let pushed = a.peer.next_offer(PATIENCE).unwrap().push(filled(scattered(&a.pool, 300), 5)).unwrap();
        for (at, page) in lease.wait(PATIENCE).unwrap().0.iter().enumerate() {
            let mut bytes = vec![0; PAGE];
            page.read_at(0, &mut bytes).unwrap();
            assert!(bytes == content(5, at, PAGE));
        }

        let lease = b.peer.invite(trusting_pool(&b.engine, 300).take(300).unwrap(), b"").unwrap();
        let _pushed = a.peer.next_offer(PATIENCE).unwrap().push(pushed.wait(PATIENCE).unwrap()).unwrap();
        assert_filled(&lease.wait(PATIENCE).unwrap().0, 5);
    }
}

#[test]
fn a_pool_that_trusts_its_peers_is_read_into_in_place_on_every_device() {
    for [a, mut b] in sessions(20) {
        b.pool = trusting_pool(&b.engine, 20);
        pull(&a, &b, 20, 1);
        assert_eq!(total(&b, |path| path.copied_bytes), 0);
    }
}

#[test]
fn a_transfer_is_striped_over_both_paths() {
    on_two_paths(
        2048,
        |builder| builder,
        |[a, b]| {
            pull(&a, &b, 2048, 1);
            let paths = b.peer.paths();
            let names = Vec::from_iter(paths.iter().map(|path| (&*path.local, &*path.remote, path.bytes > 0)));
            assert_eq!(names, [("mlx5_3", "mlx5_1", true), ("mlx5_2", "mlx5_0", true)]);
            assert_eq!(total(&b, |path| path.bytes), 2048 * PAGE as u64);
        },
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn tasks_connect_claim_and_pull() {
    for device in devices() {
        let engine = builder(&[&device.name]).build().unwrap();
        let (listener, pool) = (engine.listen("127.0.0.1:0").unwrap(), engine.pool(PAGE).access(Access::REMOTE_READ));
        let (address, pool) = (listener.local_addr(), pool.alloc(64).unwrap());
        let lists = [1, 2].map(|seed| filled(pool.take(16).unwrap(), seed));
        let server = tokio::spawn(async move {
            let peer = listener.accept_async().await.unwrap().admit().unwrap();
            let [first, second] = lists.map(|pages| peer.offer(pages, b"").unwrap());
            peer.send(&second.ticket().to_bytes()).unwrap();
            assert!(second.await.is_ok() && first.await.is_ok());
        });
        let client = async {
            let peer = engine.connect_async(address, b"", PATIENCE).await.unwrap();
            let ticket = Ticket::from_bytes(&peer.recv_async().await.unwrap()).unwrap();
            let offers = [peer.claim_async(ticket).await.unwrap(), peer.next_offer_async().await.unwrap()];
            let [second, first] = offers.map(|offer| offer.pull(pool.take(16).unwrap()).unwrap());
            assert_filled(&first.await.unwrap(), 1);
            assert_filled(&second.await.unwrap(), 2);
            server.await.unwrap();
        };
        tokio::time::timeout(PATIENCE, client).await.unwrap();
    }
}

#[test]
fn the_example_moves_a_thousand_pages() {
    for device in devices() {
        let address = format!("127.0.0.1:{}", crate::support::fresh_port());
        let mut source = crate::support::Child::spawn(example("kv_cache").args(["prefill", &address, &device.name]));
        source.wait_for_output("listening", PATIENCE);
        let decode = run(example("kv_cache").args(["decode", &address, &device.name]), PATIENCE).success();
        assert!(decode.stdout.contains("1000 pages of request 7 are right"), "{decode:?}");
        source.wait(PATIENCE).success();
    }
}
