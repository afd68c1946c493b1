//! AWS's EFA: rdma-core's efa provider over the model's EFA devices.
//!
//! WRITE needs rdma-core 46 or later. Under an older one, a test of it checks the error that says so.

// scripts/test: on=model
// scripts/test: direct=1

#[path = "../support/mod.rs"]
mod support;

mod datagrams;
mod device;
mod direct;
mod ending;
mod errors;
mod operations;
mod order;
mod programs;
#[cfg(feature = "cli")]
mod rverbs;
#[cfg(feature = "transfer")]
mod transfer;

use std::time::Duration;

use rdma_verbs::{Access, Context, Destination, ErrorKind, Features, QpBuilder, Request, Scalable};

use crate::support::model::{self, order};
use crate::support::pair::{Node, eventually, fails, node};

/// An SRD queue pair, and its destination for the other one.
struct Side {
    node: Node<Scalable>,
    peer: Destination,
}

impl std::ops::Deref for Side {
    type Target = Node<Scalable>;

    fn deref(&self) -> &Self::Target {
        &self.node
    }
}

fn open(number: u8) -> Context {
    Context::open(&format!("efa_{number}")).unwrap()
}

fn scalable(number: u8, settings: impl Fn(QpBuilder) -> QpBuilder) -> Node<Scalable> {
    node(&open(number), |builder| settings(builder).scalable())
}

/// Queue pairs on `efa_0` and `efa_1`.
fn pair_with(settings: impl Fn(QpBuilder) -> QpBuilder) -> [Side; 2] {
    let [a, b] = [0, 1].map(|number| scalable(number, &settings));
    let [to_b, to_a] = [(&a, &b), (&b, &a)].map(|(from, to)| destination(from, to));
    [Side { node: a, peer: to_b }, Side { node: b, peer: to_a }]
}

fn pair() -> [Side; 2] {
    pair_with(|builder| builder)
}

fn destination(from: &Node<Scalable>, to: &Node<Scalable>) -> Destination {
    from.qp.destination_of(&to.qp.endpoint().unwrap()).unwrap()
}

fn rdma_core_version() -> u32 {
    let version = std::process::Command::new("pkg-config").args(["--modversion", "libibverbs"]).output().unwrap();
    String::from_utf8(version.stdout).unwrap().split('.').nth(2).unwrap().parse().unwrap()
}

/// Whether rdma-core has WRITE. If not, this checks that a WRITE is refused with the reason.
fn has_write(side: &mut Side) -> bool {
    let has = side.pd.context().capabilities().has(Features::SCALABLE_WRITE);
    assert_eq!(has, rdma_core_version() >= 46);
    if !has {
        let write = Request::write(side.buf(b"x"), side.shared(b".", Access::REMOTE_WRITE).remote()).to(&side.peer);
        fails(side.node.qp.post(write), ErrorKind::Unsupported, &["efa_", "WRITE", "rdma-core 46"]);
    }
    has
}

/// Waits until so many of `efa_0`'s packets are held on the wire.
fn await_held(count: u64) {
    eventually("the packets to leave", || model::count("efa_0", None)["held"] == count);
}

#[track_caller]
fn stays_quiet(cq: &mut rdma_verbs::Cq) {
    assert!(cq.wait(Duration::from_millis(20)).unwrap().is_empty());
}

/// Whether libefa tells where the rings are, which the direct path needs.
fn has_rings() -> bool {
    rdma_core_version() >= 63
}
