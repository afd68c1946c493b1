//! Bounds checks.

use std::ops::{Bound, Range, RangeBounds};

use crate::error::{Error, Result, error};

/// Resolves `range` against something of `size` bytes, which the error calls `what`.
#[inline]
pub(crate) fn within(range: impl RangeBounds<usize>, size: usize, what: &str) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&at) => at as u128,
        Bound::Excluded(&at) => at as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&at) => at as u128 + 1,
        Bound::Excluded(&at) => at as u128,
        Bound::Unbounded => size as u128,
    };
    if start > end || end > size as u128 {
        return Err(outside(start, end, size, what));
    }
    Ok(start as usize..end as usize)
}

#[cold]
fn outside(start: u128, end: u128, size: usize, what: &str) -> Error {
    error!(OutOfBounds, "the range {start}..{end} does not lie within the {what}'s {size} bytes")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_bound_is_resolved() {
        assert_eq!(within(.., 8, "region").unwrap(), 0..8);
        assert_eq!(within(2..=7, 8, "region").unwrap(), 2..8);
        assert_eq!(within(8.., 8, "region").unwrap(), 8..8);
        assert_eq!(within((Bound::Excluded(2), Bound::Excluded(4)), 8, "region").unwrap(), 3..4);
    }

    #[test]
    fn a_range_that_is_reversed_too_long_or_overflows_is_refused() {
        assert!(within(9.., 8, "region").is_err() && within(..=usize::MAX, usize::MAX, "region").is_err());
        let error = within(2..9, 8, "region").unwrap_err();
        assert_eq!(error.to_string(), "the range 2..9 does not lie within the region's 8 bytes");
    }
}
