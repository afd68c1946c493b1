//! The ledger, its retiring and its salvage under loom, which tries the orders and the stale reads that the memory
//! model allows. Only the device and the posting call are stand-ins. Run with `scripts/loom`.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread::{spawn, yield_now};

use super::admit::{Fault, vacancy};
use super::completion::Op;
use super::cq_shared::{Fate, Notice};
use super::ledger::{Ledger, NO_PIN, Pin, Slot, class};
use super::retire::{BATCH, Polled};
use super::salvage::Salvage;
use crate::{Bufs, sys};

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
        let ledger = Ledger::new(depth, None);
        ledger.set_gate(2);
        Arc::new(Self { ledger, entries: Default::default(), memory: Default::default() })
    }

    /// Fills `slot` once it has room, unless the gate closes first. `AFTER_RUN` follows a run of one.
    fn fill(&self, slot: Slot, class: u8, pin: Pin, token: usize) -> bool {
        loop {
            match vacancy(&self.ledger, slot) {
                Ok(()) => break,
                Err(Fault::Full) => yield_now(),
                Err(_) => return false,
            }
        }
        // SAFETY: one thread posts, and the slot has room.
        unsafe {
            if class == class::AFTER_RUN {
                slot.prepare(1, None);
            }
            slot.fill(class, Op::Send, pin, Bufs::default(), token as u64);
        }
        true
    }

    /// Posts as `SendQueue::post` does. `device` runs inside the provider's call, so before the commit.
    fn post(&self, class: u8, pin: Pin, token: usize, device: impl FnOnce(Slot)) -> bool {
        let slot = self.ledger.head();
        let taken = self.fill(slot, class, pin, token);
        if taken {
            self.touch(token);
            device(slot);
            // SAFETY: one thread posts, and it has filled the slot.
            unsafe { self.ledger.commit(slot.next()) };
        }
        taken
    }

    fn touch(&self, token: usize) {
        self.memory[token].with_mut(|_| ());
    }

    fn report(&self, entry: usize, slot: Slot, status: u32) {
        self.entries[entry].store(slot.wr_id() | u64::from(status), Release);
    }

    /// Hands out `wcs` as a `Cq` does, and returns the tokens.
    fn retire(&self, wcs: &[sys::ibv_wc]) -> Vec<usize> {
        let mut polled = Polled::<()>::new();
        // SAFETY: the entries fit, and name slots of the ledger, which outlives the batch.
        unsafe {
            polled.wcs.start().copy_from(wcs.as_ptr(), wcs.len());
            polled.refilled(wcs.len());
        }
        polled.iter().map(|done| done.token() as usize).inspect(|&token| self.touch(token)).collect()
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
        salvage.take_notices(&mut vec![Notice { fate: Fate::Stopped(self.ledger.clone()), qp_num: 0, _keep: None }]);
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
                assert!(queue.post(class::SIGNALLED, NO_PIN, token, |slot| queue.report(token, slot, SUCCESS)));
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
                assert!(queue.post(class::AFTER_RUN, NO_PIN, 2 * run + 1, |slot| queue.report(run, slot, SUCCESS)));
            }
        });
        assert_eq!([queue.poll(0), queue.poll(1)], [[0, 1], [2, 3]]);
        poster.join().unwrap();
        assert_eq!(queue.ledger.busy(), 0);
    });
}

/// The search for the run's start must not go on into the slots that the poster is filling anew.
#[test]
fn a_broken_run_takes_nothing_newer_with_it() {
    loom::model(|| {
        let queue = Queue::new(2);
        let poster = beside(&queue, |queue| {
            assert!(queue.post(class::UNSIGNALLED, NO_PIN, 0, |slot| queue.report(0, slot, FLUSHED)));
            assert!(queue.post(class::AFTER_RUN, NO_PIN, 1, |slot| queue.report(1, slot, FLUSHED)));
            assert!(queue.post(class::UNSIGNALLED, NO_PIN, 2, drop));
            assert!(queue.post(class::AFTER_RUN, NO_PIN, 3, |slot| queue.report(2, slot, FLUSHED)));
        });
        assert_eq!([queue.poll(0), queue.poll(1), queue.poll(2)], [&[0][..], &[1], &[2, 3]]);
        poster.join().unwrap();
    });
}

#[test]
fn a_completion_that_overtakes_retires_only_its_own_slot() {
    loom::model(|| {
        let queue = Queue::new(2);
        let read = queue.ledger.head();
        let poster = beside(&queue, |queue| {
            assert!(queue.post(class::SIGNALLED, NO_PIN, 0, drop));
            assert!(queue.post(class::SIGNALLED, NO_PIN, 1, |slot| queue.report(0, slot, SUCCESS)));
            assert!(queue.post(class::SIGNALLED, NO_PIN, 2, |slot| queue.report(2, slot, SUCCESS)));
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

/// The provider takes the first request of a batch, and refuses the second.
#[test]
fn a_request_is_either_withdrawn_or_salvaged() {
    loom::model(|| {
        let queue = Queue::new(3);
        assert!(queue.post(class::SIGNALLED, NO_PIN, 0, drop));
        let poster = beside(&queue, |queue| {
            let (first, second) = (queue.ledger.head(), queue.ledger.head().next());
            assert!(queue.fill(first, class::UNSIGNALLED, NO_PIN, 1));
            assert!(queue.fill(second, class::AFTER_RUN, NO_PIN, 2));
            queue.touch(1);
            // SAFETY: one thread posts, and it has filled both slots and committed neither.
            unsafe {
                assert_eq!(second.withdraw(0).1, 1);
                queue.ledger.commit(second);
            }
            queue.touch(2);
        });
        let mut back = queue.salvage();
        poster.join().unwrap();
        back.extend(queue.salvage());
        assert_eq!(back, [0, 1]);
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
            queue.report(0, slot, SUCCESS);
            assert_eq!(queue.poll(0), [0]);
            assert!(queue.post(class::SIGNALLED, NO_PIN, 1, |slot| queue.report(1, slot, SUCCESS)));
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
