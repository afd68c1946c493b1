//! Received messages.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use super::{failure, lock};
use crate::Result;

/// The longest message whose memory is used again.
const SMALL: usize = 1024;
/// How many such allocations a connection keeps.
const KEPT: usize = 8;

/// One connection's spare allocations for small messages.
#[derive(Clone, Debug, Default)]
pub(super) struct Pool(Arc<Mutex<Vec<Vec<u8>>>>);

impl Pool {
    /// An empty message with room for `len` bytes.
    #[inline]
    pub(super) fn message(&self, len: usize) -> Result<Message> {
        let pool = (len <= SMALL).then(|| self.clone());
        let mut bytes = pool.as_ref().and_then(|pool| lock(&pool.0).pop()).unwrap_or_default();
        bytes.try_reserve_exact(len).map_err(|_| failure!(Exhausted, "cannot allocate a message of {len} bytes"))?;
        Ok(Message { bytes, pool })
    }
}

/// A message that has been received: a slice of bytes that the program owns.
///
/// Keeping it does not hold the connection up. Dropping one of up to 1 KiB gives its memory to a later message, so that
/// receiving does not allocate.
pub struct Message {
    pub(super) bytes: Vec<u8>,
    pool: Option<Pool>,
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl DerefMut for Message {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Copies nothing.
impl From<Message> for Vec<u8> {
    fn from(mut message: Message) -> Self {
        message.pool = None;
        std::mem::take(&mut message.bytes)
    }
}

impl Drop for Message {
    #[inline]
    fn drop(&mut self) {
        if let Some(mut spare) = self.pool.as_ref().map(|pool| lock(&pool.0)).filter(|spare| spare.len() < KEPT) {
            self.bytes.clear();
            spare.push(std::mem::take(&mut self.bytes));
        }
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self[..self.len().min(32)];
        write!(f, "Message({} bytes: \"{}\"", self.len(), start.escape_ascii())?;
        f.write_str(if start.len() < self.len() { "...)" } else { ")" })
    }
}
