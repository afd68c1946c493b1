//! The message rate of each path, from runs that take turns.

use std::time::{Duration, Instant};

use anyhow::Result;
use rdma_verbs::request::Request;
use serde::Serialize;

use super::loopback::{Patience, Route, Trial};
use super::message::{FAR, compare};
use super::pair::{Pair, Shape};
use crate::pattern;

pub const SIZE: usize = 64;
pub const DEPTH: u32 = 128;
/// Messages to a completion, and to a batch.
pub const BURST: u32 = 16;
pub const RUNS: u32 = 5;

/// Messages a second.
#[derive(Serialize)]
pub struct Rate {
    pub path: &'static str,
    /// Messages to a doorbell.
    pub batch: u32,
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

pub fn measure(trial: &Trial, routes: &[Route]) -> Result<Vec<Rate>> {
    let trials: Vec<_> = routes.iter().map(|&route| Trial { route, ..trial.clone() }).collect();
    let shape = Shape { depth: DEPTH, slots: 1, len: SIZE, ..Shape::USUAL };
    let mut series = Vec::new();
    for batch in [1, BURST] {
        for trial in &trials {
            series.push((Pair::new(trial, shape)?, batch, Vec::new()));
        }
    }
    let count = series.len();
    let length = trial.until.saturating_duration_since(Instant::now()) / ((1 + RUNS) * count as u32);
    // The first turn warms up. Each starts one place later, so that no path always follows the same one.
    for turn in 0..=RUNS as usize {
        for place in 0..count {
            let (pair, batch, rates) = &mut series[(turn + place) % count];
            let rate = run(pair, *batch, length.min(Duration::from_secs(1)))?;
            rates.extend((turn > 0).then_some(rate));
        }
    }
    let summarise = |(pair, batch, mut rates): (Pair, u32, Vec<f64>)| {
        rates.sort_by(f64::total_cmp);
        let [min, median, max] = [0, rates.len() / 2, rates.len() - 1].map(|at| rates[at]);
        Rate { path: pair.trial.route.name(), batch, median, min, max }
    };
    Ok(series.into_iter().map(summarise).collect())
}

/// Keeps the send queue full of WRITEs for about `length`, and stops the clock when the last has arrived.
fn run(pair: &mut Pair, batch: u32, length: Duration) -> Result<f64> {
    let (trial, spare, [near, far]) = (pair.trial, pair.shape.slot(pair.shape.slots), &mut pair.ends);
    let (mut sent, mut found) = ([0; SIZE], [0; SIZE]);
    pattern::fill(&mut sent, pair.serial);
    near.region.write_at(spare, &sent)?;
    let (from, to) = (near.region.span(spare..spare + SIZE)?, far.region.remote().slice(spare..)?);
    let request = |number: u32| Request::write(from, to).signalled(number == BURST);
    let (began, mut patience) = (Instant::now(), Patience::new(trial.timeout));
    let (mut posted, mut in_flight, mut goes_on) = (0_u64, 0, true);
    while goes_on || in_flight > 0 {
        if goes_on && in_flight + BURST <= DEPTH {
            if batch == 1 {
                (1..=BURST).try_for_each(|number| near.qp.post(request(number)))?;
            } else {
                near.qp.batch(|batch| (1..=BURST).try_for_each(|number| batch.push(request(number))))?;
            }
            (posted, in_flight) = (posted + u64::from(BURST), in_flight + BURST);
            goes_on = !posted.is_multiple_of(DEPTH.into()) || began.elapsed() < length;
        }
        let before = in_flight;
        for done in near.cq.poll()? {
            done.status()?;
            in_flight -= done.requests();
        }
        patience.note(in_flight == before)?;
    }
    pair.round(&[])?;
    let seconds = began.elapsed().as_secs_f64();
    pair.ends[FAR].region.read_at(spare, &mut found)?;
    compare("the last WRITE", &found, &sent)?;
    Ok(posted as f64 / seconds)
}
