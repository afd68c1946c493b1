//! The subcommands and their flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, ValueEnum, ValueHint};
use rdma_verbs::device::Features;

use super::address::Address;
use super::quantity::{self, Sizes};
use super::transfer::{self, TransferArgs};
use crate::spec::{Kind, Length, Op, Spec, Transport};
use crate::stats::Confidence;

const EXAMPLES: &str = "Examples:
  rverbs doctor                  find out why RDMA does not work here
  rverbs serve 0.0.0.0           on one machine; it stays up for every test
  rverbs lat node1               on the other: SEND latency
  rverbs bw node1 -s 2..1M       WRITE bandwidth at 20 sizes";

const SERVE_EXAMPLES: &str = "There is no authentication: anyone who can reach the address can load this machine.
rdma_cm clients arrive at the port, 18520 by default, and --tcp clients at the TCP port above it.

Examples:
  rverbs serve 0.0.0.0           every IPv4 address
  rverbs serve 192.0.2.1:7000    one address; --tcp clients use TCP port 7001";

const LAT_EXAMPLES: &str =
    "SEND and WRITE show half of a ping-pong's round trip. READ and atomic show a whole round trip.

Examples:
  rverbs lat node1 --histogram
  rverbs lat node1 --op read --size 8,4k --cpu 2 --remote-cpu 2
  rverbs lat node1 --sleep --confidence 95,10
  rverbs lat node1 --tcp --device mlx5_0 --transport ud --iters 100k --json";

const BW_EXAMPLES: &str = "Examples:
  rverbs bw node1 --size 2..1M --plot write.svg
  rverbs bw node1 --size 64 --batch 16 --qps 4 --inline always
  rverbs bw node1 --op send --both --verify --duration 1min
  rverbs bw [2001:db8::1]:7000 --op read --csv > read.csv";

/// Measure and diagnose an RDMA link
#[derive(Debug, Parser)]
#[command(name = "rverbs", version, after_help = EXAMPLES, max_term_width = 110)]
pub enum Command {
    /// Wait for clients, and run whatever tests they ask for
    #[command(after_help = SERVE_EXAMPLES)]
    Serve {
        /// Where to listen: a name, IPv4 or IPv6, with an optional port (0 picks a free one)
        #[arg(value_hint = ValueHint::Hostname)]
        address: Address,
        #[command(flatten)]
        settings: ServerSettings,
    },
    /// Measure latency, one message at a time
    #[command(after_help = LAT_EXAMPLES)]
    Lat(MeasureArgs),
    /// Measure bandwidth and message rate
    #[command(after_help = BW_EXAMPLES)]
    Bw {
        #[command(flatten)]
        measure: MeasureArgs,
        #[command(flatten)]
        flow: FlowArgs,
    },
    /// Pull scattered pages over every path at once, and report each path
    #[command(after_help = transfer::EXAMPLES)]
    Transfer(TransferArgs),
    /// Show devices, ports, GIDs and capabilities
    #[command(after_help = "Example:\n  rverbs info --json | jq '.devices[].ports[].gids'")]
    Info {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Find out why RDMA does not work here, and how to mend it
    #[command(
        after_help = "It changes nothing, and exits with 1 if it finds a fault. Run it as the user who has the trouble."
    )]
    Doctor {
        /// Check this device only
        #[arg(short, long, value_name = "NAME")]
        device: Option<String>,
    },
    /// Check the provider's path and the direct path on this machine's own devices
    #[command(after_help = "It needs no peer, and exits with 1 if a check fails. Paste its output into a bug report.")]
    Selftest(super::selftest::SelftestArgs),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  rverbs completions bash > ~/.local/share/bash-completion/completions/rverbs")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Debug, Args)]
pub struct ServerSettings {
    /// The most memory to register for all clients together
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = quantity::size)]
    pub max_memory: u64,
    /// The most clients at once
    #[arg(long, value_name = "N", default_value = "64", value_parser = quantity::count)]
    pub max_clients: u64,
    /// Drop a client that is silent for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout)]
    pub timeout: Duration,
    /// Log no clients and no tests
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Debug, Args)]
pub struct MeasureArgs {
    /// The address given to `rverbs serve`: a name, IPv4 or IPv6, with an optional port
    #[arg(value_hint = ValueHint::Hostname)]
    pub address: Address,
    #[command(flatten)]
    pub message: MessageArgs,
    #[command(flatten)]
    pub link: ConnectionArgs,
    #[command(flatten)]
    pub length: RepeatArgs,
    #[command(flatten)]
    pub output: OutputArgs,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Messages")]
pub struct MessageArgs {
    /// The operation [default: send for lat and on UD, write for bw]
    #[arg(short, long, ignore_case = true)]
    op: Option<Op>,
    /// One size, a list, or a range that doubles: 64, 4k,1M or 2..64k [default: 64 for lat, 64k for bw, 1k
    /// for bw on UD, 8k for bw of SENDs on SRD]
    #[arg(short, long, value_name = "SIZES", value_parser = quantity::sizes)]
    size: Option<Sizes>,
    /// The kind of queue pair [default: rc, and srd on EFA]
    #[arg(short, long, ignore_case = true)]
    transport: Option<Transport>,
    /// Gather each message from this many pieces
    #[arg(long, value_name = "N", default_value_t = 1)]
    segments: u32,
    /// Copy the data into the work request
    #[arg(long, value_name = "WHEN", default_value = "auto", num_args = 0..=1, default_missing_value = "always", ignore_case = true)]
    pub inline: Inline,
    /// Ask for a send completion every N messages [default: up to 16]
    #[arg(long, value_name = "N")]
    signal: Option<u32>,
    /// Spread the messages over this many queue pairs
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    qps: u32,
    /// Sleep until a completion comes, instead of busy polling
    #[arg(long)]
    sleep: bool,
    /// Keep the server's CPU busy even while it is only read or written, as perftest does
    #[arg(long, conflicts_with = "sleep")]
    remote_spin: bool,
    /// Post and poll on the direct path, at each end whose device has it (RC and UC on mlx5, SRD on EFA)
    #[arg(long)]
    pub direct: bool,
    /// Check every byte that arrives (this costs time)
    #[arg(long)]
    verify: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Inline {
    /// In latency tests, when the message is small and both devices can
    Auto,
    Always,
    Never,
}

#[derive(Clone, Copy, Debug, Args)]
#[command(next_help_heading = "Flow")]
pub struct FlowArgs {
    /// Messages in flight on each queue pair
    #[arg(long, value_name = "N", default_value_t = 128)]
    depth: u32,
    /// Messages posted with one doorbell
    #[arg(long, value_name = "N", default_value_t = 1)]
    batch: u32,
    /// Run in both directions at once, and report their sum
    #[arg(short, long)]
    both: bool,
}

#[derive(Debug, Default, Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
    /// Exchange queue pair details over TCP, for fabrics with no IP on the RDMA port
    #[arg(long)]
    pub tcp: bool,
    /// The local device, as NAME or NAME:PORT [default: the one that reaches ADDRESS]
    #[arg(short, long, value_name = "NAME")]
    pub device: Option<String>,
    /// The local GID [default: the one that reaches ADDRESS]
    #[arg(short = 'x', long, value_name = "N")]
    pub gid_index: Option<u8>,
    /// The server's device, with --tcp
    #[arg(long, value_name = "NAME", requires = "tcp")]
    pub remote_device: Option<String>,
    /// The server's GID, with --tcp
    #[arg(long, value_name = "N", requires = "tcp")]
    pub remote_gid_index: Option<u8>,
    /// The path MTU: 256, 512, 1k, 2k or 4k [default: the smaller of the two ports']
    #[arg(short, long, value_name = "SIZE", value_parser = mtu)]
    pub mtu: Option<u32>,
    /// Pin this end to a CPU
    #[arg(long, value_name = "N")]
    pub cpu: Option<usize>,
    /// Pin the server's end to a CPU
    #[arg(long, value_name = "N")]
    pub remote_cpu: Option<usize>,
    /// Give up on a server or a link that is silent for this long
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = timeout)]
    pub timeout: Duration,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Length")]
pub struct RepeatArgs {
    /// Repeat until the interval at LEVEL percent is WIDTH percent wide: 99,5 is ±2.5%
    #[arg(short, long, value_name = "LEVEL,WIDTH", default_value = "99,5")]
    pub confidence: Confidence,
    /// The least and the greatest number of runs, of 200 ms each
    #[arg(long, value_name = "MIN..MAX", default_value = "5..30", value_parser = runs)]
    pub runs: (u64, u64),
    /// Make one run of N messages (or round trips) instead
    #[arg(short = 'n', long, value_name = "N", value_parser = quantity::count, conflicts_with_all = ["confidence", "runs"])]
    pub iters: Option<u64>,
    /// Make one run of this long instead: 10, 500ms, 2min
    #[arg(short = 'D', long, value_name = "TIME", value_parser = duration, conflicts_with_all = ["confidence", "runs", "iters"])]
    pub duration: Option<Duration>,
    /// Run for this long before measuring
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = quantity::time)]
    pub warmup: Duration,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Draw the distribution of latency at each size
    #[arg(long, conflicts_with_all = ["json", "csv"])]
    pub histogram: bool,
    /// Plot the results against size
    #[arg(long, value_name = "FILE.svg", value_hint = ValueHint::FilePath, value_parser = svg_file)]
    pub plot: Option<PathBuf>,
    /// Print one JSON document and nothing else
    #[arg(long, conflicts_with = "csv")]
    pub json: bool,
    /// Print CSV and nothing else
    #[arg(long)]
    pub csv: bool,
}

impl RepeatArgs {
    /// The length of the only run, unless runs are repeated.
    pub fn fixed(&self) -> Option<Length> {
        self.iters.map(Length::Count).or(self.duration.map(Length::of))
    }
}

impl MessageArgs {
    /// The tests asked for, one a size: of bandwidth when there is a `flow`. Each has passed [`Spec::check`].
    pub fn specs(&self, flow: Option<FlowArgs>) -> anyhow::Result<Vec<Spec>> {
        self.specs_on(Features::RELIABLE, flow)
    }

    /// The same, with the defaults that suit a device with these `features`.
    pub fn specs_on(&self, features: Features, flow: Option<FlowArgs>) -> anyhow::Result<Vec<Spec>> {
        let (test, is_efa) = (flow.map_or(Kind::Latency, |_| Kind::Bandwidth), features.contains(Features::SCALABLE));
        let transport = self.transport.unwrap_or(if is_efa { Transport::Srd } else { Transport::Rc });
        anyhow::ensure!(
            !self.direct || transport != Transport::Ud,
            "the direct path serves RC, UC and SRD, and not {transport}: leave out --direct"
        );
        let has_write = transport != Transport::Ud && (!is_efa || features.contains(Features::SCALABLE_WRITE));
        let writes = test == Kind::Bandwidth && has_write;
        let op = self.op.unwrap_or(if writes { Op::Write } else { Op::Send });
        // A ping-pong has one message on the wire, but its unsignalled sends keep their places in the queue.
        let depth = if op.fetches() { 1 } else { self.signal.unwrap_or(16).clamp(1, 2048) * 2 };
        let FlowArgs { depth, batch, both } = flow.unwrap_or(FlowArgs { depth, batch: 1, both: false });
        let usual_size = match (op, test, transport) {
            (Op::Atomic, ..) => 8,
            (_, Kind::Latency, _) => 64,
            (.., Transport::Ud) => 1 << 10,
            (Op::Send, _, Transport::Srd) => 8 << 10,
            _ => 64 << 10,
        };
        let Self { segments, qps, sleep, verify, remote_spin, .. } = *self;
        let signals_all = op.fetches() || is_efa || transport == Transport::Srd;
        let signal = self.signal.unwrap_or(if signals_all { 1 } else { (depth / 2).clamp(1, 16) });
        let inline = self.inline == Inline::Always;
        let spec = |size| Spec {
            test,
            op,
            transport,
            size,
            segments,
            inline,
            depth,
            batch,
            signal,
            qps,
            both,
            sleep,
            verify,
            remote_spin,
        };
        let sizes = self.size.clone().map_or(vec![usual_size], |sizes| sizes.0);
        sizes.into_iter().map(spec).map(|spec| spec.check().map(|()| spec)).collect()
    }
}

fn mtu(text: &str) -> Result<u32, String> {
    match quantity::size(text)? {
        bytes @ (256 | 512 | 1024 | 2048 | 4096) => Ok(bytes as u32),
        _ => Err("an RDMA MTU is 256, 512, 1024, 2048 or 4096".into()),
    }
}

fn runs(text: &str) -> Result<(u64, u64), String> {
    let runs = quantity::range(text, quantity::count)?;
    if runs.0 < 2 {
        Err("an interval takes at least 2 runs; for one, use --iters or --duration".into())
    } else {
        Ok(runs)
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    at_least(Duration::from_millis(1), text)
}

fn timeout(text: &str) -> Result<Duration, String> {
    at_least(4 * crate::control::HEARTBEAT, text)
}

fn at_least(least: Duration, text: &str) -> Result<Duration, String> {
    let time = quantity::time(text)?;
    if time < least { Err(format!("it must be at least {least:?}")) } else { Ok(time) }
}

fn svg_file(text: &str) -> Result<PathBuf, String> {
    if text.to_lowercase().ends_with(".svg") {
        Ok(text.into())
    } else {
        Err("a plot is SVG: end the name in .svg".into())
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn specs(line: &str) -> Vec<Spec> {
        match Command::try_parse_from(line.split_whitespace()).unwrap_or_else(|error| panic!("{line}: {error}")) {
            Command::Lat(measure) => measure.message.specs(None).unwrap(),
            Command::Bw { measure, flow } => measure.message.specs(Some(flow)).unwrap(),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_examples_in_the_help_are_valid() {
        Command::command().debug_assert();
        for line in LAT_EXAMPLES.lines().chain(BW_EXAMPLES.lines()).filter(|line| line.starts_with("  rverbs")) {
            assert!(!specs(line.split('>').next().unwrap()).is_empty());
        }
    }

    #[test]
    fn defaults_suit_the_test() {
        for (line, op, size, signal) in [
            ("rverbs lat host", Op::Send, 64, 16),
            ("rverbs lat host --op atomic", Op::Atomic, 8, 1),
            ("rverbs bw host", Op::Write, 65536, 16),
            ("rverbs bw host --depth 1", Op::Write, 65536, 1),
            ("rverbs bw host --transport UD", Op::Send, 1024, 16),
        ] {
            let spec = specs(line)[0];
            assert_eq!((spec.op, spec.size, spec.signal), (op, size, signal), "{line}");
        }
    }

    #[test]
    fn flags_that_contradict_each_other_are_refused() {
        for flags in [
            "--json --csv",
            "--json --histogram",
            "-n 5 -D 1",
            "-n 5 -c 99,5",
            "--mtu 1500",
            "--sleep --remote-spin",
            "--runs 1..4",
            "--plot a.png",
        ] {
            assert!(Command::try_parse_from(format!("rverbs lat host {flags}").split(' ')).is_err(), "{flags}");
        }
    }
}
