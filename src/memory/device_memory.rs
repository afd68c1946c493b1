//! Memory on the RDMA device.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use crate::device::{Context, Features};
use crate::error::{Error, Result, error};
use crate::sys;
use crate::util::{Object, check, debug_as};

/// Providers copy whole words of this size, through pointers that they take to be aligned.
const WORD: usize = size_of::<u32>();
/// How many words go through the stack at a time.
const CHUNK: usize = 64;
/// A cache line, which is also enough for atomics.
const LOG_ALIGNMENT: u32 = 6;

/// Memory on the RDMA device, which it reaches without crossing the bus; from [`Context::alloc_device_memory`]. Clones
/// share it. Not run on a device.
///
/// The program copies in and out, and requests and peers use it through
/// [`Pd::register_device_memory`](crate::Pd::register_device_memory). A copy that races with those sees some old words
/// and some new.
#[derive(Clone)]
#[doc(alias("ibv_dm", "ibv_free_dm"))]
pub struct DeviceMemory(Arc<Inner>);

struct Inner {
    raw: Object<sys::ibv_dm>,
    len: usize,
    context: Context,
}

impl Drop for Inner {
    fn drop(&mut self) {
        // SAFETY: every region holds the memory, so none is left.
        if !self.context.destroy(&self.raw, |raw| unsafe { sys::ibv_free_dm(raw) }) {
            std::mem::forget(self.context.clone());
        }
    }
}

impl Context {
    /// Allocates `len` bytes on the device, with no particular contents. Not run on a device.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::DEVICE_MEMORY`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `len` is a multiple of 4, up to
    /// [`max_device_memory`](crate::Capabilities::max_device_memory); [`Exhausted`](crate::ErrorKind::Exhausted).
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
        let mut attr = sys::ibv_alloc_dm_attr { length: len, log_align_req: LOG_ALIGNMENT, comp_mask: 0 };
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_alloc_dm(self.as_raw(), &mut attr) }).map_err(|errno| {
            if errno != libc::ENOMEM {
                return self.failed(errno, "ibv_alloc_dm", format_args!("allocate {len} bytes of device memory"));
            }
            let message =
                format!("cannot allocate {len} bytes of device memory: all programs share the {most} of {name}");
            Error::explained(crate::ErrorKind::Exhausted, errno, message)
        })?;
        Ok(DeviceMemory(Arc::new(Inner { raw, len, context: self.clone() })))
    }
}

impl DeviceMemory {
    /// Its size in bytes; never zero.
    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Fills `into` from the bytes at `offset`.
    ///
    /// # Errors
    /// [`OutOfBounds`](crate::ErrorKind::OutOfBounds) past the end; [`InvalidInput`](crate::ErrorKind::InvalidInput)
    /// unless the offset and the length are multiples of 4.
    #[doc(alias = "ibv_memcpy_from_dm")]
    pub fn read_at(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.admit(offset, into.len())?;
        let mut words = [0u32; CHUNK];
        for (at, bytes) in (offset as u64..).step_by(CHUNK * WORD).zip(into.chunks_mut(CHUNK * WORD)) {
            // SAFETY: the range is within the memory, and fits `words`.
            check(unsafe { sys::ibv_memcpy_from_dm(words.as_mut_ptr().cast(), self.as_raw(), at, bytes.len()) })
                .map_err(|errno| self.context().failed(errno, "ibv_memcpy_from_dm", "read device memory"))?;
            bytes.as_chunks_mut().0.iter_mut().zip(words).for_each(|(bytes, word)| *bytes = word.to_ne_bytes());
        }
        Ok(())
    }

    /// Copies `bytes` to `offset`.
    ///
    /// # Errors
    /// As [`read_at`](Self::read_at).
    #[doc(alias = "ibv_memcpy_to_dm")]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.admit(offset, bytes.len())?;
        let mut words = [0u32; CHUNK];
        for (at, bytes) in (offset as u64..).step_by(CHUNK * WORD).zip(bytes.chunks(CHUNK * WORD)) {
            words.iter_mut().zip(bytes.as_chunks().0).for_each(|(word, bytes)| *word = u32::from_ne_bytes(*bytes));
            // SAFETY: the range is within the memory, and fits `words`.
            check(unsafe { sys::ibv_memcpy_to_dm(self.as_raw(), at, words.as_ptr().cast(), bytes.len()) })
                .map_err(|errno| self.context().failed(errno, "ibv_memcpy_to_dm", "write device memory"))?;
        }
        Ok(())
    }

    /// Exports the memory as a dma-buf, which other devices can then reach. Keep `self` while they do.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot, or the crate was built with an rdma-core
    /// that cannot.
    #[doc(alias = "ibv_dm_export_dmabuf_fd")]
    pub fn export_dmabuf(&self) -> Result<OwnedFd> {
        #[cfg(rdma_core_has = "ibv_dm_export_dmabuf_fd")]
        // SAFETY: the memory is alive.
        return match unsafe { sys::ibv_dm_export_dmabuf_fd(self.as_raw()) } {
            // SAFETY: the descriptor is new, and the caller's to close.
            fd @ 0.. => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(fd) }),
            _ => Err(self.context().failed(crate::util::errno(), "ibv_dm_export_dmabuf_fd", "export device memory")),
        };
        #[cfg(not(rdma_core_has = "ibv_dm_export_dmabuf_fd"))]
        Err(error!(
            Unsupported,
            "cannot export device memory of {}: the rdma-core that this program was built with lacks \
             ibv_dm_export_dmabuf_fd (build it with a newer one, such as 65)",
            self.context().name()
        ))
    }

    fn admit(&self, offset: usize, len: usize) -> Result<()> {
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
        &self.0.context
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_dm {
        self.0.raw.get()
    }
}

debug_as!([] DeviceMemory, "DeviceMemory", |this| len: this.len());
