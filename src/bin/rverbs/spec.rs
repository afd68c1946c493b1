//! What a client asks a server to run, and the limits that both ends hold it to.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::units;

const MAX_SIZE: u64 = 1 << 30;
const MAX_SEGMENTS: u64 = 32;
const MAX_DEPTH: u64 = 4096;
pub const MAX_QPS: u64 = 256;
/// Bounds the memory of the queues themselves.
const MAX_IN_FLIGHT: u64 = 32_768;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Kind {
    #[serde(rename = "lat")]
    Latency,
    #[serde(rename = "bw")]
    Bandwidth,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Op {
    Send,
    Write,
    Read,
    /// Fetch-and-add, always 8 bytes
    Atomic,
}

impl Op {
    /// Whether the data comes back to the end that asked, so that its completion is a round trip.
    pub fn fetches(self) -> bool {
        matches!(self, Self::Read | Self::Atomic)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Reliable connection
    Rc,
    /// Unreliable connection: SEND and WRITE
    Uc,
    /// Unreliable datagram: SEND, up to the MTU
    Ud,
    /// EFA's scalable reliable datagram: SEND, WRITE and READ
    Srd,
}

impl Transport {
    pub fn is_reliable(self) -> bool {
        matches!(self, Self::Rc | Self::Srd)
    }
}

/// One measurement at one size.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub test: Kind,
    pub op: Op,
    pub transport: Transport,
    pub size: u64,
    pub segments: u32,
    pub inline: bool,
    /// Messages in flight on each queue pair.
    pub depth: u32,
    /// Messages to a doorbell.
    pub batch: u32,
    /// Messages to a completion.
    pub signal: u32,
    pub qps: u32,
    /// The server sends too.
    pub both: bool,
    pub sleep: bool,
    pub verify: bool,
    /// A server that is only read or written keeps its CPU busy all the same.
    pub remote_spin: bool,
}

impl Spec {
    /// Refuses what is past the limits or makes no sense on any device.
    pub fn check(&self) -> Result<()> {
        let Self { op, transport, size, segments, depth, .. } = *self;
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            "--size {size} is outside the limits of 1 B to {}",
            units::size(MAX_SIZE)
        );
        for (flag, value, limit, reason) in [
            ("segments", segments, MAX_SEGMENTS, ""),
            ("depth", depth, MAX_DEPTH, ""),
            ("qps", self.qps, MAX_QPS, ""),
            ("segments", segments, size, ", the size in bytes"),
            ("batch", self.batch, depth.into(), ", the depth"),
            ("signal", self.signal, depth.into(), ", the depth"),
        ] {
            ensure!(
                (1..=limit).contains(&value.into()),
                "--{flag} {value} is outside the limits of 1 to {limit}{reason}"
            );
        }
        ensure!(
            u64::from(self.qps * depth) <= MAX_IN_FLIGHT,
            "--qps {} times --depth {depth} is past the limit of {MAX_IN_FLIGHT} messages in flight",
            self.qps
        );
        if transport == Transport::Srd {
            ensure!(op != Op::Atomic, "SRD has no atomics");
            ensure!(self.signal == 1, "on SRD every message is signalled: leave out --signal");
            ensure!(
                op == Op::Send || (segments, self.inline) == (1, false),
                "on SRD a {op} is one segment that is not inline: leave out --segments and --inline always"
            );
        }
        ensure!(transport.is_reliable() || !op.fetches(), "{transport} has no {op}: use --transport rc");
        ensure!(transport != Transport::Ud || op == Op::Send, "UD has no {op}: use --op send, or --transport uc");
        ensure!(
            op != Op::Atomic || (size, segments) == (8, 1),
            "an atomic is one segment of 8 bytes: leave out --size and --segments"
        );
        ensure!(!op.fetches() || self.signal == 1, "every {op} is signalled: leave out --signal");
        ensure!(!self.inline || !op.fetches(), "only SEND and WRITE can go inline, not {op}");
        ensure!(!self.inline || segments == 1, "inline data is one piece: leave out --segments or --inline always");
        if self.test == Kind::Latency {
            ensure!(!self.both && self.batch == 1, "a latency test has one message in flight, in one direction");
            ensure!(
                !(op == Op::Write && self.sleep),
                "WRITE latency watches memory, which has no event to sleep on: leave out --sleep, or use --op send"
            );
        }
        Ok(())
    }

    /// Such as "WRITE bandwidth over RC".
    pub fn title(&self) -> String {
        let test = if self.test == Kind::Latency { "latency" } else { "bandwidth" };
        format!("{} {test} over {}", self.op, self.transport)
    }

    /// Whether a message and its answer make one round of a latency test, of which half is reported.
    pub fn is_ping_pong(&self) -> bool {
        self.test == Kind::Latency && !self.op.fetches()
    }
}

/// How long one run lasts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Length {
    Count(u64),
    Nanoseconds(u64),
}

impl Length {
    pub fn of(time: Duration) -> Self {
        Self::Nanoseconds(time.as_nanos() as u64)
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Send => "SEND",
            Self::Write => "WRITE",
            Self::Read => "READ",
            Self::Atomic => "fetch-and-add",
        })
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub const PLAIN: Spec = Spec {
        test: Kind::Bandwidth,
        op: Op::Write,
        transport: Transport::Rc,
        size: 64,
        segments: 1,
        inline: false,
        depth: 16,
        batch: 1,
        signal: 1,
        qps: 1,
        both: false,
        sleep: false,
        verify: false,
        remote_spin: false,
    };

    #[test]
    fn each_refusal_names_the_flag_and_the_limit() {
        PLAIN.check().unwrap();
        for (spec, why) in [
            (Spec { size: u64::MAX, ..PLAIN }, "1 B to 1 GiB"),
            (Spec { depth: 0, ..PLAIN }, "--depth 0 is outside the limits of 1 to 4096"),
            (Spec { depth: u32::MAX, qps: u32::MAX, ..PLAIN }, "--depth 4294967295"),
            (Spec { depth: 4096, qps: 256, ..PLAIN }, "32768 messages in flight"),
            (Spec { batch: 17, ..PLAIN }, "--batch 17 is outside the limits of 1 to 16, the depth"),
            (Spec { size: 2, segments: 3, ..PLAIN }, "1 to 2, the size in bytes"),
            (Spec { transport: Transport::Ud, ..PLAIN }, "UD has no WRITE"),
            (Spec { transport: Transport::Uc, op: Op::Read, ..PLAIN }, "UC has no READ"),
            (Spec { op: Op::Atomic, ..PLAIN }, "8 bytes"),
            (Spec { op: Op::Read, inline: true, ..PLAIN }, "not READ"),
            (Spec { test: Kind::Latency, sleep: true, ..PLAIN }, "no event to sleep on"),
        ] {
            let error = spec.check().unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }
}
