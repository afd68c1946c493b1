//! Polling, sleeping, sharing, resizing and overrunning completion queues.

use std::time::Duration;

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::path::OnPath;
use crate::support::{TestDevice, devices};

/// Sends one message from a queue pair on `cq` to another, and expects one completion for each.
fn one_send_completes_once(device: &TestDevice, mut cq: Cq) {
    let pd = cq.context().alloc_pd().unwrap();
    let [mut client, mut server] = [(); 2].map(|()| pd.qp().build(&cq, &cq).unwrap());
    let _ids = device.link(&client, &server);
    // Enough rounds to pass the end of the provider's ring.
    for round in 0..100 {
        server.recv(buf(&pd, &[0; 8]), 1).unwrap();
        client.send(&[round; 3], 2).unwrap();
        let mut done = [next(&mut cq), next(&mut cq)];
        done.sort_by_key(Completion::token);
        let seen = done.each_ref().map(|done| (done.code(), done.op(), done.qp_num()));
        assert_eq!(seen, [(Status::SUCCESS, Op::Recv, server.number()), (Status::SUCCESS, Op::Send, client.number())]);
        assert_eq!(bytes(&done[0]), [round; 3]);
        assert!((0..3).all(|_| cq.poll().unwrap().is_empty()));
    }
    server.recv(buf(&pd, &[0; 8]), 3).unwrap();
    server.fail();
    let flushed = next(&mut cq);
    assert_eq!((flushed.code(), flushed.token(), flushed.qp_num()), (Status::FLUSHED, 3, server.number()));
}

#[test]
fn one_send_gives_exactly_one_completion() {
    for device in devices() {
        one_send_completes_once(&device, device.open().test_cq(64).build().unwrap());
    }
}

#[test]
fn one_send_gives_exactly_one_extended_completion() {
    for device in devices() {
        let context = device.open();
        let built = context.test_cq(64).build_extended::<()>();
        if context.capabilities().protocol == Protocol::IWARP {
            fails(built, ErrorKind::Unsupported, &["extended completion queue", &device.name]);
        } else {
            one_send_completes_once(&device, built.unwrap());
        }
    }
}

#[test]
fn a_wait_with_nothing_to_come_times_out() {
    for device in devices() {
        let mut cq = device.open().test_cq(4).build().unwrap();
        assert!(cq.wait(Duration::ZERO).unwrap().is_empty());
        assert!(cq.wait(Duration::from_millis(20)).unwrap().is_empty());
        assert!(!readable(cq.fd().unwrap(), Duration::ZERO));
    }
}

#[test]
fn a_completion_between_the_last_empty_poll_and_arming_is_delivered() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        let flag = server.sink(8);
        server.qp.recv(server.buf(&[0; 8]), 0).unwrap();
        assert!(server.cq.poll().unwrap().is_empty());
        client.qp.send(b"between", 0).unwrap();
        client.qp.write(&[1; 8], flag.remote(), 0).unwrap();
        eventually("the WRITE behind the message lands", || contents(&flag) == [1; 8]);
        assert_eq!(bytes(&server.done()), b"between");
    }
}

#[test]
fn an_event_loop_sleeps_on_the_descriptor_and_misses_nothing() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        for round in 0..50 {
            server.qp.recv(server.buf(&[0]), 0).unwrap();
            assert!(server.cq.wait(Duration::ZERO).unwrap().is_empty());
            client.qp.send(&[round], 0).unwrap();
            assert!(readable(server.cq.fd().unwrap(), PATIENCE));
            assert_eq!(bytes(&server.done()), [round]);
            client.succeeds();
        }
        server.qp.recv(server.buf(&[0]), 0).unwrap();
        assert!(server.cq.wait(Duration::ZERO).unwrap().is_empty());
        drop(server.qp);
        assert!(readable(server.cq.fd().unwrap(), PATIENCE), "a dropped queue pair wakes the loop too");
        assert_eq!(next(&mut server.cq).code(), Status::FLUSHED);
    }
}

#[test]
fn arming_for_solicited_messages_ignores_the_others() {
    for device in devices() {
        let (mut client, mut server) = device.pair();
        (0..2).for_each(|token| server.qp.recv(server.buf(&[0; 8]), token).unwrap());
        server.cq.arm_solicited().unwrap();
        client.qp.send(b"quiet", 0).unwrap();
        eventually("the first message arrives", || server.cq.poll().unwrap().next().is_some());
        // siw cannot tell the two apart, and wakes for both.
        if server.pd.context().capabilities().protocol != Protocol::IWARP {
            assert!(!readable(server.cq.fd().unwrap(), Duration::ZERO));
        }
        client.qp.post(Request::send(b"loud").solicited()).unwrap();
        assert!(readable(server.cq.fd().unwrap(), PATIENCE), "{}", device.name);
        assert_eq!(bytes(&server.done()), b"loud");
    }
}

#[test]
fn a_dropped_or_forgotten_batch_loses_no_completion() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let target = server.sink(1);
        for token in 0..16 {
            client.qp.post(Request::write(b"x", target.remote()).token(token).signalled(token % 2 == 1)).unwrap();
        }
        for token in (1..16).step_by(2) {
            let mut batch = client.cq.wait(PATIENCE).unwrap();
            assert_eq!(batch.next().map(|done| (done.token(), done.requests())), Some((token, 2)));
            if token % 4 == 1 {
                let _forgotten = std::mem::ManuallyDrop::new(batch);
            }
        }
        assert!(client.cq.poll().unwrap().is_empty());
    }
}

#[test]
fn many_queue_pairs_share_one_completion_queue() {
    for device in devices() {
        let context = device.open();
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(8 * 32).build().unwrap());
        let mut pairs = [0, 1, 2, 3, 4, 5, 6, 7].map(|n| {
            let (client, mut server) = (node(&context, |qp| qp), pd.qp().build(&cq, &cq).unwrap());
            server.recv(buf(&pd, &[0]), n).unwrap();
            (device.link(&client.qp, &server), client, server)
        });
        (0..).zip(&mut pairs).for_each(|(n, (_, client, _))| client.qp.send(&[n], 0).unwrap());
        let mut arrived = [(); 8].map(|()| next(&mut cq));
        arrived.sort_by_key(Completion::token);
        for (n, (done, (.., server))) in (0..).zip(arrived.iter().zip(&pairs)) {
            assert_eq!((bytes(done), done.qp_num()), (vec![n], server.number()));
        }
    }
}

#[test]
fn a_thousand_queue_pairs_fit_in_one_context() {
    const COUNT: usize = 1000;
    for device in devices() {
        let context = device.open();
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(4 * COUNT as u32).build().unwrap());
        let mut all = Vec::new();
        for (token, buf) in (0..).zip(pd.alloc(8 * COUNT).unwrap().into_bufs(8).unwrap()) {
            let built = pd.qp().send_depth(2).recv_depth(2).build(&cq, &cq);
            all.push(built.unwrap_or_else(|error| panic!("queue pair {token}: {error}")));
            all.last_mut().unwrap().recv(buf, token).unwrap();
        }
        let used = (0..COUNT).step_by(111);
        for at in used.clone() {
            let mut client = node(&context, |qp| qp);
            let _ids = device.link(&client.qp, &all[at]);
            client.qp.send(&at.to_be_bytes(), 0).unwrap();
            let done = next(&mut cq);
            assert_eq!((done.token(), done.qp_num()), (at as u64, all[at].number()));
            assert_eq!(bytes(&done), at.to_be_bytes());
        }
        drop(all);
        let mut back: Vec<_> = ended(&mut cq, (COUNT - used.len()) as u32).iter().map(Completion::token).collect();
        back.sort();
        assert!(back.into_iter().eq((0..COUNT as u64).filter(|token| token % 111 != 0)));
    }
}

#[test]
fn an_extended_queue_drains_more_than_a_batch_at_once() {
    for device in devices_with(Features::CONNECT_BY_HAND) {
        let mut client = node(&device.open(), |qp| qp);
        let (pd, mut cq) = (client.pd.clone(), client.pd.context().test_cq(200).build_extended::<()>().unwrap());
        let mut server = pd.qp().recv_depth(150).build(&cq, &cq).unwrap();
        by_hand(&client.qp, &server);
        for buf in pd.alloc(150).unwrap().into_bufs(1).unwrap() {
            server.recv(buf, 0).unwrap();
        }
        for n in 0..150 {
            client.qp.send(&[n], 0).unwrap();
            client.succeeds();
        }
        (0..150).for_each(|n| assert_eq!(bytes(&next(&mut cq)), [n]));
        assert!(cq.poll().unwrap().is_empty());
    }
}

#[test]
fn a_shared_channel_names_the_queue_and_drops_at_once_with_unread_events() {
    for device in devices() {
        let context = device.open();
        let (pd, channel) = (context.alloc_pd().unwrap(), context.create_channel().unwrap());
        let [mut sends, mut receives] = [(); 2].map(|()| context.test_cq(64).channel(&channel).build().unwrap());
        let [mut client, mut server] = [(); 2].map(|()| pd.qp().build(&sends, &receives).unwrap());
        let ids = device.link(&client, &server);
        fails(sends.wait(Duration::ZERO), ErrorKind::InvalidInput, &["shared channel", "CompletionChannel::wait"]);
        assert_eq!(channel.wait(Duration::from_millis(5)).unwrap(), None);

        (0..2).for_each(|token| server.recv(buf(&pd, &[0; 8]), token).unwrap());
        receives.arm().unwrap();
        client.send(b"one", 0).unwrap();
        assert_eq!(channel.wait(PATIENCE).unwrap(), Some(receives.id()));
        assert_eq!(bytes(&receives.poll().unwrap().next().unwrap()), b"one");

        sends.arm().and_then(|()| receives.arm()).unwrap();
        client.send(b"two", 0).unwrap();
        assert!(readable(&channel, PATIENCE));
        drop((ids, client, server, sends, receives));
    }
}

#[test]
fn a_queue_without_a_channel_can_only_be_polled() {
    for device in devices() {
        let mut cq = device.open().test_cq(4).no_channel().build().unwrap();
        assert!(cq.fd().is_none() && cq.poll().unwrap().is_empty());
        fails(cq.wait(PATIENCE), ErrorKind::InvalidInput, &["no_channel"]);
    }
}

#[test]
fn resizing_keeps_the_completions_and_makes_room() {
    for device in devices() {
        let context = device.open();
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(32).build().unwrap());
        let (mut client, mut server) = (node(&context, |qp| qp), pd.qp().build(&cq, &cq).unwrap());
        let _ids = device.link(&client.qp, &server);
        for n in 0..4 {
            server.recv(buf(&pd, &[0]), 0).unwrap();
            client.qp.send(&[n], 0).unwrap();
            client.succeeds();
        }
        fails(cq.resize(31), ErrorKind::CqTooSmall, &["31", "32"]);
        let resized = cq.resize(500);
        if context.capabilities().protocol == Protocol::IWARP {
            fails(resized, ErrorKind::Unsupported, &["resize", &device.name]);
            assert_eq!(cq.depth(), 32);
        } else {
            resized.unwrap();
            pd.qp().send_depth(452).build(&cq, &cq).unwrap();
        }
        (0..4).for_each(|n| assert_eq!(bytes(&next(&mut cq)), [n]));
    }
}

#[test]
fn an_overcommitted_queue_works_until_it_overruns_and_then_loses_no_buffer() {
    const COUNT: u64 = 200;
    for device in devices() {
        let context = device.open();
        let (pd, mut cq) = (context.alloc_pd().unwrap(), context.test_cq(4).overcommit().build().unwrap());
        let mut client = pd.qp().send_depth(COUNT as u32).build(&cq, &cq).unwrap();
        let server = node(&context, |qp| qp);
        let (_ids, target) = (device.link(&client, &server.qp), server.sink(1));
        for token in 0..20 {
            client.write(b"x", target.remote(), token).unwrap();
            assert_eq!(next(&mut cq).token(), token);
        }

        for (token, buf) in (0..).zip(pd.alloc(COUNT as usize).unwrap().into_bufs(1).unwrap()) {
            client.write(buf, target.remote(), token).unwrap();
        }
        assert_eq!(event(&context.events().unwrap(), DeviceEventKind::CQ_ERROR).subject, Subject::Cq(cq.id()));
        let mut back = Vec::new();
        let mut drain = |cq: &mut Cq| loop {
            match cq.poll() {
                Ok(batch) => back.extend(batch.map(|done| (done.token(), done.into_bufs().count()))),
                Err(error) => return fails(Err::<(), _>(error), ErrorKind::CqOverrun, &["depth 4", &device.name]),
            }
        };
        drain(&mut cq);
        drop(client);
        drain(&mut cq);
        back.sort();
        assert!(back.iter().copied().eq((0..COUNT).map(|token| (token, 1))), "{}: {back:?}", device.name);
    }
}
