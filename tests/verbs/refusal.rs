//! Wrong requests and settings are refused with the value, the limit and the way out, and lose nothing.

use rdma_verbs::*;

use crate::support::devices;
use crate::support::pair::*;
use crate::support::path::OnPath;

#[test]
fn segments_inline_size_and_a_full_queue_are_three_errors() {
    for device in devices() {
        let (mut client, mut server) = device.pair_with(|qp| qp.send_depth(2).max_inline(16));
        let allowed = format!("{} allows up to {}", device.name, device.open().capabilities().max_sge);
        let posted = client.qp.send([b"a", b"b", b"c"].map(|part| client.buf(part)), 0);
        let words = ["3 segments", "max_send_sge = 1", &allowed, "QpBuilder::max_send_sge"];
        let refused = fails(posted, ErrorKind::TooManySegments, &words);
        assert!(!refused.error.is_retryable());
        assert!(refused.value.map(|buf| buf[0]).eq(*b"abc"));

        let words = ["17 bytes", "max_inline = 16", "QpBuilder::max_inline"];
        assert!(!fails(client.qp.send(&[0; 17], 0), ErrorKind::InlineTooLarge, &words).error.is_retryable());

        (0..3).for_each(|token| server.qp.recv(server.buf(&[0; 8]), token).unwrap());
        (0..2).for_each(|token| client.qp.send(b"fits", token).unwrap());
        let refused = fails(client.qp.send(client.buf(b"third"), 2), ErrorKind::QueueFull, &["send", "depth of 2"]);
        assert!(refused.error.is_retryable());
        client.succeeds();
        client.qp.send(refused.value, 2).unwrap();
        assert_eq!([(); 3].map(|()| bytes(&server.done())), [&b"fits"[..], b"fits", b"third"]);
    }
}

#[test]
fn wrong_receives_return_their_buffers() {
    for device in devices() {
        let mut end = node(&device.open(), |qp| qp.recv_depth(1));
        let posted = end.qp.recv([end.buf(b"a"), end.buf(b"b")], 0);
        assert_eq!(fails(posted, ErrorKind::TooManySegments, &["2 segments", "max_recv_sge = 1"]).value.count(), 2);
        end.qp.recv(end.buf(b"a"), 0).unwrap();
        let mut refused = fails(end.qp.recv(end.buf(b"b"), 0), ErrorKind::QueueFull, &["receive", "depth of 1"]);
        assert_eq!(&*refused.value.next().unwrap(), b"b");

        let mut end = node(&device.open(), |qp| qp.recv_depth(0));
        fails(end.qp.recv(end.buf(b"a"), 0), ErrorKind::InvalidInput, &["depth of 0"]);
    }
}

#[test]
fn a_send_before_connecting_is_refused_and_never_sent() {
    for device in devices() {
        let [mut client, mut server] = [(); 2].map(|()| node(&device.open(), |qp| qp));
        (0..2).for_each(|token| server.qp.recv(server.buf(&[0; 8]), token).unwrap());
        let refused = fails(client.qp.send(client.buf(b"early"), 1), ErrorKind::NotConnected, &["not connected"]);
        assert_eq!(refused.value.count(), 1);
        fails(
            client.qp.batch(|batch| batch.push(Request::send(b"early"))),
            ErrorKind::NotConnected,
            &["not connected yet"],
        );
        let _ids = device.link(&client.qp, &server.qp);
        client.qp.send(b"in time", 2).unwrap();
        assert_eq!((client.done().token(), bytes(&server.done())), (2, b"in time".to_vec()));
        assert!(client.cq.poll().unwrap().is_empty() && server.cq.poll().unwrap().is_empty());
    }
}

#[test]
fn a_queue_pair_deeper_than_its_completion_queue_is_refused() {
    for device in devices() {
        let context = device.open();
        let (pd, cq) = (context.alloc_pd().unwrap(), context.test_cq(40).build().unwrap());
        let deep = pd.qp().send_depth(100).recv_depth(28).build(&cq, &cq);
        fails(deep, ErrorKind::CqTooSmall, &["send_depth = 100", "128 entries", "depth 40", "overcommit"]);
        let first = pd.qp().build(&cq, &cq).unwrap();
        fails(pd.qp().build(&cq, &cq), ErrorKind::CqTooSmall, &["depth 40", "32 are taken"]);
        drop(first);
        pd.qp().send_depth(20).recv_depth(20).build(&cq, &cq).unwrap();
    }
}

#[test]
fn settings_past_the_device_name_the_setting_and_its_limit() {
    for device in devices() {
        let context = device.open();
        let (limits, pd, cq) =
            (context.capabilities(), context.alloc_pd().unwrap(), context.test_cq(64).build().unwrap());
        for (builder, setting, most) in [
            (pd.qp().send_depth(limits.max_qp_depth + 1), "send_depth", limits.max_qp_depth),
            (pd.qp().recv_depth(limits.max_qp_depth + 1), "recv_depth", limits.max_qp_depth),
            (pd.qp().max_send_sge(limits.max_sge + 1), "max_send_sge", limits.max_sge),
            (pd.qp().max_recv_sge(limits.max_sge + 1), "max_recv_sge", limits.max_sge),
            (pd.qp().read_depth(limits.max_read_depth + 1), "read_depth", limits.max_read_depth.into()),
            (pd.qp().retries(8), "retries", 7),
            (pd.qp().port(limits.ports + 1), "port", limits.ports.into()),
        ] {
            let words = [setting, &format!("be {}", most + 1), &format!("to {most}"), &device.name];
            fails(builder.build(&cq, &cq), ErrorKind::InvalidInput, &words);
        }
        let most = pd.max_inline().unwrap();
        let words = [&format!("be {}", most + 1)[..], &format!("allows {most}")];
        fails(pd.qp().max_inline(most + 1).build(&cq, &cq), ErrorKind::InlineTooLarge, &words);
        fails(pd.qp().gid_index(200).build(&cq, &cq), ErrorKind::InvalidInput, &["gid_index", "200"]);
        fails(context.test_cq(0).build(), ErrorKind::InvalidInput, &["depth", &limits.max_cq_depth.to_string()]);
        fails(context.test_cq(1).vector(limits.completion_vectors).build(), ErrorKind::InvalidInput, &["vector"]);
        pd.qp().max_send_sge(limits.max_sge).max_recv_sge(limits.max_sge).build(&cq, &cq).unwrap();
    }
}

#[test]
fn a_request_past_the_remote_slice_is_refused_and_the_connection_lives() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let (target, sink) = (server.shared(b"12345678", Access::REMOTE_READ | Access::REMOTE_WRITE), client.sink(9));
        let words = ["9 bytes", "only 8"];
        let refused = fails(client.qp.write(client.buf(&[0; 9]), target.remote(), 0), ErrorKind::OutOfBounds, &words);
        assert_eq!(refused.value.count(), 1);
        fails(client.qp.read(sink.span(..).unwrap(), target.remote(), 0), ErrorKind::OutOfBounds, &words);
        fails(sink.span(2..10), ErrorKind::OutOfBounds, &["2..10", "9 bytes"]);
        client.qp.read(sink.span(1..).unwrap(), target.remote(), 0).unwrap();
        client.succeeds();
        assert_eq!(contents(&sink)[1..], *b"12345678");
    }
}

#[test]
fn objects_of_another_domain_queue_or_context_are_refused() {
    for device in devices() {
        let (mut client, server) = device.pair();
        let words = ["another protection domain"];
        assert_eq!(fails(client.qp.send(server.buf(b"x"), 0), ErrorKind::InvalidInput, &words).value.count(), 1);
        assert_eq!(fails(client.qp.recv(server.buf(b"x"), 0), ErrorKind::InvalidInput, &words).value.count(), 1);
        let theirs = server.sink(8);
        fails(client.qp.attach(&*theirs), ErrorKind::InvalidInput, &words);
        fails(client.qp.send(theirs.span(..).unwrap(), 0), ErrorKind::InvalidInput, &["another queue"]);
        let foreign = device.open().test_cq(32).build().unwrap();
        fails(client.pd.qp().build(&foreign, &foreign), ErrorKind::InvalidInput, &["another Context"]);
    }
}

#[test]
fn a_read_on_a_connection_of_read_depth_zero_is_refused() {
    for device in devices() {
        let (mut client, server) = device.pair_with(|qp| qp.read_depth(0));
        let (source, sink) = (server.shared(b"x", Access::REMOTE_READ), client.sink(1));
        let posted = client.qp.read(sink.span(..).unwrap(), source.remote(), 0);
        fails(posted, ErrorKind::Unsupported, &["depth is 0", "QpBuilder::read_depth"]);
    }
}

#[test]
fn a_missing_feature_is_named_with_the_device() {
    type Attempt = fn(&mut End) -> Result<()>;
    fn word() -> RemoteSlice {
        RemoteSlice::new(0, 8, 0).unwrap()
    }
    let attempts: [(Features, &str, Attempt); 12] = [
        (Features::IMMEDIATES, "immediate", |end| Ok(end.qp.post(Request::send(()).immediate(1))?)),
        (Features::IMMEDIATES, "immediate", |end| Ok(end.qp.post(Request::write((), word()).immediate(1))?)),
        (Features::ATOMICS, "atomics", |end| Ok(end.qp.post(Request::fetch_add(end.buf(&[0; 8]), word(), 1))?)),
        (Features::ATOMICS, "atomics", |end| end.pd.alloc_shared(8, Access::REMOTE_ATOMIC).map(drop)),
        (Features::WINDOWS_TYPE_1, "windows of type 1", |end| end.pd.alloc_mw(MwType::One).map(drop)),
        (Features::WINDOWS_TYPE_2, "windows of type 2", |end| end.pd.alloc_mw(MwType::Two).map(drop)),
        (Features::UNRELIABLE, "(UC)", |end| end.pd.qp().unreliable().build(&end.cq, &end.cq).map(drop)),
        (Features::UNRELIABLE, "(UD)", |end| end.pd.qp().datagram().build(&end.cq, &end.cq).map(drop)),
        (Features::UNRELIABLE, "address handles", |end| end.pd.create_ah(&AhAttr::new(1, 0, None)).map(drop)),
        (Features::CONNECT_BY_HAND, "CmId", |end| end.qp.endpoint().map(drop)),
        (Features::CONNECT_BY_HAND, "CmId", |end| end.qp.modify(&QpAttr::new().state(QpState::DRAINING))),
        (Features::CONNECT_BY_HAND, "resetting", |end| end.qp.reset()),
    ];
    for device in devices() {
        let (mut client, _server) = device.pair();
        for (feature, name, attempt) in attempts.iter().filter(|(feature, ..)| !device.has(*feature)) {
            let flag = feature.iter_names().next().unwrap().0;
            fails(attempt(&mut client), ErrorKind::Unsupported, &[name, flag, &device.name]);
        }
        assert!(client.qp.failure().is_none());
    }
}

#[test]
fn an_error_passes_through_io_error_unchanged() {
    let error = Context::open("no_such_device").unwrap_err();
    let io = std::io::Error::from(error.clone());
    assert_eq!((io.kind(), io.to_string()), (std::io::ErrorKind::NotFound, error.to_string()));
    fails(Err::<(), _>(Error::from(io)), ErrorKind::NoDevice, &["\"no_such_device\"", &devices()[0].name]);
}
