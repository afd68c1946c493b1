//! Telling a device that has been removed from one that has failed a command. Both answer `EIO`.

use std::time::Duration;

use super::context::Context;
use crate::sys;
use crate::util::{Object, check};

/// How long the kernel is given to take a removed device's objects apart, after it has begun to refuse commands.
const TEARDOWN: Duration = Duration::from_secs(1);

impl Context {
    /// Whether the kernel has taken the device away from this context.
    ///
    /// It makes a completion channel without asking the driver, so an `EIO` from that cannot be the firmware's.
    #[cold]
    fn is_removed(&self) -> bool {
        // SAFETY: the context is open.
        let probe = Object::created(unsafe { sys::ibv_create_comp_channel(self.as_raw()) });
        // SAFETY: nothing else knows of the channel.
        probe.map(|channel| channel.destroy(|raw| unsafe { sys::ibv_destroy_comp_channel(raw) })) == Err(libc::EIO)
    }

    /// [`Object::destroy`], for an object of this device.
    ///
    /// The kernel destroys those of a removed device by itself, some time after it has begun to refuse commands. They
    /// work until then, so this waits for the event that follows.
    pub(crate) fn destroy<T>(&self, object: &Object<T>, destroy: impl FnOnce(*mut T) -> i32) -> bool {
        object.destroy(|raw| match check(destroy(raw)) {
            Ok(()) => 0,
            Err(libc::EIO) if self.is_removed() && self.fails_within(TEARDOWN) => 0,
            Err(errno) => errno.max(1),
        })
    }

    /// To be called after an `EIO`, with no lock held. If the device has been removed, its queue pairs learn of it.
    ///
    /// The kernel refuses commands before it has stopped the queue pairs, and reports the device as failed afterwards.
    #[cold]
    pub(crate) fn notice_removal(&self) {
        if self.hub().has_failed() {
            self.read_events();
        } else if self.is_removed() {
            self.read_events_until(TEARDOWN, || false);
        }
    }
}
