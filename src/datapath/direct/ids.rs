//! Finding the `wr_id` of a completion. A card reports only the queue pair's number, and an index of 16 bits.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

/// The `wr_id` of each entry of one work queue. The poster stores it before the doorbell, and the poller loads it after
/// the completion, so the card orders the two. Clones share them.
#[derive(Clone)]
pub(in crate::datapath) struct Ids {
    all: Arc<[AtomicU64]>,
    /// One less than their number.
    mask: u32,
    /// On EFA, the bits above the mask that the queue's identifiers have.
    generation: u16,
}

impl Ids {
    /// For this many indices, which is a power of two.
    pub(in crate::datapath) fn new(entries: u32) -> Self {
        assert!(entries.is_power_of_two());
        Self { all: (0..entries).map(|_| AtomicU64::new(0)).collect(), mask: entries - 1, generation: 0 }
    }

    /// Marks the identifiers with as much of `generation` as they have room for.
    pub(super) fn of_generation(self, generation: u16) -> Self {
        Self { generation: generation.wrapping_mul((self.mask + 1) as u16), ..self }
    }

    /// Plain copies, which the compiler can keep in registers while a ring is written.
    #[inline(always)]
    pub(super) fn view(&self) -> IdsView<'_> {
        IdsView { all: &self.all, mask: self.mask as usize, generation: self.generation }
    }
}

#[derive(Clone, Copy)]
pub(super) struct IdsView<'a> {
    all: &'a [AtomicU64],
    mask: usize,
    pub(super) generation: u16,
}

impl<'a> IdsView<'a> {
    /// Where in the ring the entry with this `counter` is, and its `wr_id`.
    #[inline(always)]
    pub(super) fn at(self, counter: usize) -> (usize, &'a AtomicU64) {
        // SAFETY: the mask is less than the length.
        (counter & self.mask, unsafe { self.all.get_unchecked(counter & self.mask) })
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        self.mask + 1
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
    #[inline(never)]
    fn position(&self, qp_num: u32) -> usize {
        let mut at = self.home(qp_num);
        while ![qp_num, VACANT].contains(&self.slots[at].0) {
            at = (at + 1) % self.slots.len();
        }
        at
    }

    #[inline(always)]
    pub(super) fn get(&self, qp_num: u32) -> Option<IdsView<'_>> {
        let in_slot = |at| self.slots.get(at).filter(|slot: &&(u32, Ids)| slot.0 == qp_num);
        in_slot(self.home(qp_num)).or_else(|| in_slot(self.position(qp_num))).map(|(_, ids)| ids.view())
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
        if !Arc::ptr_eq(&self.slots[at].1.all, &ids.all) {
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
            let (address, expected) = (|ids: IdsView| ids.all.as_ptr(), |number| map.get(&number).map(Ids::view));
            assert!(numbers.iter().all(|&number| table.get(number).map(address) == expected(number).map(address)));
            assert_eq!(table.len, map.len());
        }
    }

    #[test]
    fn a_run_of_numbers_is_found_in_one_step_each() {
        let mut table = IdTable::default();
        (256..10_256).for_each(|number| table.insert(number, Ids::new(1)));
        assert!((256..10_256).all(|number| table.position(number) == table.home(number)));
    }
}
