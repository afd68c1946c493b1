//! What the ports of rdma-core's C programs have in common.

#![allow(dead_code, reason = "each example uses its own part")]

pub mod args;
pub mod datagram;
pub mod exchange;
pub mod pingpong;

use std::process::ExitCode;
use std::time::Duration;

use rdma_verbs::{Completion, Cq, Error, ErrorKind, Fields, Result};

/// How long a peer may stay silent once it has turned up. The C programs wait forever.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Prints a program's error, and gives its exit status.
pub fn finish(outcome: Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Sleeps until the next request completes, which it must do with success.
pub fn completion<F: Fields>(cq: &mut Cq<F>) -> Result<Completion<F>> {
    let done = cq.wait(PATIENCE)?.next().ok_or_else(silence)?;
    done.status()?;
    Ok(done)
}

pub fn silence() -> Error {
    Error::new(ErrorKind::TimedOut, format!("nothing came from the peer for {PATIENCE:?}"))
}

/// The peer broke the protocol.
pub fn violation(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Protocol, message)
}

/// A peer's C string, with all but printable ASCII escaped, so that it cannot control the terminal.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::new();
    for &byte in bytes.iter().take_while(|&&byte| byte != 0) {
        match byte {
            b' '..=b'~' => text.push(byte.into()),
            _ => text.extend(byte.escape_ascii().map(char::from)),
        }
    }
    text
}
