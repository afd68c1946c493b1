//! An engine's settings and fixed limits, and two small helpers.

use std::hash::{BuildHasher, RandomState};
use std::thread::JoinHandle;
use std::time::Duration;

use crate::error::{Error, Result};

/// The most unfinished transfers with one peer. Leases and unread messages each have the same limit.
pub(super) const MAX_OPEN: usize = 4096;
/// The most runs in all the leases to one peer.
pub(super) const MAX_OPEN_RUNS: usize = 1 << 22;
/// The most work requests that one transfer is cut into.
pub(super) const MAX_SLICES: usize = 1 << 24;

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) slice_size: usize,
    pub(super) window: usize,
    pub(super) path_timeout: Duration,
    pub(super) patience: Duration,
    pub(super) spin: Duration,
    pub(super) max_peers: usize,
    pub(super) max_bytes: usize,
    pub(super) traffic_class: u8,
    pub(super) copy_on_iwarp: bool,
    pub(super) direct: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            slice_size: 128 << 10,
            window: 8 << 20,
            path_timeout: Duration::from_secs(2),
            patience: Duration::from_secs(10),
            spin: Duration::ZERO,
            max_peers: 256,
            max_bytes: usize::try_from(64u64 << 30).unwrap_or(usize::MAX),
            traffic_class: 0,
            copy_on_iwarp: false,
            direct: false,
        }
    }
}

/// A number that others cannot predict.
pub(super) fn random() -> u64 {
    RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
}

pub(super) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
        .map_err(|cause| Error::system(cause, "start a thread"))
}
