//! The steps that post requests.

use fastrand::Rng;
use rdma_verbs::{Access, Attached, Batch, Buf, Bufs, Carries, ErrorKind, Features, Frozen, Gather, MwType, Op};
use rdma_verbs::{PostError, Reliable, RemoteSlice, Request, SendQueue, Shared};

use crate::model::{self, Owner, QpId};
use crate::pool::{CAPACITY, NOISE, address};
use crate::world::{World, lock};

/// A request's data other than buffers.
enum Data {
    Bufs,
    Inline(&'static [u8]),
    Source(Attached<Frozen>),
    Sink(Attached<Shared>),
}

/// A request for a send queue, without its buffers.
struct Plan {
    token: u64,
    op: Op,
    signalled: bool,
    /// Its part of [`NOISE`].
    bytes: (usize, usize),
    remote: RemoteSlice,
    data: Data,
    /// Whether the model keeps a READ's sink, to look at it. If not, only the queue keeps it alive.
    watched: bool,
}

/// A send queue, or a batch on one.
trait Door<'data> {
    fn put<O: 'data>(&mut self, request: Request<O, impl Gather + 'data>) -> Result<(), PostError>
    where
        Reliable: Carries<O>;
}

impl<'data> Door<'data> for SendQueue {
    fn put<O: 'data>(&mut self, request: Request<O, impl Gather + 'data>) -> Result<(), PostError>
    where
        Reliable: Carries<O>,
    {
        self.post(request)
    }
}

impl<'data> Door<'data> for Batch<'_, 'data, Reliable> {
    fn put<O: 'data>(&mut self, request: Request<O, impl Gather + 'data>) -> Result<(), PostError>
    where
        Reliable: Carries<O>,
    {
        self.push(request)
    }
}

impl Plan {
    fn put<'data>(&'data self, door: &mut impl Door<'data>, bufs: Bufs) -> Result<(), PostError> {
        let Self { token, remote, .. } = *self;
        match (&self.data, self.op) {
            (Data::Bufs, Op::Read) => door.put(Request::read(bufs, remote).token(token)),
            (Data::Bufs, Op::FetchAdd) => door.put(Request::fetch_add(bufs, remote, 1).token(token)),
            (Data::Sink(sink), _) => door.put(Request::read(sink.span(..)?, remote).token(token)),
            (Data::Bufs, _) => self.put_outgoing(door, bufs),
            (Data::Inline(bytes), _) => self.put_outgoing(door, *bytes),
            (Data::Source(source), _) => self.put_outgoing(door, source.span(..)?),
        }
    }

    fn put_outgoing<'data>(&self, door: &mut impl Door<'data>, data: impl Gather + 'data) -> Result<(), PostError> {
        match self.op {
            Op::Send => door.put(Request::send(data).token(self.token).signalled(self.signalled)),
            _ => door.put(Request::write(data, self.remote).token(self.token).signalled(self.signalled)),
        }
    }
}

impl World<'_> {
    fn take_buf(&self) -> Buf {
        lock(&self.pool).take()
    }

    pub fn post(&self, rng: &mut Rng) {
        let Some((queue, qp)) = &mut *lock(&self.site(rng).send) else { return };
        let op = self.choose_op(*qp, rng);
        let (plan, bufs) = self.plan(queue, op, rng);
        self.submit(*qp, &plan, bufs, queue);
        self.detach(plan);
    }

    pub fn batch(&self, rng: &mut Rng) {
        let Some((queue, qp)) = &mut *lock(&self.site(rng).send) else { return };
        let (plans, bufs): (Vec<_>, Vec<_>) =
            (0..rng.u8(..6)).map(|_| self.plan(queue, self.choose_op(*qp, rng), rng)).unzip();
        let has_stopped = self.model().qps[*qp].stopped;
        self.model().qps[*qp].in_batch = !has_stopped;
        let pushed = queue.batch(|batch| {
            plans.iter().zip(bufs).for_each(|(plan, bufs)| self.submit(*qp, plan, bufs, batch));
            Ok(())
        });
        self.model().qps[*qp].in_batch = false;
        pushed.expect("the provider refused a request that the crate had checked");
        plans.into_iter().for_each(|plan| self.detach(plan));
    }

    /// Posts a request that the peer will refuse, or that reaches into a loan whatever has become of that.
    pub fn post_badly(&self, rng: &mut Rng) {
        let lent = lock(&self.site(rng).loan).as_ref().map(|(loan, _)| loan.remote());
        let Some((queue, qp)) = &mut *lock(&self.site(rng).send) else { return };
        let (mut plan, bufs) = self.plan(queue, Op::Write, rng);
        plan.remote = lent.unwrap_or(RemoteSlice::new(8, CAPACITY, self.target.remote().rkey()).unwrap());
        self.model().harm(*qp);
        self.submit(*qp, &plan, bufs, queue);
    }

    /// A send only if the peer has a receive for it, which is then spoken for.
    fn choose_op(&self, qp: QpId, rng: &mut Rng) -> Op {
        let mut model = self.model();
        match (rng.u8(..10), model.qps[qp].peer) {
            (0..2, _) => Op::Read,
            (2, _) if self.counter.is_some() => Op::FetchAdd,
            (4.., None) => Op::Send,
            (4.., Some(peer)) if *model.credits(peer) > 0 => {
                *model.credits(peer) -= 1;
                Op::Send
            }
            _ => Op::Write,
        }
    }

    fn plan(&self, queue: &SendQueue, op: Op, rng: &mut Rng) -> (Plan, Bufs) {
        let (token, form) = (self.model().new_token(), rng.u8(..8));
        let into_sink = op == Op::Read && (form < 4 || !self.has(Features::READ_INTO_BUF));
        let len = match op {
            Op::FetchAdd => 8,
            _ if into_sink => rng.usize(8..=8 * CAPACITY),
            _ if form == 0 => rng.usize(8..=queue.max_inline()),
            _ if rng.bool() => rng.usize(8..256),
            _ => rng.usize(8..=CAPACITY),
        };
        let offset = token as usize;
        let noise = &NOISE[offset..][..len];
        let mut remote = self.target.remote().slice(offset..offset + len).unwrap();
        let mut bufs = Vec::new();
        let data = match op {
            _ if into_sink => {
                Data::Sink(queue.attach(&self.pd.alloc_shared(len, Access::REMOTE_WRITE).unwrap()).unwrap())
            }
            Op::Read | Op::FetchAdd => {
                bufs.push(self.take_buf());
                bufs[0].set_len(len).unwrap();
                remote = self.counter.as_ref().filter(|_| op == Op::FetchAdd).map_or(remote, Shared::remote);
                Data::Bufs
            }
            _ if form == 0 => Data::Inline(noise),
            _ if form == 1 => {
                let frozen = self.pd.register(noise.to_vec()).unwrap().freeze(Access::empty()).unwrap();
                Data::Source(queue.attach(&frozen).unwrap())
            }
            _ => {
                for piece in noise.chunks(if form < 4 { rng.usize(len.div_ceil(3)..=len) } else { len }) {
                    bufs.push(self.take_buf());
                    bufs.last_mut().unwrap().set(piece).unwrap();
                }
                Data::Bufs
            }
        };
        let signalled = !matches!(op, Op::Send | Op::Write) || rng.bool();
        let plan = Plan { token, op, signalled, bytes: (offset, len), remote, data, watched: rng.u8(..4) > 0 };
        (plan, bufs.into_iter().collect())
    }

    fn submit<'data>(&self, qp: QpId, plan: &'data Plan, bufs: Bufs, door: &mut impl Door<'data>) {
        let mut request = model::Request::new(Owner::Qp(qp), plan.op);
        (request.signalled, request.bytes) = (plan.signalled, plan.bytes);
        if let (Data::Sink(sink), true) = (&plan.data, plan.watched) {
            request.sink = Some(Shared::clone(sink));
        }
        self.track(plan.token, request, bufs, |bufs| plan.put(door, bufs));
    }

    /// Posts with the model watching, and says whether the request was taken.
    fn track(
        &self,
        token: u64,
        mut request: model::Request,
        bufs: Bufs,
        post: impl FnOnce(Bufs) -> Result<(), PostError>,
    ) -> bool {
        request.bufs = bufs.iter().map(address).collect();
        let ticket = self.model().enter(token, request);
        let Err(refusal) = post(bufs) else {
            self.model().accepted(&ticket);
            return true;
        };
        self.model().refused(&ticket, &refusal.error, &refusal.value.iter().map(address).collect::<Vec<_>>());
        refusal.value.for_each(|buf| lock(&self.pool).put(buf));
        false
    }

    /// Drops a request's attachment. A frozen region can then be thawed only if the request is over.
    fn detach(&self, plan: Plan) {
        let Data::Source(attached) = plan.data else { return };
        let frozen = Frozen::clone(&attached);
        drop(attached);
        if frozen.thaw().is_err() {
            return self.model().count("detached in flight");
        }
        self.catch_up();
        assert!(!self.model().pending.contains_key(&plan.token), "a region was thawed under request {}", plan.token);
    }

    fn post_receive(&self, owner: Owner, rng: &mut Rng, post: impl FnOnce(Bufs, u64) -> Result<(), PostError>) -> bool {
        let (token, bufs) = (self.model().new_token(), (0..1 + rng.u8(..4) / 3).map(|_| self.take_buf()).collect());
        self.track(token, model::Request::new(owner, Op::Recv), bufs, |bufs| post(bufs, token))
    }

    pub fn receive(&self, rng: &mut Rng) {
        let Some((queue, qp)) = &mut *lock(&self.site(rng).recv) else { return };
        if self.model().qps[*qp].shape.srq.is_some() {
            return assert_eq!(queue.recv((), 0).unwrap_err().kind(), ErrorKind::InvalidInput);
        }
        for _ in 0..rng.u8(1..4) {
            if self.post_receive(Owner::Qp(*qp), rng, |bufs, token| queue.recv(bufs, token)) {
                self.model().qps[*qp].credits += 1;
            }
        }
    }

    pub fn receive_shared(&self, rng: &mut Rng) {
        let Some((srq, id)) = &mut *lock(&self.srq) else { return };
        for _ in 0..rng.u8(1..4) {
            if self.post_receive(Owner::Srq(*id), rng, |bufs, token| srq.recv(bufs, token)) {
                self.model().srqs[*id].credits += 1;
            }
        }
    }

    /// Lends a buffer through a window, or goes on to recall, reclaim or drop a loan.
    pub fn loan(&self, rng: &mut Rng) {
        let (kind, feature) =
            [(MwType::One, Features::WINDOWS_TYPE_1), (MwType::Two, Features::WINDOWS_TYPE_2)][rng.usize(..2)];
        let site = self.site(rng);
        let (mut half, mut place) = (lock(&site.send), lock(&site.loan));
        let token = self.model().new_token();
        match (place.take(), &mut *half) {
            (None, Some((queue, qp))) if self.has(feature) => {
                self.track(token, model::Request::new(Owner::Qp(*qp), Op::Lend), Bufs::default(), |_| {
                    match queue.lend(self.pd.alloc_mw(kind).unwrap(), self.take_buf(), Access::REMOTE_WRITE, token) {
                        Ok(loan) => *place = Some((loan, *qp)),
                        Err(refusal) => {
                            lock(&self.pool).put(refusal.value.1);
                            return Err(refusal.error.into());
                        }
                    }
                    Ok(())
                });
            }
            (Some((loan, lender)), Some((queue, qp))) if lender == *qp && rng.bool() => {
                // A reset that failed has closed the window already.
                if !self.model().qps[*qp].stopped {
                    let request = model::Request::new(Owner::Qp(*qp), Op::Recall);
                    self.track(token, request, Bufs::default(), |_| Ok(queue.recall(&loan, token)?));
                }
                // No queue pair has this number, so the loan is not recalled twice.
                *place = Some((loan, QpId::MAX));
            }
            (Some((loan, lender)), _) if rng.u8(..8) > 0 => match loan.reclaim() {
                Ok((buf, _)) => lock(&self.pool).put(buf),
                Err(busy) => *place = Some((busy.value, lender)),
            },
            _ => {}
        }
    }
}
