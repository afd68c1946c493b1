//! Reading a completion queue off the fast path: by its poller, and by a queue pair that is about to end.
//!
//! Most providers delete a queue pair's entries as they destroy or reset it. mlx5's also copies short messages to their
//! receives only when it is polled, and EFA's cannot read an entry whose queue pair is gone. So the queue pair *drains*
//! the queue first. The entries wait in a backlog, in their order, and the poller takes those before any newer one.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::Arc;

use super::poll_call::BATCH;
use crate::completion::{Fields, fields};
use crate::cq::shared::CqShared;
use crate::error::{Error, error};
use crate::ledger::ring::{Owner, Slot};
use crate::qp::srq::shared::SrqShared;
use crate::sys;

/// An entry, and the [`Fields`] that came with it.
type Entry = (sys::ibv_wc, Option<Box<dyn Any + Send + Sync>>);

/// What is between the device and the poller. It is part of the inbox, whose lock keeps other readers away.
#[derive(Default)]
pub(crate) struct Intake {
    /// [`Intake::drain_as`] for the queue's fields. A raw or [sealed](Self::seal) queue has none.
    drain: Option<fn(&mut Self, &CqShared)>,
    /// The `IBV_WC_*` flags of an extended queue.
    extended: Option<u32>,
    backlog: VecDeque<Entry>,
    /// The fast path has been open since a thread last waited for the poller to leave it.
    unfenced: bool,
    /// After the provider has failed once it is not asked again, since ledgers are then freed without draining it.
    pub(crate) broken: Option<Error>,
}

impl Intake {
    pub(crate) fn new<F: Fields>(extended: Option<u32>) -> Self {
        Self { drain: Some(Self::drain_as::<F>), extended, ..Self::default() }
    }

    /// Lets the poller back on its fast path, if that would miss nothing here.
    pub(crate) fn open_fast_path(&mut self, cq: &CqShared) {
        if self.backlog.is_empty() && self.extended.is_none() && self.broken.is_none() {
            self.unfenced = true;
            cq.tray.clear_detour();
        }
    }

    /// Fills the start of `wcs` from the backlog and then from the device, and returns how many entries that gave. If
    /// they are fewer than there is room for, the queue has been found empty.
    pub(crate) fn read<F: Fields>(
        &mut self,
        cq: &CqShared,
        wcs: &mut [sys::ibv_wc],
        fields: &mut [Option<F>],
    ) -> usize {
        let count = self.backlog.len().min(wcs.len());
        for (at, (wc, extra)) in self.backlog.drain(..count).enumerate() {
            (wcs[at], fields[at]) = (wc, extra.and_then(|extra| extra.downcast_ref().copied()));
        }
        if self.backlog.is_empty() {
            self.backlog = VecDeque::new();
        }
        count + self.read_device(cq, &mut wcs[count..], &mut fields[count..])
    }

    /// Polls until `wcs` is full or the device has nothing.
    fn read_device<F: Fields>(&mut self, cq: &CqShared, wcs: &mut [sys::ibv_wc], fields: &mut [Option<F>]) -> usize {
        let (raw, mut count, mut errors) = (cq.raw.get(), 0, 0);
        while count < wcs.len() && self.broken.is_none() {
            let wcs = &mut wcs[count..];
            let polled = if let Some(flags) = self.extended {
                // SAFETY: the queue was created with these flags, for `F`, and the lock keeps other readers away.
                unsafe { fields::poll(&cq.context, (raw.cast(), flags), wcs, &mut fields[count..]) }
            } else {
                // SAFETY: the queue is alive, and `wcs` has the length given.
                let found = unsafe { cq.tray.provider()(raw, wcs.len() as i32, wcs.as_mut_ptr()) };
                usize::try_from(found).map_err(|_| found.saturating_abs())
            };
            match polled {
                Ok(0) => break,
                Ok(found) => count += found,
                Err(code) => {
                    errors += 1;
                    self.note_error(cq, code, errors);
                }
            }
        }
        count
    }

    /// The provider has answered a poll with `code`, and has failed this many polls since the queue was last read.
    pub(crate) fn note_error(&mut self, cq: &CqShared, code: i32, errors: u32) {
        let is_stale_entry = code == libc::EINVAL && cq.context.quirks().stale_entries && errors <= cq.budget.depth();
        if !is_stale_entry {
            let name = cq.context.name();
            self.broken = Some(error!(DeviceFailed, "cannot poll a completion queue: {name} has failed (code {code})"));
            cq.tray.set_detour();
        }
    }

    /// Has the device's queue never be drained again. Its poller is gone.
    pub(crate) fn seal(&mut self) {
        self.drain = None;
    }

    /// Moves every entry of the device's queue to the backlog.
    pub(crate) fn drain(&mut self, cq: &CqShared) {
        if let Some(drain) = self.drain {
            cq.tray.set_detour();
            if std::mem::take(&mut self.unfenced) {
                cq.tray.wait_until_detoured();
            }
            drain(self, cq);
        }
    }

    /// Nothing is handed out meanwhile, so posting comes to a halt and this ends.
    fn drain_as<F: Fields>(&mut self, cq: &CqShared) {
        let mut count = BATCH;
        while count == BATCH {
            let (mut wcs, mut fields) = ([sys::ibv_wc::default(); BATCH], [None::<F>; BATCH]);
            count = self.read_device(cq, &mut wcs, &mut fields);
            let boxed = fields.into_iter().map(|fields| fields.map(|fields| Box::new(fields) as _));
            self.backlog.extend(wcs.into_iter().zip(boxed).take(count));
        }
    }

    /// Empties the backlog of a queue whose poller is gone. `unread` are the entries that it had not handed out.
    ///
    /// # Safety
    /// The ledgers that the entries name are alive.
    pub(crate) unsafe fn abandon(&mut self, unread: &[sys::ibv_wc]) -> Abandoned {
        let wr_ids = unread.iter().map(|wc| wc.wr_id).chain(self.backlog.drain(..).map(|(wc, _)| wc.wr_id));
        let shared_receive = |wr_id| {
            // SAFETY: the caller's promise.
            let slot = unsafe { Slot::from_wr_id(wr_id) };
            let Some(Owner::Srq(srq)) = slot.ledger().owner.get() else { return None };
            Some((srq.upgrade()?, slot))
        };
        Abandoned(wr_ids.filter_map(shared_receive).collect())
    }
}

/// Receives of shared queues whose completions nobody will see. Dropping this posts them again, so that their queues
/// do not run dry; do that with no lock held.
#[must_use]
pub(crate) struct Abandoned(Vec<(Arc<SrqShared>, Slot)>);

impl Drop for Abandoned {
    fn drop(&mut self) {
        // SAFETY: each slot is of that queue, and its one completion has been taken out of the completion queue.
        self.0.iter().for_each(|(srq, slot)| unsafe { srq.post_again(*slot) });
    }
}
