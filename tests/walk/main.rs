//! A seeded random walk through the verbs layer, held against a model. `docs/testing.md` describes it.

// scripts/test: direct=1
// scripts/test: threads=1

#[path = "../support/mod.rs"]
mod support;

mod ending;
mod life;
mod model;
mod pool;
mod post;
mod world;

use std::io::Write;
use std::time::{Duration, Instant};

use support::resources::{assert_flat, assert_restored};
use support::{devices, setting};
use world::{Leaks, Stage};

/// The seeds of `count` walks, or as `RDMA_VERBS_SEED` and `RDMA_VERBS_WALKS` say.
fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let (first, count) = (setting("RDMA_VERBS_SEED").unwrap_or(1), setting("RDMA_VERBS_WALKS").unwrap_or(count));
    // Past the test harness, whose copy of the output a crash would lose.
    std::io::stderr().write_all(format!("(seeds from {first}) ").as_bytes()).unwrap();
    (0..count).map(move |at| first.wrapping_add(at))
}

#[test]
fn every_buffer_comes_back_once_and_then_stays_as_it_is() {
    for device in devices() {
        assert_restored(|| {
            let mut stage = Stage::new(&device);
            seeds(6).for_each(|seed| stage.walk(seed, Leaks::Never));
            if setting("RDMA_VERBS_WALKS").is_none() {
                stage.assert_covered();
            }
        });
    }
}

#[test]
fn forgotten_handles_lose_only_their_own_buffers() {
    for device in devices() {
        let mut stage = Stage::new(&device);
        seeds(2).for_each(|seed| stage.walk(seed, Leaks::Sometimes));
    }
}

#[test]
#[ignore = "scripts/soak runs it"]
fn soak() {
    let devices = devices();
    let length = Duration::from_secs(setting("RDMA_VERBS_SOAK_SECONDS").unwrap_or(60)) / devices.len() as u32;
    for device in devices {
        assert_restored(|| {
            let (mut stage, mut seeds, start, mut walks) = (Stage::new(&device), seeds(u64::MAX), Instant::now(), 0);
            assert_flat(&format!("walks on {}", device.name), 4, || {
                stage.walk(seeds.next().unwrap(), Leaks::Never);
                walks += 1;
                walks < 6 || start.elapsed() < length
            });
            println!("{walks} walks in {:.0?}", start.elapsed());
            stage.assert_covered();
        });
    }
}
