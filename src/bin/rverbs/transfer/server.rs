//! The side that offers pages.

use std::collections::VecDeque;
use std::io::Write;
use std::net::SocketAddr;

use anyhow::{Context, Result};
use rdma_verbs::transfer::{Applicant, Engine, Listener, Pages};
use rdma_verbs::{Access, ErrorKind};

use super::job::Job;
use crate::args::TransferArgs;
use crate::{output, pattern, units};

pub fn run(engine: &Engine, listener: &Listener, address: SocketAddr, args: &TransferArgs) -> Result<()> {
    writeln!(std::io::stdout(), "listening on {address}")?;
    loop {
        let applicant = listener.accept(None)?;
        let client = applicant.address();
        match serve(engine, applicant, args) {
            Ok(transfers) => output::note(format_args!("{client}: left after {transfers} transfers")),
            Err(error) => output::note(format_args!("{client}: dropped: {}", units::printable(&format!("{error:#}")))),
        }
    }
}

fn prepare(engine: &Engine, credentials: &[u8], max_memory: u64) -> Result<(Job, Vec<Pages>)> {
    let job: Job = serde_json::from_slice(credentials).context("this is the server of `rverbs transfer`")?;
    job.check(max_memory)?;
    let pool = engine.pool(job.page_size.try_into()?).access(Access::REMOTE_READ).alloc(job.pool_pages())?;
    Ok((job, job.lists(&pool)?))
}

/// Offers each list again as soon as it is back, until the client leaves.
fn serve(engine: &Engine, applicant: Applicant, args: &TransferArgs) -> Result<u64> {
    let (job, mut lists) = match prepare(engine, applicant.credentials(), args.max_memory) {
        Ok(prepared) => prepared,
        Err(error) => {
            applicant.reject(&format!("{error:#}"));
            return Err(error);
        }
    };
    let (peer, mut leases, mut round, mut done) = (applicant.admit()?, VecDeque::new(), 0, 0);
    let mut turn = || -> rdma_verbs::Result<()> {
        for mut pages in lists.drain(..) {
            if job.verify {
                pages.iter_mut().enumerate().for_each(|(at, page)| pattern::fill(page, job.serial(round, at)));
            }
            leases.push_back(peer.offer(pages, b"")?);
            round += 1;
        }
        let oldest = leases.pop_front().ok_or(ErrorKind::InvalidInput)?;
        lists.push(oldest.wait(args.timeout)?.0);
        Ok(())
    };
    loop {
        match turn() {
            Ok(()) => done += 1,
            Err(error) if error.kind() == ErrorKind::Disconnected => return Ok(done),
            Err(error) => return Err(error.into()),
        }
    }
}
