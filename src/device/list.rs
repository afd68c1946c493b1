//! Finding the machine's devices.

use std::sync::Arc;

use super::context::Context;
use super::diagnosis;
use crate::error::{Error, Result};
use crate::sys;
use crate::util::{Object, c_enum, debug_as, string};

c_enum! {
    /// The protocol that a device speaks. Program against [`Capabilities`](crate::Capabilities), not against this.
    #[doc(alias("ibv_transport_type", "ibv_node_type_str"))]
    Protocol(i32) {
        /// InfiniBand's, which RoCE speaks too.
        #[doc(alias = "IBV_TRANSPORT_IB")]
        INFINIBAND = sys::IBV_TRANSPORT_IB,
        /// iWARP, over TCP.
        #[doc(alias = "IBV_TRANSPORT_IWARP")]
        IWARP = sys::IBV_TRANSPORT_IWARP,
    }
}

struct List(Object<*mut sys::ibv_device>);

impl Drop for List {
    fn drop(&mut self) {
        self.0.destroy(|list| {
            // SAFETY: the list came from `ibv_get_device_list`, and no `Device` points into it any more.
            unsafe { sys::ibv_free_device_list(list) };
            0
        });
    }
}

/// An RDMA device that can be opened.
#[derive(Clone)]
#[doc(alias = "ibv_device")]
pub struct Device {
    list: Arc<List>,
    position: usize,
    name: String,
}

impl Device {
    /// The devices that this process can see now; at least one. [`diagnose`](crate::diagnose) says why another is
    /// left out.
    ///
    /// # Errors
    /// [`NoDevice`](crate::ErrorKind::NoDevice) if there is none, with the reason;
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) without access to `/dev/infiniband`;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) without three free file descriptors.
    #[doc(alias("ibv_get_device_list", "ibv_free_device_list"))]
    pub fn list() -> Result<Vec<Self>> {
        spare_descriptors(0, "list the RDMA devices")?;
        match Self::listed() {
            Ok(devices) if devices.is_empty() => Err(diagnosis::no_rdma(libc::ENODEV)),
            Ok(devices) => Ok(devices),
            Err(errno @ (libc::ENOSYS | libc::ENOENT | libc::ENODEV)) => Err(diagnosis::no_rdma(errno)),
            Err(errno) => Err(Error::os(errno, "ibv_get_device_list", "list the RDMA devices")),
        }
    }

    /// What libibverbs lists, with no diagnosis.
    pub(super) fn listed() -> Result<Vec<Self>, i32> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = Arc::new(List(Object::created(unsafe { sys::ibv_get_device_list(&mut count) })?));
        let device = |position| {
            // SAFETY: the list holds `count` devices, each with a name.
            let name = unsafe { string(sys::ibv_get_device_name(*list.0.get().add(position))) };
            Self { list: list.clone(), position, name }
        };
        Ok((0..count.max(0) as usize).map(device).collect())
    }

    /// The kernel's name for the device, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The node's globally unique identifier.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> u64 {
        // SAFETY: the list keeps the device alive.
        u64::from_be(unsafe { sys::ibv_get_device_guid(self.as_raw()) })
    }

    /// The kernel's index for the device, which survives renaming; old kernels have none.
    #[doc(alias = "ibv_get_device_index")]
    pub fn index(&self) -> Option<u32> {
        // SAFETY: the list keeps the device alive.
        u32::try_from(unsafe { sys::ibv_get_device_index(self.as_raw()) }).ok()
    }

    /// Opens the device.
    ///
    /// # Errors
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied) without access to its node in `/dev/infiniband`;
    /// [`Exhausted`](crate::ErrorKind::Exhausted) at the rdma cgroup's limit.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self) -> Result<Context> {
        // SAFETY: the list keeps the device alive.
        let raw = Object::created(unsafe { sys::ibv_open_device(self.as_raw()) }).map_err(|errno| {
            let plain = Error::os(errno, "ibv_open_device", format_args!("open {}", self.name));
            if matches!(errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM) {
                return plain;
            }
            diagnosis::unusable(&self.name, errno).unwrap_or(plain)
        })?;
        Context::wrap(raw, None)
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_device {
        // SAFETY: `position` is within the list.
        unsafe { *self.list.0.get().add(self.position) }
    }
}

debug_as!([] Device, "Device", |this| name: this.name);

/// Fails unless there are descriptors enough to list the devices and to open so many of them. Without those rdma-core
/// reports devices as missing, and librdmacm gives one that it could not open up for good.
pub(crate) fn spare_descriptors(devices: usize, action: impl std::fmt::Display) -> Result<()> {
    let open = |_| rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
    let opened: Result<Vec<_>, _> = (0..3 + 2 * devices).map(open).collect();
    opened.map(drop).map_err(|errno| Error::os(errno.raw_os_error(), "eventfd", action))
}

/// How many devices librdmacm may open, found without a call into rdma-core.
pub(crate) fn device_nodes() -> usize {
    let nodes = std::fs::read_dir("/dev/infiniband").into_iter().flatten().flatten();
    nodes.filter(|node| node.file_name().as_encoded_bytes().starts_with(b"uverbs")).count()
}
