//! Steering packets to a raw packet queue pair, and counting them.

use std::sync::Arc;

use super::flow_rule::FlowRule;
use crate::device::{Context, Features};
use crate::error::Result;
use crate::qp::control::QpControl;
use crate::qp::shared::QpShared;
use crate::request::RawPacket;
use crate::sys;
use crate::util::{Object, check, debug_as};

/// A [`FlowRule`] that is in force until this is dropped; from [`QpControl::steer`]. Not run on a device.
///
/// It keeps its queue pair alive, so drop it too to get the posted buffers back.
#[must_use]
#[doc(alias("ibv_flow", "ibv_destroy_flow"))]
pub struct Flow {
    raw: Object<sys::ibv_flow>,
    counters: Option<FlowCounters>,
    qp: Arc<QpShared>,
}

impl QpControl<RawPacket> {
    /// Has the packets that match `rule` delivered to this queue pair, rather than to the kernel. Not run on a device.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for a rule that contradicts itself, or has counters of another
    /// context; [`Unsupported`](crate::ErrorKind::Unsupported) for one that the device cannot match.
    #[doc(alias = "ibv_create_flow")]
    pub fn steer(&self, rule: &FlowRule) -> Result<Flow> {
        let (context, qp) = (self.pd().context(), self.shared().clone());
        if let Some(counters) = &rule.counters {
            context.same_as(&counters.0.context, "the FlowCounters")?;
        }
        let mut encoded = rule.encode(qp.settings.port)?;
        // SAFETY: the queue pair and the counters are alive, and the rule is followed by as many parts as it says.
        let raw = Object::created(unsafe { sys::ibv_create_flow(self.as_raw(), encoded.as_mut_ptr()) })
            .map_err(|errno| context.failed(errno, "ibv_create_flow", "add a flow steering rule"))?;
        Ok(Flow { raw, counters: rule.counters.clone(), qp })
    }
}

impl Flow {
    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_flow {
        self.raw.get()
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        // SAFETY: the rule is alive, and nothing else refers to it.
        if !self.qp.context().destroy(&self.raw, |raw| unsafe { sys::ibv_destroy_flow(raw) }) {
            std::mem::forget((self.counters.take(), self.qp.clone()));
        }
    }
}

debug_as!([] Flow, "Flow", |this| qp: this.qp.number);

/// Counts the packets of the rules that [name](FlowRule::count) it; from [`Context::flow_counters`]. Clones share it.
/// Not run on a device.
#[derive(Clone)]
#[doc(alias("ibv_counters", "ibv_destroy_counters"))]
pub struct FlowCounters(Arc<Counters>);

struct Counters {
    raw: Object<sys::ibv_counters>,
    context: Context,
}

impl Drop for Counters {
    fn drop(&mut self) {
        // SAFETY: every flow holds its counters, so none is left.
        if !self.context.destroy(&self.raw, |raw| unsafe { sys::ibv_destroy_counters(raw) }) {
            std::mem::forget(self.context.clone());
        }
    }
}

/// What [`FlowCounters`] have counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FlowCount {
    /// The number of packets.
    pub packets: u64,
    /// Their bytes.
    pub bytes: u64,
}

impl Context {
    /// Makes counters of packets and bytes. Not run on a device.
    ///
    /// # Errors
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the device has none.
    #[doc(alias("ibv_create_counters", "ibv_attach_counters_point_flow"))]
    pub fn flow_counters(&self) -> Result<FlowCounters> {
        self.require(Features::FLOW_STEERING, "flow counters")?;
        // SAFETY: the context is open.
        let raw = Object::created(unsafe { sys::ibv_create_counters(self.as_raw(), &mut Default::default()) })
            .map_err(|errno| self.failed(errno, "ibv_create_counters", "create flow counters"))?;
        let counters = FlowCounters(Arc::new(Counters { raw, context: self.clone() }));
        for (index, counter_desc) in [(0, sys::IBV_COUNTER_PACKETS), (1, sys::IBV_COUNTER_BYTES)] {
            let mut attr = sys::ibv_counter_attach_attr { counter_desc, index, comp_mask: 0 };
            // SAFETY: the counters are alive. With no flow, this describes them for the flows to come.
            check(unsafe { sys::ibv_attach_counters_point_flow(counters.as_raw(), &mut attr, std::ptr::null_mut()) })
                .map_err(|errno| self.failed(errno, "ibv_attach_counters_point_flow", "set up flow counters"))?;
        }
        Ok(counters)
    }
}

impl FlowCounters {
    /// Asks the device for the counts.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) while no [`Flow`] uses the counters.
    #[doc(alias = "ibv_read_counters")]
    pub fn read(&self) -> Result<FlowCount> {
        let mut values = [0; 2];
        // SAFETY: the counters are alive, and `values` has the length given.
        check(unsafe { sys::ibv_read_counters(self.as_raw(), values.as_mut_ptr(), 2, 0) }).map_err(|errno| {
            self.0.context.failed(errno, "ibv_read_counters", "read flow counters, which a Flow must be using")
        })?;
        Ok(FlowCount { packets: values[0], bytes: values[1] })
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_counters {
        self.0.raw.get()
    }
}

debug_as!([] FlowCounters, "FlowCounters", |this| device: this.0.context.name());
