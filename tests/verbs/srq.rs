//! Shared receive queues.

use std::sync::Mutex;
use std::time::Duration;

use rdma_verbs::*;

use crate::support::TestDevice;
use crate::support::pair::*;
use crate::support::path::OnPath;

/// Two connections whose servers share a receive queue. It has a context of its own, and so its own events.
struct Fan {
    srq: Srq,
    cq: Cq,
    clients: [Node; 2],
    servers: Vec<Qp>,
    _ids: [[CmId; 2]; 2],
}

impl Fan {
    fn new(device: &TestDevice, depth: u32) -> Self {
        let context = device.open();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.test_cq(64).build().unwrap());
        let srq = pd.srq(depth).build().unwrap();
        let clients = [(); 2].map(|()| node(&context, |qp| qp));
        let servers: Vec<_> = (0..2).map(|_| pd.qp().srq(&srq).build(&cq, &cq).unwrap()).collect();
        let _ids = [0, 1].map(|at| device.link(&clients[at].qp, &servers[at]));
        Self { srq, cq, clients, servers, _ids }
    }

    fn offer(&mut self, token: u64) -> Result<(), PostError> {
        self.srq.recv(buf(self.srq.pd(), &[0; 8]), token)
    }

    /// Sends a message from one client, and returns the token of the receive that it used.
    fn pass(&mut self, client: usize, byte: u8) -> u64 {
        self.clients[client].qp.send(&[byte; 3], 0).unwrap();
        self.clients[client].succeeds();
        let done = next(&mut self.cq);
        assert_eq!((bytes(&done), done.qp_num()), (vec![byte; 3], self.servers[client].number()));
        done.token()
    }
}

#[test]
fn queue_pairs_take_turns_at_the_shared_receives() {
    for device in devices_with(Features::SRQ) {
        let mut fan = Fan::new(&device, 3);
        (0..3).for_each(|token| fan.offer(token).unwrap());
        assert_eq!(fails(fan.offer(9), ErrorKind::QueueFull, &["depth of 3"]).value.count(), 1);
        for token in 0..20 {
            assert_eq!(fan.pass(token as usize % 2, token as u8), token);
            fan.offer(token + 3).unwrap();
        }
        fails(fan.servers[0].recv((), 0), ErrorKind::InvalidInput, &["Srq"]);
    }
}

#[test]
fn the_limit_raises_one_event_on_the_descriptor() {
    for device in devices_with(Features::SRQ) {
        let mut fan = Fan::new(&device, 8);
        let events = fan.cq.context().events().unwrap();
        (0..8).for_each(|token| fan.offer(token).unwrap());
        fails(fan.srq.set_limit(9), ErrorKind::InvalidInput, &["9", "depth of 8"]);
        fan.srq.set_limit(4).unwrap();
        fan.pass(0, 0);
        while let Some(other) = events.wait(Duration::ZERO).unwrap() {
            assert_ne!(other.kind, DeviceEventKind::SRQ_LIMIT_REACHED);
        }
        (1..8).for_each(|n| assert_eq!(fan.pass(0, n), u64::from(n)));
        assert!(readable(&events, PATIENCE));
        assert_eq!(event(&events, DeviceEventKind::SRQ_LIMIT_REACHED).subject, Subject::Srq(fan.srq.id()));
        assert!(!readable(&events, Duration::ZERO));
    }
}

#[test]
fn resizing_keeps_the_receives_or_is_unsupported() {
    for device in devices_with(Features::SRQ) {
        let mut fan = Fan::new(&device, 2);
        (0..2).for_each(|token| fan.offer(token).unwrap());
        if !device.has(Features::SRQ_RESIZE) {
            fails(fan.srq.resize(20), ErrorKind::Unsupported, &["SRQ_RESIZE", &device.name]);
            continue;
        }
        fails(fan.srq.resize(1), ErrorKind::InvalidInput, &["cannot be 1"]);
        fails(fan.srq.resize(33), ErrorKind::CqTooSmall, &["33", "depth 64"]);
        fan.srq.resize(20).unwrap();
        assert!(fan.srq.query().unwrap().depth >= 20);
        (2..20).for_each(|token| fan.offer(token).unwrap());
        (0..18).for_each(|token| assert_eq!(fan.pass(1, 1), token));
        fan.srq.resize(3).unwrap();
        fan.offer(20).unwrap();
        fails(fan.offer(21), ErrorKind::QueueFull, &["depth of 3"]);
        (18..21).for_each(|token| assert_eq!(fan.pass(0, 2), token));
    }
}

#[test]
fn unused_receives_outlive_a_failed_queue_pair_and_come_back_on_closing() {
    for device in devices_with(Features::SRQ) {
        let mut fan = Fan::new(&device, 4);
        (0..4).for_each(|token| fan.offer(token).unwrap());
        fan.servers[0].fail();
        assert_eq!(fan.pass(1, 5), 0);
        let srq = fails(fan.srq.close(), ErrorKind::Busy, &["drop its queue pairs"]).value;
        fan.servers.clear();
        assert!(fan.cq.poll().unwrap().is_empty());
        assert_eq!(srq.close().unwrap().count(), 3);
    }
}

#[test]
fn a_message_too_long_for_a_shared_receive_spares_the_other_connections() {
    for device in devices_with(Features::SRQ) {
        let mut fan = Fan::new(&device, 2);
        (0..2).for_each(|token| fan.offer(token).unwrap());
        fan.clients[0].qp.send(&[1; 9], 0).unwrap();
        let done = next(&mut fan.cq);
        fails(done.status(), ErrorKind::RequestFailed, &["longer than the receive"]);
        assert_eq!((done.qp_num(), done.token(), done.into_bufs().count()), (fan.servers[0].number(), 0, 1));
        assert_eq!(fan.pass(1, 5), 1);
    }
}

#[test]
fn queues_with_an_unread_event_drop_at_once_and_take_it_along() {
    for device in devices_with(Features::SRQ) {
        let mut fan = Fan::new(&device, 4);
        let events = fan.cq.context().events().unwrap();
        (0..4).for_each(|token| fan.offer(token).unwrap());
        fan.srq.set_limit(3).unwrap();
        (0..4).for_each(|n| assert_eq!(fan.pass(0, n), u64::from(n)));
        assert!(readable(&events, PATIENCE));
        drop(fan);
        while let Some(event) = events.wait(Duration::from_millis(5)).unwrap() {
            assert!(matches!(event.subject, Subject::Port(_)), "{event:?}");
        }
    }
}

#[test]
fn a_failed_queue_pair_announces_its_last_shared_receive() {
    // siw has no such event, and nor has the rxe of Linux 6.1.
    let old = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap().starts_with("6.1.");
    let has_it = |device: &TestDevice| !(old && device.name.starts_with("rxe"));
    for device in devices_with(Features::SRQ | Features::CONNECT_BY_HAND).into_iter().filter(has_it) {
        let fan = Fan::new(&device, 4);
        let events = fan.cq.context().events().unwrap();
        fan.servers[1].fail();
        assert_eq!(event(&events, DeviceEventKind::LAST_REQUEST_REACHED).subject, Subject::Qp(fan.servers[1].number()));
    }
}

#[test]
fn a_shared_receive_scatters_into_a_buffer_and_a_span() {
    for device in devices_with(Features::SRQ) {
        let mut end = node(&device.open(), |qp| qp);
        let (mut cq, mut srq) =
            (end.pd.context().test_cq(32).build().unwrap(), end.pd.srq(2).max_sge(2).build().unwrap());
        let server = end.pd.qp().srq(&srq).build(&cq, &cq).unwrap();
        let (_ids, body) =
            (device.link(&end.qp, &server), srq.attach(&end.shared(b"......", Access::empty())).unwrap());
        srq.recv((end.buf(&[0; 4]), body.span(1..).unwrap()), 0).unwrap();
        end.qp.send(b"headbody", 0).unwrap();
        assert_eq!((bytes(&next(&mut cq)), contents(&body)), (b"head".to_vec(), b".body.".to_vec()));
    }
}

#[test]
fn pollers_on_two_threads_share_one_queues_receives() {
    const EACH: u8 = 100;
    for device in devices_with(Features::SRQ) {
        let pd = device.open().alloc_pd().unwrap();
        let srq = Mutex::new(pd.srq(2).build().unwrap());
        // One message is under way on each connection, so two receives are enough.
        (0..2).for_each(|_| srq.lock().unwrap().recv(buf(&pd, &[0; 2]), 0).unwrap());
        let converse = |side: u8| {
            let (mut client, mut cq) = (node(pd.context(), |qp| qp), pd.context().test_cq(32).build().unwrap());
            let server = pd.qp().srq(&srq.lock().unwrap()).build(&cq, &cq).unwrap();
            let _ids = device.link(&client.qp, &server);
            for n in 0..EACH {
                client.qp.send(&[side, n], 0).unwrap();
                let done = next(&mut cq);
                assert_eq!(bytes(&done), [side, n]);
                srq.lock().unwrap().recv(done.into_bufs(), 0).unwrap();
                client.succeeds();
            }
            drop(server);
            assert!(cq.poll().unwrap().is_empty());
        };
        std::thread::scope(|scope| {
            scope.spawn(|| converse(0));
            converse(1);
        });
        assert_eq!(srq.into_inner().unwrap().close().unwrap().count(), 2);
    }
}

#[test]
fn a_shared_queue_is_checked_against_its_limits_and_its_completion_queue() {
    for device in devices_with(Features::SRQ) {
        let end = node(&device.open(), |qp| qp);
        fails(end.pd.srq(0).build(), ErrorKind::InvalidInput, &["depth cannot be 0"]);
        let mut srq = end.pd.srq(2000).build().unwrap();
        fails(end.pd.qp().srq(&srq).build(&end.cq, &end.cq), ErrorKind::CqTooSmall, &["2000", "1024"]);
        let posted = srq.recv([end.buf(b"a"), end.buf(b"b")], 0);
        assert_eq!(fails(posted, ErrorKind::TooManySegments, &["SrqBuilder::max_sge"]).value.count(), 2);
    }
}
