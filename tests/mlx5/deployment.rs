//! Devices that are set up badly, or differently from their peers.

use rdma_verbs::*;

use crate::support::pair::*;
use crate::support::{TestDevice, fresh_port, model, named_devices};

/// A client on `from` that has resolved `to`.
fn client(from: &TestDevice, to: std::net::SocketAddr) -> End {
    let id = CmId::new(PortSpace::TCP).unwrap();
    id.bind((from.ip, 0)).and_then(|()| id.resolve(to, PATIENCE)).unwrap();
    End::new(id, |qp| qp)
}

#[test]
fn a_node_guid_of_zero_is_named_and_other_devices_work() {
    model::alone(|| {
        let devices = named_devices();
        devices.iter().for_each(|device| drop(model::order(&format!("set {} guid 0", device.name))));
        for device in &devices {
            let words = ["node GUID", &device.name, "is 0"];
            fails(Connection::connect(device.fresh_address()), ErrorKind::NoDevice, &words);
            fails(Listener::bind(device.fresh_address()), ErrorKind::NoDevice, &words);
            let found =
                diagnose().into_iter().find(|found| found.is_fault && found.device.as_ref() == Some(&device.name));
            assert_eq!(found.map(|found| found.check), Some(Check::Guid));

            // A listener on every address meets the device only in a request.
            let (other, port) = (model::neighbour(device), fresh_port());
            let listener = CmId::listening(("0.0.0.0", port)).unwrap();
            let from = client(&other, (device.ip, port).into());
            from.id.start_connect(&from.qp, &[]).unwrap();
            fails(listener.next_request(PATIENCE).unwrap().context(), ErrorKind::NoDevice, &words);

            let by_hand_ends = [device, &other].map(|device| node(&device.open(), |qp| qp));
            by_hand(&by_hand_ends[0].qp, &by_hand_ends[1].qp);
            let [mut a, mut b] = by_hand_ends;
            let (mut c, mut d) = other.pair();
            for (from, to, cq) in [(&mut a.qp, &mut b.qp, &mut b.cq), (&mut c.qp, &mut d.qp, &mut d.cq)] {
                to.recv(buf(to.pd(), &[0; 5]), 0).unwrap();
                from.send(b"works", 0).unwrap();
                assert_eq!(bytes(&next(cq)), b"works");
            }
        }
    });
}

#[test]
fn eagain_from_a_limit_that_cannot_be_seen_is_not_worth_a_retry() {
    model::alone(|| {
        for device in named_devices() {
            let context = device.open();
            model::order(&format!("fail {} alloc_pd EAGAIN always", device.name));
            let errors = [
                fails(context.alloc_pd(), ErrorKind::Exhausted, &[&device.name, "rdma.max"]),
                fails(Connection::connect(device.fresh_address()), ErrorKind::Exhausted, &["rdma.max"]),
            ];
            assert!(errors.iter().all(|error| error.errno() == Some(libc::EAGAIN) && !error.is_retryable()));
        }
    });
}

#[test]
fn a_client_is_told_the_servers_lower_mtu_and_then_connects_with_it() {
    model::alone(|| {
        model::order("set mlx5_3 mtu 1024");
        let wide = named_devices().into_iter().find(|device| device.name == "mlx5_1").unwrap();
        let address = model::neighbour(&wide).fresh_address();
        let listener = CmId::listening(address).unwrap();
        let attempt = || {
            let from = client(&wide, address);
            std::thread::scope(|scope| {
                let accepting = scope.spawn(|| {
                    let to = End::new(listener.next_request(PATIENCE).unwrap(), |qp| qp);
                    to.id.accept(&to.qp, &[], PATIENCE).map(|()| to)
                });
                (from.id.connect(&from.qp, &[], PATIENCE).map(|_| from), accepting.join().unwrap())
            })
        };
        let (connected, accepted) = attempt();
        fails(accepted, ErrorKind::Rejected, &["MTU 4096", "MTU 1024"]);
        let refusal = fails(connected, ErrorKind::Rejected, &["MTU 4096", "MTU 1024", "connect again"]);
        assert_eq!(refusal.errno(), Some(libc::EMSGSIZE));

        let (connected, accepted) = attempt();
        let (mut from, mut to, data) = (connected.unwrap(), accepted.unwrap(), pattern(64 << 10, 1));
        to.qp.recv(to.buf(&vec![0; data.len()]), 0).unwrap();
        from.qp.send(from.buf(&data), 0).unwrap();
        assert!(bytes(&to.done()) == data);
    });
}

#[test]
fn a_client_that_is_refused_at_the_lower_mtu_too_stops_trying() {
    for device in named_devices() {
        let address = device.fresh_address();
        let (listener, from) = (CmId::listening(address).unwrap(), client(&device, address));
        std::thread::scope(|scope| {
            let reason = b"the server's port has the lower MTU 4096";
            scope.spawn(|| listener.next_request(PATIENCE).unwrap().reject(reason).unwrap());
            let connected = from.id.connect(&from.qp, &[], PATIENCE);
            assert_eq!(fails(connected, ErrorKind::Rejected, &["MTU 4096", "the same MTU"]).errno(), None);
        });
    }
}
