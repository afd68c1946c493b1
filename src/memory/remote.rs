//! What peers may do to memory, and how they name it.

use std::ops::RangeBounds;

use crate::error::{Result, error};
use crate::sys;
use crate::util::within;

bitflags::bitflags! {
    /// The remote rights of a memory region or window: what peers may do to it.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: u32 {
        /// Peers may READ from it.
        #[doc(alias = "IBV_ACCESS_REMOTE_READ")]
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// Peers may WRITE to it.
        #[doc(alias = "IBV_ACCESS_REMOTE_WRITE")]
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE;
        /// Peers may compare-and-swap and fetch-and-add on it.
        #[doc(alias = "IBV_ACCESS_REMOTE_ATOMIC")]
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC;
    }
}

impl Access {
    /// The C flags, without any bit that `from_bits_retain` smuggled in.
    pub(crate) fn to_c(self) -> u32 {
        self.intersection(Self::all()).bits()
    }
}

const VERSION: u8 = 1;

/// A range of a peer's memory: the address, length and rkey that a READ, a WRITE or an atomic needs.
///
/// The owner of the memory gets one from, say, [`Shared::remote`](crate::Shared::remote), and sends it to the other
/// side with [`to_bytes`](Self::to_bytes). The crate checks each work request against the slice's length before posting
/// it, since an overrun would break the connection. The owner's device checks the rkey and the rights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteSlice {
    pub(crate) addr: u64,
    pub(crate) len: u64,
    pub(crate) rkey: u32,
}

impl RemoteSlice {
    /// The size of [`to_bytes`](Self::to_bytes).
    pub const ENCODED_LEN: usize = 24;

    /// Makes a slice from an address, a length and an rkey, such as a C peer sends in a format of its own.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the range would pass the end of the address space.
    pub fn new(addr: u64, len: usize, rkey: u32) -> Result<Self> {
        let len = len as u64;
        if addr.checked_add(len).is_none() {
            return Err(error!(OutOfBounds, "{len} bytes at {addr:#x} pass the end of the address space"));
        }
        Ok(Self { addr, len, rkey })
    }

    /// Returns a part of the slice. `range` counts bytes from the slice's start.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) unless the range lies within the slice.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len(), "remote slice")?;
        Ok(Self { addr: self.addr + range.start as u64, len: (range.end - range.start) as u64, rkey: self.rkey })
    }

    /// The address of the first byte, as the peer's device knows it.
    pub fn addr(self) -> u64 {
        self.addr
    }

    /// The length in bytes.
    pub fn len(self) -> usize {
        self.len as usize
    }

    /// Whether the slice has no bytes.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The remote key, which the peer's device checks on every access.
    pub fn rkey(self) -> u32 {
        self.rkey
    }

    /// Encodes the slice for sending to a peer.
    ///
    /// The format is one byte for the version, which is 1, and three zero bytes. Then follow the rkey in 4 bytes, the
    /// address in 8 and the length in 8, all big-endian.
    pub fn to_bytes(self) -> [u8; Self::ENCODED_LEN] {
        let mut bytes = [0; Self::ENCODED_LEN];
        bytes[0] = VERSION;
        bytes[4..8].copy_from_slice(&self.rkey.to_be_bytes());
        bytes[8..16].copy_from_slice(&self.addr.to_be_bytes());
        bytes[16..].copy_from_slice(&self.len.to_be_bytes());
        bytes
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) made. Bytes after it, such as the padding of private data, are
    /// ignored.
    ///
    /// # Errors
    /// - [`Protocol`](crate::ErrorKind::Protocol) for too few bytes or another version.
    /// - [`OutOfBounds`](crate::ErrorKind::OutOfBounds) if the range would pass the end of the address space.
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
