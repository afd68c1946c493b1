//! The end of a walk, where the crate must pay what it owes.

use std::time::Instant;

use fastrand::Rng;
use rdma_verbs::{Features, Op};

use crate::model::{CqId, Model, Owner, RECV, Request, SEND};
use crate::pool::{NOISE, contents};
use crate::support::pair::PATIENCE;
use crate::world::{Leaks, World, lock};

impl World<'_> {
    pub fn end(&self, rng: &mut Rng) {
        self.collect();
        let mut parts: Vec<_> = (0..4).flat_map(|part| self.sites.iter().map(move |site| (site, part))).collect();
        rng.shuffle(&mut parts);
        for (site, part) in parts {
            match part {
                0 => self.drop_half(&site.send, rng),
                1 => self.drop_half(&site.recv, rng),
                2 => self.drop_id(&site.id, rng),
                _ => drop(lock(&site.loan).take()),
            }
        }
        self.collect();
        for place in &self.cqs {
            let Some((cq, id)) = &mut *lock(place) else { continue };
            while cq.poll().unwrap().map(|done| self.complete(*id, done)).count() > 0 {}
        }
        let srq = lock(&self.srq).as_ref().map(|(_, id)| *id);
        self.close_srq(rng);
        if let Some(srq) = srq.filter(|&srq| self.leaks == Leaks::Never && self.srq_is_reachable(srq)) {
            let is_kept = self.model().pending.values().any(|request| request.owner == Owner::Srq(srq));
            assert!(!is_kept, "a shared receive queue kept its buffers after its queue pairs had gone");
        }
        lock(&self.pool).check();
        assert!(contents(&self.target) == *NOISE, "a WRITE carried other bytes than it was posted with");
    }

    /// Sleeps on each completion queue for as long as it owes anything, so that a lost wake-up shows too.
    fn collect(&self) {
        // Only on iWARP can a send succeed and not arrive.
        let reliable = self.has(Features::CONNECT_BY_HAND);
        // A completion on one queue can show that another owes one, so go round twice.
        for place in self.cqs.iter().chain(&self.cqs) {
            let Some((cq, id)) = &mut *lock(place) else { continue };
            while let Some(debt) = { debt(&self.model(), *id, reliable) } {
                let start = Instant::now();
                cq.wait(PATIENCE).unwrap().for_each(|done| self.complete(*id, done));
                assert!(start.elapsed() < PATIENCE, "waited in vain for {debt}");
            }
        }
    }
}

/// Something that must come from `cq` with nothing more being done.
fn debt(model: &Model, cq: CqId, reliable: bool) -> Option<String> {
    let request = |(token, request): (_, &Request)| {
        let Owner::Qp(qp) = request.owner else { return None };
        let qp = &model.qps[qp];
        // No run of unsignalled requests is longer than half the queue.
        let is_signalled = request.signalled || qp.in_flight[SEND].len() > qp.shape.depths[SEND] as usize / 2;
        let is_due = qp.stopped || (!qp.harmed && is_signalled && request.op != Op::Recv);
        (is_due && qp.shape.cqs[request.side()] == cq).then(|| format!("{token}: {request:?} on {qp:?}"))
    };
    let message = || {
        model.qps.iter().filter(|qp| qp.shape.cqs[RECV] == cq).find_map(|qp| {
            let is_due = |token: &&u64| !qp.harmed || (reliable && model.acknowledged.contains(token));
            qp.incoming.iter().find(is_due).map(|token| format!("message {token} to {qp:?}"))
        })
    };
    model.pending.iter().find_map(request).or_else(message)
}
