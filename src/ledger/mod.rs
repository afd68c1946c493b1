//! What the device has been given.

#[cfg(all(test, loom))]
pub(crate) mod interleavings;
pub(crate) mod reclaim;
pub(crate) mod ring;
pub(crate) mod scratch;
pub(crate) mod slot;
pub(crate) mod state;
pub(crate) mod sync;
