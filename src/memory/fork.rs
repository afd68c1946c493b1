//! Keeping registered memory in place across `fork`.

use std::sync::atomic::{AtomicBool, Ordering};

use super::handle::{fork_init, fork_status};
use crate::error::{Error, ErrorKind, Result, error};
use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// Whether a process's registered memory keeps working after it calls `fork`.
    #[doc(alias = "ibv_fork_status")]
    ForkSafety(u32) {
        /// Not safe. If the parent writes a registered page while the child lives, the parent gets a copy, and the
        /// device goes on using the old page.
        #[doc(alias = "IBV_FORK_DISABLED")]
        DISABLED = sys::IBV_FORK_DISABLED,
        /// Safe, because a child does not inherit the pages that hold registered bytes.
        #[doc(alias = "IBV_FORK_ENABLED")]
        ENABLED = sys::IBV_FORK_ENABLED,
        /// Safe, because the kernel copies registered pages for the child. Linux reports this from 5.13 on.
        #[doc(alias = "IBV_FORK_UNNEEDED")]
        UNNEEDED = sys::IBV_FORK_UNNEEDED,
    }
}

/// Whether [`ForkSafety::enable`] has succeeded.
static WAS_ENABLED: AtomicBool = AtomicBool::new(false);

impl ForkSafety {
    /// The fork safety of this process.
    ///
    /// An old rdma-core, such as 28 or 33, cannot tell. The answer is then [`DISABLED`](Self::DISABLED), unless
    /// [`enable`](Self::enable) or the environment has enabled it.
    #[doc(alias = "ibv_is_fork_initialized")]
    pub fn current() -> Self {
        let reported = Self(fork_status());
        let is_in_environment =
            || ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].iter().any(|name| std::env::var_os(name).is_some());
        let is_enabled = || WAS_ENABLED.load(Ordering::Relaxed) || is_in_environment();
        if sys::late::is_lacking("ibv_is_fork_initialized") && is_enabled() { Self::ENABLED } else { reported }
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
        let Some(result) = fork_init() else {
            return Err(error!(Busy, "cannot enable fork safety while other threads may be running: {ADVICE}"));
        };
        result.map(|()| WAS_ENABLED.store(true, Ordering::Relaxed)).map_err(|errno| match errno {
            libc::EINVAL => {
                let message = format!("cannot enable fork safety once memory has been registered: {ADVICE}");
                Error::explained(ErrorKind::Busy, errno, message)
            }
            _ => Error::os(errno, "ibv_fork_init", "enable fork safety"),
        })
    }
}
