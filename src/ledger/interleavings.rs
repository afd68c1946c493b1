//! The ledger under loom, which tries the orders of threads and the stale reads that the memory model allows. These
//! tests call what the data path calls, and only the device is a stand-in. Run them with `scripts/loom`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::thread::{JoinHandle, spawn, yield_now};

use super::batch::Listed;
use super::poller::Poller;
use super::poster::{NoRoom, PoolPoster, PostFailure, Poster, QueuePair, Record, Room, Ticket};
use super::reclaim::{Notice, Progress, Reclaimer};
use super::ring::Ledger;
use super::state::Uses;
use crate::completion::{Cause, Completion, Cqe, Op};
use crate::error::{Error, ErrorKind};
use crate::memory::Bufs;
use crate::sys;

const SUCCESS: u32 = sys::IBV_WC_SUCCESS;
const FLUSHED: u32 = sys::IBV_WC_WR_FLUSH_ERR;
const KEY: usize = 2;
const REFUSED: PostFailure = PostFailure { errno: libc::EINVAL, call: "the device", refused: true };

/// A work queue's device. Tokens are below 4.
struct Device {
    ledger: Arc<Ledger>,
    /// The completion queue. An entry is a `wr_id` with the status in the bits that its alignment leaves free. It
    /// orders the device before the poller and nothing else, so it hides no missing order in the ledger.
    entries: [AtomicU64; 4],
    /// Each request's memory. The device uses it and then the application does, so loom reports an early return as a
    /// race.
    memory: [UnsafeCell<()>; 4],
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Device {}

impl QueuePair for Device {
    fn closed(&self, _: Op, _: u32) -> Error {
        ErrorKind::QpFailed.into()
    }

    fn refused(&self, _: Op, _: PostFailure) -> Error {
        ErrorKind::InvalidInput.into()
    }

    fn post_failed(&self, _: PostFailure) {
        self.ledger.close(Cause::Post);
    }

    fn flush_again(&self) {}
}

impl Device {
    fn new(depth: u32) -> Arc<Self> {
        let ledger = Ledger::new(depth);
        ledger.admit(KEY);
        Arc::new(Self { ledger, entries: Default::default(), memory: Default::default() })
    }

    fn touch(&self, token: usize) {
        self.memory[token].with_mut(|_| ());
    }

    fn report(&self, entry: usize, id: u64, status: u32) {
        self.entries[entry].store(id | u64::from(status), Release);
    }

    /// Hands out `entries`, and returns the tokens of the requests that they end.
    fn complete(&self, entries: &mut [Cqe]) -> Vec<usize> {
        let mut poller = Poller::new(entries.as_mut_ptr(), None);
        // SAFETY: one thread polls, and the entries name slots of the ledger, which outlives the batch.
        unsafe { poller.load(entries.as_mut_ptr(), entries.len()) };
        let ended = |done: Completion| done.token() as usize + 1 - done.requests() as usize..=done.token() as usize;
        poller.completions(true).flat_map(ended).inspect(|&token| self.touch(token)).collect()
    }

    /// Waits for an entry of the completion queue, and hands it out.
    fn poll(&self, entry: usize) -> Vec<usize> {
        loop {
            match self.entries[entry].load(Acquire) {
                0 => yield_now(),
                word => {
                    return self.complete(&mut [Cqe { id: word & !63, status: word as u32 & 63, ..Cqe::default() }]);
                }
            }
        }
    }

    /// What the poller does on hearing that the device has stopped.
    fn reclaim(&self) -> Vec<usize> {
        let (mut reclaimer, mut entries, ledger) = (Reclaimer::default(), [Cqe::default(); 4], self.ledger.clone());
        let notice = Notice { progress: Progress::Stopped, ledger, qp_num: 0, _reservation: None, _srq: None };
        reclaimer.take_notices(&mut vec![notice]);
        reclaimer.found_empty();
        let count = reclaimer.flush(&mut entries);
        self.complete(&mut entries[..count])
    }
}

/// A request of a batch is written down as its `wr_id`.
impl Listed for u64 {
    fn id(&self) -> u64 {
        *self
    }

    fn signal(&mut self, id: u64) {
        *self = id;
    }
}

fn signalled(token: usize) -> Record {
    let (bufs, token, uses) = (Bufs::default(), token as u64, Uses::NONE);
    Record { bufs, token, op: Op::Send, uses, lone: false, has_header: false, quiet: false, all_signalled: false }
}

fn quiet(token: usize) -> Record {
    Record { quiet: true, ..signalled(token) }
}

/// Waits for room, unless the queue closes first.
fn wait_for(room: Room<'_>) -> bool {
    loop {
        match room.check() {
            Err(NoRoom::Full) => yield_now(),
            other => return other.is_ok(),
        }
    }
}

struct Queue {
    poster: Poster<u64>,
    device: Arc<Device>,
}

impl Queue {
    fn new(depth: u32) -> (Self, Arc<Device>) {
        let device = Device::new(depth);
        let poster = Poster::new(device.clone(), device.ledger.clone(), false, |len| vec![0; len]);
        (Self { poster, device: device.clone() }, device)
    }

    fn pool(depth: u32) -> (Self, Arc<Device>) {
        let (queue, device) = Self::new(depth);
        (Self { poster: queue.poster.pooled(true), ..queue }, device)
    }

    /// Runs `work` on a thread of its own.
    fn beside<R: 'static>(mut self, work: impl FnOnce(&mut Self) -> R + 'static) -> JoinHandle<R> {
        spawn(move || work(&mut self))
    }

    /// Returns whether the request was accepted. `give` gets its `wr_id`, inside the provider's call.
    fn post_with(&mut self, record: Record, give: impl FnOnce(&Device, u64) -> Result<(), PostFailure>) -> bool {
        let (cursor, token) = (self.poster.cursor(), record.token as usize);
        let give = |ticket: Ticket<'_>| {
            self.device.touch(token);
            give(&self.device, ticket.id)
        };
        // SAFETY: there is room, and the stand-in tells the truth.
        wait_for(cursor.room()) && unsafe { cursor.post(record, give) }.is_ok()
    }

    /// The device reports nothing.
    fn post(&mut self, record: Record) -> bool {
        self.post_with(record, |_, _| Ok(()))
    }

    /// The device reports the request in this `entry`, before the post has returned.
    fn post_and_report(&mut self, record: Record, entry: usize, status: u32) {
        assert!(self.post_with(record, |device, id| Ok(device.report(entry, id, status))));
    }

    /// Posts READs that share a slot, unless the queue closes first. `give` gets the marker and the slot's `wr_id`.
    fn group(&mut self, tokens: Range<usize>, give: impl FnOnce(&Device, [u64; 2]) -> Result<(), PostFailure>) -> bool {
        let device = &*self.device;
        loop {
            if let Some(cursor) = self.poster.cursor().reach(tokens.len(), KEY) {
                let (record, count) = ((Op::Read, Uses(7), tokens.end as u64 - 1), tokens.len() as u32);
                let give = |ids| {
                    tokens.for_each(|token| device.touch(token));
                    give(device, ids)
                };
                // SAFETY: there is room, and the stand-in tells the truth.
                return unsafe { cursor.post_group(record, count, give) }.is_ok();
            }
            if device.ledger.open_key() == 0 {
                return false;
            }
            yield_now();
        }
    }

    /// Posts `groups` of requests, of each of which only the last is signalled. `give` gets their `wr_id`s, and returns
    /// how many of them the provider takes. Returns how many were accepted before the queue closed.
    fn batch(&mut self, groups: &[Range<usize>], give: impl FnOnce(&Device, &[u64]) -> usize) -> usize {
        let (mut count, all) = (0, groups.iter().map(Range::len).sum());
        // SAFETY: a request is pushed only once it has been admitted, the batch is finished, and the stand-in tells the
        // truth.
        unsafe {
            let mut batch = self.poster.batch();
            for (token, end) in groups.iter().flat_map(|tokens| tokens.clone().map(|token| (token, tokens.end))) {
                let step = batch.step();
                if !(batch.admits(step, &KEY) || wait_for(batch.room(step))) {
                    break;
                }
                let record = if token + 1 < end && batch.may_be_quiet() { quiet(token) } else { signalled(token) };
                batch.push(step, record, |listed, ticket| *listed = ticket.id);
                count += 1;
            }
            let give = |list: Range<*mut u64>| {
                groups.iter().cloned().flatten().take(count).for_each(|token| self.device.touch(token));
                let taken = give(&self.device, std::slice::from_raw_parts(list.start, count));
                if taken < count { Err((REFUSED, list.start.add(taken))) } else { Ok(()) }
            };
            batch.finish(count < all, give);
        }
        count
    }
}

#[test]
fn slots_change_hands_as_the_ring_wraps() {
    loom::model(|| {
        let (queue, device) = Queue::new(1);
        let poster = queue.beside(|queue| (0..4).for_each(|n| queue.post_and_report(signalled(n), n, SUCCESS)));
        (0..4).for_each(|token| assert_eq!(device.poll(token), [token]));
        poster.join().unwrap();
        assert_eq!(device.ledger.in_flight(), 0);
    });
}

#[test]
fn a_run_completes_with_its_signalled_request_across_the_wrap() {
    loom::model(|| {
        let (queue, device) = Queue::new(2);
        let poster = queue.beside(|queue| {
            for run in 0..2 {
                assert!(queue.post(quiet(2 * run)));
                // Half the queue has gone unsignalled, so the ledger signals this one.
                queue.post_and_report(quiet(2 * run + 1), run, SUCCESS);
            }
        });
        assert_eq!([device.poll(0), device.poll(1)], [[0, 1], [2, 3]]);
        poster.join().unwrap();
        assert_eq!(device.ledger.in_flight(), 0);
    });
}

/// The entry of the unsignalled request names a marker, and completes nothing.
#[test]
fn a_broken_run_takes_nothing_newer_with_it() {
    loom::model(|| {
        let (queue, device) = Queue::new(2);
        let poster = queue.beside(|queue| {
            queue.post_and_report(quiet(0), 0, FLUSHED);
            queue.post_and_report(signalled(1), 1, FLUSHED);
            assert!(queue.post(quiet(2)));
            queue.post_and_report(signalled(3), 2, FLUSHED);
        });
        assert_eq!([device.poll(0), device.poll(1), device.poll(2)], [&[][..], &[0, 1], &[2, 3]]);
        poster.join().unwrap();
    });
}

#[test]
fn a_completion_that_overtakes_empties_only_its_own_slot() {
    loom::model(|| {
        let ((mut queue, device), mut slow) = (Queue::new(2), 0);
        assert!(queue.post_with(signalled(0), |_, id| Ok(slow = id)));
        let poster = queue.beside(|queue| {
            queue.post_and_report(signalled(1), 0, SUCCESS);
            queue.post_and_report(signalled(2), 2, SUCCESS);
        });
        assert_eq!(device.poll(0), [1]);
        device.report(1, slow, SUCCESS);
        assert_eq!([device.poll(1), device.poll(2)], [[0], [2]]);
        poster.join().unwrap();
    });
}

#[test]
fn no_request_is_reclaimed_while_it_is_being_posted() {
    loom::model(|| {
        let (mut queue, device) = Queue::new(2);
        assert!(queue.post(signalled(0)));
        let poster = queue.beside(|queue| (1..3).take_while(|&token| queue.post(signalled(token))).count());
        device.ledger.close(Cause::Stopped);
        let mut back = device.reclaim();
        let posted = 1 + poster.join().unwrap();
        back.extend(device.reclaim());
        assert_eq!(back, Vec::from_iter(0..posted));
    });
}

/// The provider refuses a request while the poller reclaims.
#[test]
fn a_request_is_either_withdrawn_or_reclaimed() {
    loom::model(|| {
        let (mut queue, device) = Queue::new(3);
        assert!(queue.post(signalled(0)));
        let poster = queue.beside(|queue| {
            assert!(!queue.post_with(signalled(3), |_, _| Err(REFUSED)));
            queue.device.touch(3);
            assert!(queue.post(signalled(1)));
        });
        let mut back = device.reclaim();
        poster.join().unwrap();
        back.extend(device.reclaim());
        assert_eq!(back, [0, 1]);
    });
}

#[test]
fn a_failed_post_that_may_still_run_stays_in_the_ledger() {
    loom::model(|| {
        let (queue, device) = Queue::new(2);
        let poster = queue.beside(|queue| {
            assert!(queue.post_with(signalled(0), |_, _| Err(PostFailure { refused: false, ..REFUSED })));
            assert!(!queue.post(signalled(1)));
        });
        let mut back = device.reclaim();
        poster.join().unwrap();
        back.extend(device.reclaim());
        assert_eq!(back, [0]);
    });
}

/// The second batch begins at the first one's last step, and wraps into the slot that the poller is emptying.
#[test]
fn requests_that_share_a_slot_complete_together_across_the_wrap() {
    loom::model(|| {
        let (queue, device) = Queue::new(2);
        let poster = queue.beside(|queue| {
            for (entry, tokens) in [0..2, 2..4].into_iter().enumerate() {
                let give = |device: &Device, ids: &[u64]| {
                    device.report(entry, ids[1], SUCCESS);
                    ids.len()
                };
                assert_eq!(queue.batch(&[tokens], give), 2);
            }
        });
        assert_eq!([device.poll(0), device.poll(1)], [[0, 1], [2, 3]]);
        poster.join().unwrap();
        assert_eq!(device.ledger.in_flight(), 0);
    });
}

/// A batch fills slots past `head`, which look like committed ones.
#[test]
fn nothing_is_reclaimed_from_a_batch_under_way() {
    loom::model(|| {
        let (queue, device) = Queue::new(3);
        let poster = queue.beside(|queue| queue.batch(&[0..1, 1..3], |_, ids| ids.len()));
        device.ledger.close(Cause::Stopped);
        let mut back = device.reclaim();
        let posted = poster.join().unwrap();
        back.extend(device.reclaim());
        assert_eq!(back, Vec::from_iter(0..posted));
    });
}

/// The provider takes the first request of a batch and refuses the others, which then have no completion to wait for.
#[test]
fn what_a_provider_refuses_of_a_batch_is_reclaimed_once() {
    loom::model(|| {
        let (queue, device) = Queue::new(3);
        let poster = queue.beside(|queue| {
            queue.batch(&[0..1, 1..3], |device, ids| {
                device.report(0, ids[0], SUCCESS);
                1
            })
        });
        let mut back = device.poll(0);
        back.extend(device.reclaim());
        assert_eq!(poster.join().unwrap(), 3);
        back.extend(device.reclaim());
        assert_eq!(back, [0, 1, 2]);
    });
}

/// Reclaiming makes room in a full ring. The poster must see that the queue is closed before it sees that room.
#[test]
fn a_reclaimed_slot_is_not_filled_again() {
    loom::model(|| {
        let (mut queue, device) = Queue::new(1);
        assert!(queue.post(signalled(0)));
        let poster = queue.beside(|queue| queue.post(signalled(1)));
        device.ledger.close(Cause::Stopped);
        assert_eq!(device.reclaim(), [0]);
        assert!(!poster.join().unwrap());
    });
}

/// The slot is filled again meanwhile, by a request with another attachment.
#[test]
fn an_attachment_is_in_use_until_the_device_has_finished() {
    loom::model(|| {
        let ((mut queue, device), mut first) = (Queue::new(1), 0);
        assert!(queue.post_with(Record { uses: Uses(7), ..signalled(0) }, |_, id| Ok(first = id)));
        let worker = queue.beside(move |queue| {
            // Memory 3 stands for the attached region.
            queue.device.touch(3);
            queue.device.report(0, first, SUCCESS);
            assert_eq!(queue.device.poll(0), [0]);
            queue.post_and_report(signalled(1), 1, SUCCESS);
            assert_eq!(queue.device.poll(1), [1]);
            assert!(queue.post(Record { uses: Uses(8), ..signalled(2) }));
        });
        if !device.ledger.uses(Uses(7)) {
            device.touch(3);
        }
        worker.join().unwrap();
        assert_eq!((device.ledger.uses(Uses(7)), device.ledger.uses(Uses(8))), (false, true));
    });
}

/// The second receive overtakes the first, and the third takes its slot.
#[test]
fn a_shared_queue_reuses_the_slot_that_completed() {
    loom::model(|| {
        let (device, mut pool) = (Device::new(1), PoolPoster::default());
        pool.resize(Some(device.ledger.clone()), 2);
        let poster = {
            let device = device.clone();
            spawn(move || {
                for (token, entry) in [(0, 2), (1, 0), (2, 1)] {
                    let give = |ticket: Ticket<'_>| {
                        device.touch(token);
                        Ok(device.report(entry, ticket.id, SUCCESS))
                    };
                    let receive = || Record { op: Op::Recv, ..signalled(token) };
                    // SAFETY: the stand-in tells the truth.
                    while unsafe { pool.post(receive(), give, |_| unreachable!()) }.is_err() {
                        yield_now();
                    }
                }
            })
        };
        assert_eq!([device.poll(0), device.poll(1), device.poll(2)], [[1], [2], [0]]);
        poster.join().unwrap();
    });
}

/// The first request stays in flight while three more go through the pool's other place.
#[test]
fn a_pool_goes_round_a_slow_request() {
    loom::model(|| {
        let ((mut queue, device), mut slow) = (Queue::pool(2), 0);
        assert!(queue.post_with(signalled(0), |_, id| Ok(slow = id)));
        let poster = queue.beside(|queue| {
            for token in 1..4 {
                while !queue.poster.make_room() {
                    yield_now();
                }
                queue.post_and_report(quiet(token), token, SUCCESS);
            }
        });
        (1..4).for_each(|token| assert_eq!(device.poll(token), [token]));
        poster.join().unwrap();
        assert_eq!(device.ledger.in_flight(), 1);
        device.report(0, slow, SUCCESS);
        assert_eq!(device.poll(0), [0]);
    });
}

/// The poster reorders the ring and fills a slot while the poller searches for the requests that are left.
#[test]
fn a_reordered_pool_is_reclaimed_once() {
    loom::model(|| {
        let (mut queue, device) = Queue::pool(2);
        assert!(queue.post(signalled(0)));
        queue.post_and_report(signalled(3), 0, SUCCESS);
        assert_eq!(device.poll(0), [3]);
        let poster = queue.beside(|queue| queue.poster.make_room() && queue.post(signalled(1)));
        device.ledger.close(Cause::Stopped);
        let mut back = device.reclaim();
        let posted = 1 + usize::from(poster.join().unwrap());
        back.extend(device.reclaim());
        back.sort();
        assert_eq!(back, Vec::from_iter(0..posted));
    });
}

/// The slot is filled again meanwhile, by a request to another address.
#[test]
fn an_address_is_in_use_until_the_device_has_finished() {
    fn post(queue: &mut Queue, token: usize, address: Uses) -> u64 {
        let (cursor, mut id) = (queue.poster.cursor(), 0);
        let give = |ticket: Ticket<'_>| Ok((ticket.note_address(address), id = ticket.id).0);
        // SAFETY: the queue is empty, and the stand-in tells the truth.
        assert!(unsafe { cursor.post(signalled(token), give) }.is_ok());
        id
    }
    loom::model(|| {
        let (mut queue, device) = Queue::pool(1);
        let first = post(&mut queue, 0, Uses(7));
        let worker = queue.beside(move |queue| {
            // Memory 3 stands for the address handle.
            queue.device.touch(3);
            queue.device.report(0, first, SUCCESS);
            assert_eq!(queue.device.poll(0), [0]);
            queue.post_and_report(signalled(1), 1, SUCCESS);
            assert_eq!(queue.device.poll(1), [1]);
            post(queue, 2, Uses(8));
        });
        if !device.ledger.uses(Uses(7)) {
            device.touch(3);
        }
        worker.join().unwrap();
        assert_eq!((device.ledger.uses(Uses(7)), device.ledger.uses(Uses(8))), (false, true));
    });
}

/// The second group needs the whole ring, and so the slot that the poller is emptying.
#[test]
fn a_group_completes_with_its_last_read_across_the_wrap() {
    loom::model(|| {
        let (queue, device) = Queue::new(2);
        let poster = queue.beside(|queue| {
            assert!(queue.group(0..2, |device, [_, id]| Ok(device.report(0, id, SUCCESS))));
            assert!(queue.group(2..4, |device, [marker, id]| {
                device.report(1, marker, FLUSHED);
                Ok(device.report(2, id, FLUSHED))
            }));
        });
        assert_eq!([device.poll(0), device.poll(1), device.poll(2)], [&[0, 1][..], &[], &[2, 3]]);
        poster.join().unwrap();
        assert_eq!((device.ledger.in_flight(), device.ledger.uses(Uses(7))), (0, false));
    });
}

/// The provider takes the group, refuses it, or fails without saying which. An unsignalled request is before it.
#[test]
fn a_group_is_reclaimed_once_and_only_after_its_post() {
    for outcome in [Ok(()), Err(REFUSED), Err(PostFailure { refused: false, ..REFUSED })] {
        loom::model(move || {
            let (mut queue, device) = Queue::new(3);
            assert!(queue.post(quiet(0)));
            let poster = queue.beside(move |queue| queue.group(1..3, |_, _| outcome));
            device.ledger.close(Cause::Stopped);
            let mut back = device.reclaim();
            let posted = if poster.join().unwrap() { 3 } else { 1 };
            back.extend(device.reclaim());
            assert_eq!(back, Vec::from_iter(0..posted));
            assert!(!device.ledger.uses(Uses(7)));
        });
    }
}
