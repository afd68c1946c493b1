//! The statuses of completions.

use std::fmt;

use crate::sys;
use crate::util::c_enum;

c_enum! {
    /// The device's code for how a work request ended. [`Completion::status`](crate::Completion::status) turns it into
    /// an error that explains it.
    #[doc(alias("ibv_wc_status", "ibv_wc_status_str"))]
    Status(u32) {
        /// The request was carried out.
        #[doc(alias = "IBV_WC_SUCCESS")]
        SUCCESS = sys::IBV_WC_SUCCESS,
        /// The message did not fit the receive.
        #[doc(alias = "IBV_WC_LOC_LEN_ERR")]
        LOCAL_LENGTH = sys::IBV_WC_LOC_LEN_ERR,
        /// The local queue pair could not carry out the request.
        #[doc(alias = "IBV_WC_LOC_QP_OP_ERR")]
        LOCAL_OPERATION = sys::IBV_WC_LOC_QP_OP_ERR,
        /// The request's memory is not registered for that use.
        #[doc(alias = "IBV_WC_LOC_PROT_ERR")]
        LOCAL_PROTECTION = sys::IBV_WC_LOC_PROT_ERR,
        /// The queue pair failed, or was reset or dropped, before the request finished.
        #[doc(alias = "IBV_WC_WR_FLUSH_ERR")]
        FLUSHED = sys::IBV_WC_WR_FLUSH_ERR,
        /// The window could not be bound.
        #[doc(alias = "IBV_WC_MW_BIND_ERR")]
        WINDOW_BIND = sys::IBV_WC_MW_BIND_ERR,
        /// The peer's answer made no sense.
        #[doc(alias = "IBV_WC_BAD_RESP_ERR")]
        BAD_RESPONSE = sys::IBV_WC_BAD_RESP_ERR,
        /// The peer's WRITE with immediate broke access rights.
        #[doc(alias = "IBV_WC_LOC_ACCESS_ERR")]
        LOCAL_ACCESS = sys::IBV_WC_LOC_ACCESS_ERR,
        /// The peer found the request invalid.
        #[doc(alias = "IBV_WC_REM_INV_REQ_ERR")]
        REMOTE_INVALID_REQUEST = sys::IBV_WC_REM_INV_REQ_ERR,
        /// The peer refused access.
        #[doc(alias = "IBV_WC_REM_ACCESS_ERR")]
        REMOTE_ACCESS = sys::IBV_WC_REM_ACCESS_ERR,
        /// The peer could not carry out the request.
        #[doc(alias = "IBV_WC_REM_OP_ERR")]
        REMOTE_OPERATION = sys::IBV_WC_REM_OP_ERR,
        /// The peer did not answer.
        #[doc(alias = "IBV_WC_RETRY_EXC_ERR")]
        RETRIES_EXCEEDED = sys::IBV_WC_RETRY_EXC_ERR,
        /// The peer posted no receive.
        #[doc(alias = "IBV_WC_RNR_RETRY_EXC_ERR")]
        RNR_RETRIES_EXCEEDED = sys::IBV_WC_RNR_RETRY_EXC_ERR,
        /// The device has failed.
        #[doc(alias = "IBV_WC_FATAL_ERR")]
        FATAL = sys::IBV_WC_FATAL_ERR,
        /// Any other failure.
        #[doc(alias = "IBV_WC_GENERAL_ERR")]
        GENERAL = sys::IBV_WC_GENERAL_ERR,
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&sys::status_text(self.0))
    }
}
