//! Ping-pong on a reliable connection that is set up by hand. It talks to rdma-core's `ibv_rc_pingpong`.
//!
//! ```sh
//! rc_pingpong -d rxe0              # the server
//! rc_pingpong -d rxe0 192.0.2.1    # the client
//! ```

#![forbid(unsafe_code)]

mod common;

use std::process::ExitCode;
use std::time::Duration;

use common::args::invalid;
use common::pingpong::{Options, Turn};
use rdma_verbs::{Access, Cq, Fields, Mtu, Pd, Prefetch, Result, Timestamp, Writable};

const USAGE: &str = "
  -o, --odp             use on-demand paging
  -O, --iodp            use implicit on-demand paging
  -P, --prefetch        with on-demand paging, fault the pages in beforehand
  -j, --dm              keep the messages in the device's own memory
  -t, --ts              time the receives by the device's clock
  -N, --new_send        changes nothing: the crate posts through ibv_wr_* wherever that works";

/// The flags that ask for features of hardware.
#[derive(Default)]
struct Hardware {
    on_demand: bool,
    implicit: bool,
    prefetch: bool,
    device_memory: bool,
    timestamps: bool,
}

fn main() -> ExitCode {
    common::finish(parse().and_then(|(options, hardware)| run(&options, &hardware)))
}

fn parse() -> Result<(Options, Hardware)> {
    let mut hardware = Hardware::default();
    let options = Options::parse(4096, Some(Mtu::B1024), USAGE, |flag, args| {
        match flag {
            "-o" | "--odp" => hardware.on_demand = true,
            "-O" | "--iodp" => (hardware.on_demand, hardware.implicit) = (true, true),
            "-P" | "--prefetch" => hardware.prefetch = true,
            "-j" | "--dm" => hardware.device_memory = true,
            "-t" | "--ts" => hardware.timestamps = true,
            "-N" | "--new_send" => {}
            _ => return Err(args.unknown()),
        }
        Ok(())
    })?;
    match hardware {
        Hardware { on_demand: true, device_memory: true, .. } => Err(invalid("--dm cannot be paged on demand")),
        Hardware { on_demand: false, prefetch: true, .. } => Err(invalid("--prefetch needs --odp")),
        _ => Ok((options, hardware)),
    }
}

fn run(options: &Options, hardware: &Hardware) -> Result<()> {
    let (pd, mut memory) = (options.open()?, options.memory());
    if hardware.device_memory {
        return run_on_device(options, hardware, &pd, &mut memory);
    }
    let builder = match hardware {
        Hardware { implicit: true, .. } => pd.mr().implicit(),
        Hardware { on_demand: true, .. } => pd.mr().on_demand(),
        _ => pd.mr(),
    };
    let region = builder.alloc_shared(memory.len(), Access::empty())?;
    if hardware.prefetch {
        region.prefetch(.., Prefetch::Write, true)?;
    }
    region.write_at(0, &memory)?;
    play_in(options, hardware, &pd, &region)?;
    options.verify(|bytes| region.read_at(0, bytes))
}

/// Device memory is copied in words of 4 bytes.
fn run_on_device(options: &Options, hardware: &Hardware, pd: &Pd, memory: &mut Vec<u8>) -> Result<()> {
    memory.resize(memory.len().next_multiple_of(4), 0);
    let on_device = pd.context().alloc_device_memory(memory.len())?;
    on_device.write_at(0, memory)?;
    play_in(options, hardware, pd, &pd.register_device_memory(&on_device, Access::empty())?)?;
    options.verify(|bytes| on_device.read_at(0, memory).map(|()| bytes.copy_from_slice(&memory[..bytes.len()])))
}

/// Chooses the completion queue. Its type says whether completions have a timestamp.
fn play_in(options: &Options, hardware: &Hardware, pd: &Pd, region: &impl Writable) -> Result<()> {
    let cq = options.cq(pd, 1);
    if !hardware.timestamps {
        return play(options, pd, cq.build()?, region, |()| {});
    }
    let (mut last, mut gaps) = (None, Vec::new());
    play(options, pd, cq.build_extended()?, region, |now: Timestamp| {
        gaps.extend(last.replace(now).map(|before| now - before));
    })?;
    if let (Some(least), Some(most)) = (gaps.iter().min(), gaps.iter().max()) {
        let mean = gaps.iter().sum::<Duration>() / gaps.len() as u32;
        println!("between receives: {least:?} at least, {mean:?} on average, {most:?} at most");
    }
    Ok(())
}

fn play<F: Fields>(
    options: &Options,
    pd: &Pd,
    mut cq: Cq<F>,
    region: &impl Writable,
    mut on_receive: impl FnMut(F),
) -> Result<()> {
    let mut qp = options.qp(pd).build(&cq, &cq)?;
    let region = qp.attach(region)?;
    let (incoming, outgoing) = (region.span(options.incoming())?, region.span(options.outgoing())?);
    (0..options.rx_depth).try_for_each(|_| qp.recv(incoming, 0))?;

    options.meet(&qp, |peer| qp.connect(peer))?;

    options.play(&mut cq, &[qp.number()], |turn| match turn {
        Turn::Send(_) => Ok(qp.send(outgoing, 0)?),
        Turn::Received(done) => {
            done.fields().copied().map(&mut on_receive);
            Ok(qp.recv(incoming, 0)?)
        }
    })
}
