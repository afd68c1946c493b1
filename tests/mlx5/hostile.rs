//! Awkward but safe uses of the direct path, of thread domains and of pools.

use rdma_verbs::pool::PoolBuilder;
use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{devices, model};

/// mlx5 still counts a queue pair that the kernel has destroyed, and so refuses to free the domains above it.
#[test]
fn thread_domains_and_the_direct_path_leak_no_descriptor_of_a_removed_device() {
    let uses: [fn(&Pd); 2] = [
        |pd| {
            let cq = pd.context().cq(32).direct().build().unwrap();
            let _qp = pd.qp().build(&cq, &cq).unwrap();
            model::order("remove mlx5_0");
        },
        |pd| {
            let cq = pd.context().cq(32).build().unwrap();
            let _qp = pd.qp().build_local(&pd.thread_domain().unwrap(), &cq, &cq).unwrap();
            model::order("remove mlx5_0");
        },
    ];
    model::alone_leaking(model::PROVIDER, || {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let open = || Context::open("mlx5_0").unwrap().alloc_pd().unwrap();
        drop(open());
        let leaked = uses.map(|use_until_removed| {
            let before = descriptors();
            use_until_removed(&open());
            model::order("add mlx5_0");
            descriptors() - before
        });
        assert_eq!(leaked, [0; 2]);
    });
}

#[test]
fn a_queue_pair_with_one_queue_on_each_path_can_be_reset_anywhere_in_its_rings() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let mut cqs = [pd.context().cq(64).direct(), pd.context().cq(64)].map(|cq| cq.build().unwrap());
    for _ in 0..2 {
        cqs.reverse();
        let [sent, received] = &mut cqs;
        let [mut a, mut b] = [(); 2].map(|()| pd.qp().send_depth(3).recv_depth(3).build(sent, received).unwrap());
        for messages in [1, 5, 18] {
            by_hand(&a, &b);
            for round in 0..messages {
                b.recv(buf(&pd, &[0; 64]), 0).unwrap();
                a.send(&pattern(64, round)[..], 0).unwrap();
                next(sent).status().unwrap();
                assert_eq!(bytes(&next(received)), pattern(64, round));
            }
            b.recv(buf(&pd, &[0; 64]), 7).unwrap();
            a.reset().unwrap();
            b.reset().unwrap();
            let done = next(received);
            assert_eq!((done.token(), done.code()), (7, Status::FLUSHED));
        }
    }
}

/// Each poll gives the batch more room, which must never be that of an entry which the card has yet to read.
#[test]
fn a_batch_that_polls_its_own_queue_does_not_overrun_the_ring() {
    const DEPTH: usize = 4;
    let pd = devices()[0].open().alloc_pd().unwrap();
    let mut cq = pd.context().cq(64).direct().build().unwrap();
    let [mut qp, peer] = [(); 2].map(|()| pd.qp().send_depth(DEPTH as u32).max_inline(300).build(&cq, &cq).unwrap());
    by_hand(&qp, &peer);
    let (data, target) =
        (pattern(300 * DEPTH * 20, 1), pd.alloc_shared(300 * DEPTH * 20, Access::REMOTE_WRITE).unwrap());
    let write = |at: usize| {
        Request::write(&data[at * 300..][..300], target.remote().slice(at * 300..).unwrap()).signalled(at % 2 == 1)
    };
    for round in 0..20 {
        let filled = qp.batch(|batch| {
            if round > 0 {
                fails(batch.push(write(0)), ErrorKind::QueueFull, &[]);
                drop(ended(&mut cq, DEPTH as u32));
            }
            (0..DEPTH).try_for_each(|at| batch.push(write(round * DEPTH + at)))?;
            fails(batch.push(write(0)), ErrorKind::QueueFull, &[]);
            Ok(())
        });
        filled.unwrap();
    }
    drop(ended(&mut cq, DEPTH as u32));
    assert_eq!(contents(&target), data);
}

#[test]
fn a_read_only_pool_refuses_an_endless_range_of_pages() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let pool = PoolBuilder::new([&pd], 8).register_read_only(vec![0; 32]).unwrap();
    fails(pool.take_at(0..), ErrorKind::OutOfBounds, &["page 4"]);
}
