//! Counting messages that finish in any order, as they do on EFA.

/// Tracks the first serial number that has not finished. Slots are reused in order, so only that frees one.
#[derive(Clone, Default)]
pub struct Reorder {
    next: u64,
    /// Whether each of the numbers from `next` on has finished, round the window.
    early: Box<[bool]>,
}

impl Reorder {
    /// No message runs `window` or more ahead of an unfinished one.
    pub fn new(window: u32) -> Self {
        Self { next: 0, early: vec![false; window.next_power_of_two() as usize].into() }
    }

    /// Notes that message `serial` has finished, and returns how many in a row have, from the first on.
    pub fn finish(&mut self, serial: u64) -> u64 {
        let mask = self.early.len() - 1;
        self.early[serial as usize & mask] = true;
        while std::mem::take(&mut self.early[self.next as usize & mask]) {
            self.next += 1;
        }
        self.next
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_waits_for_the_slowest_message() {
        let mut reorder = Reorder::new(3);
        assert_eq!([2, 1, 0, 3, 5, 6, 4].map(|serial| reorder.finish(serial)), [0, 0, 3, 4, 4, 4, 7]);
    }
}
