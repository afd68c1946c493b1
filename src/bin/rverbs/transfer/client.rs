//! The side that pulls, and its report.

use std::collections::VecDeque;
use std::io::Write;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rdma_verbs::pool::{Kind, Page, Pool};
use rdma_verbs::transfer::{Engine, PathStats, Peer};
use rdma_verbs::{Access, Features};
use serde_json::json;

use super::job::Job;
use crate::args::TransferArgs;
use crate::{pattern, units};

pub fn run(engine: &Engine, addresses: &[SocketAddr], args: &TransferArgs) -> Result<()> {
    let TransferArgs { pages, page_size, depth, verify, .. } = *args;
    let job = Job { version: Job::VERSION, pages, page_size, depth, verify };
    job.check(args.max_memory)?;
    let builder = engine.pool(page_size.try_into()?);
    if engine.domains().all(|pd| pd.context().capabilities().has(Features::READ_INTO_BUF)) {
        let pool = builder.alloc(job.pool_pages())?;
        return measure(engine, addresses, (job, args), &pool, |page, serial| pattern::check(page, serial));
    }
    // iWARP READs in place only into memory that peers may write.
    let (pool, mut copy) = (builder.access(Access::REMOTE_WRITE).alloc_shared(job.pool_pages())?, Vec::new());
    measure(engine, addresses, (job, args), &pool, |page, serial| {
        copy.resize(pool.page_size(), 0);
        page.read_at(0, &mut copy)?;
        pattern::check(&copy, serial)
    })
}

fn measure<K: Kind>(
    engine: &Engine,
    addresses: &[SocketAddr],
    (job, args): (Job, &TransferArgs),
    pool: &Pool<K>,
    mut check: impl FnMut(&Page<K>, u64) -> Result<()>,
) -> Result<()> {
    let (mut lists, mut transfers) = (job.lists(pool)?, VecDeque::new());
    let peer =
        engine.connect(addresses, &serde_json::to_vec(&job)?, args.timeout).map_err(|error| match error.kind() {
            rdma_verbs::ErrorKind::ConnectionRefused => error.context("no `rverbs transfer --listen` is running there"),
            _ => error,
        })?;
    let (mut start, mut done) = (None::<Instant>, 0);
    loop {
        while let Some(pages) = lists.pop().filter(|_| start.is_none_or(|start| start.elapsed() < args.duration)) {
            let offer = peer.next_offer(args.timeout)?;
            start.get_or_insert_with(Instant::now);
            transfers.push_back(offer.pull(pages).map_err(|refused| refused.error)?);
        }
        let Some(oldest) = transfers.pop_front() else { break };
        let pages = oldest.wait(args.timeout).map_err(|refused| refused.error)?;
        for (at, page) in pages.iter().enumerate().filter(|_| job.verify) {
            check(page, job.serial(done, at)).with_context(|| format!("page {at} of transfer {done}"))?;
        }
        lists.push(pages);
        done += 1;
    }
    report(&peer, job, (done, start.map(|start| start.elapsed()).unwrap_or_default()), args.json)
}

fn report(peer: &Peer, job: Job, (transfers, time): (u64, Duration), as_json: bool) -> Result<()> {
    let (paths, bytes, seconds) = (peer.paths(), transfers * job.pages * job.page_size, time.as_secs_f64());
    let (rate, mut out) = (|bytes: u64| bytes as f64 / seconds, std::io::stdout().lock());
    if as_json {
        let path = |path: &PathStats| {
            json!({
                "local": path.local, "remote": path.remote, "up": path.is_up,
                "bytes": path.bytes, "bytes_per_second": rate(path.bytes), "slices": path.slices,
                "retries": path.retries, "failovers": path.failovers,
                "latency_ns": path.latency.as_nanos() as u64, "max_latency_ns": path.max_latency.as_nanos() as u64,
                "last_failure": path.last_failure.as_ref().map(ToString::to_string),
            })
        };
        let document = json!({
            "version": 1, "pages": job.pages, "page_size": job.page_size, "depth": job.depth, "verified": job.verify,
            "transfers": transfers, "bytes": bytes, "seconds": seconds, "bytes_per_second": rate(bytes),
            "paths": Vec::from_iter(paths.iter().map(path)),
        });
        return Ok(writeln!(out, "{document:#}")?);
    }
    let (size, checked) = (units::size(job.page_size), if job.verify { ", and every byte was right" } else { "" });
    writeln!(out, "{transfers} transfers of {} pages of {size} took {seconds:.2} s{checked}", job.pages)?;
    writeln!(out, "{}, {}\n", units::byte_rate(rate(bytes)), units::bit_rate(rate(bytes)))?;
    let name = |path: &PathStats| format!("{} to {}", path.local, path.remote);
    let width = paths.iter().map(|path| name(path).len()).max().unwrap_or(0);
    let mut row = |[path, state, rate, latency, most, retries, failovers]: [&str; 7]| {
        writeln!(out, "{path:width$}  {state:5}  {rate:>12}  {latency:>10}  {most:>11}  {retries:>7}  {failovers:>9}")
    };
    row(["path", "state", "throughput", "latency", "max latency", "retries", "failovers"])?;
    for path in &paths {
        let [latency, most] = [path.latency, path.max_latency].map(|time| units::nanoseconds(time.as_nanos() as f64));
        let [retries, failovers] = [path.retries, path.failovers].map(|count| count.to_string());
        let state = if path.is_up { "up" } else { "down" };
        row([&name(path), state, &units::byte_rate(rate(path.bytes)), &latency, &most, &retries, &failovers])?;
    }
    for path in &paths {
        path.last_failure.iter().try_for_each(|cause| writeln!(out, "{} last failed: {cause}", name(path)))?;
    }
    Ok(())
}
