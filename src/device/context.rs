//! An open device.

use std::fmt::Display;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::capabilities::Capabilities;
use super::clock::Clock;
use super::diagnosis;
use super::dispatcher::Hub;
use super::list::{Device, Protocol};
use super::plug::Plug;
use crate::error::{Error, ErrorKind, Result, error};
use crate::provider::{Features, Quirks};
use crate::sys;
use crate::util::{Object, Ownership, check, debug_as, lock, string, trace};

/// An open device, from which everything else is made. Clones share it, and it closes with its last user.
#[derive(Clone)]
#[doc(alias("ibv_context", "ibv_close_device"))]
pub struct Context(Arc<Inner>);

struct Inner {
    /// Before `handle`, so that it is dropped first.
    _plug: Option<Plug>,
    handle: Handle,
    name: String,
    capabilities: Capabilities,
    quirks: Quirks,
    clock: Clock,
    hub: Hub,
    max_inline: OnceLock<u32>,
}

struct Handle {
    raw: Object<sys::ibv_context>,
    /// For a context of librdmacm's: the list whose reference keeps it open.
    cm_devices: Option<Object<*mut sys::ibv_context>>,
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every child holds a `Context`, so none is left.
        self.raw.destroy(|raw| unsafe { sys::ibv_close_device(raw) });
        if let Some(list) = &self.cm_devices {
            list.destroy(|list| {
                // SAFETY: the list came from `rdma_get_devices` and is freed once.
                unsafe { sys::rdma_free_devices(list) };
                0
            });
        }
    }
}

/// librdmacm has one context per device for the whole process, and its events must have one reader.
static FROM_CM: Mutex<Vec<Weak<Inner>>> = Mutex::new(Vec::new());

impl Context {
    /// Opens the device called `name`.
    ///
    /// # Errors
    /// [`NoDevice`](ErrorKind::NoDevice), listing the devices that there are, or saying what hides this one from
    /// the process; otherwise as [`Device::open`].
    #[doc(alias = "ibv_open_device")]
    pub fn open(name: &str) -> Result<Self> {
        let hidden = || diagnosis::unusable(name, libc::ENODEV);
        let devices = Device::list().map_err(|error| match error.kind() {
            ErrorKind::Exhausted => error,
            _ => hidden().unwrap_or(error),
        })?;
        let Some(device) = devices.iter().find(|device| device.name() == name) else {
            let names = devices.iter().map(Device::name).collect::<Vec<_>>().join(", ");
            let unknown = || error!(NoDevice, "there is no RDMA device {name:?}; this machine has {names}");
            return Err(hidden().unwrap_or_else(unknown));
        };
        device.open()
    }

    /// Wraps a context that C code opened.
    ///
    /// # Errors
    /// If the device cannot be queried. An owned context is closed then.
    ///
    /// # Safety
    /// `raw` is an open context, and stays open as [`Ownership`] says.
    pub unsafe fn from_raw(raw: NonNull<sys::ibv_context>, ownership: Ownership) -> Result<Self> {
        Self::wrap(Object::adopt(raw, ownership), None)
    }

    /// The context of an rdma_cm identifier that is alive.
    pub(crate) fn from_cm(raw: NonNull<sys::ibv_context>) -> Result<Self> {
        let mut known = lock(&FROM_CM);
        known.retain(|inner| inner.strong_count() > 0);
        let same = |inner: &Arc<Inner>| inner.handle.raw.get() == raw.as_ptr() && !inner.handle.raw.is_inherited();
        if let Some(inner) = known.iter().filter_map(Weak::upgrade).find(same) {
            return Ok(Self(inner));
        }
        super::spare_descriptors(super::device_nodes(), "hold on to the connection's device")?;
        // SAFETY: the count is optional.
        let list = Object::created(unsafe { sys::rdma_get_devices(std::ptr::null_mut()) })
            .map_err(|errno| Error::os(errno, "rdma_get_devices", "hold on to the connection's device"))?;
        // SAFETY: the list ends with a null pointer, and the search stops there.
        let listed = (0..).map(|at| unsafe { *list.get().add(at) }).take_while(|entry| !entry.is_null());
        let held = { listed }.any(|entry| entry == raw.as_ptr());
        let context = Self::wrap(Object::adopt(raw, Ownership::Borrowed), Some(list))?;
        if !held {
            return Err(error!(DeviceFailed, "{} has been removed", context.name()));
        }
        known.push(Arc::downgrade(&context.0));
        Ok(context)
    }

    pub(crate) fn wrap(
        raw: Object<sys::ibv_context>,
        cm_devices: Option<Object<*mut sys::ibv_context>>,
    ) -> Result<Self> {
        let handle = Handle { raw, cm_devices };
        let raw = handle.raw.get();
        // SAFETY: an open context keeps its device alive, and these fields never change.
        let (name, transport, vectors) = unsafe {
            let device = (*raw).device;
            (string(sys::ibv_get_device_name(device)), (*device).transport_type, (*raw).num_comp_vectors)
        };
        let mut attr = sys::ibv_device_attr_ex::default();
        // SAFETY: the context is open, the input is optional and `attr` is writable.
        check(unsafe { sys::ibv_query_device_ex(raw, std::ptr::null(), &mut attr) })
            .map_err(|errno| Error::os(errno, "ibv_query_device_ex", format_args!("query {name}")))?;
        let max_message = (1..=attr.orig_attr.phys_port_cnt)
            .filter_map(|port| super::port::query(&handle.raw, port).ok())
            .map(|port| port.max_msg_sz)
            .filter(|&size| size > 0)
            .fold(1 << 31, u32::min);
        let quirks = Quirks::of(&attr.orig_attr, transport);
        trace!(debug, device = name, provider = quirks.name, vendor = attr.orig_attr.vendor_id, "device opened");
        Ok(Self(Arc::new(Inner {
            // SAFETY: `handle` keeps the context open, and is dropped later.
            _plug: quirks.unmappable_offset.then(|| unsafe { Plug::insert(raw) }).flatten(),
            handle,
            name,
            capabilities: Capabilities::new(&attr, Protocol(transport), quirks, max_message, vectors),
            quirks,
            clock: Clock { mask: attr.completion_timestamp_mask, kilohertz: attr.hca_core_clock },
            hub: Hub::default(),
            max_inline: OnceLock::new(),
        })))
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device's limits and features.
    #[doc(alias("ibv_query_device", "ibv_query_device_ex"))]
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// The C object, valid while `self` lives.
    #[inline]
    pub fn as_raw(&self) -> *mut sys::ibv_context {
        self.0.handle.raw.get()
    }

    pub(crate) fn object(&self) -> &Object<sys::ibv_context> {
        &self.0.handle.raw
    }

    pub(crate) fn quirks(&self) -> Quirks {
        self.0.quirks
    }

    pub(crate) fn clock(&self) -> Clock {
        self.0.clock
    }

    pub(crate) fn hub(&self) -> &Hub {
        &self.0.hub
    }

    pub(crate) fn max_inline_cache(&self) -> &OnceLock<u32> {
        &self.0.max_inline
    }

    /// The error for a C call on this device that failed to do `action`.
    #[cold]
    pub(crate) fn failed(&self, errno: i32, call: &str, action: impl Display) -> Error {
        if errno == libc::EAGAIN
            && let Some(error) = diagnosis::over_limit(self.name(), &action)
        {
            return error;
        }
        let error = Error::os(errno, call, format_args!("{action} on {}", self.name()));
        if error.kind() != ErrorKind::Unsupported {
            return error;
        }
        let message = format!("cannot {action}: {} does not support that ({call})", self.name());
        Error::explained(ErrorKind::Unsupported, errno, message)
    }

    /// Fails unless the device has `feature`, which people call `name`.
    pub(crate) fn require(&self, feature: Features, name: &str) -> Result<()> {
        if self.capabilities().has(feature) { Ok(()) } else { Err(self.lacks(feature, name)) }
    }

    #[cold]
    pub(crate) fn lacks(&self, feature: Features, name: &str) -> Error {
        let flag = feature.iter_names().next().map_or("", |(flag, _)| flag);
        error!(Unsupported, "{} does not support {name} (its capabilities lack Features::{flag})", self.name())
    }

    /// Fails unless `value`, set through `setting`, is from `least` to the device's limit `most`.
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
