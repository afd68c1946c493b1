//! `rverbs`: measure and diagnose an RDMA link. docs/rverbs.md is its manual.

#![forbid(unsafe_code)]

mod args;
mod client;
mod connect;
mod control;
mod cpu;
mod doctor;
mod engine;
mod info;
mod local_port;
mod measure;
mod netdev;
mod output;
mod pattern;
mod report;
mod selftest;
mod server;
mod spec;
mod stats;
mod tally;
mod transfer;
mod units;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;

use crate::args::Command;

fn main() -> ExitCode {
    let command = Command::from_words(std::env::args_os().collect()).unwrap_or_else(|error| error.exit());
    run(command).unwrap_or_else(|error| {
        if output::reader_left(&error) {
            return output::READER_LEFT.into();
        }
        output::note(format_args!("rverbs: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Lat(args) => return measure::run(&args, None),
        Command::Bw { measure, flow } => return measure::run(&measure, Some(flow)),
        Command::Serve { address, settings } => server::run(&address, settings)?,
        Command::Transfer(args) => transfer::run(&args)?,
        Command::Info { json } => info::run(json)?,
        Command::Doctor { device } => doctor::run(device.as_deref())?,
        Command::Selftest(args) => selftest::run(&args)?,
        Command::Completions { shell } => {
            // The generator panics if its output fails, so it does not get the real one.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "rverbs", &mut script);
            std::io::stdout().write_all(&script)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}
