//! An identifier's options. Timeouts and retries are the queue pair's: see `QpBuilder`.

use super::CmId;
use crate::ffi::check;
use crate::{Error, Result, sys};

impl CmId {
    /// Sets the type of service: on RoCE v2 and iWARP the IP header's DSCP and ECN. Call it before resolving or
    /// listening.
    ///
    /// # Errors
    /// If the kernel refuses it.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_TOS"))]
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_ID_TOS, tos, "set the type of service")
    }

    /// Lets others bind to the same address, as long as none of them listens.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) once it listens.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_REUSEADDR"))]
    pub fn set_reuse_addr(&self, reuse: bool) -> Result<()> {
        self.set_option(
            sys::RDMA_OPTION_ID_REUSEADDR,
            i32::from(reuse),
            "set address reuse, which comes before binding",
        )
    }

    /// Keeps an identifier that is bound to an IPv6 address from taking IPv4 peers.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) once it listens.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_AFONLY"))]
    pub fn set_only_v6(&self, only_v6: bool) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_ID_AFONLY, i32::from(only_v6), "set IPv6 only, which comes before listening")
    }

    fn set_option<V>(&self, option: u32, mut value: V, action: &str) -> Result<()> {
        let (level, value) = (sys::RDMA_OPTION_ID as i32, (&raw mut value).cast());
        self.locked(|id, _| {
            // SAFETY: the identifier is alive and locked, and the value has the size given.
            check(unsafe { sys::rdma_set_option(id.get(), level, option as i32, value, size_of::<V>()) })
        })
        .map_err(|errno| Error::os(errno, "rdma_set_option", action))
    }
}
