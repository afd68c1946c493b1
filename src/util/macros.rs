//! Hints and macros for every layer.

/// Marks a branch as unlikely.
#[cold]
#[inline]
pub(crate) fn rarely() {}

/// Reports an event through the `tracing` crate: `trace!(debug, qp = number, "reset")`. Without the feature of that
/// name it is nothing, and its arguments are not evaluated.
///
/// A subscriber's panic goes no further, since it would cut short a step on which the safety of memory depends.
macro_rules! trace {
    ($level:ident, $($event:tt)+) => {{
        #[cfg(feature = "tracing")]
        std::mem::forget(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| ::tracing::$level!($($event)+))));
    }};
}
pub(crate) use trace;

/// Declares a C enum as an integer newtype, so that a value from a newer device is just another value.
macro_rules! c_enum {
    ($(#[$meta:meta])* $name:ident($int:ty) { $($(#[$doc:meta])* $constant:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub(crate) $int);

        impl $name {
            $($(#[$doc])* pub const $constant: Self = Self($value as $int);)*

            /// Wraps the C value.
            pub const fn from_raw(value: $int) -> Self {
                Self(value)
            }

            /// The C value.
            pub const fn as_raw(self) -> $int {
                self.0
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match *self {
                    $(Self::$constant => f.pad(stringify!($constant)),)*
                    Self(other) => write!(f, "{}({other})", stringify!($name)),
                }
            }
        }
    };
}
pub(crate) use c_enum;

/// Implements `Debug` as the type's name and some values worked out from it.
macro_rules! debug_as {
    ([$($generics:tt)*] $type:ty, $name:literal, |$this:ident| $($field:ident: $value:expr),*) => {
        impl<$($generics)*> std::fmt::Debug for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let $this = self;
                f.debug_struct($name)$(.field(stringify!($field), &$value))*.finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use debug_as;
