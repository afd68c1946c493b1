//! Options of a queue pair that only hardware has: connection options and pacing.

use super::{QpControl, QpShared, Transport};
use crate::ffi::{check, lock};
use crate::{Result, sys};

/// Options of enhanced connection establishment (ECE), by which two cards of one maker agree on features such as
/// selective retransmission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_ece")]
pub struct Ece {
    /// The maker, whose own number this is.
    pub vendor_id: u32,
    /// Bits that only the maker's provider interprets.
    pub options: u32,
}

impl Ece {
    pub(crate) fn to_c(self) -> sys::ibv_ece {
        sys::ibv_ece { vendor_id: self.vendor_id, options: self.options, comp_mask: 0 }
    }

    pub(crate) fn from_c(ece: sys::ibv_ece) -> Self {
        Self { vendor_id: ece.vendor_id, options: ece.options }
    }
}

impl QpShared {
    pub(crate) fn set_ece(&self, ece: Ece) -> Result<()> {
        // mlx5 keeps the options in plain fields, which modifying the queue pair uses too.
        let _alone = lock(&self.state);
        // SAFETY: the queue pair is alive.
        check(unsafe { sys::ibv_set_ece(self.raw(), &mut ece.to_c()) })
            .map_err(|errno| self.context().failed(errno, "ibv_set_ece", format_args!("set ECE options {ece:x?}")))
    }
}

impl<T: Transport> QpControl<T> {
    /// The options that the queue pair has, or before it is connected those that it can offer. Not run on a device.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a device without ECE.
    #[doc(alias = "ibv_query_ece")]
    pub fn ece(&self) -> Result<Ece> {
        let (_alone, mut ece) = (lock(&self.shared().state), sys::ibv_ece::default());
        // SAFETY: the queue pair is alive and `ece` is writable.
        check(unsafe { sys::ibv_query_ece(self.as_raw(), &mut ece) })
            .map_err(|errno| self.pd().context().failed(errno, "ibv_query_ece", "query ECE options"))?;
        Ok(Ece::from_c(ece))
    }

    /// Asks for these options, normally the peer's, in the next change of state. The device keeps those that it has.
    /// Not run on a device.
    ///
    /// # Errors
    /// As [`ece`](Self::ece); [`InvalidInput`](crate::ErrorKind::InvalidInput) for another maker's options.
    #[doc(alias = "ibv_set_ece")]
    pub fn set_ece(&self, ece: Ece) -> Result<()> {
        self.shared().set_ece(ece)
    }
}
