//! Names for a peer's memory.

use std::ops::RangeBounds;

use crate::error::{Result, error};
use crate::util::within;

const VERSION: u8 = 1;

/// A range of a peer's memory, with the key to it.
///
/// Requests are checked against its length before they are posted, where an overrun would otherwise break the
/// connection. The peer's device checks the key and the rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteSlice {
    pub(crate) addr: u64,
    pub(crate) len: u64,
    pub(crate) rkey: u32,
}

impl RemoteSlice {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 24;

    /// Names memory whose address, length and key a C peer sent in a format of its own.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if it would pass the end of the address space.
    pub fn new(addr: u64, len: usize, rkey: u32) -> Result<Self> {
        let len = len as u64;
        if addr.checked_add(len).is_none() {
            return Err(error!(OutOfBounds, "{len} bytes at {addr:#x} pass the end of the address space"));
        }
        Ok(Self { addr, len, rkey })
    }

    /// A part of it, by offsets from its start.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless the range lies within it.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = bounds(range, self.len(), "remote slice")?;
        Ok(Self { addr: self.addr + offset, len, rkey: self.rkey })
    }

    /// The address of its first byte.
    pub fn addr(self) -> u64 {
        self.addr
    }

    /// Its size in bytes.
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The key.
    pub fn rkey(self) -> u32 {
        self.rkey
    }

    /// Encodes it to send to a peer: the version, 1, in one byte; three zero bytes; then the key in 4 bytes, the
    /// address in 8 and the length in 8, all big-endian.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[0] = VERSION;
        bytes[4..8].copy_from_slice(&self.rkey.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.addr.to_be_bytes());
        bytes[16..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }

    /// Decodes the start of `bytes`. What follows, such as the padding of private data, is ignored.
    ///
    /// # Errors
    /// [`Protocol`](crate::ErrorKind::Protocol) for too few bytes or another version; otherwise as [`new`](Self::new).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let (&[head, addr, len, ..], _) = bytes.as_chunks::<8>() else {
            return Err(error!(Protocol, "a RemoteSlice takes {} bytes, not {}", Self::ENCODED_LEN, bytes.len()));
        };
        if head[..4] != [VERSION, 0, 0, 0] {
            return Err(error!(Protocol, "not a RemoteSlice of version {VERSION}: it starts with {:02x?}", &head[..4]));
        }
        let len = u64::from_be_bytes(len);
        let len =
            len.try_into().map_err(|_| error!(OutOfBounds, "{len} bytes are more than this machine can count"))?;
        Self::new(u64::from_be_bytes(addr), len, u64::from_be_bytes(head) as u32)
    }
}

/// The offset and length of a range within the `size` bytes `of` something.
#[inline]
pub(crate) fn bounds(range: impl RangeBounds<usize>, size: usize, of: &str) -> Result<(u64, u64)> {
    within(range, size, of).map(|range| (range.start as u64, (range.end - range.start) as u64))
}
