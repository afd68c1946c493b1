//! Resetting and destroying a queue pair, so that no completion is lost with it.
//!
//! Both take the same steps: stop the device, wait for the last entry that only the device can make, drain the
//! completion queues, make the C call, drain them again, and leave the ledgers to the pollers.

use std::mem::ManuallyDrop;
use std::sync::{Arc, PoisonError, Weak};
use std::time::Duration;

use super::shared::{QpShared, State, ledgers};
use crate::completion::Cause;
use crate::datapath::{RECV, SEND, lock_numbers};
use crate::error::{Result, error};
use crate::ledger::{Binding, Ledger, Notice, Progress, Reservation};
use crate::memory::MwType;
use crate::sys;
use crate::util::{lock, trace};

/// How long a card is given to finish with the shared receive that a stopped queue pair was filling.
const LAST_RECEIVE: Duration = Duration::from_secs(1);
/// The same, once a wait on this device has been in vain: some drivers never send the event.
const LAST_RECEIVE_UNANNOUNCED: Duration = Duration::from_millis(5);

impl QpShared {
    /// Closes the windows of these types that were lent through the queue pair, unless that cannot be stopped.
    ///
    /// Dropping the result can run the application's code.
    fn revoke_windows(&self, kinds: &[MwType], cause: Cause) -> Vec<Arc<Binding>> {
        let bindings: Vec<_> = lock(&self.state).bindings.iter().filter_map(Weak::upgrade).collect();
        for binding in bindings.iter().filter(|binding| kinds.contains(&binding.kind)) {
            // A binding that is still queued must not run once its window's key is free for another.
            self.stop(cause);
            if lock(&self.state).is_stopped() {
                binding.revoke();
            }
        }
        bindings
    }

    fn stop(&self, cause: Cause) {
        self.fail(cause, || error!(QpFailed, "{cause}"));
    }

    /// Whether an entry of the completion queue on this `side` may be from this queue pair, now or later.
    fn may_report(&self, state: &State, side: usize) -> bool {
        // Without a failure every completion retires its slot, so none is left if all are free.
        let ledger = &state.ledgers[side];
        (ledger.depth() > 0 && (state.failure.is_some() || ledger.in_flight() > 0))
            || (side == RECV && self.srq.is_some())
    }

    fn drain(&self, sides: [bool; 2]) {
        let cqs = &self.cqs;
        if sides[RECV] {
            cqs[RECV].drain();
        }
        if sides[SEND] && !(sides[RECV] && Arc::ptr_eq(&cqs[SEND], &cqs[RECV])) {
            cqs[SEND].drain();
        }
    }

    /// Has a stopped queue pair complete the shared receive that it was filling, if any. Nothing else can tell which
    /// receive that is. No lock may be held.
    fn await_last_receive(&self) {
        let (context, state) = (self.context(), lock(&self.state));
        let may_hold_one = self.srq.is_some() && state.has_received;
        let stopped = state.is_stopped();
        drop(state);
        if may_hold_one && stopped && !context.quirks().keeps_completions {
            let dispatcher = context.dispatcher();
            let limit = if dispatcher.withholds_last_request() { LAST_RECEIVE_UNANNOUNCED } else { LAST_RECEIVE };
            let reached = context.read_events_until(limit, || dispatcher.has_reached_last_request(self.raw().addr()));
            dispatcher.set_withholds_last_request(!reached);
        }
    }

    /// Takes the queue pair to RESET, and gives it new ledgers. Nobody may be posting.
    pub(crate) fn reset(self: &Arc<Self>) -> Result<()> {
        let context = self.context();
        self.handle.object().refuse_forked("reset a queue pair")?;
        self.stop(Cause::Reset);
        drop(self.revoke_windows(&[MwType::One, MwType::Two], Cause::Reset));
        let old = lock(&self.state).ledgers.clone();
        let fresh = ledgers(self.pd(), self.kind, old.each_ref().map(|ledger| ledger.depth()))?;
        let reserve = |side: usize| {
            let action = format_args!("reset a queue pair before its flushed requests have been polled");
            self.cqs[side].capacity.reserve(old[side].in_flight(), action)
        };
        let reservations = [reserve(SEND)?, reserve(RECV)?];
        self.await_last_receive();
        // An event of this connection must not be taken for one of the next.
        context.read_events();
        let sides = [SEND, RECV].map(|side| self.may_report(&lock(&self.state), side));
        self.drain(sides);

        let mut state = lock(&self.state);
        self.recover_receive(&state, Cause::Reset);
        if let Err(errno) = self.set_reset() {
            drop(state);
            return Err(context.failed(errno, "ibv_modify_qp", "reset a queue pair"));
        }
        // Leaked unless the pollers get them, as in a drop.
        let in_use = ManuallyDrop::new(old.clone());
        state.begin_anew(fresh);
        let bindings = std::mem::take(&mut state.bindings);
        context.dispatcher().forget_last_request(self.raw().addr());
        drop(state);
        self.drain(sides);
        self.hand_over(old, reservations, sides);
        drop(ManuallyDrop::into_inner(in_use));
        self.adopt_ledgers();
        // They are still open if the device refused the error state.
        bindings.iter().filter_map(Weak::upgrade).for_each(|binding| binding.revoke());
        Ok(())
    }

    pub(crate) fn set_reset(&self) -> Result<(), i32> {
        let times = if self.context().quirks().may_undo_reset { 2 } else { 1 };
        (0..times).try_for_each(|_| self.set_state(sys::IBV_QPS_RESET))
    }

    /// Leaves ledgers that the device has let go of to the pollers, since completions may still name their slots.
    fn hand_over(&self, ledgers: [Arc<Ledger>; 2], reservations: [Reservation; 2], sides: [bool; 2]) {
        for (side, (ledger, reservation)) in ledgers.into_iter().zip(reservations).enumerate() {
            if sides[side] {
                let (progress, qp_num, _reservation) = (Progress::Stopped, self.number, Some(reservation));
                let _srq = self.srq.clone().filter(|_| side == RECV).map(|link| (link.reservation, link.srq as _));
                self.cqs[side].notify(Notice { progress, ledger, qp_num, _reservation, _srq });
            }
        }
    }

    /// Stops a queue pair that is being dropped, if a message could otherwise arrive between the drain and the
    /// provider's deleting its entries.
    fn stop_for_good(&self, ledgers: &[Arc<Ledger>; 2], sides: [bool; 2]) {
        // The flushes must not overflow a queue that others use.
        let cqs = &self.cqs;
        let has_room = |side: usize| {
            let reporting = ledgers.iter().zip(cqs).filter(|(_, cq)| Arc::ptr_eq(cq, &cqs[side]));
            cqs[side].capacity.has_room_for_flushes(reporting.map(|(ledger, _)| ledger.in_flight()).sum())
        };
        // The rxe of Linux 6.1 flushes a half-filled shared receive, and forgets it if it is not stopped first.
        let may_lose_one = !self.context().quirks().keeps_completions || self.may_hold_receive(&lock(&self.state));
        if sides.contains(&true) && may_lose_one && has_room(SEND) && has_room(RECV) {
            self.stop(Cause::Dropped);
        } else if lock(&self.state).failure.is_none() {
            ledgers.iter().for_each(|ledger| ledger.close(Cause::Dropped));
        }
    }
}

impl Drop for QpShared {
    fn drop(&mut self) {
        if self.handle.object().is_inherited() {
            // A batch that was polled before the fork may still name their slots.
            let state = self.state.get_mut().unwrap_or_else(PoisonError::into_inner);
            return std::mem::forget((state.ledgers.clone(), self.cqs.clone(), self.srq.clone()));
        }
        let (context, ledgers) = (self.context().clone(), lock(&self.state).ledgers.clone());
        // Leaked unless the end is reached, since any step can run code of the application's that panics: a tracing
        // subscriber, or the drop of a `Memory` of another queue.
        let in_use = ManuallyDrop::new((ledgers.clone(), self.attachments.clone(), self.cqs.clone(), self.srq.clone()));
        // Kept to the end, so that a panic in a `Memory`'s drop cannot skip the destruction. Some devices cannot
        // destroy a queue pair that has a window of type 2. One of type 1 belongs to the domain, and stays open.
        let _bindings = self.revoke_windows(&[MwType::Two], Cause::Dropped);
        let sides = || [SEND, RECV].map(|side| self.may_report(&lock(&self.state), side));
        self.stop_for_good(&ledgers, sides());
        self.await_last_receive();
        let sides = sides();
        self.drain(sides);

        context.dispatcher().unwatch(self.raw().addr());
        let mut state = lock(&self.state);
        self.recover_receive(&state, Cause::Dropped);
        for (gid, lid) in state.groups.drain(..) {
            // If this fails so does the destruction, which is handled.
            let _ = self.handle.detach_multicast(&gid.to_c(), lid);
        }
        let numbers = lock_numbers(&context);
        if !self.handle.destroy() {
            std::mem::forget(state.reservations.each_mut().map(|all| all.split_off(u32::MAX)));
            trace!(error, qp = self.number, "queue pair cannot be destroyed, so its buffers are leaked");
            return;
        }
        // The provider of a removed device has deleted nothing, so this is before any region is let go.
        self.drain(sides);
        self.set_reporting(false);
        (self.cqs.iter().zip(&ledgers).filter(|(_, ledger)| ledger.in_flight() > 0))
            .for_each(|(cq, _)| cq.handle.note_orphans());
        drop(numbers);
        let reservations = [SEND, RECV].map(|side| state.reservations[side].split_off(ledgers[side].in_flight()));
        drop(state);
        self.hand_over(ledgers, reservations, sides);
        drop(ManuallyDrop::into_inner(in_use));
        self.attachments.set_ledgers(Vec::new());
        trace!(debug, qp = self.number, "queue pair destroyed");
    }
}
