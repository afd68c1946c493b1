//! Connected pairs, and what else the tests of this binary share.

use std::fmt::Debug;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use fastrand::Rng;
use rdma_verbs::{Access, Connection, ConnectionOptions, ErrorKind, Frozen, Listener, Pd, Protocol, Shared};
use rustix::event::epoll;

use crate::support::TestDevice;
pub use crate::support::pair::{PATIENCE, eventually, pattern};

/// For a wait that is meant to time out.
pub const BRIEF: Duration = Duration::from_millis(30);

/// The defaults, with time limits that a loaded machine meets.
pub fn options() -> ConnectionOptions {
    let options = ConnectionOptions::new().connect_timeout(PATIENCE).peer_timeout(2 * PATIENCE).linger(PATIENCE);
    if crate::support::path::direct() { options.direct() } else { options }
}

pub fn listen(device: &TestDevice, options: &ConnectionOptions) -> Listener {
    Listener::bind_with(device.fresh_address(), options).unwrap()
}

/// A client and a server whose calls fail rather than hang.
pub fn connect(listener: &Listener, options: &ConnectionOptions) -> (Connection, Connection) {
    let ends = both(
        || Connection::connect_with(listener.local_addr(), options).unwrap(),
        || listener.accept_timeout(PATIENCE).unwrap(),
    );
    for end in [&ends.0, &ends.1] {
        end.set_recv_timeout(PATIENCE);
        end.set_send_timeout(PATIENCE);
    }
    ends
}

pub fn pair_with(device: &TestDevice, options: &ConnectionOptions) -> (Connection, Connection) {
    connect(&listen(device, options), options)
}

pub fn pair(device: &TestDevice) -> (Connection, Connection) {
    pair_with(device, &options())
}

/// Runs `here` on this thread, and `there` on another.
pub fn both<A, B: Send>(here: impl FnOnce() -> A, there: impl FnOnce() -> B + Send) -> (A, B) {
    std::thread::scope(|scope| {
        let there = scope.spawn(there);
        (here(), there.join().unwrap())
    })
}

/// Runs `test` on a runtime with one thread, and fails it rather than hang.
#[cfg(feature = "tokio")]
pub fn block_on<T>(test: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(4 * PATIENCE, test).await.expect("the test hangs") })
}

#[cfg(feature = "tokio")]
pub async fn task_pair(device: &TestDevice, options: &ConnectionOptions) -> [rdma_verbs::tokio::Connection; 2] {
    let listener = rdma_verbs::tokio::Listener::bind_with(device.fresh_address(), options).await.unwrap();
    let client = rdma_verbs::tokio::Connection::connect_with(listener.local_addr(), options);
    tokio::try_join!(client, listener.accept()).unwrap().into()
}

/// Receives a message, which must be `expected`.
#[track_caller]
pub fn expect(connection: &Connection, expected: &[u8]) {
    let message = connection.recv().unwrap().expect("the peer closed");
    assert!(*message == *expected, "{connection:?} got {message:?}, for one of {} bytes", expected.len());
}

/// Checks an error's kind, and that its text has `words`.
#[track_caller]
pub fn fails<T: Debug>(result: rdma_verbs::Result<T>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} is not {kind:?} with {words:?}");
}

/// Likewise for a stream's.
#[track_caller]
pub fn io_fails<T: Debug>(result: std::io::Result<T>, kind: std::io::ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?} is not {kind:?} with {words:?}");
}

/// Checks the error of a call whose request the peer's device has refused. iWARP only ends the connection.
#[track_caller]
pub fn refused<T: Debug>(device: &TestDevice, result: rdma_verbs::Result<T>) {
    match device.open().capabilities().protocol {
        Protocol::IWARP => fails(result, ErrorKind::Disconnected, "a device refused a READ or WRITE"),
        _ => fails(result, ErrorKind::RemoteAccess, "remote access error"),
    }
}

pub fn frozen(pd: &Pd, bytes: &[u8]) -> Frozen {
    pd.register(bytes.to_vec()).unwrap().freeze(Access::empty()).unwrap()
}

/// A region that the peer can read and write.
pub fn shared(pd: &Pd, len: usize) -> Shared {
    pd.alloc_shared(len, Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap()
}

pub fn contents(region: &Shared, range: std::ops::Range<usize>) -> Vec<u8> {
    let mut bytes = vec![0; range.len()];
    region.read_at(range.start, &mut bytes).unwrap();
    bytes
}

/// `RDMA_VERBS_SEED` takes other seeds, as `7` or `1..=100`. A failing test prints the last.
pub fn seeds() -> impl Iterator<Item = Rng> {
    let chosen = std::env::var("RDMA_VERBS_SEED").ok().map(|seeds| {
        let (first, last) = seeds.split_once("..=").unwrap_or((&seeds, &seeds));
        first.parse().unwrap()..=last.parse().unwrap()
    });
    chosen.unwrap_or(1..=3).inspect(|seed| println!("RDMA_VERBS_SEED={seed}")).map(Rng::with_seed)
}

/// Every order of magnitude up to `most` is as likely as any other.
pub fn any_size(rng: &mut Rng, most: usize) -> usize {
    let bound = 1 << rng.u32(..=most.next_power_of_two().ilog2());
    rng.usize(..=most.min(bound))
}

/// `None` if the call would block.
#[track_caller]
pub fn now<T>(result: rdma_verbs::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        result => Some(result.unwrap()),
    }
}

/// An epoll set.
pub struct Poller(OwnedFd, epoll::EventFlags);

impl Poller {
    pub fn new(edge_triggered: bool) -> Self {
        let trigger = if edge_triggered { epoll::EventFlags::ET } else { epoll::EventFlags::empty() };
        Self(epoll::create(epoll::CreateFlags::CLOEXEC).unwrap(), epoll::EventFlags::IN | trigger)
    }

    pub fn add(&self, fd: impl AsFd, key: usize) {
        epoll::add(&self.0, fd, epoll::EventData::new_u64(key as u64), self.1).unwrap();
    }

    /// The keys of those that are readable.
    #[track_caller]
    pub fn wait(&self) -> Vec<usize> {
        let mut events = Vec::with_capacity(64);
        let timeout = PATIENCE.try_into().unwrap();
        epoll::wait(&self.0, rustix::buffer::spare_capacity(&mut events), Some(&timeout)).unwrap();
        assert!(!events.is_empty(), "no descriptor became readable");
        events.iter().map(|event| { event.data }.u64() as usize).collect()
    }
}
