//! When a series of runs has said enough: a Student's t interval around their mean.

use std::str::FromStr;

use distrs::StudentsT;

/// The interval wanted, in netperf's terms: `99,5` is 99% sure that the true mean is within ±2.5%.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Confidence {
    /// Percent.
    pub level: f64,
    /// From one end of the interval to the other, in percent of the mean.
    pub width: f64,
}

impl FromStr for Confidence {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (level, width) = text.split_once(',').unwrap_or((text, "5"));
        let percent = |part: &str| part.trim().trim_end_matches('%').parse::<f64>();
        match (percent(level), percent(width)) {
            (Ok(level @ 50.0..100.0), Ok(width)) if width > 0.0 && width.is_finite() => Ok(Self { level, width }),
            _ => Err("write a level from 50 to under 100 and a width above 0, in percent, like 99,5".into()),
        }
    }
}

/// One figure from each run.
#[derive(Debug, Default)]
pub struct Series(Vec<f64>);

impl Series {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn runs(&self) -> u64 {
        self.0.len() as u64
    }

    fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// Half the width of the interval at `level`, in percent of the mean. It takes two runs to have one.
    pub fn margin(&self, level: f64) -> Option<f64> {
        let (n, mean) = (self.0.len() as f64, self.mean());
        if n < 2.0 || mean <= 0.0 {
            return None;
        }
        let variance = self.0.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (n - 1.0);
        let t = StudentsT::ppf(0.5 + level / 200.0, n - 1.0);
        Some(100.0 * t * (variance / n).sqrt() / mean)
    }

    pub fn meets(&self, wanted: Confidence) -> bool {
        self.margin(wanted.level).is_some_and(|margin| 2.0 * margin <= wanted.width)
    }

    /// Whether to stop, given the least and the greatest number of runs.
    pub fn is_enough(&self, wanted: Confidence, (least, most): (u64, u64)) -> bool {
        self.runs() >= most || self.runs() >= least && self.meets(wanted)
    }
}

#[cfg(test)]
mod tests {
    use distrs::Normal;

    use super::*;
    use crate::pattern::mix;

    const USUAL: Confidence = Confidence { level: 99.0, width: 5.0 };
    const TRIALS: usize = 10_000;

    /// Draws from the distribution with the given quantile function, the same on every run of the test.
    fn draws(quantile: impl Fn(f64) -> f64) -> impl Iterator<Item = f64> {
        (1..).map(move |n| quantile(((mix(n) >> 12) as f64 + 0.5) / (1u64 << 52) as f64))
    }

    fn covers(series: &Series, level: f64, truth: f64) -> bool {
        (series.mean() - truth).abs() <= series.margin(level).unwrap() / 100.0 * series.mean()
    }

    /// The percentage of samples of `n` whose interval holds the true mean, 100.
    fn coverage(mut draws: impl Iterator<Item = f64>, n: usize, level: f64) -> f64 {
        let hits = (0..TRIALS).filter(|_| covers(&Series(draws.by_ref().take(n).collect()), level, 100.0));
        100.0 * hits.count() as f64 / TRIALS as f64
    }

    fn until_enough(draws: &mut impl Iterator<Item = f64>) -> Series {
        let mut series = Series::default();
        while !series.is_enough(USUAL, (5, 30)) {
            series.push(draws.next().unwrap());
        }
        series
    }

    #[test]
    fn margins_match_the_table_of_t() {
        // Values that alternate between 99 and 101 have a standard error of 1 / sqrt(n - 1).
        for (n, level, t) in
            [(2, 95.0, 12.706), (2, 99.0, 63.657), (4, 99.0, 5.841), (10, 95.0, 2.262), (30, 99.0, 2.756)]
        {
            let series = Series([99.0, 101.0].into_iter().cycle().take(n).collect());
            let found = series.margin(level).unwrap() * ((n - 1) as f64).sqrt();
            assert!((found - t).abs() < 1e-3, "{n} runs at {level}%: {found}");
        }
    }

    #[test]
    fn intervals_cover_a_normal_mean_as_often_as_their_level_says() {
        for (n, level, slack) in [(3, 99.0, 0.4), (5, 95.0, 0.8), (30, 90.0, 1.0)] {
            let found = coverage(draws(|p| Normal::ppf(p, 100.0, 5.0)), n, level);
            assert!((found - level).abs() < slack, "{n} runs at {level}%: {found}");
        }
    }

    #[test]
    fn intervals_nearly_hold_for_flat_and_skewed_noise() {
        let uniform = coverage(draws(|p| 90.0 + 20.0 * p), 30, 99.0);
        assert!((98.4..99.4).contains(&uniform), "{uniform}");
        let exponential = coverage(draws(|p| 90.0 - 10.0 * p.ln()), 30, 99.0);
        assert!((96.5..99.0).contains(&exponential), "{exponential}");
    }

    #[test]
    fn stopping_early_keeps_the_result_within_the_width() {
        let mut noise = draws(|p| Normal::ppf(p, 100.0, 3.0));
        let met: Vec<_> = (0..TRIALS).map(|_| until_enough(&mut noise)).filter(|series| series.meets(USUAL)).collect();
        let close = met.iter().filter(|series| (series.mean() - 100.0).abs() <= 2.5).count();
        assert!(met.len() > TRIALS * 99 / 100 && close > met.len() * 98 / 100, "{close} of {}", met.len());
    }

    #[test]
    fn quiet_runs_stop_at_the_least_and_noisy_ones_at_the_most() {
        let quiet = until_enough(&mut draws(|p| Normal::ppf(p, 100.0, 0.1)));
        assert_eq!((quiet.runs(), quiet.meets(USUAL)), (5, true));
        let noisy = until_enough(&mut draws(|p| Normal::ppf(p, 100.0, 25.0)));
        assert_eq!((noisy.runs(), noisy.meets(USUAL)), (30, false));
    }

    #[test]
    fn one_run_or_no_traffic_has_no_interval() {
        assert_eq!(Series(vec![5.0]).margin(99.0), None);
        assert_eq!(Series(vec![0.0; 4]).margin(99.0), None);
    }

    #[test]
    fn confidence_is_a_level_and_a_width() {
        assert_eq!("99,5".parse(), Ok(USUAL));
        assert_eq!("99%".parse(), Ok(USUAL));
        for text in ["100,5", "0.99,5", "99,0", "99,inf", "nan", "99,5,1", ""] {
            assert!(text.parse::<Confidence>().is_err(), "{text}");
        }
    }
}
