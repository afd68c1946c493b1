//! What an engine reports about its paths.

use std::time::Duration;

use crate::error::Error;

/// The state and the counters of one path to a peer; from [`Peer::paths`](super::Peer::paths).
///
/// The counters cover the transfers that this side started. A peer's READs and WRITEs show in the peer's counters.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PathStats {
    /// The local device, with `:PORT` if it has several ports.
    pub local: String,
    /// The peer's device.
    pub remote: String,
    /// Whether the path has passed its trial, and carries transfers.
    pub is_up: bool,
    /// Why the path last failed, even if it has recovered since.
    pub last_failure: Option<Error>,
    /// The bytes that have landed. Bytes that were sent twice count once, on the path that delivered them.
    pub bytes: u64,
    /// The work requests that carried those bytes.
    pub slices: u64,
    /// The slices that were unfinished when this path stopped, and had to be sent again.
    pub retries: u64,
    /// How often the path failed while it was up.
    pub failovers: u64,
    /// How often either side stopped the path on purpose, to take leased pages back.
    pub cuts: u64,
    /// The bytes that took this path because all paths that are nearer to their pools were down.
    pub detoured_bytes: u64,
    /// The bytes that went through a buffer; see [`EngineBuilder::copy_on_iwarp`](super::EngineBuilder::copy_on_iwarp).
    pub copied_bytes: u64,
    /// The time from posting a batch of slices until all of it had landed, as a moving average over about 8 batches.
    pub latency: Duration,
    /// The longest such time.
    pub max_latency: Duration,
}
