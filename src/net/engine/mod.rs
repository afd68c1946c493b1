//! Runs the protocol on a device, for threads, event loops and tasks.
//!
//! Each public call is an `Operation`, which is stepped on the engine until it is done. A step never waits for the
//! peer.
//!
//! | File | Job |
//! |---|---|
//! | `numbered`, `arena`, `budget`, `sink`, `device_qp`, `source` | The protocol's queue pair and memory, on a device. |
//! | `descriptors` | What a connection sleeps on. |
//! | `failure`, `liveness`, `reactor` | The `Engine`, which acts on completions, rdma_cm's events and time. |
//! | `operation`, `messages`, `one_sided`, `close` | The operations. |
//! | `waiters`, `readiness`, `socket` | A `Socket`: the engine behind a lock, and those who wait for it. |
//! | `blocking`, `linger`, `handshake` | Waiting in a thread, closing after a drop, and opening. |

mod arena;
mod blocking;
mod budget;
mod close;
mod descriptors;
mod device_qp;
mod failure;
mod handshake;
mod linger;
mod liveness;
mod messages;
mod numbered;
mod one_sided;
mod operation;
mod reactor;
mod readiness;
mod sink;
mod socket;
mod source;
mod waiters;

pub use close::{Close, Flush, Shutdown};
pub use handshake::{Acceptor, Dial, Open};
pub use linger::OwnedSocket;
pub use messages::{Recv, RecvBytes, RecvInto, Send, SendBytes, SendFrom, TrySend, prepare_recv};
pub use one_sided::{Atomic, Read, ReadInto, ReadList, Write, WriteList};
pub use operation::Side;
#[cfg(feature = "tokio")]
pub use {
    handshake::no_answer,
    operation::Operation,
    waiters::{Ticket, Waiters},
};
