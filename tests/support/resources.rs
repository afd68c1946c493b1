//! What a process holds of the system, to show that it gives all of it back. A binary that counts needs one thread.

use std::fs;
use std::process::Command;
use std::sync::Once;
use std::time::{Duration, Instant};

use rdma_verbs::CmId;

use super::pair::PATIENCE;
use super::{TestDevice, devices, in_lab, model, on_model, run, setting};

#[derive(Debug, PartialEq, Eq)]
pub struct Resources {
    /// The kernel's objects, as `rdma resource show` or the model counts them. That covers every process, so it is left
    /// empty on a machine's own devices, and in a soak, where several run at once.
    objects: String,
    descriptors: usize,
    pinned_kib: u64,
}

impl Resources {
    pub fn now() -> Self {
        Self::with(&[])
    }

    /// For a test that has added the devices `more`.
    fn with(more: &[TestDevice]) -> Self {
        // librdmacm opens every device for the first context and keeps them open. It frees its own domain on one only
        // along with an identifier.
        static OPEN: Once = Once::new();
        OPEN.call_once(|| drop(CmId::listening(devices()[0].fresh_address()).unwrap().context().unwrap()));
        devices().iter().chain(more).for_each(|device| drop(CmId::listening(device.fresh_address()).unwrap()));
        let objects = match setting("RDMA_VERBS_SOAK_SECONDS") {
            None if on_model() => format!("{:?}", model::DEVICES.map(|name| model::count(name, None))),
            None if in_lab() => run(Command::new("rdma").args(["resource", "show"]), PATIENCE).success().stdout,
            _ => String::new(),
        };
        Self { objects, descriptors: fs::read_dir("/proc/self/fd").unwrap().count(), pinned_kib: pinned_kib() }
    }

    /// Waits until everything is as it was in `self`. The kernel frees some objects a little later.
    #[track_caller]
    pub fn assert_restored(&self) {
        self.assert_restored_with(&[]);
    }

    #[track_caller]
    fn assert_restored_with(&self, more: &[TestDevice]) {
        let start = Instant::now();
        loop {
            let now = Self::with(more);
            if now == *self {
                return;
            }
            assert!(start.elapsed() < PATIENCE, "resources were not given back\nbefore: {self:?}\nafter:  {now:?}");
            std::thread::sleep(Duration::from_millis(50));
        }
    }
}

/// Runs `work`, and checks that it leaves nothing behind.
#[track_caller]
pub fn assert_restored(work: impl FnOnce()) {
    assert_restored_with(&[], work);
}

/// As [`assert_restored`], for a test that has added the devices `more`.
#[track_caller]
pub fn assert_restored_with(more: &[TestDevice], work: impl FnOnce()) {
    let before = Resources::with(more);
    work();
    before.assert_restored_with(more);
}

/// The memory that this process has pinned. The model pins none, and counts what a kernel would.
pub fn pinned_kib() -> u64 {
    pinned_kib_of(std::process::id())
}

pub fn pinned_kib_of(pid: u32) -> u64 {
    if on_model() { model_total(pid, &["pinned_kib"]) } else { status_kib_of(pid, "VmPin") }
}

/// How much more so many regions can take here than with pages of 4 KiB.
pub fn rounding_kib(regions: u64) -> u64 {
    regions * (rustix::param::page_size() as u64 / 1024 - 4)
}

/// How many objects a process has in the kernel.
pub fn objects_of(pid: u32) -> u64 {
    const KINDS: [&str; 5] = ["pd", "mr", "cq", "qp", "cm_id"];
    if on_model() {
        return model_total(pid, &KINDS);
    }
    let list = format!("for kind in {}; do echo resource show $kind pid {pid}; done | rdma -b -", KINDS.join(" "));
    run(Command::new("sh").args(["-c", &list]), PATIENCE).success().stdout.lines().count() as u64
}

fn model_total(pid: u32, kinds: &[&str]) -> u64 {
    let counts = model::DEVICES.map(|name| model::count(name, Some(pid)));
    counts.iter().flat_map(|counts| kinds.iter().map(|&kind| counts[kind])).sum()
}

/// A size in `/proc/self/status`, such as `VmRSS`.
pub fn status_kib(field: &str) -> u64 {
    status_kib_of(std::process::id(), field)
}

pub fn status_kib_of(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Runs `round` until it returns false, and checks that memory does not grow after the first `warm_up` rounds.
/// Whatever a round makes must be gone at its end.
#[track_caller]
pub fn assert_flat(what: &str, warm_up: usize, mut round: impl FnMut() -> bool) {
    // In KiB: what Rust and the C libraries have allocated, and what is resident, mappings included.
    let measure = || {
        // SAFETY: the call has no requirements.
        let heap = unsafe { libc::mallinfo2() };
        [(heap.uordblks + heap.hblkhd) as u64 / 1024, status_kib("VmRSS")]
    };
    assert!((0..warm_up).all(|_| round()), "{what} ended before it had warmed up");
    let before = measure();
    while round() {}
    let after = measure();
    println!("{what}: heap {} -> {} KiB, resident {} -> {} KiB", before[0], after[0], before[1], after[1]);
    assert!(after[0] <= before[0] + 64 && after[1] <= before[1] + 8192, "memory grew during {what}");
}
