//! The faults that a test can order, as the crate meets them.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{devices, model};
use crate::{across, stays_quiet};

#[test]
fn a_message_waits_for_a_port_that_goes_down_and_comes_back() {
    model::alone(|| {
        for device in devices() {
            let [mut a, mut b] = across(&device, |qp| qp.ack_timeout(Duration::from_millis(250)));
            let (context, name) = (a.pd.context().clone(), &device.name);
            let events = context.events().unwrap();
            b.qp.recv(b.buf(&[0; 300]), 0).unwrap();
            model::order(&format!("port {name} down"));
            assert_eq!(event(&events, DeviceEventKind::PORT_ERROR).subject, Subject::Port(1));
            assert_eq!(context.port(1).unwrap().state, PortState::DOWN);
            a.qp.send(a.buf(&pattern(300, 1)), 0).unwrap();
            stays_quiet(&mut b.cq);
            model::order(&format!("port {name} up"));
            assert_eq!(event(&events, DeviceEventKind::PORT_ACTIVE).subject, Subject::Port(1));
            assert_eq!(bytes(&b.done()), pattern(300, 1));
            a.succeeds();
        }
    });
}

#[test]
fn retries_run_out_by_the_clock_or_when_ordered() {
    model::alone(|| {
        for device in devices() {
            for timeout in [Duration::from_millis(1), Duration::from_secs(1000)] {
                let [mut a, mut b] = across(&device, |qp| qp.ack_timeout(timeout));
                let qp = format!("{} {}", device.name, a.qp.number());
                b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
                model::order(&format!("cut {qp}"));
                a.qp.send(a.buf(b"lost"), 1).unwrap();
                a.qp.send(a.buf(b"behind"), 2).unwrap();
                model::order(&format!("{} {qp}", if timeout > PATIENCE { "exhaust" } else { "cut" }));
                let ended = [a.next(), a.next()].map(|done| (done.code(), bytes(&done)));
                assert_eq!(
                    ended,
                    [(Status::RETRIES_EXCEEDED, b"lost".to_vec()), (Status::FLUSHED, b"behind".to_vec())]
                );
                stays_quiet(&mut b.cq);
            }
        }
    });
}

#[test]
fn a_held_write_lands_when_released_even_after_its_sender_is_gone() {
    model::alone(|| {
        for (device, sender_stays) in devices().into_iter().flat_map(|device| [(device.clone(), true), (device, false)])
        {
            let [mut a, b] = across(&device, |qp| qp);
            let (target, qp) =
                (b.shared(&[0; 500], Access::REMOTE_WRITE), format!("{} {}", device.name, a.qp.number()));
            model::order(&format!("hold {qp}"));
            a.qp.write(a.buf(&pattern(500, 2)), target.remote(), 0).unwrap();
            eventually("the WRITE is on the wire", || model::count(&device.name, None)["held"] == 1);
            stays_quiet(&mut a.cq);
            let mut sender = sender_stays.then_some(a);
            assert_eq!(contents(&target), [0; 500]);
            model::order(&format!("release {qp}"));
            assert_eq!(contents(&target), pattern(500, 2));
            sender.iter_mut().for_each(Node::succeeds);
        }
    });
}

#[test]
fn a_held_write_does_not_land_once_its_target_has_failed() {
    model::alone(|| {
        for device in devices() {
            let [mut a, mut b] = across(&device, |qp| qp.ack_timeout(Duration::from_millis(1)));
            let target = b.shared(&[0; 8], Access::REMOTE_WRITE);
            model::order(&format!("hold {} all", device.name));
            a.qp.write(b"too late", target.remote(), 0).unwrap();
            eventually("the WRITE is on the wire", || model::count(&device.name, None)["held"] == 1);
            b.qp.reset().unwrap();
            model::order(&format!("release {} all", device.name));
            assert_eq!((a.next().code(), contents(&target)), (Status::RETRIES_EXCEEDED, vec![0; 8]));
        }
    });
}

#[test]
fn a_removed_device_fails_its_queue_pairs_and_can_be_added_again() {
    model::alone_leaking(model::PROVIDER, || {
        for device in devices() {
            let ([mut a, _b], name) = (across(&device, |qp| qp), &device.name);
            let (context, listener) = (a.pd.context().clone(), CmId::listening(device.fresh_address()).unwrap());
            a.qp.recv(a.buf(b"unused"), 7).unwrap();
            model::order(&format!("remove {name}"));
            event(&context.events().unwrap(), DeviceEventKind::DEVICE_FATAL);
            let back = a.cq.poll().unwrap().next().unwrap();
            assert_eq!((back.token(), back.code(), back.into_bufs().count()), (7, Status::FLUSHED, 1));
            fails(context.alloc_pd(), ErrorKind::DeviceFailed, &[name]);
            fails(listener.next_request(PATIENCE), ErrorKind::DeviceFailed, &[]);
            fails(Context::open(name), ErrorKind::NoDevice, &[name]);

            model::order(&format!("add {name}"));
            let [mut a, mut b] = across(&device, |qp| qp);
            b.qp.recv(b.buf(&[0; 8]), 0).unwrap();
            a.qp.send(b"back", 0).unwrap();
            assert_eq!(bytes(&b.done()), b"back");
        }
    });
}

#[test]
fn a_command_fails_as_often_as_ordered() {
    model::alone(|| {
        let context = devices()[0].open();
        model::order("fail mlx5_0 alloc_pd ENOMEM 2");
        (0..2).for_each(|_| drop(fails(context.alloc_pd(), ErrorKind::Exhausted, &["mlx5_0"])));
        let _pd = context.alloc_pd().unwrap();
        assert_eq!(model::count("mlx5_0", Some(std::process::id()))["pd"], 1);
    });
}

#[test]
fn a_wrong_order_is_answered_with_its_fault() {
    model::alone(|| {
        for (order, fault) in [
            ("", "the orders are"),
            ("explode mlx5_0", "the orders are"),
            ("port mlx5_9 down", "mlx5_0 to mlx5_3"),
            ("port mlx5_0 sideways", "'up' or 'down'"),
            ("hold mlx5_0", "number, or 'all'"),
            ("hold mlx5_0 5", "no such queue pair"),
            ("fail mlx5_0 destroy EIO", "no such command"),
            ("fail mlx5_0 destroy_qp 5", "EIO"),
            ("fail mlx5_0 destroy_qp EIO -1", "from 1"),
            ("set mlx5_0 mtu 1500", "1024"),
            ("add mlx5_0", "not been removed"),
        ] {
            let answer = model::answer(order);
            assert!(answer.starts_with("error: ") && answer.contains(fault), "{order}: {answer}");
        }
        assert_eq!(model::answer("  Port\tMLX5_0  UP \r"), "ok");
    });
}
