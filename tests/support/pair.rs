//! Two connected queue pairs in one process, and ways to wait for what they do.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rdma_verbs::{
    Access, Attached, Buf, CmId, Completion, Connected, Context, Cq, DeviceEvent, DeviceEventKind, DeviceEvents, Error,
    ErrorKind, Features, Fields, Mtu, Pd, Qp, QpBuilder, QpControl, Refused, Reliable, Shared, Transport,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::path::OnPath;
use super::{TestDevice, devices, in_lab};

/// Long enough for anything that should happen at all, on a loaded machine under emulation.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// One end of a connection, with a domain and a completion queue of its own.
pub struct End<T: Transport = Reliable, Id = CmId> {
    pub qp: Qp<T>,
    pub cq: Cq,
    pub pd: Pd,
    pub id: Id,
}

/// An end that has no identifier.
pub type Node<T = Reliable> = End<T, ()>;

impl End {
    pub fn new(id: CmId, settings: impl Fn(QpBuilder) -> QpBuilder) -> Self {
        let context = id.context().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.test_cq(1024).build().unwrap());
        let qp = settings(pd.qp()).build(&cq, &cq).unwrap();
        Self { qp, cq, pd, id }
    }
}

impl<T: Transport, Id> End<T, Id> {
    /// A remotely writable region of `len` zeros, which every device can READ into.
    pub fn sink(&self, len: usize) -> Attached<Shared> {
        self.qp.attach(&self.pd.alloc_shared(len, Access::REMOTE_WRITE).unwrap()).unwrap()
    }

    /// A region that holds `bytes`.
    pub fn shared(&self, bytes: &[u8], access: Access) -> Shared {
        let region = self.pd.alloc_shared(bytes.len(), access).unwrap();
        region.write_at(0, bytes).unwrap();
        region
    }

    /// A buffer that holds `bytes`.
    pub fn buf(&self, bytes: &[u8]) -> Buf {
        buf(&self.pd, bytes)
    }

    /// The next completion, whatever its status.
    #[track_caller]
    pub fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }

    /// The next completion, which must be a success.
    #[track_caller]
    pub fn done(&mut self) -> Completion {
        let done = self.next();
        done.status().unwrap();
        done
    }

    /// Waits for a success whose contents do not matter.
    #[track_caller]
    pub fn succeeds(&mut self) {
        drop(self.done());
    }
}

impl TestDevice {
    pub fn open(&self) -> Context {
        Context::open(&self.name).unwrap()
    }

    /// A client and a server with the default settings.
    pub fn pair(&self) -> (End, End) {
        self.pair_with(|builder| builder)
    }

    pub fn pair_with(&self, settings: impl Fn(QpBuilder) -> QpBuilder + Sync) -> (End, End) {
        connect(self.fresh_address(), &settings, &settings)
    }
}

/// Connects a client and a server through rdma_cm.
pub fn connect(
    address: SocketAddr,
    client: impl Fn(QpBuilder) -> QpBuilder,
    server: impl Fn(QpBuilder) -> QpBuilder + Send,
) -> (End, End) {
    let listener = CmId::listening(address).unwrap();
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            let end = End::new(listener.next_request(PATIENCE).unwrap(), server);
            end.id.accept(&end.qp, &[], PATIENCE).unwrap();
            end
        });
        let end = End::new(CmId::resolved(address, PATIENCE).unwrap(), client);
        end.id.connect(&end.qp, &[], PATIENCE).unwrap();
        (end, server.join().unwrap())
    })
}

/// A buffer that holds `bytes`, in a region of its own.
pub fn buf(pd: &Pd, bytes: &[u8]) -> Buf {
    let mut buf = pd.alloc(bytes.len().max(1)).unwrap().into_buf().unwrap();
    buf.set(bytes).unwrap();
    buf
}

#[track_caller]
pub fn next<F: Fields>(cq: &mut Cq<F>) -> Completion<F> {
    cq.wait(PATIENCE).unwrap().next().expect("no completion came")
}

/// The completions that end the next `requests` requests, signalled or not.
#[track_caller]
pub fn ended(cq: &mut Cq, mut requests: u32) -> Vec<Completion> {
    let mut all = Vec::new();
    while requests > 0 {
        let done = next(cq);
        requests = requests.checked_sub(done.requests()).expect("more requests ended than were posted");
        all.push(done);
    }
    all
}

/// Bytes in which a shift or a repeat shows.
pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 ^ (at / 251) as u8 ^ seed).collect()
}

/// Waits until `condition` holds.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A queue pair that is not connected.
pub fn node<T: Transport>(context: &Context, settings: impl FnOnce(QpBuilder) -> QpBuilder<T>) -> Node<T> {
    let (pd, cq) = (context.alloc_pd().unwrap(), context.test_cq(1024).build().unwrap());
    End { qp: settings(pd.qp()).build(&cq, &cq).unwrap(), cq, pd, id: () }
}

/// Connects two queue pairs by exchanging their endpoints.
pub fn by_hand<T: Connected>(a: &QpControl<T>, b: &QpControl<T>) {
    a.connect(&b.endpoint().unwrap()).unwrap();
    b.connect(&a.endpoint().unwrap()).unwrap();
}

/// Checks two connected queue pairs, one on a port with MTU 4096 and one on a port with MTU 1024.
#[track_caller]
pub fn assert_both_use_the_lower_mtu(wide: &mut Node, narrow: &mut Node) {
    assert_eq!([&wide, &narrow].map(|end| end.pd.context().port(1).unwrap().mtu), [Mtu::B4096, Mtu::B1024]);
    assert_eq!([&wide, &narrow].map(|end| end.qp.query().unwrap().mtu), [Mtu::B1024; 2]);
    let data = pattern(1 << 20, 1);
    narrow.qp.recv(narrow.buf(&vec![0; data.len()]), 0).unwrap();
    wide.qp.send(wide.buf(&data), 0).unwrap();
    assert!(bytes(&narrow.done()) == data);
}

impl TestDevice {
    /// Connects two queue pairs that exist already through rdma_cm, for as long as the identifiers are kept.
    #[must_use]
    pub fn link(&self, client: &QpControl, server: &QpControl) -> [CmId; 2] {
        let address = self.fresh_address();
        let listener = CmId::listening(address).unwrap();
        let id = CmId::resolved(address, PATIENCE).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| id.connect(client, &[], PATIENCE).unwrap());
            let request = listener.next_request(PATIENCE).unwrap();
            request.accept(server, &[], PATIENCE).map(|()| request)
        })
        .map(|request| [id, request])
        .unwrap()
    }

    pub fn has(&self, features: Features) -> bool {
        self.open().capabilities().has(features)
    }
}

/// The devices that have `features`. In the guest rxe must be one, so that a lost flag does not turn tests off;
/// `tests/mlx5` holds the model to its flags.
pub fn devices_with(features: Features) -> Vec<TestDevice> {
    let found: Vec<_> = devices().into_iter().filter(|device| device.has(features)).collect();
    assert!(!found.is_empty() || !in_lab(), "no device has {features:?}");
    found
}

pub fn devices_without(features: Features) -> Vec<TestDevice> {
    devices().into_iter().filter(|device| !device.has(features)).collect()
}

/// The bytes of a completion's buffers, one after another.
pub fn bytes<F>(done: &Completion<F>) -> Vec<u8> {
    done.bufs().iter().flat_map(|buf| buf.iter().copied()).collect()
}

pub fn contents(region: &Shared) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read_at(0, &mut bytes).unwrap();
    bytes
}

/// Whether `fd` is readable, or becomes so within `timeout`.
pub fn readable(fd: impl AsFd, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::try_from(timeout).unwrap())).unwrap() == 1
}

/// The next event of that kind.
#[track_caller]
pub fn event(events: &DeviceEvents, kind: DeviceEventKind) -> DeviceEvent {
    let found = std::iter::from_fn(|| events.wait(PATIENCE).unwrap()).find(|event| event.kind == kind);
    found.unwrap_or_else(|| panic!("no {kind:?} came"))
}

/// An [`Error`], alone or with what was handed back.
pub trait Failure {
    fn error(&self) -> &Error;
}

impl Failure for Error {
    fn error(&self) -> &Error {
        self
    }
}

impl<T> Failure for Refused<T> {
    fn error(&self) -> &Error {
        &self.error
    }
}

/// The failure in `result`, which must be of that kind and have each of `words` in its message.
#[track_caller]
pub fn fails<T, E: Failure>(result: Result<T, E>, kind: ErrorKind, words: &[&str]) -> E {
    let Err(failure) = result else { panic!("expected {kind:?} with {words:?}, but the call succeeded") };
    let (error, message) = (failure.error(), failure.error().to_string());
    assert!(
        error.kind() == kind && words.iter().all(|word| message.contains(word)),
        "expected {kind:?} with {words:?}, but got {error:?}"
    );
    failure
}
