//! The checks in which work requests fail on purpose, and every buffer must come back.

use anyhow::{Context as _, Result, ensure};
use rdma_verbs::ErrorKind;
use rdma_verbs::completion::{Op, Status};
use rdma_verbs::cq::Cq;
use rdma_verbs::memory::{Access, Buf};
use rdma_verbs::request::{Reliable, Request};

use super::loopback::Trial;
use super::message::{FAR, NEAR, compare};
use super::pair::{End, Pair, Shape, Wait, next, same};
use super::traffic::random;
use super::verdict::Verdict;

const SHAPE: Shape = Shape { len: 200, ..Shape::USUAL };
/// A card logs some errors in the kernel's log, so these checks do not repeat for as long as there is time.
const PASSES: u64 = 3;

/// A pair whose rings are at another position in each pass.
fn used(trial: &Trial, pass: u64) -> Result<Pair<'_>> {
    let mut pair = Pair::new(trial, SHAPE)?;
    pair.run(&random(&pair, true, 1 + 13 * pass))?;
    Ok(pair)
}

/// Posts receives, and SENDs that wait for a receive which never comes. On iWARP those would end the connection.
fn stall(trial: &Trial, end: &mut End<Reliable>) -> Result<()> {
    for token in 0..6 {
        let buf = end.take_buf(&[])?;
        end.qp.recv(buf, token)?;
        if !trial.is_iwarp() {
            let buf = end.take_buf(&[7; 50])?;
            end.qp.post(Request::send(buf).token(token).signalled(token % 2 == 1))?;
        }
    }
    Ok(())
}

/// Requires flushed completions, in the order of each queue's tokens, until all the buffers are back.
fn reap_flushes(trial: &Trial, cq: &mut Cq, bufs: &mut Vec<Buf>) -> Result<()> {
    let mut latest = [None; 2];
    while bufs.len() < SHAPE.slots {
        let done =
            next(trial, cq, Wait::Poll).with_context(|| format!("{} buffers are out", SHAPE.slots - bufs.len()))?;
        same("the status of a stopped request", done.code(), Status::FLUSHED)?;
        let (token, latest) = (Some(done.token()), &mut latest[usize::from(done.op() == Op::Recv)]);
        ensure!(token > *latest, "a flush came out of order: {done:?}");
        *latest = token;
        trial.advance(done.requests() as usize);
        bufs.extend(done.into_bufs());
    }
    let surplus = cq.poll()?.next();
    ensure!(surplus.is_none(), "a completion came for nothing: {surplus:?}");
    Ok(())
}

pub fn errors(trial: &Trial) -> Result<Verdict> {
    for pass in 0..PASSES {
        forbidden_read(used(trial, pass)?).context("a READ without the right to it")?;
        short_receive(used(trial, pass)?).context("a SEND that is too long for its receive")?;
    }
    Ok(Verdict::Ok)
}

fn forbidden_read(mut pair: Pair) -> Result<()> {
    let (trial, near) = (pair.trial, &mut pair.ends[NEAR]);
    let closed = trial.loopback.pd.alloc_shared(64, Access::REMOTE_WRITE)?;
    closed.write_at(0, &[1; 64])?;
    near.region.write_at(0, &[2; 64])?;
    // On iWARP they could overtake the READ.
    let followers = (0..if trial.is_iwarp() { 0 } else { 3 }).map(|_| near.take_buf(&[3; 50]));
    let (followers, into) = (followers.collect::<Result<Vec<_>>>()?, near.region.span(..64)?);
    near.qp.batch(|batch| {
        batch.push(Request::read(into, closed.remote()).token(99))?;
        (0..).zip(followers).try_for_each(|(token, buf)| batch.push(Request::send(buf).token(token)))
    })?;
    let done = next(trial, &mut near.cq, Wait::Poll)?;
    same("the request that failed", (done.op(), done.token()), (Op::Read, 99))?;
    ensure!(done.status().is_err(), "it succeeded");
    if !trial.is_iwarp() {
        same("its status", done.code(), Status::REMOTE_ACCESS)?;
    }
    reap_flushes(trial, &mut near.cq, &mut near.bufs)?;
    let mut found = [0; 64];
    near.region.read_at(0, &mut found)?;
    compare("its destination", &found, &[2; 64])?;
    same("the error of a later post", near.qp.send((), 0).err().map(|it| it.error.kind()), Some(ErrorKind::QpFailed))?;
    trial.advance(1);
    Ok(())
}

fn short_receive(mut pair: Pair) -> Result<()> {
    let (trial, [near, far]) = (pair.trial, &mut pair.ends);
    far.region.write_at(0, &[2; 200])?;
    far.qp.recv(far.region.span(..100)?, 99)?;
    let buf = near.take_buf(&[1; 200])?;
    near.qp.send(buf, 0)?;
    let done = next(trial, &mut far.cq, Wait::Poll)?;
    same("the request that failed", (done.op(), done.token()), (Op::Recv, 99))?;
    ensure!(done.status().is_err(), "the receive succeeded");
    let done = next(trial, &mut near.cq, Wait::Poll)?;
    ensure!(done.status().is_err() || trial.is_iwarp(), "the SEND succeeded");
    same("the number of buffers", done.bufs().iter().count(), 1)?;
    let mut found = [0; 100];
    far.region.read_at(100, &mut found)?;
    trial.advance(1);
    compare("the memory after the receive", &found, &[2; 100])
}

pub fn flushes(trial: &Trial) -> Result<Verdict> {
    for pass in 0..PASSES {
        let mut pair = used(trial, pass)?;
        let near = &mut pair.ends[NEAR];
        stall(trial, near)?;
        near.qp.fail();
        reap_flushes(trial, &mut near.cq, &mut near.bufs).context("after failing the queue pair")?;

        let mut pair = used(trial, pass)?;
        stall(trial, &mut pair.ends[NEAR])?;
        let [End { qp, mut cq, mut bufs, .. }, _far] = pair.ends;
        drop(qp);
        reap_flushes(trial, &mut cq, &mut bufs).context("after dropping the queue pair")?;
    }
    Ok(Verdict::Ok)
}

/// A reset takes the card's counters back to zero, while the completion queue goes on.
pub fn reset(trial: &Trial) -> Result<Verdict> {
    if trial.is_iwarp() {
        return Ok(Verdict::Unsupported);
    }
    let mut pair = used(trial, 0)?;
    for pass in 0..2 * PASSES {
        stall(trial, &mut pair.ends[NEAR])?;
        for end in &mut pair.ends {
            match end.qp.reset() {
                Err(error) if error.kind() == ErrorKind::Unsupported => return Ok(Verdict::Unsupported),
                reset => reset?,
            }
            reap_flushes(trial, &mut end.cq, &mut end.bufs).context("after a reset")?;
        }
        trial.connect(&pair.ends[NEAR].qp, &pair.ends[FAR].qp)?;
        pair.run(&random(&pair, true, 5 + 7 * pass)).context("after a reset")?;
    }
    Ok(Verdict::Ok)
}
