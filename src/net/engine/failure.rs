//! Why a connection has failed. The best explanation may arrive after the first sign of the failure.

use std::net::SocketAddr;

use crate::error::{Error, ErrorKind, error};
use crate::net::protocol::Phase;

#[derive(Default)]
pub struct Failure {
    /// Why nothing more can be sent. What arrived before can still be read.
    pub error: Option<Error>,
    /// Whether `error` only says that the connection has ended, so that a cause may yet replace it.
    pub lacks_cause: bool,
    /// Whether the peer disconnected before this side did.
    pub peer_left: bool,
    /// Whether the device has been waited for in vain, which is not done twice.
    pub is_device_stuck: bool,
}

impl Failure {
    /// The error of a connection that has ended for no known cause.
    pub fn unexplained(peer: SocketAddr) -> Error {
        error!(
            Disconnected,
            "the connection to {peer} ended without being closed: the peer's process ended, it aborted the connection \
             or gave it up, the link went down, or a device refused a READ or WRITE"
        )
    }

    /// Whether `cause`, which comes from the device, is the best explanation so far.
    pub fn is_explained_by(&self, cause: &Error) -> bool {
        // A peer that has left answers nothing, but its machine is not dead.
        (self.error.is_none() || self.lacks_cause) && !(self.peer_left && cause.kind() == ErrorKind::Unreachable)
    }

    /// What a call reports that can no longer reach `peer`.
    #[cold]
    pub fn report(&self, peer: SocketAddr, phase: Phase) -> Error {
        let error = self.error.clone().filter(|_| phase < Phase::Closed);
        error.unwrap_or_else(|| error!(Disconnected, "{peer} has closed the connection"))
    }
}
