//! Memory on the RDMA device.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::handle::DmHandle;
use crate::device::{Context, Features};
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::debug_as;

/// Providers copy whole words of this size, through pointers that they take to be aligned.
const WORD: usize = size_of::<u32>();
/// How many words go through the stack at a time.
const CHUNK: usize = 64;
/// A cache line, which is also enough for atomics.
const LOG_ALIGNMENT: u32 = 6;

/// Memory on the RDMA device itself, which the device reaches without crossing the PCIe bus; from
/// [`Context::alloc_device_memory`]. Clones share it.
///
/// Your code copies bytes in and out. Work requests and peers use the memory through
/// [`Pd::register_device_memory`](crate::Pd::register_device_memory). A copy that races with them sees some old words
/// and some new.
///
/// This has not run on a device.
#[derive(Clone)]
#[doc(alias("ibv_dm", "ibv_free_dm"))]
pub struct DeviceMemory(pub(super) Arc<DmHandle>);

impl Context {
    /// Allocates `len` bytes on the device. Their contents are unspecified. This has not run on a device.
    ///
    /// # Errors
    /// - [`Unsupported`](ErrorKind::Unsupported) without [`Features::DEVICE_MEMORY`].
    /// - [`InvalidInput`](ErrorKind::InvalidInput) unless `len` is a multiple of 4, from 4 to
    ///   [`max_device_memory`](crate::Capabilities::max_device_memory).
    /// - [`Exhausted`](ErrorKind::Exhausted) if too little is free. All processes share the device's memory.
    #[doc(alias = "ibv_alloc_dm")]
    pub fn alloc_device_memory(&self, len: usize) -> Result<DeviceMemory> {
        self.require(Features::DEVICE_MEMORY, "device memory")?;
        let (name, most) = (self.name(), self.capabilities().max_device_memory);
        if len == 0 || !len.is_multiple_of(WORD) || len as u64 > most {
            return Err(error!(
                InvalidInput,
                "device memory cannot have {len} bytes: {name} allows multiples of {WORD} up to {most}"
            ));
        }
        let handle = DmHandle::alloc(self, len, LOG_ALIGNMENT).map_err(|errno| {
            if errno != libc::ENOMEM {
                return self.failed(errno, "ibv_alloc_dm", format_args!("allocate {len} bytes of device memory"));
            }
            let message =
                format!("cannot allocate {len} bytes of device memory: all programs share the {most} of {name}");
            Error::explained(ErrorKind::Exhausted, errno, message)
        })?;
        Ok(DeviceMemory(Arc::new(handle)))
    }
}

impl DeviceMemory {
    /// The size in bytes, which is never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Copies the bytes at `offset` into `into`.
    ///
    /// # Errors
    /// - [`OutOfBounds`](ErrorKind::OutOfBounds) if the copy would pass the end of the memory.
    /// - [`InvalidInput`](ErrorKind::InvalidInput) unless the offset and the length are multiples of 4.
    #[doc(alias = "ibv_memcpy_from_dm")]
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.check_copy(offset, into.len())?;
        let mut words = [0u32; CHUNK];
        for (at, bytes) in (offset..).step_by(CHUNK * WORD).zip(into.chunks_mut(CHUNK * WORD)) {
            (self.0.read(at, &mut words[..bytes.len() / WORD]))
                .map_err(|errno| self.context().failed(errno, "ibv_memcpy_from_dm", "read device memory"))?;
            bytes.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        }
        Ok(())
    }

    /// Copies `bytes` into the memory at `offset`.
    ///
    /// # Errors
    /// The same as for [`read_at`](Self::read_at).
    #[doc(alias = "ibv_memcpy_to_dm")]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.check_copy(offset, bytes.len())?;
        let mut words = [0u32; CHUNK];
        for (at, bytes) in (offset..).step_by(CHUNK * WORD).zip(bytes.chunks(CHUNK * WORD)) {
            words.iter_mut().zip(bytes.as_chunks().0).for_each(|(word, bytes)| *word = u32::from_ne_bytes(*bytes));
            (self.0.write(at, &words[..bytes.len() / WORD]))
                .map_err(|errno| self.context().failed(errno, "ibv_memcpy_to_dm", "write device memory"))?;
        }
        Ok(())
    }

    /// Exports the memory as a dma-buf, which other devices can then reach. Keep `self` while they do.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device lacks this call, or the rdma-core that the crate
    /// was built with does.
    #[doc(alias = "ibv_dm_export_dmabuf_fd")]
    pub fn export_dmabuf(&self) -> Result<OwnedFd> {
        #[cfg(rdma_core_has = "ibv_dm_export_dmabuf_fd")]
        return (self.0.export_dmabuf())
            .map_err(|errno| self.context().failed(errno, "ibv_dm_export_dmabuf_fd", "export device memory"));
        #[cfg(not(rdma_core_has = "ibv_dm_export_dmabuf_fd"))]
        Err(error!(
            Unsupported,
            "cannot export device memory of {}: the rdma-core that this program was built with lacks \
             ibv_dm_export_dmabuf_fd (build it with a newer one, such as 65)",
            self.context().name()
        ))
    }

    fn check_copy(&self, offset: usize, len: usize) -> Result<()> {
        let size = self.len();
        if offset > size || len > size - offset {
            Err(error!(OutOfBounds, "cannot copy {len} bytes at offset {offset}: the device memory has {size} bytes"))
        } else if !(offset | len).is_multiple_of(WORD) {
            Err(error!(InvalidInput, "cannot copy {len} bytes at offset {offset}: both must be multiples of {WORD}"))
        } else {
            Ok(())
        }
    }

    /// The device that the memory is on.
    pub fn context(&self) -> &Context {
        self.0.context()
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_dm {
        self.0.as_ptr()
    }
}

debug_as!([] DeviceMemory, "DeviceMemory", |this| len: this.len());
