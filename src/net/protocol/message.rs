//! Received messages.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use crate::error::{Result, error};
use crate::util::lock;

/// The longest message that is stored inside its [`Message`].
pub const SHORT: usize = 64;
/// The longest message whose memory is used again.
const SMALL: usize = 1024;
/// How many such allocations a connection keeps.
const KEPT: usize = 8;

/// One connection's spare allocations for small messages.
#[derive(Clone, Debug, Default)]
pub struct Pool(Arc<Mutex<Vec<Vec<u8>>>>);

impl Pool {
    /// An empty allocation with room for `len` bytes.
    pub fn take(&self, len: usize) -> Result<Heap> {
        let pool = (len <= SMALL).then(|| self.clone());
        let mut bytes = pool.as_ref().and_then(|pool| lock(&pool.0).pop()).unwrap_or_default();
        bytes.try_reserve_exact(len).map_err(|_| error!(Exhausted, "cannot allocate a message of {len} bytes"))?;
        Ok(Heap { bytes, pool })
    }
}

/// A message's allocation, and the pool that it goes back to.
#[derive(Default)]
pub struct Heap {
    pub bytes: Vec<u8>,
    pool: Option<Pool>,
}

impl Drop for Heap {
    fn drop(&mut self) {
        if let Some(mut spare) = self.pool.as_ref().map(|pool| lock(&pool.0)).filter(|spare| spare.len() < KEPT) {
            self.bytes.clear();
            spare.push(std::mem::take(&mut self.bytes));
        }
    }
}

enum Bytes {
    Short([u8; SHORT], usize),
    Heap(ManuallyDrop<Heap>),
}

/// A received message, which derefs to `[u8]`.
///
/// Your code owns the bytes, and can keep them for any time without holding up the connection. When you drop a message
/// of up to 1 KiB, the connection reuses its memory, so receiving small messages does not allocate.
pub struct Message(Bytes);

impl Message {
    /// Makes a message of the first `len` of `bytes` in `into`, which is empty. A short message holds its bytes, so
    /// returning it through every layer would copy them several times.
    #[inline(always)]
    pub(super) fn put_short(into: &mut Option<Self>, bytes: &[u8; SHORT], len: usize) {
        std::mem::forget(into.replace(Self(Bytes::Short(*bytes, len))));
    }
}

impl Heap {
    #[inline]
    pub fn into_message(self) -> Message {
        Message(Bytes::Heap(ManuallyDrop::new(self)))
    }
}

/// Dropping a short message takes one comparison.
impl Drop for Message {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn free(heap: &mut Heap) {
            drop(std::mem::take(heap));
        }
        if let Bytes::Heap(heap) = &mut self.0 {
            free(heap);
        }
    }
}

impl Deref for Message {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.0 {
            Bytes::Short(bytes, len) => &bytes[..*len],
            Bytes::Heap(heap) => &heap.bytes,
        }
    }
}

impl DerefMut for Message {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.0 {
            Bytes::Short(bytes, len) => &mut bytes[..*len],
            Bytes::Heap(heap) => &mut heap.bytes,
        }
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Copies at most 64 bytes.
impl From<Message> for Vec<u8> {
    fn from(mut message: Message) -> Self {
        match &mut message.0 {
            Bytes::Short(bytes, len) => bytes[..*len].to_vec(),
            Bytes::Heap(heap) => {
                heap.pool = None;
                std::mem::take(&mut heap.bytes)
            }
        }
    }
}

/// Needs the feature `bytes`. The `Bytes` takes over the message, and copies at most 64 bytes.
#[cfg(feature = "bytes")]
impl From<Message> for bytes::Bytes {
    fn from(message: Message) -> Self {
        Self::from_owner(message)
    }
}

impl fmt::Debug for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let start = &self[..self.len().min(32)];
        write!(f, "Message({} bytes: \"{}\"", self.len(), start.escape_ascii())?;
        f.write_str(if start.len() < self.len() { "...)" } else { ")" })
    }
}
