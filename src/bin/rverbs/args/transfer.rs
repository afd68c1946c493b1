//! The flags of `rverbs transfer`.

use std::time::Duration;

use clap::{Args, ValueHint};

use super::address::Address;
use super::quantity;

pub const EXAMPLES: &str =
    "The server listens for TCP two ports above the address's, 18522 by default. It serves one client at a
time, and has no authentication.

Examples:
  rverbs transfer --listen 0.0.0.0                 on one machine
  rverbs transfer node1                            on the other: 1,000 pages of 16 KiB, over every path
  rverbs transfer node1 --pages 10k --page-size 64k --verify --json
  rverbs transfer node1 --device mlx5_0,mlx5_1 --direct";

#[derive(Debug, Args)]
pub struct TransferArgs {
    /// The server, or with --listen where to listen: a name, IPv4 or IPv6, with an optional port
    #[arg(value_hint = ValueHint::Hostname)]
    pub address: Address,
    /// Be the server, which offers the pages
    #[arg(long, conflicts_with_all = ["pages", "page_size", "depth", "duration", "verify", "json", "window", "direct"])]
    pub listen: bool,
    /// The pages in each transfer, of which no two are neighbours
    #[arg(long, value_name = "N", default_value = "1000", value_parser = quantity::count)]
    pub pages: u64,
    /// The size of a page
    #[arg(long, value_name = "SIZE", default_value = "16k", value_parser = quantity::size)]
    pub page_size: u64,
    /// Transfers under way at once
    #[arg(long, value_name = "N", default_value = "2", value_parser = quantity::count)]
    pub depth: u64,
    /// Start transfers for this long: 10, 500ms, 2min
    #[arg(short = 'D', long, value_name = "TIME", default_value = "2s", value_parser = quantity::time)]
    pub duration: Duration,
    /// Check every byte that arrives (this costs time)
    #[arg(long)]
    pub verify: bool,
    /// Print one JSON document and nothing else
    #[arg(long)]
    pub json: bool,
    /// The local devices, as NAME or NAME:PORT [default: all]
    #[arg(short, long, value_name = "NAMES", value_delimiter = ',')]
    pub device: Vec<String>,
    /// The bytes in flight on each path
    #[arg(long, value_name = "SIZE", default_value = "8M", value_parser = quantity::size)]
    pub window: u64,
    /// On mlx5 and EFA, write and read the card's rings without the provider
    #[arg(long)]
    pub direct: bool,
    /// The most memory to register for a test
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = quantity::size)]
    pub max_memory: u64,
    /// Give up on a peer that is silent, or on one transfer, after this long
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = quantity::time)]
    pub timeout: Duration,
}
