//! What the control connection needs of TCP or of a queue pair.

use std::os::fd::BorrowedFd;

use anyhow::Result;

/// Carries whole frames, in order.
pub trait Wire: Send {
    fn send(&mut self, frame: &[u8]) -> Result<()>;
    /// Never blocks. A peer that has gone is an error.
    fn try_recv(&mut self) -> Result<Option<Vec<u8>>>;
    /// After `try_recv` has found nothing, one of these becomes readable when it would find more.
    fn fds(&self) -> [BorrowedFd<'_>; 2];
}
