//! The results, as a block of text or as JSON. The text grows check by check, so that even a crash names its check.

use std::io::{Write, stdout};

use anyhow::Result;
use serde::Serialize;

use super::loopback::Route;
use super::machine::{Hardware, Machine};
use super::rate::{self, Rate};
use super::verdict::Verdict;
use crate::report::wrap;
use crate::units::message_rate;

/// Rises when a field changes its meaning or goes.
const SCHEMA: u32 = 1;
const NAME_WIDTH: usize = 14;
const CELL_WIDTH: usize = 20;

#[derive(Serialize)]
pub struct Checked {
    pub check: &'static str,
    pub path: &'static str,
    pub result: Verdict,
    /// Work requests whose results were verified.
    pub requests: u64,
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct PortReport {
    #[serde(flatten)]
    pub hardware: Hardware,
    pub has_direct_path: bool,
    pub checks: Vec<Checked>,
    pub rates: Vec<Rate>,
}

impl PortReport {
    fn failures(&self) -> impl Iterator<Item = &Checked> {
        self.checks.iter().filter(|checked| checked.result == Verdict::Failed)
    }
}

/// A device or a port that cannot be checked.
#[derive(Serialize)]
pub struct Skipped {
    pub device: String,
    pub reason: String,
}

#[derive(Serialize)]
pub struct Report {
    schema: u32,
    passed: bool,
    #[serde(flatten)]
    machine: Machine,
    skipped: Vec<Skipped>,
    ports: Vec<PortReport>,
    #[serde(skip)]
    json: bool,
    /// The spaces that the table's latest cell owes to the next.
    #[serde(skip)]
    padding: usize,
}

impl Report {
    pub fn begin(machine: Machine, skipped: Vec<Skipped>, json: bool) -> Result<Self> {
        let report = Self { schema: SCHEMA, passed: false, machine, skipped, ports: Vec::new(), json, padding: 0 };
        let Machine { version, build, rdma_core, kernel, architecture, processor, cpus, environment, model } =
            &report.machine;
        let rdma_core = rdma_core.as_deref().unwrap_or("of unknown version");
        report.say(&format!("rverbs selftest {version} ({build} build), rdma-core {rdma_core}, Linux {kernel}"))?;
        report.say(&format!("Processor: {processor} ({architecture}, {cpus} CPUs)"))?;
        let variables: Vec<_> = environment.iter().map(|(name, value)| format!("{name}={value}")).collect();
        report.say(&format!(
            "MLX5_* variables: {}",
            if variables.is_empty() { "none".into() } else { variables.join(" ") }
        ))?;
        if *model {
            report.say("These devices are a model. Their rates say nothing about a card.")?;
        }
        report.skipped.iter().try_for_each(|it| report.say(&format!("{} is skipped: {}", it.device, it.reason)))?;
        Ok(report)
    }

    fn write(&self, text: &str) -> Result<()> {
        if !self.json {
            stdout().write_all(text.as_bytes())?;
            stdout().flush()?;
        }
        Ok(())
    }

    fn say(&self, sentence: &str) -> Result<()> {
        self.write(&format!("{}\n", wrap(sentence)))
    }

    fn cell(&mut self, text: &str, width: usize) -> Result<()> {
        let padding = std::mem::replace(&mut self.padding, width.saturating_sub(text.len()).max(1));
        self.write(&format!("{:padding$}{text}", ""))
    }

    pub fn begin_row(&mut self, name: &str) -> Result<()> {
        self.padding = 2;
        self.cell(name, NAME_WIDTH)
    }

    pub fn end_row(&self) -> Result<()> {
        self.write("\n")
    }

    pub fn begin_port(&mut self, port: &PortReport, routes: &[Route]) -> Result<()> {
        let Hardware {
            device,
            port: number,
            vendor_id,
            part_id,
            board,
            firmware,
            link_layer,
            mtu,
            megabits_per_second,
        } = &port.hardware;
        let speed = megabits_per_second.map(|rate| format!(", {} Gb/s", f64::from(rate) / 1e3)).unwrap_or_default();
        let board = if board.is_empty() { String::new() } else { format!(", board {board}") };
        self.say("")?;
        self.say(&format!("{device} port {number}: {link_layer}{speed}, MTU {mtu}"))?;
        self.say(&format!("Vendor {vendor_id:#x}, part {part_id}{board}, firmware {firmware}"))?;
        if !port.has_direct_path {
            self.say("This device has no direct path, so only the provider's is checked.")?;
        }
        self.begin_row("check")?;
        routes.iter().try_for_each(|route| self.cell(route.name(), CELL_WIDTH))?;
        self.end_row()
    }

    pub fn show(&mut self, checked: &Checked) -> Result<()> {
        let text = match checked.result {
            Verdict::Ok => format!("ok ({})", checked.requests),
            Verdict::Failed => "FAILED".into(),
            Verdict::Unsupported => "unsupported".into(),
            Verdict::Unfinished => format!("unfinished ({})", checked.requests),
            Verdict::NotRun => "not run".into(),
        };
        self.cell(&text, CELL_WIDTH)
    }

    pub fn end_port(&mut self, port: PortReport) -> Result<()> {
        if !port.rates.is_empty() {
            let (size, depth, runs) = (rate::SIZE, rate::DEPTH, rate::RUNS);
            self.say(&format!(
                "WRITEs of {size} bytes at depth {depth}; median and range of {runs} interleaved runs:"
            ))?;
        }
        for row in port.rates.chunk_by(|a, b| a.batch == b.batch) {
            self.begin_row(&if row[0].batch == 1 {
                "one by one".into()
            } else {
                format!("batches of {}", row[0].batch)
            })?;
            for rate in row {
                let [median, min, max] = [rate.median, rate.min, rate.max].map(message_rate);
                self.cell(&format!("{} {median} ({min} to {max})", rate.path), 2 * CELL_WIDTH + 2)?;
            }
            self.end_row()?;
        }
        for Checked { check, path, error, .. } in port.failures() {
            self.say(&format!("FAILED {check}, {path}: {}", error.as_deref().unwrap_or_default()))?;
        }
        self.ports.push(port);
        Ok(())
    }

    /// Returns the checks that failed, each as "mlx5_0:1 send".
    pub fn finish(mut self) -> Result<Vec<String>> {
        let mut failed = Vec::new();
        for port in &self.ports {
            let Hardware { device, port: number, .. } = &port.hardware;
            failed.extend(port.failures().map(|checked| format!("{device}:{number} {}", checked.check)));
        }
        failed.dedup();
        self.passed = failed.is_empty() && !self.ports.is_empty();
        if self.json {
            writeln!(stdout(), "{}", serde_json::to_string_pretty(&self)?)?;
        }
        self.say("")?;
        if self.ports.iter().flat_map(|port| &port.checks).any(|checked| checked.result == Verdict::Unfinished) {
            self.say("An unfinished check found no fault before its time ran out. Give it more with --time.")?;
        }
        self.say(if self.passed {
            "PASSED. In parentheses are the work requests that were verified."
        } else {
            "FAILED"
        })?;
        Ok(failed)
    }
}
