//! Two connected queue pairs in one process, and ways to wait for what they do.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use rdma_verbs::{Buf, CmId, Completion, Context, Cq, Fields, Pd, Qp, QpBuilder};

use super::TestDevice;

/// Long enough for anything that should happen at all, on a loaded machine under emulation.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// One end of a connection, with a domain and a completion queue of its own.
pub struct End {
    pub qp: Qp,
    pub cq: Cq,
    pub pd: Pd,
    pub id: CmId,
}

impl End {
    pub fn new(id: CmId, settings: impl Fn(QpBuilder) -> QpBuilder) -> Self {
        let context = id.context().unwrap();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.cq(1024).build().unwrap());
        let qp = settings(pd.qp()).build(&cq, &cq).unwrap();
        Self { qp, cq, pd, id }
    }

    /// A buffer that holds `bytes`.
    pub fn buf(&self, bytes: &[u8]) -> Buf {
        buf(&self.pd, bytes)
    }

    /// The next completion, whatever its status.
    pub fn next(&mut self) -> Completion {
        next(&mut self.cq)
    }

    /// The next completion, which must be a success.
    pub fn done(&mut self) -> Completion {
        let done = self.next();
        done.status().unwrap();
        done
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
            let end = End::new(listener.next_request(PATIENCE).unwrap().expect("no request came"), server);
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

pub fn next<F: Fields>(cq: &mut Cq<F>) -> Completion<F> {
    cq.wait(PATIENCE).unwrap().next().expect("no completion came")
}

/// Bytes in which a shift or a repeat shows.
pub fn pattern(len: usize, seed: u8) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8 ^ (at / 251) as u8 ^ seed).collect()
}

/// Waits until `condition` holds.
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "waited in vain until {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}
