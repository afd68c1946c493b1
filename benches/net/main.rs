//! `Connection` and `Stream` against the verbs layer and rsockets, in turns. `scripts/net-speed` runs it.

mod ours;
mod rstream;
mod verbs;

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use rdma_verbs::ConnectionOptions;
use rustix::thread::{CpuSet, sched_setaffinity};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
/// Makes one run, and gives the seconds that each of its steps took.
type Contender = Box<dyn FnMut() -> Result<f64>>;

const TIMEOUT: Duration = Duration::from_secs(30);
const SMALL: usize = 64;
const CHUNK: usize = 64 << 10;
const LARGE: usize = 1 << 20;
/// Large WRITEs, or messages, that can be on their way at once.
const IN_FLIGHT: usize = 4;

/// Where and how long to run.
#[derive(Clone, Copy)]
struct Site {
    ip: IpAddr,
    /// Multiplies the length of every run.
    scale: usize,
    /// Whether each end keeps to one of the two processors.
    pinned: bool,
}

impl Site {
    fn any_port(self) -> SocketAddr {
        SocketAddr::new(self.ip, 0)
    }

    /// The processors of the client, which is end 0, or of the server.
    fn cpus(self, end: usize) -> RangeInclusive<usize> {
        if self.pinned { end..=end } else { 0..=1 }
    }
}

/// How both ends wait.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Poll,
    Sleep,
    /// Ours spins for its default time first; the other side sleeps.
    Default,
}

impl Wait {
    fn options(self) -> ConnectionOptions {
        match self {
            Self::Poll => ConnectionOptions::new().spin(Duration::MAX),
            Self::Sleep => ConnectionOptions::new().spin(Duration::ZERO),
            Self::Default => ConnectionOptions::new(),
        }
    }
}

/// A run of a stream. A step is what rstream calls an iteration: `count` writes of `size` bytes one way, and then as
/// many back.
#[derive(Clone, Copy)]
struct Job {
    size: usize,
    count: usize,
    steps: usize,
    /// Our window, and each of rsockets' two buffers.
    buffer: usize,
}

/// One end of a run, which is told how many steps to make.
trait End: FnMut(usize) -> Result<()> + Send + 'static {}
impl<F: FnMut(usize) -> Result<()> + Send + 'static> End for F {}

/// Times `steps` at the client, after one to warm up.
fn contender(site: Site, steps: usize, mut client: impl End, mut server: impl End) -> Contender {
    fn run(cpus: RangeInclusive<usize>, ready: &Barrier, steps: usize, end: &mut impl End) -> Result<f64> {
        let mut set = CpuSet::new();
        cpus.for_each(|cpu| set.set(cpu));
        let warm = sched_setaffinity(None, &set).map_err(Into::into).and_then(|()| end(1));
        ready.wait();
        let start = Instant::now();
        warm.and_then(|()| end(steps)).map(|()| start.elapsed().as_secs_f64() / steps as f64)
    }
    Box::new(move || {
        let ready = Barrier::new(2);
        std::thread::scope(|scope| {
            let server = scope.spawn(|| run(site.cpus(1), &ready, steps, &mut server));
            let client = scope.spawn(|| run(site.cpus(0), &ready, steps, &mut client));
            server.join().expect("the server panicked").and(client.join().expect("the client panicked"))
        })
    })
}

/// The lower quartile, the median and the upper quartile.
fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[((values.len() - 1) * quarter + 2) / 4])
}

/// The bytes in one step, or none for a latency; ours; and what it is held against.
fn case(name: &str, site: Site) -> Result<(Option<usize>, Contender, Contender)> {
    let (trips, messages, chunks) = (200 * site.scale, 8 * site.scale, 64 * site.scale);
    let (work, wait) = match name.split_once(':') {
        Some((work, "poll")) => (work, Wait::Poll),
        Some((work, "sleep")) => (work, Wait::Sleep),
        Some((work, "default")) => (work, Wait::Default),
        _ => return Err(format!("{name} names no way to wait").into()),
    };
    let against_writes = |ours| Ok((Some(LARGE), ours, verbs::writes(site, wait, messages, false)?));
    let against_rstream = |bytes, job| Ok((bytes, ours::stream(site, wait, job)?, rstream::stream(site, wait, job)));
    let bulk = Job { size: CHUNK, count: chunks, steps: 1, buffer: 512 << 10 };
    match work {
        "trip" => Ok((None, ours::trips(site, wait, trips)?, verbs::trips(site, wait, trips)?)),
        "registered" => against_writes(ours::registered(site, wait, messages)?),
        "prepared" => against_writes(ours::prepared(site, wait, messages)?),
        "lockstep" => against_writes(verbs::writes(site, wait, messages, true)?),
        "plain" => against_writes(ours::plain(site, wait, messages)?),
        "stream_trip" => against_rstream(None, Job { size: SMALL, count: 1, steps: trips, buffer: 128 << 10 }),
        "stream_128k" => against_rstream(Some(2 * chunks * CHUNK), Job { buffer: 128 << 10, ..bulk }),
        "stream_512k" => against_rstream(Some(2 * chunks * CHUNK), bulk),
        _ => Err(format!("there is no case {work}").into()),
    }
}

fn main() -> Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [device, rounds, scale, pinned, names @ ..] = &args[..] else {
        println!("scripts/net-speed runs this benchmark");
        return Ok(());
    };
    let (device, ip) = device.split_once('=').ok_or("a device is NAME=ADDRESS")?;
    let (site, rounds) =
        (Site { ip: ip.parse()?, scale: scale.parse()?, pinned: pinned.parse()? }, rounds.parse::<usize>()?);
    for name in names {
        let (bytes, mut ours, mut theirs) = case(name, site)?;
        let figure = |seconds: f64| bytes.map_or(seconds * 1e6, |bytes| bytes as f64 / seconds / 1e6);
        let mut pairs = Vec::new();
        for round in 0..rounds {
            // Each goes first in half of the rounds.
            let pair = if round % 2 == 0 { (ours()?, theirs()?) } else { theirs().and_then(|b| Ok((ours()?, b)))? };
            pairs.push((figure(pair.0), figure(pair.1)));
        }
        let [low, ratio, high] = quartiles(pairs.iter().map(|pair| pair.0 / pair.1));
        let (ours, theirs) = (quartiles(pairs.iter().map(|pair| pair.0)), quartiles(pairs.iter().map(|pair| pair.1)));
        let unit = if bytes.is_some() { "MB/s" } else { "us" };
        println!("{device:8} {name:20} {:9.1} {:9.1} {unit:4} {ratio:6.2}  {low:.2}..{high:.2}", ours[1], theirs[1]);
    }
    Ok(())
}
