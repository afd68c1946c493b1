//! The objects of one walk, and the threads that step among them.
//!
//! Locks are taken in the order of [`World`]'s fields, and within a list by index.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use rdma_verbs::{Access, CmId, Completion, Context, Cq, Features, Loan, Pd, RecvQueue, SendQueue, Shared, Srq};

use crate::model::{CqId, Model, QpId, SrqId};
use crate::pool::{NOISE, Pool};
use crate::support::TestDevice;
use crate::support::path::direct;

const STEPS: usize = 1500;

/// Whether a walk may `mem::forget` what it would otherwise drop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaks {
    Never,
    Sometimes,
}

/// What the walks on one device share.
pub struct Stage {
    context: Context,
    listener: Mutex<CmId>,
    tally: BTreeMap<String, u64>,
}

/// A place for an object, which the model knows by the number beside it.
pub type Place<T> = Mutex<Option<(T, usize)>>;

/// The parts of one queue pair, each of which comes and goes by itself.
#[derive(Default)]
pub struct Site {
    pub send: Place<SendQueue>,
    pub recv: Place<RecvQueue>,
    pub id: Place<CmId>,
    pub loan: Place<Loan>,
}

pub struct World<'a> {
    pub listener: &'a Mutex<CmId>,
    pub sites: [Site; 6],
    pub cqs: [Place<Cq>; 3],
    pub srq: Place<Srq>,
    pub model: Mutex<Model>,
    pub pool: Mutex<Pool>,
    /// The last steps, to print after a failure.
    trail: Mutex<VecDeque<(usize, &'static str)>>,
    pub pd: Pd,
    /// Holds [`NOISE`] throughout: every WRITE carries the bytes that are there already.
    pub target: Shared,
    /// For atomics, where the device has them.
    pub counter: Option<Shared>,
    pub leaks: Leaks,
}

/// After one thread's panic the others stop here.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|_| resume_unwind(Box::new("another thread failed")))
}

/// Whether the device has these features, and the path under test serves them.
fn serves(context: &Context, features: Features) -> bool {
    let is_refused =
        direct() && features.intersects(Features::SRQ | Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2);
    context.capabilities().has(features) && !is_refused
}

impl Stage {
    pub fn new(device: &TestDevice) -> Self {
        let listener = Mutex::new(CmId::listening(device.fresh_address()).unwrap());
        Self { context: device.open(), listener, tally: BTreeMap::new() }
    }

    /// One walk: an odd seed's has three threads, and an even seed's one.
    pub fn walk(&mut self, seed: u64, leaks: Leaks) {
        let world = World::new(&self.context, &self.listener, leaks);
        let (mut rng, threads) = (Rng::with_seed(seed), if seed % 2 == 1 { 3 } else { 1 });
        let violence = [1, 3, 10][rng.usize(..3)];
        let walked = catch_unwind(AssertUnwindSafe(|| {
            std::thread::scope(|scope| {
                for thread in 0..threads {
                    let (world, mut rng) = (&world, rng.fork());
                    scope.spawn(move || (0..STEPS / threads).for_each(|_| world.step(thread, &mut rng, violence)));
                }
            });
            world.end(&mut rng);
        }));
        if walked.is_err() {
            panic!(
                "a walk failed on {}; repeat it with RDMA_VERBS_SEED={seed} RDMA_VERBS_WALKS=1. Its last steps, by \
                 thread: {:?}",
                self.context.name(),
                lock(&world.trail)
            );
        }
        for (what, count) in &lock(&world.model).tally {
            *self.tally.entry(what.clone()).or_default() += count;
        }
    }

    /// A walk that never got anywhere would pass too.
    pub fn assert_covered(&self) {
        println!("{}: {:?}", self.context.name(), self.tally);
        let always = [
            "Recv done",
            "Recv failed",
            "Send done",
            "unsignalled Send done",
            "unsignalled Write done",
            "ended a run",
            "Read done",
            "refused as QueueFull",
            "refused as QpFailed",
            "refused as NotConnected",
            "connected through rdma_cm",
            "detached in flight",
        ];
        let optional = [
            (Features::SRQ, "shared Recv done"),
            (Features::ATOMICS, "FetchAdd done"),
            (Features::WINDOWS_TYPE_2, "Lend done"),
            (Features::CONNECT_BY_HAND, "connected by hand"),
            (Features::CONNECT_BY_HAND, "reset"),
        ];
        let offered = optional.into_iter().filter(|(feature, _)| serves(&self.context, *feature));
        for what in always.into_iter().chain(offered.map(|(_, what)| what)) {
            assert!(self.tally.contains_key(what), "no walk got to {what:?}");
        }
    }
}

impl<'a> World<'a> {
    fn new(context: &Context, listener: &'a Mutex<CmId>, leaks: Leaks) -> Self {
        let pd = context.alloc_pd().unwrap();
        let target = pd.alloc_shared(NOISE.len(), Access::REMOTE_READ | Access::REMOTE_WRITE).unwrap();
        target.write_at(0, &NOISE).unwrap();
        let atomics = context.capabilities().has(Features::ATOMICS);
        Self {
            listener,
            sites: Default::default(),
            cqs: Default::default(),
            srq: Place::default(),
            model: Mutex::default(),
            pool: Mutex::new(Pool::new(&pd)),
            trail: Mutex::default(),
            target,
            counter: atomics.then(|| pd.alloc_shared(8, Access::REMOTE_ATOMIC).unwrap()),
            pd,
            leaks,
        }
    }

    pub fn model(&self) -> MutexGuard<'_, Model> {
        lock(&self.model)
    }

    pub fn has(&self, features: Features) -> bool {
        serves(self.pd.context(), features)
    }

    pub fn site(&self, rng: &mut Rng) -> &Site {
        &self.sites[rng.usize(..self.sites.len())]
    }

    pub fn cq(&self, rng: &mut Rng) -> &Place<Cq> {
        &self.cqs[rng.usize(..self.cqs.len())]
    }

    pub fn forgets(&self, rng: &mut Rng) -> bool {
        self.leaks == Leaks::Sometimes && rng.u8(..4) == 0
    }

    /// Takes one step. `violence` weighs those that break something.
    fn step(&self, thread: usize, rng: &mut Rng, violence: u32) {
        type Step<'a> = fn(&World<'a>, &mut Rng);
        let steps: [(u32, &str, Step<'a>); 19] = [
            (200, "post", Self::post),
            (60, "batch", Self::batch),
            (150, "receive", Self::receive),
            (40, "shared receive", Self::receive_shared),
            (200, "poll", Self::poll),
            (30, "loan", Self::loan),
            (30, "create a queue", Self::create_queue),
            (60, "create a queue pair", Self::create_qp),
            (80, "connect", Self::connect),
            (10, "read events", Self::read_events),
            (2 * violence, "fail", Self::fail),
            (2 * violence, "reset", Self::reset),
            (violence, "disconnect", Self::disconnect),
            (violence, "post badly", Self::post_badly),
            (2 * violence, "drop a send half", |world, rng| world.drop_half(&world.site(rng).send, rng)),
            (2 * violence, "drop a receive half", |world, rng| world.drop_half(&world.site(rng).recv, rng)),
            (violence, "drop an identifier", |world, rng| world.drop_id(&world.site(rng).id, rng)),
            (1, "drop a completion queue", |world, rng| world.drop_cq(world.cq(rng), rng)),
            (1, "close the shared queue", Self::close_srq),
        ];
        let mut pick = rng.u32(..steps.iter().map(|step| step.0).sum::<u32>());
        let is_picked = |step: &(u32, _, _)| pick.checked_sub(step.0).map(|rest| pick = rest).is_none();
        let (_, name, step) = steps.into_iter().find(is_picked).unwrap();
        let mut trail = lock(&self.trail);
        if trail.len() == 30 {
            trail.pop_front();
        }
        trail.push_back((thread, name));
        drop(trail);
        step(self, rng);
    }

    /// Takes some or all of a batch, and drops or forgets the rest.
    fn poll(&self, rng: &mut Rng) {
        let Some((cq, id)) = &mut *lock(self.cq(rng)) else { return };
        let mut batch = match rng.u8(..8) {
            0 => cq.wait(Duration::from_micros(200)),
            1 => cq.wait(Duration::ZERO),
            _ => cq.poll(),
        }
        .unwrap();
        let most = if rng.bool() { usize::MAX } else { rng.usize(..4) };
        batch.by_ref().take(most).for_each(|done| self.complete(*id, done));
        if rng.bool() {
            #[allow(clippy::forget_non_drop, reason = "nothing may be lost should it get a `Drop`")]
            std::mem::forget(batch);
        }
    }

    pub fn complete(&self, cq: CqId, done: Completion) {
        let sink = self.model().completed(cq, &done);
        let mut pool = lock(&self.pool);
        done.into_bufs().for_each(|buf| pool.put(buf));
        sink.into_iter().for_each(|sink| pool.put_sink(sink));
    }

    /// Waits until no thread is between taking a completion and telling the model.
    pub fn catch_up(&self) {
        self.cqs.iter().for_each(|cq| drop(lock(cq)));
    }

    /// Does something that ends `qp`.
    pub fn stop(&self, qp: QpId, end: impl FnOnce()) {
        self.model().harm(qp);
        end();
        self.model().qps[qp].stopped = true;
    }

    pub fn srq_is_reachable(&self, srq: SrqId) -> bool {
        let model = self.model();
        model.srqs[srq].cqs.iter().all(|&cq| model.cqs[cq])
    }
}
