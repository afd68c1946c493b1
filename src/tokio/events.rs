//! Awaiting connection events and device events.

use std::ops::Deref;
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
            /// Registers it with the current runtime, where it can be only once at a time.
            ///
            /// # Errors
            /// [`InvalidInput`](crate::ErrorKind::InvalidInput) outside a runtime; another kind if it is registered
            /// already.
            pub fn new(inner: crate::$name) -> Result<Self> {
                Ok(Self { watched: Watched::new(&inner, Arc::default())?, inner })
            }

            /// The next event. Each goes to one future, and one that is dropped has taken none.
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
    /// An [`EventChannel`](crate::EventChannel) whose events can be awaited. Use the `start_` methods of the
    /// identifiers on it; on iWARP, call [`start_connect`](crate::CmId::start_connect) in `spawn_blocking`.
    EventChannel gives CmEvent
}

awaitable! {
    /// A device's [events](crate::Context::events), to await.
    DeviceEvents gives DeviceEvent
}
