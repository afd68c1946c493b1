//! The traps of the direct path: numbers that come round again, doorbell registers, and the provider's settings.

use std::collections::HashSet;
use std::time::Duration;

use rdma_verbs::{Access, Cq, Op, Pd, Qp, Request, Status, Timestamp};

use crate::rings::{CqRing, QpRings};
use crate::support::pair::{PATIENCE, buf, by_hand, bytes, contents, ended, eventually, next, pattern};
use crate::support::{devices, model};

fn direct_cq(pd: &Pd, depth: u32) -> Cq {
    let cq = pd.context().cq(depth).direct().build().unwrap();
    assert!(cq.is_direct());
    cq
}

fn connected(pd: &Pd, cqs: [&Cq; 2]) -> [Qp; 2] {
    let qps = cqs.map(|cq| pd.qp().send_depth(4).recv_depth(4).build(cq, cq).unwrap());
    by_hand(&qps[0], &qps[1]);
    qps
}

#[test]
fn an_entry_of_a_dropped_queue_pair_frees_no_slot_of_the_next_with_its_number() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let (mut sent, mut received) = (direct_cq(&pd, 64), direct_cq(&pd, 64));
        let [mut sender, mut receiver] = connected(&pd, [&sent, &received]);
        receiver.recv(buf(&pd, &[0; 8]), 1).unwrap();
        sender.send(b"earlier", 0).unwrap();
        next(&mut sent).status().unwrap();
        let number = receiver.number();
        drop(receiver);

        let mut successor = pd.qp().build(&received, &received).unwrap();
        assert_eq!(successor.number(), number);
        successor.recv(buf(&pd, &[0; 8]), 2).unwrap();
        let done = next(&mut received);
        assert_eq!((done.token(), bytes(&done)), (1, b"earlier".to_vec()));
        assert!(received.wait(Duration::from_millis(20)).unwrap().is_empty());
        successor.fail();
        let done = next(&mut received);
        assert_eq!((done.token(), done.code()), (2, Status::FLUSHED));
    }
}

/// Each thread's queue pairs get the numbers that the others have just given up, with entries still unread.
#[test]
fn queue_pairs_come_and_go_on_several_threads_while_their_queue_is_polled() {
    const THREADS: u64 = 3;
    const EACH: u64 = 40;
    let pd = devices()[0].open().alloc_pd().unwrap();
    let cq = std::sync::RwLock::new(direct_cq(&pd, 4096));
    std::thread::scope(|scope| {
        for thread in 0..THREADS {
            let (pd, cq) = (&pd, &cq);
            scope.spawn(move || {
                for token in thread * EACH..(thread + 1) * EACH {
                    let queue = cq.read().unwrap();
                    let [mut sender, mut receiver] = connected(pd, [&queue, &queue]);
                    drop(queue);
                    receiver.recv(buf(pd, &[0; 8]), token).unwrap();
                    sender.send(buf(pd, &token.to_le_bytes()), token).unwrap();
                    std::thread::sleep(Duration::from_micros(token % 4 * 300));
                }
            });
        }
        let mut seen = HashSet::new();
        eventually("every request has ended", || {
            for done in cq.write().unwrap().poll().unwrap() {
                assert!(seen.insert((done.op(), done.token())));
                if done.op() == Op::Send || done.code() == Status::SUCCESS {
                    assert_eq!(bytes(&done), done.token().to_le_bytes());
                }
            }
            seen.len() as u64 == 2 * THREADS * EACH
        });
    });
}

#[test]
fn only_a_queue_pair_with_a_register_of_its_own_copies_entries_there() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let (mut cq, plain) = (direct_cq(&pd, 1024), pd.context().cq(1024).build().unwrap());
    let target = pd.alloc_shared(40, Access::REMOTE_WRITE).unwrap();
    let mut pairs: Vec<_> = (0..40).map(|_| connected(&pd, [&cq, &plain])).collect();
    let register = |qp: &Qp| QpRings::of(qp).register;
    let providers: HashSet<_> = pairs.iter().map(|[_, peer]| register(peer)).collect();
    let ours: Vec<_> = pairs.iter().map(|[qp, _]| register(qp)).collect();
    assert!(ours.iter().all(|register| !providers.contains(register)));
    assert_eq!(HashSet::<&*mut u8>::from_iter(&ours).len(), 32 + 1);

    for (at, [qp, _]) in pairs.iter_mut().enumerate() {
        let rings = QpRings::of(qp);
        // The two halves take turns.
        for half in 0..2 {
            drop(rings.take_register());
            qp.write(&[at as u8], target.remote().slice(at..).unwrap(), 0).unwrap();
            let (entry, written) = (rings.send_entry(half as u32), rings.take_register());
            let shares = ours.iter().filter(|&&other| other == ours[at]).count() > 1;
            assert!(written[half].starts_with(&entry[..if shares { 8 } else { entry.len() }]));
            assert!(
                written[half][if shares { 8 } else { 64 }..].iter().chain(&written[1 - half]).all(|&byte| byte == 0)
            );
        }
    }
    assert!(ended(&mut cq, 80).iter().all(|done| done.code() == Status::SUCCESS));
    assert_eq!(contents(&target), Vec::from_iter(0..40));

    // Once a register has been given up, the next queue pair gets one of its own.
    drop(pairs.swap_remove(0));
    assert!(!ours[1..].contains(&register(&pd.qp().build(&cq, &cq).unwrap())));
}

#[test]
fn the_card_writes_short_messages_to_their_receives() {
    for device in devices() {
        let pd = device.open().alloc_pd().unwrap();
        let (sent, mut received) = (direct_cq(&pd, 64), direct_cq(&pd, 64));
        let [mut sender, mut receiver] = connected(&pd, [&sent, &received]);
        for len in [1, 31, 32, 33] {
            receiver.recv(buf(&pd, &[0; 64]), 0).unwrap();
            sender.post(Request::send(&pattern(len, 3)[..]).solicited()).unwrap();
            assert_eq!(bytes(&next(&mut received)), pattern(len, 3));
        }
    }
}

#[test]
fn completions_have_timestamps_in_the_order_of_their_requests() {
    let pd = devices()[0].open().alloc_pd().unwrap();
    let mut cq = pd.context().cq(64).direct().build_extended::<Timestamp>().unwrap();
    let [mut qp, peer] = [(); 2].map(|()| pd.qp().build(&cq, &cq).unwrap());
    by_hand(&qp, &peer);
    let (target, start) = (pd.alloc_shared(8, Access::REMOTE_WRITE).unwrap(), pd.context().now().unwrap());
    (0..8).for_each(|at| qp.write(&[at as u8], target.remote().slice(at..).unwrap(), 0).unwrap());
    let times: Vec<_> = (0..8).map(|_| *next(&mut cq).fields().unwrap() - start).collect();
    assert!(cq.is_direct() && times.is_sorted() && times[0] < times[7] && times[7] < PATIENCE, "{times:?}");
    assert_eq!(contents(&target), Vec::from_iter(0..8));
}

#[test]
fn entries_of_128_bytes_and_the_providers_other_settings_are_followed() {
    model::alone(|| {
        for (variable, value, is_direct, copies) in [
            ("MLX5_CQE_SIZE", "128", true, true),
            ("MLX5_POST_SEND_PREFER_BF", "0", true, false),
            ("MLX5_QP_SIGNATURE", "1", false, false),
        ] {
            // SAFETY: this process runs no other test, and has no thread that reads the environment meanwhile.
            unsafe { std::env::set_var(variable, value) };
            let pd = devices()[0].open().alloc_pd().unwrap();
            let mut cq = pd.context().cq(16).direct().build().unwrap();
            assert_eq!(cq.is_direct(), is_direct, "{variable}");
            // The model knows no signatures.
            if is_direct {
                let [mut sender, mut receiver] = connected(&pd, [&cq, &cq]);
                for round in 0..40 {
                    receiver.recv(buf(&pd, &[0; 64]), 0).unwrap();
                    sender.send(buf(&pd, &pattern(50, round)), 0).unwrap();
                    assert!(ended(&mut cq, 2).iter().all(|done| bytes(done) == pattern(50, round)));
                }
                assert_eq!(CqRing::of(&cq).records()[0], 80);
                let written = QpRings::of(&sender).take_register();
                assert_eq!(written[0][8..].iter().any(|&byte| byte != 0), copies, "{variable}");
            }
            // SAFETY: as above.
            unsafe { std::env::remove_var(variable) };
        }
    });
}
