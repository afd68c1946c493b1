//! Awaiting connection events and device events.

use std::ops::Deref;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use super::watched::Watched;
use crate::cm::CmEvent;
use crate::device::DeviceEvent;
use crate::error::Result;

macro_rules! awaitable {
    ($(#[$doc:meta])* $name:ident gives $event:ty) => {
        $(#[$doc])*
        #[derive(Debug)]
        pub struct $name {
            watched: Watched,
            inner: crate::$name,
        }

        impl $name {
            /// Registers `inner` with the current runtime. A runtime takes each descriptor only once at a time.
            ///
            /// # Errors
            /// [`InvalidInput`](crate::ErrorKind::InvalidInput) outside a runtime; another kind if it is registered
            /// already.
            pub fn new(inner: crate::$name) -> Result<Self> {
                Ok(Self { watched: Watched::new([inner.as_fd()], Arc::default())?, inner })
            }

            /// Waits for the next event. Each event goes to one future, and dropping a future loses no event.
            ///
            /// # Errors
            #[doc = concat!("As [`", stringify!($name), "::wait`](crate::", stringify!($name), "::wait).")]
            pub async fn next(&self) -> Result<$event> {
                self.watched.until(|| self.inner.wait(Duration::ZERO)).await
            }
        }

        impl Deref for $name {
            type Target = crate::$name;

            fn deref(&self) -> &Self::Target {
                &self.inner
            }
        }
    };
}

awaitable! {
    /// An [`EventChannel`](crate::EventChannel) whose events you can await.
    ///
    /// Use the `start_` methods of the identifiers on the channel. On iWARP
    /// [`start_connect`](crate::CmId::start_connect) blocks, so call it in `spawn_blocking`.
    EventChannel gives CmEvent
}

awaitable! {
    /// A device's [asynchronous events](crate::Context::events), which you can await.
    DeviceEvents gives DeviceEvent
}
