//! Ordering faults from the model of `scripts/lab --model`, and asking what it holds. See `docs/model.md`.

use std::collections::BTreeMap;
use std::env;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use super::pair::PATIENCE;
use super::{TestDevice, run};

/// The first two are those of [`devices`](super::devices).
pub const DEVICES: [&str; 4] = ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"];

const ALONE: &str = "RDMA_VERBS_ALONE";

fn variable(name: &str) -> String {
    env::var(name).expect("this test needs the model: run it with scripts/test --model")
}

/// The model's answer to an order: `ok` and any results, or `error` and the reason.
pub fn answer(order: &str) -> String {
    let mut socket = UnixStream::connect(Path::new(&variable("RDMA_VERBS_MODEL")).join("orders")).unwrap();
    let mut answer = String::new();
    writeln!(socket, "{order}").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer.trim_end().to_owned()
}

/// Gives an order, which has taken effect when this returns, and returns its results.
#[track_caller]
pub fn order(order: &str) -> String {
    let answer = answer(order);
    answer.strip_prefix("ok").unwrap_or_else(|| panic!("{order}: {answer}")).trim().to_owned()
}

/// How many objects of each kind a device has, of all processes or of one.
pub fn count(device: &str, pid: Option<u32>) -> BTreeMap<String, u64> {
    numbers(&format!("count {device} {}", pid.unwrap_or(0)))
}

/// What the card knows of a region or a window.
pub fn describe(device: &str, key: u32) -> BTreeMap<String, u64> {
    numbers(&format!("describe {device} {key}"))
}

/// The kinds of the verbs objects that this process has on a device, each as often as it has one, sorted.
pub fn live(device: &str) -> Vec<String> {
    let mut counts = count(device, Some(std::process::id()));
    counts.retain(|kind, _| !matches!(&**kind, "cm_id" | "listening" | "pinned_kib" | "held"));
    counts.into_iter().flat_map(|(kind, count)| vec![kind; count as usize]).collect()
}

fn numbers(question: &str) -> BTreeMap<String, u64> {
    let results = order(question);
    let pairs = results.split(' ').map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(name, number)| (name.to_owned(), number.parse().unwrap())).collect()
}

/// The other device on the same fabric.
pub fn neighbour(device: &TestDevice) -> TestDevice {
    let number = DEVICES.iter().position(|name| *name == device.name).expect("a device of the model's") as u8 ^ 2;
    let ip = Ipv4Addr::new(127, 0, 1 + number % 2, 1 + number / 2).into();
    TestDevice { name: DEVICES[usize::from(number)].to_owned(), ip }
}

/// A command that runs `program` on a new model.
pub fn command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(variable("RDMA_VERBS_MODEL_PROGRAM"));
    command.arg(program);
    command
}

/// Runs the calling test again on a model of its own, where it does `work`. So its orders disturb no other test.
pub fn alone(work: impl FnOnce()) {
    alone_leaking(&[], work);
}

/// rdma-core frees its record of an object only when the kernel has destroyed that at its bidding.
pub const PROVIDER: &[&str] = &["libmlx5", "libibverbs"];
/// As [`PROVIDER`], on EFA.
pub const EFA_PROVIDER: &[&str] = &["libefa", "libibverbs"];

/// For a test that what the device may still touch is never freed.
pub const ANYTHING: &[&str] = &["*"];

/// As [`alone`], and `scripts/memcheck` accepts a leak of what was allocated in these libraries.
pub fn alone_leaking(libraries: &[&str], work: impl FnOnce()) {
    alone_with("mlx5", libraries, work);
}

/// As [`alone`], on a model whose devices are `efa_0` to `efa_3`.
pub fn on_efa(work: impl FnOnce()) {
    on_efa_leaking(&[], work);
}

pub fn on_efa_leaking(libraries: &[&str], work: impl FnOnce()) {
    alone_with("efa", libraries, work);
}

fn alone_with(cards: &str, libraries: &[&str], work: impl FnOnce()) {
    if env::var_os(ALONE).is_some() {
        return work();
    }
    let mut accepted = tempfile::NamedTempFile::new().unwrap();
    libraries.iter().for_each(|library| writeln!(accepted, "leak:{library}").unwrap());
    let mut command = command(env::current_exe().unwrap());
    command.env("LSAN_OPTIONS", format!("suppressions={}", accepted.path().display()));
    command.args([std::thread::current().name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    let output = run(command.env(ALONE, "1").env("RDMA_VERBS_MODEL_CARDS", cards), 4 * PATIENCE).success().stdout;
    assert!(output.contains("1 passed"), "{output}");
}
