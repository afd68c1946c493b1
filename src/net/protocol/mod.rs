//! The wire protocol as a state machine: frames and calls go in, frames come out.
//!
//! Nothing in this folder touches a device, a descriptor, a clock or a lock of the connection. Frames leave through the
//! trait [`QueuePair`], which the engine implements on a device and the tests in memory. `docs/protocol.md` is the
//! specification.
//!
//! | File | Job |
//! |---|---|
//! | `wire` | Encodes and parses hellos and frames. |
//! | `flow`, `invitations` | Count credit, and check each of the peer's frames against the rules. |
//! | `session` | Posts a frame and accounts for it. |
//! | `sender`, `zero_copy`, `payload` | Cut messages into frames. |
//! | `receiver`, `fifo`, `window`, `buffered`, `targets`, `message` | Put messages together from frames. |
//! | `machine` | Joins both directions in a [`Protocol`]. |

mod buffered;
mod fifo;
mod flow;
mod invitations;
mod machine;
mod message;
mod payload;
mod queue_pair;
mod receiver;
mod sender;
mod session;
pub mod sizes;
mod targets;
#[cfg(test)]
mod tests;
mod window;
pub mod wire;
mod zero_copy;

pub use flow::Phase;
pub use machine::Protocol;
pub use message::{Message, SHORT};
pub use payload::{Payload, Slices};
pub use queue_pair::{Notice, QueuePair, Region, Source};
pub use sender::Outgoing;
pub use targets::Target;
pub use zero_copy::ZeroCopy;
