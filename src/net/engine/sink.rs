//! The regions that a peer writes pieces and messages to.

use crate::error::{Result, error};
use crate::memory::{DeviceRegion, Registration, RemoteSlice, Shared};
use crate::net::protocol::Region;

#[derive(Clone)]
pub enum Sink {
    Host(Shared),
    /// The processor can copy neither to it nor from it.
    Device(DeviceRegion),
}

impl From<&Shared> for Sink {
    fn from(region: &Shared) -> Self {
        Self::Host(region.clone())
    }
}

impl From<&DeviceRegion> for Sink {
    fn from(region: &DeviceRegion) -> Self {
        Self::Device(region.clone())
    }
}

impl Sink {
    pub fn registration(&self) -> &Registration {
        match self {
            Self::Host(region) => region.registration(),
            Self::Device(region) => region.registration(),
        }
    }
}

impl Region for Sink {
    fn remote(&self) -> RemoteSlice {
        self.registration().remote()
    }

    fn is_same(&self, other: &Self) -> bool {
        std::ptr::eq(self.registration(), other.registration())
    }

    #[inline]
    fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let Self::Host(region) = self else {
            return Err(error!(
                InvalidInput,
                "the next message has landed at offset {offset} of a DeviceRegion: receive it with recv_into_device \
                 and that range"
            ));
        };
        region.read_at(offset, into)
    }

    #[inline]
    fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let Self::Host(region) = self else {
            return Err(error!(
                Unsupported,
                "cannot copy a message of {} bytes from host memory to a DeviceRegion: it stays, for recv (only a \
                 message of more than 16 KiB from send_from lands in such a region)",
                bytes.len()
            ));
        };
        region.write_at(offset, bytes)
    }
}
