//! The traffic on one connected path. Slices are posted and accounted for in batches, called stripes.

use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use super::channel::Channel;
use super::jobs::{Job, Jobs};
use super::settings::Settings;
use super::stats::PathStats;
use crate::error::{Error, ErrorKind, Result, error};
use crate::memory::{Access, RemoteSlice, Shared};
use crate::request::{Attached, AttachedPages};
use crate::util::lock;

/// The most slices in a stripe, and the most stripes on a link.
const STRIPE_SLICES: usize = 128;
const STRIPES: usize = 255;
/// A short job is shared among the paths in stripes of at least so many slices.
const LEAST_SHARE: usize = 16;
/// A stripe's token is its place, and a probe has this one.
const PROBE: u8 = STRIPES as u8;
/// The most stripes on a link that copies, each of which has a place in the buffer.
const COPIED_STRIPES: usize = 8;
const COPIED_STRIPE_BYTES: usize = 256 << 10;

struct Stripe {
    job: usize,
    slices: Range<usize>,
    bytes: usize,
    posted: Instant,
    is_copied: bool,
    is_detour: bool,
}

/// Why a link must be stopped.
pub(super) struct Fault {
    pub(super) error: Error,
    /// The job that would do the same to any other link.
    pub(super) culprit: Option<usize>,
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self { error, culprit: None }
    }
}

pub(super) struct Link {
    pub(super) channel: Channel,
    stripes: Vec<Option<Stripe>>,
    free: Vec<u8>,
    /// For each token, how many of its requests have not completed.
    left: [u16; 256],
    /// Tokens whose requests have all completed, stripes that wait for a probe, and those that the present probe
    /// confirms.
    completed: Vec<u8>,
    unconfirmed: Vec<u8>,
    confirming: Vec<u8>,
    /// By job. Each keeps that job's pages from your code until it is dropped, and no request in the ledger uses it.
    attached: Vec<Option<AttachedPages>>,
    buffer: Option<Attached<Shared>>,
    requests: usize,
    pub(super) bytes: usize,
    window: usize,
    stripe_bytes: usize,
    /// When a request last completed, or was posted to an idle link.
    pub(super) heard: Instant,
    pub(super) has_answered: bool,
}

impl Link {
    pub(super) fn new(channel: Channel, settings: &Settings) -> Result<Self> {
        let copies = settings.copy_on_iwarp && !channel.reads_in_place;
        let (count, bytes) = if copies { (COPIED_STRIPES, COPIED_STRIPE_BYTES) } else { (STRIPES, 2 << 20) };
        let stripe_bytes = bytes.min(settings.window / 4).max(settings.slice_size);
        Ok(Self {
            buffer: copies.then(|| channel.alloc_buffer(count * stripe_bytes)).transpose()?,
            channel,
            stripes: (0..count).map(|_| None).collect(),
            free: (0..count as u8).rev().collect(),
            left: [0; 256],
            completed: Vec::new(),
            unconfirmed: Vec::new(),
            confirming: Vec::new(),
            attached: Vec::new(),
            requests: 0,
            bytes: 0,
            window: settings.window,
            stripe_bytes,
            heard: Instant::now(),
            has_answered: false,
        })
    }

    /// One request of the depth is kept for a probe.
    fn stripe_slices(&self) -> usize {
        STRIPE_SLICES.min(self.channel.depth - 1)
    }

    pub(super) fn has_room(&self) -> bool {
        !self.free.is_empty() && self.bytes < self.window && self.requests + self.stripe_slices() < self.channel.depth
    }

    pub(super) fn is_busy(&self) -> bool {
        self.requests > 0 || self.left[usize::from(PROBE)] > 0
    }

    /// Posts the next stripe of a job that has so many `paths`, towards the peer's port `remote_nic`. The link
    /// [has room](Self::has_room).
    pub(super) fn post(
        &mut self,
        (key, job): (usize, &mut Job),
        paths: usize,
        remote_nic: usize,
        is_detour: bool,
        now: Instant,
    ) -> Result<(), Fault> {
        let Some(token) = self.free.pop() else { return Ok(()) };
        let share = job.order.slices.len().div_ceil(paths).max(LEAST_SHARE);
        let (range, bytes) = job.take(share.min(self.stripe_slices()), self.stripe_bytes);
        let (pages, terms, slices) = (&job.order.pages, &job.order.offer.terms, &job.order.slices[range.clone()]);
        let needs_copy = !terms.writable && !pages.access().contains(Access::REMOTE_WRITE);
        self.heard = if self.is_busy() { self.heard } else { now };
        let buffer = self.buffer.as_ref().filter(|_| needs_copy);
        (self.requests, self.bytes) = (self.requests + slices.len(), self.bytes + bytes);
        self.left[usize::from(token)] = slices.len() as u16;
        self.stripes[usize::from(token)] =
            Some(Stripe { job: key, slices: range, bytes, posted: now, is_copied: buffer.is_some(), is_detour });

        let pool = RemoteSlice::new(terms.keys[remote_nic].addr, terms.pool_len, terms.keys[remote_nic].rkey)?;
        let posted = if let Some(buffer) = buffer {
            self.channel.read_through((buffer, usize::from(token) * self.stripe_bytes), slices, pool, token.into())
        } else {
            if self.attached.len() <= key {
                self.attached.resize_with(key + 1, || None);
            }
            let attached = match &mut self.attached[key] {
                Some(attached) => attached,
                none => none.insert(self.channel.attach(pages)?),
            };
            self.channel.post(attached, (slices, terms.writable), pool, token.into())
        };
        posted.map_err(|error| {
            let is_the_path = matches!(error.kind(), ErrorKind::QpFailed | ErrorKind::DeviceFailed);
            Fault { error, culprit: (!is_the_path).then_some(key) }
        })
    }

    /// Posts a probe of `len` bytes, unless one is in flight. Its success confirms the stripes that have completed.
    pub(super) fn probe(&mut self, len: usize, now: Instant) -> Result<()> {
        if self.left[usize::from(PROBE)] > 0 {
            return Ok(());
        }
        self.heard = if self.is_busy() { self.heard } else { now };
        self.left[usize::from(PROBE)] = 1;
        self.confirming.append(&mut self.unconfirmed);
        self.channel.probe(len, PROBE.into())
    }

    /// Takes the completions, credits the stripes that have landed to their jobs, and returns whether there were any.
    pub(super) fn reap(
        &mut self,
        arm: bool,
        jobs: &mut Jobs,
        stats: (&Mutex<Vec<PathStats>>, usize),
    ) -> Result<bool, Fault> {
        let Self { channel, left, completed, .. } = self;
        let reaped = channel.reap(arm, |token, requests| {
            let left = &mut left[usize::from(token as u8)];
            *left -= requests as u16;
            if *left == 0 {
                completed.push(token as u8);
            }
        });
        if let Ok(0) = reaped {
            return Ok(false);
        }
        self.heard = Instant::now();
        while let Some(token) = self.completed.pop() {
            let Some(stripe) = self.stripes.get(usize::from(token)).and_then(Option::as_ref) else {
                self.has_answered = true;
                while let Some(token) = self.confirming.pop() {
                    self.land(token, jobs, stats);
                }
                continue;
            };
            (self.requests, self.bytes) = (self.requests - stripe.slices.len(), self.bytes - stripe.bytes);
            if self.channel.needs_confirmation { self.unconfirmed.push(token) } else { self.land(token, jobs, stats) }
        }
        if let Err((error, token)) = reaped {
            let stripe = token.and_then(|token| self.stripes.get(token as usize)?.as_ref());
            let culprit = stripe.filter(|_| error.kind() == ErrorKind::RemoteAccess).map(|stripe| stripe.job);
            return Err(Fault { error, culprit });
        }
        if !self.unconfirmed.is_empty() {
            self.probe(8, self.heard)?;
        }
        Ok(true)
    }

    fn land(&mut self, token: u8, jobs: &mut Jobs, (stats, path): (&Mutex<Vec<PathStats>>, usize)) {
        let Some(stripe) = self.stripes[usize::from(token)].take() else { return };
        self.free.push(token);
        if stripe.is_copied
            && let Err(error) = self.copy_out(token, &mut jobs[stripe.job], stripe.slices.clone())
        {
            jobs.give_up(stripe.job, error);
        }
        jobs.landed(stripe.job, stripe.slices.len());

        let (stats, bytes, took) = (&mut lock(stats)[path], stripe.bytes as u64, self.heard - stripe.posted);
        stats.latency = if stats.slices == 0 { took } else { (stats.latency * 7 + took) / 8 };
        stats.max_latency = stats.max_latency.max(took);
        (stats.bytes, stats.slices) = (stats.bytes + bytes, stats.slices + stripe.slices.len() as u64);
        stats.detoured_bytes += if stripe.is_detour { bytes } else { 0 };
        stats.copied_bytes += if stripe.is_copied { bytes } else { 0 };
    }

    fn copy_out(&self, token: u8, job: &mut Job, slices: Range<usize>) -> Result<()> {
        let buffer = self.buffer.as_ref().ok_or_else(|| error!(Other, "the path has no buffer"))?;
        let (mut offset, mut chunk) = (usize::from(token) * self.stripe_bytes, [0; 8192]);
        for slice in &job.order.slices[slices] {
            for at in (0..slice.len as usize).step_by(chunk.len()) {
                let len = chunk.len().min(slice.len as usize - at);
                buffer.read_at(offset + at, &mut chunk[..len])?;
                job.order.pages.write_at(slice.run as usize, slice.local + at, &chunk[..len])?;
            }
            offset += slice.len as usize;
        }
        Ok(())
    }

    pub(super) fn detach(&mut self, job: usize) {
        self.attached.get_mut(job).map(Option::take);
    }

    /// Stops the queue pair, and only then gives up the slices that had not landed, with their jobs.
    pub(super) fn stop(self) -> (Result<()>, Vec<(usize, Range<usize>)>) {
        let stopped = self.channel.stop();
        (stopped, self.stripes.into_iter().flatten().map(|stripe| (stripe.job, stripe.slices)).collect())
    }
}
