//! Running code when the process exits.

/// Has `handler` called when `main` returns or `exit` is called, and says whether that could be arranged. Other threads
/// are still running then. A forked child inherits it.
pub(crate) fn at_exit(handler: extern "C" fn()) -> bool {
    // SAFETY: the handler is a safe function that cannot unwind, and the C library calls it before it unloads this code.
    unsafe { libc::atexit(handler) == 0 }
}
