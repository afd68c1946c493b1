//! What only the mlx5 provider over the model can show: features that the soft devices lack, and ordered faults.

// scripts/test: direct=1
// scripts/test: on=model

#[path = "../support/mod.rs"]
mod support;

mod completions;
mod connections;
mod deployment;
mod differential;
mod direct;
mod ending;
mod fabrics;
mod hostile;
mod memory;
mod orders;
mod posting;
mod programs;
mod queue_pairs;
mod rings;
mod strictness;
mod xrc;

use std::time::Duration;

use rdma_verbs::{Cq, Fields, QpBuilder};

use crate::support::pair::{Node, by_hand, node};
use crate::support::{TestDevice, model};

/// A connected queue pair on `device`, and its peer on the other card of that fabric.
fn across(device: &TestDevice, settings: impl Fn(QpBuilder) -> QpBuilder) -> [Node; 2] {
    let ends = [device, &model::neighbour(device)].map(|device| node(&device.open(), &settings));
    by_hand(&ends[0].qp, &ends[1].qp);
    ends
}

#[track_caller]
fn stays_quiet<F: Fields>(cq: &mut Cq<F>) {
    assert!(cq.wait(Duration::from_millis(20)).unwrap().is_empty());
}
