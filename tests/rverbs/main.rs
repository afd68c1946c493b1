//! The program rverbs, run as its users run it.

// Both ends of a measurement poll busily, and the doctor's tests take devices away.
// scripts/test: threads=1

#[path = "../support/mod.rs"]
mod support;

mod direct;
mod doctor;
mod faults;
mod measure;
mod mistakes;
mod network;
mod output;
mod peer;
mod released;
mod selftest;
mod server;
mod transfer;

use std::net::{IpAddr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use rdma_verbs::{Context, Features};
use serde_json::Value;

use crate::support::{Child, Finished, TestDevice};

const PATIENCE: Duration = Duration::from_secs(120);

fn rverbs(words: &str) -> Command {
    let mut command = support::binary("rverbs");
    command.args(words.split_whitespace());
    command
}

fn run(words: &str) -> Finished {
    support::run(&mut rverbs(words), PATIENCE)
}

fn has(device: &TestDevice, features: Features) -> bool {
    Context::open(&device.name).unwrap().capabilities().has(features)
}

fn has_direct_path(device: &TestDevice) -> bool {
    Context::open(&device.name).unwrap().cq(1).direct().build().unwrap().is_direct()
}

/// The devices that can be measured with `--tcp`.
fn by_hand_devices() -> Vec<TestDevice> {
    support::devices().into_iter().filter(|device| has(device, Features::CONNECT_BY_HAND)).collect()
}

/// Panics unless the program failed in good order, with all of `texts` in its message.
#[track_caller]
fn assert_fails(finished: &Finished, texts: &[&str]) {
    assert_eq!(finished.status.code(), Some(1), "{finished:?}");
    assert!(texts.iter().all(|text| finished.stderr.contains(text)), "{texts:?} in {finished:?}");
}

#[track_caller]
fn json(finished: &Finished) -> Value {
    serde_json::from_str(&finished.stdout).unwrap_or_else(|error| panic!("{error}: {finished:?}"))
}

#[track_caller]
fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

/// A running `rverbs serve`.
struct Server {
    process: Child,
    address: SocketAddr,
}

impl Server {
    fn start(ip: IpAddr, flags: &str) -> Self {
        Self::start_with(support::binary("rverbs"), ip, flags)
    }

    fn start_with(mut program: Command, ip: IpAddr, flags: &str) -> Self {
        let words = format!("serve {} {flags}", SocketAddr::new(ip, 0));
        let mut process = Child::spawn(program.args(words.split_whitespace()));
        process.wait_until("its address", PATIENCE, |server| server.stdout().ends_with('\n'));
        let address = process.stdout().trim().strip_prefix("listening on ").unwrap().parse().unwrap();
        Self { process, address }
    }

    fn client(&self, words: &str) -> Command {
        let (test, flags) = words.split_once(' ').unwrap();
        rverbs(&format!("{test} {} {flags}", self.address))
    }

    #[track_caller]
    fn run(&self, words: &str) -> Finished {
        support::run(&mut self.client(words), PATIENCE)
    }

    /// The results of a client that must succeed.
    #[track_caller]
    fn results(&self, words: &str) -> Vec<Value> {
        let document = json(&self.run(&format!("{words} --warmup 0 --json")).success());
        document["results"].as_array().unwrap().clone()
    }

    /// Starts a client, and returns once its first run has begun.
    #[track_caller]
    fn start_client(&mut self, words: &str) -> Child {
        let runs = || self.process.stderr().matches(": running ").count();
        let (before, mut client) = (runs(), Child::spawn(&mut self.client(&format!("{words} --warmup 0"))));
        client.wait_until("its first run", PATIENCE, |_| runs() > before);
        client
    }

    /// Waits until the log has `count` lines with `text`.
    #[track_caller]
    fn expect_log(&mut self, text: &str, count: usize) {
        self.process.wait_until(text, PATIENCE, |server| server.stderr().matches(text).count() >= count);
    }

    #[track_caller]
    fn assert_still_serves(&self) {
        assert_eq!(self.results("lat --sleep --verify --iters 5")[0]["transfers"], 5);
    }
}

/// Runs a script, in which `$RVERBS` is the program.
fn shell(script: &str) -> Finished {
    support::run(Command::new("sh").args(["-ec", script]).env("RVERBS", rverbs("").get_program()), PATIENCE)
}
