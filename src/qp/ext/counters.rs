//! Counting the packets that match flow steering rules.

use std::sync::Arc;

use crate::device::{Context, Features};
use crate::error::Result;
use crate::qp::handle::CountersHandle;
use crate::sys;
use crate::util::debug_as;

/// Hardware counters of the packets that match flow steering rules. Not run on a device.
///
/// Create them with [`Context::flow_counters`], and add them to rules with [`FlowRule::count`](crate::FlowRule::count).
/// Clones refer to the same counters.
#[derive(Clone)]
#[doc(alias("ibv_counters", "ibv_destroy_counters"))]
pub struct FlowCounters(pub(super) Arc<CountersHandle>);

/// A reading of [`FlowCounters`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowCount {
    /// The number of packets.
    pub packets: u64,
    /// The number of bytes in those packets.
    pub bytes: u64,
}

impl Context {
    /// Creates packet and byte counters for flow steering rules. Not run on a device.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has no such counters.
    #[doc(alias("ibv_create_counters", "ibv_attach_counters_point_flow"))]
    pub fn flow_counters(&self) -> Result<FlowCounters> {
        self.require(Features::FLOW_STEERING, "flow counters")?;
        let counters = CountersHandle::create(self)
            .map_err(|errno| self.failed(errno, "ibv_create_counters", "create flow counters"))?;
        let described = counters.describe(0, sys::IBV_COUNTER_PACKETS);
        let described = described.and_then(|()| counters.describe(1, sys::IBV_COUNTER_BYTES));
        described.map_err(|errno| self.failed(errno, "ibv_attach_counters_point_flow", "set up flow counters"))?;
        Ok(FlowCounters(Arc::new(counters)))
    }
}

impl FlowCounters {
    /// Reads the counts from the device.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) while no [`Flow`](crate::Flow) uses the counters.
    #[doc(alias = "ibv_read_counters")]
    pub fn read(&self) -> Result<FlowCount> {
        let [packets, bytes] = self.0.read().map_err(|errno| {
            self.0.context().failed(errno, "ibv_read_counters", "read flow counters, which a Flow must be using")
        })?;
        Ok(FlowCount { packets, bytes })
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_counters {
        self.0.as_ptr()
    }
}

debug_as!([] FlowCounters, "FlowCounters", |this| device: this.0.context().name());
