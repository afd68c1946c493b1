//! An identifier's options. Timeouts and retries are the queue pair's: see `QpBuilder`.

use super::channel::Entry;
use super::id::{CmId, Raw};
use crate::error::{Error, Result, error};
use crate::qp::{Ece, QpShared};
use crate::sys;
use crate::util::check;

impl CmId {
    /// Sets the type of service: on RoCE v2 and iWARP the IP header's DSCP and ECN. Call it before resolving or
    /// listening.
    ///
    /// # Errors
    /// If the kernel refuses it.
    #[doc(alias("rdma_set_option", "RDMA_OPTION_ID_TOS"))]
    pub fn set_tos(&self, tos: u8) -> Result<()> {
        self.set_option(sys::RDMA_OPTION_ID_TOS, tos, "set the type of service")?;
        self.locked(|_, entry| entry.tos = Some(tos));
        Ok(())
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

    /// Names the options that go to the peer with the request or the acceptance: those of
    /// [`QpControl::ece`](crate::QpControl::ece). The connecting side's queue pair takes up the answer by itself.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a `vendor_id` of 0 or past 24 bits.
    #[doc(alias = "rdma_set_local_ece")]
    pub fn set_local_ece(&self, ece: Ece) -> Result<()> {
        if !(1..=0xff_ffff).contains(&ece.vendor_id) {
            return Err(error!(InvalidInput, "an ECE vendor_id cannot be {:#x}: it is 1 to 0xffffff", ece.vendor_id));
        }
        self.locked(|id, entry| {
            // SAFETY: the identifier is alive and locked.
            check(unsafe { sys::rdma_set_local_ece(id.get(), &mut ece.to_c()) }).map(|()| entry.ece = Some(ece))
        })
        .map_err(|errno| Error::os(errno, "rdma_set_local_ece", "set ECE options"))
    }

    /// The options that came with the peer's request or acceptance, if any did. iWARP carries none.
    #[doc(alias = "rdma_get_remote_ece")]
    pub fn remote_ece(&self) -> Option<Ece> {
        self.locked(|id, _| id.remote_ece())
    }

    /// Like [`reject`](Self::reject), and tells the peer that its ECE options are the reason.
    ///
    /// # Errors
    /// As there.
    #[doc(alias = "rdma_reject_ece")]
    pub fn reject_ece(&self, private_data: &[u8]) -> Result<()> {
        self.reject_with(sys::rdma_reject_ece, private_data)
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

impl Raw {
    fn remote_ece(self) -> Option<Ece> {
        let mut ece = sys::ibv_ece::default();
        // SAFETY: the identifier is alive and locked, and `ece` is writable.
        check(unsafe { sys::rdma_get_remote_ece(self.get(), &mut ece) }).ok()?;
        (ece.vendor_id != 0).then(|| Ece::from_c(ece))
    }

    /// Gives a connecting queue pair the options that the peer answered with, or none if it did not understand.
    pub(super) fn take_up_ece(self, entry: &Entry, qp: &QpShared) -> Result<()> {
        let Some(offer) = entry.ece else { return Ok(()) };
        let answer = self.remote_ece().filter(|answer| answer.vendor_id == offer.vendor_id);
        match qp.set_ece(answer.unwrap_or(Ece { options: 0, ..offer })) {
            Err(error) if error.kind() == crate::ErrorKind::Unsupported => Ok(()),
            taken => taken,
        }
    }
}
