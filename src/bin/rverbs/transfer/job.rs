//! The test that a client asks for.

use anyhow::{Result, ensure};
use rdma_verbs::pool::{Kind, Pages, Pool};
use serde::{Deserialize, Serialize};

use crate::units;

/// The client's credentials are this as JSON.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Job {
    pub version: u32,
    pub pages: u64,
    pub page_size: u64,
    pub depth: u64,
    pub verify: bool,
}

impl Job {
    pub const VERSION: u32 = 1;

    pub fn check(&self, max_memory: u64) -> Result<()> {
        let Self { version, pages, page_size, depth, .. } = *self;
        ensure!(version == Self::VERSION, "the test has version {version}, and only {} is known", Self::VERSION);
        ensure!((1..=1 << 20).contains(&pages), "--pages is from 1 to 1048576, not {pages}");
        ensure!((1..=64).contains(&depth), "--depth is from 1 to 64, not {depth}");
        ensure!(pages * depth <= 1 << 22, "--pages times --depth is at most 4194304, not {}", pages * depth);
        ensure!(page_size > 0, "--page-size is at least 1 byte");
        ensure!(
            page_size.checked_mul(pages * depth).is_some_and(|bytes| bytes <= max_memory),
            "{depth} lists of {pages} pages of {} are more than the {} of --max-memory",
            units::size(page_size),
            units::size(max_memory)
        );
        Ok(())
    }

    pub fn pool_pages(&self) -> usize {
        (self.pages * self.depth) as usize
    }

    /// One list for each transfer under way. Each runs backwards through the pool, so that no pages can be merged.
    pub fn lists<K: Kind>(&self, pool: &Pool<K>) -> Result<Vec<Pages<K>>> {
        let list = |first| pool.take_at((first..self.pool_pages()).step_by(self.depth as usize).rev());
        Ok((0..self.depth as usize).map(list).collect::<Result<_, _>>()?)
    }

    /// What the page at `position` of the transfer `round` is filled from.
    pub fn serial(&self, round: u64, position: usize) -> u64 {
        round * self.pages + position as u64
    }
}
