//! Less common kinds of queue pair, and their tuning.

mod counters;
mod flow;
mod flow_rule;
mod thread_domain;
mod tuning;
mod xrc;

pub use counters::{FlowCount, FlowCounters};
pub use flow::Flow;
pub use flow_rule::FlowRule;
pub use thread_domain::{LocalQp, ThreadDomain};
pub use tuning::{Ece, RateLimit};
pub use xrc::XrcDomain;
