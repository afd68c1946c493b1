//! `rverbs selftest`: checks the provider's path and the direct path on this machine's own devices.
//!
//! Each port talks to itself. A check is a function of `traffic.rs` or `failures.rs`, and most are lists of messages
//! that `pair.rs` posts and verifies.

mod failures;
mod loopback;
mod machine;
mod message;
mod pair;
mod posting;
mod rate;
mod report;
mod traffic;
mod verdict;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rdma_verbs::device::Device;

use self::loopback::{Loopback, Route, Trial};
use self::machine::{Hardware, Machine};
use self::report::{Checked, PortReport, Report, Skipped};
use self::verdict::Verdict;
use crate::args::SelftestArgs;
use crate::local_port::named_ports;

struct Check {
    name: &'static str,
    /// Its share of the time.
    weight: u32,
    run: fn(&Trial) -> Result<Verdict>,
}

const fn check(name: &'static str, weight: u32, run: fn(&Trial) -> Result<Verdict>) -> Check {
    Check { name, weight, run }
}

/// `counters` ends as soon as it has counted far enough, and leaves the rest of its share to those after it.
const CHECKS: [Check; 19] = [
    check("send", 1, traffic::send),
    check("write", 1, traffic::write),
    check("read", 1, traffic::read),
    check("atomics", 1, traffic::atomics),
    check("immediates", 1, traffic::immediates),
    check("inline", 1, traffic::inline),
    check("segments", 1, traffic::segments),
    check("large", 1, traffic::large),
    check("fence", 1, traffic::fence),
    check("timestamps", 1, traffic::timestamps),
    check("counters", 30, traffic::counters),
    check("rings", 3, traffic::rings),
    check("batches", 3, traffic::batches),
    check("uc", 2, traffic::unreliable),
    check("sleeping", 2, traffic::sleeping),
    check("errors", 1, failures::errors),
    check("flushes", 1, failures::flushes),
    check("reset", 1, failures::reset),
    check("threads", 8, traffic::threads),
];
const RATE: &str = "rate";
const RATE_WEIGHT: u32 = 6;

impl SelftestArgs {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|wanted| wanted == name)
    }

    fn checks(&self) -> impl Iterator<Item = &'static Check> {
        CHECKS.iter().filter(|check| self.wants(check.name))
    }

    /// The weight of all that runs on one route.
    fn weight(&self) -> u32 {
        self.checks().map(|check| check.weight).sum::<u32>() + if self.wants(RATE) { RATE_WEIGHT } else { 0 }
    }
}

/// Shares out the time that is left, so that a check which overruns shortens the later ones.
struct Schedule {
    end: Instant,
    weight: u32,
    timeout: Duration,
}

impl Schedule {
    fn trial(&mut self, loopback: &Arc<Loopback>, route: Route, weight: u32) -> Trial {
        let now = Instant::now();
        let until = now + self.end.saturating_duration_since(now) * weight / self.weight;
        self.weight -= weight;
        Trial { loopback: Arc::clone(loopback), route, until, timeout: self.timeout, progress: Arc::default() }
    }
}

pub fn run(args: &SelftestArgs) -> Result<()> {
    let end = Instant::now() + args.time;
    let (ports, skipped) = find_ports(args.device.as_deref())?;
    let routes: usize = ports.iter().map(|(_, loopback)| loopback.routes().len()).sum();
    let mut schedule = Schedule { end, weight: routes as u32 * args.weight(), timeout: args.timeout };
    let mut report = Report::begin(Machine::describe(), skipped, args.json)?;
    for (hardware, loopback) in ports {
        check_port(args, hardware, &Arc::new(loopback), &mut schedule, &mut report)?;
    }
    let failed = report.finish()?;
    ensure!(routes > 0, "no port can be checked: run `rverbs doctor`");
    ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

type Ports = Vec<(Hardware, Loopback)>;

fn find_ports(named: Option<&str>) -> Result<(Ports, Vec<Skipped>)> {
    let (mut found, mut usable, mut skipped) = (Vec::new(), Vec::new(), Vec::new());
    let mut skip = |device, error: anyhow::Error| skipped.push(Skipped { device, reason: format!("{error:#}") });
    if let Some(name) = named {
        found = named_ports(name)?;
    } else {
        for device in Device::list()? {
            named_ports(device.name())
                .map_or_else(|error| skip(device.name().into(), error), |ports| found.extend(ports));
        }
    }
    found.sort_by(|a, b| a.0.name().cmp(b.0.name()));
    for (context, port) in found {
        match Loopback::open(&context, &port) {
            Ok(loopback) => usable.push((Hardware::describe(&context, &port), loopback)),
            Err(error) => skip(format!("{}:{}", context.name(), port.number), error),
        }
    }
    Ok((usable, skipped))
}

fn check_port(
    args: &SelftestArgs,
    hardware: Hardware,
    loopback: &Arc<Loopback>,
    schedule: &mut Schedule,
    report: &mut Report,
) -> Result<()> {
    let routes = loopback.routes();
    let mut port = PortReport { hardware, has_direct_path: loopback.has_direct, checks: Vec::new(), rates: Vec::new() };
    report.begin_port(&port, routes)?;
    // A route is given up once its failures have cost a whole timeout, so that a dead link does not take minutes.
    let mut wasted = vec![Duration::ZERO; routes.len()];
    for check in args.checks() {
        report.begin_row(check.name)?;
        for (&route, wasted) in routes.iter().zip(&mut wasted) {
            let (trial, began) = (schedule.trial(loopback, route, check.weight), Instant::now());
            let outcome = if *wasted < args.timeout { trial.watch(check.run) } else { Ok(Verdict::NotRun) };
            if outcome.is_err() {
                *wasted += began.elapsed();
            }
            let checked = conclude(check.name, route.name(), &trial, outcome);
            report.show(&checked)?;
            port.checks.push(checked);
        }
        report.end_row()?;
    }
    if args.wants(RATE) {
        let trial = schedule.trial(loopback, Route::PROVIDER, RATE_WEIGHT * routes.len() as u32);
        let alive = routes.iter().zip(wasted).take(2).filter(|(_, wasted)| *wasted < args.timeout);
        let alive: Vec<_> = alive.map(|(&route, _)| route).collect();
        let path = if let [route] = alive[..] { route.name() } else { "both paths" };
        if !alive.is_empty() {
            match trial.watch(move |trial| rate::measure(trial, &alive)) {
                Ok(rates) => port.rates = rates,
                Err(error) => port.checks.push(conclude(RATE, path, &trial, Err(error))),
            }
        }
    }
    report.end_port(port)
}

fn conclude(check: &'static str, path: &'static str, trial: &Trial, outcome: Result<Verdict>) -> Checked {
    let (result, error) = outcome.map_or_else(|error| (Verdict::Failed, Some(format!("{error:#}"))), |it| (it, None));
    Checked { check, path, result, requests: trial.progress.requests.load(Relaxed), error }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_line_knows_every_check() {
        assert!(CHECKS.iter().map(|check| check.name).chain([RATE]).eq(crate::args::selftest::CHECK_NAMES));
    }
}
