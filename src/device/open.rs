//! Listing the machine's devices, and opening one.

use super::context::Context;
use super::descriptors::spare_descriptors;
use super::diagnosis;
use super::handle::DeviceHandle;
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::debug_as;

/// An RDMA device that this process can see. [`open`](Self::open) it to use it.
#[derive(Clone)]
#[doc(alias = "ibv_device")]
pub struct Device {
    handle: DeviceHandle,
    name: String,
}

impl Device {
    /// Lists the devices that this process can see now. The list is never empty. If a device is missing from it,
    /// [`diagnose`](crate::diagnose) says why.
    ///
    /// # Errors
    /// - [`NoDevice`](ErrorKind::NoDevice), with the reason, if there is no device, or if the feature `dlopen`
    ///   cannot load libibverbs.
    /// - [`PermissionDenied`](ErrorKind::PermissionDenied) without access to `/dev/infiniband`.
    /// - [`Exhausted`](ErrorKind::Exhausted) without three free file descriptors.
    #[doc(alias("ibv_get_device_list", "ibv_free_device_list"))]
    pub fn list() -> Result<Vec<Self>> {
        spare_descriptors(0, "list the RDMA devices")?;
        match DeviceHandle::all() {
            Ok(handles) if handles.is_empty() => Err(diagnosis::no_rdma(libc::ENODEV)),
            Ok(handles) => Ok(handles.into_iter().map(|handle| Self { name: handle.name(), handle }).collect()),
            Err(errno @ (libc::ENOSYS | libc::ENOENT | libc::ENODEV)) => Err(diagnosis::no_rdma(errno)),
            Err(errno) => Err(Error::os(errno, "ibv_get_device_list", "list the RDMA devices")),
        }
    }

    /// The kernel's name for the device, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The device's node GUID, its globally unique identifier.
    #[doc(alias = "ibv_get_device_guid")]
    pub fn guid(&self) -> u64 {
        self.handle.guid()
    }

    /// The kernel's index for the device, which survives renaming. Old kernels have none, and rdma-core 28 cannot tell
    /// it.
    #[doc(alias = "ibv_get_device_index")]
    pub fn index(&self) -> Option<u32> {
        self.handle.index()
    }

    /// Opens the device. Each call gives a separate [`Context`], and objects of different contexts do not mix.
    ///
    /// # Errors
    /// - [`PermissionDenied`](ErrorKind::PermissionDenied) without access to the device's node in `/dev/infiniband`.
    /// - [`Exhausted`](ErrorKind::Exhausted) at the limit of the rdma cgroup.
    #[doc(alias = "ibv_open_device")]
    pub fn open(&self) -> Result<Context> {
        Context::new(self.handle.open().map_err(|errno| {
            let plain = Error::os(errno, "ibv_open_device", format_args!("open {}", self.name));
            if matches!(errno, libc::EMFILE | libc::ENFILE | libc::ENOMEM) {
                return plain;
            }
            diagnosis::unusable(&self.name, errno).unwrap_or(plain)
        })?)
    }

    /// The C object, valid while `self` lives.
    pub fn as_raw(&self) -> *mut sys::ibv_device {
        self.handle.as_ptr()
    }
}

debug_as!([] Device, "Device", |this| name: this.name);

impl Context {
    /// Opens the device called `name`, such as `mlx5_0`.
    ///
    /// # Errors
    /// - [`NoDevice`](ErrorKind::NoDevice) if this process sees no such device. The message lists the devices that it
    ///   does see, or says what hides this one.
    /// - Any error of [`Device::open`].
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
}

/// Fails if the machine has RDMA devices, and rdma_cm ignores them all.
pub(crate) fn refuse_efa_alone() -> Result<()> {
    let devices = DeviceHandle::all().unwrap_or_default();
    if devices.is_empty() || devices.iter().any(|device| device.transport() != sys::IBV_TRANSPORT_UNSPECIFIED) {
        return Ok(());
    }
    let names = devices.iter().map(DeviceHandle::name).collect::<Vec<_>>().join(", ");
    Err(error!(
        NoDevice,
        "cannot use rdma_cm: this machine has only EFA devices ({names}), and EFA has neither RC nor rdma_cm, which \
         Connection and CmId need (use rdma_verbs::transfer, or QpBuilder::scalable and swap endpoints over TCP)"
    ))
}
