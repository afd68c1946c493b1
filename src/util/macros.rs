//! Hints and macros for every layer.

/// Marks a branch as unlikely.
#[cold]
#[inline]
pub(crate) fn rarely() {}

/// Reports an event through the `tracing` crate: `trace!(debug, qp = number, "reset")`. Without the feature of that
/// name it is nothing, and its arguments are not evaluated.
macro_rules! trace {
    ($level:ident, $($event:tt)+) => {{
        #[cfg(feature = "tracing")]
        ::tracing::$level!($($event)+);
    }};
}
pub(crate) use trace;
