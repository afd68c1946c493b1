//! When the descriptor of an event loop must be readable although the kernel has no event for it.
//!
//! Sending and receiving share one completion queue, so a call for one side can use up the event that the other side is
//! waiting for. The connection then signals the descriptor itself.

use super::descriptors::Descriptors;
use super::operation::Side;

/// What the event loop knows of one side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Interest {
    #[default]
    None,
    /// It was told that a call would block, and sleeps until the descriptor is readable.
    Waiting,
    /// Another call has since used up the event for that, so the signal stands in.
    Owed,
    /// The signal was on when the other side last blocked, so the loop has had its chance to see it.
    Told,
}

#[derive(Default)]
pub struct Readiness {
    interest: [Interest; 2],
    is_signalled: bool,
    /// False while the signal is right for `interest`, whatever changes in the engine.
    pub needs_update: bool,
}

impl Readiness {
    /// For a new connection. Messages may have come with the handshake, so an event loop should look once.
    pub fn opened() -> Self {
        Self { interest: [Interest::Owed, Interest::None], is_signalled: false, needs_update: true }
    }

    /// Follows any call, after which the engine has `changed` or not.
    pub fn update(&mut self, descriptors: &Descriptors, changed: bool) {
        for interest in self.interest.iter_mut().filter(|interest| changed && **interest != Interest::None) {
            *interest = Interest::Owed;
        }
        if self.interest.contains(&Interest::Owed) && !std::mem::replace(&mut self.is_signalled, true) {
            descriptors.signal(true);
        }
        self.needs_update = self.interest.iter().any(|interest| matches!(interest, Interest::Waiting | Interest::Told));
    }

    /// Follows a non-blocking call that has finished. If it `used_event`, more may be waiting that has no event left.
    #[inline]
    pub fn finished(&mut self, side: Side, used_event: bool) {
        // Only a receiver is owed a wake-up for what it has left; a sender goes on until it would block.
        let is_owed = matches!(side, Side::Recv) && (used_event || self.interest[side as usize] != Interest::None);
        (self.interest[side as usize], self.needs_update) =
            (if is_owed { Interest::Owed } else { Interest::None }, true);
    }

    /// Follows a non-blocking call that would block.
    pub fn blocked(&mut self, descriptors: &Descriptors, side: Side, changed: bool) {
        // The signal stays on for the other side, but only once: a loop that holds back from that side must not spin.
        let other = &mut self.interest[1 - side as usize];
        *other = match *other {
            Interest::None => Interest::None,
            _ if changed => Interest::Told,
            Interest::Owed => Interest::Told,
            Interest::Told | Interest::Waiting => Interest::Waiting,
        };
        let signals = *other == Interest::Told;
        if std::mem::replace(&mut self.is_signalled, signals) || signals {
            descriptors.signal(signals);
        }
        (self.interest[side as usize], self.needs_update) = (Interest::Waiting, true);
    }
}
