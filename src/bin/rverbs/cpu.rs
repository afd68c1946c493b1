//! What a run costs in processor time, and where it runs.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// The processor time that one end spent, in seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub elapsed: f64,
    /// By the measuring thread, in user and kernel mode.
    pub thread: f64,
    /// By every core of the machine, which takes in interrupts, kernel workers and other programs.
    pub machine: f64,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.elapsed += other.elapsed;
        self.thread += other.thread;
        self.machine += other.machine;
    }
}

/// Measures the calling thread from `start` to `stop`.
pub struct Meter {
    machine: f64,
    began: Instant,
    thread: Duration,
}

impl Meter {
    pub fn start() -> Self {
        Self { machine: machine_time(), began: Instant::now(), thread: thread_time() }
    }

    pub fn stop(self) -> Usage {
        Usage {
            thread: thread_time().saturating_sub(self.thread).as_secs_f64(),
            elapsed: self.began.elapsed().as_secs_f64(),
            machine: (machine_time() - self.machine).max(0.0),
        }
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

fn machine_time() -> f64 {
    let stat = std::fs::read_to_string("/proc/stat").unwrap_or_default();
    busy_ticks(&stat) as f64 / rustix::param::clock_ticks_per_second() as f64
}

/// Sums user, nice, system, irq and softirq time. Idle, iowait and steal are not work, and guest time is within user.
fn busy_ticks(stat: &str) -> u64 {
    let fields = stat.split_whitespace().skip(1).take(7).enumerate();
    fields.filter(|(index, _)| !matches!(index, 3 | 4)).filter_map(|(_, ticks)| ticks.parse::<u64>().ok()).sum()
}

/// Holds the calling thread on one CPU until dropped.
pub struct Pinned(CpuSet);

impl Pinned {
    pub fn to(cpu: usize) -> Result<Self> {
        let before = sched_getaffinity(None).context("cannot read the CPU affinity")?;
        let mut only = CpuSet::new();
        if cpu < CpuSet::MAX_CPU {
            only.set(cpu);
        }
        ensure!(
            sched_setaffinity(None, &only).is_ok(),
            "cannot pin to CPU {cpu}: this process runs on CPUs {}",
            ranges((0..CpuSet::MAX_CPU).filter(|&cpu| before.is_set(cpu)))
        );
        Ok(Self(before))
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = sched_setaffinity(None, &self.0);
    }
}

/// Writes rising numbers as `0-3,8`.
fn ranges(numbers: impl Iterator<Item = usize>) -> String {
    let numbers: Vec<_> = numbers.collect();
    let spans = numbers.chunk_by(|a, b| a + 1 == *b).map(|span| match span {
        [first, .., last] => format!("{first}-{last}"),
        _ => span[0].to_string(),
    });
    spans.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn work_is_charged_and_sleep_is_not() {
        let (meter, began) = (Meter::start(), thread_time());
        while thread_time() - began < Duration::from_millis(30) {}
        std::thread::sleep(Duration::from_millis(100));
        let usage = meter.stop();
        assert!(usage.thread >= 0.03 && usage.elapsed - usage.thread > 0.05, "{usage:?}");
    }

    #[test]
    fn idle_time_is_not_busy() {
        assert_eq!(busy_ticks("cpu  1 2 4 800 1600 8 16 3200 1 0\ncpu0 9 9 9"), 31);
        assert_eq!(busy_ticks(""), 0);
    }

    #[test]
    fn pinning_holds_until_dropped() {
        let before = sched_getaffinity(None).unwrap();
        let cpu = (0..CpuSet::MAX_CPU).rfind(|&cpu| before.is_set(cpu)).unwrap();
        let pinned = Pinned::to(cpu).unwrap();
        let during = sched_getaffinity(None).unwrap();
        assert!(during.count() == 1 && during.is_set(cpu));
        drop(pinned);
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }

    #[test]
    fn a_missing_cpu_is_refused_with_the_ones_there_are() {
        assert!(Pinned::to(usize::MAX).err().unwrap().to_string().contains("runs on CPUs"));
        assert_eq!(ranges([0, 1, 2, 3, 8, 10, 11].into_iter()), "0-3,8,10-11");
    }
}
