//! Keeps a client on siw from sending while its server is still inside `rdma_accept`.
//!
//! siw sends its reply before it gives the socket to the queue pair, and a message that arrives in between lies unread
//! until another follows. These protocols send no other. So in the lab both sides share one processor, on which the
//! client runs only while the server sleeps.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rdma_verbs::Features;

use crate::support::{TestDevice, in_lab};

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// Must not spin.
    Server,
    Client,
}

impl Side {
    /// Has the program take this side.
    pub fn give_to(self, device: &TestDevice, mut command: Command) -> Command {
        if is_needed(device) {
            // SAFETY: the closure makes two system calls, and neither locks nor allocates.
            unsafe { command.pre_exec(move || self.schedule()) };
        }
        command
    }

    /// Has this thread take this side, for the rest of its life.
    pub fn take(self, device: &TestDevice) {
        if is_needed(device) {
            self.schedule().unwrap();
        }
    }

    fn schedule(self) -> io::Result<()> {
        let (first_processor, priority) = (1_u64, libc::sched_param { sched_priority: 1 });
        // SAFETY: both pointers are to locals, of the size that the calls read.
        let failed = unsafe {
            libc::syscall(libc::SYS_sched_setaffinity, 0, size_of::<u64>(), &raw const first_processor) != 0
                || self == Self::Server && libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) != 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}

fn is_needed(device: &TestDevice) -> bool {
    in_lab() && !device.has(Features::CONNECT_BY_HAND)
}
