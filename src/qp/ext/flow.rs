//! Steering packets to a raw packet queue pair.

use super::flow_rule::FlowRule;
use crate::error::Result;
use crate::qp::control::QpControl;
use crate::qp::handle::FlowHandle;
use crate::request::RawPacket;
use crate::sys;
use crate::util::debug_as;

/// A [`FlowRule`] that [`QpControl::steer`] has installed. Dropping it removes the rule. Not run on a device.
///
/// A `Flow` keeps its queue pair alive, so drop both to get the posted buffers back.
#[must_use]
#[doc(alias("ibv_flow", "ibv_destroy_flow"))]
pub struct Flow(FlowHandle);

impl QpControl<RawPacket> {
    /// Steers the packets that match `rule` to this queue pair, away from the kernel. Not run on a device.
    ///
    /// # Errors
    /// - [`InvalidInput`](crate::ErrorKind::InvalidInput) if the rule contradicts itself, or has counters of another
    ///   context.
    /// - [`Unsupported`](crate::ErrorKind::Unsupported) if the device cannot match the rule.
    #[doc(alias = "ibv_create_flow")]
    pub fn steer(&self, rule: &FlowRule) -> Result<Flow> {
        let (context, qp) = (self.pd().context(), self.shared());
        let created = FlowHandle::create(qp, rule.encode(context, qp.settings.port)?);
        created.map(Flow).map_err(|errno| context.failed(errno, "ibv_create_flow", "add a flow steering rule"))
    }
}

impl Flow {
    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_flow {
        self.0.as_ptr()
    }
}

debug_as!([] Flow, "Flow", |this| qp: this.0.qp_num());
