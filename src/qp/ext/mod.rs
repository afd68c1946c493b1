//! Less common kinds of queue pair, and their tuning.

pub(crate) mod flow;
pub(crate) mod flow_rule;
pub(crate) mod thread_domain;
pub(crate) mod tuning;
pub(crate) mod xrc;

pub use flow::{Flow, FlowCount, FlowCounters};
pub use flow_rule::FlowRule;
pub use thread_domain::{LocalQp, ThreadDomain};
pub use tuning::{Ece, RateLimit};
pub use xrc::XrcDomain;
