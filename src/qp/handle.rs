//! The C calls for address handles, rates and flow steering. Errors are plain error numbers.

use std::ptr::null_mut;
use std::sync::Arc;

use super::shared::QpShared;
use crate::device::{Context, Owner};
use crate::memory::Pd;
use crate::sys;
use crate::util::check;

pub(crate) type AhHandle = Owner<sys::ibv_ah, Pd>;
pub(super) type CountersHandle = Owner<sys::ibv_counters>;
pub(super) type FlowHandle = Owner<sys::ibv_flow, (Option<Arc<CountersHandle>>, Arc<QpShared>)>;

impl AhHandle {
    pub(super) fn create(pd: &Pd, mut attr: sys::ibv_ah_attr) -> Result<Self, i32> {
        // SAFETY: the domain is alive.
        unsafe { Self::new(sys::ibv_create_ah(pd.as_raw(), &mut attr), sys::ibv_destroy_ah, pd.clone(), pd.context()) }
    }
}

/// The path back to the sender of the datagram that `wc` and its routing header describe.
pub(super) fn reply_path(
    context: &Context,
    port: u8,
    mut wc: sys::ibv_wc,
    grh: Option<&[u8; 40]>,
) -> Result<sys::ibv_ah_attr, i32> {
    #[repr(C, align(8))]
    struct Grh([u8; size_of::<sys::ibv_grh>()]);
    wc.wc_flags = if grh.is_some() { sys::IBV_WC_GRH } else { 0 };
    let (mut grh, mut attr) = (Grh(*grh.unwrap_or(&[0; 40])), sys::ibv_ah_attr::default());
    // SAFETY: the context is open, and the rest are local values. Any 40 aligned bytes are an `ibv_grh`.
    check(unsafe { sys::ibv_init_ah_from_wc(context.as_raw(), port, &mut wc, (&raw mut grh).cast(), &mut attr) })?;
    Ok(attr)
}

pub(super) fn rate_of_megabits(per_second: i32) -> u32 {
    // SAFETY: a pure function of any number.
    unsafe { sys::mbps_to_ibv_rate(per_second) }
}

pub(super) fn megabits_of_rate(rate: u32) -> i32 {
    // SAFETY: a pure function of any number.
    unsafe { sys::ibv_rate_to_mbps(rate) }
}

impl CountersHandle {
    pub(super) fn create(context: &Context) -> Result<Self, i32> {
        // SAFETY: the context is open.
        unsafe {
            let raw = sys::ibv_create_counters(context.as_raw(), &mut Default::default());
            Self::new(raw, sys::ibv_destroy_counters, (), context)
        }
    }

    /// Makes the counter at `index` count this `IBV_COUNTER_*` value, for the flows to come.
    pub(super) fn describe(&self, index: u32, counter_desc: u32) -> Result<(), i32> {
        let mut attr = sys::ibv_counter_attach_attr { counter_desc, index, comp_mask: 0 };
        // SAFETY: the counters are alive, and the flow is optional.
        check(unsafe { sys::ibv_attach_counters_point_flow(self.as_ptr(), &mut attr, null_mut()) })
    }

    pub(super) fn read(&self) -> Result<[u64; 2], i32> {
        let mut values = [0; 2];
        // SAFETY: the counters are alive, and `values` has the length given.
        check(unsafe { sys::ibv_read_counters(self.as_ptr(), values.as_mut_ptr(), 2, 0) }).map(|()| values)
    }
}

/// An `ibv_flow_attr` with its specifications right behind it, placed so that the first is aligned for a pointer.
#[repr(C, align(8))]
pub(super) struct FlowAttr {
    _padding: u32,
    attr: sys::ibv_flow_attr,
    specs: [u8; 256],
    counters: Option<Arc<CountersHandle>>,
}

const _: () = assert!(std::mem::offset_of!(FlowAttr, specs) == 24 && size_of::<sys::ibv_flow_attr>() == 20);

/// Declares methods that append a specification. `fill` gets it zeroed, and should set it field by field, because the
/// kernel refuses padding that is not zero.
macro_rules! specs {
    ($($vis:vis $name:ident: $type:ident = $kind:ident;)*) => {$(
        $vis fn $name(&mut self, fill: impl FnOnce(&mut sys::$type)) {
            let (at, size) = (usize::from(self.attr.size) - size_of::<sys::ibv_flow_attr>(), size_of::<sys::$type>());
            let spec = self.specs[at..][..size].as_mut_ptr().cast::<sys::$type>();
            assert!(spec.is_aligned());
            // SAFETY: the bytes are in bounds, aligned and zero, which is a value of each of these structs.
            let spec = unsafe { &mut *spec };
            fill(spec);
            (spec.type_, spec.size) = (sys::$kind, size as u16);
            (self.attr.size, self.attr.num_of_specs) = (self.attr.size + size as u16, self.attr.num_of_specs + 1);
        }
    )*};
}

impl FlowAttr {
    /// `kind` is the `IBV_FLOW_ATTR_*` value.
    pub(super) fn new(kind: u32, port: u8, priority: u16, flags: u32, counters: Option<&Arc<CountersHandle>>) -> Self {
        let size = size_of::<sys::ibv_flow_attr>() as u16;
        let attr = sys::ibv_flow_attr { comp_mask: 0, type_: kind, size, priority, num_of_specs: 0, port, flags };
        let mut this = Self { _padding: 0, attr, specs: [0; 256], counters: counters.cloned() };
        if let Some(counters) = counters {
            this.count(|spec| spec.counters = counters.as_ptr());
        }
        this
    }

    specs! {
        count: ibv_flow_spec_counter_action = IBV_FLOW_SPEC_ACTION_COUNT;
        pub(super) ethernet: ibv_flow_spec_eth = IBV_FLOW_SPEC_ETH;
        pub(super) ipv4: ibv_flow_spec_ipv4 = IBV_FLOW_SPEC_IPV4;
        pub(super) ipv6: ibv_flow_spec_ipv6 = IBV_FLOW_SPEC_IPV6;
        pub(super) tcp: ibv_flow_spec_tcp_udp = IBV_FLOW_SPEC_TCP;
        pub(super) udp: ibv_flow_spec_tcp_udp = IBV_FLOW_SPEC_UDP;
        pub(super) vxlan: ibv_flow_spec_tunnel = IBV_FLOW_SPEC_VXLAN_TUNNEL;
        pub(super) tag: ibv_flow_spec_action_tag = IBV_FLOW_SPEC_ACTION_TAG;
        pub(super) discard: ibv_flow_spec_action_drop = IBV_FLOW_SPEC_ACTION_DROP;
    }

    pub(super) fn spec_count(&self) -> u8 {
        self.attr.num_of_specs
    }
}

impl FlowHandle {
    /// The caller has checked that the counters are of the queue pair's context.
    pub(super) fn create(qp: &Arc<QpShared>, mut rule: FlowAttr) -> Result<Self, i32> {
        let attr = (&raw mut rule).wrapping_byte_add(std::mem::offset_of!(FlowAttr, attr)).cast();
        // SAFETY: the queue pair and the counters are alive, and `attr` is followed by as many specifications as it
        // says.
        unsafe {
            let raw = sys::ibv_create_flow(qp.raw(), attr);
            Self::new(raw, sys::ibv_destroy_flow, (rule.counters, qp.clone()), qp.context())
        }
    }

    pub(super) fn qp_num(&self) -> u32 {
        self.parent().1.number
    }
}
