//! An open device.

use std::fmt::Display;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::capabilities::Capabilities;
use super::clock::{Clock, Timestamp};
use super::descriptors::{device_nodes, spare_descriptors};
use super::diagnosis;
use super::dispatcher::Dispatcher;
use super::handle::ContextHandle;
use crate::error::{Error, ErrorKind, Result, error};
use crate::provider::{Features, Quirks};
use crate::sys;
use crate::util::{Object, debug_as, lock, trace};

/// An open RDMA device, from which protection domains and completion queues are made.
///
/// Get one from [`Context::open`], [`Device::open`](crate::Device::open) or [`CmId::context`](crate::CmId::context).
/// Clones share the device. It closes when the last clone, and everything made from one, has been dropped.
#[derive(Clone)]
#[doc(alias("ibv_context", "ibv_close_device"))]
pub struct Context(Arc<Inner>);

struct Inner {
    handle: ContextHandle,
    name: String,
    capabilities: Capabilities,
    quirks: Quirks,
    clock: Clock,
    dispatcher: Dispatcher,
    max_inline: OnceLock<u32>,
}

impl Context {
    pub(crate) fn new(mut handle: ContextHandle) -> Result<Self> {
        let (name, transport, vectors) = handle.identity();
        let attr = (handle.query_device())
            .map_err(|errno| Error::os(errno, "ibv_query_device_ex", format_args!("query {name}")))?;
        let max_message = (1..=attr.orig_attr.phys_port_cnt)
            .filter_map(|port| handle.query_port(port).ok())
            .map(|port| port.max_msg_sz)
            .filter(|&size| size > 0)
            .fold(1 << 31, u32::min);
        let mut quirks = Quirks::of(&attr.orig_attr, transport);
        if quirks.has_efadv
            && let Ok((efa, is_recent)) = handle.query_efa()
        {
            quirks = quirks.with_efa(&efa, attr.orig_attr.vendor_part_id, is_recent);
        }
        if quirks.unmappable_offset {
            handle.occupy_unmappable_offset();
        }
        let capabilities = Capabilities::new(&attr, transport, quirks, max_message, vectors);
        trace!(debug, device = name, provider = quirks.name, firmware = capabilities.firmware, "device opened");
        Ok(Self(Arc::new(Inner {
            handle,
            name,
            capabilities,
            quirks,
            clock: Clock { mask: attr.completion_timestamp_mask, kilohertz: attr.hca_core_clock },
            dispatcher: Dispatcher::default(),
            max_inline: OnceLock::new(),
        })))
    }

    /// The context that librdmacm has at `address`, which is followed only if librdmacm still lists it.
    pub(crate) fn from_cm(address: NonNull<sys::ibv_context>) -> Result<Self> {
        const ACTION: &str = "hold on to the connection's device";
        /// librdmacm has one context per device for the whole process, and its events must have one dispatcher.
        static KNOWN: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());
        let mut known = lock(&KNOWN);
        known.retain(|inner| inner.strong_count() > 0);
        let same = |context: &Self| context.as_raw() == address.as_ptr() && !context.object().is_inherited();
        if let Some(context) = known.iter().filter_map(Weak::upgrade).map(Self).find(same) {
            return Ok(context);
        }
        spare_descriptors(device_nodes(), ACTION)?;
        let handle = ContextHandle::from_cm(address).map_err(|errno| Error::os(errno, "rdma_get_devices", ACTION))?;
        let context = Self::new(handle.ok_or_else(|| error!(DeviceFailed, "cannot {ACTION}: it has been removed"))?)?;
        known.push(Arc::downgrade(&context.0));
        Ok(context)
    }

    /// The kernel's name for the device, such as `mlx5_0`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device's limits and features, as queried when it was opened.
    #[doc(alias("ibv_query_device", "ibv_query_device_ex"))]
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// Reads the clock that stamps completions. This has run on the mlx5 provider over a model, and not on a card.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) without [`Features::TIMESTAMPS`].
    #[doc(alias = "ibv_query_rt_values_ex")]
    pub fn now(&self) -> Result<Timestamp> {
        self.require(Features::TIMESTAMPS, "timestamps")?;
        let ticks = self.handle().query_clock();
        Ok(self.clock().at(ticks.map_err(|errno| self.failed(errno, "ibv_query_rt_values_ex", "read the clock"))?))
    }

    /// The C object, valid while `self` lives.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ibv_context {
        self.0.handle.object().get()
    }

    pub(super) fn handle(&self) -> &ContextHandle {
        &self.0.handle
    }

    pub(crate) fn object(&self) -> &Object<sys::ibv_context> {
        self.0.handle.object()
    }

    pub(crate) fn quirks(&self) -> Quirks {
        self.0.quirks
    }

    pub(crate) fn clock(&self) -> Clock {
        self.0.clock
    }

    pub(crate) fn dispatcher(&self) -> &Dispatcher {
        &self.0.dispatcher
    }

    pub(crate) fn max_inline_cache(&self) -> &OnceLock<u32> {
        &self.0.max_inline
    }

    /// The error for a C call on this device that failed to do `action`.
    #[cold]
    pub(crate) fn failed(&self, errno: i32, call: &str, action: impl Display) -> Error {
        trace!(debug, device = self.name(), call, errno, "cannot {action}");
        if errno == libc::EAGAIN
            && let Some(error) = diagnosis::over_limit(self.name(), &action)
        {
            return error;
        }
        let error = Error::os(errno, call, format_args!("{action} on {}", self.name()));
        if error.kind() != ErrorKind::Unsupported || sys::late::is_lacking(call) {
            return error;
        }
        let message = format!("cannot {action}: {} does not support that ({call})", self.name());
        Error::explained(ErrorKind::Unsupported, errno, message)
    }

    /// Fails unless the device has `feature`, which the error calls `name`.
    pub(crate) fn require(&self, feature: Features, name: &str) -> Result<()> {
        if self.capabilities().has(feature) { Ok(()) } else { Err(self.lacks(feature, name)) }
    }

    #[cold]
    pub(crate) fn lacks(&self, feature: Features, name: &str) -> Error {
        let flag = feature.iter_names().next().map_or("", |(flag, _)| flag);
        error!(Unsupported, "{} does not support {name} (its capabilities lack Features::{flag})", self.name())
    }

    /// Fails unless `value` is from `least` to the device's limit `most`. The error calls it `setting`.
    pub(crate) fn within(&self, setting: &str, value: u32, least: u32, most: u32) -> Result<()> {
        if (least..=most).contains(&value) {
            return Ok(());
        }
        Err(error!(InvalidInput, "{setting} cannot be {value}: {} allows {least} to {most}", self.name()))
    }

    /// Fails unless `other`, the context of `what`, is this one.
    pub(crate) fn same_as(&self, other: &Self, what: &str) -> Result<()> {
        if self.as_raw() == other.as_raw() {
            return Ok(());
        }
        let (ours, theirs) = (self.name(), other.name());
        Err(error!(InvalidInput, "{what} belongs to another Context ({theirs}); make it from this one ({ours})"))
    }
}

debug_as!([] Context, "Context", |this| name: this.name());
