//! Keeping registered memory in place across `fork`.

use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::{c_enum, check};

c_enum! {
    /// Whether a process that forks keeps the pages that the device knows.
    #[doc(alias = "ibv_fork_status")]
    ForkSafety(u32) {
        /// It may not: a page that the parent writes while the child lives is replaced with a copy.
        #[doc(alias = "IBV_FORK_DISABLED")]
        DISABLED = sys::IBV_FORK_DISABLED,
        /// It does, because a child gets none of the pages that hold registered bytes.
        #[doc(alias = "IBV_FORK_ENABLED")]
        ENABLED = sys::IBV_FORK_ENABLED,
        /// It does, because the kernel copies them for the child, as Linux reports from 5.13 on.
        #[doc(alias = "IBV_FORK_UNNEEDED")]
        UNNEEDED = sys::IBV_FORK_UNNEEDED,
    }
}

impl ForkSafety {
    /// That of this process.
    #[doc(alias = "ibv_is_fork_initialized")]
    pub fn current() -> Self {
        // SAFETY: the call has no requirements.
        Self(unsafe { sys::ibv_is_fork_initialized() })
    }

    /// Turns [`DISABLED`](Self::DISABLED) into [`ENABLED`](Self::ENABLED), and otherwise does nothing. Call it first in
    /// `main`. `RDMAV_FORK_SAFE=1` in the environment does the same.
    ///
    /// # Errors
    /// [`Busy`](ErrorKind::Busy) once the process has a second thread, or has registered memory.
    #[doc(alias = "ibv_fork_init")]
    pub fn enable() -> Result<()> {
        const ADVICE: &str = "do it first in main, or set RDMAV_FORK_SAFE=1";
        if Self::current() != Self::DISABLED {
            return Ok(());
        }
        if !std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() == 1) {
            return Err(error!(Busy, "cannot enable fork safety while other threads may be running: {ADVICE}"));
        }
        // SAFETY: it sets up global state without a lock, and there is no other thread.
        check(unsafe { sys::ibv_fork_init() }).map_err(|errno| match errno {
            libc::EINVAL => {
                let message = format!("cannot enable fork safety once memory has been registered: {ADVICE}");
                Error::explained(ErrorKind::Busy, errno, message)
            }
            _ => Error::os(errno, "ibv_fork_init", "enable fork safety"),
        })
    }
}
