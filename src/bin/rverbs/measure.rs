//! `rverbs lat` and `rverbs bw`.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use signal_hook::consts::{SIGINT, SIGTERM};

use crate::args::{FlowArgs, Inline, MeasureArgs, RepeatArgs};
use crate::client::{Client, Test};
use crate::cpu::Pinned;
use crate::engine::Observer;
use crate::report::{Report, Row};
use crate::spec::{Length, Op, Spec, Transport};
use crate::tally::Tally;
use crate::{output, units};

/// The length of each run, when runs are repeated.
const RUN: Duration = Duration::from_millis(200);
/// Larger messages may fit inline, but `--inline auto` leaves them for the device to fetch.
const WORTH_INLINING: u64 = 256;
/// The part of the progress bar that each size gets.
const STEPS: u64 = 10_000;
/// What shells report for a program that Ctrl-C ended.
const INTERRUPTED: u8 = 130;

pub fn run(args: &MeasureArgs, flow: Option<FlowArgs>) -> Result<ExitCode> {
    // Mistakes are refused before anything connects.
    let specs = args.message.specs(flow)?;
    let _pinned = args.link.cpu.map(Pinned::to).transpose()?;
    let suits_inline = |spec: &Spec| {
        let can = spec.transport != Transport::Srd || spec.op == Op::Send;
        can && args.message.inline == Inline::Auto
            && spec.is_ping_pong()
            && spec.segments == 1
            && spec.size <= WORTH_INLINING
    };
    let inline = specs.iter().filter(|spec| spec.inline || suits_inline(spec)).map(|spec| spec.size as u32).max();
    let mut client = Client::connect(&args.address.resolve()?, &args.link, inline.unwrap_or(0), args.message.direct)?;
    if client.server_ignores_direct() {
        output::note("The server's rverbs is too old for --direct, so its end stays on the provider.");
    }
    let mut specs = args.message.specs_on(client.features(), flow)?;
    for spec in &mut specs {
        spec.inline |= suits_inline(spec) && spec.size <= client.max_inline();
        client.check(spec)?;
    }
    let mut report = Report::new(&args.output, client.path())?;
    let mut observer = observer(specs.len())?;

    let swept = sweep(&mut client, &specs, &args.length, &mut observer, &mut report);
    let interrupted = observer.is_interrupted();
    drop(observer);
    let outcome = swept.and(report.finish());
    if outcome.as_ref().err().is_none_or(output::reader_left) {
        client.close();
    }
    outcome?;
    Ok(if interrupted { INTERRUPTED.into() } else { ExitCode::SUCCESS })
}

/// A first Ctrl-C ends the measurement in good order, and a second the program at once.
fn observer(sizes: usize) -> Result<Observer> {
    let style = ProgressStyle::with_template("{msg:24} {wide_bar} {elapsed}")?;
    let bar = ProgressBar::new(sizes as u64 * STEPS).with_style(style).with_finish(ProgressFinish::AndClear);
    let observer = Observer { bar: (!bar.is_hidden()).then_some(bar), ..Observer::default() };
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register_conditional_shutdown(signal, INTERRUPTED.into(), Arc::clone(&observer.interrupt))?;
        signal_hook::flag::register(signal, Arc::clone(&observer.interrupt))?;
    }
    Ok(observer)
}

fn sweep(
    client: &mut Client,
    specs: &[Spec],
    repeat: &RepeatArgs,
    observer: &mut Observer,
    report: &mut Report,
) -> Result<()> {
    for (start, &spec) in (0..).step_by(STEPS as usize).zip(specs) {
        if observer.is_interrupted() {
            break;
        }
        observer.share = start..start;
        let (tally, clock) = client.test(spec, |test| Ok((measure(test, spec, repeat, observer)?, test.clock)))?;
        if tally.series.runs() > 0 {
            let row = Row::new(
                &tally,
                repeat.fixed().is_none().then_some(repeat.confidence),
                clock,
                observer.is_interrupted(),
            );
            match &observer.bar {
                Some(bar) => bar.suspend(|| report.add(row, &tally.times))?,
                None => report.add(row, &tally.times)?,
            }
            ensure!(tally.transfers > 0, "no message arrived: check the GIDs and the MTU with --transport rc");
        }
    }
    Ok(())
}

/// Warms up, and then runs once or until the result is sure enough.
fn measure(test: &mut Test, spec: Spec, repeat: &RepeatArgs, observer: &mut Observer) -> Result<Tally> {
    let (mut tally, start) = (Tally::new(spec), observer.share.start);
    let announce = |observer: &Observer, stage: &str| {
        if let Some(bar) = &observer.bar {
            bar.set_position(observer.share.start);
            bar.set_message(format!("{}: {stage}", units::size(spec.size)));
        }
    };
    if !repeat.warmup.is_zero() {
        announce(observer, "warming up");
        test.run(Length::of(repeat.warmup), observer, &mut Tally::new(spec))?;
    }
    let (length, runs) = repeat.fixed().map_or((Length::of(RUN), repeat.runs), |length| (length, (1, 1)));
    while !observer.is_interrupted() && !tally.series.is_enough(repeat.confidence, runs) {
        let done = tally.series.runs();
        observer.share = start + STEPS * done / runs.1..start + STEPS * (done + 1) / runs.1;
        let margin = tally.series.margin(repeat.confidence.level).map(|margin| format!(", ±{margin:.1}%"));
        announce(observer, &format!("run {}{}", done + 1, margin.unwrap_or_default()));
        test.run(length, observer, &mut tally)?;
    }
    Ok(tally)
}
