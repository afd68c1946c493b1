//! C strings, and rdma-core's descriptions of its own codes.

use std::ffi::{CStr, c_char};

/// Copies a C string. Null gives an empty string.
///
/// # Safety
/// `text` is null or points to a terminated string.
pub(crate) unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if text.is_null() { String::new() } else { unsafe { CStr::from_ptr(text) }.to_string_lossy().into() }
}

/// Describes an `ibv_wc_status`.
pub(crate) fn status_text(status: u32) -> String {
    // SAFETY: the function returns a static string for any value.
    unsafe { string(super::ibv_wc_status_str(status)) }
}

/// Describes an `ibv_event_type`.
pub(crate) fn event_text(event: u32) -> String {
    // SAFETY: the function returns a static string for any value.
    unsafe { string(super::ibv_event_type_str(event)) }
}
