//! Adds up the runs of one test.

use hdrhistogram::Histogram;

use crate::control::Outcome;
use crate::cpu::Usage;
use crate::spec::{Kind, Spec};
use crate::stats::Series;

/// Times in nanoseconds, to three significant digits.
pub type Times = Histogram<u64>;

/// A histogram that holds up to an hour, so that recording never allocates.
pub fn times() -> Times {
    Histogram::new_with_bounds(1, 3_600_000_000_000, 3).expect("the bounds are constant and valid")
}

pub struct Tally {
    pub spec: Spec,
    /// Messages that arrived, in both directions. For a ping-pong, round trips.
    pub transfers: u64,
    /// Messages that were sent and did not arrive, where the receiver can tell.
    pub lost: Option<u64>,
    pub seconds: f64,
    pub times: Times,
    /// Each run's median latency, or its message rate.
    pub series: Series,
    pub local: Usage,
    pub remote: Usage,
}

impl Tally {
    pub fn new(spec: Spec) -> Self {
        let (local, remote, series) = Default::default();
        Self { spec, transfers: 0, lost: None, seconds: 0.0, times: times(), series, local, remote }
    }

    pub fn add(&mut self, local: &Outcome, remote: &Outcome, times: &Times) {
        let mut transfers = local.sent;
        if self.spec.test == Kind::Bandwidth {
            transfers = 0;
            for (from, to) in [(local, remote), (remote, local)] {
                let arrived = to.received.map_or(from.sent, |received| received.min(from.sent));
                transfers = transfers.saturating_add(arrived);
                if to.received.is_some() {
                    self.lost = Some(self.lost.unwrap_or(0).saturating_add(from.sent - arrived));
                }
            }
        }
        let seconds = local.seconds.max(remote.seconds);
        self.series.push(match self.spec.test {
            Kind::Latency => times.value_at_quantile(0.5) as f64,
            Kind::Bandwidth => transfers as f64 / seconds,
        });
        self.transfers = self.transfers.saturating_add(transfers);
        self.seconds += seconds;
        self.times += times;
        self.local += local.cpu;
        self.remote += remote.cpu;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::spec::tests::PLAIN;

    fn outcome(sent: u64, received: Option<u64>, seconds: f64) -> Outcome {
        Outcome { sent, received, seconds, cpu: Usage::default() }
    }

    #[test]
    fn both_directions_are_summed_over_the_slower_ones_time() {
        let mut tally = Tally::new(PLAIN);
        tally.add(&outcome(100, None, 1.0), &outcome(50, None, 2.0), &times());
        assert_eq!((tally.transfers, tally.lost, tally.seconds), (150, None, 2.0));
    }

    #[test]
    fn only_what_arrived_counts() {
        let mut tally = Tally::new(PLAIN);
        tally.add(&outcome(100, None, 1.0), &outcome(0, Some(93), 0.0), &times());
        assert_eq!((tally.transfers, tally.lost), (93, Some(7)));
    }
}
