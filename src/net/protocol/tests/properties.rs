//! What holds between two ends that keep the rules, whatever the order of events and whichever calls are cancelled.
//!
//! Every run also checks that each frame finds a receive, that no WRITE misses its region, that the send queue never
//! overflows, and that neither end accuses the other.

use super::world::{Call, Config, MAX_MESSAGE, World, any_size, for_seeds, message};
use crate::net::protocol::flow::Phase;
use crate::net::protocol::sender::Outgoing;
use crate::net::protocol::sizes::MAX_GROWTH;

#[test]
fn exactly_the_messages_whose_calls_succeeded_arrive_whole_and_in_order() {
    for_seeds(300, |rng| {
        let mut world = World::any(rng);
        for _ in 0..4 {
            world.run(400);
            if world.rng.bool() {
                world.drain();
            }
        }
        world.drain();
    });
}

#[test]
fn the_end_comes_after_every_message_and_counts_them() {
    for_seeds(200, |rng| {
        let mut world = World::any(rng);
        world.run(300);
        let (side, phase) = (world.rng.usize(..2), if world.rng.bool() { Phase::ShutDown } else { Phase::Closed });
        for end in &mut world.ends {
            (0..end.calls.len()).for_each(|_| _ = end.finish(0, false));
        }
        // The peer's backlog could not be finished after a close.
        world.settle([side == 0, side == 1]);
        world.ends[side].protocol.end(phase);
        world.ends[side].protocol.send_due().unwrap();
        world.drain();
        let flow = &world.ends[1 - side].protocol.session.flow;
        assert_eq!((flow.phase, flow.peer_closed_with_everything()), (phase, phase == Phase::Closed));
    });
}

#[test]
fn both_ends_can_send_max_message_before_either_receives() {
    for_seeds(200, |rng| {
        let mut world = World::any(rng);
        world.run(300);
        world.drain();
        let mut left = [MAX_MESSAGE; 2];
        while left != [0; 2] {
            let idle: Vec<_> = (0..2).filter(|&side| world.ends[side].calls.is_empty() && left[side] > 0).collect();
            // A side that has sent everything goes on to receive.
            assert!(!idle.is_empty(), "both senders wait for ever");
            for side in idle {
                let len = any_size(&mut world.rng, left[side]).max(left[side].min(200));
                let message = message(&mut world.rng, len);
                let call = match Call::any(&mut world.rng, message) {
                    Call::TrySend(outgoing) => Call::Send(outgoing),
                    call => call,
                };
                world.start(side, call, message);
                left[side] -= len;
            }
            for _ in 0..2 {
                world.settle([0, 1].map(|side| left[side] == 0 && world.ends[side].calls.is_empty()));
            }
        }
        world.drain();
    });
}

#[test]
fn twenty_messages_of_a_window_in_all_fit_after_any_history() {
    for_seeds(200, |mut rng| {
        let (window, reads_bytes) = ([4096, 19_968][rng.usize(..2)], rng.bool());
        let mut world = World::new(rng, [Config { window, reads_bytes, ..Config::DEFAULT }; 2]);
        world.run(600);
        world.drain();
        let mut left = window;
        for count in (0..20).rev() {
            let len = if count == 0 { left } else { any_size(&mut world.rng, left) };
            let message = message(&mut world.rng, len);
            world.start(0, Call::Send(Outgoing::new(message)), message);
            // The reader's device works, but the reader makes no call.
            while world.deliver(0).unwrap() | world.ends[0].poll(usize::MAX).unwrap() {
                (0..world.ends[0].calls.len()).for_each(|index| _ = world.step(0, index));
            }
            assert!(world.ends[0].calls.is_empty(), "a message within the allowance waits for the reader");
            left -= len;
        }
        world.drain();
    });
}

/// Sends `count` messages of `len` bytes from the client as fast as it can.
fn flood(world: &mut World, count: usize, len: usize) {
    for _ in 0..count {
        let message = message(&mut world.rng, len);
        world.start(0, Call::Send(Outgoing::new(message)), message);
        if !world.ends[0].calls.is_empty() {
            world.drain();
        }
    }
    world.drain();
}

/// How many messages of `len` bytes the client can send while the server makes no call.
fn lead(world: &mut World, len: usize) -> usize {
    let fits = |_: &usize| {
        let message = message(&mut world.rng, len);
        world.start(0, Call::Send(Outgoing::new(message)), message);
        world.settle([false; 2]);
        world.ends[0].calls.is_empty()
    };
    let count = (0..).take_while(fits).count();
    world.drain();
    count
}

#[test]
fn the_window_grows_with_demand_and_shrinks_when_idle() {
    for_seeds(10, |rng| {
        let mut world = World::new(rng, [Config::DEFAULT; 2]);
        flood(&mut world, 20, MAX_MESSAGE);
        assert_eq!(world.ends[0].qp().staging_factor, MAX_GROWTH);
        assert!(lead(&mut world, 2048) > 30 && lead(&mut world, 8) > 70);
        (0..2).for_each(|_| world.ends[1].protocol.tick());
        world.drain();
        assert_eq!(world.ends[0].qp().staging_factor, 1);
        assert!(lead(&mut world, 2048) <= 4);
    });
}

#[test]
fn nothing_grows_unless_both_hellos_allow_it_and_memory_can_be_had() {
    for_seeds(12, |mut rng| {
        let (side, lacks_memory, mut configs) = (rng.usize(..2), rng.bool(), [Config::DEFAULT; 2]);
        configs[side].grows = lacks_memory;
        let mut world = World::new(rng, configs);
        world.ends[side].qp().can_register = !lacks_memory;
        flood(&mut world, 10, MAX_MESSAGE);
        assert!(lead(&mut world, 2048) <= 4 && lead(&mut world, 8) <= 34);
    });
}

#[test]
fn the_shortcut_for_receives_reopens_once_a_message_has_carried_the_credit() {
    for_seeds(6, |rng| {
        let mut world = World::new(rng, [Config::DEFAULT; 2]);
        let send = |world: &mut World, side: usize| {
            world.start(side, Call::Send(Outgoing::new(b"short")), b"short");
            while world.deliver(side).unwrap() {}
        };
        // Returns whether the shortcut took the message.
        let receive = |world: &mut World| {
            send(world, 0);
            world.ends[0].poll(usize::MAX).unwrap();
            let (protocol, mut message) = (&mut world.ends[1].protocol, None);
            let (frame, _) = protocol.session.qp.arrived.pop_front().unwrap();
            let declined = protocol.recv_short(frame, &mut message).err();
            let is_taken = declined.is_none();
            if let Some(frame) = declined {
                protocol.receive_declined(frame).unwrap();
                protocol.receiver.recv(&mut protocol.session, &mut message).unwrap();
            }
            protocol.session.free_if_due();
            assert_eq!(message.map(Vec::from).unwrap(), b"short");
            is_taken
        };
        let depth = std::mem::take(&mut world.ends[1].qp().depth);
        while receive(&mut world) {}
        world.ends[1].qp().depth = depth;
        let taken = [(); 4].map(|()| {
            send(&mut world, 1);
            receive(&mut world)
        });
        assert_eq!(taken[1..], [true; 3]);
    });
}
