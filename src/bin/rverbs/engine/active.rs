//! What the latency and the bandwidth test share.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::events::AnyCq;
use super::lane::Lane;
use super::memory::TestMemory;
use super::plan::Plan;
use crate::control::Control;

/// The resources of a test whose queue pairs are connected.
pub struct ActiveTest<'a> {
    pub plan: Plan,
    pub lanes: Vec<Lane<'a>>,
    pub events: &'a mut AnyCq,
    pub memory: &'a mut TestMemory,
    /// Lanes whose flush has not completed.
    pub flushing: usize,
}

impl ActiveTest<'_> {
    pub fn start_flush(&mut self) -> Result<()> {
        self.flushing = self.lanes.len();
        self.lanes.iter_mut().try_for_each(Lane::flush)
    }

    /// Proves every lane before anything is timed. On iWARP the server may not send until the client has.
    pub fn greet(&mut self, control: &Control) -> Result<()> {
        let began = Instant::now();
        self.start_flush()?;
        while self.flushing > 0 {
            ensure!(began.elapsed() < control.timeout, "the queue pairs connected, but nothing gets through them");
            self.events.poll(self.plan.spec.sleep, |_| {
                self.flushing = self.flushing.saturating_sub(1);
                Ok(())
            })?;
        }
        Ok(())
    }
}
