//! A distribution of latency, drawn in text.

use std::fmt::Write;

use crate::tally::Times;
use crate::units;

const BINS: usize = 20;
const WIDTH: u64 = 48;

/// Bins grow by a constant factor up to the 99.9th percentile. The rest share one, so that an outlier flattens nothing.
pub fn draw(times: &Times) -> String {
    let (low, high) = (times.min().max(1) as f64, times.value_at_quantile(0.999).max(1) as f64);
    // Bins under 1% wide would have the same label.
    let bins = (((high / low).ln() / 0.01) as usize).clamp(1, BINS);
    let mut edges: Vec<_> =
        (1..=bins).map(|bin| (low * (high / low).powf(bin as f64 / bins as f64)).round() as u64).collect();
    edges.push(times.max());
    edges.dedup();

    let mut counts = vec![0; edges.len()];
    for step in times.iter_recorded() {
        counts[edges.partition_point(|&edge| edge < step.value_iterated_to())] += step.count_at_value();
    }
    let tallest = counts.iter().copied().fold(1, u64::max);
    let mut text = format!("{:>9}  {:>9}  {:>7}\n", "up to", "count", "so far");
    let mut so_far = 0;
    for (edge, count) in edges.into_iter().zip(counts) {
        so_far += count;
        let eighths = (count * WIDTH * 8).div_ceil(tallest) as usize;
        let bar = "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8];
        let percent = 100.0 * so_far as f64 / times.len().max(1) as f64;
        let line = format!("{:>9}  {count:>9}  {percent:>6.2}%  {bar}", units::nanoseconds(edge as f64));
        let _ = writeln!(text, "{}", line.trim_end());
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts(samples: impl IntoIterator<Item = (u64, u64)>) -> Vec<u64> {
        let mut times = crate::tally::times();
        samples.into_iter().for_each(|(time, count)| times.saturating_record_n(time, count));
        draw(&times).lines().skip(1).map(|line| line.split_whitespace().nth(2).unwrap().parse().unwrap()).collect()
    }

    #[test]
    fn two_modes_and_an_outlier_stay_apart() {
        let counts = counts([(1_000, 6000), (50_000, 3999), (9_000_000_000, 1)]);
        assert_eq!((counts[0], counts[BINS - 1], counts[BINS]), (6000, 3999, 1));
        assert_eq!(counts.iter().sum::<u64>(), 10_000);
    }

    #[test]
    fn no_spread_is_one_bin() {
        assert_eq!(counts([(1500, 9)]), [9]);
        assert_eq!(counts([(70_000, 1)]), [1]);
    }
}
