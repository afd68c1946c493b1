//! The flags of `rverbs selftest`.

use std::time::Duration;

use clap::Args;

use super::quantity;

pub const CHECK_NAMES: [&str; 20] = [
    "send",
    "write",
    "read",
    "atomics",
    "immediates",
    "inline",
    "segments",
    "large",
    "fence",
    "timestamps",
    "counters",
    "rings",
    "batches",
    "uc",
    "sleeping",
    "errors",
    "flushes",
    "reset",
    "threads",
    "rate",
];

#[derive(Debug, Args)]
pub struct SelftestArgs {
    /// The device to check, as NAME or NAME:PORT [default: every port that is active]
    pub device: Option<String>,
    /// Spread the checks over this long. Each still makes one pass, however short this is
    #[arg(short, long, value_name = "TIME", default_value = "40s", value_parser = at_most_a_day)]
    pub time: Duration,
    /// Fail a check that waits this long for the device
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = timeout)]
    pub timeout: Duration,
    /// Run only these checks
    #[arg(long, value_name = "CHECK", value_delimiter = ',', value_parser = CHECK_NAMES)]
    pub only: Vec<String>,
    /// Print one JSON document and nothing else
    #[arg(long)]
    pub json: bool,
}

fn at_most_a_day(text: &str) -> Result<Duration, String> {
    let time = quantity::time(text)?;
    if time.as_secs() > 24 * 3600 { Err("it must be at most 24h".into()) } else { Ok(time) }
}

fn timeout(text: &str) -> Result<Duration, String> {
    let time = at_most_a_day(text)?;
    if time.as_millis() < 100 { Err("it must be at least 100ms".into()) } else { Ok(time) }
}
