//! What a work request leaves behind.

pub(crate) mod cause;
pub(crate) mod completion;
pub(crate) mod fields;

pub use completion::{Completion, Op, Source, Status};
pub use fields::{Fields, FlowTag, Vlan, WallClock};
