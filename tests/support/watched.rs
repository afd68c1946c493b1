//! Memory that shows when the crate frees it.

use std::ptr::NonNull;
use std::sync::Arc;

use rdma_verbs::{Buf, Memory, Pd};

use super::pair::pattern;

/// Memory of a user's own type.
pub struct Watched {
    bytes: Vec<u8>,
    _alive: Arc<()>,
}

impl Watched {
    /// `len` bytes of [`pattern`], and a function that says whether they have been freed.
    pub fn new(len: usize) -> (Self, impl Fn() -> bool + use<>) {
        let alive = Arc::new(());
        let weak = Arc::downgrade(&alive);
        (Self { bytes: pattern(len, 0), _alive: alive }, move || weak.strong_count() == 0)
    }
}

// SAFETY: the bytes are those of a private `Vec`, which nothing else uses.
unsafe impl Memory for Watched {
    fn bytes(&mut self) -> NonNull<[u8]> {
        NonNull::from(&mut self.bytes[..])
    }
}

/// A buffer of 500 bytes, and a function that says whether its memory has been freed.
pub fn watched_buf(pd: &Pd) -> (Buf, impl Fn() -> bool + use<>) {
    let (memory, freed) = Watched::new(500);
    (pd.register(memory).unwrap().into_buf().unwrap(), freed)
}
