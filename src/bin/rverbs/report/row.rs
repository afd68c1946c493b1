//! The result at one size. Its fields are the schema of `--json` and `--csv`.

use serde::Serialize;

use crate::cpu::Usage;
use crate::spec::{Kind, Spec};
use crate::stats::Confidence;
use crate::tally::Tally;

/// Rises when a field changes its meaning or goes. Adding one at the end leaves it alone.
pub const SCHEMA: u32 = 1;

/// Where the traffic went.
#[derive(Clone, Debug, Serialize)]
pub struct Path {
    pub server: String,
    pub connection: &'static str,
    pub device: String,
    pub remote_device: String,
    pub mtu: u32,
    /// `direct` or `provider`. Only `--direct` adds these two, so other results keep the columns of version 0.1.0.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_path: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote_data_path: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Latency {
    HalfRoundTrip,
    RoundTrip,
    PostToCompletion,
}

impl Latency {
    pub fn of(spec: &Spec) -> Self {
        match spec.test {
            Kind::Bandwidth => Self::PostToCompletion,
            Kind::Latency if spec.is_ping_pong() => Self::HalfRoundTrip,
            Kind::Latency => Self::RoundTrip,
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::HalfRoundTrip => "half of a round trip",
            Self::RoundTrip => "a whole round trip",
            Self::PostToCompletion => "post to completion, under load",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Clock {
    Host,
    /// Completion timestamps.
    Device,
}

#[derive(Clone, Debug, Serialize)]
pub struct Figures {
    pub transfers: u64,
    pub lost: Option<u64>,
    pub seconds: f64,
    pub bytes_per_second: f64,
    pub messages_per_second: f64,
    pub runs: u64,
    pub confidence_percent: Option<f64>,
    pub margin_percent: Option<f64>,
    pub converged: Option<bool>,
    pub latency: Latency,
    pub clock: Clock,
    pub min_ns: u64,
    pub median_ns: u64,
    pub p99_ns: u64,
    pub p999_ns: u64,
    pub max_ns: u64,
    pub cpu_percent: f64,
    pub cpu_ns_per_message: f64,
    pub machine_cpu_percent: f64,
    pub remote_cpu_percent: f64,
    pub remote_cpu_ns_per_message: f64,
    pub remote_machine_cpu_percent: f64,
    pub interrupted: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub spec: Spec,
    #[serde(flatten)]
    pub figures: Figures,
}

impl Row {
    /// `wanted` is `None` when the length was fixed.
    pub fn new(tally: &Tally, wanted: Option<Confidence>, clock: Clock, interrupted: bool) -> Self {
        let Tally { spec, transfers, lost, seconds, ref times, ref series, local, remote } = *tally;
        let ratio = |a: f64, b: f64| if b > 0.0 { a / b } else { 0.0 };
        let messages = transfers as f64 * if spec.is_ping_pong() { 2.0 } else { 1.0 };
        let percent = |time: f64, usage: Usage| 100.0 * ratio(time, usage.elapsed);
        let figures = Figures {
            transfers,
            lost,
            seconds,
            bytes_per_second: ratio(messages * spec.size as f64, seconds),
            messages_per_second: ratio(messages, seconds),
            runs: series.runs(),
            confidence_percent: wanted.map(|wanted| wanted.level),
            margin_percent: wanted.and_then(|wanted| series.margin(wanted.level)),
            converged: wanted.map(|wanted| series.meets(wanted)),
            latency: Latency::of(&spec),
            clock,
            min_ns: times.min(),
            median_ns: times.value_at_quantile(0.5),
            p99_ns: times.value_at_quantile(0.99),
            p999_ns: times.value_at_quantile(0.999),
            max_ns: times.max(),
            cpu_percent: percent(local.thread, local),
            cpu_ns_per_message: ratio(1e9 * local.thread, messages),
            machine_cpu_percent: percent(local.machine, local),
            remote_cpu_percent: percent(remote.thread, remote),
            remote_cpu_ns_per_message: ratio(1e9 * remote.thread, messages),
            remote_machine_cpu_percent: percent(remote.machine, remote),
            interrupted,
        };
        Self { spec, figures }
    }
}

#[cfg(test)]
pub mod tests {
    use super::*;
    use crate::control::Outcome;
    use crate::spec::tests::PLAIN;

    /// 10,000 transfers in 2 s, whose times are 1 to 10,000 µs, once each.
    pub fn uniform(spec: Spec) -> (Row, Tally) {
        let (mut tally, mut times) = (Tally::new(spec), crate::tally::times());
        (1..=10_000).for_each(|n| times.saturating_record(n * 1000));
        let end = |sent, thread| Outcome {
            sent,
            received: None,
            seconds: 2.0,
            cpu: Usage { elapsed: 2.0, thread, machine: 3.0 },
        };
        tally.add(&end(10_000, 2.0), &end(0, 0.5), &times);
        (Row::new(&tally, None, Clock::Host, false), tally)
    }

    #[test]
    fn percentiles_of_a_uniform_distribution_are_right_to_three_digits() {
        let f = uniform(PLAIN).0.figures;
        for (found, exact) in
            [(f.min_ns, 1e3), (f.median_ns, 5e6), (f.p99_ns, 9.9e6), (f.p999_ns, 9.99e6), (f.max_ns, 1e7)]
        {
            assert!((found as f64 / exact - 1.0).abs() < 1e-3, "{found} for {exact}");
        }
    }

    #[test]
    fn a_round_of_ping_pong_is_two_messages() {
        let stream = uniform(PLAIN).0.figures;
        assert_eq!((stream.messages_per_second, stream.bytes_per_second), (5e3, 320e3));
        assert_eq!((stream.cpu_percent, stream.remote_cpu_percent, stream.machine_cpu_percent), (100.0, 25.0, 150.0));
        assert_eq!((stream.cpu_ns_per_message, stream.remote_cpu_ns_per_message), (200e3, 50e3));
        let ping_pong = uniform(Spec { test: Kind::Latency, ..PLAIN }).0.figures;
        assert_eq!((ping_pong.messages_per_second, ping_pong.cpu_ns_per_message), (10e3, 100e3));
    }
}
