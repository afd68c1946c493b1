//! Options of a queue pair that only hardware has: connection options and pacing.

use crate::device::Features;
use crate::error::Result;
use crate::qp::attr::{QpAttr, QpState};
use crate::qp::control::QpControl;
use crate::qp::shared::QpShared;
use crate::request::Transport;
use crate::sys;

/// Options for enhanced connection establishment (ECE), by which two cards from one vendor agree on features such as
/// selective retransmission.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[doc(alias = "ibv_ece")]
pub struct Ece {
    /// The vendor's ID.
    pub vendor_id: u32,
    /// Bits that only the vendor's provider interprets.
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

/// How fast a queue pair may send, for [`QpControl::limit_rate`]. The default is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[doc(alias = "ibv_qp_rate_limit_attr")]
pub struct RateLimit {
    /// The rate, within [`rate_limits`](crate::Capabilities::rate_limits), or 0 for no limit.
    pub kilobits_per_second: u32,
    /// The most bytes to send back to back at the port's full speed, or 0 for the device's default.
    pub burst: u32,
    /// The size of a typical packet in bytes, or 0 for the MTU.
    pub packet: u16,
}

impl QpShared {
    pub(crate) fn set_ece(&self, ece: Ece) -> Result<()> {
        (self.handle.set_ece(&mut ece.to_c()))
            .map_err(|errno| self.context().failed(errno, "ibv_set_ece", format_args!("set ECE options {ece:x?}")))
    }
}

impl<T: Transport> QpControl<T> {
    /// The queue pair's ECE options: before it is connected those that it can offer, and afterwards those in use. Run
    /// on the mlx5 provider over a model, not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) on a device without ECE.
    #[doc(alias = "ibv_query_ece")]
    pub fn ece(&self) -> Result<Ece> {
        let ece = self.shared().handle.query_ece().map(Ece::from_c);
        ece.map_err(|errno| self.pd().context().failed(errno, "ibv_query_ece", "query ECE options"))
    }

    /// Asks for ECE options, normally the peer's. Call this before connecting. The device keeps the options that it
    /// supports, and [`ece`](Self::ece) then returns them. Run on the mlx5 provider over a model, not on a card.
    ///
    /// # Errors
    /// As [`ece`](Self::ece); [`InvalidInput`](crate::ErrorKind::InvalidInput) for another vendor's options.
    #[doc(alias = "ibv_set_ece")]
    pub fn set_ece(&self, ece: Ece) -> Result<()> {
        self.shared().set_ece(ece)?;
        // The provider passes them on only with the next change.
        if self.shared().last_state()? == QpState::INIT.0 {
            self.apply(&QpAttr::new().state(QpState::INIT))?;
        }
        Ok(())
    }

    /// Limits the send rate of a queue pair that is ready to send. mlx5 supports this only for raw packet queue pairs.
    /// Not run on a device.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) without [`Features::RATE_LIMIT`];
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a rate, a state or a transport that the device refuses.
    #[doc(alias("ibv_modify_qp_rate_limit", "IBV_QP_RATE_LIMIT"))]
    pub fn limit_rate(&self, limit: RateLimit) -> Result<()> {
        let RateLimit { kilobits_per_second: rate_limit, burst: max_burst_sz, packet: typical_pkt_sz } = limit;
        let context = self.pd().context();
        context.require(Features::RATE_LIMIT, "rate limits")?;
        if rate_limit > 0 {
            let limits = &context.capabilities().rate_limits;
            context.within("RateLimit::kilobits_per_second", rate_limit, *limits.start(), *limits.end())?;
        }
        let mut attr = sys::ibv_qp_rate_limit_attr { rate_limit, max_burst_sz, typical_pkt_sz, comp_mask: 0 };
        self.shared().handle.limit_rate(&mut attr).map_err(|errno| {
            let action = &format!("set {limit:?} for a queue pair of the kind {}", T::NAME);
            context.failed(errno, "ibv_modify_qp_rate_limit", action)
        })
    }
}
