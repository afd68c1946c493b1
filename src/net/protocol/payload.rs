//! Unregistered bytes, which are copied on their way out.

use std::io::IoSlice;

use crate::error::Result;

/// The bytes of a message that have yet to be posted.
pub trait Payload {
    fn left(&self) -> usize;

    /// Passes the first `len` bytes to `copy` in order, each run with its offset.
    fn copy(&self, len: usize, copy: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()>;

    /// Drops the first `len` bytes.
    fn advance(&mut self, len: usize);
}

impl Payload for &[u8] {
    #[inline(always)]
    fn left(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn copy(&self, len: usize, mut copy: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        copy(0, &self[..len])
    }

    #[inline]
    fn advance(&mut self, len: usize) {
        *self = &self[len..];
    }
}

/// A payload in several slices.
#[derive(Clone, Copy)]
pub struct Slices<'a, 'b> {
    slices: &'a [IoSlice<'b>],
    /// How much of the first slice has been dropped.
    skip: usize,
    left: usize,
}

impl<'a, 'b> Slices<'a, 'b> {
    pub fn new(slices: &'a [IoSlice<'b>]) -> Self {
        Self { slices, skip: 0, left: slices.iter().fold(0, |sum, slice| sum.saturating_add(slice.len())) }
    }
}

impl Payload for Slices<'_, '_> {
    fn left(&self) -> usize {
        self.left
    }

    fn copy(&self, len: usize, mut copy: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let (mut at, mut skip) = (0, self.skip);
        for slice in self.slices {
            let rest = &slice[std::mem::take(&mut skip)..];
            let run = &rest[..rest.len().min(len - at)];
            copy(at, run)?;
            at += run.len();
            if at == len {
                break;
            }
        }
        Ok(())
    }

    fn advance(&mut self, len: usize) {
        (self.left, self.skip) = (self.left - len, self.skip + len);
        while let Some((first, rest)) = self.slices.split_first().filter(|(first, _)| first.len() <= self.skip) {
            (self.slices, self.skip) = (rest, self.skip - first.len());
        }
    }
}
