//! A range of one of the user's regions, attached to the queue pair for one operation.

use std::ops::{Range, RangeBounds};

use super::device_qp::DeviceQp;
use crate::error::{Result, error};
use crate::memory::RemoteSlice;
use crate::net::protocol::Source;
use crate::request::{Attachable, Attached, Request, Span};
use crate::util::within;

/// The most bytes in one request, so that a long transfer gives signs of life and lets other operations in.
pub const MAX_REQUEST: usize = 1 << 20;
/// On iWARP a WRITE completes when TCP has taken it. Only long ones fill TCP's buffer soon enough to show a dead peer.
const SIGN_OF_LIFE: usize = 16 << 10;

pub struct Registered<R: Attachable> {
    attached: Option<Attached<R>>,
    range: Range<usize>,
    /// The device has finished with the range once this many requests have completed.
    pub until: u64,
}

impl<R: Attachable> Registered<R> {
    pub fn new(qp: &DeviceQp, region: &R, range: impl RangeBounds<usize>) -> Result<Self> {
        let attached = qp.queue.qp.attach(region).map_err(|_| {
            error!(InvalidInput, "the region is not in this connection's domain: make it with connection.pd()")
        })?;
        Ok(Self { range: within(range, region.registration().len, "region")?, attached: Some(attached), until: 0 })
    }

    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// `range` counts from the start of this range.
    pub fn span(&self, range: Range<usize>) -> Result<Span<'_, R>> {
        let attached = self.attached.as_ref().expect("a released region is not used again");
        attached.span(self.range.start + range.start..self.range.start + range.end)
    }

    /// Leaves the region to the queue pair, for as long as the device uses it.
    pub fn release(&mut self, qp: &mut DeviceQp) {
        qp.queue.retain(self.attached.take(), self.until);
    }
}

impl<R: Attachable> Source<DeviceQp> for Registered<R> {
    const IMMUTABLE: bool = R::IMMUTABLE;
    const MAX_WRITE: usize = MAX_REQUEST;

    fn send(&mut self, qp: &mut DeviceQp, head: &[u8], range: Range<usize>) -> Result<bool> {
        let Some(start) = qp.stage([&[], &[]], &head, head.len(), 1)? else { return Ok(false) };
        qp.queue.post(Request::send((qp.staging.span(start, head.len())?, self.span(range)?)), false)?;
        self.until = qp.queue.posted();
        Ok(true)
    }

    fn write(&mut self, qp: &mut DeviceQp, range: Range<usize>, to: RemoteSlice, frame: Option<&[u8]>) -> Result<bool> {
        let (sign_of_life, data) = (range.len() >= SIGN_OF_LIFE, self.span(range)?);
        let is_posted = match frame {
            Some(frame) => qp.write_and_send(data, to, frame, sign_of_life)?,
            None => qp.queue.post(Request::write(data, to), sign_of_life).map(|()| true)?,
        };
        if is_posted {
            self.until = qp.queue.posted();
        }
        Ok(is_posted)
    }
}
