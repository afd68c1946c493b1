//! Sizes, counts and times, as people type them.

use std::time::Duration;

/// The most sizes that one sweep may hold.
const MAX_SIZES: usize = 1024;

/// Splits `1.5 KiB` into its number and its unit in lower case.
fn split(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let number: f64 = number.trim().replace('_', "").parse().ok()?;
    (number.is_finite() && number >= 0.0).then(|| (number, unit.to_lowercase()))
}

fn whole(value: f64, text: &str, of: &str) -> Result<u64, String> {
    if value >= (1u64 << 53) as f64 {
        Err(format!("{text:?} is too large"))
    } else if (value - value.round()).abs() > 1e-6 {
        Err(format!("{text:?} is not a whole number of {of}"))
    } else if value < 0.5 {
        Err(format!("{text:?} must be at least 1"))
    } else {
        Ok(value.round() as u64)
    }
}

/// Parses bytes with the units of `dd`: `k` and `KiB` are 1024, and `kB` is 1000.
pub fn size(text: &str) -> Result<u64, String> {
    let wrong = || format!("{text:?} is not a size: write it like 64, 4k, 4KiB or 1M");
    let (number, unit) = split(text).ok_or_else(wrong)?;
    let scale: u64 = match unit.as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        _ => return Err(wrong()),
    };
    whole(number * scale as f64, text, "bytes")
}

/// The message sizes of a sweep, in the order given.
#[derive(Clone, Debug, PartialEq)]
pub struct Sizes(pub Vec<u64>);

/// Parses a list of sizes and ranges. A range doubles, and includes both its ends.
pub fn sizes(text: &str) -> Result<Sizes, String> {
    let mut all = Vec::new();
    for item in text.split(',') {
        let (first, last) = range(item, size)?;
        all.extend(std::iter::successors(Some(first), |n| Some(n * 2)).take_while(|&n| n < last));
        all.push(last);
        if all.len() > MAX_SIZES {
            return Err(format!("a sweep holds at most {MAX_SIZES} sizes"));
        }
    }
    Ok(Sizes(all))
}

/// Parses `A..B`, or `A` for `A..A`.
pub fn range(text: &str, end: fn(&str) -> Result<u64, String>) -> Result<(u64, u64), String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let (first, last) = (end(first)?, end(last.trim_start_matches('='))?);
    if first > last {
        return Err(format!("the range {text:?} runs backwards: put the smaller end first"));
    }
    Ok((first, last))
}

/// Parses a count, where `k` is a thousand and `M` a million.
pub fn count(text: &str) -> Result<u64, String> {
    let wrong = || format!("{text:?} is not a count: write it like 5000, 10k or 1M");
    let (number, unit) = split(text).ok_or_else(wrong)?;
    let scale = match unit.as_str() {
        "" => 1.0,
        "k" => 1e3,
        "m" => 1e6,
        "g" => 1e9,
        _ => return Err(wrong()),
    };
    whole(number * scale, text, "times")
}

/// Parses a time of at most a year. A bare number is seconds.
pub fn time(text: &str) -> Result<Duration, String> {
    let wrong = || format!("{text:?} is not a time: write it like 10, 1.5s, 200ms or 2min");
    let (number, unit) = split(text).ok_or_else(wrong)?;
    let scale = match unit.as_str() {
        "us" | "µs" => 1e-6,
        "ms" => 1e-3,
        "" | "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(wrong()),
    };
    if number * scale > 365.0 * 86400.0 {
        return Err(format!("{text:?} is more than a year"));
    }
    Ok(Duration::from_secs_f64(number * scale))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_the_units_people_type() {
        for (text, bytes) in [
            ("64", 64),
            ("64B", 64),
            ("4k", 4096),
            ("4K", 4096),
            ("4KiB", 4096),
            ("4 KiB", 4096),
            ("4kB", 4000),
            ("1.5k", 1536),
            ("1M", 1 << 20),
            ("2GiB", 2 << 30),
            ("65_536", 65536),
        ] {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
    }

    #[test]
    fn bad_sizes_say_why() {
        for (text, why) in [
            ("", "not a size"),
            ("k", "not a size"),
            ("-4", "not a size"),
            ("4x", "not a size"),
            ("inf", "not a size"),
            ("0", "at least 1"),
            ("1.5", "whole number of bytes"),
            ("99999999999G", "too large"),
        ] {
            assert!(size(text).unwrap_err().contains(why), "{text}: {:?}", size(text));
        }
    }

    #[test]
    fn ranges_double_and_include_both_ends() {
        assert_eq!(sizes("2..16").unwrap().0, [2, 4, 8, 16]);
        assert_eq!(sizes("3..=20").unwrap().0, [3, 6, 12, 20]);
        assert_eq!(sizes("1M,1..2, 1k").unwrap().0, [1 << 20, 1, 2, 1024]);
        assert_eq!(sizes("2..64k").unwrap().0.len(), 16);
        assert!(sizes("8..2").unwrap_err().contains("backwards"));
        assert!(sizes("8..").unwrap_err().contains("not a size"));
        assert!(sizes(&["1..1G"; 40].join(",")).unwrap_err().contains("at most 1024"));
    }

    #[test]
    fn counts_are_decimal() {
        assert_eq!(count("10k"), Ok(10_000));
        assert_eq!(count("1.1M"), Ok(1_100_000));
        assert!(count("0").is_err() && count("1KiB").is_err());
    }

    #[test]
    fn times_default_to_seconds() {
        assert_eq!(time("10"), Ok(Duration::from_secs(10)));
        assert_eq!(time("250ms"), Ok(Duration::from_millis(250)));
        assert_eq!(time("1.5min"), Ok(Duration::from_secs(90)));
        assert!(time("soon").is_err() && time("-1").is_err() && time("99999999999999999999h").is_err());
    }
}
