//! Bytes that the device cannot read where they are.

use std::io::IoSlice;

use crate::error::Result;

/// A source that is copied on its way out.
pub trait Plain {
    fn size(&self) -> usize;

    /// Visits the first `len` bytes in order, each run with its offset.
    fn runs(&self, len: usize, visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()>;
}

impl Plain for [u8] {
    #[inline]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline]
    fn runs(&self, len: usize, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        visit(0, &self[..len])
    }
}

impl Plain for [IoSlice<'_>] {
    fn size(&self) -> usize {
        self.iter().fold(0, |sum, slice| sum.saturating_add(slice.len()))
    }

    fn runs(&self, len: usize, visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        Tail { parts: self, skip: 0, left: len }.runs(len, visit)
    }
}

/// The last `left` bytes of some slices, which begin `skip` bytes into the first.
pub struct Tail<'a, 'b> {
    pub parts: &'a [IoSlice<'b>],
    pub skip: usize,
    pub left: usize,
}

impl Plain for Tail<'_, '_> {
    fn size(&self) -> usize {
        self.left
    }

    fn runs(&self, len: usize, mut visit: impl FnMut(usize, &[u8]) -> Result<()>) -> Result<()> {
        let (mut at, mut skip) = (0, self.skip);
        for slice in self.parts {
            let rest = &slice[std::mem::take(&mut skip)..];
            let run = &rest[..rest.len().min(len - at)];
            visit(at, run)?;
            at += run.len();
            if at == len {
                break;
            }
        }
        Ok(())
    }
}
