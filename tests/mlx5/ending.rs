//! Queue pairs that end on a card which is removed, has died, or fails a command.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::watched::watched_buf;
use crate::support::{devices, model};

/// A connected queue pair on `mlx5_0`, and its peer on the next card.
fn across() -> [Node; 2] {
    crate::across(&devices()[0], |qp| qp)
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// The provider copies the message as it is polled, and the region is unmapped with the queue pair.
#[test]
fn a_short_message_is_not_copied_into_a_region_that_went_with_a_removed_device() {
    model::alone_leaking(model::PROVIDER, || {
        let [mut near, mut far] = across();
        let sink = near.sink(1 << 20);
        near.qp.recv(sink.span(500_000..).unwrap(), 7).unwrap();
        far.qp.send(b"a short message", 0).unwrap();
        far.succeeds();
        model::order("remove mlx5_0");
        drop((near.qp, sink));
        let done = near.cq.poll().unwrap().next().unwrap();
        assert_eq!((done.token(), done.code(), done.received()), (7, Status::SUCCESS, 15));
    });
}

#[test]
fn a_sleeper_gets_its_buffers_back_from_a_removed_device_and_no_descriptor_is_leaked() {
    model::alone_leaking(model::PROVIDER, || {
        drop(across());
        let before = descriptors();
        let [mut near, far] = across();
        let (buf, freed) = watched_buf(&near.pd);
        near.qp.recv(buf, 7).unwrap();
        assert!(near.cq.wait(Duration::ZERO).unwrap().is_empty());
        model::order("remove mlx5_0");
        let done = near.next();
        fails(done.status(), ErrorKind::QpFailed, &["a receive", "catastrophic error"]);
        fails(near.qp.send(b"x", 0), ErrorKind::QpFailed, &["mlx5_0 has failed, or was removed"]);
        fails(near.cq.wait(PATIENCE), ErrorKind::DeviceFailed, &["mlx5_0"]);
        drop((done, near, far));
        assert_eq!((descriptors(), freed()), (before, true));
    });
}

#[test]
fn stopping_a_queue_pair_of_a_removed_device_returns_its_buffers() {
    model::alone_leaking(model::PROVIDER, || {
        let [mut near, _far] = across();
        near.qp.recv(near.buf(b"unused"), 7).unwrap();
        model::order("remove mlx5_0");
        near.qp.fail();
        let done = near.cq.poll().unwrap().next().unwrap();
        assert_eq!((done.token(), done.code(), done.into_bufs().count()), (7, Status::FLUSHED, 1));
    });
}

#[test]
fn a_dead_card_that_flushes_nothing_gives_the_buffers_back_with_its_event() {
    model::alone(|| {
        let [mut near, _far] = across();
        let mut other = near.pd.qp().build(&near.cq, &near.cq).unwrap();
        near.qp.recv(near.buf(b"unused"), 0).unwrap();
        other.recv(near.buf(b"unused"), 1).unwrap();
        model::order("fatal mlx5_0");
        near.qp.fail();
        assert!(near.cq.poll().unwrap().is_empty());
        let event = event(&near.pd.context().events().unwrap(), DeviceEventKind::DEVICE_FATAL);
        assert_eq!(event.subject, Subject::Device);
        fails(other.failure().map_or(Ok(()), Err), ErrorKind::DeviceFailed, &["mlx5_0 has failed"]);
        let all = ended(&mut near.cq, 2).into_iter();
        let mut all: Vec<_> = all.map(|done| (done.token(), done.code(), done.into_bufs().count())).collect();
        all.sort();
        assert_eq!(all, [(0, Status::FLUSHED, 1), (1, Status::FLUSHED, 1)]);
    });
}

#[test]
fn a_move_to_the_error_state_that_has_failed_returns_nothing_and_is_tried_again() {
    model::alone(|| {
        let [mut near, _far] = across();
        near.qp.recv(near.buf(b"unused"), 7).unwrap();
        model::order("fail mlx5_0 modify_qp EIO");
        near.qp.fail();
        assert!(near.cq.poll().unwrap().is_empty());
        assert_eq!(near.qp.query().unwrap().state, QpState::READY_TO_SEND);
        near.qp.fail();
        assert_eq!(near.next().code(), Status::FLUSHED);
    });
}

#[test]
fn queues_that_cannot_be_destroyed_leak_what_they_may_touch() {
    model::alone_leaking(model::ANYTHING, || {
        let End { mut qp, mut cq, pd, .. } = node(&devices()[0].open(), |qp| qp);
        let mut srq = pd.srq(2).build().unwrap();
        let [(first, first_freed), (second, second_freed)] = [(); 2].map(|()| watched_buf(&pd));
        qp.recv(first, 0).unwrap();
        qp.recv(qp.attach(&pd.alloc_shared(8, Access::empty()).unwrap()).unwrap().span(..).unwrap(), 1).unwrap();
        srq.recv(second, 0).unwrap();
        for command in ["modify_qp", "destroy_qp", "destroy_srq"] {
            model::order(&format!("fail mlx5_0 {command} EIO always"));
        }
        drop(qp);
        assert!(cq.poll().unwrap().is_empty() && srq.close().unwrap().is_empty());
        drop((cq, pd));
        assert!(!first_freed() && !second_freed());
        let left = model::count("mlx5_0", Some(std::process::id()));
        assert_eq!(["cq", "mr", "pd", "qp", "srq"].map(|kind| left[kind]), [1, 3, 1, 1, 1]);
    });
}

#[test]
fn a_queue_pair_that_a_firmware_error_leaves_running_keeps_its_memory() {
    model::alone_leaking(model::ANYTHING, || {
        let [mut near, mut far] = across();
        let (buf, freed) = watched_buf(&near.pd);
        near.qp.recv(buf, 7).unwrap();
        for command in ["modify_qp", "destroy_qp", "dereg_mr"] {
            model::order(&format!("fail mlx5_0 {command} EIO always"));
        }
        drop(near.qp);
        assert!(near.cq.poll().unwrap().is_empty());
        far.qp.send(far.buf(&pattern(500, 1)), 0).unwrap();
        far.succeeds();
        assert!(!freed());
        let done = next(&mut near.cq);
        assert_eq!(bytes(&done), pattern(500, 1));
        drop(done);
        assert!(!freed(), "the region could not be deregistered");
    });
}

#[test]
fn the_side_whose_rights_were_broken_learns_that_from_the_event() {
    let [mut near, mut far] = across();
    near.qp.recv(near.buf(b"unused"), 0).unwrap();
    let region = near.shared(b"a secret", Access::REMOTE_READ);
    far.qp.write(b"intruder", region.remote(), 0).unwrap();
    assert_eq!((far.next().code(), near.next().code()), (Status::REMOTE_ACCESS, Status::FLUSHED));
    eventually("the cause is known", || near.qp.failure().unwrap().to_string().contains("access violation"));
    let event = event(&near.pd.context().events().unwrap(), DeviceEventKind::QP_ACCESS_ERROR);
    assert_eq!(event.subject, Subject::Qp(near.qp.number()));
}

/// The kernel refuses every command as a removal begins, and only then takes each process's objects apart.
#[test]
fn a_lent_buffer_stays_away_until_a_removal_has_closed_its_window() {
    model::alone_leaking(model::PROVIDER, || {
        let [mut near, mut far] = across();
        let window = near.pd.alloc_mw(MwType::Two).unwrap();
        let loan = near.qp.lend(window, near.buf(b"lent"), Access::REMOTE_WRITE, 0).unwrap();
        near.succeeds();
        near.qp.recv(near.buf(b"unused"), 7).unwrap();
        for command in ["dealloc_mw", "create_comp_channel"] {
            model::order(&format!("fail mlx5_0 {command} EIO always"));
        }
        let loan = fails(loan.reclaim(), ErrorKind::Busy, &["keeps its window open"]).value;
        far.qp.write(b"late", loan.remote(), 0).unwrap();
        far.succeeds();

        model::order("remove mlx5_0");
        assert_eq!(*loan.reclaim().unwrap().0, *b"late");
        let done = near.next();
        assert_eq!(done.token(), 7);
        fails(done.status(), ErrorKind::QpFailed, &["a receive", "catastrophic error"]);
    });
}

/// The flushes race with the drop's draining the queue, so it takes several rounds.
#[test]
fn the_flushes_of_both_queues_together_do_not_overflow_an_overcommitted_queue() {
    model::alone(|| {
        let [near, far] = across();
        let mut cq = near.pd.context().test_cq(31).overcommit().build().unwrap();
        let mut bufs = near.pd.alloc(45 * 8).unwrap().into_bufs(8).unwrap();
        for _ in 0..10 {
            let [mut qp, mut other] = [(); 2].map(|()| near.pd.qp().build(&cq, &cq).unwrap());
            let peer = far.pd.qp().build(&far.cq, &far.cq).unwrap();
            by_hand(&qp, &peer);
            model::order(&format!("hold mlx5_0 {}", qp.number()));
            for token in 0..15 {
                other.recv(bufs.pop().unwrap(), token).unwrap();
                qp.recv(bufs.pop().unwrap(), token).unwrap();
                qp.send(bufs.pop().unwrap(), token).unwrap();
            }
            other.fail();
            // The card has to have seen every request.
            std::thread::sleep(Duration::from_millis(10));
            drop(qp);
            let all = ended(&mut cq, 45);
            assert!(all.iter().all(|done| done.code() == Status::FLUSHED));
            assert!(cq.poll().unwrap().is_empty());
            bufs = all.into_iter().flat_map(Completion::into_bufs).collect();
        }
    });
}

/// The next window would get the key, and the queued binding would open that one on the buffer.
#[test]
fn a_window_keeps_its_key_until_the_queue_pair_that_is_to_bind_it_has_stopped() {
    model::alone(|| {
        let [mut near, _far] = across();
        let windows = || model::count("mlx5_0", Some(std::process::id()))["mw"];
        model::order("hold mlx5_0 all");
        near.qp.send(b"held", 0).unwrap();
        let window = near.pd.alloc_mw(MwType::Two).unwrap();
        let loan = near.qp.lend(window, near.buf(b"lent"), Access::REMOTE_WRITE, 1).unwrap();
        // Two moves to the error state, and then that to RESET.
        model::order("fail mlx5_0 modify_qp EIO 3");
        fails(near.qp.reset(), ErrorKind::DeviceFailed, &["reset a queue pair"]);
        assert_eq!(windows(), 1);

        model::order("fail mlx5_0 modify_qp EIO 2");
        near.qp.reset().unwrap();
        assert_eq!(windows(), 0);
        assert!(ended(&mut near.cq, 2).iter().all(|done| done.code() == Status::FLUSHED));
        assert_eq!(*loan.reclaim().unwrap().0, *b"lent");
    });
}
