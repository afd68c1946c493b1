//! The crate's layers behind one interface, so that each meets the same faults.

use std::net::SocketAddr;
use std::time::Duration;

use rdma_verbs::Result;

use crate::support::{TestDevice, fresh_port};
use crate::{sockets, verbs};

/// One end of a connection. A peer that has gone is an error.
pub trait Talk: Send {
    fn send(&mut self, message: &[u8]) -> Result<()>;
    /// Receives a message that should have `len` bytes.
    fn recv(&mut self, len: usize) -> Result<Vec<u8>>;
    fn close(self: Box<Self>) -> Result<()>;
    /// Waits for the peer to close.
    fn await_close(self: Box<Self>) -> Result<()>;
}

pub type Talker = Box<dyn Talk>;

/// Waits so long for the next client.
pub type Acceptor = Box<dyn FnMut(Duration) -> Result<Talker> + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Verbs,
    Connection,
    Stream,
}

impl Layer {
    pub const ALL: [Self; 3] = [Self::Verbs, Self::Connection, Self::Stream];
}

/// A limit that is meant to run out. A test shortens only the limits that should report its fault.
pub const SHORT: Duration = Duration::from_secs(2);

/// How long one end waits.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub handshake: Duration,
    /// For a sign of life from the peer's device.
    pub silence: Duration,
    /// In any one call.
    pub call: Duration,
}

impl Limits {
    /// Where nothing should run out. Connecting over a lossy link waits seconds for each loss.
    pub const TOLERANT: Self = {
        let long = Duration::from_secs(120);
        Self { handshake: long, silence: long, call: long }
    };
}

/// A layer on a device, with an address of its own.
#[derive(Clone, Debug)]
pub struct Case {
    pub layer: Layer,
    pub device: String,
    pub address: SocketAddr,
}

impl Case {
    pub fn on_fresh_port(&self) -> Self {
        Self { address: SocketAddr::new(self.address.ip(), fresh_port()), ..self.clone() }
    }

    pub fn listen(&self, limits: Limits) -> Result<Acceptor> {
        match self.layer {
            Layer::Verbs => verbs::listen(self.address, limits),
            layer => sockets::listen(layer, self.address, limits),
        }
    }

    pub fn connect(&self, limits: Limits) -> Result<Talker> {
        match self.layer {
            Layer::Verbs => verbs::connect(self.address, limits),
            layer => sockets::connect(layer, self.address, limits),
        }
    }
}

/// Every layer on each of `devices`.
pub fn cases(devices: &[TestDevice]) -> Vec<Case> {
    let case =
        |device: &TestDevice, layer| Case { layer, device: device.name.clone(), address: device.fresh_address() };
    devices.iter().flat_map(|device| Layer::ALL.map(|layer| case(device, layer))).collect()
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} on {}", self.layer, self.device)
    }
}

/// Works on all `items` at once, since most faults are mostly waiting. A panic names its item.
pub fn at_once<T: Send, R: Send>(
    items: impl IntoIterator<Item = (Case, T)>,
    work: impl Fn(&Case, T) -> R + Sync,
) -> Vec<(Case, R)> {
    std::thread::scope(|scope| {
        let start = |(case, item): (Case, T)| {
            let (thread, work) = (std::thread::Builder::new().name(case.to_string()), &work);
            let run = move || {
                let result = work(&case, item);
                (case, result)
            };
            thread.spawn_scoped(scope, run).unwrap()
        };
        let threads: Vec<_> = items.into_iter().map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// [`at_once`], for the cases alone.
pub fn each<R: Send>(cases: Vec<Case>, work: impl Fn(&Case) -> R + Sync) -> Vec<(Case, R)> {
    at_once(cases.into_iter().map(|case| (case, ())), |case, ()| work(case))
}
