//! A time limit that does not need the runtime's time driver.

use std::pin::pin;
use std::task::{Poll, ready};
use std::time::Duration;

use super::watched::{poll_edge, register};
use crate::error::Result;
use crate::util::fd::Timer;

/// What `future` gives, or `None` if `limit` passes first.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Result<Option<T>> {
    let timer = Timer::new()?;
    timer.set(Some(limit));
    let (expiry, mut future) = (register(&timer)?, pin!(future));
    std::future::poll_fn(|cx| {
        if let Poll::Ready(output) = future.as_mut().poll(cx) {
            return Poll::Ready(Ok(Some(output)));
        }
        while !timer.has_expired() {
            ready!(poll_edge(&expiry, cx))?;
        }
        Poll::Ready(Ok(None))
    })
    .await
}
