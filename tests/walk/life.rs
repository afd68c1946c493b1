//! The steps that create, connect, break and drop things.

use fastrand::Rng;
use rdma_verbs::{CmEventKind, CmId, Cq, Error, ErrorKind, Features, Qp, Result, SendQueue};

use crate::model::{Owner, QpId, Shape};
use crate::pool::address;
use crate::support::pair::PATIENCE;
use crate::support::path::direct;
use crate::world::{Place, World, lock};

impl World<'_> {
    /// Fills a vacant place for a completion queue, or that for the shared receive queue.
    pub fn create_queue(&self, rng: &mut Rng) {
        if let place @ None = &mut *lock(self.cq(rng)) {
            // On the direct path some queues stay the provider's, so that some queue pairs have one of each.
            let is_direct = direct() && rng.u8(..4) > 0;
            let queue =
                |depth| if is_direct { self.pd.context().cq(depth).direct() } else { self.pd.context().cq(depth) };
            let builder = queue([64, 256][rng.usize(..2)]);
            let cq = match rng.u8(..4) {
                0 => queue(4096).overcommit().build(),
                1 => builder.build_extended::<()>().or_else(|error| {
                    assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
                    builder.build()
                }),
                _ => builder.build(),
            };
            let mut model = self.model();
            *place = Some((cq.unwrap(), model.cqs.len()));
            model.cqs.push(true);
        } else if self.has(Features::SRQ)
            && let place @ None = &mut *lock(&self.srq)
        {
            let srq = self.pd.srq(rng.u32(4..24)).max_sge(2).build().unwrap();
            let mut model = self.model();
            *place = Some((srq, model.srqs.len()));
            model.srqs.push(Default::default());
        }
    }

    /// Puts a new queue pair on a vacant site, or now and then in the place of one that is of no more use.
    pub fn create_qp(&self, rng: &mut Rng) {
        let site = self.site(rng);
        let (mut send, mut recv) = (lock(&site.send), lock(&site.recv));
        if let (Some((_, qp)), Some(_)) = (&*send, &*recv) {
            let model = self.model();
            let qp = &model.qps[*qp];
            if (!qp.harmed && qp.shape.cqs.iter().all(|&cq| model.cqs[cq])) || rng.bool() {
                return;
            }
        }
        self.release_half(send.take(), rng);
        self.release_half(recv.take(), rng);

        let (cqs, srq) = (self.cqs.each_ref().map(lock), lock(&self.srq));
        let [Some(send_cq), Some(recv_cq)] = [(); 2].map(|()| cqs[rng.usize(..cqs.len())].as_ref()) else { return };
        let (depths, srq) = ([rng.u32(1..=12), rng.u32(1..=12)], srq.as_ref().filter(|_| rng.u8(..3) == 0));
        let mut builder = self.pd.qp().send_depth(depths[0]).recv_depth(depths[1]).max_send_sge(3).max_recv_sge(2);
        // A loaded guest must not make rxe repeat packets, which can cost an atomic its result.
        builder = builder.ack_timeout(PATIENCE / 4);
        if let Some((srq, _)) = srq {
            builder = builder.srq(srq);
        }
        match builder.build(&send_cq.0, &recv_cq.0) {
            Ok(qp) => {
                let shape = Shape { number: qp.number(), cqs: [send_cq.1, recv_cq.1], depths, srq: srq.map(|s| s.1) };
                let (id, halves) = (self.model().add_qp(shape, None), qp.split());
                (*send, *recv) = (Some((halves.0, id)), Some((halves.1, id)));
            }
            Err(error) => assert_eq!(error.kind(), ErrorKind::CqTooSmall, "{error}"),
        }
    }

    pub fn connect(&self, rng: &mut Rng) {
        let listener = lock(self.listener);
        let first = rng.usize(..self.sites.len() - 1);
        let sites = [&self.sites[first], &self.sites[rng.usize(first + 1..self.sites.len())]];
        let halves = sites.map(|site| lock(&site.send));
        let (Some((client, a)), Some((server, b))) = (&*halves[0], &*halves[1]) else { return };
        if !self.model().pair(*a, *b) {
            return;
        }
        // InfiniBand's connection manager takes a number that it has seen lately for a stale connection.
        let were_connected = [*a, *b].iter().any(|&qp| self.model().qps[qp].former_peer.is_some());
        let (how, connected) = if self.has(Features::CONNECT_BY_HAND) && (were_connected || rng.bool()) {
            let (here, there) = (client.endpoint().unwrap(), server.endpoint().unwrap());
            ("connected by hand", client.connect(&there).and_then(|()| server.connect(&here)))
        } else {
            let keep = |ids: [CmId; 2]| {
                for ((site, id), qp) in sites.iter().zip(ids).zip([*a, *b]) {
                    let old = lock(&site.id).replace((id, qp));
                    self.release_id(old, rng);
                }
            };
            ("connected through rdma_cm", handshake(&listener, client, server).map(keep))
        };
        let mut model = self.model();
        match connected {
            Ok(()) => model.count(how),
            Err(error) => assert!(model.qps[*a].harmed, "a connection failed for no reason: {error:?}"),
        }
        (model.qps[*a].connected, model.qps[*b].connected) = (!model.qps[*a].harmed, !model.qps[*b].harmed);
    }

    pub fn read_events(&self, rng: &mut Rng) {
        let Some((id, qp)) = &*lock(&self.site(rng).id) else { return };
        if id.is_disconnected().unwrap() {
            let qp = &mut self.model().qps[*qp];
            assert!(qp.harmed, "a connection ended for no reason: {qp:?}");
            qp.stopped = true;
        }
    }

    pub fn disconnect(&self, rng: &mut Rng) {
        if let Some((id, qp)) = &*lock(&self.site(rng).id) {
            self.stop(*qp, || id.disconnect().unwrap());
        }
    }

    /// Fails a queue pair through one half, while another thread may be posting to the other.
    pub fn fail(&self, rng: &mut Rng) {
        let site = self.site(rng);
        if rng.bool() {
            lock(&site.send).iter().for_each(|(half, qp)| self.stop(*qp, || half.fail()));
        } else {
            lock(&site.recv).iter().for_each(|(half, qp)| self.stop(*qp, || half.fail()));
        }
    }

    pub fn reset(&self, rng: &mut Rng) {
        let site = self.site(rng);
        let (mut send, mut recv) = (lock(&site.send), lock(&site.recv));
        let (Some(_), &Some((_, mut id))) = (&*send, &*recv) else { return };
        let mut qp = Qp::join(send.take().unwrap().0, recv.take().unwrap().0).unwrap();
        if self.has(Features::CONNECT_BY_HAND) {
            let mut reset = Ok(());
            self.stop(id, || reset = qp.reset());
            if let Err(error) = reset {
                assert_eq!(error.kind(), ErrorKind::CqTooSmall, "{error}");
            } else {
                let mut model = self.model();
                let old = &mut model.qps[id];
                old.halves = 0;
                let (shape, former_peer) = (old.shape, old.peer.or(old.former_peer));
                id = model.add_qp(shape, former_peer);
                model.count("reset");
            }
        } else {
            assert_eq!(qp.reset().unwrap_err().kind(), ErrorKind::Unsupported);
        }
        let halves = qp.split();
        (*send, *recv) = (Some((halves.0, id)), Some((halves.1, id)));
    }

    pub fn drop_half<H>(&self, place: &Place<H>, rng: &mut Rng) {
        self.release_half(lock(place).take(), rng);
    }

    /// The queue pair ends with its second half, and never if one is forgotten.
    fn release_half<H>(&self, half: Option<(H, QpId)>, rng: &mut Rng) {
        let Some((half, qp)) = half else { return };
        if self.forgets(rng) {
            return std::mem::forget(half);
        }
        // Under the lock, so that the other half has really gone if it is counted as gone.
        let mut model = self.model();
        model.qps[qp].halves -= 1;
        if model.qps[qp].halves == 0 {
            drop(model);
            self.stop(qp, || drop(half));
        } else {
            drop(half);
        }
    }

    pub fn drop_id(&self, place: &Place<CmId>, rng: &mut Rng) {
        self.release_id(lock(place).take(), rng);
    }

    fn release_id(&self, id: Option<(CmId, QpId)>, rng: &mut Rng) {
        match id {
            Some((id, qp)) if !self.forgets(rng) => self.stop(qp, || drop(id)),
            id => std::mem::forget(id),
        }
    }

    /// What would have completed there is never seen again.
    pub fn drop_cq(&self, place: &Place<Cq>, rng: &mut Rng) {
        let Some((cq, id)) = lock(place).take() else { return };
        self.model().cqs[id] = false;
        if self.forgets(rng) {
            std::mem::forget(cq);
        }
    }

    /// Closes the shared receive queue, or now and then drops it while it is in use.
    pub fn close_srq(&self, rng: &mut Rng) {
        let mut place = lock(&self.srq);
        let Some((srq, id)) = place.take() else { return };
        match srq.close() {
            Ok(bufs) => {
                drop(place);
                self.catch_up();
                let bufs: Vec<_> = bufs.collect();
                let mut returned: Vec<_> = bufs.iter().map(address).collect();
                let mut owed = Vec::new();
                self.model().pending.retain(|_, request| {
                    let is_its = request.owner == Owner::Srq(id);
                    owed.extend(request.bufs.iter().copied().filter(|_| is_its));
                    !is_its
                });
                returned.sort_unstable();
                owed.sort_unstable();
                assert_eq!(returned, owed, "a shared receive queue closed with other buffers than it had");
                self.model().count("closed a shared queue");
                bufs.into_iter().for_each(|buf| lock(&self.pool).put(buf));
            }
            Err(busy) => {
                assert_eq!(busy.kind(), ErrorKind::Busy);
                *place = rng.bool().then_some((busy.value, id));
            }
        }
    }
}

/// Plays both sides of a connection through rdma_cm.
fn handshake(listener: &CmId, client: &SendQueue, server: &SendQueue) -> Result<[CmId; 2]> {
    let id = CmId::resolved(listener.local_addr().unwrap(), PATIENCE).unwrap();
    id.start_connect(client, &[])?;
    let request = listener.next_request(PATIENCE).unwrap();
    request.start_accept(server, &[])?;
    for side in [&id, &request] {
        match side.channel().wait(PATIENCE).unwrap().expect("the handshake hung").kind {
            CmEventKind::Established(_) => {}
            other => return Err(Error::new(ErrorKind::Other, format!("{other:?}"))),
        }
    }
    Ok([id, request])
}
