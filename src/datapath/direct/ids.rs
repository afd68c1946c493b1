//! Finding the `wr_id` of a completion. The card reports only the queue pair's number and the index of the entry.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// The `wr_id` of each entry of one work queue. The poster stores it before the doorbell, and the poller loads it after
/// the completion, so the card orders the two. Clones share them.
#[derive(Clone)]
pub(in crate::datapath) struct Ids(Arc<[AtomicU64]>);

impl Ids {
    /// For a ring of this many entries, which is a power of two.
    pub(in crate::datapath) fn new(entries: u32) -> Self {
        assert!(entries.is_power_of_two());
        Self((0..entries).map(|_| AtomicU64::new(0)).collect())
    }

    /// Where in the ring the entry with this `counter` is, and its `wr_id`.
    #[inline(always)]
    pub(super) fn at(&self, counter: usize) -> (usize, &AtomicU64) {
        let index = counter & (self.0.len() - 1);
        // SAFETY: the length is a power of two.
        (index, unsafe { self.0.get_unchecked(index) })
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }
}

/// No queue pair has this number, since theirs have 24 bits.
const VACANT: u32 = u32::MAX;

/// The [`Ids`] of the work queues that report to one completion queue, by their queue pair's number.
///
/// It is a hash table with linear probing that is at most a quarter full, so a search takes about one step however many
/// queue pairs there are.
pub(super) struct IdTable {
    slots: Box<[(u32, Ids)]>,
    /// Leaves as many bits of a hash as index the slots.
    shift: u32,
    len: usize,
    /// What a vacant slot holds.
    nothing: Ids,
}

impl Default for IdTable {
    fn default() -> Self {
        Self::with_slots(4)
    }
}

impl IdTable {
    fn with_slots(count: usize) -> Self {
        let nothing = Ids::new(1);
        Self { slots: vec![(VACANT, nothing.clone()); count].into(), shift: 32 - count.ilog2(), len: 0, nothing }
    }

    /// Where the search for `qp_num` begins. The factor is 2^32 over the golden ratio, which spreads runs of numbers.
    #[inline(always)]
    fn home(&self, qp_num: u32) -> usize {
        (qp_num.wrapping_mul(0x9e37_79b9) >> self.shift) as usize
    }

    /// The slot that has `qp_num`, or the vacant one that would.
    fn position(&self, qp_num: u32) -> usize {
        let mut at = self.home(qp_num);
        while ![qp_num, VACANT].contains(&self.slots[at].0) {
            at = (at + 1) % self.slots.len();
        }
        at
    }

    /// The ids of `qp_num`, if they are in the first slot that a search looks at.
    #[inline(always)]
    pub(super) fn get_quickly(&self, qp_num: u32) -> Option<&Ids> {
        // SAFETY: the shift leaves an index of a slot.
        let (number, ids) = unsafe { self.slots.get_unchecked(self.home(qp_num)) };
        (*number == qp_num).then_some(ids)
    }

    pub(super) fn get(&self, qp_num: u32) -> Option<&Ids> {
        let (number, ids) = &self.slots[self.position(qp_num)];
        (*number == qp_num).then_some(ids)
    }

    /// Takes the place of any earlier queue pair with this number.
    pub(super) fn insert(&mut self, qp_num: u32, ids: Ids) {
        if 4 * (self.len + 1) > self.slots.len() {
            let old = std::mem::replace(self, Self::with_slots(2 * self.slots.len()));
            old.slots.into_iter().filter(|slot| slot.0 != VACANT).for_each(|(number, ids)| self.insert(number, ids));
        }
        let at = self.position(qp_num);
        self.len += usize::from(self.slots[at].0 == VACANT);
        self.slots[at] = (qp_num, ids);
    }

    /// Does nothing if a later queue pair has taken the number.
    pub(super) fn remove(&mut self, qp_num: u32, ids: &Ids) {
        let mut at = self.position(qp_num);
        if !Arc::ptr_eq(&self.slots[at].1.0, &ids.0) {
            return;
        }
        (self.slots[at], self.len) = ((VACANT, self.nothing.clone()), self.len - 1);
        // A search must not stop at the gap, so the slots after it are placed anew.
        loop {
            at = (at + 1) % self.slots.len();
            let moved = std::mem::replace(&mut self.slots[at], (VACANT, self.nothing.clone()));
            if moved.0 == VACANT {
                return;
            }
            let place = self.position(moved.0);
            self.slots[place] = moved;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn the_table_agrees_with_a_map_under_random_changes() {
        let (mut random, mut table, mut map) = (fastrand::Rng::with_seed(1), IdTable::default(), HashMap::new());
        let numbers: Vec<u32> = (0..200).map(|_| random.u32(..1 << 24)).collect();
        for _ in 0..2000 {
            let number = numbers[random.usize(..numbers.len())];
            if random.bool() {
                let ids = Ids::new(2);
                table.insert(number, ids.clone());
                // The queue pair that had the number before ends late.
                map.insert(number, ids).inspect(|earlier| table.remove(number, earlier));
            } else if let Some(ids) = map.remove(&number) {
                table.remove(number, &ids);
            }
            let address = |ids: &Ids| ids.0.as_ptr();
            assert!(numbers.iter().all(|&number| table.get(number).map(address) == map.get(&number).map(address)));
            assert_eq!(table.len, map.len());
        }
    }

    #[test]
    fn a_run_of_numbers_is_found_in_one_step_each() {
        let mut table = IdTable::default();
        (256..10_256).for_each(|number| table.insert(number, Ids::new(1)));
        assert!((256..10_256).all(|number| table.get_quickly(number).is_some()));
    }
}
