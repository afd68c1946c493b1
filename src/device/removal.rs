//! Telling a device that has been removed from one that has failed a command. Both answer `EIO`.
//!
//! When a device is removed, the kernel first refuses commands, then destroys the device's objects, and then reports
//! `DEVICE_FATAL`. The objects go on working until that event.

use std::time::Duration;

use super::context::Context;
use crate::util::{Object, check, trace};

/// How long to wait for `DEVICE_FATAL` once the kernel has begun to refuse commands.
const TEARDOWN: Duration = Duration::from_secs(1);

/// What has come of trying to destroy an object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    /// It is gone, or is C's to destroy.
    Destroyed,
    /// The kernel has destroyed it with its device, and rdma-core does not know.
    Removed,
    /// The device may still use it.
    Kept,
}

impl Context {
    /// [`Object::destroy`] for an object on this device.
    pub(super) fn destroy<T>(&self, object: &Object<T>, destroy: impl FnOnce(*mut T) -> i32) -> Fate {
        if object.is_inherited() {
            return Fate::Kept;
        }
        match if object.is_owned() { check(destroy(object.get())) } else { Ok(()) } {
            Ok(()) => Fate::Destroyed,
            Err(libc::EIO) if self.handle().is_removed() && self.fails_within(TEARDOWN) => Fate::Removed,
            // mlx5's provider still counts the queue pairs that the kernel has destroyed as users of their domains.
            Err(libc::EBUSY) if self.dispatcher().has_failed() && self.handle().is_removed() => Fate::Removed,
            Err(_errno) => {
                trace!(
                    warn,
                    device = self.name(),
                    object = std::any::type_name::<T>(),
                    errno = _errno,
                    "cannot destroy"
                );
                Fate::Kept
            }
        }
    }

    /// If the device has been removed, fails its queues. Call it after an `EIO`, with no lock held.
    #[cold]
    pub(crate) fn notice_removal(&self) {
        if self.dispatcher().has_failed() {
            self.read_events();
        } else if self.handle().is_removed() {
            self.read_events_until(TEARDOWN, || false);
        }
    }
}
