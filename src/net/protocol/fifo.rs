//! A queue of fixed capacity. It takes a third of the instructions of a `VecDeque`, and every message passes through
//! it.

pub struct Fifo<T> {
    /// The length is a power of two.
    items: Box<[Option<T>]>,
    /// How many items have been popped, and pushed.
    head: usize,
    tail: usize,
}

impl<T> Fifo<T> {
    pub fn new(capacity: usize) -> Self {
        Self { items: (0..capacity.next_power_of_two()).map(|_| None).collect(), head: 0, tail: 0 }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.tail.wrapping_sub(self.head)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.head == self.tail
    }

    #[inline(always)]
    fn index(&self, count: usize) -> usize {
        count & self.items.len().wrapping_sub(1)
    }

    /// The caller keeps within the capacity.
    #[inline(always)]
    pub fn push_back(&mut self, item: T) {
        debug_assert!(self.len() < self.items.len());
        std::mem::forget(self.items[self.index(self.tail)].replace(item));
        self.tail = self.tail.wrapping_add(1);
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.items[self.index(self.head)].as_ref()
    }

    pub fn front_mut(&mut self) -> Option<&mut T> {
        self.items[self.index(self.head)].as_mut()
    }

    #[inline(always)]
    pub fn pop_front(&mut self) -> Option<T> {
        self.pop_front_if(|_| true)
    }

    #[inline(always)]
    pub fn pop_front_if(&mut self, is_wanted: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let item = self.items[self.index(self.head)].take_if(is_wanted)?;
        self.head = self.head.wrapping_add(1);
        Some(item)
    }
}
