//! The ledger, its retiring and its salvage under loom, which tries the orders and the stale reads that the memory
//! model allows. Only the device and the posting call are stand-ins. Run with `scripts/loom`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread::{spawn, yield_now};

use super::reclaim::Salvage;
use super::ring::{Ledger, NO_PIN, Pin, Slot};
use super::state::class;
use crate::completion::{Completion, Op};
use crate::cq::shared::{Fate, Notice};
use crate::datapath::poll_call::{BATCH, Tray};
use crate::datapath::retire::Polled;
use crate::memory::Bufs;
use crate::request::admit::{Fault, vacancy};
use crate::sys;

const SUCCESS: u32 = sys::IBV_WC_SUCCESS;
const FLUSHED: u32 = sys::IBV_WC_WR_FLUSH_ERR;

/// A work queue with its device. Tokens are below 4.
struct Queue {
    ledger: Arc<Ledger>,
    /// The completion queue. An entry is a `wr_id` with the status in the bits that its alignment leaves free. It
    /// orders the device before the poller and nothing else, so it hides no missing order in the ledger.
    entries: [AtomicU64; 4],
    /// Each request's memory. The device uses it and then the program does, so loom reports an early return as a race.
    memory: [UnsafeCell<()>; 4],
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Queue {}

impl Queue {
    fn new(depth: u32) -> Arc<Self> {
        let ledger = Ledger::new(depth, None, 0);
        ledger.set_gate(2);
        Arc::new(Self { ledger, entries: Default::default(), memory: Default::default() })
    }

    /// Waits until a request may take the step at `slot`, unless the gate closes first.
    fn admits(&self, slot: Slot) -> bool {
        loop {
            match vacancy(&self.ledger, slot) {
                Err(Fault::Full) => yield_now(),
                other => return other.is_ok(),
            }
        }
    }

    /// Posts as `SendQueue::post` does. `device` gets the `wr_id`, inside the provider's call and so before the commit.
    /// `AFTER_RUN` follows a run of one.
    fn post(&self, class: u8, pin: Pin, token: usize, device: impl FnOnce(u64)) -> bool {
        let slot = self.ledger.head();
        if !self.admits(slot) {
            return false;
        }
        if class != class::SIGNALLED {
            slot.tally((class == class::AFTER_RUN).into(), 1);
        }
        // SAFETY: one thread posts, and the slot has room.
        unsafe { slot.fill(class, Op::Send, pin, Bufs::default(), token as u64) };
        self.touch(token);
        device(if class == class::UNSIGNALLED { self.ledger.markers()[0] } else { slot.wr_id() });
        // SAFETY: the slot has been filled.
        unsafe { self.ledger.commit(slot.next()) };
        true
    }

    /// Posts as `SendQueue::batch` does: for each of `groups`, requests of which only the last is signalled. `device`
    /// gets the groups' slots. Returns how many requests were taken before the gate closed.
    fn batch(&self, groups: &[Range<usize>], device: impl FnOnce(&[Slot])) -> usize {
        let was_open = self.ledger.begin_batch() != 0;
        let (mut step, mut slots, mut taken) = (self.ledger.head(), Vec::new(), 0);
        for tokens in groups {
            let slot = step;
            // SAFETY: one thread posts, and the slot at which it stands is free.
            unsafe { slot.put_bufs(Bufs::default()) };
            let admits = |step: Slot| (was_open && step.has_room()) || self.admits(step);
            let count = tokens.clone().take_while(|_| admits(step).then(|| step = step.next()).is_some()).count();
            if count == 0 {
                break;
            }
            let class = match count {
                _ if count < tokens.len() => class::UNSIGNALLED,
                1 => class::SIGNALLED,
                _ => class::AFTER_RUN,
            };
            slot.tally(0, count as u32);
            // SAFETY: the slot has had room.
            unsafe { slot.seal(class, Op::Send, NO_PIN, (tokens.start + count - 1) as u64) };
            slots.push(slot);
            taken += count;
        }
        groups.iter().cloned().flatten().take(taken).for_each(|token| self.touch(token));
        device(&slots);
        // SAFETY: the slots have been filled.
        unsafe { self.ledger.commit(step) };
        self.ledger.end_batch();
        taken
    }

    fn touch(&self, token: usize) {
        self.memory[token].with_mut(|_| ());
    }

    fn report(&self, entry: usize, wr_id: u64, status: u32) {
        self.entries[entry].store(wr_id | u64::from(status), Release);
    }

    /// Hands out `wcs` as a `Cq` does, and returns the tokens of the requests that they end.
    fn retire(&self, wcs: &[sys::ibv_wc]) -> Vec<usize> {
        let mut polled = Polled::<()>::new(Tray::new(sys::ibv_poll_cq));
        // SAFETY: the entries fit, and name slots of the ledger, which outlives the batch.
        unsafe {
            polled.tray().wcs().copy_from(wcs.as_ptr(), wcs.len());
            polled.refilled(wcs.len());
        }
        let ended = |done: Completion| done.token() as usize + 1 - done.requests() as usize..=done.token() as usize;
        polled.iter(true).flat_map(ended).inspect(|&token| self.touch(token)).collect()
    }

    /// Waits for an entry of the completion queue, and retires it.
    fn poll(&self, entry: usize) -> Vec<usize> {
        loop {
            match self.entries[entry].load(Acquire) {
                0 => yield_now(),
                word => {
                    let (wr_id, status) = (word & !63, word as u32 & 63);
                    return self.retire(&[sys::ibv_wc { wr_id, status, ..Default::default() }]);
                }
            }
        }
    }

    /// What the poller does on hearing that the device has stopped.
    fn salvage(&self) -> Vec<usize> {
        let (mut salvage, mut wcs) = (Salvage::default(), [sys::ibv_wc::default(); BATCH]);
        let notice = Notice { fate: Fate::Stopped, ledger: self.ledger.clone(), qp_num: 0, _keep: None };
        salvage.take_notices(&mut vec![notice]);
        salvage.found_empty();
        let count = salvage.make_up(&mut wcs);
        self.retire(&wcs[..count])
    }
}

/// Runs `work` on a thread of its own.
fn beside<R: 'static>(queue: &Arc<Queue>, work: impl FnOnce(&Queue) -> R + 'static) -> loom::thread::JoinHandle<R> {
    let queue = queue.clone();
    spawn(move || work(&queue))
}

#[test]
fn slots_change_hands_as_the_ring_wraps() {
    loom::model(|| {
        let queue = Queue::new(1);
        let poster = beside(&queue, |queue| {
            for token in 0..4 {
                assert!(queue.post(class::SIGNALLED, NO_PIN, token, |id| queue.report(token, id, SUCCESS)));
            }
        });
        (0..4).for_each(|token| assert_eq!(queue.poll(token), [token]));
        poster.join().unwrap();
        assert_eq!(queue.ledger.busy(), 0);
    });
}

#[test]
fn a_run_retires_with_its_signalled_request_across_the_wrap() {
    loom::model(|| {
        let queue = Queue::new(2);
        let poster = beside(&queue, |queue| {
            for run in 0..2 {
                assert!(queue.post(class::UNSIGNALLED, NO_PIN, 2 * run, drop));
                assert!(queue.post(class::AFTER_RUN, NO_PIN, 2 * run + 1, |id| queue.report(run, id, SUCCESS)));
            }
        });
        assert_eq!([queue.poll(0), queue.poll(1)], [[0, 1], [2, 3]]);
        poster.join().unwrap();
        assert_eq!(queue.ledger.busy(), 0);
    });
}

/// The entry of the unsignalled request names a marker, and retires nothing.
#[test]
fn a_broken_run_takes_nothing_newer_with_it() {
    loom::model(|| {
        let queue = Queue::new(2);
        let poster = beside(&queue, |queue| {
            assert!(queue.post(class::UNSIGNALLED, NO_PIN, 0, |id| queue.report(0, id, FLUSHED)));
            assert!(queue.post(class::AFTER_RUN, NO_PIN, 1, |id| queue.report(1, id, FLUSHED)));
            assert!(queue.post(class::UNSIGNALLED, NO_PIN, 2, drop));
            assert!(queue.post(class::AFTER_RUN, NO_PIN, 3, |id| queue.report(2, id, FLUSHED)));
        });
        assert_eq!([queue.poll(0), queue.poll(1), queue.poll(2)], [&[][..], &[0, 1], &[2, 3]]);
        poster.join().unwrap();
    });
}

#[test]
fn a_completion_that_overtakes_retires_only_its_own_slot() {
    loom::model(|| {
        let queue = Queue::new(2);
        let read = queue.ledger.head().wr_id();
        let poster = beside(&queue, |queue| {
            assert!(queue.post(class::SIGNALLED, NO_PIN, 0, drop));
            assert!(queue.post(class::SIGNALLED, NO_PIN, 1, |id| queue.report(0, id, SUCCESS)));
            assert!(queue.post(class::SIGNALLED, NO_PIN, 2, |id| queue.report(2, id, SUCCESS)));
        });
        assert_eq!(queue.poll(0), [1]);
        queue.report(1, read, SUCCESS);
        assert_eq!([queue.poll(1), queue.poll(2)], [[0], [2]]);
        poster.join().unwrap();
    });
}

#[test]
fn salvage_takes_no_request_that_is_still_being_posted() {
    loom::model(|| {
        let queue = Queue::new(2);
        assert!(queue.post(class::SIGNALLED, NO_PIN, 0, drop));
        let poster = beside(&queue, |queue| {
            (1..3).take_while(|&token| queue.post(class::SIGNALLED, NO_PIN, token, drop)).count()
        });
        queue.ledger.set_gate(0);
        let mut back = queue.salvage();
        let posted = 1 + poster.join().unwrap();
        back.extend(queue.salvage());
        assert_eq!(back, Vec::from_iter(0..posted));
    });
}

/// The provider refuses a request while the poller salvages.
#[test]
fn a_request_is_either_withdrawn_or_salvaged() {
    loom::model(|| {
        let queue = Queue::new(3);
        assert!(queue.post(class::SIGNALLED, NO_PIN, 0, drop));
        let poster = beside(&queue, |queue| {
            let slot = queue.ledger.head();
            assert!(queue.admits(slot));
            // SAFETY: one thread posts, the slot has room, and it is not committed.
            unsafe {
                slot.fill(class::SIGNALLED, Op::Send, NO_PIN, Bufs::default(), 3);
                drop(slot.withdraw());
            }
            queue.touch(3);
            assert!(queue.post(class::SIGNALLED, NO_PIN, 1, drop));
        });
        let mut back = queue.salvage();
        poster.join().unwrap();
        back.extend(queue.salvage());
        assert_eq!(back, [0, 1]);
    });
}

/// The second batch begins at the first one's last step, and wraps into the slot that the poller is emptying.
#[test]
fn requests_that_share_a_slot_retire_together_across_the_wrap() {
    loom::model(|| {
        let queue = Queue::new(2);
        let poster = beside(&queue, |queue| {
            for (entry, tokens) in [0..2, 2..4].into_iter().enumerate() {
                assert_eq!(queue.batch(&[tokens], |slots| queue.report(entry, slots[0].wr_id(), SUCCESS)), 2);
            }
        });
        assert_eq!([queue.poll(0), queue.poll(1)], [[0, 1], [2, 3]]);
        poster.join().unwrap();
        assert_eq!(queue.ledger.busy(), 0);
    });
}

/// A batch fills slots past `head`, which look like committed ones.
#[test]
fn salvage_takes_nothing_from_a_batch_under_way() {
    loom::model(|| {
        let queue = Queue::new(3);
        let poster = beside(&queue, |queue| queue.batch(&[0..1, 1..3], |_| ()));
        queue.ledger.set_gate(0);
        let mut back = queue.salvage();
        let posted = poster.join().unwrap();
        back.extend(queue.salvage());
        assert_eq!(back, Vec::from_iter(0..posted));
    });
}

/// The provider takes the first request of a batch and refuses the others, which then have no completion to wait for.
#[test]
fn what_a_provider_refuses_of_a_batch_is_salvaged_once() {
    loom::model(|| {
        let queue = Queue::new(3);
        let poster = beside(&queue, |queue| {
            queue.batch(&[0..1, 1..3], |slots| {
                queue.report(0, slots[0].wr_id(), SUCCESS);
                // SAFETY: the batch has filled the slot, and has not ended.
                unsafe { slots[1].demote() };
            })
        });
        let mut back = queue.poll(0);
        back.extend(queue.salvage());
        assert_eq!(poster.join().unwrap(), 3);
        back.extend(queue.salvage());
        assert_eq!(back, [0, 1, 2]);
    });
}

/// Salvage makes room in a full ring. The poster must see the closed gate before it sees that room.
#[test]
fn a_salvaged_slot_is_not_filled_again() {
    loom::model(|| {
        let queue = Queue::new(1);
        assert!(queue.post(class::SIGNALLED, NO_PIN, 0, drop));
        let poster = beside(&queue, |queue| queue.post(class::SIGNALLED, NO_PIN, 1, drop));
        queue.ledger.set_gate(0);
        assert_eq!(queue.salvage(), [0]);
        assert!(!poster.join().unwrap());
    });
}

/// The slot is filled again meanwhile, by a request with another attachment.
#[test]
fn an_attachment_is_in_use_until_the_device_has_finished() {
    loom::model(|| {
        let queue = Queue::new(1);
        let slot = queue.ledger.head();
        assert!(queue.post(class::SIGNALLED, 7, 0, drop));
        let worker = beside(&queue, move |queue| {
            // Memory 3 stands for the attached region.
            queue.touch(3);
            queue.report(0, slot.wr_id(), SUCCESS);
            assert_eq!(queue.poll(0), [0]);
            assert!(queue.post(class::SIGNALLED, NO_PIN, 1, |id| queue.report(1, id, SUCCESS)));
            assert_eq!(queue.poll(1), [1]);
            assert!(queue.post(class::SIGNALLED, 8, 2, drop));
        });
        if !queue.ledger.uses(7) {
            queue.touch(3);
        }
        worker.join().unwrap();
        assert_eq!((queue.ledger.uses(7), queue.ledger.uses(8)), (false, true));
    });
}
